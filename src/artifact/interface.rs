//! How one method of an artifact is run: what the user gives and gets, and the graphs in between.

use std::{collections::HashMap, path::Path};

use hexlift_artifact::{Context, Partition, QNN, Value};
use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::{BinaryInfo, GraphInfo, TensorInfo};
use hexlift_runtime::{TensorSpec, stored_type};
use hexlift_target::Soc;
use hexlift_tensor::{DType, TensorType};

use super::Artifact;

/// A method that can be run. Values are known by their ids.
pub(crate) struct Interface<'a> {
    pub path: &'a Path,
    /// Its position among the artifact's methods.
    pub index: usize,
    pub name: &'a str,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub input_ids: Vec<&'a str>,
    pub output_ids: Vec<&'a str>,
    pub calls: Vec<Call<'a>>,
    /// The model, if it has nodes for the CPU between the calls.
    pub host_graph: Option<super::host_graph::HostGraph>,
}

/// One run of one graph.
pub(crate) struct Call<'a> {
    pub context: &'a Context,
    pub info: &'a BinaryInfo,
    pub graph: &'a GraphInfo,
    /// The value of each of the graph's inputs.
    pub inputs: Vec<&'a Value>,
    /// The value of each of its outputs, unless that is dropped.
    pub outputs: Vec<Option<&'a Value>>,
}

impl<'a> Interface<'a> {
    pub(super) fn of(artifact: &'a Artifact, index: usize, soc: Option<&Soc>) -> Result<Self> {
        Self::wire(artifact, index, soc)
            .map_err(|error| cannot_run(&artifact.methods[index].name, &artifact.item.path, error))
    }

    /// Only the method's own inputs and outputs, in the types that an app passes. It has no calls.
    pub(super) fn in_runtime(artifact: &'a Artifact, index: usize) -> Result<Self> {
        let (method, path) = (&artifact.methods[index], &artifact.item.path);
        let wired = Self::wire(artifact, index, None).ok();
        let ports = |values: &[Value], known: Option<&Vec<TensorSpec>>| {
            let as_passed = |(at, value): (usize, &Value)| {
                let port = known.map_or_else(|| port(value, at, None), |ports| Ok(ports[at].clone()))?;
                Ok(if value.conversion.is_some() {
                    TensorSpec { stored: port.ty.dtype, encoding: None, ..port }
                } else {
                    port
                })
            };
            values
                .iter()
                .enumerate()
                .map(as_passed)
                .collect::<Result<_>>()
                .map_err(|error| cannot_run(&method.name, path, error))
        };
        let inputs = ports(&method.inputs, wired.as_ref().map(|it| &it.inputs))?;
        let outputs = ports(&method.outputs, wired.as_ref().map(|it| &it.outputs))?;
        let (input_ids, output_ids, calls) = Default::default();
        Ok(Self { path, index, name: &method.name, inputs, outputs, input_ids, output_ids, calls, host_graph: None })
    }

    /// Refuses what only a device can load.
    pub fn unless_shared(self) -> Result<Self> {
        if !shares_weights(self.calls.iter().map(|call| call.graph.shared_weights_bytes)) {
            return Ok(self);
        }
        let message =
            "it shares weights between graphs or chips, and Qualcomm's x86 libraries cannot load such a binary";
        let fix = "To check the numbers here, compile the same models without sharing.";
        Err(cannot_run(self.name, self.path, Error::refused(Code::EmulatorUnsupported, message, fix)))
    }

    fn wire(artifact: &'a Artifact, index: usize, soc: Option<&Soc>) -> Result<Self> {
        let method = &artifact.methods[index];
        if method.needs_cpu() {
            let names: Vec<_> = method.cpu_operators.keys().map(String::as_str).collect();
            return Err(needs_runtime(format!("it leaves operators to the CPU ({})", names.join(", "))));
        }
        let calls = method.partitions.iter().map(|it| Call::of(artifact, it, soc)).collect::<Result<Vec<_>>>()?;

        // The tensor that each value is first read from or written to. An input that nothing reads has none.
        let mut tensors: HashMap<&str, Option<&TensorInfo>> = method.inputs.iter().map(|it| (&*it.id, None)).collect();
        for call in &calls {
            for (value, tensor) in call.inputs.iter().zip(&call.graph.inputs) {
                let unknown = || needs_runtime(format!("`{}` is a constant or state of the runtime", tensor.name));
                let first = tensors.get_mut(&*value.id).ok_or_else(unknown)?.get_or_insert(tensor);
                check_agrees(Some(&stored_type(first)?), tensor)?;
                check_agrees(value.ty.as_ref(), tensor)?;
                if first.quantization != tensor.quantization {
                    return Err(inconsistent(format!(
                        "`{}` and `{}` differ in their encodings",
                        first.name, tensor.name
                    )));
                }
            }
            for (value, tensor) in call.outputs.iter().zip(&call.graph.outputs) {
                let Some(value) = value else { continue };
                check_agrees(value.ty.as_ref(), tensor)?;
                tensors.entry(&value.id).or_default().get_or_insert(tensor);
            }
        }
        let ports = |values: &[Value]| {
            let unknown = || needs_runtime("one of its outputs is a constant of the runtime".to_owned());
            let port = |(at, value): (usize, &Value)| port(value, at, *tensors.get(&*value.id).ok_or_else(unknown)?);
            values.iter().enumerate().map(port).collect::<Result<Vec<_>>>()
        };
        let ids = |values: &'a [Value]| values.iter().map(|value| value.id.as_str()).collect();
        Ok(Self {
            path: &artifact.item.path,
            index,
            name: &method.name,
            inputs: ports(&method.inputs)?,
            outputs: ports(&method.outputs)?,
            input_ids: ids(&method.inputs),
            output_ids: ids(&method.outputs),
            calls,
            host_graph: None,
        })
    }
}

impl<'a> Call<'a> {
    pub fn soc(&self) -> Option<&'static Soc> {
        Soc::from_model(self.info.soc_model).or_else(|| Soc::from_model(self.context.stated_soc?))
    }

    /// The bytes of each of the graph's outputs.
    pub fn output_sizes(&self) -> Result<Vec<usize>> {
        self.graph.outputs.iter().map(|tensor| stored_type(tensor).map(|ty| ty.elements() * ty.dtype.size())).collect()
    }

    pub(super) fn of(artifact: &'a Artifact, partition: &'a Partition, soc: Option<&Soc>) -> Result<Self> {
        if partition.backend != QNN {
            return Err(needs_runtime(format!("it has a partition for {}", partition.backend)));
        }
        if partition.contexts.is_empty() {
            return Err(needs_runtime("it has a partition that is compiled only on the device".to_owned()));
        }
        let graphs =
            || partition.contexts.clone().flat_map(|at| artifact.infos[at].graphs.iter().map(move |it| (at, it)));
        // The runtimes take a context's only graph whatever its name.
        let only = |&(at, _): &(usize, _)| artifact.infos[at].graphs.len() == 1 && partition.contexts.len() == 1;
        let named = graphs().filter(|(_, graph)| graph.name == partition.graph);
        let (at, graph) = (named.min_by_key(|&(at, _)| !artifact.is_for(at, soc)).or_else(|| graphs().find(only)))
            .ok_or_else(|| inconsistent(format!("its context binary has no graph `{}`", partition.graph)))?;
        let names = |tensors: &'a [TensorInfo]| tensors.iter().map(|it| it.name.as_str()).collect::<Vec<_>>();
        let bound = partition.bind(&names(&graph.inputs), &names(&graph.outputs)).map_err(needs_runtime)?;
        let (context, info) = (&artifact.item.contexts[at], &artifact.infos[at]);
        Ok(Self { context, info, graph, inputs: bound.inputs, outputs: bound.outputs })
    }
}

/// Runtimes hand their memory to QNN as it is, so another type gives wrong numbers and no error.
pub(super) fn check_agrees(declared: Option<&TensorType>, tensor: &TensorInfo) -> Result<()> {
    let stored = stored_type(tensor)?;
    let kind = |ty: &TensorType| (ty.elements(), ty.dtype.size(), ty.dtype.is_float().then_some(ty.dtype));
    match declared.filter(|declared| kind(declared) != kind(&stored)) {
        Some(other) => Err(inconsistent(format!("it passes {other} for `{}`, which is {stored}", tensor.name))),
        None => Ok(()),
    }
}

fn port(value: &Value, position: usize, tensor: Option<&TensorInfo>) -> Result<TensorSpec> {
    let stored = tensor.map(stored_type).transpose()?.or_else(|| value.ty.clone());
    let stored = stored.ok_or_else(|| needs_runtime("one of its inputs or outputs is not a tensor".to_owned()))?;
    let encoding = value.conversion.or(tensor.and_then(|tensor| tensor.quantization));
    if encoding.is_none() && tensor.is_some_and(|tensor| tensor.data_type.is_fixed_point()) {
        return Err(needs_runtime("it has a quantized input or output with no single scale".to_owned()));
    }
    // Some integers can cross only as fixed point with a scale of one.
    let is_declared_whole = value.ty.as_ref().is_some_and(|ty| ty.dtype.is_integer());
    let encoding = encoding.filter(|&it| !is_declared_whole || it.scale != 1.0 || it.zero_point != 0);
    let shape = value.ty.as_ref().unwrap_or(&stored).shape.clone();
    let ty = TensorType::new(if encoding.is_some() { DType::Float32 } else { stored.dtype }, shape);
    if ty.elements() != stored.elements() {
        return Err(inconsistent(format!("it declares {ty} for a tensor of {stored}")));
    }
    let in_binary = tensor.map(|tensor| tensor.name.as_str());
    let name = value.name.as_deref().or(in_binary).map_or_else(|| format!("arr_{position}"), str::to_owned);
    let aliases = in_binary.into_iter().chain(in_binary.and_then(argument_name)).map(str::to_owned).collect();
    let range =
        encoding.zip(stored.dtype.integer_range()).map(|(it, steps)| [it.real(*steps.start()), it.real(*steps.end())]);
    Ok(TensorSpec { name, aliases, ty, stored: stored.dtype, encoding, range, is_dynamic: false })
}

/// ExecuTorch calls the argument `x` of a module `input_0_x`, or `input_0_x@0`.
fn argument_name(tensor: &str) -> Option<&str> {
    let (position, name) = tensor.strip_prefix("input_")?.split_once('_')?;
    position.parse::<usize>().ok().and(name.split('@').next())
}

pub(super) fn cannot_run(method: &str, path: &Path, mut error: Error) -> Error {
    error.findings[0].message.insert_str(0, &format!("`{method}` of `{}` cannot be run here: ", path.display()));
    error
}

pub(super) fn needs_runtime(message: String) -> Error {
    let fix = "Run it in the runtime that it was made for, or compile its ONNX model whole with `hexlift compile`.";
    Error::refused(Code::ArtifactNeedsRuntime, message, fix)
}

fn inconsistent(message: String) -> Error {
    Error::bad_input(Code::ArtifactInconsistent, message, "Build the artifact again.")
}

/// Whether graphs that state these sizes of shared weights need a device. The emulator cannot load any that has some.
pub(crate) fn shares_weights(shared_bytes: impl IntoIterator<Item = Option<u64>>) -> bool {
    shared_bytes.into_iter().flatten().any(|bytes| bytes > 0)
}
