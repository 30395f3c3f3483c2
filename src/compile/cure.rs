//! After a failed verification, looks for the fewest and cheapest exact forms that pass.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_compiler::ExactForm;
use hexlift_diag::{Code, Finding, Result};
use hexlift_target::Soc;

use super::{CompileOptions, Compiled, TIMED_CHIP, staged::Staged};
use crate::{event::Event, parallel, toolchain::Toolchain};

/// Forms that do not pass are still used if they leave at most this share of the error.
const WORTHWHILE: f64 = 0.8;

/// The error of the worst output, as a multiple of its limit, and as it is.
fn worst(compiled: &Compiled) -> (f64, f64) {
    let failed = compiled.verification.iter().flat_map(|it| &it.outputs);
    let errors = failed.map(|check| (check.error / check.threshold.max(f64::EPSILON), check.error));
    errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}

/// Every choice of one or more, but not all.
fn subsets(forms: &[ExactForm]) -> Vec<Vec<ExactForm>> {
    let subset = |bits: usize| (0..forms.len()).filter(|at| bits >> at & 1 == 1).map(|at| forms[at]).collect();
    (1..(1_usize << forms.len()) - 1).map(subset).collect()
}

fn listed(forms: &[ExactForm]) -> String {
    forms.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// Compiles that report no progress.
struct Trials<'a> {
    toolchain: &'a Toolchain,
    options: &'a CompileOptions,
    lanes: usize,
}

impl Trials<'_> {
    /// A compile that fails is no cure, and must not hide the result that there already is.
    fn compile(&self, exact: &[ExactForm], adjust: impl Fn(&mut CompileOptions)) -> Option<Staged> {
        let mut options = CompileOptions { exact: Some(exact.to_vec()), ..self.options.clone() };
        adjust(&mut options);
        super::compile_as_asked(self.toolchain, &options).ok()
    }

    fn microseconds(&self, choices: Vec<Vec<ExactForm>>) -> Result<Times> {
        let soc = Soc::find(TIMED_CHIP)?;
        let time = |exact: Vec<ExactForm>| {
            let timed = self.compile(&exact, |options| (options.socs, options.verify) = (vec![soc], false));
            Ok((exact, timed.and_then(|it| it.compiled.outputs.iter().map(|file| file.estimated_us).sum())))
        };
        Ok(parallel::run(choices, self.lanes, time)?.into_iter().collect())
    }
}

/// The simulated time of each choice.
type Times = BTreeMap<Vec<ExactForm>, Option<u64>>;

fn cost(times: &Times, exact: &[ExactForm]) -> String {
    let (Some(before), Some(after)) = (times[&Vec::new()], times[exact]) else {
        return "Their cost could not be simulated".to_owned();
    };
    let ratio = after as f64 / before.max(1) as f64;
    format!("The simulated NPU time on {TIMED_CHIP} goes from {before} to {after} µs ({ratio:.2} times)")
}

pub(super) fn cure(toolchain: &Toolchain, options: &CompileOptions, first: Staged) -> Result<Staged> {
    let failed = &first.compiled;
    let all = Vec::from_iter(BTreeSet::from_iter(failed.surveys.iter().flat_map(|it| it.approximated.clone())));
    if all.is_empty() {
        return Ok(first);
    }
    // The CPU reference holds the weights too, in float32.
    let lanes = parallel::count(2 * failed.outputs.iter().map(|file| file.bytes).sum::<u64>());
    let quiet = toolchain.without_progress()?;
    let trials = Trials { toolchain: &quiet, options, lanes };
    toolchain.report(Event::Stage(&format!("Verification failed; timing the exact forms of {}", listed(&all))));
    let mut fewer = subsets(&all);
    let times = trials.microseconds([&fewer[..], &[all.clone(), Vec::new()]].concat())?;
    fewer.sort_by_key(|exact| (exact.len(), times[exact].unwrap_or(u64::MAX)));
    let Some(mut best) = cheapest_cure(toolchain, &trials, &fewer, &all) else { return Ok(first) };
    let compiled = &mut best.compiled;
    if !compiled.passed() && worst(compiled).0 >= WORTHWHILE * worst(failed).0 {
        return Ok(first);
    }

    let (from, to) = (100.0 * worst(failed).1, 100.0 * worst(compiled).1);
    let (forms, cost) = (listed(&compiled.exact), cost(&times, &compiled.exact));
    let message =
        format!("this model needs exact forms ({forms}): they take its error from {from:.2}% to {to:.2}%. {cost}");
    let fix = format!("Pass --exact {forms} to skip this search, or --exact none to keep the faster forms.");
    compiled.findings.push(Finding::note(Code::ExactFormsUsed, message, fix));
    Ok(best)
}

/// The first of `fewer` that passes, or else the trial of `all`. Emulation is slow, so after the cheapest choice
/// comes the test of whether any can pass.
fn cheapest_cure(
    toolchain: &Toolchain,
    trials: &Trials,
    fewer: &[Vec<ExactForm>],
    all: &[ExactForm],
) -> Option<Staged> {
    let verified = |exact: &[ExactForm]| {
        toolchain.report(Event::Stage(&format!("Verifying with --exact {}", listed(exact))));
        trials.compile(exact, |_| {})
    };
    let first_passing = |choices: &[Vec<ExactForm>]| {
        choices.iter().find_map(|exact| verified(exact).filter(|trial| trial.compiled.passed()))
    };
    let (cheapest, others) = fewer.split_at(fewer.len().min(1));
    first_passing(cheapest).or_else(|| match verified(all) {
        Some(whole) if whole.compiled.passed() => first_passing(others).or(Some(whole)),
        whole => whole,
    })
}
