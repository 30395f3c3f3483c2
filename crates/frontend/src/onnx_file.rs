//! The front end for ONNX files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_diag::Result;
use hexlift_ir::{Imported, Port, encodings::NamedEncodings};
use hexlift_onnx::Model;
use hexlift_tensor::Tensor;

use crate::{CpuModel, CpuRun, DeclaredInput, Frontend, InputShapes, RandomNode, Runtimes, Split, edited, onnx};

struct OnnxFile {
    path: PathBuf,
    model: Model,
}

pub(crate) fn read(path: &Path) -> Result<Option<Vec<Box<dyn Frontend>>>> {
    Ok(Some(vec![Box::new(OnnxFile {
        path: path.to_owned(),
        model: Model::load(path)?,
    })]))
}

impl Frontend for OnnxFile {
    fn inputs(&self) -> Vec<DeclaredInput> {
        self.model
            .graph
            .fed_inputs()
            .into_iter()
            .map(DeclaredInput::of)
            .collect()
    }

    fn outputs(&self) -> Vec<String> {
        self.model
            .graph
            .outputs
            .iter()
            .map(|output| output.name.clone())
            .collect()
    }

    fn import(&self, shapes: &InputShapes, encodings: &NamedEncodings) -> Result<Imported> {
        let mut imported = onnx::import(&self.model, shapes, encodings)?;
        imported.graph.drop_empty_inputs();
        Ok(imported)
    }

    fn other_files(&self) -> Vec<PathBuf> {
        self.model.weight_files.clone()
    }

    fn cpu_model(&self, imported: &Imported) -> Arc<dyn CpuModel> {
        let nothing = |port: &Port| {
            (
                port.name.clone(),
                Tensor::from_integers(port.ty.dtype, &port.ty.shape, []),
            )
        };
        Arc::new(InOnnxRuntime {
            path: self.path.clone(),
            folded: (self.model.folded_layers > 0).then(|| self.model.clone()),
            empty_inputs: imported.graph.empty_inputs().iter().map(nothing).collect(),
        })
    }

    fn random_nodes(&self) -> Vec<RandomNode> {
        onnx::random_nodes(&self.model)
    }

    fn import_hybrid(&self, shapes: &InputShapes) -> Result<Imported> {
        onnx::import_hybrid(&self.model, shapes)
    }

    fn partition(
        &self,
        shapes: &InputShapes,
        forced: &BTreeMap<String, String>,
        runtime: &dyn Runtimes,
    ) -> Result<Option<Split>> {
        Split::of(&self.model, shapes, forced, &mut runtime.type_inference()?).map(Some)
    }
}

/// ONNX Runtime reads the file itself, so the reference owes nothing to hexlift's import.
struct InOnnxRuntime {
    path: PathBuf,
    /// What it runs in place of a dynamically quantized file, whose own rounding is far noisier than the NPU's.
    folded: Option<Model>,
    /// The model takes these, and the artifact does not.
    empty_inputs: Vec<(String, Tensor)>,
}

impl CpuModel for InOnnxRuntime {
    fn load(&self, runtime: &dyn Runtimes, inner: &[String]) -> Result<CpuRun> {
        let mut run = match &self.folded {
            Some(model) => edited::load(runtime, model, inner)?,
            None => runtime.load(&self.path, inner)?,
        };
        let empty_inputs = self.empty_inputs.clone();
        Ok(Box::new(move |sample| run(&[sample, &empty_inputs].concat())))
    }
}
