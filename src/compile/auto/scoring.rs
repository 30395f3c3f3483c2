//! Scores a program in simulation, and asks for a margin: a build that is chosen for passing on some samples has to pass
//! on others too.

use std::time::Instant;

use hexlift_compiler::{MetricKind, Program, Score, ScoredSample, Scorer};
use hexlift_diag::{Error, Result};
use hexlift_tensor::Tensor;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{
    compile::holdout::spaced,
    event::Event,
    toolchain::Toolchain,
    verify::{TestSet, too_few},
};

/// No verdict is taken for certain on fewer samples.
const FEWEST_FOR_CERTAINTY: usize = 16;
/// The share of a 95% interval's lower half that gives a one-sided confidence of 90%.
const NINETY_PERCENT: f64 = 0.65;

/// A top class changes too seldom to count well. But it does so about in proportion to the error, so the changes are
/// counted with the error magnified by each of these.
const MAGNIFICATIONS: [f32; 2] = [3.0, -3.0];
/// The share of the allowed changes that this count may forecast.
const FORECAST_SHARE: f64 = 0.75;
/// The share of them that may really occur. The forecast is too low where a few samples have most of the error.
const COUNTED_SHARE: f64 = 2.0 / 3.0;

/// The samples with the float model's outputs, a file each, so that their number takes no memory.
pub(super) struct Examination {
    folder: TempDir,
    count: usize,
    /// It has no samples yet.
    scorer: Scorer,
    /// Whether a top class can be forecast, which takes outputs that are floats.
    magnifies: bool,
}

#[derive(Serialize, Deserialize)]
struct Question {
    inputs: Vec<Tensor>,
    expected: Vec<Tensor>,
}

pub(super) enum Grade {
    Scored {
        /// The metric that is furthest from passing.
        worst: Box<Score>,
        /// Whether every metric passes with its margin.
        is_safe: bool,
        /// Whether they do so for a build that was not picked among many, which takes less.
        is_safe_alone: bool,
    },
    Overflows,
    OutOfTime,
}

impl Examination {
    /// Runs the float model on at most `most` samples of the set.
    pub fn new(toolchain: &Toolchain, set: &TestSet, most: usize) -> Result<Self> {
        let total = set.scored.len();
        let mut set = set.clone();
        set.scored = spaced(most.min(total), total).map(|at| set.scored[at]).collect();
        // Samples often come sorted, and scoring may stop early.
        let mut order: Vec<usize> = (0..set.scored.len()).collect();
        order.sort_by_key(|at| at.reverse_bits());
        set.scored = order.into_iter().map(|at| set.scored[at]).collect();

        let mut this = Self {
            folder: tempfile::Builder::new().prefix("hexlift-").tempdir()?,
            count: 0,
            scorer: set.scorer.clone(),
            magnifies: set.scorer.scores().iter().all(|score| score.kind != MetricKind::Custom),
        };
        let mut flawless = set.scorer.clone();
        set.run_float_model(toolchain, |inputs, expected| {
            flawless.add(ScoredSample {
                inputs: &inputs,
                expected: &expected,
                actual: &expected,
                labels: None,
            })?;
            this.magnifies &= expected.iter().all(|output| output.dtype().is_float());
            let bytes = postcard::to_stdvec(&Question { inputs, expected }).expect("it has only plain fields");
            fs_err::write(this.folder.path().join(this.count.to_string()), bytes)?;
            this.count += 1;
            Ok(())
        })?;
        if let Some(message) = flawless.scores().iter().find_map(Score::lack) {
            return Err(too_few(message));
        }
        this.magnifies &= this.scorer.scores().iter().any(|score| score.kind == MetricKind::Top1);
        Ok(this)
    }

    fn question(&self, index: usize) -> Result<Question> {
        let bytes = fs_err::read(self.folder.path().join(index.to_string()))?;
        postcard::from_bytes(&bytes).map_err(|error| Error::internal(format!("a stored sample is damaged: {error}")))
    }

    pub fn grade(&self, toolchain: &Toolchain, program: &Program, deadline: Option<Instant>) -> Result<Grade> {
        let mut scorer = self.scorer.clone();
        let mut magnified = self.scorer.clone();
        let batch = 2 * rayon::current_num_threads().min(8);
        for first in (0..self.count).step_by(batch) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Grade::OutOfTime);
            }
            toolchain.report(Event::Progress {
                done: first as u64,
                total: self.count as u64,
            });
            let answer = |index: usize| {
                let question = self.question(index)?;
                Ok((program.simulate_plan(&question.inputs, None), question))
            };
            let indices = first..self.count.min(first + batch);
            let answers: Vec<_> = indices.clone().into_par_iter().map(answer).collect::<Result<_>>()?;
            for (index, (actual, Question { inputs, expected })) in indices.zip(answers) {
                let Some(actual) = actual else {
                    return Ok(Grade::Overflows);
                };
                let sample = ScoredSample {
                    inputs: &inputs,
                    expected: &expected,
                    actual: &actual,
                    labels: None,
                };
                scorer.add(sample)?;
                if self.magnifies {
                    for factor in MAGNIFICATIONS {
                        let actual = &with_errors_times(factor, &actual, &expected);
                        magnified.add(ScoredSample { actual, ..sample })?;
                    }
                }
                // At fixed counts, so that the verdict does not depend on the number of cores.
                if (index + 1).is_multiple_of(FEWEST_FOR_CERTAINTY) && is_settled(&scorer.scores()) {
                    return Ok(self.graded(&scorer, &magnified));
                }
            }
        }
        Ok(self.graded(&scorer, &magnified))
    }

    fn graded(&self, scorer: &Scorer, magnified: &Scorer) -> Grade {
        let scores = scorer.scores();
        let mut is_safe = scorer.passes();
        let mut is_safe_alone = is_safe;
        for (score, magnified) in scores.iter().zip(magnified.scores()) {
            let lower_half = score.interval.map_or(0.0, |[low, _]| score.value - low);
            let is_confident = score.value - NINETY_PERCENT * lower_half >= score.limit;
            if self.magnifies && score.kind == MetricKind::Top1 {
                let allowed = 1.0 - score.limit;
                let forecast = (1.0 - magnified.value) / f64::from(MAGNIFICATIONS[0]);
                let is_forecast_low = forecast <= FORECAST_SHARE * allowed;
                is_safe &= is_forecast_low && 1.0 - score.value <= COUNTED_SHARE * allowed;
                is_safe_alone &= is_forecast_low || is_confident;
            } else {
                let has_margin = is_confident || (score.compared.is_some() && score.value == 1.0);
                is_safe &= has_margin;
                is_safe_alone &= has_margin;
            }
        }
        let worst = scores
            .into_iter()
            .max_by(|a, b| a.over_limit().total_cmp(&b.over_limit()));
        Grade::Scored {
            worst: Box::new(worst.expect("there is a metric")),
            is_safe,
            is_safe_alone,
        }
    }
}

/// Whether more samples would hardly change the verdict: a metric has certainly failed, or all have plenty to spare.
fn is_settled(scores: &[Score]) -> bool {
    let has_failed = |score: &Score| score.is_certain() && score.value < score.limit && score.lack().is_none();
    let has_spare = |score: &Score| {
        let is_far = |[low, _]: [f64; 2]| score.value - 2.0 * (score.value - low) >= score.limit;
        score.passed && score.interval.is_some_and(is_far)
    };
    scores.iter().any(has_failed) || scores.iter().all(has_spare)
}

fn with_errors_times(factor: f32, actual: &[Tensor], expected: &[Tensor]) -> Vec<Tensor> {
    let magnify = |(actual, expected): (&Tensor, &Tensor)| {
        let [own, float] = [actual, expected].map(Tensor::floats);
        let pairs = own.iter().zip(float.iter());
        let moved = pairs.map(|(&own, &float)| {
            if float.is_finite() {
                float + factor * (own - float)
            } else {
                own
            }
        });
        Tensor::from_f32(expected.shape(), moved)
    };
    actual.iter().zip(expected).map(magnify).collect()
}
