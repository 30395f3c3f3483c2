//! Runs an EPContext model that has nodes for the CPU: those in ONNX Runtime, and its partitions as usual.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use hexlift_artifact::Content;
use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::{Model, proto};
use hexlift_runtime::{TensorSpec, stored_type};
use hexlift_tensor::{DType, Tensor, TensorType};

use super::{
    Artifact, Call, Interface,
    interface::{cannot_run, check_agrees, needs_runtime},
    npu_limit, values_beyond_npu,
};
use crate::{
    data::NamedTensors,
    toolchain::{self, Toolchain},
};

type Memory = HashMap<String, Tensor>;

/// A model with nodes for the CPU between its partitions.
pub(crate) struct HostGraph {
    model: Model,
    uses_fp16: bool,
}

impl HostGraph {
    /// A NaN or an infinity passes, since the CPU's own test of it may tell the partition to leave it out.
    fn check_handed_over(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let beyond =
            values_beyond_npu(tensor).find(|x| x.is_finite() && (self.uses_fp16 || !tensor.dtype().is_float()));
        beyond.map_or(Ok(()), |x| {
            let message = format!("the CPU hands `{name}` to the NPU with a value of {x}, and {}", npu_limit(tensor));
            Err(Error::refused(
                Code::WrongOutputFp16Overflow,
                message,
                "Scale it down in the model, or end the model there.",
            ))
        })
    }
}

impl Artifact {
    /// As [`Self::interface_for`], where there is a CPU to run other nodes on.
    pub fn interface_with_cpu(&self, name: Option<&str>) -> Result<Interface<'_>> {
        let index = self.method_index(name, None)?;
        let (method, path) = (&self.methods[index], &self.item.path);
        if !method.needs_cpu() || !matches!(self.item.content, Content::EpContext) {
            return self.interface_for(name, None);
        }
        let (host_graph, refused) = (Model::load(path)?, |error| cannot_run(&method.name, path, error));
        let port = |name: &str, ty| TensorSpec::new(name.to_owned(), ty);
        let input = |info: &proto::ValueInfo| {
            let open = || needs_runtime(format!("its input `{}` has no fixed shape", info.name));
            let mut port = port(&info.name, info.fixed_type().ok_or_else(open)?);
            let recorded = self.records.iter().flat_map(|graph| &graph.inputs).find(|it| it.name == info.name);
            port.range = recorded.and_then(|it| it.range);
            Ok(port)
        };
        let inputs = host_graph.graph.fed_inputs().into_iter().map(input).collect::<Result<_>>().map_err(refused)?;
        let output = |info: &proto::ValueInfo| match info.fixed_type() {
            Some(ty) => port(&info.name, ty),
            None => TensorSpec { is_dynamic: true, ..port(&info.name, TensorType::new(DType::Float32, [])) },
        };
        let outputs = host_graph.graph.outputs.iter().map(output).collect();
        let calls =
            method.partitions.iter().map(|it| Call::of(self, it, None)).collect::<Result<_>>().map_err(refused)?;
        let (input_ids, output_ids) = Default::default();
        Ok(Interface {
            path,
            index,
            name: &method.name,
            inputs,
            outputs,
            input_ids,
            output_ids,
            calls,
            host_graph: Some(HostGraph {
                model: host_graph,
                uses_fp16: self.manifest.as_ref().is_none_or(|it| it.target.uses_fp16()),
            }),
        })
    }
}

impl Interface<'_> {
    /// As [`Self::execute`].
    pub fn execute_in(
        &self,
        host_graph: &HostGraph,
        toolchain: &Toolchain,
        samples: &[NamedTensors],
        mut run: impl FnMut(usize, &Call, Vec<Vec<Bytes>>) -> Result<Vec<Vec<Bytes>>>,
    ) -> Result<Vec<NamedTensors>> {
        let by_name = |sample: &NamedTensors| {
            self.inputs
                .iter()
                .zip(sample)
                .map(|(port, (_, it))| (port.name.clone(), it.reshape(&port.ty.shape)))
                .collect()
        };
        let mut memories: Vec<Memory> = samples.iter().map(by_name).collect();
        for (index, call) in self.calls.iter().enumerate() {
            compute(toolchain, &host_graph.model, call.inputs.iter().map(|value| value.id.as_str()), &mut memories)?;
            let read = |memory: &Memory| {
                call.inputs.iter().try_for_each(|value| host_graph.check_handed_over(&value.id, &memory[&value.id]))?;
                let given = call.inputs.iter().map(|value| &memory[&value.id]).zip(&call.graph.inputs);
                given.map(|(it, tensor)| check_agrees(Some(it.ty()), tensor).map(|()| it.to_bytes())).collect()
            };
            let outputs = run(index, call, memories.iter().map(read).collect::<Result<_>>()?)?;
            for (memory, buffers) in memories.iter_mut().zip(outputs) {
                for ((value, tensor), buffer) in call.outputs.iter().zip(&call.graph.outputs).zip(buffers) {
                    let Some(value) = value else { continue };
                    check_agrees(value.ty.as_ref(), tensor)?;
                    let result = Tensor::from_bytes(value.ty.clone().map_or_else(|| stored_type(tensor), Ok)?, buffer);
                    memory.insert(
                        value.id.clone(),
                        result.ok_or_else(|| Error::internal("an output has the wrong size"))?,
                    );
                }
            }
        }
        compute(toolchain, &host_graph.model, self.outputs.iter().map(|port| port.name.as_str()), &mut memories)?;
        let outputs =
            |memory: &Memory| self.outputs.iter().map(|it| (it.name.clone(), memory[&it.name].clone())).collect();
        Ok(memories.iter().map(outputs).collect())
    }
}

/// Adds the values of these names to each sample's memory, by running the nodes that lead to them.
fn compute<'a>(
    toolchain: &Toolchain,
    host_graph: &Model,
    names: impl Iterator<Item = &'a str>,
    memories: &mut [Memory],
) -> Result<()> {
    let missing: BTreeSet<&str> = names.filter(|name| !memories[0].contains_key(*name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let known = memories[0].iter().map(|(name, tensor)| proto::ValueInfo::tensor(name, tensor.dtype(), None));
    let mut graph =
        host_graph.graph.part(known.collect(), missing.iter().map(|it| proto::ValueInfo::untyped(it)).collect());
    // A later step may run some of these nodes again, and must see the same draws.
    let draws =
        |node: &&proto::Node| ["Random", "Bernoulli", "Multinomial"].iter().any(|it| node.op_type.starts_with(it));
    let drawn =
        graph.nodes.iter().filter(draws).flat_map(|node| &node.outputs).filter(|it| !missing.contains(it.as_str()));
    graph.outputs.extend(drawn.map(|name| proto::ValueInfo::untyped(name)));

    let file = tempfile::NamedTempFile::new()?;
    fs_err::write(file.path(), host_graph.with_graph(graph).to_bytes())?;
    let samples: Vec<NamedTensors> = memories.iter().map(|memory| memory.clone().into_iter().collect()).collect();
    let results = toolchain::run_on_cpu(toolchain, file.path(), &samples)?;
    memories.iter_mut().zip(results).for_each(|(memory, results)| memory.extend(results));
    Ok(())
}
