//! Puts a graph's nodes in an order in which they can run.

use std::collections::{HashMap, HashSet};

use hexlift_onnx::proto;

/// The nodes that the outputs depend on, in the file's order where that is valid. The error says what is malformed.
pub(super) fn needed_nodes(
    graph: &proto::Graph,
    is_defined: impl Fn(&str) -> bool,
) -> Result<Vec<&proto::Node>, String> {
    let mut producers = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), index).is_some() {
                return Err(format!("`{name}` is produced twice"));
            }
        }
    }
    let producers_of = |names: Vec<&str>| {
        let undefined = names.iter().find(|name| !producers.contains_key(*name) && !is_defined(name));
        undefined.map_or(Ok(()), |name| Err(format!("nothing produces `{name}`")))?;
        Ok::<Vec<usize>, String>(names.iter().filter_map(|name| producers.get(name).copied()).collect())
    };
    let needs = graph.nodes.iter().map(|node| producers_of(node.reads())).collect::<Result<Vec<_>, _>>()?;
    let sorted =
        sort(&needs).map_err(|index| format!("it has a cycle through node `{}`", graph.nodes[index].label()))?;

    let mut needed: HashSet<usize> =
        producers_of(graph.outputs.iter().map(|it| it.name.as_str()).collect())?.into_iter().collect();
    for &index in sorted.iter().rev() {
        if needed.contains(&index) {
            needed.extend(&needs[index]);
        }
    }
    Ok(sorted.into_iter().filter(|index| needed.contains(index)).map(|index| &graph.nodes[index]).collect())
}

/// A depth-first topological sort, without recursion because graphs can be very deep. The error is a node on a cycle.
fn sort(needs: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        New,
        Open,
        Done,
    }
    let (mut states, mut sorted) = (vec![State::New; needs.len()], Vec::new());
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
