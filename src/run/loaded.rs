//! An artifact that is open, and may stay loaded between runs.

use std::path::{Path, PathBuf};

use hexlift_artifact::{Feeds, StateLink};
use hexlift_diag::{Result, Severity};
use hexlift_runtime::TensorSpec;
use hexlift_tensor::DType;
use serde::Serialize;

use super::{
    Ran, calls, check_output,
    values::{already_quantized_note, check_input, clipping_warning, overflow},
};
use crate::{
    artifact::Artifact,
    data::{Data, NamedTensors, write_npz},
    executor::Executor,
    remote::OnDevice,
    toolchain::Toolchain,
};

/// What to load, and where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// A context binary, `.pte`, EPContext model or DLC, made by any tool.
    pub artifact: PathBuf,
    /// The graph or method to load, if the artifact has several. The default is `forward`.
    pub graph: Option<String>,
    /// The device to load it on, in place of the emulator. Each sample runs once, so `warmup` and `repeats` must be unset.
    pub device: Option<OnDevice>,
}

impl LoadOptions {
    /// Loads the artifact's only graph on the emulator.
    pub fn new(artifact: impl Into<PathBuf>) -> Self {
        Self {
            artifact: artifact.into(),
            graph: None,
            device: None,
        }
    }
}

/// What a loaded method takes and gives.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The method's name.
    pub graph: String,
    /// Its inputs, in order.
    pub inputs: Vec<Port>,
    /// Its outputs, in order.
    pub outputs: Vec<Port>,
    /// Its inputs at each size that it was compiled for, the smallest first. The other fields are of the largest.
    pub sizes: Vec<Vec<Port>>,
    /// The outputs that it keeps as the next run's inputs.
    pub state: Vec<StateLink>,
}

/// An input or output, with the type that the caller sees.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Port {
    /// The model's name for it.
    pub name: String,
    /// The element type, which is float32 for a quantized tensor.
    pub dtype: DType,
    /// `None` if the shape depends on the data.
    pub shape: Option<Vec<usize>>,
}

impl Port {
    fn of(spec: &TensorSpec) -> Self {
        Self {
            name: spec.name.clone(),
            dtype: spec.ty.dtype,
            shape: (!spec.is_dynamic).then(|| spec.ty.shape.to_vec()),
        }
    }
}

/// An artifact on the emulator or a device. It is unloaded when this is dropped.
pub struct Loaded<'a> {
    toolchain: &'a Toolchain,
    path: &'a Path,
    graph: Option<&'a str>,
    artifact: Artifact,
    executor: Executor<'a>,
    /// The outputs of the last run, if the method keeps state.
    last_step: Option<NamedTensors>,
}

impl<'a> Loaded<'a> {
    /// Each run will load the graphs one after another, which takes the least memory.
    pub(super) fn open(
        toolchain: &'a Toolchain,
        path: &'a Path,
        graph: Option<&'a str>,
        device: Option<&'a OnDevice>,
    ) -> Result<Self> {
        Ok(Self {
            toolchain,
            path,
            graph,
            executor: Executor::choose(toolchain, path, device)?,
            artifact: Artifact::open(toolchain, path)?,
            last_step: None,
        })
    }

    pub(crate) fn load(toolchain: &'a Toolchain, options: &'a LoadOptions) -> Result<Self> {
        let (graph, device) = (options.graph.as_deref(), options.device.as_ref());
        let mut loaded = Self::open(toolchain, &options.artifact, graph, device)?;
        for interface in loaded.executor.interfaces(&loaded.artifact, graph)? {
            loaded.executor.keep_loaded(&interface)?;
        }
        Ok(loaded)
    }

    /// The method's inputs and outputs.
    pub fn description(&self) -> Result<Description> {
        let sizes = self.executor.interfaces(&self.artifact, self.graph)?;
        let interface = sizes.last().expect("a method has a size");
        Ok(Description {
            sizes: sizes
                .iter()
                .map(|size| size.inputs.iter().map(Port::of).collect())
                .collect(),
            state: self.artifact.feeds(interface).state,
            graph: interface.name.to_owned(),
            inputs: interface.inputs.iter().map(Port::of).collect(),
            outputs: interface.outputs.iter().map(Port::of).collect(),
        })
    }

    /// Sets any state to zero, as it is after loading.
    pub fn reset_state(&mut self) {
        self.last_step = None;
    }

    /// Runs each sample, as [`Session::run`](crate::Session::run) does, and saves the outputs if a file is named. State
    /// carries on from the run before, unless the data holds its own. A run that fails leaves it as it was.
    pub fn run(&mut self, data: &Data, output: Option<&Path>) -> Result<Ran> {
        let Self {
            toolchain,
            path,
            graph,
            artifact,
            executor,
            last_step,
        } = self;
        if let Some(output) = output {
            check_output(output, path, data)?;
        }
        let data = data.with_tokenizer_beside(path);
        let sizes = executor.interfaces(artifact, *graph)?;
        let calls = calls::read(toolchain, artifact, &sizes, &data)?;
        let given = || {
            calls
                .iter()
                .flat_map(|call| sizes[call.size].inputs.iter().zip(&call.inputs))
        };
        for (spec, (_, tensor)) in given() {
            check_input(spec, tensor)?;
        }
        let Feeds { state, counts, .. } = artifact.feeds(&sizes[0]);
        let samples = if state.is_empty() {
            calls::run_apart(executor, &sizes, &calls)?
        } else {
            calls::run_steps(executor, &sizes, &calls, &state, last_step.as_ref())?
        };

        let (device, mut findings) = executor.take_results();
        for limit in &counts {
            for (_, count) in samples.iter().flatten().filter(|(name, _)| *name == limit.output) {
                limit.check(count.to_i64()[0])?;
            }
        }
        findings.extend(given().find_map(|(spec, (_, tensor))| clipping_warning(spec, tensor)));
        let target = artifact.manifest.as_ref().map(|manifest| &manifest.target);
        if target.is_none_or(|target| target.uses_fp16()) {
            let is_all_fp16 = target.is_some_and(|target| target.precision == "fp16");
            let overflows = samples
                .iter()
                .flatten()
                .filter_map(|(name, tensor)| overflow(name, tensor, is_all_fp16));
            findings.extend(overflows.min_by_key(|finding| finding.severity));
        }
        findings.extend(given().find_map(|(spec, (_, tensor))| already_quantized_note(spec, tensor)));
        if let Some(failure) = artifact.manifest.as_ref().and_then(|manifest| manifest.failure(path)) {
            findings.push(failure.with_severity(Severity::Warning));
        }
        if let Some(output) = output {
            let has_sizes = calls.iter().any(|call| call.size != calls[0].size);
            let padded = has_sizes.then(|| calls::at_one_size(toolchain, &samples));
            write_npz(output, padded.as_ref().unwrap_or(&samples))?;
        }
        if !state.is_empty() {
            *last_step = samples.last().cloned();
        }
        Ok(Ran {
            samples,
            findings,
            sdk: toolchain.sdk()?.clone(),
            device,
        })
    }
}
