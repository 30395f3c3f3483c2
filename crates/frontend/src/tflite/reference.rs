//! The CPU reference of a `.tflite`: LiteRT runs the file itself, with only its entry point changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{Graph, Imported};
use hexlift_tensor::{DType, Tensor};
use hexlift_tflite::{Patch, Subgraph, TensorInfo};
use tempfile::TempDir;

use super::{TfliteModel, operators::channel_axes, tensors};
use crate::{CpuModel, CpuRun, Runtimes};

pub(super) struct InLiteRt {
    model: TfliteModel,
    /// The shapes of the inputs and outputs, by their names.
    shapes: HashMap<String, Vec<usize>>,
}

fn cannot_run(why: impl std::fmt::Display) -> Error {
    let message = format!("LiteRT, the CPU reference, cannot be given the model: {why}");
    Error::refused(Code::ReferenceFailed, message, "Compile it without verification.")
}

impl InLiteRt {
    pub fn new(model: TfliteModel, imported: &Imported) -> Self {
        let ports = imported.inputs().into_iter().chain(imported.outputs());
        Self {
            model,
            shapes: ports.map(|port| (port.name, port.ty.shape)).collect(),
        }
    }

    /// The changes that make LiteRT give these tensors, for inputs of the chosen sizes.
    fn patch(&self, subgraph: &Subgraph, outputs: Vec<usize>) -> Result<Patch> {
        let mut tensors = dynamically_quantized_weights(subgraph)?;
        for &tensor in subgraph.inputs.iter().chain(&outputs) {
            let mut info = subgraph.tensors[tensor].clone();
            if let Some(shape) = self.shapes.get(&self.model.entry.names[tensor]) {
                info.shape.clone_from(shape);
                info.open_axes.clear();
            }
            // LiteRT finds a port by its name, which a file may repeat.
            info.name = tensor.to_string();
            tensors.insert(tensor, info);
        }
        Ok(Patch {
            subgraph: self.model.entry.position,
            outputs,
            tensors: tensors.into_iter().collect(),
        })
    }
}

/// The floats of each layer's weights that are quantized while its input is not. LiteRT would round that input to
/// 8 bits as it runs, which is far noisier than the NPU.
fn dynamically_quantized_weights(subgraph: &Subgraph) -> Result<BTreeMap<usize, TensorInfo>> {
    let mut replaced = BTreeMap::new();
    for operator in &subgraph.operators {
        let is_float = |&output: &usize| subgraph.tensors[output].element == DType::Float32.into();
        if channel_axes(operator).is_none() || !operator.outputs.iter().all(is_float) {
            continue;
        }
        for &input in operator.inputs.iter().flatten() {
            let info = &subgraph.tensors[input];
            if tensors::is_quantized(info) && !info.data.is_empty() {
                let mut g = Graph::default();
                let contents = tensors::contents(&mut g, info)?;
                let value = tensors::constant(&mut g, subgraph, info, contents)?;
                let mut floats = TensorInfo::new(&info.name, g.ty(value), None);
                floats.data = g.tensor(value).expect("it is a constant").to_bytes();
                replaced.insert(input, floats);
            }
        }
    }
    Ok(replaced)
}

impl CpuModel for InLiteRt {
    fn load(&self, runtimes: &dyn Runtimes, inner: &[String]) -> Result<CpuRun> {
        let TfliteModel { file, entry, .. } = &self.model;
        let subgraph = entry.subgraph(&file.model);
        let positions: HashMap<_, _> = entry.names.iter().zip(0..).collect();
        let mut wanted = Vec::from_iter(entry.outputs.iter().map(|port| (port.name.clone(), port.tensor)));
        for name in inner {
            let missing = || Error::internal(format!("the model has no tensor `{name}`"));
            wanted.push((name.clone(), *positions.get(name).ok_or_else(missing)?));
        }
        let outputs = BTreeSet::from_iter(wanted.iter().map(|&(_, tensor)| tensor));
        let outputs = Vec::from_iter(outputs.into_iter().filter(|tensor| !subgraph.inputs.contains(tensor)));
        let dtype = |&tensor: &usize| {
            let TensorInfo { name, element, .. } = &subgraph.tensors[tensor];
            element
                .dtype()
                .ok_or_else(|| cannot_run(format!("`{name}` has the type {element}")))
        };
        let dtypes = outputs.iter().map(dtype).collect::<Result<_>>()?;

        let folder = TempDir::with_prefix("hexlift-")?;
        let path = folder.path().join("model.tflite");
        fs_err::write(
            &path,
            self.patch(subgraph, outputs.clone())?
                .apply(&file.bytes)
                .map_err(cannot_run)?,
        )?;
        let mut run = runtimes.load_litert(&path, dtypes)?;

        let TfliteModel { file, entry, .. } = self.model.clone();
        Ok(Box::new(move |sample| {
            let _kept_until_the_last_run = &folder;
            let subgraph = entry.subgraph(&file.model);
            let stored = |((_, given), &tensor): (&(String, Tensor), &usize)| match subgraph.tensors[tensor].encoding()
            {
                Some(encoding) => encoding.quantize(given, encoding.dtype()),
                None => given.clone(),
            };
            let inputs = Vec::from_iter(sample.iter().zip(&subgraph.inputs).map(stored));
            let results = outputs.iter().zip(run(&inputs)?);
            let all: HashMap<_, _> = results.chain(subgraph.inputs.iter().zip(inputs)).collect();
            let real = |(name, tensor): &(String, usize)| match subgraph.tensors[*tensor].encoding() {
                Some(encoding) => (name.clone(), encoding.dequantize(&all[tensor])),
                None => (name.clone(), all[tensor].clone()),
            };
            Ok(wanted.iter().map(real).collect())
        }))
    }
}
