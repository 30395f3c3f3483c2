//! The first question of a verdict: did the NPU compute what was planned?

use hexlift_compiler::{Deviation, Program};
use hexlift_diag::{Code, Finding};
use hexlift_tensor::Tensor;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::reference::{OutputResults, Reference};
use crate::data::NamedTensors;

pub(super) const REPORT_FAULT: &str = "This is a fault in Qualcomm's compiler or in hexlift, not a lack of precision. Try another SDK with --sdk, and please report it.";

/// What is known of the plans that an artifact was compiled from.
pub(crate) enum Plans<'a> {
    Unknown,
    Whole(&'a Program),
    Partitions {
        /// Each under the name of its graph.
        programs: Vec<(&'a str, &'a Program)>,
        /// How each compared with its simulation, on inputs of its own.
        checks: Vec<PlanCheck>,
    },
}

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
        let Self {
            name,
            deviation,
            snr_db,
            ..
        } = self;
        let message = format!(
            "the NPU did not compute what was planned: output `{name}` agrees with hexlift's simulation to {snr_db:.1} dB, and is {deviation:.1} times as far off as rounding explains"
        );
        (!self.passed).then(|| Finding::error(Code::CompilerFault, message, REPORT_FAULT))
    }
}

/// A check for each output, or none if a value overflows: then the NPU follows no plan, and the outputs show it.
pub(super) fn check(program: &Program, reference: &Reference, results: &[OutputResults]) -> Vec<PlanCheck> {
    let check = |(deviation, result): (Deviation, &OutputResults)| PlanCheck {
        name: result.name.clone(),
        graph: String::new(),
        soc: None,
        deviation: deviation.ratio(),
        threshold: Deviation::LIMIT,
        snr_db: deviation.noise().db(),
        passed: deviation.is_explained(),
    };
    deviations(program, reference, results)
        .unwrap_or_default()
        .into_iter()
        .zip(results)
        .map(check)
        .collect()
}

fn deviations(program: &Program, reference: &Reference, results: &[OutputResults]) -> Option<Vec<Deviation>> {
    let described = &reference.samples.outputs;
    // With a seed, errors the size of the NPU's are injected.
    let simulate_all = |seed: Option<u64>| -> Option<Vec<Vec<Tensor>>> {
        let simulate = |(number, sample): (usize, &NamedTensors)| {
            let inputs: Vec<_> = sample.iter().map(|(_, tensor)| tensor.clone()).collect();
            let outputs = program.simulate_plan(&inputs, seed.map(|seed| seed << 32 | number as u64))?;
            Some(
                outputs
                    .iter()
                    .zip(results)
                    .map(|(output, result)| described.dequantized(&result.name, output))
                    .collect(),
            )
        };
        reference.samples.inputs.par_iter().enumerate().map(simulate).collect()
    };

    let simulated = simulate_all(None)?;
    let mut deviations = Vec::new();
    for (index, result) in results.iter().enumerate() {
        let mut deviation = Deviation::new(&described.parts(&result.name, &result.pairs[0].1));
        for ((actual, float), outputs) in result.pairs.iter().zip(&simulated) {
            deviation.add_result(actual, &outputs[index], float);
        }
        deviations.push(deviation);
    }

    let mut has_measured_errors = false;
    for seed in 0..Deviation::MOST_SIMULATIONS {
        if deviations.iter().all(Deviation::is_explained) {
            return Some(deviations);
        }
        // The injected errors themselves can cause an overflow or an invalid index, which says nothing of the NPU.
        let Some(with_errors) = simulate_all(Some(seed)) else {
            continue;
        };
        has_measured_errors = true;
        for (with_errors, outputs) in with_errors.iter().zip(&simulated) {
            for (index, deviation) in deviations.iter_mut().enumerate() {
                deviation.add_simulation(&with_errors[index], &outputs[index]);
            }
        }
    }
    has_measured_errors.then_some(deviations)
}

#[cfg(test)]
mod tests {
    use hexlift_compiler::{PassOptions, optimize};
    use hexlift_ir::{Graph, Imported};
    use hexlift_tensor::{DType, FP16_MAX, TensorType};

    use super::*;
    use crate::verify::Samples;

    /// Checks a product whose elements are just within fp16, and a negation that the NPU got half of. Also returns how
    /// many of the simulations with errors do not overflow.
    fn check_halved(elements: usize) -> (Vec<PlanCheck>, usize) {
        let mut g = Graph::default();
        let x = g
            .add_model_input("x", TensorType::new(DType::Float32, [elements]))
            .unwrap();
        let [large, negated] = [FP16_MAX, -1.0].map(|factor| g.scale(x, factor).unwrap());
        g.add_output("large", large);
        g.add_output("negated", negated);
        let model = Imported::from(g);
        let program = optimize(&model, &PassOptions::default()).in_fp16();

        let input = Tensor::from_f32(&[elements], vec![0.9995; elements]);
        let inputs = std::slice::from_ref(&input);
        let finite =
            (0..Deviation::MOST_SIMULATIONS).filter_map(|seed| program.simulate_plan(inputs, Some(seed << 32)));
        let [large, negated] = model.run(inputs).unwrap().try_into().unwrap();
        let results = [
            OutputResults {
                name: "large".to_owned(),
                pairs: vec![(large.clone(), large)],
            },
            OutputResults {
                name: "negated".to_owned(),
                pairs: vec![(negated.map(|y| y / 2.0), negated)],
            },
        ];
        let mut samples = Samples::empty(&model);
        samples.inputs.push(vec![("x".to_owned(), input.clone())]);
        (
            check(&program, &Reference::of_graph(samples, Vec::new()), &results),
            finite.count(),
        )
    }

    #[test]
    fn injected_errors_that_overflow_do_not_hide_a_miscompile() {
        let (checks, finite) = check_halved(1);
        assert!((1..Deviation::MOST_SIMULATIONS as usize).contains(&finite), "{finite}");
        assert_eq!(
            Vec::from_iter(checks.iter().map(|check| check.passed)),
            [true, false],
            "{checks:?}"
        );
    }

    #[test]
    fn there_is_no_verdict_if_every_simulation_with_errors_overflows() {
        let (checks, finite) = check_halved(4096);
        assert_eq!((checks.len(), finite), (0, 0));
    }
}
