//! `--target-snr`: searches in simulation, and confirms on the emulator.

use hexlift_compiler::{Noise, QuantizeSetup, Quantized, Quantizer};
use hexlift_diag::{Code, Finding, Result};
use hexlift_target::Soc;

use super::driver::Driver;
use crate::{
    data::NamedTensors,
    stages::{ScratchBuild, tensors},
};

const MOST_ATTEMPTS: u32 = 4;

struct Attempt {
    quantized: Quantized,
    /// The signal-to-noise ratio on the emulator.
    reached_db: f64,
}

/// Where the emulator falls short of the simulation, the next attempt aims higher by as much. If the target is out of
/// reach, the best attempt is returned with an error among its findings.
pub(super) fn search(
    driver: Driver,
    quantizer: &Quantizer,
    setup: &QuantizeSetup,
    soc: &'static Soc,
    samples: &[NamedTensors],
    target_db: f64,
) -> Result<Quantized> {
    let inputs: Vec<_> = samples.iter().cloned().map(tensors).collect();
    let expected = inputs.iter().map(|sample| quantizer.optimized().graph().run(sample)).collect::<Result<Vec<_>>>()?;
    let mut aim_db = target_db;
    let mut best: Option<Attempt> = None;
    for attempt in 1..=MOST_ATTEMPTS {
        driver.begin(&format!("Searching for the fewest layers that give {aim_db:.1} dB"));
        let quantized = quantizer.quantize_to_target(soc, &inputs, aim_db)?;
        if best.as_ref().is_none_or(|best| best.quantized.promoted != quantized.promoted) {
            let build = ScratchBuild::new(driver.toolchain, quantized.program.lower(), soc, None)?;
            let actual: Vec<_> = build.run(driver.toolchain, samples, None)?.into_iter().map(tensors).collect();
            let reached_db = Noise::of_worst_output(setup.output_parts(), &actual, &expected).db();
            if reached_db >= target_db {
                return Ok(quantized);
            }
            if best.as_ref().is_none_or(|best| best.reached_db <= reached_db) {
                best = Some(Attempt { quantized, reached_db });
            }
        }
        aim_db += best.as_ref().map_or(0.0, |best| target_db - best.reached_db) + f64::from(attempt);
    }

    let Attempt { mut quantized, reached_db } = best.expect("there was an attempt");
    let message =
        format!("the target of {target_db} dB is out of reach: the best choice gives {reached_db:.1} dB on the emulator");
    let fix = "Lower --target-snr, or find what limits it with `hexlift verify --layers`.";
    quantized.findings.insert(0, Finding::error(Code::VerificationFailed, message, fix));
    Ok(quantized)
}
