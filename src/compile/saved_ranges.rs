//! With saved encodings and no data, leaves out the choices that make tensors for which the file has no range.

use hexlift_compiler::{ForcedChoices, PassOptions};
use hexlift_diag::{Code, Finding};

use super::{driver::Driver, estimate::Estimator, model::Model, quantize::Graph};
use crate::stages::{BuildError, Choices, Recipe};

/// Why such a choice is not taken.
pub(super) const NO_RANGE: &str = "it makes a tensor that the saved encodings have no range for";
pub(super) const CALIBRATE: &str = "Pass --calibration too, to measure the ranges that are missing.";

/// Returns the recipe that can be built, and a warning for each choice that is left out.
pub(super) fn without_impossible_choices(
    driver: Driver,
    models: &[Model],
    asked: &Recipe,
) -> Result<(Recipe, Vec<Finding>), BuildError> {
    let with_rewrites = |rewrites: ForcedChoices| {
        asked.with_choices(Choices {
            rewrites,
            ..asked.choices.clone()
        })
    };
    let departs_from_its_file = |graph: &Graph| {
        let saved = graph.imported.pass_options(PassOptions::default()).choices;
        graph.imported.has_only_saved_ranges
            && asked
                .choices
                .rewrites
                .iter()
                .any(|(choice, on)| saved.get(choice) != Some(on))
    };
    if !models.iter().flat_map(|model| &model.graphs).any(departs_from_its_file) {
        return Ok((asked.clone(), Vec::new()));
    }

    let mut recipe = with_rewrites(ForcedChoices::new());
    let estimator = Estimator::of_some(
        driver,
        models,
        &recipe,
        driver.destinations[0].soc,
        departs_from_its_file,
    )?;
    let mut warnings = Vec::new();
    for (&choice, &is_forced) in &asked.choices.rewrites {
        let mut next = recipe.clone();
        next.choices.rewrites.insert(choice, is_forced);
        match estimator.plans(&next) {
            Err(error) if error.cause().code == Code::CalibrationMissing => {
                let change = Choices {
                    rewrites: [(choice, is_forced)].into(),
                    ..Choices::default()
                };
                let message = format!("the choice `{change}` is not taken: {NO_RANGE}");
                warnings.push(Finding::warning(Code::CalibrationMissing, message, CALIBRATE));
            }
            // Any other error is the build's to report.
            _ => recipe = next,
        }
    }
    Ok((recipe, warnings))
}
