//! The front end for an ONNX file as the user's flags reshape it. The file itself is never changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_diag::Result;
use hexlift_ir::{Imported, Port, encodings::NamedEncodings};
use hexlift_onnx::{Model, proto};
use tempfile::TempDir;

use crate::{
    CpuModel, CpuRun, DeclaredInput, Edits, Frontend, Head, InputShapes, NoiseInput, RandomNode, Runtimes, Split,
    onnx::{
        self,
        edit::{self, Edited},
    },
    tflite::TfliteFile,
};

/// Reads a file, and edits it for inputs of these sizes. The result has only inputs of fixed shapes, and ignores
/// the sizes that its methods are given.
pub fn open_edited(
    path: &Path,
    edits: &Edits,
    shapes: &InputShapes,
    runtime: &dyn Runtimes,
) -> Result<Box<dyn Frontend>> {
    if let Some(file) = TfliteFile::open(path)? {
        return Ok(Box::new(file.edited(edits, shapes)?));
    }
    let model = Model::load(path)?;
    let edited = edit::apply(&model, edits, shapes, &mut runtime.type_inference()?)?;
    Ok(Box::new(EditedFile {
        edited: Arc::new(edited),
        weight_files: model.weight_files,
    }))
}

/// The names of a file's inputs and of its nodes' results.
pub fn tensor_names(path: &Path) -> Result<BTreeSet<String>> {
    if let Some(file) = TfliteFile::open(path)? {
        return Ok(file.tensor_names());
    }
    Ok(edit::tensors(&Model::load(path)?.graph).map(str::to_owned).collect())
}

struct EditedFile {
    edited: Arc<Edited>,
    weight_files: Vec<PathBuf>,
}

impl Frontend for EditedFile {
    fn inputs(&self) -> Vec<DeclaredInput> {
        let inputs = self.edited.model.graph.inputs.iter();
        inputs.map(DeclaredInput::of).collect()
    }

    fn outputs(&self) -> Vec<String> {
        let outputs = self.edited.model.graph.outputs.iter();
        outputs.map(|output| output.name.clone()).collect()
    }

    fn import(&self, _: &InputShapes, encodings: &NamedEncodings) -> Result<Imported> {
        onnx::import(&self.edited.model, &InputShapes::default(), encodings)
    }

    fn other_files(&self) -> Vec<PathBuf> {
        self.weight_files.clone()
    }

    fn cpu_model(&self, _: &Imported) -> Arc<dyn CpuModel> {
        self.edited.clone()
    }

    fn random_nodes(&self) -> Vec<RandomNode> {
        onnx::random_nodes(&self.edited.model)
    }

    fn head(&self) -> Option<Head> {
        let model = self.edited.head.as_ref()?;
        let graph = &model.graph;
        let read: HashSet<_> = graph.nodes.iter().flat_map(proto::Node::reads).collect();
        let mut model = model.clone();
        model.graph.inputs.retain(|input| read.contains(input.name.as_str()));
        let port = |input: &proto::ValueInfo| {
            Some(Port {
                name: input.name.clone(),
                ty: input.fixed_type()?,
            })
        };
        Some(Head {
            inputs: model.graph.inputs.iter().map(port).collect::<Option<_>>()?,
            outputs: graph.outputs.iter().map(|output| output.name.clone()).collect(),
            model: Arc::new(InMemory(model)),
        })
    }

    fn noise_inputs(&self) -> Vec<NoiseInput> {
        self.edited.noise.clone()
    }

    fn import_hybrid(&self, _: &InputShapes) -> Result<Imported> {
        onnx::import_hybrid(&self.edited.model, &InputShapes::default())
    }

    fn partition(
        &self,
        _: &InputShapes,
        forced: &BTreeMap<String, String>,
        runtime: &dyn Runtimes,
    ) -> Result<Option<Split>> {
        self.edited.split(forced, &mut runtime.type_inference()?).map(Some)
    }
}

struct InMemory(Model);

impl CpuModel for InMemory {
    fn load(&self, runtime: &dyn Runtimes, inner: &[String]) -> Result<CpuRun> {
        load(runtime, &self.0, inner)
    }
}

/// The outputs come from the model without its pins, so that verification judges the pinning too. Only the pinned
/// model has inner tensors of the shapes that the NPU sees.
impl CpuModel for Edited {
    fn load(&self, runtime: &dyn Runtimes, inner: &[String]) -> Result<CpuRun> {
        let Some(unpinned) = &self.unpinned else {
            return load(runtime, &self.model, inner);
        };
        let outputs = unpinned.graph.outputs.len();
        let ports: HashSet<_> = unpinned
            .graph
            .inputs
            .iter()
            .chain(&unpinned.graph.outputs)
            .map(|port| &port.name)
            .collect();
        let pins = self.pins.clone();
        let mut lengths: Vec<_> = pins.iter().map(|pin| pin.tensor.clone()).collect();
        lengths.retain(|name| !ports.contains(name));
        let mut run_unpinned = load(runtime, unpinned, &lengths)?;
        let mut run_pinned = (!inner.is_empty())
            .then(|| load(runtime, &self.model, inner))
            .transpose()?;

        Ok(Box::new(move |sample| {
            let mut results = run_unpinned(sample)?;
            for (name, tensor) in sample.iter().chain(&results) {
                pins.iter()
                    .filter(|pin| pin.tensor == *name)
                    .try_for_each(|pin| pin.check(tensor))?;
            }
            results.truncate(outputs);
            if let Some(run) = &mut run_pinned {
                results.extend(run(sample)?.into_iter().skip(outputs));
            }
            Ok(results)
        }))
    }
}

/// Hands a model to ONNX Runtime in a temporary folder, with its large weights beside it so that it may be over 2 GiB.
pub(crate) fn load(runtime: &dyn Runtimes, model: &Model, inner: &[String]) -> Result<CpuRun> {
    const LARGE_BYTES: usize = 1 << 20;
    const WEIGHTS: &str = "weights";
    let folder = TempDir::with_prefix("hexlift-")?;
    let mut file = fs_err::File::create(folder.path().join(WEIGHTS))?;
    let mut model = model.clone();
    let mut offset = 0;
    for weight in &mut model.graph.initializers {
        let Some(bytes) = weight.raw_data.take_if(|bytes| bytes.len() >= LARGE_BYTES) else {
            continue;
        };
        // ONNX Runtime maps the file, and wants each weight aligned.
        let padded = bytes.len().next_multiple_of(4096);
        file.write_all(&bytes)?;
        file.write_all(&vec![0; padded - bytes.len()])?;
        let entries = [
            ("location", WEIGHTS.to_owned()),
            ("offset", offset.to_string()),
            ("length", bytes.len().to_string()),
        ];
        weight.external_data = entries
            .map(|(key, value)| proto::Entry {
                key: key.to_owned(),
                value,
            })
            .into();
        weight.is_external = true;
        offset += padded;
    }
    let path = folder.path().join("model.onnx");
    fs_err::write(&path, model.to_bytes())?;
    let mut run = runtime.load(&path, inner)?;
    Ok(Box::new(move |sample| {
        let _kept_until_the_last_run = &folder;
        run(sample)
    }))
}
