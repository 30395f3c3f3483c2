//! Gives each model the edits that name its tensors, and applies them.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_artifact::CountLimit;
use hexlift_diag::Result;
use hexlift_frontend::{Edits, Frontend, InputShapes, count_name, open_edited, tensor_names};

use super::{CompileOptions, driver::Driver, request::RequestedModel};
use crate::{event::Event, stages::ImportedModel};

/// By the models' names. A tensor that no model has is left to each, so that the first reports it.
pub(super) fn by_model(options: &CompileOptions, models: &[RequestedModel]) -> Result<BTreeMap<String, Edits>> {
    let edits = &options.edits;
    if edits.is_empty() {
        return Ok(BTreeMap::new());
    }
    let names = |model: &RequestedModel| tensor_names(&model.source.model);
    let names: Vec<BTreeSet<String>> = models.iter().map(names).collect::<Result<_>>()?;
    let of_model = |(model, own): (&RequestedModel, &BTreeSet<String>)| {
        let is_for_it = |name: &String| own.contains(name) || !names.iter().any(|other| other.contains(name));
        let mut own = edits.restricted_to(is_for_it);
        own.keeps_padding = !own.pins.is_empty() && !options.allow_cpu;
        (model.name.clone(), own)
    };
    Ok(models
        .iter()
        .zip(&names)
        .map(of_model)
        .filter(|(_, edits)| !edits.is_empty())
        .collect())
}

pub(super) fn apply(
    driver: Driver,
    model: &RequestedModel,
    edits: &Edits,
    shapes: &InputShapes,
) -> Result<Box<dyn Frontend>> {
    driver.begin("Reshaping the model");
    open_edited(&model.source.model, edits, shapes, driver.toolchain)
}

/// The outputs that count the results which stay padded.
pub(super) fn count_limits(edits: &Edits) -> Vec<CountLimit> {
    let limit = |(tensor, &most): (&String, &usize)| CountLimit {
        output: count_name(tensor),
        most: most as u32,
    };
    edits.pins.iter().filter(|_| edits.keeps_padding).map(limit).collect()
}

/// Tells what the app now has to pass, and what it gets.
pub(super) fn announce(driver: Driver, edits: &Edits, frontend: &dyn Frontend, model: &ImportedModel) {
    let notify = |text: String| driver.toolchain.report(Event::Notice(&text));
    if !edits.start_at.is_empty() || !edits.stop_at.is_empty() {
        let inputs = model.whole.inputs().into_iter();
        let inputs: Vec<_> = inputs.map(|port| format!("`{}` ({})", port.name, port.ty)).collect();
        let outputs: Vec<_> = frontend.outputs().iter().map(|name| format!("`{name}`")).collect();
        notify(format!(
            "The part takes {}, and gives {}",
            inputs.join(", "),
            outputs.join(", ")
        ));
    }
    for noise in frontend.noise_inputs() {
        notify(format!(
            "The app fills `{}`, of shape {:?}, with {}",
            noise.name, noise.ty.shape, noise.distribution
        ));
    }
}
