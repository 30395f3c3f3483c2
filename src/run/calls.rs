//! Runs samples in their order, each at its own size, and on the state that the one before it left.

use hexlift_artifact::StateLink;
use hexlift_diag::Result;

use crate::{
    artifact::{Artifact, Interface},
    data::{Adaptation, Data, Extension, NamedTensors, resized},
    event::Event,
    executor::Executor,
    stages::carry,
    toolchain::Toolchain,
};

/// One sample.
pub(super) struct Call {
    /// The position of its graph among the method's sizes.
    pub size: usize,
    pub inputs: NamedTensors,
    /// The inputs that the data did not hold.
    lacking: Vec<String>,
    /// Whether the state is zero again before it.
    restarts: bool,
}

pub(super) fn read(toolchain: &Toolchain, artifact: &Artifact, sizes: &[Interface], data: &Data) -> Result<Vec<Call>> {
    let mut placed = Vec::new();
    for (size, interface) in sizes.iter().enumerate() {
        let adaptation = Adaptation {
            feeds: artifact.feeds(interface),
            sizes: Interface::sizes(sizes, size),
        };
        let data = artifact.data_for(toolchain, interface, data).adapted(&adaptation);
        let dataset = data.open(&toolchain.events, &interface.inputs)?;
        for index in 0..dataset.count() {
            let call = Call {
                size,
                inputs: dataset.get_whole(index)?,
                lacking: dataset.lacks(index)?,
                restarts: dataset.restarts(index),
            };
            placed.push((dataset.place(index), call));
        }
    }
    placed.sort_by_key(|(place, _)| *place);
    Ok(placed.into_iter().map(|(_, call)| call).collect())
}

/// Runs calls that keep no state. Each graph gets all its samples at once.
pub(super) fn run_apart(executor: &mut Executor, sizes: &[Interface], calls: &[Call]) -> Result<Vec<NamedTensors>> {
    let mut results = vec![Vec::new(); calls.len()];
    for (size, interface) in sizes.iter().enumerate() {
        let own: Vec<_> = (0..calls.len()).filter(|&index| calls[index].size == size).collect();
        if !own.is_empty() {
            let inputs: Vec<_> = own.iter().map(|&index| calls[index].inputs.clone()).collect();
            for (index, outputs) in own.into_iter().zip(executor.execute(interface, &inputs)?) {
                results[index] = outputs;
            }
        }
    }
    Ok(results)
}

/// Runs calls as steps. `before` has the outputs of the step before the first, if there was one.
pub(super) fn run_steps(
    executor: &mut Executor,
    sizes: &[Interface],
    calls: &[Call],
    state: &[StateLink],
    before: Option<&NamedTensors>,
) -> Result<Vec<NamedTensors>> {
    let mut results: Vec<NamedTensors> = Vec::new();
    for call in calls {
        let mut inputs = call.inputs.clone();
        if let Some(before) = results.last().or(before).filter(|_| !call.restarts) {
            carry(state, before, &mut inputs, |input| call.lacking.contains(input))?;
        }
        executor.prepare_steps(&sizes[call.size])?;
        results.extend(executor.execute(&sizes[call.size], &[inputs])?);
    }
    Ok(results)
}

/// The results with zeros after them up to the largest size that ran, so that they can be stacked in a file.
pub(super) fn at_one_size(toolchain: &Toolchain, results: &[NamedTensors]) -> Vec<NamedTensors> {
    let mut padded = results.to_vec();
    for (output, (name, first)) in results[0].iter().enumerate() {
        let along = |axis: usize| {
            results
                .iter()
                .filter_map(|result| result[output].1.shape().get(axis).copied())
                .max()
        };
        let shape: Vec<_> = (0..first.shape().len()).filter_map(along).collect();
        if results.iter().any(|result| result[output].1.shape() != shape) {
            let notice =
                format!("The samples ran at several sizes, so in the file `{name}` is padded with zeros to {shape:?}");
            toolchain.report(Event::Notice(&notice));
        }
        for (_, tensor) in padded
            .iter_mut()
            .map(|result| &mut result[output])
            .filter(|(_, tensor)| tensor.shape().len() == shape.len())
        {
            *tensor = resized(tensor, &shape, Extension::Zeros);
        }
    }
    padded
}
