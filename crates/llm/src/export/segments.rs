//! Finds where an exported file can be cut: at each encoded sum through which everything from the tokens passes.

use std::collections::{HashMap, HashSet};

use super::chain::{Chain, Link};
use crate::Cut;

/// The nodes of one file between two such places.
pub(super) struct Segment {
    pub link: usize,
    pub input: String,
    pub output: String,
    pub cut: Cut,
}

pub(super) fn of(chains: &[Chain]) -> Vec<Segment> {
    let mut segments = Vec::new();
    for (index, link) in chains[0].links.iter().enumerate() {
        let others = Vec::from_iter(chains[1..].iter().map(|chain| places(&chain.links[index])));
        let (mut input, mut pending) = (link.ends[0].clone(), Vec::new());
        for (output, weights) in places(link) {
            pending.extend(weights);
            if others.iter().all(|places| places.iter().any(|(name, _)| *name == output)) {
                let sized = |(count, bits, is_table): (u64, u8, bool)| Cut {
                    weights: if is_table { 0 } else { count },
                    ..Cut::of(segments.len(), count, bits)
                };
                let empty = Cut { starts_part: input == link.ends[0], ..Cut::of(segments.len(), 0, 8) };
                let cut = pending.drain(..).map(sized).fold(empty, |all, one| all.plus(&one));
                segments.push(Segment {
                    link: index,
                    input: std::mem::replace(&mut input, output.clone()),
                    output,
                    cut,
                });
            }
        }
    }
    segments
}

/// A constant's elements and bits, and whether it is only looked up in.
type Weights = (u64, u8, bool);

/// Each place, with the constants since the place before. The last is the file's output.
fn places(link: &Link) -> Vec<(String, Vec<Weights>)> {
    let graph = &link.model.graph;
    let size = |dims: &[i64]| dims.iter().fold(1_u64, |all, &it| all.saturating_mul(it as u64).min(1 << 40));
    let constants: HashMap<&str, u64> = graph.initializers.iter().map(|it| (&*it.name, size(&it.dims))).collect();
    let readers =
        graph.nodes.iter().enumerate().flat_map(|(at, node)| node.reads().into_iter().map(move |it| (it, at)));
    let last_reader: HashMap<&str, usize> = readers.collect();
    let (mut alive, mut places, mut weights) = (HashSet::from([&*link.ends[0]]), Vec::new(), Vec::new());
    for (at, node) in graph.nodes.iter().enumerate() {
        let (reads, is_table) = (node.reads(), node.op_type == "Gather");
        let bits = |name: &str| link.encodings.bits_of(name).unwrap_or(16);
        weights.extend(reads.iter().filter_map(|name| Some((*constants.get(name)?, bits(name), is_table))));
        if !reads.iter().any(|name| alive.contains(name)) {
            continue;
        }
        alive.extend(node.outputs.iter().map(String::as_str));
        alive.retain(|name| last_reader.get(name).is_some_and(|&last| last > at));
        let only = node.outputs.first().filter(|name| alive.len() == 1 && alive.contains(name.as_str()));
        let is_place = |name: &&String| (is_table || node.op_type == "Add") && link.encodings.bits_of(name).is_some();
        places.extend(only.filter(is_place).map(|name| (name.clone(), std::mem::take(&mut weights))));
    }
    places.into_iter().chain([(link.ends[1].clone(), weights)]).collect()
}
