//! The CPU reference: ONNX Runtime, in a worker.

use std::path::Path;

use hexlift_diag::Result;

use crate::{
    Event, NamedTensors, Session,
    worker::{
        Worker,
        protocol::{Job, Reply},
    },
};

pub(crate) struct Reference(Worker);

impl Reference {
    /// Its results are the model's outputs and the `inner` tensors.
    pub fn start(session: &Session, model: &Path, inner: Vec<String>) -> Result<Self> {
        let job = Job::Reference { library: session.reference_library()?.into(), model: model.into(), inner };
        session.report(Event::Stage("Running the model on the CPU"));
        Worker::start(session, &job).map(Self)
    }

    pub fn run(&mut self, sample: &NamedTensors) -> Result<NamedTensors> {
        self.0.send(sample);
        match self.0.receive()? {
            Reply::Tensors(outputs) => Ok(outputs),
            other => Err(other.unexpected()),
        }
    }
}

impl Session {
    /// Runs a model in ONNX Runtime, as verification does. The tensors must have the model's names, types and shapes.
    pub fn run_on_cpu(&self, model: &Path, samples: &[NamedTensors]) -> Result<Vec<NamedTensors>> {
        let mut reference = Reference::start(self, model, Vec::new())?;
        samples.iter().map(|sample| reference.run(sample)).collect()
    }
}
