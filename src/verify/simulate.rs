//! Runs samples through the simulation of an artifact's plans, in place of the emulator.

use bytes::Bytes;
use hexlift_compiler::Program;
use hexlift_diag::{Error, Result};
use hexlift_runtime::{Call, stored_type};
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::{PlanCheck, test_set::BatchOutputs};
use crate::{artifact::Interface, data::NamedTensors, stages::tensors, toolchain::Toolchain};

/// What is known of the plans that an artifact was compiled from.
pub(crate) enum Plans<'a> {
    Unknown,
    Whole(&'a Program),
    Partitions {
        /// Each under the name of its graph.
        programs: Vec<(&'a str, &'a Program)>,
        /// How each compared with its simulation, on inputs of its own.
        checks: Vec<PlanCheck>,
    },
}

/// `None` if a value overflows.
pub(crate) fn simulate(program: &Program, samples: &[NamedTensors]) -> BatchOutputs {
    let run = |sample: &NamedTensors| program.simulate_plan(&tensors(sample.clone()), None);
    samples.par_iter().map(run).collect()
}

/// The nodes between the partitions run on the CPU, as they do around the emulator. The samples and the results are in
/// the artifact's order.
pub(super) fn simulate_partitions(
    toolchain: &Toolchain,
    interface: &Interface,
    programs: &[(&str, &Program)],
    samples: &[NamedTensors],
) -> Result<Option<Vec<NamedTensors>>> {
    let Some(host_graph) = &interface.host_graph else {
        return Ok(None);
    };
    let mut has_given_up = false;
    let run = |_, call: &Call, samples: Vec<Vec<Bytes>>| {
        let program = programs.iter().find(|(name, _)| *name == call.graph.name);
        let outputs = program.and_then(|(_, program)| {
            let run = |buffers| simulate_call(program, call, buffers);
            samples.into_par_iter().map(run).collect()
        });
        has_given_up = outputs.is_none();
        outputs.ok_or_else(|| Error::internal("a partition cannot be simulated"))
    };
    let results = host_graph.execute(&toolchain.without_progress()?, interface, samples, run);
    if has_given_up { Ok(None) } else { results.map(Some) }
}

fn simulate_call(program: &Program, call: &Call, buffers: Vec<Bytes>) -> Option<Vec<Bytes>> {
    let graph = program.graph();
    let mut inputs = Vec::new();
    for port in graph.input_ports() {
        let position = call.graph.inputs.iter().position(|input| input.name == port.name)?;
        let stored = stored_type(&call.graph.inputs[position]).ok()?;
        let tensor = Tensor::from_bytes(stored, buffers[position].clone())?;
        inputs.push(tensor.cast(port.ty.dtype).reshape(&port.ty.shape));
    }
    let results = program.simulate_plan(&inputs, None)?;
    let mut outputs = Vec::new();
    for output in &call.graph.outputs {
        let position = graph.outputs().iter().position(|(name, _)| *name == output.name)?;
        outputs.push(results[position].cast(stored_type(output).ok()?.dtype).to_bytes());
    }
    Some(outputs)
}
