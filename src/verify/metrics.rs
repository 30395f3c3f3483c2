//! What the metrics of a model's task say of a build, and how far that can be trusted.

use hexlift_compiler::{LabelledScore, MetricKind, Score};
use hexlift_diag::{Code, Finding};
use serde::{Deserialize, Serialize};

/// What computed the outputs that were scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScoredOn {
    /// hexlift's simulation of the plan, on the CPU.
    Simulation,
    /// Qualcomm's emulator.
    Emulator,
    /// A device's NPU.
    Device,
}

/// One metric of one output, against the float model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MetricCheck {
    /// The metric's name.
    pub name: String,
    /// The output that it measures, or the first of them.
    pub output: String,
    /// The value over all samples. More is better.
    pub value: f64,
    /// The least value that passes. A metric that was not asked for has none, and decides nothing.
    pub limit: Option<f64>,
    /// The number of samples.
    pub samples: usize,
    /// False if the value misses the limit, or if the confirmation fails.
    pub passed: bool,
    /// The range that holds the value over all such data, with a confidence of 95%. One sample may give none.
    pub interval: Option<[f64; 2]>,
    /// What computed the outputs.
    pub scored_on: ScoredOn,
    /// If the simulation did, how some of the samples fared on the emulator.
    pub confirmation: Option<Confirmation>,
    /// The same measure against the labels, for the float model and for the build.
    pub accuracy: Option<LabelledScore>,
    /// All outputs that it measures.
    pub outputs: Vec<String>,
    /// The graph or method that has them.
    pub graph: String,
    /// The part number of the chip that the graph was compiled for, if that is known.
    pub soc: Option<String>,
    /// See [`Score::over_limit`].
    #[serde(skip)]
    pub(crate) over_limit: f64,
}

/// A few samples, on the emulator and in the simulation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Confirmation {
    /// Their number.
    pub samples: usize,
    /// Their value on the emulator, unless they hold nothing to compare.
    pub value: Option<f64>,
    /// Their value in the simulation.
    pub simulated_value: Option<f64>,
    /// False if the emulator does so much worse that all samples would miss the limit on it.
    pub passed: bool,
}

/// Four decimals, or as many as it takes to tell a value from its limit.
pub(crate) fn shown_beside(value: f64, limit: f64) -> String {
    let differs = |text: &String| {
        text.parse()
            .is_ok_and(|rounded: f64| (rounded < limit) == (value < limit))
    };
    let text = (4..12).map(|digits| format!("{value:.digits$}")).find(differs);
    text.unwrap_or_else(|| value.to_string())
}

impl MetricCheck {
    pub(super) fn new(score: &Score, decides: bool, scored_on: ScoredOn) -> Self {
        Self {
            name: score.name.clone(),
            output: score.output.clone(),
            value: score.value,
            limit: decides.then_some(score.limit),
            samples: score.samples,
            passed: !decides || score.value >= score.limit,
            interval: score.interval,
            scored_on,
            confirmation: None,
            accuracy: score.accuracy,
            outputs: score.outputs.clone(),
            graph: String::new(),
            soc: None,
            over_limit: score.over_limit(),
        }
    }

    /// Adds the scores of the same few samples on the emulator and in the simulation. The simulation leaves out the
    /// kernels' own errors, so the emulator can be worse even though it follows the plan.
    pub(super) fn confirm(&mut self, emulated: &Score, simulated: &Score) {
        let loss = simulated.value - emulated.value;
        let would_miss = self
            .limit
            .is_some_and(|limit| emulated.value < limit && self.value - loss < limit);
        // Near ties fall either way. More misses count only beyond two standard deviations.
        let misses = |score: &Score| score.compared.map(|compared| compared * (1.0 - score.value));
        let is_beyond_chance = match (misses(emulated), misses(simulated)) {
            (Some(emulated), Some(simulated)) => emulated - simulated > 2.0 * (emulated + simulated).sqrt(),
            // A user's function may count hits too.
            _ if emulated.kind == MetricKind::Custom => emulated.interval.is_none_or(|[_, high]| high < emulated.limit),
            _ => true,
        };
        let passed = !(would_miss && is_beyond_chance);
        if !passed {
            self.passed = false;
            self.over_limit = self.over_limit.max(emulated.over_limit());
        }
        let value = |score: &Score| (score.compared != Some(0.0)).then_some(score.value);
        self.confirmation = Some(Confirmation {
            samples: emulated.samples,
            value: value(emulated),
            simulated_value: value(simulated),
            passed,
        });
    }

    /// The value with four decimals, or with more if it takes those to see on which side of the limit it is.
    pub fn shown_value(&self) -> String {
        shown_beside(self.value, self.limit.unwrap_or(f64::NEG_INFINITY))
    }

    /// An error if it failed, and a warning if it may have passed by chance.
    pub(super) fn finding(&self) -> Option<Finding> {
        let limit = self.limit?;
        let Self {
            name, output, samples, ..
        } = self;
        let subject = format!("{name} of `{output}` is {} on {samples} sample(s)", self.shown_value());
        let doubt = match self.interval {
            Some([low, high]) if low >= limit || high < limit => None,
            Some([low, high]) => Some(format!(
                "its 95% interval is {} to {}",
                shown_beside(low, limit),
                shown_beside(high, limit)
            )),
            None => Some("one sample gives no interval".to_owned()),
        };
        if self.passed {
            let message = format!("{subject}, too few to be sure of the limit of {limit}: {}", doubt?);
            return Some(Finding::warning(
                Code::MetricUncertain,
                message,
                "Pass more samples with --input.",
            ));
        }
        let message = match self.confirmation {
            Some(Confirmation {
                samples: few,
                value: Some(value),
                ..
            }) if self.value >= limit => format!(
                "{subject} in the simulation, but {} on {few} of them on the emulator, and the limit is {limit}",
                shown_beside(value, limit)
            ),
            _ => format!("{subject}, and the limit is {limit}"),
        };
        let mut fix = format!(
            "Use more bits with --precision, or more typical calibration data. If the model does its task well enough as it is, lower the limit of {name}."
        );
        if let Some(doubt) = doubt {
            fix += &format!(" More samples may pass: {doubt}.");
        }
        Some(Finding::error(Code::VerificationFailed, message, fix))
    }
}

#[cfg(test)]
mod tests {
    use hexlift_compiler::{ScoredSample, Task};
    use hexlift_ir::Imported;
    use hexlift_tensor::Tensor;

    use super::*;
    use crate::verify::test_set::ports_of;

    /// The score of `count` samples of two classes, of which the first `misses` have the other class.
    fn score(metric: &str, misses: usize, count: usize) -> Score {
        let [right, wrong] = [[1.0, 0.9], [0.6, 1.0]].map(|scores| Tensor::from_f32(&[1, 2], scores));
        let task = Task::of(&Imported::default()).with_outputs(ports_of(&vec![("y".to_owned(), right.clone())]));
        let mut scorer = task.scorer(&[metric.parse().unwrap()]).unwrap();
        for index in 0..count {
            let sample = ScoredSample {
                inputs: &[],
                expected: std::slice::from_ref(&right),
                actual: std::slice::from_ref(if index < misses { &wrong } else { &right }),
                labels: None,
            };
            scorer.add(sample).unwrap();
        }
        scorer.scores().remove(0)
    }

    #[test]
    fn the_emulator_overrules_the_simulation_unless_chance_explains_it() {
        for (metric, misses, passes) in [
            ("top1", 1, true),
            ("top1", 6, false),
            ("cosine", 1, true),
            ("cosine", 6, false),
        ] {
            let mut check = MetricCheck::new(&score(metric, 0, 200), true, ScoredOn::Simulation);
            check.confirm(&score(metric, misses, 8), &score(metric, 0, 8));
            assert_eq!(
                (check.passed, check.finding().is_none()),
                (passes, passes),
                "{metric}, {misses}"
            );
            assert_eq!(check.over_limit <= 1.0, passes);
        }
    }

    #[test]
    fn a_value_under_its_limit_is_not_rounded_up_to_it() {
        assert_eq!(
            [0.989_996, 0.995].map(|value| shown_beside(value, 0.99)),
            ["0.989996", "0.9950"]
        );
    }
}
