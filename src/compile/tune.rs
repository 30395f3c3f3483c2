//! `--tune`: turns each choice that the model allows the other way, and keeps what is faster.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use hexlift_compiler::Choice;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;
use serde::{Deserialize, Serialize};

use super::{
    candidate::Candidate,
    driver::Driver,
    estimate::{Estimate, Estimator, Simulated, TIMED_CHIP},
    model::Model,
    saved_ranges::{CALIBRATE, NO_RANGE},
    target_snr,
};
use crate::{
    parallel,
    remote::OnDevice,
    stages::{BuildError, Choices, Recipe},
};

/// How to search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuneOptions {
    /// How long the search may take. The defaults are measured, and the winner is built, even if that takes longer.
    pub budget: Duration,
    /// The device whose latency ranks the choices, in place of the simulated time.
    pub device: Option<OnDevice>,
}

impl Default for TuneOptions {
    fn default() -> Self {
        Self { budget: Duration::from_secs(300), device: None }
    }
}

/// What a search found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The part number of the chip whose times ranked the choices.
    pub soc: String,
    /// Whether those times were measured on a device. If not, they are simulated.
    pub measured: bool,
    /// The time before the search, in microseconds.
    pub baseline_us: u64,
    /// The time with `choices`.
    pub best_us: u64,
    /// What the artifact was built with.
    pub choices: Choices,
    /// What was tried, in order.
    pub trials: Vec<TuningTrial>,
    /// How many changes the budget left no time for.
    pub untried: usize,
}

/// One change to the best choices so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TuningTrial {
    /// The change, as in `split-heads on`.
    pub change: String,
    /// Its time in microseconds, unless it failed.
    pub microseconds: Option<u64>,
    /// Why it was not kept, if it was not.
    pub rejected: Option<String>,
    /// How long the trial took.
    pub seconds: f64,
    /// How much of that Qualcomm's compiler took, unless the trial failed.
    pub compiler_seconds: Option<f64>,
}

#[derive(Clone, Copy)]
enum Change {
    Rewrite(Choice, bool),
    OptimizationLevel(u8),
}

impl Change {
    fn applied_to(self, choices: &Choices) -> Choices {
        let mut choices = choices.clone();
        match self {
            Self::Rewrite(choice, on) => _ = choices.rewrites.insert(choice, on),
            Self::OptimizationLevel(level) => choices.optimization_level = Some(level),
        }
        choices
    }

    fn name(self) -> String {
        self.applied_to(&Choices::default()).to_string()
    }
}

#[derive(Clone, Copy, Debug)]
struct Score {
    microseconds: u64,
    uncosted_ops: u64,
    traffic_bytes: u64,
    /// False if a device ran it and got wrong results.
    is_right: bool,
}

impl Score {
    /// Why this is no gain over `best`. A simulated time leaves out some operators, and may be blind to a chip's memory.
    fn why_rejected(self, best: Self, baseline: Self, is_measured: bool) -> Option<&'static str> {
        const MORE_TRAFFIC: f64 = 1.05;
        let least_gain = if is_measured { 0.03 } else { 0.005 };
        if baseline.is_right && !self.is_right {
            Some("its results are wrong on the device")
        } else if self.microseconds as f64 >= best.microseconds as f64 * (1.0 - least_gain) {
            Some("it is no faster")
        } else if !is_measured && self.uncosted_ops > baseline.uncosted_ops {
            Some("it moves work into operators that the simulator has no cost for")
        } else if !is_measured && self.traffic_bytes as f64 > baseline.traffic_bytes as f64 * MORE_TRAFFIC {
            Some("it moves more memory")
        } else {
            None
        }
    }
}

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

struct Search<'a> {
    driver: Driver<'a>,
    /// It reports no progress, and verifies on the device if there is one.
    quiet: Driver<'a>,
    estimator: Estimator<'a>,
    models: &'a [Model],
    recipe: &'a Recipe,
}

/// Searches, and builds the winner. If that fails, it builds the recipe that it began with.
pub(super) fn search(
    driver: Driver,
    models: Vec<Model>,
    recipe: &Recipe,
    options: &TuneOptions,
) -> Result<Candidate, BuildError> {
    let deadline = Instant::now().checked_add(options.budget);
    let device = options.device.as_ref();
    let soc = if device.is_some() { driver.destinations[0].soc } else { Soc::find(TIMED_CHIP)? };
    let toolchain = driver.toolchain.without_progress()?;
    let quiet = Driver { toolchain: &toolchain, verifies: true, device, ..driver.for_first_chip() };
    let estimator = Estimator::new(driver, &models, recipe, soc)?;
    let (mut tuning, mut findings) = Search { driver, quiet, estimator, models: &models, recipe }.run(deadline)?;

    let mut winner = None;
    if tuning.choices != recipe.choices {
        match target_snr::search(driver, models.clone(), &recipe.with_choices(tuning.choices.clone())) {
            Ok(candidate) if candidate.passed() => winner = Some(candidate),
            Err(error) if error.kind == ErrorKind::BadInput => return Err(error),
            _ => {
                let message =
                    format!("the fastest choices ({}) did not build or verify, so they are not used", tuning.choices);
                findings.insert(0, Finding::warning(Code::Tuning, message, "To see why, pass them with --choices."));
                tuning.choices = recipe.choices.clone();
                tuning.best_us = tuning.baseline_us;
            }
        }
    }
    let mut candidate = winner.map_or_else(|| target_snr::search(driver, models, recipe), Ok)?;
    candidate.findings.extend(findings);
    candidate.tuning = Some(tuning);
    Ok(candidate)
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
        let Simulated { compiler_time, decisions, weight_bytes, .. } = simulated;
        Ok(Timed { score, compiler_time, decisions, weight_bytes })
    }

    /// A device also judges the results, which takes true ranges. So here a trial is a whole build.
    fn measure(&self, recipe: &Recipe, deadline: Option<Instant>) -> Result<Timed, BuildError> {
        let Estimate { decisions, weight_bytes, .. } = self.estimator.plans(recipe)?;
        let candidate = Driver { deadline, ..self.quiet }.candidate(self.models.to_vec(), recipe)?;
        let microseconds = candidate.latency_us.ok_or_else(|| {
            let fix = "Use hexlift's own runner, which `hexlift runner build` makes.";
            Error::refused(Code::Usage, "the runner on the device tells no time", fix)
        })?;
        let score = Score { microseconds, uncosted_ops: 0, traffic_bytes: 0, is_right: candidate.passed() };
        Ok(Timed { score, compiler_time: candidate.compiler_time(), decisions, weight_bytes })
    }

    /// Tries some changes to `choices` side by side. The fastest is returned first.
    fn try_all(&self, changes: Vec<Change>, choices: &Choices, deadline: Option<Instant>) -> Result<Vec<TriedChange>> {
        let names: Vec<_> = changes.iter().map(|change| change.name()).collect();
        self.driver.begin(&format!("Tuning: trying {}", names.join("; ")));
        let try_one = |change: Change| {
            let began = Instant::now();
            let outcome = self.time(change.applied_to(choices), deadline);
            Ok::<_, Error>(TriedChange { change, outcome, elapsed: began.elapsed() })
        };
        let mut tried = parallel::run(changes, names.len(), try_one)?;
        tried.sort_by_key(|tried| tried.outcome.as_ref().map_or(u64::MAX, |timed| timed.score.microseconds));
        Ok(tried)
    }

    /// Greedy: changes are tried side by side against the best so far. After a gain, those beside it are tried again.
    fn run(self, deadline: Option<Instant>) -> Result<(Tuning, Vec<Finding>), BuildError> {
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let is_measured = self.quiet.device.is_some();
        let mut choices = self.recipe.choices.clone();
        self.driver.begin(&format!("Tuning: timing {choices}"));
        let baseline = self.time(choices.clone(), None)?;
        let job_count = if is_measured { 1 } else { parallel::count(baseline.weight_bytes) };

        let mut waiting = changes(&choices, &baseline.decisions);
        let mut best = baseline.score;
        let mut trials = Vec::new();
        let mut without_ranges = Vec::new();
        while !waiting.is_empty() && !is_late() {
            let batch = waiting.drain(..waiting.len().min(job_count)).collect();
            let to_beat = best;
            for TriedChange { change, outcome, elapsed } in self.try_all(batch, &choices, deadline)? {
                let rejected = match &outcome {
                    Ok(timed) => timed.score.why_rejected(to_beat, baseline.score, is_measured).map(str::to_owned),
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
        let chips = self.driver.destinations.iter().map(|destination| destination.soc.part.as_str());
        let others: Vec<_> = chips.filter(|part| *part != tuning.soc).collect();
        if !others.is_empty() {
            let message = format!("the choices were ranked by times on {}, not on {}", tuning.soc, others.join(", "));
            let fix = "To rank by measured latency, pass --device in place of --soc.";
            notes.push(Finding::note(Code::Tuning, message, fix));
        }
        if tuning.untried > 0 {
            let message = format!("the budget ran out with {} change(s) untried", tuning.untried);
            notes.push(Finding::note(Code::Tuning, message, "Raise --tune-budget."));
        }
        for change in without_ranges {
            notes.push(Finding::note(Code::Tuning, format!("`{change}` was skipped: {NO_RANGE}"), CALIBRATE));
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

/// The other way of each decision that was met, but for those that the user made. Taking a rewrite comes first: one
/// that is taken by default has usually been measured.
fn changes(given: &Choices, decisions: &BTreeSet<(Choice, bool)>) -> VecDeque<Change> {
    let mut open: Vec<_> = decisions.iter().filter(|(choice, _)| !given.rewrites.contains_key(choice)).collect();
    open.sort_by_key(|&&(choice, was_taken)| (was_taken, choice));
    let mut changes: VecDeque<_> =
        open.into_iter().map(|&(choice, was_taken)| Change::Rewrite(choice, !was_taken)).collect();
    if given.optimization_level.is_none() {
        changes.push_back(Change::OptimizationLevel(2));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simulated_gain_must_not_hide_work() {
        let score = |microseconds, uncosted_ops, traffic_bytes| Score {
            microseconds,
            uncosted_ops,
            traffic_bytes,
            is_right: true,
        };
        let base = score(1000, 2, 1000);
        let is_kept =
            |score: Score| [false, true].map(|is_measured| score.why_rejected(base, base, is_measured).is_none());
        assert_eq!(is_kept(score(900, 2, 1040)), [true, true]);
        assert_eq!(is_kept(score(990, 0, 1000)), [true, false]);
        assert_eq!(is_kept(score(500, 3, 1000)), [false, true]);
        assert_eq!(is_kept(score(500, 2, 1100)), [false, true]);
        assert!(Score { is_right: false, ..score(500, 2, 1000) }.why_rejected(base, base, true).is_some());
    }
}
