//! A file that holds compiled graphs, and the methods that can be called in it.

use std::{collections::BTreeMap, path::Path};

use hexlift_artifact::{Content, Context, Feeds, GraphRecord, Item, Method, Port, Value, parse_sized_name};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_qnn::{BinaryInfo, GraphInfo, TensorInfo};
use hexlift_target::Soc;

/// A context binary, `.pte`, compiled `.tflite`, EPContext model or DLC, made by any tool. It is mapped, and not yet loaded.
pub struct Artifact {
    pub(crate) item: Item,
    /// The metadata of each of the item's contexts.
    pub(crate) binaries: Vec<BinaryInfo>,
    pub(crate) methods: Vec<Method>,
    records: Vec<GraphRecord>,
    /// What a manifest states of its arithmetic.
    pub(crate) is_fp16: Option<bool>,
    /// What a manifest states of its graphs' state, by their names.
    pub(crate) feeds: BTreeMap<String, Feeds>,
    /// What was doubtful as it was opened.
    pub(crate) warnings: Vec<Finding>,
}

impl Artifact {
    /// Reads the file's structure. `describe` gives the metadata of each context binary, which takes Qualcomm's reader.
    ///
    /// `records`, from a manifest, tell how the models of a bare binary named and shaped their inputs and outputs.
    pub fn read(
        path: &Path,
        records: Option<&[GraphRecord]>,
        describe: impl FnOnce(&[Context]) -> Result<Vec<BinaryInfo>>,
    ) -> Result<Self> {
        let item = Item::open(path)?;
        check_is_compiled(&item)?;
        let binaries = describe(&item.contexts)?;
        assert_eq!(binaries.len(), item.contexts.len(), "each context needs its metadata");
        let mut methods = item.methods.clone();
        if methods.is_empty() {
            for (context, binary) in binaries.iter().enumerate() {
                for graph in &binary.graphs {
                    methods.push(method_of_graph(graph, context, records).ok_or_else(|| other_manifest(path, graph))?);
                }
            }
        }
        Ok(Self {
            item,
            binaries,
            methods,
            records: records.unwrap_or_default().to_vec(),
            is_fp16: None,
            feeds: BTreeMap::new(),
            warnings: Vec::new(),
        })
    }

    /// The file.
    pub fn item(&self) -> &Item {
        &self.item
    }

    /// The methods of a `.pte`, the graph of an EPContext model, or one method for each graph of a bare binary.
    pub fn methods(&self) -> &[Method] {
        &self.methods
    }

    /// The graphs of all its context binaries, with their tensors as the binaries hold them.
    pub fn graphs(&self) -> impl Iterator<Item = &GraphInfo> {
        self.binaries.iter().flat_map(|binary| &binary.graphs)
    }

    /// What its manifest says of its graphs.
    pub fn records(&self) -> &[GraphRecord] {
        &self.records
    }

    /// The methods that are one model at several sizes, the smallest first. There are none if the name is that of one
    /// method. By default it is the only model's, or else `forward`.
    pub fn sizes(&self, name: Option<&str>) -> Vec<&str> {
        let names = || self.methods.iter().map(|method| method.name.as_str());
        let mut models: Vec<_> = names().map(|name| parse_sized_name(name).0).collect();
        models.dedup();
        let wanted = name.unwrap_or(if let [only] = models[..] { only } else { "forward" });
        let mut sizes: Vec<_> = names().filter(|name| parse_sized_name(name).0 == wanted).collect();
        sizes.sort_by_key(|name| {
            let sizes = parse_sized_name(name).1;
            (sizes.iter().fold(1usize, |all, &size| all.saturating_mul(size)), sizes)
        });
        sizes.dedup();
        if sizes.contains(&wanted) { Vec::new() } else { sizes }
    }

    /// The position of the method with this name; by default, of the only one or else of `forward`. Of a model's
    /// [sizes](Self::sizes), it is the largest.
    ///
    /// A file for several chips has the same graph for each, and the one for `soc` is preferred.
    pub fn method_index(&self, name: Option<&str>, soc: Option<&Soc>) -> Result<usize> {
        let name = self.sizes(name).last().copied().or(name);
        let mut names: Vec<_> = self.methods.iter().map(|method| method.name.as_str()).collect();
        names.dedup();
        let wanted = name.unwrap_or(if let [only] = names[..] { only } else { "forward" });
        let fits_soc = |method: &Method| {
            let mut contexts = method
                .partitions
                .iter()
                .flat_map(|partition| partition.contexts.clone());
            contexts.any(|context| self.is_for(context, soc))
        };
        let named = self
            .methods
            .iter()
            .enumerate()
            .filter(|(_, method)| method.name == wanted);
        named
            .min_by_key(|(_, method)| !fits_soc(method))
            .map(|(index, _)| index)
            .ok_or_else(|| {
                let message = format!("`{}` holds the graphs [{}]", self.item.path.display(), names.join(", "));
                Error::bad_input(Code::GraphUnknown, message, "Name one of them with --graph.")
            })
    }

    pub(crate) fn is_for(&self, context: usize, soc: Option<&Soc>) -> bool {
        soc.is_some_and(|soc| soc.model == self.binaries[context].soc_model)
    }
}

fn check_is_compiled(item: &Item) -> Result<()> {
    const COMPILE: &str = "Compile it first, with `hexlift compile`.";
    let (what, fix) = match item.content {
        Content::ContextBinary | Content::Pte { .. } | Content::EpContext | Content::LiteRt => return Ok(()),
        Content::Dlc { .. } if !item.contexts.is_empty() => return Ok(()),
        Content::Dlc { .. } => (
            "a DLC with no compiled context",
            "Compile the ONNX model that it was converted from.",
        ),
        Content::Onnx(_) => ("an ONNX model that is not compiled", COMPILE),
        Content::Tflite(_) => ("a LiteRT model that is not compiled", COMPILE),
        Content::Library(_) => (
            "a library",
            "Pass a context binary, a .pte, a compiled .tflite or an EPContext model.",
        ),
        Content::GenieBundle(_) => (
            "a Genie bundle, whose graphs only Genie can chain",
            "Pass one of its binaries.",
        ),
        _ => (
            "a folder or an archive",
            "Pass one file of it, unpacked. `hexlift inspect` lists them.",
        ),
    };
    Err(Error::bad_input(
        Code::ArtifactNotRunnable,
        format!("`{}` is {what}", item.path.display()),
        fix,
    ))
}

/// `None` if there are records, and they are not this graph's.
fn method_of_graph(graph: &GraphInfo, context: usize, records: Option<&[GraphRecord]>) -> Option<Method> {
    let Some(records) = records else {
        let values = |tensors: &[TensorInfo]| {
            tensors
                .iter()
                .map(|tensor| Value::named(&tensor.name, &tensor.name, None))
                .collect()
        };
        return Some(Method::of_graph(
            &graph.name,
            context,
            values(&graph.inputs),
            values(&graph.outputs),
        ));
    };
    let record = records.iter().find(|record| record.name == graph.name)?;
    let value_of = |port: &Port| Value::named(&port.tensor, &port.name, Some(port.ty()));
    let values = |tensors: &[TensorInfo], ports: &[Port]| -> Option<Vec<Value>> {
        tensors
            .iter()
            .map(|tensor| ports.iter().find(|port| port.tensor == tensor.name).map(value_of))
            .collect()
    };
    let inputs = values(&graph.inputs, &record.inputs)?;
    let outputs = values(&graph.outputs, &record.outputs)?;
    let mut method = Method::of_graph(&graph.name, context, inputs, outputs);
    // The model may repeat an input or an output that the binary has once.
    method.outputs = record.outputs.iter().map(value_of).collect();
    Some(method)
}

fn other_manifest(path: &Path, graph: &GraphInfo) -> Error {
    let message = format!(
        "the manifest of `{}` does not describe its graph `{}`",
        path.display(),
        graph.name
    );
    let fix = "Compile again, or delete the manifest: the artifact runs without one.";
    Error::bad_input(Code::ManifestUnreadable, message, fix)
}
