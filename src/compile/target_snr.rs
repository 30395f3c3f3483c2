//! `--target-snr`: searches in simulation, and confirms on the emulator.

use hexlift_compiler::{QuantizeSetup, Quantized, Quantizer};
use hexlift_diag::{Code, Finding, Result};
use hexlift_target::Soc;

use super::{accuracy, candidate::Candidate, driver::Driver, model::Model};
use crate::{
    data::NamedTensors,
    stages::{BuildError, Recipe, ScratchBuild, tensors},
};

const MOST_ATTEMPTS: u32 = 4;

struct Attempt {
    quantized: Quantized,
    /// The signal-to-noise ratio on the emulator.
    reached_db: f64,
}

fn out_of_reach(target_db: f64, reached_db: f64) -> Finding {
    let message = format!(
        "the target of {target_db} dB is out of reach: the best choice gives {reached_db:.1} dB on the emulator"
    );
    let fix = "Lower --target-snr, or find what limits it with `hexlift verify --layers`.";
    Finding::error(Code::VerificationFailed, message, fix)
}

/// Builds a recipe. Each graph is searched by itself, but the errors of partitions add up and the CPU's nodes can
/// magnify them. So where verification finds a partitioned model short of the target, its partitions aim higher.
pub(super) fn search(driver: Driver, models: Vec<Model>, recipe: &Recipe) -> Result<Candidate, BuildError> {
    let is_partitioned = models.iter().any(|model| model.split.is_some());
    let target_db = match recipe.target_snr_db {
        Some(target_db) if is_partitioned => target_db,
        _ => return accuracy::search(driver, models, recipe),
    };
    let mut aim_db = target_db;
    let mut attempt = 1;
    loop {
        let recipe = Recipe {
            target_snr_db: Some(aim_db),
            ..recipe.clone()
        };
        let mut candidate = accuracy::search(driver, models.clone(), &recipe)?;
        let outputs = candidate
            .verification
            .iter()
            .flat_map(|verification| &verification.outputs);
        let reached_db = outputs.filter_map(|check| check.snr_db).fold(f64::INFINITY, f64::min);
        // What a partition missed was only its aim.
        let is_miss = |finding: &Finding| finding.code == Code::VerificationFailed;
        let can_aim_higher =
            attempt < MOST_ATTEMPTS && reached_db.is_finite() && !candidate.findings.iter().any(is_miss);
        candidate.findings.retain(|finding| !is_miss(finding));
        if reached_db >= target_db {
            return Ok(candidate);
        }
        if !can_aim_higher {
            candidate.findings.push(out_of_reach(target_db, reached_db));
            return Ok(candidate);
        }
        aim_db += target_db - reached_db + f64::from(attempt);
        attempt += 1;
    }
}

/// Quantizes one graph. Where the emulator falls short of the simulation, the next attempt aims higher by as much. If
/// the target is out of reach, the best attempt is returned with an error among its findings.
pub(super) fn quantize(
    driver: Driver,
    quantizer: &Quantizer,
    setup: &QuantizeSetup,
    soc: &'static Soc,
    samples: &[NamedTensors],
    target_db: f64,
) -> Result<Quantized> {
    let inputs: Vec<_> = samples.iter().cloned().map(tensors).collect();
    let expected = inputs
        .iter()
        .map(|sample| quantizer.optimized().graph().run(sample))
        .collect::<Result<Vec<_>>>()?;
    let mut aim_db = target_db;
    let mut best: Option<Attempt> = None;
    for attempt in 1..=MOST_ATTEMPTS {
        driver.begin(&format!("Searching for the fewest layers that give {aim_db:.1} dB"));
        let quantized = quantizer.quantize_to_target(soc, &inputs, aim_db)?;
        if best
            .as_ref()
            .is_none_or(|best| best.quantized.promoted != quantized.promoted)
        {
            let build = ScratchBuild::new(driver.toolchain, quantized.program.lower(), soc, None)?;
            let actual: Vec<_> = build
                .run(driver.toolchain, samples, None)?
                .into_iter()
                .map(tensors)
                .collect();
            let reached_db = setup.worst_noise(&inputs, &actual, &expected).db();
            if reached_db >= target_db {
                return Ok(quantized);
            }
            if best.as_ref().is_none_or(|best| best.reached_db <= reached_db) {
                best = Some(Attempt { quantized, reached_db });
            }
        }
        aim_db += best.as_ref().map_or(0.0, |best| target_db - best.reached_db) + f64::from(attempt);
    }

    let Attempt {
        mut quantized,
        reached_db,
    } = best.expect("there was an attempt");
    quantized.findings.insert(0, out_of_reach(target_db, reached_db));
    Ok(quantized)
}
