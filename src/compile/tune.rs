//! `--tune`: turns each choice that the model allows the other way, and keeps what is faster.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use hexlift_compiler::Choice;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;
use serde::{Deserialize, Serialize};

use super::{Choices, CompileOptions, Compiled, TIMED_CHIP, prepare::for_model, request::Request, staged::Staged};
use crate::{
    event::Event,
    parallel,
    remote::OnDevice,
    toolchain::Toolchain,
    verify::{self, Verification, VerifyOptions},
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
    fn fault(self, best: Self, baseline: Self, is_measured: bool) -> Option<&'static str> {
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

struct Search<'a> {
    toolchain: &'a Toolchain,
    options: &'a CompileOptions,
    device: Option<&'a OnDevice>,
    soc: &'static Soc,
}

impl Search<'_> {
    fn score(&self, choices: Choices, deadline: Option<Instant>) -> Result<(Score, Compiled)> {
        let options = CompileOptions { socs: vec![self.soc], verify: false, choices, deadline, ..self.options.clone() };
        let Staged { folder: _folder, compiled } = super::compile_as_asked(self.toolchain, &options)?;
        let files = compiled.outputs.iter();
        let (microseconds, is_right) = match self.device {
            Some(device) => self.measure(&compiled, device)?,
            None => (files.clone().map(|file| file.estimated_us).sum::<Option<_>>().ok_or_else(no_simulation)?, true),
        };
        let uncosted_ops = files.clone().filter_map(|file| file.uncosted_ops).sum();
        let traffic_bytes = files.filter_map(|file| file.traffic).map(|it| it.total_bytes()).sum();
        Ok((Score { microseconds, uncosted_ops, traffic_bytes, is_right }, compiled))
    }

    /// The latency of all graphs together, and whether they all verify.
    fn measure(&self, compiled: &Compiled, device: &OnDevice) -> Result<(u64, bool)> {
        let graphs = compiled.outputs.iter().flat_map(|file| file.graphs.iter().map(move |graph| (file, graph)));
        let (mut microseconds, mut is_right) = (0, true);
        for (index, ((file, graph), model)) in graphs.zip(&self.options.models).enumerate() {
            let mut options = VerifyOptions::new(&file.path, model);
            (options.graph, options.device) = (Some(graph.clone()), Some(device.clone()));
            (options.data, options.tolerance) = (for_model(&self.options.data, index).cloned(), self.options.tolerance);
            let Verification { device: run, passed, .. } = verify::verify(self.toolchain, &options)?;
            is_right &= passed;
            microseconds +=
                run.and_then(|run| run.latency.map(|it| it.median_us).or(run.mean_us)).ok_or_else(|| {
                    let fix = "Use hexlift's own runner, which `hexlift runner build` makes.";
                    Error::refused(Code::Usage, "the runner on the device tells no time", fix)
                })?;
        }
        Ok((microseconds, is_right))
    }

    /// Greedy: changes are tried side by side against the best so far. After a gain, those beside it are tried again.
    fn run(self, outer: &Toolchain, budget: Duration) -> Result<Tuning> {
        let deadline = Instant::now().checked_add(budget);
        outer.report(Event::Stage(&format!("Tuning: timing {}", self.options.choices)));
        let (baseline, compiled) = self.score(self.options.choices.clone(), None)?;
        let lanes = parallel::count(compiled.outputs.iter().map(|file| file.bytes).sum());
        let (is_measured, mut waiting, mut best) = (self.device.is_some(), changes(self.options, &compiled), baseline);
        let (mut choices, mut trials) = (self.options.choices.clone(), Vec::new());
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        while !waiting.is_empty() && !is_late() {
            let batch: Vec<_> = waiting.drain(..waiting.len().min(if is_measured { 1 } else { lanes })).collect();
            let named = |change: Change| change.applied_to(&Choices::default()).to_string();
            let names: Vec<_> = batch.iter().copied().map(named).collect();
            outer.report(Event::Stage(&format!("Tuning: trying {}", names.join("; "))));
            let trial = |change: Change| Ok((change, self.score(change.applied_to(&choices), deadline).map(|it| it.0)));
            let (before, mut results) = (best, parallel::run(batch, lanes, trial)?);
            results.sort_by_key(|(_, score)| score.as_ref().map_or(u64::MAX, |it| it.microseconds));
            for (change, score) in results {
                let rejected = match &score {
                    Err(_) if is_late() => None,
                    Err(error) => Some(format!("it failed: {}", error.findings[0].message)),
                    Ok(score) => score.fault(before, baseline, is_measured).map(str::to_owned),
                };
                match (&rejected, &score) {
                    (None, Ok(score)) if best.microseconds == before.microseconds => {
                        (best, choices) = (*score, change.applied_to(&choices));
                    }
                    (None, _) => {
                        waiting.push_front(change);
                        continue;
                    }
                    _ => {}
                }
                let microseconds = score.ok().map(|it| it.microseconds);
                trials.push(TuningTrial { change: named(change), microseconds, rejected });
            }
        }
        let (soc, baseline_us, best_us) = (self.soc.part.clone(), baseline.microseconds, best.microseconds);
        Ok(Tuning { soc, measured: is_measured, baseline_us, best_us, choices, trials, untried: waiting.len() })
    }
}

fn no_simulation() -> Error {
    let message = "this SDK's compiler simulates no time, so --tune has nothing to rank by";
    Error::refused(
        Code::Tuning,
        message,
        "Tune with the default SDK and pass the result to --choices, or pass --device.",
    )
}

fn repeats_a_build(compiled: &Compiled) -> bool {
    compiled.surveys.iter().any(|survey| survey.repeats_a_build)
}

/// The other way of each decision that was met, but for those that the user made. Taking a rewrite comes first: one
/// that is taken by default has usually been measured.
fn changes(options: &CompileOptions, compiled: &Compiled) -> VecDeque<Change> {
    let decisions = compiled.surveys.iter().flat_map(|survey| survey.decisions.keys());
    let open =
        decisions.filter(|(choice, _)| !options.choices.rewrites.contains_key(choice) && !repeats_a_build(compiled));
    let ordered: BTreeSet<_> = open.map(|&(choice, was_taken)| (was_taken, choice)).collect();
    let level = options.choices.optimization_level.is_none().then_some(Change::OptimizationLevel(2));
    ordered.into_iter().map(|(was_taken, choice)| Change::Rewrite(choice, !was_taken)).chain(level).collect()
}

pub(super) fn compile_tuned(toolchain: &Toolchain, options: &CompileOptions, tune: &TuneOptions) -> Result<Staged> {
    let soc = if tune.device.is_some() { options.socs[0] } else { Soc::find(TIMED_CHIP)? };
    // What is wrong with the request must not come to light only after the search.
    let request = Request::open(options)?;
    request.import(toolchain, options).or_else(|error| if options.allow_cpu { Ok(Vec::new()) } else { Err(error) })?;
    drop(request);
    let quiet = toolchain.without_progress()?;
    let search = Search { toolchain: &quiet, options, device: tune.device.as_ref(), soc };
    let mut tuning = search.run(toolchain, tune.budget)?;

    let mut findings = Vec::new();
    let mut staged =
        super::compile_cured(toolchain, &CompileOptions { choices: tuning.choices.clone(), ..options.clone() });
    let has_failed = staged.as_ref().map_or_else(|error| error.kind != ErrorKind::BadInput, |it| !it.compiled.passed());
    if has_failed && tuning.choices != options.choices {
        let message = format!("the fastest choices ({}) did not build or verify, so they are not used", tuning.choices);
        findings.push(Finding::warning(Code::Tuning, message, "To see why, pass them with --choices."));
        (tuning.choices, tuning.best_us) = (options.choices.clone(), tuning.baseline_us);
        staged = super::compile_cured(toolchain, options);
    }
    let others: Vec<_> = options.socs.iter().filter(|it| it.part != soc.part).map(|it| it.part.as_str()).collect();
    if !others.is_empty() {
        let message = format!("{} stood in for {}: its times ranked the choices", soc.part, others.join(", "));
        findings.push(Finding::note(
            Code::Tuning,
            message,
            "To rank by measured latency, pass --device in place of --soc.",
        ));
    }
    if tuning.untried > 0 {
        let message = format!("the budget ran out with {} change(s) untried", tuning.untried);
        findings.push(Finding::note(Code::Tuning, message, "Raise --tune-budget."));
    }
    let Staged { folder, mut compiled } = staged?;
    if repeats_a_build(&compiled) {
        let message = "saved encodings fit only the rewrites that they were made with, so no other was tried";
        findings.push(Finding::note(Code::Tuning, message, "Tune with --calibration in place of --encodings."));
    }
    compiled.findings.extend(findings);
    compiled.findings.sort_by_key(|finding| finding.severity);
    compiled.tuning = Some(tuning);
    Ok(Staged { folder, compiled })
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
        let is_kept = |it: Score| [false, true].map(|is_measured| it.fault(base, base, is_measured).is_none());
        assert_eq!(is_kept(score(900, 2, 1040)), [true, true]);
        assert_eq!(is_kept(score(990, 0, 1000)), [true, false]);
        assert_eq!(is_kept(score(500, 3, 1000)), [false, true]);
        assert_eq!(is_kept(score(500, 2, 1100)), [false, true]);
        assert!(Score { is_right: false, ..score(500, 2, 1000) }.fault(base, base, true).is_some());
    }
}
