//! The first question of a verdict: did the NPU compute what was planned?

use hexlift_compiler::{Deviation, Program};
use hexlift_diag::{Code, Finding};
use hexlift_tensor::Tensor;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{OutputResults, Samples};

pub(super) const REPORT_FAULT: &str = "This is a fault in Qualcomm's compiler or in hexlift, not a lack of precision. Try another SDK with --sdk, and please report it.";

/// How one output compared with hexlift's simulation of the same graph, in the same number formats.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanCheck {
    /// The output's name in the model.
    pub name: String,
    /// The graph or method that has it.
    pub graph: String,
    /// The part number of the chip that the graph was compiled for.
    pub soc: Option<String>,
    /// The distance from the simulation, as a multiple of what errors in the last bits of each operator cause.
    pub deviation: f64,
    /// The largest deviation that passes.
    pub threshold: f64,
    /// The signal-to-noise ratio against the simulation, in decibels.
    pub snr_db: f64,
    /// Whether it passed.
    pub passed: bool,
}

impl PlanCheck {
    pub(super) fn finding(&self) -> Option<Finding> {
        let Self { name, deviation, snr_db, .. } = self;
        let message = format!(
            "the NPU did not compute what was planned: output `{name}` agrees with hexlift's simulation to {snr_db:.1} dB, and is {deviation:.1} times as far off as rounding explains"
        );
        (!self.passed).then(|| Finding::error(Code::CompilerFault, message, REPORT_FAULT))
    }
}

/// A check for each output, or none if a value overflows: then the NPU follows no plan, and the outputs show it.
pub(super) fn check(program: &Program, samples: &Samples, results: &[OutputResults]) -> Vec<PlanCheck> {
    let check = |(deviation, result): (Deviation, &OutputResults)| PlanCheck {
        name: result.name.clone(),
        graph: String::new(),
        soc: None,
        deviation: deviation.ratio(),
        threshold: Deviation::LIMIT,
        snr_db: deviation.noise().db(),
        passed: deviation.is_explained(),
    };
    deviations(program, samples, results).unwrap_or_default().into_iter().zip(results).map(check).collect()
}

fn deviations(program: &Program, samples: &Samples, results: &[OutputResults]) -> Option<Vec<Deviation>> {
    let numbers: Vec<usize> = (0..samples.inputs.len()).collect();
    let simulate_all = |round: Option<u64>| -> Option<Vec<Vec<Tensor>>> {
        let simulate = |&number: &usize| {
            let inputs: Vec<_> = samples.inputs[number].iter().map(|(_, tensor)| tensor.clone()).collect();
            let outputs = program.simulate_plan(&inputs, round.map(|round| round << 32 | number as u64))?;
            Some(outputs.iter().zip(results).map(|(output, result)| samples.as_reals(&result.name, output)).collect())
        };
        numbers.par_iter().map(simulate).collect()
    };
    let simulated = simulate_all(None)?;
    let mut deviations = Vec::new();
    for (index, result) in results.iter().enumerate() {
        let mut deviation = Deviation::new(&samples.parts_of(&result.name, &result.pairs[0].1));
        for ((actual, float), outputs) in result.pairs.iter().zip(&simulated) {
            deviation.add_result(actual, &outputs[index], float);
        }
        deviations.push(deviation);
    }
    for round in 0..Deviation::MOST_SIMULATIONS {
        if deviations.iter().all(Deviation::is_explained) {
            break;
        }
        for (with_errors, outputs) in simulate_all(Some(round))?.iter().zip(&simulated) {
            for (index, deviation) in deviations.iter_mut().enumerate() {
                deviation.add_simulation(&with_errors[index], &outputs[index]);
            }
        }
    }
    Some(deviations)
}
