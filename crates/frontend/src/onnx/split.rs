//! Splits a model into partitions for the NPU and nodes for the CPU.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use hexlift_diag::Result;
use hexlift_ir::encodings::NamedEncodings;
use hexlift_onnx::{Model, proto};
use serde::{Deserialize, Serialize};

use super::{
    Importer, InputShapes,
    misplaced::misplaced,
    place::{Place, Placer},
};

/// A node that is left to the CPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CpuNode {
    /// Its name or, if it has none, that of its first output.
    pub name: String,
    /// Its ONNX operator.
    pub op_type: String,
    /// Why the NPU does not run it.
    pub reason: String,
}

/// A model in parts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The model without the NPU's nodes. Each partition is a node of type [`Self::PARTITION`], in their order.
    pub frame: Model,
    /// The models that are to be compiled.
    pub partitions: Vec<Model>,
    /// The other nodes, but for those that only compute constants.
    pub cpu_nodes: Vec<CpuNode>,
}

pub(super) type Placed<'a> = (&'a proto::Node, Place);

impl Split {
    /// The operator of the nodes that stand for partitions.
    pub const PARTITION: &str = "hexlift.Partition";

    /// Leaves to the CPU the nodes that cannot be imported, and those whose label is in `forced`, with the reason.
    ///
    /// `infer` gives the types of a one-node model's outputs, or `None` if it does not know the operator.
    pub fn of(
        model: &Model,
        shapes: &InputShapes,
        forced: &HashMap<String, String>,
        mut infer: impl FnMut(&Model) -> Result<Option<Vec<proto::ValueInfo>>>,
    ) -> Result<Self> {
        let (encodings, mut forced) = (NamedEncodings::default(), forced.clone());
        loop {
            let importer = Importer::with_inputs(model, shapes, &encodings)?;
            let mut placer = Placer { importer, model, forced: &forced, open: HashMap::new() };
            let nodes = placer.place_all(&mut infer)?;
            let rounds = rounds(&nodes);
            let crossings = Crossings::of(model, &nodes, &rounds);
            let misplaced = misplaced(&placer, &nodes, &rounds, &crossings);
            if misplaced.is_empty() {
                return Ok(assemble(&placer, &nodes, &rounds, &crossings));
            }
            forced.extend(misplaced);
        }
    }
}

/// For each node the earliest round that it can run in, which gives the fewest. In a round the CPU comes first.
fn rounds(nodes: &[Placed]) -> Vec<usize> {
    let mut made: HashMap<&str, (usize, bool)> = HashMap::new();
    let mut rounds = Vec::new();
    for (node, place) in nodes {
        let is_npu = *place == Place::Npu;
        let ready = |&(round, from_npu): &(usize, bool)| round + usize::from(from_npu && !is_npu);
        let sources = node.reads().into_iter().filter_map(|name| made.get(name));
        let round = sources.map(ready).max().filter(|_| *place != Place::Constant).unwrap_or(0);
        made.extend(node.outputs.iter().map(|name| (name.as_str(), (round, is_npu))));
        rounds.push(round);
    }
    rounds
}

/// The values that one partition takes and gives.
#[derive(Default)]
pub(super) struct Ports<'a> {
    inputs: BTreeSet<&'a str>,
    pub outputs: BTreeSet<&'a str>,
}

/// The ports of each round's partition.
pub(super) struct Crossings<'a>(pub BTreeMap<usize, Ports<'a>>);

impl<'a> Crossings<'a> {
    fn of(model: &'a Model, nodes: &[Placed<'a>], rounds: &[usize]) -> Self {
        // For each value that is not constant, the partition that computes it, if any does.
        let mut homes: HashMap<&str, Option<usize>> =
            model.graph.fed_inputs().into_iter().map(|input| (input.name.as_str(), None)).collect();
        let mut reads = Vec::new();
        for ((node, place), &round) in nodes.iter().zip(rounds).filter(|((_, place), _)| *place != Place::Constant) {
            let home = (*place == Place::Npu).then_some(round);
            homes.extend(node.outputs.iter().map(|name| (name.as_str(), home)));
            reads.extend(node.reads().into_iter().map(|name| (name, home)));
        }
        let mut ports: BTreeMap<usize, Ports> = BTreeMap::new();
        for (name, reader) in reads.into_iter().chain(model.graph.outputs.iter().map(|it| (it.name.as_str(), None))) {
            let Some(&home) = homes.get(name).filter(|&&home| home != reader) else { continue };
            reader.inspect(|&round| _ = ports.entry(round).or_default().inputs.insert(name));
            home.inspect(|&round| _ = ports.entry(round).or_default().outputs.insert(name));
        }
        // What is left without outputs was computed only for its shape.
        ports.retain(|_, ports| !ports.outputs.is_empty());
        Self(ports)
    }
}

fn assemble(placer: &Placer, nodes: &[Placed], rounds: &[usize], crossings: &Crossings) -> Split {
    let model = placer.model;
    let typed = |name: &&str| placer.typed(name).expect("a port is a tensor");
    let mut constants = proto::Graph { initializers: model.graph.initializers.clone(), ..Default::default() };
    constants.name.clone_from(&model.graph.name);
    let mut known: HashSet<&str> = model.graph.initializers.iter().map(|weight| weight.name.as_str()).collect();
    let (mut on_npu, mut steps, mut cpu_nodes) = (Vec::new(), Vec::new(), Vec::new());
    for ((node, place), &round) in nodes.iter().zip(rounds) {
        match place {
            // Nodes keep what weights would not, such as their encodings. A tensor's shape can only be a weight.
            Place::Constant => {
                if node.reads().iter().all(|name| known.contains(name)) {
                    constants.nodes.push((*node).clone());
                } else {
                    constants.initializers.extend(node.outputs.iter().filter_map(|name| placer.as_weight(name)));
                }
                known.extend(node.outputs.iter().map(String::as_str));
            }
            Place::Npu => on_npu.push((*node).clone()),
            Place::Cpu(reason) => {
                steps.push((round, (*node).clone()));
                let (name, op_type, reason) = (node.label().to_owned(), node.op_type.clone(), reason.clone());
                cpu_nodes.push(CpuNode { name, op_type, reason });
            }
        }
    }

    let mut source = constants.clone();
    source.nodes.extend(on_npu);
    let (mut partitions, mut value_infos) = (Vec::new(), Vec::new());
    for (&round, ports) in &crossings.0 {
        let mut graph =
            source.part(ports.inputs.iter().map(typed).collect(), ports.outputs.iter().map(typed).collect());
        let read: HashSet<String> = graph.nodes.iter().flat_map(|node| node.reads()).map(str::to_owned).collect();
        graph.inputs.retain(|input| read.contains(&input.name));
        let [inputs, outputs] =
            [&graph.inputs, &graph.outputs].map(|all| all.iter().map(|it| it.name.clone()).collect());
        steps
            .push((round, proto::Node { op_type: Split::PARTITION.to_owned(), inputs, outputs, ..Default::default() }));
        value_infos.extend(graph.inputs.iter().chain(&graph.outputs).cloned());
        partitions.push(model.with_graph(graph));
    }

    steps.sort_by_key(|&(round, _)| round);
    constants.nodes.extend(steps.into_iter().map(|(_, node)| node));
    let inputs = model.graph.fed_inputs().into_iter().map(|input| typed(&input.name.as_str())).collect();
    let output = |declared: &proto::ValueInfo| {
        let inferred = || placer.open.get(declared.name.as_str()).cloned();
        placer.typed(&declared.name).or_else(inferred).unwrap_or_else(|| declared.clone())
    };
    let mut frame = constants.part(inputs, model.graph.outputs.iter().map(output).collect());
    let mut listed: HashSet<String> = frame.inputs.iter().chain(&frame.outputs).map(|it| it.name.clone()).collect();
    frame.value_infos = value_infos.into_iter().filter(|info| listed.insert(info.name.clone())).collect();
    // What was computed only for its shape is gone now.
    let kept: HashSet<&str> = frame.nodes.iter().map(proto::Node::label).collect();
    cpu_nodes.retain(|node| kept.contains(node.name.as_str()));
    partitions.retain(|partition| kept.contains(partition.graph.outputs[0].name.as_str()));
    Split { frame: model.with_graph(frame), partitions, cpu_nodes }
}
