//! Writes a small model that shows a fault, for a public bug report.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use hexlift_compiler::{Excerpt, Precision};
use hexlift_device::quote;
use hexlift_diag::{Finding, Result};

use super::{RULE_NAME, fault::is_fault, listed, search::Search, seeded::SeededModel};
use crate::{
    cache::hash,
    compile::{CompileOptions, compile},
    data::{Data, write_npz},
    stages::Choices,
};

/// More nodes would tell too much of the user's model, and too little of the fault.
const MOST_NODES: usize = 12;
/// A fault may depend on the values.
const SEEDS: u64 = 2;

const MODEL: &str = "model.onnx";
const SAMPLE: &str = "sample.npz";
const CHOICES: &str = "choices.json";

/// The sentences that end the error for a fault with no remedy: where it is, and where its reproducer is.
pub(super) fn advice(search: &Search, excerpt: &Excerpt) -> String {
    let nodes = Vec::from_iter(excerpt.nodes().into_iter().map(|node| node.origin.name));
    if !search.bench.has_time() {
        return format!("A repair ran out of time, with the fault among {}.", listed(&nodes));
    }
    let finding = format!("No remedy cured the fault, which is among {}.", listed(&nodes));
    if nodes.len() > MOST_NODES {
        return format!("{finding} Fewer nodes do not show it, so there is no reproducer.");
    }
    search.driver.begin("No remedy helps; making a reproducer");
    match write(search, excerpt) {
        Ok(Some(folder)) => format!(
            "{finding} `{}` holds a reproducer for a bug report, with none of the model's weights, data or names.",
            folder.display()
        ),
        Ok(None) => format!("{finding} With seeded weights and data they do not show it, so there is no reproducer."),
        Err(error) => format!(
            "{finding} Its reproducer could not be written: {}.",
            error.findings[0].message
        ),
    }
}

/// Returns the folder, if a seeded model was seen to fail.
fn write(search: &Search, excerpt: &Excerpt) -> Result<Option<PathBuf>> {
    let all = search.bench.toolchain.settings.home.join("reproducers");
    fs_err::create_dir_all(&all)?;
    let precisions = BTreeSet::from_iter(excerpt.nodes().iter().map(|node| node.precision));
    for seed in 0..SEEDS {
        let Some(SeededModel { onnx, sample }) = SeededModel::like(excerpt, seed) else {
            return Ok(None);
        };
        for &precision in &precisions {
            let pending = tempfile::tempdir_in(&all)?;
            let folder = pending.path();
            fs_err::write(folder.join(MODEL), &onnx)?;
            write_npz(&folder.join(SAMPLE), std::slice::from_ref(&sample))?;
            let invocation = Invocation::new(search, precision, folder)?;
            let Some(failure) = invocation.failure(search)? else {
                continue;
            };
            let text = invocation.readme(search, &failure)?;
            fs_err::write(folder.join("README.txt"), &text)?;

            // Equal reproducers share a folder.
            let name = hash(&[text.as_bytes(), &onnx].concat()).to_hex();
            let place = all.join(&name[..12]);
            if let Err(error) = fs_err::rename(folder, &place)
                && !place.join(MODEL).exists()
            {
                return Err(error.into());
            }
            return Ok(Some(place));
        }
    }
    Ok(None)
}

/// How a reproducer is compiled: as options, and as the flags that say the same.
struct Invocation {
    options: CompileOptions,
    flags: Vec<String>,
}

impl Invocation {
    /// Writes a file of choices into the folder, if the build had any that name no node.
    fn new(search: &Search, precision: Precision, folder: &Path) -> Result<Self> {
        let Search { recipe, suspect, .. } = search;
        let sample = Data::Path(folder.join(SAMPLE));
        let mut options = CompileOptions::new(folder.join(MODEL), suspect.soc);
        let mut flags = vec![
            format!("--soc {}", suspect.soc.part),
            format!("--sdk {}", search.bench.toolchain.sdk()?.version),
            format!("--input {SAMPLE}"),
        ];
        options.data = vec![sample.clone()];
        if precision == Precision::Fp16 {
            options.exact = Some(Vec::new());
            flags.push("--exact none".to_owned());
        } else {
            options.quantize.precision = Some(precision);
            options.calibration = vec![sample];
            flags.push(format!("--precision {precision} --calibration {SAMPLE}"));
            if recipe.quantize.quantized_io {
                options.quantize.quantized_io = true;
                flags.push("--quantized-io".to_owned());
            }
        }
        options.choices.rewrites = recipe.choices.rewrites.clone();
        options.choices.optimization_level = recipe.choices.optimization_level;
        if options.choices != Choices::default() {
            fs_err::write(folder.join(CHOICES), options.choices.to_json())?;
            flags.push(format!("--choices {CHOICES}"));
        }
        options.disabled_rules = recipe.disabled.iter().cloned().chain([RULE_NAME.to_owned()]).collect();
        flags.push(format!("--disable-rule {}", quote(&options.disabled_rules.join(","))));
        Ok(Self { options, flags })
    }

    /// The error of the compile, if it is a fault of Qualcomm's.
    fn failure(&self, search: &Search) -> Result<Option<Finding>> {
        let scratch = tempfile::tempdir()?;
        let options = CompileOptions {
            output: Some(scratch.path().join("model.bin")),
            deadline: Some(search.bench.deadline),
            ..self.options.clone()
        };
        let findings = match compile(search.bench.toolchain, &options) {
            Ok(compiled) => compiled.findings,
            Err(error) => error.findings,
        };
        Ok(findings
            .into_iter()
            .find(|finding| finding.is_error() && is_fault(finding.code)))
    }

    fn readme(&self, search: &Search, failure: &Finding) -> Result<String> {
        let sdk = search.bench.toolchain.sdk()?;
        let soc = search.suspect.soc;
        let lines = [
            "A fault that hexlift could not repair. The weights and the sample are seeded random numbers.\n".to_owned(),
            format!("hexlift: {}", env!("CARGO_PKG_VERSION")),
            format!("QAIRT: {} ({})", sdk.version, sdk.build_id),
            format!("Chip: {} (HTP V{})\n", soc.part, soc.htp_arch),
            format!(
                "In this folder, run\n\n    hexlift compile {MODEL} {}\n",
                self.flags.join(" ")
            ),
            format!("It failed with\n\n    error[{}]: {}\n", failure.code, failure.message),
            "With -v it also prints the QNN operators that it gives Qualcomm's compiler, and that compiler's log.\n"
                .to_owned(),
        ];
        Ok(lines.join("\n"))
    }
}
