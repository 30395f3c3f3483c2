//! The accuracy fallback: after a failed verification, looks for a cheap set of layers whose exact forms make it pass.
//!
//! `layers` measures on the CPU how much each layer's approximation harms the outputs. `ladder` orders sets of layers
//! by their cost, and decides which of them are built and verified.

mod ladder;
mod layers;

use hexlift_diag::{Code, Error, Finding};
use hexlift_target::Soc;

use self::{
    ladder::{Ladder, Verdict},
    layers::{Approximations, ExactLayers, with_groups},
};
use super::{
    candidate::Candidate,
    driver::Driver,
    estimate::{Estimator, TIMED_CHIP},
    model::Model,
    repair,
};
use crate::{
    parallel,
    stages::{BuildError, NamedPlan, Recipe},
};

/// Forms that do not pass are still used if they leave at most this fraction of the error.
const WORTHWHILE: f64 = 0.8;
/// How many layers of each form the note names.
const MOST_NAMED: usize = 5;

/// Of the measures that decide a candidate's verdict, one with its value.
#[derive(Default)]
struct Measured {
    over_limit: f64,
    /// What it is, as in "error" or "cosine".
    name: String,
    value: String,
}

impl Measured {
    fn all(candidate: &Candidate) -> Vec<Self> {
        let mut all = Vec::new();
        let Some(verification) = &candidate.verification else {
            return all;
        };
        for check in verification.outputs.iter().filter(|check| check.decides) {
            all.push(Self {
                over_limit: check.error / check.threshold.max(f64::EPSILON),
                name: "error".to_owned(),
                value: format!("{:.2}%", 100.0 * check.error),
            });
        }
        for check in verification.metrics.iter().filter(|check| check.limit.is_some()) {
            // The simulation has no approximations, so their harm shows on the emulator.
            let emulated = check.confirmation.and_then(|few| few.value);
            all.push(Self {
                over_limit: check.over_limit,
                name: check.name.clone(),
                value: format!("{:.4}", emulated.unwrap_or(check.value)),
            });
        }
        all
    }

    fn worst_of(all: impl IntoIterator<Item = Self>) -> Self {
        let worst = all.into_iter().max_by(|a, b| a.over_limit.total_cmp(&b.over_limit));
        worst.unwrap_or_default()
    }

    fn worst(candidate: &Candidate) -> Self {
        Self::worst_of(Self::all(candidate))
    }
}

/// Builds the recipe, and others with exact forms in more layers if it fails and the user named no form.
pub(super) fn search(driver: Driver, models: Vec<Model>, recipe: &Recipe) -> Result<Candidate, BuildError> {
    let has_fp16 = models
        .iter()
        .flat_map(|model| &model.graphs)
        .any(|graph| graph.imported.setup.is_none());
    if !has_fp16 || driver.request.options.exact.is_some() {
        // A form that the user names applies to all layers, whatever a file of choices says.
        let mut recipe = recipe.clone();
        recipe.choices.exact_layers.clear();
        let planned = driver.plan(models.clone(), &recipe)?;
        return repair::build(driver, models, planned);
    }
    let recipe = &recipe.with_exact_layers(recipe.choices.exact_layers.clone());
    if !recipe.exact.is_empty() {
        check_layers_exist(
            &recipe.choices.exact_layers,
            &Approximations::of(driver, &models, recipe)?,
        )?;
    }
    if !driver.verifies {
        return driver.candidate(models, recipe);
    }

    let planned = driver.plan(models.clone(), recipe)?;
    if planned.outline.approximated.is_empty() {
        return repair::build(driver, models, planned);
    }
    let job_count = parallel::count(planned.chips[0].plans.iter().map(NamedPlan::weight_bytes).sum());
    let first = repair::build(driver, models.clone(), planned)?;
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
        recipe: &first.outline.recipe,
        job_count,
    };
    let Some(mut best) = search.improve(&first)? else {
        return Ok(first);
    };
    let repair_notes = first
        .findings
        .into_iter()
        .filter(|finding| finding.code == Code::Repaired);
    best.findings.extend(repair_notes);
    Ok(best)
}

fn check_layers_exist(named: &ExactLayers, approximations: &Approximations) -> Result<(), Error> {
    let known = approximations.layers();
    for (form, names) in named {
        let is_known = |name: &&String| known.get(form).is_some_and(|known| known.contains(*name));
        if let Some(name) = names.iter().find(|name| !is_known(name)) {
            let message =
                format!("the choices ask for an exact {form} in node `{name}`, which computes no {form} in fp16");
            let fix =
                "Correct `exact_layers` in the file of choices, or remove it so that the layers are searched for.";
            return Err(Error::bad_input(Code::ChoicesUnreadable, message, fix));
        }
    }
    Ok(())
}

struct Search<'a> {
    driver: Driver<'a>,
    /// The same driver, reporting no progress.
    quiet: Driver<'a>,
    models: Vec<Model>,
    recipe: &'a Recipe,
    job_count: usize,
}

impl Search<'_> {
    /// A build that passes or has much less error than `first`, if one is found.
    fn improve(&self, first: &Candidate) -> Result<Option<Candidate>, BuildError> {
        self.driver
            .begin("Verification failed; ranking the layers that have an exact form");
        let approximations = Approximations::of(self.driver, &self.models, self.recipe)?;
        let all = approximations.layers();
        let groups = approximations.into_groups(&self.recipe.choices.exact_layers, first);

        let before = Measured::worst(first);
        let best = Ladder::new(&groups).search(before.over_limit, |chosen| {
            let chosen = chosen.iter().map(|&index| &groups[index]);
            self.verify(with_groups(&self.recipe.choices.exact_layers, chosen))
        });
        let Some(mut best) = best else {
            return Ok(None);
        };
        let after = Measured::worst(&best);
        if !best.passed() && after.over_limit >= WORTHWHILE * before.over_limit {
            return Ok(None);
        }

        let same_measure = Measured::all(&best)
            .into_iter()
            .filter(|measured| measured.name == before.name);
        let recipe = &best.outline.recipe;
        let message = format!(
            "this model needs exact forms: {}. They take its {} from {} to {}. {}",
            described(&recipe.choices.exact_layers, &all),
            before.name,
            before.value,
            Measured::worst_of(same_measure).value,
            self.cost(recipe)?
        );
        let fix = "Pass the saved file of choices with --choices to skip this search, or --exact none to keep the faster forms.";
        best.findings.push(Finding::note(Code::ExactFormsUsed, message, fix));
        Ok(Some(best))
    }

    /// A build that fails is no help, and must not hide the result that there already is.
    fn verify(&self, layers: ExactLayers) -> Option<Verdict<Candidate>> {
        let count: usize = layers.values().map(|names| names.len()).sum();
        let noun = if count == 1 { "layer" } else { "layers" };
        self.driver
            .begin(&format!("Verifying with exact forms in {count} {noun}"));
        let recipe = self.recipe.with_exact_layers(layers);
        let build = self.quiet.candidate(self.models.clone(), &recipe).ok()?;
        Some(Verdict {
            passed: build.passed(),
            over_limit: Measured::worst(&build).over_limit,
            build,
        })
    }

    /// A sentence on the simulated time of a recipe, against that of the first.
    fn cost(&self, recipe: &Recipe) -> Result<String, BuildError> {
        self.driver.begin("Timing the exact forms");
        let estimator = Estimator::new(self.quiet, &self.models, self.recipe, Soc::find(TIMED_CHIP)?)?;
        let time = |recipe: &Recipe| {
            let simulated = estimator.simulate(recipe, self.driver.deadline);
            Ok::<_, BuildError>(simulated.ok().and_then(|simulated| simulated.microseconds))
        };
        let [Some(before), Some(after)] = parallel::run(vec![self.recipe, recipe], self.job_count, time)?[..] else {
            return Ok("Their cost could not be simulated".to_owned());
        };
        let ratio = after as f64 / before.max(1) as f64;
        Ok(format!(
            "The simulated NPU time on {TIMED_CHIP} goes from {before} to {after} µs ({ratio:.2} times)"
        ))
    }
}

/// As in ``gelu in all 12 layers; sigmoid in 2 of 58 layers (`gate`, `scores`)``.
fn described(chosen: &ExactLayers, all: &ExactLayers) -> String {
    let mut forms = Vec::new();
    for (form, names) in chosen {
        let total = all[form].len();
        if names.len() == total && total > MOST_NAMED {
            forms.push(format!("{form} in all {total} layers"));
            continue;
        }
        let mut named: Vec<_> = names.iter().take(MOST_NAMED).map(|name| format!("`{name}`")).collect();
        if names.len() > MOST_NAMED {
            named.push(format!("and {} more", names.len() - MOST_NAMED));
        }
        let noun = if total == 1 { "layer" } else { "layers" };
        forms.push(format!(
            "{form} in {} of {total} {noun} ({})",
            names.len(),
            named.join(", ")
        ));
    }
    forms.join("; ")
}
