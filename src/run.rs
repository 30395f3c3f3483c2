//! `run`: executes an artifact on Qualcomm's emulator, or on a device.

use std::path::PathBuf;

use hexlift_artifact::{FileKind, check_is_not_read};
use hexlift_diag::{Code, Error, Finding, Result, Severity};
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{FP16_MAX, Tensor};

use crate::{
    artifact::{Artifact, npu_limit, values_beyond_npu},
    data::{Data, NamedTensors, write_npz},
    executor::Executor,
    remote::{DeviceRun, OnDevice},
    toolchain::{Toolchain, sdk::Sdk},
};

/// What to run, and on what.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunOptions {
    /// A context binary, `.pte`, EPContext model or DLC, made by any tool.
    pub artifact: PathBuf,
    /// The inputs.
    pub data: Data,
    /// The graph or method to run, if the artifact has several. The default is `forward`.
    pub graph: Option<String>,
    /// The device to run on, in place of the emulator.
    pub device: Option<OnDevice>,
    /// The `.npz` file to save the outputs in. It may replace only another `.npz`, and none that is read.
    pub output: Option<PathBuf>,
}

impl RunOptions {
    /// Runs the artifact's only graph.
    pub fn new(artifact: impl Into<PathBuf>, data: Data) -> Self {
        Self {
            artifact: artifact.into(),
            data,
            graph: None,
            device: None,
            output: None,
        }
    }
}

/// The results of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ran {
    /// For each sample, the outputs in the model's order and under its names. Quantized ones are float32.
    pub samples: Vec<NamedTensors>,
    /// An error if an output overflowed, and warnings.
    pub findings: Vec<Finding>,
    /// The SDK that read the artifact, and whose emulator ran it unless a device did.
    pub sdk: Sdk,
    /// The latency and the libraries, if a device ran it.
    pub device: Option<DeviceRun>,
}

pub(crate) fn run(toolchain: &Toolchain, options: &RunOptions) -> Result<Ran> {
    let data = options.data.with_tokenizer_beside(&options.artifact);
    // Emulation can take minutes, so find out first whether its result can be saved.
    if let Some(output) = &options.output {
        let mut read = data.files()?;
        read.push(options.artifact.clone());
        check_is_not_read(output, &read)?;
        FileKind::Npz.check_replaceable(output)?;
    }
    let mut executor = Executor::choose(toolchain, &options.artifact, options.device.as_ref())?;
    let artifact = Artifact::open(toolchain, &options.artifact)?;
    let interface = executor.interface(&artifact, options.graph.as_deref())?;
    let inputs = artifact
        .data_for(toolchain, &interface, &data)
        .load(&toolchain.events, &interface.inputs)?;
    let given = || inputs.iter().flat_map(|sample| interface.inputs.iter().zip(sample));
    for (spec, (_, tensor)) in given() {
        check_input(spec, tensor)?;
    }
    let samples = executor.execute(&interface, &inputs)?;

    let (device, mut findings) = executor.finish();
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
    if let Some(failure) = artifact
        .manifest
        .as_ref()
        .and_then(|manifest| manifest.failure(&options.artifact))
    {
        findings.push(failure.with_severity(Severity::Warning));
    }
    if let Some(output) = &options.output {
        write_npz(output, &samples)?;
    }
    Ok(Ran {
        samples,
        findings,
        sdk: toolchain.sdk()?.clone(),
        device,
    })
}

/// Refuses values that the NPU would silently turn into others.
fn check_input(spec: &TensorSpec, tensor: &Tensor) -> Result<()> {
    let name = &spec.name;
    if spec.range.is_none()
        && let Some(x) = values_beyond_npu(tensor).next()
    {
        let message = format!("input `{name}` holds {x}, and {}", npu_limit(tensor));
        let fix = "Scale or clean the data. A mask may be -inf or the lowest float.";
        return Err(Error::refused(Code::WrongOutputFp16Overflow, message, fix));
    }
    if tensor.largest_magnitude().is_nan() {
        let message = format!("input `{name}` holds NaN, which cannot be quantized");
        return Err(Error::refused(Code::InputMismatch, message, "Clean the data."));
    }
    Ok(())
}

fn clipping_warning(spec: &TensorSpec, tensor: &Tensor) -> Option<Finding> {
    /// A mask is meant to be cut off below this.
    const MASK: f32 = -5000.0;
    if !tensor.dtype().is_float() {
        return None;
    }
    let [low, high] = spec.range?;
    let margin = (high - low) / 255.0;
    let is_mask = high <= margin || spec.name.to_lowercase().contains("mask");
    let lowest = if is_mask { MASK } else { f32::NEG_INFINITY };
    let is_clipped = |x: f32| (lowest..low - margin).contains(&x) || x > high + margin;
    let clipped = tensor.floats().iter().filter(|&&x| is_clipped(x)).count();
    if clipped == 0 {
        return None;
    }
    let message = format!(
        "{clipped} of the {} values of `{}` were clipped to its quantized range, {low} to {high}",
        tensor.ty().elements(),
        spec.name
    );
    Some(Finding::warning(
        Code::WrongOutputQuantizedIo,
        message,
        "Prepare the data as it was for calibration.",
    ))
}

fn already_quantized_note(spec: &TensorSpec, tensor: &Tensor) -> Option<Finding> {
    if !spec.takes_as_quantized(tensor.dtype()) {
        return None;
    }
    let message = format!(
        "`{}` is given as {}, so it is taken as quantized already",
        spec.name, spec.stored
    );
    Some(Finding::note(
        Code::WrongOutputQuantizedIo,
        message,
        "If those are real values, save them as float32.",
    ))
}

/// An error if the overflow is certain. A very negative number may be a mask, and fixed point holds larger ones.
fn overflow(name: &str, tensor: &Tensor, is_all_fp16: bool) -> Option<Finding> {
    let largest = tensor.largest_magnitude();
    if !tensor.dtype().is_float() || f64::from(largest) < FP16_MAX {
        return None;
    }
    let is_certain = is_all_fp16 && tensor.floats().iter().any(|&x| x.is_nan() || f64::from(x) > FP16_MAX);
    let (severity, verb) = if is_certain {
        (Severity::Error, "overflowed")
    } else {
        (Severity::Warning, "probably overflowed")
    };
    let message = format!("output `{name}` reaches {largest}, so something {verb} fp16");
    let fix = "Compare it with the CPU's result, with `hexlift verify`.";
    Some(Finding::warning(Code::WrongOutputFp16Overflow, message, fix).with_severity(severity))
}
