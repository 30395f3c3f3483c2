//! `run`: executes an artifact on Qualcomm's emulator, or on a device.

mod calls;
mod loaded;
mod values;

use std::path::{Path, PathBuf};

use hexlift_artifact::{FileKind, check_is_not_read};
use hexlift_diag::{Finding, Result};

use crate::{
    data::{Data, NamedTensors},
    remote::{DeviceRun, OnDevice},
    toolchain::{Toolchain, sdk::Sdk},
};

pub use self::loaded::{Description, LoadOptions, Loaded, Port};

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
    // A device can take minutes to prepare, so find out first whether the result can be saved.
    if let Some(output) = &options.output {
        check_output(output, &options.artifact, &options.data)?;
    }
    let (graph, device) = (options.graph.as_deref(), options.device.as_ref());
    Loaded::open(toolchain, &options.artifact, graph, device)?.run(&options.data, options.output.as_deref())
}

fn check_output(output: &Path, artifact: &Path, data: &Data) -> Result<()> {
    let mut read = data.with_tokenizer_beside(artifact).files()?;
    read.push(artifact.to_owned());
    check_is_not_read(output, &read)?;
    FileKind::Npz.check_replaceable(output)
}
