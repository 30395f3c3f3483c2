//! Keeps the precision of a small part of an output that is joined to a large one, as scores are to boxes.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::{Encoding, FP16_MAX, Range};

use super::{
    groups::required_encoding,
    observe::Observations,
    quantizer::{Joins, Quantizer},
};

/// A tensor is widened if the values of a part span less than this fraction of its range: four bits are lost.
const NARROWEST_FRACTION: f32 = 1.0 / 16.0;
/// A part that gets fewer distinct values than this in 16 bits is better off in fp16.
const FEWEST_VALUES: f32 = 2048.0;

impl Quantizer {
    pub(super) fn find_joins(&self) -> Joins {
        let g = self.graph();
        let mut joins = Joins::default();
        if self.setup.settings.quantized_io {
            return joins;
        }
        for (value, parts) in part_ranges(&self.observations, g) {
            let Some(representative) = self.groups.representative(value) else {
                continue;
            };
            if self.presets.activations.contains_key(&representative) {
                continue;
            }
            let whole = parts.iter().fold(Range::new(0.0, 0.0), |all, &part| all.union(part));
            let varying = || parts.iter().filter(|part| part.high > part.low);
            let narrowest = varying().map(|part| part.high - part.low).fold(f32::INFINITY, f32::min);
            let is_fixed = g
                .op(representative)
                .is_some_and(|op| matches!(op, Op::FakeQuant(_)) || required_encoding(op, 8).is_some());
            if is_fixed || narrowest >= NARROWEST_FRACTION * (whole.high - whole.low) {
                continue;
            }
            joins.widened.insert(representative);
            // fp16 has 1,024 values or more up to any magnitude, which helps a small part but not one on an offset.
            let quantized_values = narrowest / Encoding::covering(whole, 16).scale;
            let fp16_values = varying()
                .map(|part| 1024.0 * (part.high - part.low) / part.magnitude())
                .fold(f32::MAX, f32::min);
            let fits = f64::from(4.0 * whole.magnitude()) <= FP16_MAX;
            if quantized_values < FEWEST_VALUES
                && 4.0 * fp16_values > quantized_values
                && fits
                && is_safe_in_fp16(g, representative)
            {
                joins.in_fp16.insert(representative);
            }
        }
        joins
    }
}

fn part_ranges<'a>(observations: &'a Observations, g: &Graph) -> HashMap<Value, &'a [Range]> {
    let observed = |(value, _)| Some((value, &observations.get(value)?.part_ranges[..]));
    g.live()
        .into_iter()
        .filter_map(observed)
        .filter(|(_, ranges)| !ranges.is_empty())
        .collect()
}

/// The graph was optimized for fixed point, so it lacks the workarounds that other operators need in fp16.
fn is_safe_in_fp16(g: &Graph, value: Value) -> bool {
    match g.op(value) {
        Some(Op::Binary(op)) => matches!(op, Binary::Add | Binary::Max | Binary::Min | Binary::Mul | Binary::Sub),
        Some(Op::Conv(conv)) => conv.window.0.iter().all(|axis| axis.kernel == 1),
        Some(Op::Concat(_) | Op::Linear(_) | Op::Select(_) | Op::Unary(Unary::Clip(..))) => true,
        _ => false,
    }
}
