//! The front end for ONNX files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_diag::Result;
use hexlift_ir::{Imported, encodings::NamedEncodings};
use hexlift_onnx::{Model, proto};

use crate::{CpuModel, CpuRun, DeclaredInput, Frontend, InputShapes, OnnxRuntime, RandomNode, Split, onnx};

struct OnnxFile {
    path: PathBuf,
    model: Model,
}

pub(crate) fn read(path: &Path) -> Result<Option<Box<dyn Frontend>>> {
    Ok(Some(Box::new(OnnxFile {
        path: path.to_owned(),
        model: Model::load(path)?,
    })))
}

impl Frontend for OnnxFile {
    fn inputs(&self) -> Vec<DeclaredInput> {
        let declared = |input: &proto::ValueInfo| {
            let symbols = input.dims().unwrap_or_default().iter().filter_map(proto::Dim::name);
            DeclaredInput {
                name: input.name.clone(),
                has_fixed_shape: input.has_fixed_shape(),
                symbols: symbols.map(str::to_owned).collect(),
            }
        };
        self.model.graph.fed_inputs().into_iter().map(declared).collect()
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
        onnx::import(&self.model, shapes, encodings)
    }

    fn other_files(&self) -> Vec<PathBuf> {
        self.model.weight_files.clone()
    }

    fn cpu_model(&self, _: &Imported) -> Arc<dyn CpuModel> {
        Arc::new(InOnnxRuntime(self.path.clone()))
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
        runtime: &dyn OnnxRuntime,
    ) -> Result<Option<Split>> {
        Split::of(&self.model, shapes, forced, &mut runtime.type_inference()?).map(Some)
    }
}

/// ONNX Runtime reads the file itself, so the reference owes nothing to hexlift's import.
struct InOnnxRuntime(PathBuf);

impl CpuModel for InOnnxRuntime {
    fn load(&self, runtime: &dyn OnnxRuntime, inner: &[String]) -> Result<CpuRun> {
        runtime.load(&self.0, inner)
    }
}
