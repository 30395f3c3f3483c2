//! An artifact that is to be run: its contexts, and the graphs that can be called in it.

mod describe;
mod execute;
mod host_graph;
mod interface;
mod limits;
mod report;

use std::{borrow::Cow, path::Path};

use hexlift_artifact::{Content, GraphRecord, Item, Manifest, Method, Preprocessing, Value};
use hexlift_compiler::Precision;
use hexlift_diag::{Code, Error, ErrorKind, Result, Severity};
use hexlift_qnn::{BinaryInfo, GraphInfo, TensorInfo};
use hexlift_runtime::stored_type;
use hexlift_target::Soc;
use hexlift_tensor::ImageForms;

use crate::{data::Data, event::Event, toolchain::Toolchain};

pub(crate) use self::describe::describe;
pub use self::report::{ContextReport, GraphReport, TensorReport};
pub(crate) use self::{
    describe::Description,
    interface::{Call, Interface, shares_weights},
    limits::{npu_limit, values_beyond_npu},
};

/// A file that holds compiled graphs, made by any tool.
pub(crate) struct Artifact {
    item: Item,
    /// One for each of the item's contexts.
    infos: Vec<BinaryInfo>,
    methods: Vec<Method>,
    /// What its manifest says of its graphs.
    records: Vec<GraphRecord>,
    pub manifest: Option<Manifest>,
}

impl Artifact {
    /// Damage can give wrong numbers without any error, so if there is a manifest, its hash must match.
    pub fn open(toolchain: &Toolchain, path: &Path) -> Result<Self> {
        let manifest = Manifest::read_beside(path)?;
        manifest.iter().try_for_each(|manifest| manifest.check(path))?;
        let artifact = Self::read(toolchain, path, manifest.as_ref().map(|manifest| &manifest.graphs[..]))?;
        Ok(Self { manifest, ..artifact })
    }

    /// `records` tell how the models of a bare binary named and shaped their inputs and outputs.
    pub fn read(toolchain: &Toolchain, path: &Path, records: Option<&[GraphRecord]>) -> Result<Self> {
        let item = Item::open(path)?;
        check_is_compiled(&item)?;
        let readable = |description| match description {
            Description::Read(info) => Ok(info),
            Description::Unread(why) => Err(Error::new(ErrorKind::Refused, [why.with_severity(Severity::Error)])),
            Description::Damaged(error) => Err(error),
        };
        toolchain.sdk()?;
        let infos =
            describe::describe(toolchain, &item.contexts)?.into_iter().map(readable).collect::<Result<Vec<_>>>()?;
        let mut methods = item.methods.clone();
        if methods.is_empty() {
            for (context, info) in infos.iter().enumerate() {
                for graph in &info.graphs {
                    methods.push(call_of_graph(graph, context, records).ok_or_else(|| other_manifest(path, graph))?);
                }
            }
        }
        Ok(Self { item, infos, methods, records: records.unwrap_or_default().to_vec(), manifest: None })
    }

    /// The graph or method with this name; by default, the only one or else `forward`. A file for several chips has
    /// the same graph for each, and that for `soc` is taken.
    pub fn interface_for(&self, name: Option<&str>, soc: Option<&Soc>) -> Result<Interface<'_>> {
        let mut interface = Interface::of(self, self.method_index(name, soc)?, soc)?;
        for recorded in self.record_of(&interface).iter().flat_map(|record| &record.inputs) {
            let ports = interface.inputs.iter_mut().filter(|port| port.name == recorded.name);
            ports.for_each(|port| port.range = port.range.or(recorded.range));
        }
        Ok(interface)
    }

    pub fn record_of(&self, interface: &Interface) -> Option<&GraphRecord> {
        self.records.iter().find(|record| record.name == interface.name)
    }

    /// The inputs that the graph takes in another form than its model does.
    pub fn images(&self, interface: &Interface) -> ImageForms {
        let recorded = self.manifest.as_ref().zip(self.record_of(interface));
        recorded.and_then(|(manifest, graph)| manifest.images.get(&graph.name)).cloned().unwrap_or_default()
    }

    /// The data as this graph takes it: images are prepared as they were for its build, but for the steps that the
    /// data names, and without what the graph applies itself.
    pub fn data_for<'a>(&self, toolchain: &Toolchain, interface: &Interface, data: &'a Data) -> Cow<'a, Data> {
        let forms = self.images(interface);
        let (Some(recorded), Some(path)) = (self.preprocessing(interface), data.path()) else {
            return data.for_forms(&forms);
        };
        if !data.has_images() {
            return data.for_forms(&forms);
        }
        let preprocessing = data.preprocessing_over(recorded.clone());
        toolchain.report(Event::Notice(if preprocessing == *recorded {
            "The preprocessing is the one that the artifact was built with, from its manifest"
        } else {
            "The preprocessing differs from the one that the artifact was built with, as asked"
        }));
        Cow::Owned(Data::Images(path.to_owned(), preprocessing).for_forms(&forms).into_owned())
    }

    fn preprocessing(&self, interface: &Interface) -> Option<&Preprocessing> {
        // A model with nodes on the CPU has no record of its own, and its partitions share their preprocessing.
        let graph = self.record_of(interface).or(self.records.first())?;
        self.manifest.as_ref()?.preprocessing.get(&graph.name)
    }

    /// Its coarsest arithmetic. Without a manifest, that is told from the wrapping and from the inputs and outputs.
    pub fn precision(&self, interface: &Interface) -> Precision {
        let stated = self.manifest.as_ref().and_then(|it| it.target.precision.split('+').next()?.parse().ok());
        let tensors = interface.calls.iter().flat_map(|call| call.graph.inputs.iter().chain(&call.graph.outputs));
        let steps = tensors.filter(|it| it.data_type.is_fixed_point()).filter_map(|it| stored_type(it).ok());
        let lacks_fp16 =
            |call: &Call| call.context.stated_fp16 == Some(false) || call.soc().is_some_and(|soc| !soc.fp16);
        stated.unwrap_or(match steps.map(|ty| ty.dtype.size()).min() {
            Some(2..) => Precision::W8A16,
            None if !interface.calls.iter().any(lacks_fp16) => Precision::Fp16,
            _ => Precision::W8A8,
        })
    }

    /// As ExecuTorch calls it, which runs the operators on the CPU too.
    pub fn interface_in_executorch(&self, name: Option<&str>) -> Result<Interface<'_>> {
        if !matches!(self.item.content, Content::Pte { .. }) {
            let message = format!("qnn_executor_runner runs only a .pte, and `{}` is none", self.item.path.display());
            return Err(Error::bad_input(Code::Usage, message, "Choose another --runner."));
        }
        Interface::in_runtime(self, self.method_index(name, None)?)
    }

    fn method_index(&self, name: Option<&str>, soc: Option<&Soc>) -> Result<usize> {
        let mut names: Vec<_> = self.methods.iter().map(|method| method.name.as_str()).collect();
        names.dedup();
        let wanted = name.unwrap_or(if let [only] = names[..] { only } else { "forward" });
        let fits = |method: &Method| {
            method.partitions.iter().flat_map(|it| it.contexts.clone()).any(|at| self.is_for(at, soc))
        };
        let named = self.methods.iter().enumerate().filter(|(_, method)| method.name == wanted);
        named.min_by_key(|(_, method)| !fits(method)).map(|(index, _)| index).ok_or_else(|| {
            let message = format!("`{}` holds the graphs [{}]", self.item.path.display(), names.join(", "));
            Error::bad_input(Code::GraphUnknown, message, "Name one of them with --graph.")
        })
    }

    fn is_for(&self, context: usize, soc: Option<&Soc>) -> bool {
        soc.is_some_and(|soc| soc.model == self.infos[context].soc_model)
    }
}

fn check_is_compiled(item: &Item) -> Result<()> {
    let (what, fix) = match item.content {
        Content::ContextBinary | Content::Pte { .. } | Content::EpContext => return Ok(()),
        Content::Dlc { .. } if !item.contexts.is_empty() => return Ok(()),
        Content::Dlc { .. } => ("a DLC with no compiled context", "Compile the ONNX model that it was converted from."),
        Content::Onnx(_) => ("an ONNX model that is not compiled", "Compile it first, with `hexlift compile`."),
        Content::Library(_) => ("a library", "Pass a context binary, a .pte or an EPContext model."),
        Content::GenieBundle(_) => ("a Genie bundle, whose graphs only Genie can chain", "Pass one of its binaries."),
        _ => ("a folder or an archive", "Pass one file of it, unpacked. `hexlift inspect` lists them."),
    };
    Err(Error::bad_input(Code::ArtifactNotRunnable, format!("`{}` is {what}", item.path.display()), fix))
}

/// `None` if there are records, and they are not this graph's.
fn call_of_graph(graph: &GraphInfo, context: usize, records: Option<&[GraphRecord]>) -> Option<Method> {
    let record = match records {
        Some(records) => Some(records.iter().find(|record| record.name == graph.name)?),
        None => None,
    };
    let values = |tensors: &[TensorInfo], ports: Option<&Vec<hexlift_artifact::Port>>| {
        let value = |TensorInfo { name, .. }: &TensorInfo| match ports {
            None => Some(Value::named(name, name, None)),
            Some(ports) => {
                ports.iter().find(|it| it.tensor == *name).map(|it| Value::named(name, &it.name, Some(it.ty())))
            }
        };
        tensors.iter().map(value).collect::<Option<Vec<_>>>()
    };
    let inputs = values(&graph.inputs, record.map(|record| &record.inputs))?;
    let outputs = values(&graph.outputs, record.map(|record| &record.outputs))?;
    let mut method = Method::of_graph(&graph.name, context, inputs, outputs);
    if let Some(record) = record {
        // The model may repeat an input or an output that the binary has once.
        method.outputs = record.outputs.iter().map(|it| Value::named(&it.tensor, &it.name, Some(it.ty()))).collect();
    }
    Some(method)
}

fn other_manifest(path: &Path, graph: &GraphInfo) -> Error {
    let message = format!("the manifest of `{}` does not describe its graph `{}`", path.display(), graph.name);
    let fix = "Compile again, or delete the manifest: the artifact runs without one.";
    Error::bad_input(Code::ManifestUnreadable, message, fix)
}
