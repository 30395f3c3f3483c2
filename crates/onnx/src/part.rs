//! Cuts a part out of a graph.

use std::collections::{HashMap, HashSet};

use crate::proto;

impl proto::Graph {
    /// The nodes and weights that lead from `inputs` to `outputs`, in this graph's order. Inputs that none reads stay.
    pub fn part(&self, inputs: Vec<proto::ValueInfo>, outputs: Vec<proto::ValueInfo>) -> Self {
        let results =
            self.nodes.iter().enumerate().flat_map(|(at, node)| node.outputs.iter().map(move |it| (&**it, at)));
        let producers: HashMap<&str, usize> = results.collect();
        let given: HashSet<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
        let (mut read, mut is_kept) = (HashSet::new(), vec![false; self.nodes.len()]);
        let mut pending: Vec<&str> = outputs.iter().map(|output| output.name.as_str()).collect();
        while let Some(name) = pending.pop() {
            if !given.contains(name)
                && read.insert(name)
                && let Some(&at) = producers.get(name)
            {
                is_kept[at] = true;
                pending.extend(self.nodes[at].reads());
            }
        }
        let mut nodes: Vec<_> = self.nodes.iter().zip(is_kept).filter(|it| it.1).map(|it| it.0.clone()).collect();
        // A node that is kept for one result may have another that is given.
        let repeated = nodes.iter_mut().flat_map(|node| &mut node.outputs).filter(|it| given.contains(it.as_str()));
        repeated.for_each(|name| name.push_str("#again"));
        let initializers = self.initializers.iter().filter(|it| read.contains(it.name.as_str())).cloned().collect();
        Self { name: self.name.clone(), nodes, initializers, inputs, outputs, ..Self::default() }
    }
}
