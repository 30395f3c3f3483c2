//! Builds a plan into a temporary binary, only to run it.

use std::path::PathBuf;

use hexlift_artifact::{GraphRecord, Hasher};
use hexlift_compiler::Plan;
use hexlift_diag::Result;
use hexlift_target::Soc;
use tempfile::TempDir;

use super::{build::Builder, graph::Graph};
use crate::{artifact::Artifact, data::NamedTensors, executor::Executor, remote::OnDevice, toolchain::Toolchain};

pub(crate) struct Trial {
    _folder: TempDir,
    path: PathBuf,
    artifact: Artifact,
}

pub(crate) fn try_plan(
    toolchain: &Toolchain,
    plan: Plan,
    soc: &'static Soc,
    optimization_level: Option<u8>,
) -> Result<Trial> {
    let (folder, graph) = (tempfile::tempdir()?, Graph::of_plan("trial".to_owned(), plan));
    let path = folder.path().join("trial.bin");
    let record: GraphRecord = graph.interface().record(&path, Hasher::new(std::io::sink()).finish());
    Builder::start(toolchain, soc, false, optimization_level, None)?
        .build(vec![graph], &path, |_, error| error)?
        .file
        .commit()?;
    Ok(Trial { artifact: Artifact::read(toolchain, &path, Some(&[record]))?, path, _folder: folder })
}

impl Trial {
    /// The plan's outputs for each sample, the quantized ones as floats.
    pub fn run(
        &self,
        toolchain: &Toolchain,
        samples: &[NamedTensors],
        device: Option<&OnDevice>,
    ) -> Result<Vec<NamedTensors>> {
        let mut executor = Executor::choose(toolchain, &self.path, device)?;
        let interface = executor.interface(&self.artifact, None)?;
        executor.execute(&interface, samples)
    }
}
