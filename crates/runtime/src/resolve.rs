//! Matches a method's values with the tensors of its graphs: what the app gives and gets, and the calls in between.

use std::{collections::HashMap, path::Path};

use hexlift_artifact::{Context, Partition, QNN, Value};
use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::{BinaryInfo, GraphInfo, TensorInfo};
use hexlift_target::Soc;

use crate::{
    artifact::Artifact,
    error::{inconsistent, needs_runtime},
    spec::TensorSpec,
    types::{check_type, stored_type},
};

/// A method whose values have been matched with its graphs' tensors.
pub struct ResolvedMethod<'a> {
    /// The artifact's file.
    pub path: &'a Path,
    /// The method's position in the artifact.
    pub index: usize,
    /// The method's name.
    pub name: &'a str,
    /// What the app passes, in order.
    pub inputs: Vec<TensorSpec>,
    /// What the app gets, in order.
    pub outputs: Vec<TensorSpec>,
    /// The id by which the calls know each input.
    pub input_ids: Vec<&'a str>,
    /// The id by which the calls know each output.
    pub output_ids: Vec<&'a str>,
    /// The graphs, in the order in which they run.
    pub calls: Vec<Call<'a>>,
}

/// One run of one graph.
pub struct Call<'a> {
    /// The context binary that holds the graph.
    pub context: &'a Context,
    /// That binary's metadata.
    pub info: &'a BinaryInfo,
    /// The graph.
    pub graph: &'a GraphInfo,
    /// The value of each of the graph's inputs.
    pub inputs: Vec<&'a Value>,
    /// The value of each of the graph's outputs, unless that is dropped.
    pub outputs: Vec<Option<&'a Value>>,
}

impl Artifact {
    /// The method that [`Self::method_index`] finds, if QNN alone can run it.
    pub fn resolve(&self, name: Option<&str>, soc: Option<&Soc>) -> Result<ResolvedMethod<'_>> {
        let index = self.method_index(name, soc)?;
        let mut method = self
            .connect_calls(index, soc)
            .map_err(|error| self.cannot_run(index, error))?;
        if let Some(record) = self.records().iter().find(|record| record.name == method.name) {
            for input in &mut method.inputs {
                let recorded = record.inputs.iter().find(|port| port.name == input.name);
                input.range = input.range.or(recorded.and_then(|port| port.range));
            }
        }
        Ok(method)
    }

    /// A method as its own framework presents it, which converts inputs and outputs on the CPU. It has no calls.
    pub fn resolve_for_framework(&self, index: usize) -> Result<ResolvedMethod<'_>> {
        let method = &self.methods[index];
        let connected = self.connect_calls(index, None).ok();
        let specs = |values: &[Value], known: Option<&Vec<TensorSpec>>| -> Result<Vec<TensorSpec>> {
            let mut specs = Vec::new();
            for (position, value) in values.iter().enumerate() {
                let mut spec = match known {
                    Some(known) => known[position].clone(),
                    None => {
                        TensorSpec::of_value(value, position, None).map_err(|error| self.cannot_run(index, error))?
                    }
                };
                if value.conversion.is_some() {
                    spec.stored = spec.ty.dtype;
                    spec.encoding = None;
                }
                specs.push(spec);
            }
            Ok(specs)
        };
        let inputs = specs(&method.inputs, connected.as_ref().map(|connected| &connected.inputs))?;
        let outputs = specs(&method.outputs, connected.as_ref().map(|connected| &connected.outputs))?;
        Ok(self.assemble(index, inputs, outputs, Vec::new()))
    }

    /// A method whose caller runs the operators on the CPU, and so knows the inputs and outputs.
    pub fn resolve_partitions(
        &self,
        index: usize,
        inputs: Vec<TensorSpec>,
        outputs: Vec<TensorSpec>,
    ) -> Result<ResolvedMethod<'_>> {
        let calls = self.calls(index, None).map_err(|error| self.cannot_run(index, error))?;
        Ok(self.assemble(index, inputs, outputs, calls))
    }

    /// Says in an error which method it keeps from running.
    pub fn cannot_run(&self, index: usize, error: Error) -> Error {
        cannot_run(&self.methods[index].name, &self.item.path, error)
    }

    fn assemble<'a>(
        &'a self,
        index: usize,
        inputs: Vec<TensorSpec>,
        outputs: Vec<TensorSpec>,
        calls: Vec<Call<'a>>,
    ) -> ResolvedMethod<'a> {
        let method = &self.methods[index];
        ResolvedMethod {
            path: &self.item.path,
            index,
            name: &method.name,
            inputs,
            outputs,
            input_ids: method.inputs.iter().map(|value| value.id.as_str()).collect(),
            output_ids: method.outputs.iter().map(|value| value.id.as_str()).collect(),
            calls,
        }
    }

    /// Follows each value from call to call, and checks that all its tensors agree.
    fn connect_calls(&self, index: usize, soc: Option<&Soc>) -> Result<ResolvedMethod<'_>> {
        let method = &self.methods[index];
        if method.needs_cpu() {
            let names: Vec<_> = method.cpu_operators.keys().map(String::as_str).collect();
            return Err(needs_runtime(format!(
                "it leaves operators to the CPU ({})",
                names.join(", ")
            )));
        }
        let calls = self.calls(index, soc)?;

        // The tensor that each value is first read from or written to. An input that nothing reads has none.
        let mut tensors: HashMap<&str, Option<&TensorInfo>> =
            method.inputs.iter().map(|value| (value.id.as_str(), None)).collect();
        for call in &calls {
            for (value, tensor) in call.inputs.iter().zip(&call.graph.inputs) {
                let unknown = || needs_runtime(format!("`{}` is a constant or state of the runtime", tensor.name));
                let first = tensors.get_mut(&*value.id).ok_or_else(unknown)?.get_or_insert(tensor);
                check_type(Some(&stored_type(first)?), tensor)?;
                check_type(value.ty.as_ref(), tensor)?;
                if first.quantization != tensor.quantization {
                    let message = format!("`{}` and `{}` differ in their encodings", first.name, tensor.name);
                    return Err(inconsistent(message));
                }
            }
            for (value, tensor) in call.outputs.iter().zip(&call.graph.outputs) {
                let Some(value) = value else { continue };
                check_type(value.ty.as_ref(), tensor)?;
                tensors.entry(&value.id).or_default().get_or_insert(tensor);
            }
        }
        let spec = |(position, value): (usize, &Value)| {
            let unknown = || needs_runtime("one of its outputs is a constant of the runtime".to_owned());
            TensorSpec::of_value(value, position, *tensors.get(&*value.id).ok_or_else(unknown)?)
        };
        let inputs = method.inputs.iter().enumerate().map(spec).collect::<Result<_>>()?;
        let outputs = method.outputs.iter().enumerate().map(spec).collect::<Result<_>>()?;
        Ok(self.assemble(index, inputs, outputs, calls))
    }

    fn calls(&self, index: usize, soc: Option<&Soc>) -> Result<Vec<Call<'_>>> {
        self.methods[index]
            .partitions
            .iter()
            .map(|partition| self.call(partition, soc))
            .collect()
    }

    fn call<'a>(&'a self, partition: &'a Partition, soc: Option<&Soc>) -> Result<Call<'a>> {
        if partition.backend != QNN {
            return Err(needs_runtime(format!("it has a partition for {}", partition.backend)));
        }
        if partition.contexts.is_empty() {
            return Err(needs_runtime(
                "it has a partition that is compiled only on the device".to_owned(),
            ));
        }
        let mut candidates = Vec::new();
        for context in partition.contexts.clone() {
            candidates.extend(self.binaries[context].graphs.iter().map(|graph| (context, graph)));
        }
        // The frameworks take a context's only graph whatever its name.
        if partition.contexts.len() > 1 || candidates.len() > 1 {
            candidates.retain(|(_, graph)| graph.name == partition.graph);
        }
        let Some(&(context, graph)) = candidates
            .iter()
            .min_by_key(|&&(context, _)| !self.is_for(context, soc))
        else {
            return Err(inconsistent(format!(
                "its context binary has no graph `{}`",
                partition.graph
            )));
        };
        let names = |tensors: &'a [TensorInfo]| tensors.iter().map(|tensor| tensor.name.as_str()).collect::<Vec<_>>();
        let bound = partition
            .bind(&names(&graph.inputs), &names(&graph.outputs))
            .map_err(needs_runtime)?;
        Ok(Call {
            context: &self.item.contexts[context],
            info: &self.binaries[context],
            graph,
            inputs: bound.inputs,
            outputs: bound.outputs,
        })
    }
}

impl ResolvedMethod<'_> {
    /// Refuses what only a device can load.
    pub fn check_emulable(&self) -> Result<()> {
        if !shares_weights(self.calls.iter().map(|call| call.graph.shared_weights_bytes)) {
            return Ok(());
        }
        let message =
            "it shares weights between graphs or chips, and Qualcomm's x86 libraries cannot load such a binary";
        let fix = "To check the numbers here, compile the same models without sharing.";
        Err(cannot_run(
            self.name,
            self.path,
            Error::refused(Code::EmulatorUnsupported, message, fix),
        ))
    }
}

impl Call<'_> {
    /// The chip that the graph was compiled for, if the binary or the file around it says.
    pub fn soc(&self) -> Option<&'static Soc> {
        Soc::from_model(self.info.soc_model).or_else(|| Soc::from_model(self.context.stated_soc?))
    }

    /// The size in bytes of each of the graph's outputs.
    pub fn output_sizes(&self) -> Result<Vec<usize>> {
        self.graph
            .outputs
            .iter()
            .map(|tensor| stored_type(tensor).map(|ty| ty.elements() * ty.dtype.size()))
            .collect()
    }
}

fn cannot_run(method: &str, path: &Path, mut error: Error) -> Error {
    error.findings[0]
        .message
        .insert_str(0, &format!("`{method}` of `{}` cannot be run here: ", path.display()));
    error
}

/// Whether graphs that state these sizes of shared weights need a device. The emulator cannot load any that has some.
pub fn shares_weights(shared_bytes: impl IntoIterator<Item = Option<u64>>) -> bool {
    shared_bytes.into_iter().flatten().any(|bytes| bytes > 0)
}
