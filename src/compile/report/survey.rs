//! What the report says of each graph. It names no path, so the cache keeps it.

use std::collections::BTreeSet;

use hexlift_compiler::{Advice, Choice, Optimized};
use hexlift_diag::{Error, Result};
use serde::{Deserialize, Serialize};

use super::chart::Chart;
use crate::{
    compile::{
        candidate::Candidate,
        driver::Driver,
        plan::{Outline, Planned, PlannedGraph},
    },
    verify::{DebugBuild, LayerCheck, Samples, Verification},
};

/// More rows than these say no more.
const NOISIEST_ROWS: usize = 5;

/// A [`Section`] for each graph, as the template reads it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(in crate::compile) struct Survey(ciborium::Value);

/// What could make a graph faster.
#[derive(Serialize)]
pub(in crate::compile) struct Suggestions {
    declined: Vec<Declined>,
    advice: Vec<Advice>,
}

/// A choice that was possible, and was not taken.
#[derive(Serialize)]
struct Declined {
    choice: Choice,
    what: &'static str,
    nodes: BTreeSet<String>,
}

#[derive(Serialize)]
struct Section<'a> {
    name: &'a str,
    chart: Option<Chart<'a>>,
    /// Why there is no chart, if there is none.
    no_chart: &'a str,
    noisiest: Vec<&'a LayerCheck>,
    #[serde(flatten)]
    suggestions: &'a Suggestions,
}

impl Suggestions {
    pub fn of(optimized: &Optimized) -> Self {
        let mut declined = Vec::new();
        for (&(choice, was_taken), nodes) in optimized.decisions() {
            if !was_taken {
                declined.push(Declined {
                    choice,
                    what: choice.description(),
                    nodes: nodes.clone(),
                });
            }
        }
        Self {
            declined,
            advice: optimized.advice(),
        }
    }
}

/// The graphs differ little between chips, so the first chip's are shown.
pub(in crate::compile) fn survey(driver: Driver, candidate: &Candidate) -> Result<Survey> {
    let chip = &candidate.chips[0];
    let samples: Vec<_> = chip.references.iter().map(|reference| &reference.samples).collect();
    of_graphs(
        driver,
        &candidate.outline,
        &chip.graphs,
        &samples,
        candidate.verification.as_ref(),
    )
}

/// Surveys a build from the cache, which is known to have passed.
pub(in crate::compile) fn survey_again(driver: Driver, planned: Planned) -> Result<Survey> {
    let Planned {
        outline,
        mut chips,
        first_worker,
        ..
    } = planned;
    drop(first_worker);
    let chip = chips.swap_remove(0);
    of_graphs(
        driver,
        &outline,
        &chip.graphs,
        &Vec::from_iter(chip.samples.iter().flatten()),
        None,
    )
}

/// `samples` has those of each model, or none if verification is off.
fn of_graphs(
    driver: Driver,
    outline: &Outline,
    graphs: &[PlannedGraph],
    samples: &[&Samples],
    verification: Option<&Verification>,
) -> Result<Survey> {
    let quiet = driver.toolchain.without_progress()?;
    let mut sections = Vec::new();
    for (index, (graph, suggestions)) in graphs.iter().zip(&outline.suggestions).enumerate() {
        let name = &graph.signature.name;
        let mut layers = Vec::new();
        let mut no_chart = "verification was turned off".to_owned();
        if let (Some(references), Some(program)) = (&outline.models[graph.model].references, &graph.program) {
            driver.begin("Measuring the error of each layer, for the report");
            let in_model = graphs[..index]
                .iter()
                .filter(|earlier| earlier.model == graph.model)
                .count();
            let mut samples = samples[graph.model].for_graph(in_model);
            samples.inputs.truncate(1);
            let build = DebugBuild {
                toolchain: &quiet,
                cpu: &references.cpu,
                samples: &samples,
                program,
                soc: driver.destinations[0].soc,
                optimization_level: outline.recipe.choices.optimization_level,
                device: None,
            };
            let has_fault = verification.is_some_and(|verification| verification.is_miscompiled(name));
            (layers, no_chart) = match build.layer_checks(driver.request.options.tolerance, has_fault) {
                Ok(layers) => (layers, "the model has no inner tensors to compare".to_owned()),
                Err(error) => (Vec::new(), error.findings[0].message.clone()),
            };
        }

        let mut noisiest: Vec<_> = layers.iter().filter(|layer| layer.own_snr_db.is_finite()).collect();
        noisiest.sort_by(|a, b| a.own_snr_db.total_cmp(&b.own_snr_db));
        noisiest.truncate(NOISIEST_ROWS);
        let section = Section {
            name,
            chart: Chart::of(&layers),
            no_chart: &no_chart,
            noisiest,
            suggestions,
        };
        sections.push(ciborium::Value::serialized(&section).map_err(|error| Error::internal(error.to_string()))?);
    }
    Ok(Survey(ciborium::Value::Array(sections)))
}
