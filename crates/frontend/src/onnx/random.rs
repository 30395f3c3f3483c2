//! Nodes that draw random numbers. No two runs of such a model agree, so nothing can be compared with it.

use std::collections::{HashMap, HashSet};

use hexlift_ir::Origin;
use hexlift_onnx::{Model, proto};

const OPERATORS: [&str; 6] = [
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
];

/// A node that draws random numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RandomNode {
    /// Its name and operator.
    pub origin: Origin,
    /// Whether it has a seed, with which ONNX Runtime repeats its draws in every session.
    pub is_seeded: bool,
}

/// The random nodes that an output depends on, including those in subgraphs.
pub fn random_nodes(model: &Model) -> Vec<RandomNode> {
    let mut found = Vec::new();
    search(&model.graph, &mut found);
    found
}

fn search(graph: &proto::Graph, found: &mut Vec<RandomNode>) {
    for node in needed_nodes(graph) {
        if matches!(node.domain.as_str(), "" | "ai.onnx") && OPERATORS.contains(&node.op_type.as_str()) {
            let is_seeded = node.attributes.iter().any(|attribute| attribute.name == "seed");
            found.push(RandomNode {
                origin: Origin::new(node.label(), &node.op_type),
                is_seeded,
            });
        }
        for subgraph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
            search(subgraph, found);
        }
    }
}

fn needed_nodes(graph: &proto::Graph) -> Vec<&proto::Node> {
    let mut producers = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        producers.extend(node.outputs.iter().map(|name| (name.as_str(), index)));
    }
    let mut pending: Vec<&str> = graph.outputs.iter().map(|output| output.name.as_str()).collect();
    let mut needed = HashSet::new();
    while let Some(name) = pending.pop() {
        if let Some(&index) = producers.get(name).filter(|&&index| needed.insert(index)) {
            pending.extend(graph.nodes[index].reads());
        }
    }
    (0..graph.nodes.len())
        .filter(|index| needed.contains(index))
        .map(|index| &graph.nodes[index])
        .collect()
}
