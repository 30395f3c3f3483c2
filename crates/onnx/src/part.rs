//! Cuts a part out of a graph.

use std::collections::{HashMap, HashSet};

use crate::proto;

impl proto::Graph {
    /// The nodes and weights that lead from `inputs` to `outputs`, in this graph's order. Unused inputs stay.
    pub fn part(&self, inputs: Vec<proto::ValueInfo>, outputs: Vec<proto::ValueInfo>) -> Self {
        let mut producers = HashMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            producers.extend(node.outputs.iter().map(|name| (name.as_str(), index)));
        }
        let given: HashSet<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
        let mut used = HashSet::new();
        let mut is_kept = vec![false; self.nodes.len()];
        let mut pending: Vec<&str> = outputs.iter().map(|output| output.name.as_str()).collect();
        while let Some(name) = pending.pop() {
            if !given.contains(name)
                && used.insert(name)
                && let Some(&at) = producers.get(name)
            {
                is_kept[at] = true;
                pending.extend(self.nodes[at].reads());
            }
        }
        let mut nodes: Vec<_> = self
            .nodes
            .iter()
            .zip(is_kept)
            .filter(|&(_, is_kept)| is_kept)
            .map(|(node, _)| node.clone())
            .collect();
        // A node that is kept for one result may have another that is given.
        for name in nodes.iter_mut().flat_map(|node| &mut node.outputs) {
            if given.contains(name.as_str()) {
                name.push_str("#again");
            }
        }
        let initializers = self
            .initializers
            .iter()
            .filter(|weight| used.contains(weight.name.as_str()))
            .cloned()
            .collect();
        Self {
            name: self.name.clone(),
            nodes,
            initializers,
            inputs,
            outputs,
            ..Self::default()
        }
    }
}
