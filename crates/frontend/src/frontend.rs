//! What hexlift needs of a model's file format.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use hexlift_diag::Result;
use hexlift_ir::{Imported, Port, encodings::NamedEncodings};
use hexlift_tensor::Encoding;

use crate::{CpuModel, DeclaredInput, InputShapes, Interpreted, NoiseInput, RandomNode, Runtimes, Split};

/// How an app calls a model whose file has more to say of that than names and types, as a `.tflite` does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signature {
    /// The name by which the app picks it, if the file has signatures.
    pub key: Option<String>,
    /// Its inputs and outputs, by their names in the graph.
    pub ports: BTreeMap<String, StoredPort>,
}

/// An input or output as the model's file has it.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredPort {
    /// Its name in the signature. In the graph it has another if two ports share this one.
    pub name: String,
    /// The name of its tensor.
    pub tensor: String,
    /// What its integers stand for, if it is quantized. In the graph, and on the CPU, it then has those floats.
    pub encoding: Option<Encoding>,
}

/// What computes the first tensors of a part of a model, from the inputs of the whole.
#[derive(Clone)]
pub struct Head {
    /// Those of the whole model's inputs that it reads.
    pub inputs: Vec<Port>,
    /// The tensors at which the part starts.
    pub outputs: Vec<String>,
    /// Runs it.
    pub model: Arc<dyn CpuModel>,
}

/// A parsed model. Only the first three methods are required.
pub trait Frontend: Send + Sync {
    /// The inputs that are not weights, in order.
    fn inputs(&self) -> Vec<DeclaredInput>;

    /// The names of the outputs, in order.
    fn outputs(&self) -> Vec<String>;

    /// Builds the graph, with `encodings` applied to the tensors that they name. It fails only if the model as a whole
    /// is unusable; for single nodes, see [`Imported::refusals`].
    fn import(&self, shapes: &InputShapes, encodings: &NamedEncodings) -> Result<Imported>;

    /// What an artifact must keep, so that an app calls it as it calls the model.
    fn signature(&self) -> Option<Signature> {
        None
    }

    /// The files that it reads besides the model's own, such as external weights.
    fn other_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// What the NPU's results are compared with. The default is hexlift's interpreter on `imported`, which cannot show
    /// a fault of the import, so a format that has a runtime of its own should use that.
    fn cpu_model(&self, imported: &Imported) -> Arc<dyn CpuModel> {
        Arc::new(Interpreted(imported.clone()))
    }

    /// The nodes that draw random numbers, and that an output depends on.
    fn random_nodes(&self) -> Vec<RandomNode> {
        Vec::new()
    }

    /// What comes before it, if it is a part of a model.
    fn head(&self) -> Option<Head> {
        None
    }

    /// The inputs that stand for random nodes.
    fn noise_inputs(&self) -> Vec<NoiseInput> {
        Vec::new()
    }

    /// Imports a model that runs partly on the CPU, where a node over the limits on work is a refusal and no error.
    fn import_hybrid(&self, shapes: &InputShapes) -> Result<Imported> {
        self.import(shapes, &NamedEncodings::default())
    }

    /// Leaves to the CPU the nodes that cannot be imported, and those that `forced` names with a reason. `None` if the
    /// format cannot be partitioned.
    fn partition(
        &self,
        _shapes: &InputShapes,
        _forced: &BTreeMap<String, String>,
        _runtime: &dyn Runtimes,
    ) -> Result<Option<Split>> {
        Ok(None)
    }
}
