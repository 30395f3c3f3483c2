//! Runs a model on the CPU, as its front end says.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::Path,
    sync::Arc,
};

use hexlift_artifact::StateLink;
use hexlift_diag::Result;
use hexlift_frontend::{CpuModel, CpuRun, InferTypes, LiteRtRun, Runtimes};
use hexlift_onnx::proto;
use hexlift_tensor::{DType, Tensor};

use super::images::Images;
use crate::{
    data::NamedTensors,
    event::Event,
    toolchain::{
        self, Toolchain,
        worker::protocol::{Inferred, Job, Reply},
    },
};

/// A model on the CPU that takes its inputs in the form in which the artifact does.
#[derive(Clone)]
pub(crate) struct CpuReference {
    pub(super) model: Arc<dyn CpuModel>,
    pub(super) images: Images,
    /// The names of the model's inputs and outputs.
    pub(super) ports: Vec<String>,
    /// The outputs that are the next run's inputs. It is for the caller to pass them on.
    pub state: Vec<StateLink>,
}

/// What the CPU made of one sample.
pub(crate) struct Values {
    /// The model's outputs, in order.
    pub outputs: NamedTensors,
    /// The sample, in the form that the artifact takes.
    sample: NamedTensors,
    /// The model's inputs, outputs and inner tensors.
    by_name: HashMap<String, Tensor>,
}

/// A sample's tensors without their names.
pub(crate) fn tensors(sample: NamedTensors) -> Vec<Tensor> {
    sample.into_iter().map(|(_, tensor)| tensor).collect()
}

impl Values {
    /// Picks some of the tensors that were asked for.
    pub fn pick(&self, names: &[String]) -> NamedTensors {
        names
            .iter()
            .map(|name| (name.clone(), self.by_name[name].clone()))
            .collect()
    }

    /// Picks the inputs of a graph, which takes an image in the artifact's form.
    pub fn pick_inputs(&self, names: &[String]) -> NamedTensors {
        let passed = |name: &String| {
            self.sample
                .iter()
                .find(|(input, _)| input == name)
                .map(|(_, tensor)| tensor)
        };
        names
            .iter()
            .map(|name| (name.clone(), passed(name).unwrap_or(&self.by_name[name]).clone()))
            .collect()
    }
}

impl CpuReference {
    /// Loads the model. Each run also gives the tensors named in `wanted`, among which inputs and outputs may be.
    pub fn load(
        &self,
        toolchain: &Toolchain,
        wanted: Vec<String>,
    ) -> Result<impl FnMut(&NamedTensors) -> Result<Values> + use<'_>> {
        let mut inner = wanted;
        inner.retain(|name| !self.ports.contains(name));
        inner.sort();
        inner.dedup();
        let mut run = self.model.load(toolchain, &inner)?;
        Ok(move |sample: &NamedTensors| {
            let inputs = self.images.for_model(sample);
            let mut outputs = run(&inputs)?;
            let by_name = inputs.into_iter().chain(outputs.iter().cloned()).collect();
            outputs.retain(|(name, _)| inner.binary_search(name).is_err());
            Ok(Values {
                outputs,
                sample: sample.clone(),
                by_name,
            })
        })
    }
}

impl Runtimes for Toolchain {
    fn load(&self, model: &Path, inner: &[String]) -> Result<CpuRun> {
        let mut worker = toolchain::Reference::start(self, model, inner.to_vec())?;
        Ok(Box::new(move |sample| worker.run(&sample.to_vec())))
    }

    fn load_litert(&self, model: &Path, outputs: Vec<DType>) -> Result<LiteRtRun> {
        let job = Job::LiteRt {
            library: self.litert_library()?.into(),
            model: model.into(),
            outputs,
        };
        self.report(Event::Stage("Running the model on the CPU"));
        let mut worker = self.start_worker(&job)?;
        Ok(Box::new(move |inputs| {
            worker.send(&inputs);
            match worker.receive()? {
                Reply::Tensors(results) => Ok(tensors(results)),
                other => Err(other.unexpected()),
            }
        }))
    }

    fn type_inference(&self) -> Result<InferTypes> {
        let mut worker = self.start_worker(&Job::Infer {
            library: self.reference_library()?.into(),
        })?;
        // A model is typed several times over, and most of its nodes are the same each time.
        let mut known = HashMap::new();
        Ok(Box::new(move |model| {
            let bytes = bytes::Bytes::from(model.to_bytes());
            let key = blake3::hash(&bytes);
            if let Entry::Vacant(entry) = known.entry(key) {
                worker.send(&bytes);
                let types = match worker.receive()? {
                    Reply::Types(types) => types,
                    other => return Err(other.unexpected()),
                };
                let info = |(name, dtype, shape): Inferred| proto::ValueInfo::tensor(&name, dtype, shape);
                entry.insert(types.map(|types| Vec::from_iter(types.into_iter().map(info))));
            }
            Ok(known[&key].clone())
        }))
    }
}
