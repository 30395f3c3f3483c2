//! The front end for `.tflite` files, which LiteRT runs.
//!
//! A quantized tensor is imported as the floats that it stands for, and keeps its scales. That holds for inputs and
//! outputs too, whose integers the [`Signature`] describes.

mod control;
mod entry;
mod import;
mod node;
mod operators;
mod reference;
mod tensors;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_ir::{Imported, Origin, encodings::NamedEncodings};
use hexlift_tensor::map_file;
use hexlift_tflite::{Model, is_tflite};

use self::entry::Entry;
use crate::{
    CpuModel, DeclaredInput, Edits, Frontend, InputShapes, Interpreted, Signature, nearest, shapes::fix_shapes,
};

pub use self::{
    entry::{BATCH, dims},
    operators::supported_operators,
};

/// A parsed file, of which each signature is a model.
pub(crate) struct TfliteFile {
    path: PathBuf,
    bytes: Bytes,
    model: Model,
}

/// One signature.
#[derive(Clone)]
pub(crate) struct TfliteModel {
    file: Arc<TfliteFile>,
    entry: Arc<Entry>,
    /// The sizes that it was edited for, which replace those that an import is given.
    shapes: Option<InputShapes>,
}

pub(crate) fn read(path: &Path) -> Result<Option<Vec<Box<dyn Frontend>>>> {
    let boxed = |model: TfliteModel| Box::new(model) as Box<dyn Frontend>;
    Ok(TfliteFile::open(path)?.map(|file| file.models().into_iter().map(boxed).collect()))
}

/// The operators that hexlift lacks. Unlike an import, it needs no shapes and no weights.
pub fn unsupported_nodes(model: &Model) -> Vec<Finding> {
    let mut findings = Vec::new();
    for subgraph in &model.subgraphs {
        for operator in &subgraph.operators {
            let name = operator.outputs.first().map_or("", |&at| &subgraph.tensors[at].name);
            let refusal = operators::find(operator).err();
            findings.extend(refusal.map(|refusal| refusal.about(&Origin::new(name, &operator.name))));
        }
    }
    findings
}

fn malformed(reason: impl std::fmt::Display) -> Error {
    Error::bad_input(
        Code::ModelInvalid,
        format!("the model is not a valid .tflite: {reason}"),
        "Convert it again, and check that LiteRT's interpreter runs it.",
    )
}

impl TfliteFile {
    /// `None` for a file of another format.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let bytes = map_file(path)?;
        if !is_tflite(&bytes) {
            return Ok(None);
        }
        let unreadable = |what: String, fix: &str| {
            Error::bad_input(Code::ModelUnreadable, format!("`{}` {what}", path.display()), fix)
        };
        let model = Model::decode(&bytes).map_err(|why| {
            let what = format!("is a LiteRT model that is truncated or damaged: {why}");
            unreadable(what, "Convert or download it again, and compare the sizes.")
        })?;
        if model.is_compiled() {
            let fix = "Pass the model that it was made from. `hexlift inspect` and `hexlift run` take this one.";
            return Err(unreadable("is already compiled for an NPU".to_owned(), fix));
        }
        Ok(Some(Self {
            path: path.to_owned(),
            bytes,
            model,
        }))
    }

    fn models(self) -> Vec<TfliteModel> {
        let file = Arc::new(self);
        let model = |signature| TfliteModel {
            entry: Arc::new(Entry::new(&file.model, signature)),
            file: file.clone(),
            shapes: None,
        };
        file.model.entry_points().into_iter().map(model).collect()
    }

    pub fn tensor_names(self) -> BTreeSet<String> {
        self.models()
            .iter()
            .flat_map(|model| model.entry.names.clone())
            .collect()
    }

    /// Only its outputs can be changed.
    pub fn edited(self, edits: &Edits, shapes: &InputShapes) -> Result<TfliteModel> {
        let only_stops = Edits {
            stop_at: edits.stop_at.clone(),
            ..Edits::default()
        };
        if *edits != only_stops || self.model.signatures.len() > 1 {
            let message = format!(
                "`{}` cannot be reshaped in that way: a .tflite can only be ended early, if it has one signature",
                self.path.display()
            );
            let fix = "Make the change in the model that it was converted from.";
            return Err(Error::bad_input(Code::Usage, message, fix));
        }
        let mut model = self.models().remove(0);
        let names = &model.entry.names;
        let tensor = |name: &String| {
            names.iter().position(|known| known == name).ok_or_else(|| {
                let fix = nearest(name, names.iter().map(String::as_str));
                Error::bad_input(Code::TensorUnknown, format!("the model has no tensor `{name}`"), fix)
            })
        };
        let outputs = edits.stop_at.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        Arc::make_mut(&mut model.entry).end_at(&model.file.model, &outputs);
        model.shapes = Some(shapes.clone());
        Ok(model)
    }
}

impl TfliteModel {
    /// A batch that the user leaves open has the size that the file stores, as in LiteRT.
    fn input_shapes(&self, given: &InputShapes) -> Result<Vec<Vec<usize>>> {
        let mut given = self.shapes.as_ref().unwrap_or(given).clone();
        let inputs = self.inputs();
        let batched = inputs
            .iter()
            .zip(&self.entry.inputs)
            .filter(|(input, _)| !input.symbols.is_empty());
        let batched = Vec::from_iter(batched.map(|(_, port)| port));
        if let Some(first) = batched.first()
            && batched.iter().all(|port| !given.shapes.contains_key(&port.name))
        {
            let stored = self.entry.subgraph(&self.file.model).tensors[first.tensor].shape[0];
            given.dims.entry(BATCH.to_owned()).or_insert(stored);
        }
        fix_shapes(&inputs, &given)
    }
}

impl Frontend for TfliteModel {
    fn inputs(&self) -> Vec<DeclaredInput> {
        self.entry.declared_inputs(&self.file.model)
    }

    fn outputs(&self) -> Vec<String> {
        self.entry.outputs.iter().map(|port| port.name.clone()).collect()
    }

    fn import(&self, shapes: &InputShapes, encodings: &NamedEncodings) -> Result<Imported> {
        import::import(&self.file, &self.entry, self.input_shapes(shapes)?, encodings)
    }

    fn signature(&self) -> Option<Signature> {
        Some(self.entry.signature())
    }

    fn cpu_model(&self, imported: &Imported) -> Arc<dyn CpuModel> {
        // LiteRT's C interface loads no model that has variables.
        if import::has_state(&self.file.model) {
            return Arc::new(Interpreted(imported.clone()));
        }
        Arc::new(reference::InLiteRt::new(self.clone(), imported))
    }
}
