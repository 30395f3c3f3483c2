//! Finds the files of an export, and puts them in the order in which data flows through them.

use std::{
    collections::{BTreeMap, HashSet},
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
    contract::{COS, LOGITS, MASK, SIN, TOKENS, broken, is_cache, is_hidden_state},
};

/// One ONNX file.
pub(super) struct Link {
    path: PathBuf,
    encodings_path: PathBuf,
    pub model: Model,
    pub encodings: Arc<Encodings>,
    /// The names of the stream where it comes in and where it goes out.
    pub ends: [String; 2],
    rows: usize,
}

/// The files of one shape, from the tokens to the logits.
pub(super) struct Chain {
    pub shape: Shape,
    pub links: Vec<Link>,
}

impl Link {
    fn open(path: &Path, all: &[PathBuf], loaded: &mut BTreeMap<PathBuf, Arc<Encodings>>) -> Result<Self> {
        let beside = Vec::from_iter(all.iter().filter(|it| it.parent() == path.parent()));
        let own = beside
            .iter()
            .find(|it| it.file_stem() == path.file_stem())
            .or(beside.first().filter(|_| beside.len() == 1));
        let encodings_path = own.map(PathBuf::from).ok_or_else(|| {
            let message = format!("it is not clear which encodings belong to `{}`", path.display());
            Error::bad_input(Code::EncodingsMismatch, message, "Put a .encodings file of the same name beside it.")
        })?;
        let encodings =
            loaded.get(&encodings_path).cloned().map_or_else(|| Encodings::load(&encodings_path).map(Arc::new), Ok)?;
        loaded.insert(encodings_path.clone(), encodings.clone());
        let model = Model::load(path)?;
        let state = |ports: Vec<&ValueInfo>| match Vec::from_iter(ports.iter().filter(|it| is_hidden_state(&it.name)))[..]
        {
            [only] => Ok(ValueInfo::clone(only)),
            ref others => {
                let names = Vec::from_iter(others.iter().map(|it| it.name.as_str()));
                Err(broken(format!(
                    "`{}` has {names:?} where one of tokens, a hidden state or logits belongs",
                    path.display()
                )))
            }
        };
        let (input, output) = (state(model.graph.fed_inputs())?, state(model.graph.outputs.iter().collect())?);
        let rows = input.fixed_type().and_then(|ty| ty.shape.get(1).copied()).filter(|&rows| rows > 0);
        let rows = rows.ok_or_else(|| broken(format!("`{}` has no fixed shape [1, rows, ...]", input.name)))?;
        Ok(Self { path: path.to_owned(), encodings_path, model, encodings, ends: [input.name, output.name], rows })
    }

    pub fn files(&self) -> Vec<PathBuf> {
        [vec![self.path.clone(), self.encodings_path.clone()], self.model.weight_files.clone()].concat()
    }
}

impl Chain {
    pub fn all_in(folder: &Path, config: &Config) -> Result<Option<Vec<Self>>> {
        let is_shown =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries = WalkDir::new(folder).max_depth(2).sort_by_file_name().into_iter().filter_entry(is_shown);
        let paths = Vec::from_iter(entries.flatten().map(walkdir::DirEntry::into_path));
        let [models, encodings] = ["onnx", "encodings"].map(|extension| {
            Vec::from_iter(
                paths.iter().filter(|it| it.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension))).cloned(),
            )
        });
        if models.is_empty() || encodings.is_empty() {
            return Ok(None);
        }
        let (mut by_rows, mut loaded) = (BTreeMap::<usize, Vec<Link>>::new(), BTreeMap::new());
        for path in models {
            let link = Link::open(&path, &encodings, &mut loaded)?;
            by_rows.entry(link.rows).or_default().push(link);
        }
        let chains = by_rows.into_values().rev().map(|links| Self::new(links, config)).collect::<Result<Vec<_>>>()?;
        let outline =
            |chain: &Self| (chain.shape.context, Vec::from_iter(chain.links.iter().map(|it| it.ends.clone())));
        if chains.iter().any(|chain| outline(chain) != outline(&chains[0])) {
            return Err(broken(
                "its prompt and token models differ in their context or in where they are cut".to_owned(),
            ));
        }
        Ok(Some(chains))
    }

    fn new(mut loose: Vec<Link>, config: &Config) -> Result<Self> {
        let (rows, mut links, mut wanted) = (loose[0].rows, Vec::new(), TOKENS.to_owned());
        while wanted != LOGITS {
            let next = loose.iter().position(|link| link.ends[0] == wanted);
            let link = loose.remove(next.ok_or_else(|| broken(format!("no file of {rows} row(s) reads `{wanted}`")))?);
            wanted.clone_from(&link.ends[1]);
            links.push(link);
        }
        if let Some(spare) = loose.first() {
            return Err(broken(format!("`{}` is not needed on the way from tokens to logits", spare.path.display())));
        }
        let inputs = || links.iter().flat_map(|link| link.model.graph.fed_inputs());
        let context = inputs().find(|it| it.name == MASK).and_then(|mask| mask.fixed_type()?.shape.last().copied());
        let context =
            context.filter(|&it| it > rows).ok_or_else(|| broken(format!("it has no `{MASK}` of a fixed shape")))?;
        let shape = Shape { tokens: rows, context };
        check_inputs(&inputs().collect::<Vec<_>>(), config, shape)?;
        Ok(Self { shape, links })
    }

    /// The model from one segment to another of the same file, with the encodings of just its tensors.
    pub fn part(&self, config: &Config, first: &Segment, last: &Segment) -> (Model, Encodings) {
        let Link { model, encodings, .. } = &self.links[first.link];
        let (rows, whole) = (self.shape.tokens, &model.graph);
        // Genie passes 32-bit tokens, whatever the export declares.
        let state = match &*first.input {
            TOKENS => TensorType::new(DType::Int32, [1, rows]),
            _ => TensorType::new(DType::Float32, [1, rows, config.hidden]),
        };
        let others = whole.fed_inputs().into_iter().filter(|it| !is_hidden_state(&it.name)).cloned();
        let inputs = Vec::from_iter([ValueInfo::fixed(&first.input, &state)].into_iter().chain(others));
        let mut outputs = vec![ValueInfo::untyped(&last.output)];
        let core = whole.part(inputs.clone(), outputs.clone());
        let read: HashSet<&str> = core.nodes.iter().flat_map(|node| node.reads()).collect();
        let is_own = |it: &&ValueInfo| is_cache(&it.name) && read.contains(&*it.name.replace("_out", "_in"));
        outputs.extend(whole.outputs.iter().filter(is_own).cloned());
        let graph = whole.part(inputs.into_iter().filter(|it| read.contains(&*it.name)).collect(), outputs);

        // Names that belong to no file are left to the first part, which reports them.
        let known: HashSet<&str> = self.links.iter().flat_map(|link| link.model.graph.defined_names()).collect();
        let own: HashSet<&str> = graph.defined_names().collect();
        let encodings =
            encodings.restricted_to(|name| own.contains(name) || (first.cut.starts_part && !known.contains(name)));
        (model.with_graph(graph), encodings)
    }
}

fn check_inputs(inputs: &[&ValueInfo], config: &Config, shape: Shape) -> Result<()> {
    let (&Config { kv_heads, head_size, .. }, Shape { tokens: rows, context }) = (config, shape);
    let mut expected = vec![(MASK.to_owned(), [1, 1, rows, context])];
    expected.extend([COS, SIN].map(|name| (name.to_owned(), [1, 1, rows, head_size / 2])));
    for layer in 0..config.layers {
        expected.push((format!("past_key_{layer}_in"), [kv_heads, 1, head_size, shape.past()]));
        expected.push((format!("past_value_{layer}_in"), [kv_heads, 1, shape.past(), head_size]));
    }
    for (name, shape) in expected {
        let found = inputs.iter().find(|it| it.name == name).and_then(|it| it.fixed_type()).map(|ty| ty.shape);
        let heads_second = [shape[1], shape[0], shape[2], shape[3]];
        if !found.as_ref().is_some_and(|found| *found == shape || *found == heads_second) {
            return Err(broken(format!("by config.json it needs an input `{name}` of shape {shape:?}")));
        }
    }
    Ok(())
}
