//! Compiles a plan into a temporary binary, only to run it.

use std::path::PathBuf;

use hexlift_artifact::{FileDigest, SourceRecord};
use hexlift_compiler::Plan;
use hexlift_diag::Result;
use hexlift_target::Soc;
use tempfile::TempDir;

use super::{BuildError, Builder, NamedPlan, Recipe};
use crate::{artifact::Artifact, data::NamedTensors, executor::Executor, remote::OnDevice, toolchain::Toolchain};

pub(crate) struct ScratchBuild {
    _folder: TempDir,
    path: PathBuf,
    artifact: Artifact,
}

impl ScratchBuild {
    pub fn new(toolchain: &Toolchain, plan: Plan, soc: &Soc, optimization_level: Option<u8>) -> Result<Self> {
        let mut recipe = Recipe::default();
        recipe.choices.optimization_level = optimization_level;
        Self::by(Builder::start(toolchain, soc, &recipe, None)?, toolchain, plan)
    }

    pub fn by(mut builder: Builder, toolchain: &Toolchain, plan: Plan) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("scratch.bin");
        let plan = NamedPlan {
            name: "scratch".to_owned(),
            model: 0,
            plan,
        };
        let record = plan.signature(&[]).record(SourceRecord {
            file: String::new(),
            digest: FileDigest::of_bytes(&[]),
        });

        builder.compile(vec![plan]).map_err(BuildError::unlocated)?;
        builder.save(&path)?;
        Ok(Self {
            artifact: Artifact::read(toolchain, &path, Some(&[record]))?,
            path,
            _folder: folder,
        })
    }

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
