//! The CPU reference: ONNX Runtime, in a worker.

use std::path::Path;

use hexlift_diag::Result;

use super::{
    Toolchain,
    worker::{
        Worker,
        protocol::{Job, Reply},
    },
};
use crate::{data::NamedTensors, event::Event};

pub(crate) struct Reference(Worker);

impl Reference {
    /// Its results are the model's outputs and the `inner` tensors.
    pub fn start(toolchain: &Toolchain, model: &Path, inner: Vec<String>) -> Result<Self> {
        let job = Job::Reference {
            library: toolchain.reference_library()?.into(),
            model: model.into(),
            inner,
        };
        toolchain.report(Event::Stage("Running the model on the CPU"));
        toolchain.start_worker(&job).map(Self)
    }

    pub fn run(&mut self, sample: &NamedTensors) -> Result<NamedTensors> {
        self.0.send(sample);
        match self.0.receive()? {
            Reply::Tensors(outputs) => Ok(outputs),
            other => Err(other.unexpected()),
        }
    }
}

pub(crate) fn run_on_cpu(toolchain: &Toolchain, model: &Path, samples: &[NamedTensors]) -> Result<Vec<NamedTensors>> {
    let mut reference = Reference::start(toolchain, model, Vec::new())?;
    samples.iter().map(|sample| reference.run(sample)).collect()
}
