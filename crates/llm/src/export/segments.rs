//! Finds where an exported file can be cut: after each Add or Gather whose quantized result is the only activation
//! that later nodes need. Such a tensor is the residual stream.

use std::{
    collections::{HashMap, HashSet},
    mem,
};

use super::chain::{Chain, ExportFile};
use crate::Cut;

/// The nodes of one file between two cut points.
pub(super) struct Segment {
    /// The file's index in its chain.
    pub file: usize,
    pub input: String,
    pub output: String,
    pub cut: Cut,
}

/// A tensor at which a file can be cut.
struct CutPoint {
    tensor: String,
    /// The constants that are read between the previous cut point and this one.
    constants: Vec<Constant>,
}

struct Constant {
    elements: u64,
    bits: u8,
    /// Whether it is only looked up in, as an embedding is.
    is_table: bool,
}

/// Splits the files at the cut points that all chains have in common.
pub(super) fn of(chains: &[Chain]) -> Vec<Segment> {
    let mut segments = Vec::new();
    for (index, file) in chains[0].files.iter().enumerate() {
        let other_chains = Vec::from_iter(chains[1..].iter().map(|chain| cut_points(&chain.files[index])));
        let mut input = file.input.clone();
        let mut constants = Vec::new();
        for point in cut_points(file) {
            constants.extend(point.constants);
            if !other_chains
                .iter()
                .all(|points| points.iter().any(|other| other.tensor == point.tensor))
            {
                continue;
            }
            let block = segments.len();
            let mut cut = Cut {
                starts_part: input == file.input,
                ..Cut::of(block, 0, 8)
            };
            for Constant {
                elements,
                bits,
                is_table,
            } in constants.drain(..)
            {
                let weights = if is_table { 0 } else { elements };
                cut = cut.plus(&Cut {
                    weights,
                    ..Cut::of(block, elements, bits)
                });
            }
            segments.push(Segment {
                file: index,
                input,
                output: point.tensor.clone(),
                cut,
            });
            input = point.tensor;
        }
    }
    segments
}

/// The cut points of a file, in order. The last is the file's output.
fn cut_points(file: &ExportFile) -> Vec<CutPoint> {
    let graph = &file.model.graph;
    let count = |dims: &[i64]| {
        dims.iter()
            .fold(1_u64, |count, &size| count.saturating_mul(size as u64).min(1 << 40))
    };
    let sizes: HashMap<&str, u64> = graph
        .initializers
        .iter()
        .map(|tensor| (&*tensor.name, count(&tensor.dims)))
        .collect();
    let mut last_use = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        last_use.extend(node.reads().into_iter().map(|name| (name, index)));
    }

    // These tensors depend on the file's input, and a later node still uses them.
    let mut needed = HashSet::from([&*file.input]);
    let mut points = Vec::new();
    let mut constants = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let inputs = node.reads();
        let is_table = node.op_type == "Gather";
        for name in &inputs {
            if let Some(&elements) = sizes.get(name) {
                constants.push(Constant {
                    elements,
                    bits: file.encodings.bits_of(name).unwrap_or(16),
                    is_table,
                });
            }
        }
        if !inputs.iter().any(|name| needed.contains(name)) {
            continue;
        }
        needed.extend(node.outputs.iter().map(String::as_str));
        needed.retain(|name| last_use.get(name).is_some_and(|&last| last > index));
        if (is_table || node.op_type == "Add")
            && let Some(result) = node.outputs.first()
            && needed.len() == 1
            && needed.contains(result.as_str())
            && file.encodings.bits_of(result).is_some()
        {
            points.push(CutPoint {
                tensor: result.clone(),
                constants: mem::take(&mut constants),
            });
        }
    }
    points.push(CutPoint {
        tensor: file.output.clone(),
        constants,
    });
    points
}
