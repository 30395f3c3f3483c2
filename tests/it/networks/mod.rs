//! Seeded graphs like real networks, compiled and emulated in each precision, for chips from V68 to V81.
//!
//! `HEXLIFT_SEEDS=0..1000` tries more of them than the few that every run does. The first ones that fail are shrunk,
//! and kept under `target/tmp/networks`.

mod blocks;
mod network;
mod odd_steps;
mod shrink;

use std::path::Path;

use hexlift::{Code, Data, Precision, Soc, Verification};

use self::shrink::{Case, shrink};
use crate::{
    models::seeds,
    support::{Folder, session},
};

const MOST_SHRUNK: usize = 8;

/// One for each architecture. The last has no fp16.
const CHIPS: [&str; 6] = ["SM8450", "SM8550", "SM8650", "SM8750", "SM8850", "QCS6490"];

fn verify(case: &Case, soc: &str, precision: Precision) -> hexlift::Result<Verification> {
    let folder = Folder::new();
    folder.write("model.onnx", case.model.to_bytes());
    let mut options = folder.options_without_repair(Soc::find(soc)?);
    options.output = Some(folder.path("model.bin"));
    let data = vec![Data::Samples(vec![case.sample.clone()])];
    if precision == Precision::Fp16 {
        options.data = data;
    } else {
        (options.calibration, options.quantize.precision) = (data, Some(precision));
    }
    Ok(session().compile(&options)?.verification.unwrap())
}

/// Why a case fails. It may not be refused, crash, differ from its plan, or be too far from the float model.
fn failure(case: &Case, soc: &str, precision: Precision) -> Option<hexlift::Finding> {
    match verify(case, soc, precision) {
        Ok(verification) => verification.findings.into_iter().next(),
        Err(error) => error.findings.into_iter().next(),
    }
}

/// A graph may be too ill-conditioned for its precision, and is then rightly turned down. More than this share of them
/// would point to a fault in the quantizer.
const MOST_TOO_NOISY: f64 = 0.01;

fn assert_networks_are_right(precision: Precision, chips: &[&str]) {
    let (seeds, mut failures, mut too_noisy) = (seeds(0..25), Vec::new(), Vec::new());
    for seed in seeds.clone() {
        let mut network = blocks::generate(seed);
        let mut case = Case {
            sample: network.sample(),
            model: network.g.model(),
        };
        let soc = chips[seed as usize % chips.len()];
        let Some(finding) = failure(&case, soc, precision) else {
            continue;
        };
        let is_noise = finding.code == Code::VerificationFailed;
        if !is_noise && failures.len() < MOST_SHRUNK {
            case = shrink(case, |case| {
                failure(case, soc, precision).is_some_and(|it| it.code == finding.code)
            });
        }
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("networks/{precision}-{soc}-{seed}"));
        fs_err::create_dir_all(&folder).unwrap();
        fs_err::write(folder.join("model.onnx"), case.model.to_bytes()).unwrap();
        hexlift::write_npz(&folder.join("sample.npz"), &[case.sample]).unwrap();
        let operators: Vec<_> = case
            .model
            .graph
            .nodes
            .iter()
            .map(|node| node.op_type.as_str())
            .collect();
        let report = format!("{}: {} {operators:?}", folder.display(), finding.message);
        if is_noise {
            too_noisy.push(report)
        } else {
            failures.push(report)
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(
        too_noisy.len() as f64 <= MOST_TOO_NOISY * seeds.count() as f64,
        "{}",
        too_noisy.join("\n")
    );
}

#[test]
fn networks_are_right_in_fp16() {
    assert_networks_are_right(Precision::Fp16, &CHIPS[..5]);
}

#[test]
fn networks_are_right_in_w8a16() {
    assert_networks_are_right(Precision::W8A16, &CHIPS);
}

#[test]
fn networks_are_right_in_w8a8() {
    assert_networks_are_right(Precision::W8A8, &CHIPS);
}
