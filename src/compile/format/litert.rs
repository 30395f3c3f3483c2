//! A LiteRT model, with a subgraph for each graph.

use std::{collections::HashSet, path::Path};

use hexlift_artifact::{FileDigest, FileKind, GraphRecord, Port, litert};
use hexlift_compiler::Plan;
use hexlift_diag::{Code, Finding, Result};
use hexlift_target::LiteRt;
use hexlift_tflite::TensorInfo;

use super::{Contents, GraphSource, OutputFormat, write_hashed};
use crate::{compile::CompileOptions, toolchain::sdk::Sdk};

pub(super) struct Dispatched;

impl OutputFormat for Dispatched {
    fn extension(&self) -> &'static str {
        "tflite"
    }

    fn purpose(&self) -> &'static str {
        "LiteRT"
    }

    fn kind(&self) -> FileKind {
        FileKind::LiteRt
    }

    fn warnings(&self, _: &CompileOptions, sdk: &Sdk) -> Vec<Finding> {
        let (release, ours) = (LiteRt::NEWEST, sdk.version);
        let Some(usual) = release
            .oldest_sdk()
            .filter(|&usual| usual < ours && !usual.is_same_series(ours))
        else {
            return Vec::new();
        };
        let message =
            format!("LiteRT {release} usually comes with QAIRT {usual}, which cannot load a context made by {ours}");
        let fix = format!("Ship the libraries of QAIRT {ours} or newer in the app, or pass the app's SDK with --sdk.");
        vec![Finding::note(Code::ContextNewerThanRuntime, message, fix)]
    }

    fn only_graph_name(&self) -> Option<&'static str> {
        Some("serving_default")
    }

    fn keeps_signatures(&self) -> bool {
        true
    }

    /// Qualcomm's dispatch library takes an output whose name ends so for one to debug with, and does not pass it on.
    fn name_ports(&self, plan: &mut Plan) {
        let mut taken: HashSet<_> = plan.tensors.iter().map(|tensor| tensor.name.clone()).collect();
        for &(_, index) in &plan.outputs {
            let name = &mut plan.tensors[index].name;
            if name.ends_with("_dump") {
                while !taken.insert(name.clone()) {
                    name.push('_');
                }
            }
        }
    }

    fn write(&self, contents: &Contents, path: &Path) -> Result<FileDigest> {
        let is_alone = contents.graphs.len() == 1;
        let graphs = contents.graphs.iter().zip(contents.sources);
        let calls = Vec::from_iter(graphs.map(|(graph, source)| call(graph, source, is_alone)));
        let binary = contents.binary.bytes()?;
        write_hashed(path, |file| litert::write(file, &calls, contents.soc, &binary))
    }
}

fn call(graph: &GraphRecord, source: &GraphSource, is_alone: bool) -> litert::Call {
    let key = match source.signature.map(|signature| &signature.key) {
        Some(Some(key)) if litert::graph_name(key) == graph.name => Some(key.clone()),
        Some(None) if is_alone => None,
        _ => Some(graph.name.clone()),
    };
    // LiteRT finds each port by its name, and ONNX may list an output twice.
    let ports = |ports: &[Port]| {
        let mut taken = HashSet::new();
        let port = |port: &Port| {
            let stored = source.signature.and_then(|signature| signature.ports.get(&port.name));
            let mut name = stored.map_or(&port.name, |stored| &stored.name).clone();
            while !taken.insert(name.clone()) {
                name.push('_');
            }
            // Without a signature, the tensor's name is the port's.
            let tensor = stored.filter(|_| key.is_some()).map_or(&name, |stored| &stored.tensor);
            // A port that is plain integers crosses with a scale of one, which is not the model's.
            let is_declared = stored.is_some_and(|stored| stored.encoding.is_some());
            let encoding = source.encodings.get(&port.tensor).copied();
            let encoding = encoding.filter(|it| is_declared || (it.scale, it.zero_point) != (1.0, 0));
            let info = TensorInfo::new(tensor, &port.ty(), encoding);
            (name, info)
        };
        ports.iter().map(port).collect()
    };
    litert::Call {
        graph: graph.name.clone(),
        inputs: ports(&graph.inputs),
        outputs: ports(&graph.outputs),
        key: key.clone(),
    }
}
