//! Cuts a failing model down to the few nodes that it takes.

use std::collections::HashSet;

use hexlift::{NamedTensors, Tensor};
use hexlift_onnx::{GraphBuilder, Model, proto::ValueInfo};

use crate::models::try_import;

/// A model with its inputs.
#[derive(Clone)]
pub struct Case {
    pub model: Model,
    pub sample: NamedTensors,
}

impl Case {
    /// Without what no output depends on.
    fn pruned(mut self) -> Self {
        let graph = &mut self.model.graph;
        let mut needed: HashSet<String> = graph.outputs.iter().map(|output| output.name.clone()).collect();
        for node in graph.nodes.iter().rev() {
            if node.outputs.iter().any(|output| needed.contains(output)) {
                needed.extend(node.inputs.iter().cloned());
            }
        }
        graph
            .nodes
            .retain(|node| node.outputs.iter().any(|output| needed.contains(output)));
        graph.initializers.retain(|constant| needed.contains(&constant.name));
        graph.inputs.retain(|input| needed.contains(&input.name));
        self.sample.retain(|(name, _)| needed.contains(name));
        self
    }

    fn with_outputs(&self, names: &[String]) -> Self {
        let mut case = self.clone();
        case.model.graph.outputs = names.iter().map(|name| ValueInfo::untyped(name)).collect();
        case.pruned()
    }

    fn value_of(&self, name: &str) -> Option<Tensor> {
        let case = self.with_outputs(&[name.to_owned()]);
        let inputs: Vec<_> = case.sample.into_iter().map(|(_, tensor)| tensor).collect();
        try_import(&case.model).ok()?.run(&inputs).ok()?.pop()
    }

    /// With an input in the place of the node that computes this tensor.
    fn starting_at(&self, name: &str) -> Option<Self> {
        let (value, mut case) = (self.value_of(name)?, self.clone());
        case.model.graph.nodes.retain(|node| node.outputs[0] != name);
        case.model
            .graph
            .inputs
            .push(GraphBuilder::value_info(name, value.dtype(), value.shape()));
        case.sample.push((name.to_owned(), value));
        Some(case.pruned())
    }

    /// Without the node that computes this tensor, if that keeps its operand's type.
    fn bypassing(&self, name: &str) -> Option<Self> {
        let mut case = self.clone();
        let source = case
            .model
            .graph
            .nodes
            .iter()
            .find(|node| node.outputs[0] == name)?
            .inputs[0]
            .clone();
        let reads = case.model.graph.nodes.iter_mut().flat_map(|node| &mut node.inputs);
        reads
            .filter(|input| *input == name)
            .for_each(|input| input.clone_from(&source));
        (self.value_of(&source)?.ty() == self.value_of(name)?.ty()).then(|| case.pruned())
    }

    fn inner_tensors(&self) -> Vec<String> {
        let graph = &self.model.graph;
        let names = graph.nodes.iter().map(|node| node.outputs[0].clone());
        names
            .filter(|name| graph.outputs.iter().all(|output| output.name != *name))
            .collect()
    }
}

/// The first tensor that fails by itself becomes the output. Then as many nodes as can be become inputs or go.
pub fn shrink(mut case: Case, fails: impl Fn(&Case) -> bool) -> Case {
    let outputs: Vec<_> = case
        .model
        .graph
        .outputs
        .iter()
        .map(|output| output.name.clone())
        .collect();
    let alone = outputs.iter().map(|name| case.with_outputs(std::slice::from_ref(name)));
    case = alone.filter(|_| outputs.len() > 1).find(&fails).unwrap_or(case.clone());
    let mut earlier = case.inner_tensors().into_iter().map(|name| case.with_outputs(&[name]));
    case = earlier.find(&fails).unwrap_or(case.clone());
    for cut in [Case::starting_at, Case::bypassing] {
        for name in case.inner_tensors().iter().rev() {
            if case.inner_tensors().contains(name) {
                case = cut(&case, name).filter(&fails).unwrap_or(case);
            }
        }
    }
    case
}
