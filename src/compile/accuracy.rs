//! The accuracy fallback: after a failed verification, looks for the fewest and cheapest exact forms that pass.

use std::collections::BTreeMap;

use hexlift_compiler::ExactForm;
use hexlift_diag::{Code, Finding};
use hexlift_target::Soc;

use super::{
    candidate::Candidate,
    driver::Driver,
    estimate::{Estimator, TIMED_CHIP},
    model::Model,
};
use crate::{
    parallel,
    stages::{BuildError, NamedPlan, Recipe},
};

/// Forms that do not pass are still used if they leave at most this fraction of the error.
const WORTHWHILE: f64 = 0.8;

/// The simulated time with each set of forms, if it could be had.
type Times = BTreeMap<Vec<ExactForm>, Option<u64>>;

/// The error of a candidate's worst output.
#[derive(Default)]
struct WorstError {
    over_limit: f64,
    error: f64,
}

impl WorstError {
    fn of(candidate: &Candidate) -> Self {
        let checks = candidate
            .verification
            .iter()
            .flat_map(|verification| &verification.outputs);
        let errors = checks.map(|check| Self {
            over_limit: check.error / check.threshold.max(f64::EPSILON),
            error: check.error,
        });
        errors
            .max_by(|a, b| a.over_limit.total_cmp(&b.over_limit))
            .unwrap_or_default()
    }
}

/// Builds the recipe, and others with exact forms if it fails and the user named none.
pub(super) fn search(driver: Driver, models: Vec<Model>, recipe: &Recipe) -> Result<Candidate, BuildError> {
    let has_fp16 = models
        .iter()
        .flat_map(|model| &model.graphs)
        .any(|graph| graph.imported.setup.is_none());
    if !driver.verifies || !has_fp16 || driver.request.options.exact.is_some() {
        return driver.candidate(models, recipe);
    }
    let planned = driver.plan(models.clone(), recipe)?;
    let all = Vec::from_iter(planned.outline.approximated.iter().copied());
    if all.is_empty() {
        // The imported models would only take memory from Qualcomm's compiler.
        drop(models);
        return driver.build(planned);
    }
    let job_count = parallel::count(planned.chips[0].plans.iter().map(NamedPlan::weight_bytes).sum());
    let first = driver.build(planned)?;
    if first.passed() {
        return Ok(first);
    }

    let quiet = driver.toolchain.without_progress()?;
    let search = Search {
        driver,
        quiet: Driver {
            toolchain: &quiet,
            ..driver
        },
        models,
        recipe,
    };
    driver.begin(&format!(
        "Verification failed; timing the exact forms of {}",
        listed(&all)
    ));
    let mut fewer = proper_subsets(&all);
    let times = search.times([&fewer[..], &[all.clone(), Vec::new()]].concat(), job_count)?;
    fewer.sort_by_key(|exact| (exact.len(), times[exact].unwrap_or(u64::MAX)));
    let Some(mut best) = search.cheapest_that_passes(&fewer, &all) else {
        return Ok(first);
    };
    let [before, after] = [&first, &best].map(WorstError::of);
    if !best.passed() && after.over_limit >= WORTHWHILE * before.over_limit {
        return Ok(first);
    }

    let forms = listed(&best.outline.recipe.exact);
    let message = format!(
        "this model needs exact forms ({forms}): they take its error from {:.2}% to {:.2}%. {}",
        100.0 * before.error,
        100.0 * after.error,
        cost(&times, &best.outline.recipe.exact)
    );
    let fix = format!("Pass --exact {forms} to skip this search, or --exact none to keep the faster forms.");
    best.findings.push(Finding::note(Code::ExactFormsUsed, message, fix));
    Ok(best)
}

struct Search<'a> {
    driver: Driver<'a>,
    /// The same driver, reporting no progress.
    quiet: Driver<'a>,
    models: Vec<Model>,
    recipe: &'a Recipe,
}

impl Search<'_> {
    fn with_forms(&self, exact: &[ExactForm]) -> Recipe {
        Recipe {
            exact: exact.to_vec(),
            ..self.recipe.clone()
        }
    }

    fn times(&self, sets: Vec<Vec<ExactForm>>, job_count: usize) -> Result<Times, BuildError> {
        let estimator = Estimator::new(self.quiet, &self.models, self.recipe, Soc::find(TIMED_CHIP)?)?;
        let time = |exact: Vec<ExactForm>| {
            let simulated = estimator.simulate(&self.with_forms(&exact), self.driver.deadline);
            Ok((exact, simulated.ok().and_then(|simulated| simulated.microseconds)))
        };
        parallel::run(sets, job_count, time).map(Times::from_iter)
    }

    /// A build that fails is no help, and must not hide the result that there already is.
    fn candidate(&self, exact: &[ExactForm]) -> Option<Candidate> {
        self.driver.begin(&format!("Verifying with --exact {}", listed(exact)));
        self.quiet.candidate(self.models.clone(), &self.with_forms(exact)).ok()
    }

    /// The first of `fewer` that passes, or else the build with `all`. Emulation is slow, so after the cheapest set
    /// comes the test of whether any can pass.
    fn cheapest_that_passes(&self, fewer: &[Vec<ExactForm>], all: &[ExactForm]) -> Option<Candidate> {
        let first_passing = |sets: &[Vec<ExactForm>]| {
            sets.iter()
                .find_map(|exact| self.candidate(exact).filter(Candidate::passed))
        };
        let (cheapest, others) = fewer.split_at(fewer.len().min(1));
        first_passing(cheapest).or_else(|| match self.candidate(all) {
            Some(with_all) if with_all.passed() => first_passing(others).or(Some(with_all)),
            with_all => with_all,
        })
    }
}

/// Every set of one or more, but not all.
fn proper_subsets(forms: &[ExactForm]) -> Vec<Vec<ExactForm>> {
    let subset = |bits: usize| {
        (0..forms.len())
            .filter(|at| bits >> at & 1 == 1)
            .map(|at| forms[at])
            .collect()
    };
    (1..(1_usize << forms.len()) - 1).map(subset).collect()
}

fn listed(forms: &[ExactForm]) -> String {
    forms.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

fn cost(times: &Times, exact: &[ExactForm]) -> String {
    let (Some(before), Some(after)) = (times[&Vec::new()], times[exact]) else {
        return "Their cost could not be simulated".to_owned();
    };
    let ratio = after as f64 / before.max(1) as f64;
    format!("The simulated NPU time on {TIMED_CHIP} goes from {before} to {after} µs ({ratio:.2} times)")
}
