//! Builds a plan into a temporary binary, only to run it.

use std::path::PathBuf;

use hexlift_artifact::{GraphRecord, Hasher};
use hexlift_compiler::Plan;
use hexlift_diag::Result;
use tempfile::TempDir;

use super::{build::Builder, graph::Graph};
use crate::{NamedTensors, OnDevice, Session, Soc, artifact::Artifact, place::Place};

pub(crate) struct Trial {
    _folder: TempDir,
    path: PathBuf,
    artifact: Artifact,
}

impl Session {
    pub(crate) fn try_plan(&self, plan: Plan, soc: &'static Soc, optimization_level: Option<u8>) -> Result<Trial> {
        let (folder, graph) = (tempfile::tempdir()?, Graph::of_plan("trial".to_owned(), plan));
        let path = folder.path().join("trial.bin");
        let record: GraphRecord = graph.interface().record(&path, Hasher::new(std::io::sink()).finish());
        Builder::start(self, soc, false, optimization_level)?
            .build(vec![graph], &path, |_, error| error)?
            .file
            .commit()?;
        Ok(Trial { artifact: Artifact::read(self, &path, Some(&[record]))?, path, _folder: folder })
    }
}

impl Trial {
    /// The plan's outputs for each sample, the quantized ones as floats.
    pub fn run(
        &self,
        session: &Session,
        samples: &[NamedTensors],
        device: Option<&OnDevice>,
    ) -> Result<Vec<NamedTensors>> {
        let mut place = Place::choose(session, &self.path, device)?;
        let interface = place.interface(&self.artifact, None)?;
        place.execute(&interface, samples)
    }
}
