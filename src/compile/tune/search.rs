//! The greedy search of `--tune`, timed on the simulator or on a device.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hexlift_compiler::Choice;
use hexlift_diag::{Code, Error, Finding, Result};

use super::{
    Tuning, TuningTrial,
    change::{Change, changes},
    score::Score,
};
use crate::{
    compile::{
        driver::Driver,
        estimate::{Estimate, Estimator, Simulated},
        model::Model,
        saved_ranges::{CALIBRATE, NO_RANGE},
    },
    parallel,
    stages::{BuildError, Choices, Recipe},
};

/// What timing one recipe gave.
struct Timed {
    score: Score,
    compiler_time: Duration,
    /// Each choice that was possible, and whether it was taken.
    decisions: BTreeSet<(Choice, bool)>,
    weight_bytes: u64,
}

struct TriedChange {
    change: Change,
    outcome: Result<Timed, BuildError>,
    elapsed: Duration,
}

pub(super) struct Search<'a> {
    pub driver: Driver<'a>,
    /// The driver of the trials, which reports no progress, and verifies on the device if there is one.
    pub quiet: Driver<'a>,
    pub estimator: Estimator<'a>,
    pub models: &'a [Model],
    pub recipe: &'a Recipe,
}

impl Search<'_> {
    fn time(&self, choices: Choices, deadline: Option<Instant>) -> Result<Timed, BuildError> {
        let recipe = self.recipe.with_choices(choices);
        if self.quiet.device.is_some() {
            return self.measure(&recipe, deadline);
        }
        let simulated = self.estimator.simulate(&recipe, deadline)?;
        let score = Score {
            microseconds: simulated.microseconds.ok_or_else(no_simulation)?,
            uncosted_ops: simulated.uncosted_ops,
            traffic_bytes: simulated.traffic_bytes,
            is_right: true,
        };
        let Simulated {
            compiler_time,
            decisions,
            weight_bytes,
            ..
        } = simulated;
        Ok(Timed {
            score,
            compiler_time,
            decisions,
            weight_bytes,
        })
    }

    /// A device also judges the results, which takes true ranges. So here a trial is a whole build.
    fn measure(&self, recipe: &Recipe, deadline: Option<Instant>) -> Result<Timed, BuildError> {
        let Estimate {
            decisions,
            weight_bytes,
            ..
        } = self.estimator.plans(recipe)?;
        let candidate = Driver { deadline, ..self.quiet }.candidate(self.models.to_vec(), recipe)?;
        let microseconds = candidate.latency_us.ok_or_else(|| {
            let fix = "Use hexlift's own runner, which `hexlift runner build` makes.";
            Error::refused(Code::Usage, "the runner on the device tells no time", fix)
        })?;
        let score = Score {
            microseconds,
            uncosted_ops: 0,
            traffic_bytes: 0,
            is_right: candidate.passed(),
        };
        Ok(Timed {
            score,
            compiler_time: candidate.compiler_time(),
            decisions,
            weight_bytes,
        })
    }

    /// Tries some changes to `choices` side by side. The fastest is returned first.
    fn try_all(&self, changes: Vec<Change>, choices: &Choices, deadline: Option<Instant>) -> Result<Vec<TriedChange>> {
        let names: Vec<_> = changes.iter().map(|change| change.name()).collect();
        self.driver.begin(&format!("Tuning: trying {}", names.join("; ")));
        let try_one = |change: Change| {
            let began = Instant::now();
            let outcome = self.time(change.applied_to(choices), deadline);
            Ok::<_, Error>(TriedChange {
                change,
                outcome,
                elapsed: began.elapsed(),
            })
        };
        let mut tried = parallel::run(changes, names.len(), try_one)?;
        tried.sort_by_key(|tried| {
            tried
                .outcome
                .as_ref()
                .map_or(u64::MAX, |timed| timed.score.microseconds)
        });
        Ok(tried)
    }

    /// Greedy: changes are tried side by side against the best so far. After a gain, those beside it are tried again.
    pub fn run(self, deadline: Option<Instant>) -> Result<(Tuning, Vec<Finding>), BuildError> {
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let is_measured = self.quiet.device.is_some();
        let mut choices = self.recipe.choices.clone();
        self.driver.begin(&format!("Tuning: timing {choices}"));
        let baseline = self.time(choices.clone(), None)?;
        let job_count = if is_measured {
            1
        } else {
            parallel::count(baseline.weight_bytes)
        };

        let mut waiting = changes(&choices, &baseline.decisions);
        let mut best = baseline.score;
        let mut trials = Vec::new();
        let mut without_ranges = Vec::new();
        while !waiting.is_empty() && !is_late() {
            let batch = waiting.drain(..waiting.len().min(job_count)).collect();
            let to_beat = best;
            for TriedChange {
                change,
                outcome,
                elapsed,
            } in self.try_all(batch, &choices, deadline)?
            {
                let rejected = match &outcome {
                    Ok(timed) => timed
                        .score
                        .why_rejected(to_beat, baseline.score, is_measured)
                        .map(str::to_owned),
                    Err(error) if error.cause().code == Code::CalibrationMissing => {
                        without_ranges.push(change.name());
                        Some(NO_RANGE.to_owned())
                    }
                    Err(_) if is_late() => None,
                    Err(error) => Some(format!("it failed: {}", error.cause().message)),
                };
                let timed = outcome.ok();
                match (&rejected, &timed) {
                    (Some(_), _) => {}
                    (None, Some(timed)) if best.microseconds == to_beat.microseconds => {
                        best = timed.score;
                        choices = change.applied_to(&choices);
                    }
                    // It was cut short, or another of its batch was kept and it has to beat that.
                    (None, _) => {
                        waiting.push_front(change);
                        continue;
                    }
                }
                trials.push(TuningTrial {
                    change: change.name(),
                    microseconds: timed.as_ref().map(|timed| timed.score.microseconds),
                    rejected,
                    seconds: seconds(elapsed),
                    compiler_seconds: timed.map(|timed| seconds(timed.compiler_time)),
                });
            }
        }

        let tuning = Tuning {
            soc: self.estimator.soc.part.clone(),
            measured: is_measured,
            baseline_us: baseline.score.microseconds,
            best_us: best.microseconds,
            choices,
            trials,
            untried: waiting.len(),
        };
        let notes = self.notes(&tuning, &without_ranges);
        Ok((tuning, notes))
    }

    fn notes(&self, tuning: &Tuning, without_ranges: &[String]) -> Vec<Finding> {
        let mut notes = Vec::new();
        let chips = self
            .driver
            .destinations
            .iter()
            .map(|destination| destination.soc.part.as_str());
        let others: Vec<_> = chips.filter(|part| *part != tuning.soc).collect();
        if !others.is_empty() {
            let message = format!(
                "the choices were ranked by times on {}, not on {}",
                tuning.soc,
                others.join(", ")
            );
            let fix = "To rank by measured latency, pass --device in place of --soc.";
            notes.push(Finding::note(Code::Tuning, message, fix));
        }
        if tuning.untried > 0 {
            let message = format!("the budget ran out with {} change(s) untried", tuning.untried);
            notes.push(Finding::note(Code::Tuning, message, "Raise --tune-budget."));
        }
        let fix = match self.driver.request.options.auto {
            Some(_) => "Tune a build of one precision first, and pass its --choices to the search.",
            None => CALIBRATE,
        };
        for change in without_ranges {
            let message = format!("`{change}` was skipped: {NO_RANGE}");
            notes.push(Finding::note(Code::Tuning, message, fix));
        }
        notes
    }
}

/// Rounds to milliseconds.
fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1000.0
}

fn no_simulation() -> Error {
    let message = "this SDK's compiler simulates no time, so --tune has nothing to rank by";
    Error::refused(
        Code::Tuning,
        message,
        "Tune with the default SDK and pass the result to --choices, or pass --device.",
    )
}
