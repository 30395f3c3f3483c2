//! Puts a graph's nodes in an order in which they can run.

use std::collections::HashMap;

use hexlift_onnx::proto;

/// The nodes that the outputs depend on, in the file's order where that is valid. The error says what is malformed.
pub(super) fn needed_nodes(
    graph: &proto::Graph,
    is_defined: impl Fn(&str) -> bool,
) -> Result<Vec<&proto::Node>, String> {
    let mut producers = HashMap::with_capacity(graph.nodes.len());
    for (index, node) in graph.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), index).is_some() {
                return Err(format!("`{name}` is produced twice"));
            }
        }
    }
    let producers_of = |names: Vec<&str>| {
        let mut indices = Vec::with_capacity(names.len());
        for name in names {
            match producers.get(name) {
                Some(&index) => indices.push(index),
                None if is_defined(name) => {}
                None => return Err(format!("nothing produces `{name}`")),
            }
        }
        Ok(indices)
    };
    let needs = graph
        .nodes
        .iter()
        .map(|node| producers_of(node.reads()))
        .collect::<Result<Vec<_>, _>>()?;
    let sorted =
        sort(&needs).map_err(|index| format!("it has a cycle through node `{}`", graph.nodes[index].label()))?;

    let mut is_needed = vec![false; graph.nodes.len()];
    for index in producers_of(graph.outputs.iter().map(|output| output.name.as_str()).collect())? {
        is_needed[index] = true;
    }
    for &index in sorted.iter().rev() {
        if is_needed[index] {
            for &need in &needs[index] {
                is_needed[need] = true;
            }
        }
    }
    Ok(sorted
        .into_iter()
        .filter(|&index| is_needed[index])
        .map(|index| &graph.nodes[index])
        .collect())
}

/// A depth-first topological sort, without recursion because graphs can be very deep. The error is a node on a cycle.
fn sort(needs: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        New,
        Open,
        Done,
    }
    let mut states = vec![State::New; needs.len()];
    let mut sorted = Vec::new();
    let mut stack: Vec<(usize, bool)> = (0..needs.len()).rev().map(|index| (index, false)).collect();
    while let Some((index, needs_are_done)) = stack.pop() {
        match states[index] {
            State::Done => {}
            State::Open if !needs_are_done => return Err(index),
            State::Open => {
                states[index] = State::Done;
                sorted.push(index);
            }
            State::New => {
                states[index] = State::Open;
                stack.push((index, true));
                stack.extend(needs[index].iter().map(|&need| (need, false)));
            }
        }
    }
    Ok(sorted)
}
