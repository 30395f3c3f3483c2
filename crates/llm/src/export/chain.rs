//! Finds the files of an export, and puts them in the order in which data flows through them.

use std::{
    collections::{BTreeMap, HashSet, btree_map::Entry},
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_compiler::Encodings;
use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::{Model, proto::ValueInfo};
use hexlift_tensor::{DType, TensorType};
use walkdir::WalkDir;

use super::segments::Segment;
use crate::{
    Config, Shape,
    contract::{COS, LOGITS, MASK, SIN, TOKENS, contract_violation, is_cache, is_hidden_state},
};

/// One ONNX file of an export.
pub(super) struct ExportFile {
    path: PathBuf,
    encodings_path: PathBuf,
    pub model: Model,
    pub encodings: Arc<Encodings>,
    /// The name of the tokens or the hidden state that it takes.
    pub input: String,
    /// The name of the hidden state or the logits that it gives.
    pub output: String,
    sequence_length: usize,
}

/// The files of one shape, from the tokens to the logits.
pub(super) struct Chain {
    pub shape: Shape,
    pub files: Vec<ExportFile>,
}

impl ExportFile {
    fn open(path: &Path, encodings_paths: &[PathBuf], loaded: &mut BTreeMap<PathBuf, Arc<Encodings>>) -> Result<Self> {
        let encodings_path = find_encodings(path, encodings_paths)?;
        let encodings = match loaded.entry(encodings_path.clone()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => slot.insert(Arc::new(Encodings::load(&encodings_path)?)).clone(),
        };
        let model = Model::load(path)?;
        let input = hidden_state_among(model.graph.fed_inputs(), path)?;
        let output = hidden_state_among(model.graph.outputs.iter().collect(), path)?;
        let Some(sequence_length @ 1..) = input.fixed_type().and_then(|ty| ty.shape.get(1).copied()) else {
            return Err(contract_violation(format!(
                "`{}` has no fixed shape [1, sequence length, ...]",
                input.name
            )));
        };
        let path = path.to_owned();
        Ok(Self {
            path,
            encodings_path,
            model,
            encodings,
            input: input.name,
            output: output.name,
            sequence_length,
        })
    }

    /// The paths of the model, its encodings and its external weights.
    pub fn paths(&self) -> Vec<PathBuf> {
        [
            vec![self.path.clone(), self.encodings_path.clone()],
            self.model.weight_files.clone(),
        ]
        .concat()
    }
}

/// A model's encodings are in the file of the same name beside it, or else in the only one there.
fn find_encodings(model: &Path, candidates: &[PathBuf]) -> Result<PathBuf> {
    let mut beside = Vec::from_iter(candidates.iter().filter(|path| path.parent() == model.parent()));
    if beside.len() > 1 {
        beside.retain(|path| path.file_stem() == model.file_stem());
    }
    beside.first().map(PathBuf::from).ok_or_else(|| {
        let message = format!("it is not clear which encodings belong to `{}`", model.display());
        Error::bad_input(
            Code::EncodingsMismatch,
            message,
            "Put a .encodings file of the same name beside it.",
        )
    })
}

fn hidden_state_among(mut ports: Vec<&ValueInfo>, model: &Path) -> Result<ValueInfo> {
    ports.retain(|port| is_hidden_state(&port.name));
    if let [only] = ports[..] {
        return Ok(only.clone());
    }
    let names = Vec::from_iter(ports.iter().map(|port| port.name.as_str()));
    let why = format!(
        "`{}` has {names:?} where one of tokens, a hidden state or logits belongs",
        model.display()
    );
    Err(contract_violation(why))
}

impl Chain {
    /// The chains of a folder, the longest sequence length first. It is `None` if the folder is not an export.
    pub fn all_in(folder: &Path, config: &Config) -> Result<Option<Vec<Self>>> {
        let is_shown =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries = WalkDir::new(folder)
            .max_depth(2)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_shown);
        let paths = Vec::from_iter(entries.flatten().map(walkdir::DirEntry::into_path));
        let with_extension = |wanted: &str| {
            let matches = |path: &&PathBuf| {
                path.extension()
                    .is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
            };
            Vec::from_iter(paths.iter().filter(matches).cloned())
        };
        let models = with_extension("onnx");
        let encodings = with_extension("encodings");
        if models.is_empty() || encodings.is_empty() {
            return Ok(None);
        }

        let mut by_length = BTreeMap::<usize, Vec<ExportFile>>::new();
        let mut loaded = BTreeMap::new();
        for path in models {
            let file = ExportFile::open(&path, &encodings, &mut loaded)?;
            by_length.entry(file.sequence_length).or_default().push(file);
        }
        let chains = by_length
            .into_values()
            .rev()
            .map(|files| Self::new(files, config))
            .collect::<Result<Vec<_>>>()?;
        let first = &chains[0];
        if !chains
            .iter()
            .all(|chain| chain.shape.context == first.shape.context && chain.boundaries().eq(first.boundaries()))
        {
            let why = "its prompt and token models differ in their context or in where they are cut";
            return Err(contract_violation(why.to_owned()));
        }
        Ok(Some(chains))
    }

    fn new(mut unordered: Vec<ExportFile>, config: &Config) -> Result<Self> {
        let tokens = unordered[0].sequence_length;
        let mut files = Vec::new();
        let mut wanted = TOKENS.to_owned();
        while wanted != LOGITS {
            let Some(next) = unordered.iter().position(|file| file.input == wanted) else {
                return Err(contract_violation(format!(
                    "no file of sequence length {tokens} reads `{wanted}`"
                )));
            };
            let file = unordered.remove(next);
            wanted.clone_from(&file.output);
            files.push(file);
        }
        if let Some(unused) = unordered.first() {
            let why = format!(
                "`{}` is not needed on the way from tokens to logits",
                unused.path.display()
            );
            return Err(contract_violation(why));
        }

        let inputs = Vec::from_iter(files.iter().flat_map(|file| file.model.graph.fed_inputs()));
        let mask = inputs.iter().find(|input| input.name == MASK);
        let shape = match mask.and_then(|mask| mask.fixed_type()?.shape.last().copied()) {
            Some(context) if context > tokens => Shape { tokens, context },
            _ => return Err(contract_violation(format!("it has no `{MASK}` of a fixed shape"))),
        };
        check_inputs(&inputs, config, shape)?;
        Ok(Self { shape, files })
    }

    /// The tensors at which one file ends and the next begins.
    fn boundaries(&self) -> impl Iterator<Item = &String> {
        self.files.iter().map(|file| &file.output)
    }

    /// The model from one segment to another of the same file, with the encodings of just its tensors.
    pub fn part(&self, config: &Config, first: &Segment, last: &Segment) -> (Model, Encodings) {
        let ExportFile { model, encodings, .. } = &self.files[first.file];
        let tokens = self.shape.tokens;
        let whole = &model.graph;
        // Genie passes 32-bit tokens, whatever the export declares.
        let state = match &*first.input {
            TOKENS => TensorType::new(DType::Int32, [1, tokens]),
            _ => TensorType::new(DType::Float32, [1, tokens, config.hidden]),
        };
        let others = whole
            .fed_inputs()
            .into_iter()
            .filter(|input| !is_hidden_state(&input.name))
            .cloned();
        let inputs = Vec::from_iter([ValueInfo::fixed(&first.input, &state)].into_iter().chain(others));
        let mut outputs = vec![ValueInfo::untyped(&last.output)];
        let core = whole.part(inputs.clone(), outputs.clone());
        let read: HashSet<&str> = core.nodes.iter().flat_map(|node| node.reads()).collect();
        let is_own_cache =
            |output: &&ValueInfo| is_cache(&output.name) && read.contains(&*output.name.replace("_out", "_in"));
        outputs.extend(whole.outputs.iter().filter(is_own_cache).cloned());
        let graph = whole.part(
            inputs.into_iter().filter(|input| read.contains(&*input.name)).collect(),
            outputs,
        );

        // Names that belong to no file are left to the first part, which reports them.
        let known: HashSet<&str> = self
            .files
            .iter()
            .flat_map(|file| file.model.graph.defined_names())
            .collect();
        let own: HashSet<&str> = graph.defined_names().collect();
        let encodings =
            encodings.restricted_to(|name| own.contains(name) || (first.cut.starts_part && !known.contains(name)));
        (model.with_graph(graph), encodings)
    }
}

fn check_inputs(inputs: &[&ValueInfo], config: &Config, shape: Shape) -> Result<()> {
    let Config {
        kv_heads, head_size, ..
    } = *config;
    let Shape { tokens, context } = shape;
    let mut expected = vec![(MASK.to_owned(), [1, 1, tokens, context])];
    expected.extend([COS, SIN].map(|name| (name.to_owned(), [1, 1, tokens, head_size / 2])));
    for layer in 0..config.layers {
        expected.push((format!("past_key_{layer}_in"), [kv_heads, 1, head_size, shape.past()]));
        expected.push((format!("past_value_{layer}_in"), [kv_heads, 1, shape.past(), head_size]));
    }
    for (name, shape) in expected {
        let found = inputs
            .iter()
            .find(|input| input.name == name)
            .and_then(|input| input.fixed_type())
            .map(|ty| ty.shape);
        let heads_second = [shape[1], shape[0], shape[2], shape[3]];
        if !found
            .as_ref()
            .is_some_and(|found| *found == shape || *found == heads_second)
        {
            return Err(contract_violation(format!(
                "by config.json it needs an input `{name}` of shape {shape:?}"
            )));
        }
    }
    Ok(())
}
