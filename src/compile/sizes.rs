//! One model at several sizes. Each is built as a model of its own, and the largest one's calibration serves all.

use std::{collections::BTreeMap, ops::Range};

use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::{DeclaredInput, InputShapes, sizes_from_data};

use super::{CompileOptions, model::Model, request::Request};
use crate::{
    data::{Data, Sizes},
    event::Event,
    stages::{BuildError, ImportedModel, specs_of},
    toolchain::Toolchain,
};

/// Each graph takes its own time to compile and its own memory to load.
const MOST_GRAPHS: usize = 32;

pub(super) type Dims = BTreeMap<String, usize>;

/// Every combination of the sizes for a model's own symbols, the smallest first. A model with none has one that is empty.
pub(super) fn combinations(options: &CompileOptions, inputs: &[DeclaredInput]) -> Result<Vec<Dims>> {
    let mut all = vec![Dims::new()];
    let is_own = |(symbol, _): &(&String, _)| inputs.iter().any(|input| input.symbols.contains(symbol));
    for (symbol, sizes) in options.sizes.iter().filter(is_own) {
        let with = |dims: &Dims, size: usize| dims.clone().into_iter().chain([(symbol.clone(), size)]).collect();
        all = all
            .iter()
            .flat_map(|dims| sizes.iter().map(|&size| with(dims, size)))
            .collect();
        if !(1..=MOST_GRAPHS).contains(&all.len()) {
            let message = format!("the sizes make {} graphs of one model", all.len());
            return Err(Error::bad_input(
                Code::Usage,
                message,
                format!("Give --dim from 1 to {MOST_GRAPHS} combinations of sizes."),
            ));
        }
    }
    all.sort_by_key(|dims| {
        (
            dims.values().fold(1usize, |all, &size| all.saturating_mul(size)),
            dims.clone(),
        )
    });
    all.dedup();
    Ok(all)
}

/// The sizes that the user left open and the data has.
pub(super) fn from_data(
    toolchain: &Toolchain,
    options: &CompileOptions,
    inputs: &[DeclaredInput],
    data: &Data,
) -> Result<InputShapes> {
    let is_open = |input: &DeclaredInput| !input.has_fixed_shape && !options.shapes.shapes.contains_key(&input.name);
    if !inputs.iter().any(is_open) {
        return Ok(InputShapes::default());
    }
    let mut given = options.shapes.clone();
    given.dims.extend(
        options
            .sizes
            .iter()
            .filter_map(|(symbol, sizes)| Some((symbol.clone(), *sizes.first()?))),
    );
    let mut files = data.array_shapes();
    // Images in another form have their axes in another order than the model's.
    files.retain(|arrays| arrays.is_empty() || options.images.is_empty());
    let found = sizes_from_data(inputs, &given, &files)?;
    let dims = found.dims.iter().map(|(symbol, size)| format!("{symbol}={size}"));
    let taken: Vec<_> = dims
        .chain(found.shapes.iter().map(|(input, shape)| format!("{input}={shape:?}")))
        .collect();
    if !taken.is_empty() {
        toolchain.report(Event::Notice(&format!("Taken from --input: {}", taken.join(", "))));
    }
    Ok(found)
}

/// The positions of each model's graphs, if it has several sizes.
fn families(request: &Request) -> Vec<Range<usize>> {
    let mut families: Vec<_> = request.models.iter().map(|model| model.sizes.clone()).collect();
    families.dedup();
    families.retain(|family| family.len() > 1);
    families
}

/// Tells each of the request's models of its other sizes, by which it picks its samples.
pub(super) fn introduce(request: &Request, models: &mut [ImportedModel]) -> Result<(), BuildError> {
    for family in families(request) {
        let specs: Vec<_> = models[family.clone()]
            .iter()
            .map(|model| specs_of(model.whole.inputs()))
            .collect();
        for (own, model) in models[family].iter_mut().enumerate() {
            let sizes = Sizes::of(specs.iter().map(Vec::as_slice), own);
            let differs = |input: &&String| {
                sizes
                    .all
                    .iter()
                    .any(|shapes| shapes.get(*input) != sizes.all[0].get(*input))
            };
            if let Some(input) = model.feeds.state.iter().map(|link| &link.input).find(differs) {
                let message =
                    format!("the state `{input}` has another shape at each size, so it cannot pass between them");
                return Err(
                    Error::bad_input(Code::StateInvalid, message, "Give its dimensions one size with --dim.").into(),
                );
            }
            model.sizes = Some(sizes);
        }
    }
    Ok(())
}

/// Makes each graph that is to be calibrated follow the same graph of its model's largest size.
pub(super) fn follow_largest(request: &Request, models: &mut [Model]) {
    for family in families(request) {
        let (largest, others) = models[family].split_last_mut().expect("it has several");
        let ports = |model: &Model| {
            let outputs = model
                .graphs
                .iter()
                .map(|graph| graph.imported.imported.outputs().into_iter());
            Vec::from_iter(outputs.map(|ports| Vec::from_iter(ports.map(|port| port.name))))
        };
        // A size that is partitioned in another way is calibrated by itself.
        for model in others.iter_mut().filter(|model| ports(model) == ports(largest)) {
            for (graph, leader) in model.graphs.iter_mut().zip(&largest.graphs) {
                graph.leader = graph.calibration.is_some().then(|| Box::new(leader.clone()));
            }
        }
    }
}
