//! `llm build`: makes a bundle a part at a time.

use std::{io, path::Path};

use hexlift_artifact::{BundleManifest, FileDigest, ModelRecord, PendingFile, SdkRecord, SourceRecord, TargetRecord};
use hexlift_compiler::{Plan, Precision};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_llm::{
    BundleLayout, Config, EMBEDDING_TABLE, HiddenStates, Model, Part, PartOptions, embedding_setting, settings_files,
};
use hexlift_target::SdkVersion;
use rayon::prelude::*;

use super::{
    BuiltBundle, GraphTime, LlmOptions, LlmVerification,
    outline::{Emulation, Outline},
    source,
    workspace::{FinishedPart, FinishedTable, State, Workspace},
};
use crate::{
    compile,
    event::Event,
    inspect,
    profile::Floor,
    source::file_name,
    stages::build_context,
    target::{self, Target},
    toolchain::Toolchain,
};

/// The first Genie that computes two RoPEs.
const SECOND_ROPE: SdkVersion = SdkVersion::new(2, 48, 0);

/// A build in progress.
pub(super) struct Build<'a> {
    pub toolchain: &'a Toolchain,
    pub options: &'a LlmOptions,
    pub model: Model,
    pub outline: Outline,
    pub workspace: Workspace,
}

pub(crate) fn build_llm(toolchain: &Toolchain, options: &LlmOptions) -> Result<BuiltBundle> {
    let mut model = source::open_model(toolchain, options)?;
    let (outline, mut forecast) = Outline::new(&model, options)?;
    if outline.table_bytes > 0 {
        model.use_table();
    }
    forecast.device_has_bytes = device_memory(toolchain, options)?;
    let build = Build {
        toolchain,
        options,
        model,
        outline,
        workspace: Workspace::open(&options.output)?,
    };
    toolchain.report(Event::Notice(&format!("{}\n{forecast}", build.summary())));
    forecast.check_room(build.workspace.root())?;
    let sdk = toolchain.sdk()?.clone();
    if build.model.config.has_second_rope() && sdk.version < SECOND_ROPE {
        let message = format!(
            "the model has two RoPEs, and the Genie of QAIRT {} computes only one",
            sdk.version
        );
        return Err(Error::refused(
            Code::LlmUnsupported,
            message,
            "Use --sdk 2.48 or newer.",
        ));
    }

    toolchain.report(Event::Stage("Reading the model"));
    let sources = build
        .model
        .files()
        .par_iter()
        .map(|path| record(path))
        .collect::<Result<Vec<_>>>()?;
    let key = build.resume_key(&sources)?;
    let mut state = build.workspace.resume(&key)?.map_or_else(|| build.begin(), Ok)?;
    let resumed_parts = state.parts.len();
    if resumed_parts > 0 {
        toolchain.report(Event::Notice(&format!(
            "Resuming after part {resumed_parts} of {}",
            forecast.parts
        )));
    }
    for index in resumed_parts..forecast.parts {
        let (finished, states) = build
            .make_part(index, state.states)
            .map_err(|error| build.in_part(index, error))?;
        state.parts.push(finished);
        state.states = states;
        build.workspace.save(&key, &state)?;
    }

    let mut manifest = build.package(&state, sources)?;
    let mut findings = inspect::inspect(toolchain, &build.workspace.bundle())?.findings;
    if findings.iter().any(Finding::is_error) {
        return Err(Error::new(ErrorKind::Refused, findings));
    }
    let verification = build.verify(&state)?;
    manifest.verified = verification.as_ref().map(|verification| verification.passed);
    manifest.write_in(&build.workspace.bundle())?;
    findings.extend(build.model.findings.clone());
    findings.extend(build.model.second_rounding(build.outline.bits));
    findings.extend(verification.iter().flat_map(LlmVerification::findings));
    findings.extend(forecast.lack_of_device_memory());
    let simulated = GraphTime::totals(state.parts.iter().map(|part| &part.times[..]));
    findings.extend(state.parts.into_iter().flat_map(|part| part.findings));
    findings.sort_by_key(|finding| finding.severity);
    let (context, contexts) = (build.outline.context(), build.outline.contexts());
    let shares_weights = build.outline.shares_weights;
    let path = if findings.iter().any(Finding::is_error) {
        build.workspace.keep_as_failed()?
    } else {
        build.workspace.publish()?;
        options.output.clone()
    };
    Ok(BuiltBundle {
        path,
        manifest,
        context,
        contexts,
        shares_weights,
        resumed_parts,
        forecast,
        simulated,
        verification,
        sdk,
        findings,
    })
}

fn device_memory(toolchain: &Toolchain, options: &LlmOptions) -> Result<Option<u64>> {
    let Some(device) = &options.device else { return Ok(None) };
    let mut requested = Target::device(device);
    requested.soc = Some(options.soc);
    let connection = target::resolve(toolchain, &requested)?.connection;
    Ok(connection.and_then(|connection| connection.info.memory_bytes))
}

fn record(path: &Path) -> Result<SourceRecord> {
    Ok(SourceRecord {
        file: file_name(path),
        digest: FileDigest::of_file(path)?,
    })
}

/// The precision of the coarsest layer.
pub(super) fn precision(state: &State) -> Precision {
    state
        .parts
        .iter()
        .filter_map(|part| part.precision)
        .min()
        .unwrap_or(Precision::W8A16)
}

impl Build<'_> {
    fn summary(&self) -> String {
        let Self { model, outline, .. } = self;
        let how = match outline.calibration_tokens() {
            0 => "with the export's encodings".to_owned(),
            tokens => format!("in w{}a16, calibrated on {tokens} tokens", outline.bits),
        };
        let Config { family, layers, .. } = &model.config;
        let parts = outline.cuts.len();
        format!(
            "Building {family} with {layers} layers {how}: {parts} part(s), for a context of {}",
            outline.context()
        )
    }

    /// A hash of all that a part depends on, so that none is taken over from another build.
    fn resume_key(&self, sources: &[SourceRecord]) -> Result<FileDigest> {
        let inputs = (
            compile::program_stamps(self.toolchain)?,
            &self.toolchain.sdk()?.build_id,
            self.options.soc,
            sources,
            &self.model.config,
            &self.outline,
        );
        Ok(FileDigest::of_bytes(
            &serde_json::to_vec(&inputs).map_err(io::Error::from)?,
        ))
    }

    pub fn stage(&self, index: usize, step: &str) {
        self.toolchain.report(Event::Stage(&format!(
            "Part {} of {}: {step}",
            index + 1,
            self.outline.cuts.len()
        )));
    }

    /// Names the part in an error, and says how to go on after the host ran out of memory.
    fn in_part(&self, index: usize, error: Error) -> Error {
        let mut error = error.at(format!("part {} of {}", index + 1, self.outline.cuts.len()));
        for finding in error
            .findings
            .iter_mut()
            .filter(|finding| finding.code == Code::HostOom)
        {
            "Free some memory, and run the same command again: it goes on with this part. A lower --max-memory makes smaller parts, and starts anew."
                .clone_into(&mut finding.fix);
        }
        error
    }

    /// Does what comes before the first part.
    fn begin(&self) -> Result<State> {
        let mut state = State {
            table: None,
            parts: Vec::new(),
            states: HiddenStates::of(&self.outline.corpus),
        };
        let path = self.workspace.bundle().join(EMBEDDING_TABLE);
        let mut file = PendingFile::create(&path)?;
        if let Some((encoding, states)) = self.model.write_embedding(&self.outline.corpus, &mut file)? {
            file.commit()?;
            let digest = FileDigest::of_file(&path)?;
            (state.table, state.states) = (Some(FinishedTable { digest, encoding }), states);
        }
        Ok(state)
    }

    fn make_part(&self, index: usize, before: HiddenStates) -> Result<(FinishedPart, HiddenStates)> {
        let Self {
            toolchain,
            options,
            outline,
            workspace,
            ..
        } = self;
        let cut = &outline.cuts[index];
        self.stage(index, "quantizing");
        let part_options = PartOptions {
            soc: options.soc,
            bits: outline.bits,
            block_size: outline.block_size,
            shapes: &outline.shapes,
            corpus: &outline.corpus,
        };
        let on_block = |done| {
            toolchain.report(Event::Progress {
                done: done as u64,
                total: cut.blocks.len() as u64,
            })
        };
        let Part {
            graphs,
            states,
            test_call,
            findings,
            ..
        } = self.model.make_part(cut, &part_options, before, &on_block)?;
        let precision = graphs[0].layer_counts().into_keys().next();
        let names = outline
            .shapes
            .iter()
            .map(|shape| shape.graph_name(index, outline.cuts.len()));
        let plans: Vec<(String, Plan)> = names.zip(graphs.into_iter().map(|graph| graph.lower())).collect();
        let file = outline.part_names().swap_remove(index);
        let binary = workspace.bundle().join(&file);
        let unshared = workspace.unshared().join(&file);

        // The emulator cannot load shared weights, so the graphs that it is to run are also compiled without sharing.
        let unshared_plans = match outline.emulation {
            Emulation::InGenie if outline.shares_weights => &plans[..],
            Emulation::ByPart if outline.shares_weights => &plans[plans.len() - 1..],
            _ => &[],
        };
        let has_unshared = !unshared_plans.is_empty();
        if has_unshared {
            self.stage(index, "compiling an unshared build for the emulator");
            build_context(toolchain, options.soc, false, unshared_plans.to_vec(), &unshared)?;
        }
        self.stage(index, "compiling");
        let floors = Vec::from_iter(plans.iter().map(|(_, plan)| Floor::of_plan(plan).us()));
        let figures = build_context(toolchain, options.soc, outline.shares_weights, plans, &binary)?;
        let time = |at: usize| {
            Some(GraphTime::new(
                outline.shapes[at],
                figures[at].estimate?.microseconds,
                floors[at],
            ))
        };
        let times: Option<Vec<_>> = (0..figures.len()).map(time).collect();

        let digest = FileDigest::of_file(&binary)?;
        let mut finished = FinishedPart {
            file,
            digest,
            unshared: None,
            precision,
            snr_db: None,
            spill_fill_bytes: self.spill_fill_bytes(&binary)?,
            times: times.unwrap_or_default(),
            findings,
        };
        if outline.emulation == Emulation::ByPart
            && let Some(test_call) = test_call
        {
            finished.snr_db = Some(self.run_alone(index, if has_unshared { &unshared } else { &binary }, test_call)?);
            if has_unshared {
                fs_err::remove_file(&unshared)?;
            }
        } else if has_unshared {
            finished.unshared = Some(FileDigest::of_file(&unshared)?);
        }
        Ok((finished, states))
    }

    /// What a part needs of a buffer that all parts spill into. It is read only where there may be one.
    fn spill_fill_bytes(&self, binary: &Path) -> Result<u64> {
        if self.outline.cuts.len() == 1 || !self.outline.shares_weights {
            return Ok(0);
        }
        let contexts = inspect::inspect(self.toolchain, binary)?.contexts;
        let graphs = contexts.iter().flat_map(|context| &context.graphs);
        Ok(graphs.filter_map(|graph| graph.spill_fill_bytes).max().unwrap_or(0))
    }

    /// Writes all files but the parts and the table into a folder.
    pub fn write_settings(&self, folder: &Path, state: &State, shares_weights: bool) -> Result<Vec<SourceRecord>> {
        let spills = Vec::from_iter(state.parts.iter().map(|part| part.spill_fill_bytes));
        let layout = BundleLayout {
            context: self.outline.context(),
            binaries: self.outline.part_names(),
            shares_weights,
            table: state.table.as_ref().map(|table| table.encoding),
            spill_fill_bytes: BundleLayout::shared_spill_fill(&spills, shares_weights),
        };
        let write = |(name, contents): (&str, String)| {
            PendingFile::with_contents(&folder.join(name), contents.as_bytes())?.commit()?;
            record(&folder.join(name))
        };
        let files = settings_files(&self.model, self.options.soc, &layout, &self.options.decoding)?;
        files.into_iter().map(write).collect()
    }

    fn package(&self, state: &State, sources: Vec<SourceRecord>) -> Result<BundleManifest> {
        let folder = self.workspace.bundle();
        let sdk = self.toolchain.sdk()?;
        let soc = self.options.soc;
        let config = &self.model.config;
        let precision = precision(state).to_string();
        let mut files = self.write_settings(&folder, state, self.outline.shares_weights)?;
        files.extend(state.table.iter().map(|table| SourceRecord {
            file: EMBEDDING_TABLE.to_owned(),
            digest: table.digest.clone(),
        }));
        let manifest = BundleManifest::new(
            SdkRecord {
                version: sdk.version,
                build_id: sdk.build_id.clone(),
            },
            TargetRecord {
                soc: soc.part.clone(),
                htp_arch: soc.htp_arch,
                precision,
            },
            ModelRecord {
                family: config.family.clone(),
                sources,
                calibration_tokens: self.outline.calibration_tokens(),
                start_token: self.model.tokenizer.token_to_prepend()?,
                positions: config.positional_encoding(),
                embedding: state
                    .table
                    .as_ref()
                    .map(|table| embedding_setting(config, table.encoding)),
            },
            state.parts.iter().map(FinishedPart::record).collect(),
            files,
        );
        manifest.write_in(&folder)?;
        Ok(manifest)
    }
}
