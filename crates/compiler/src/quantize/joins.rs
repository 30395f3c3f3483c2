//! Keeps the precision of a small part of an output that is joined to a large one, as scores are to boxes.

use std::collections::{HashMap, HashSet};

use super::{Quantizer, observe::Observations, ties::required_encoding};
use crate::{
    encoding::{Fixed, Range},
    graph::{Graph, Value},
    ops::{Binary, FP16_MAX, Op, Unary},
};

/// A tensor is crowded if the values of a part span less than this share of its range: four bits are lost.
const NARROWEST_SHARE: f32 = 1.0 / 16.0;
/// A part with fewer steps than this, of 16 bits, is better off in fp16.
const FEWEST_STEPS: f32 = 2048.0;

/// The tensors before an output that need more than the usual bits.
#[derive(Default)]
pub(super) struct Joins {
    /// They get 16 bits.
    pub crowded: HashSet<Value>,
    /// They are held in fp16 on a chip that has it, and what they join keeps its own encodings.
    pub in_float: HashSet<Value>,
}

impl Quantizer {
    pub(super) fn find_joins(&self) -> Joins {
        let g = &self.program.graph;
        let mut joins = Joins::default();
        if self.settings.quantized_io {
            return joins;
        }
        for (value, parts) in part_ranges(&self.observations, g) {
            let Some(leader) = self.ties.leader(value).filter(|leader| !self.chosen.contains_key(leader)) else {
                continue;
            };
            let whole = parts.iter().fold(Range::new(0.0, 0.0), |all, &part| all.union(part));
            let varying = || parts.iter().filter(|part| part.high > part.low);
            let narrowest = varying().map(|part| part.high - part.low).fold(f32::INFINITY, f32::min);
            let is_given =
                g.op(leader).is_some_and(|op| matches!(op, Op::Quantize(_)) || required_encoding(op, 8).is_some());
            if is_given || narrowest >= NARROWEST_SHARE * (whole.high - whole.low) {
                continue;
            }
            joins.crowded.insert(leader);
            // fp16 has 1,024 steps or more up to any magnitude, which helps a small part but not one on an offset.
            let fixed_steps = narrowest / Fixed::covering(whole, 16).scale();
            let float_steps = varying().map(|it| 1024.0 * (it.high - it.low) / it.magnitude()).fold(f32::MAX, f32::min);
            let fits = f64::from(4.0 * whole.magnitude()) <= FP16_MAX;
            if fixed_steps < FEWEST_STEPS && 4.0 * float_steps > fixed_steps && fits && is_safe_in_fp16(g, leader) {
                joins.in_float.insert(leader);
            }
        }
        joins
    }
}

fn part_ranges<'a>(observations: &'a Observations, g: &Graph) -> HashMap<Value, &'a [Range]> {
    let observed = |(value, _)| Some((value, &observations.get(value)?.part_ranges[..]));
    g.live().into_iter().filter_map(observed).filter(|(_, ranges)| !ranges.is_empty()).collect()
}

/// The graph was rewritten for fixed point, so it lacks the workarounds that other operators need in fp16.
fn is_safe_in_fp16(g: &Graph, value: Value) -> bool {
    match g.op(value) {
        Some(Op::Binary(op)) => matches!(op, Binary::Add | Binary::Max | Binary::Min | Binary::Mul | Binary::Sub),
        Some(Op::Conv(conv)) => conv.window.0.iter().all(|axis| axis.kernel == 1),
        Some(Op::Concat(_) | Op::Linear(_) | Op::Select(_) | Op::Unary(Unary::Clip(..))) => true,
        _ => false,
    }
}
