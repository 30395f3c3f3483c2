//! Chooses how each live tensor is held.

use std::collections::{HashMap, HashSet};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};

use super::{
    Chip, Overrides, Quantizer, RangeMethod,
    bounds::{bounds, limits},
    ranges::{self, Reachable},
    ties::{keeps_encoding, required_encoding},
};
use crate::{
    InputRole,
    accuracy::HIGHEST_MASK,
    encoding::{Fixed, Range},
    graph::{Graph, Value},
    ops::Op,
};

/// At 16 bits a range is this much wider than what was seen. It costs one bit, and saves unseen data from clipping.
const HEADROOM: f32 = 2.0;

/// The same for a tensor that joins small parts to large ones, and has no bit to spare.
const CROWDED_HEADROOM: f32 = 1.125;

pub(super) struct Activations {
    pub held: HashMap<Value, Fixed>,
    /// The leaders for which there was no encoding and no data.
    pub derived: Vec<String>,
    /// The encodings that the joins which are held in fp16 would have on a chip without it.
    pub unused: HashMap<Value, Fixed>,
}

impl Quantizer {
    pub(super) fn activations(&self, overrides: &Overrides, chip: Chip) -> Result<Activations> {
        let g = &self.program.graph;
        let reachable = ranges::reachable(g, &self.roles, &self.observations);
        let needed = ranges::needed(g, &reachable.ranges, &self.observations);
        let outputs: HashSet<_> = g.outputs().iter().filter_map(|(_, output)| self.ties.leader(*output)).collect();
        let (mut encodings, mut known) = (HashMap::<Value, Fixed>::new(), HashMap::<Value, Range>::new());
        let inputs = g.inputs().iter().zip(&self.roles);
        let keep_masks =
            Vec::from_iter(inputs.filter(|(_, role)| matches!(role, InputRole::KeepMask)).map(|(it, _)| it.1));
        let (mut derived, mut unused) = (Vec::new(), HashMap::new());
        for (name, value) in self.ties.values() {
            let casts_mask =
                matches!(g.op(value), Some(Op::Cast(_))) && keep_masks.contains(&g.selected_from(g.operands(value)[0]));
            let bounded =
                if casts_mask { Some(Range::new(0.0, 1.0)) } else { bounds(g, value, |it| known.get(&it).copied()) };
            known.extend(bounded.map(|range| (value, range)));
            if self.ties.leader(value) != Some(value) {
                continue;
            }
            let is_crowded = self.joins.crowded.contains(&value);
            let usual = self.activation_bits(value).map(|bits| if is_crowded { 16 } else { bits });
            let bits = overrides.activations.get(&value).copied().unwrap_or(usual);
            let fixed = match (g.op(value), bits) {
                (Some(Op::Quantize(steps)), _) => Some(steps.0),
                (_, None) => None,
                (_, Some(bits)) => {
                    let held = |it: Value| encodings.get(&self.ties.leader(it)?).copied();
                    let chosen = self.chosen.get(&value).copied().flatten().map(|it| it.with_bits(bits));
                    let seen = || self.calibrated(value, bits, &reachable, &needed, outputs.contains(&value));
                    let found = chosen.or_else(|| self.implied(value, bits, held)).or_else(seen);
                    derived.extend(found.is_none().then(|| name.to_owned()));
                    match (found, bounded) {
                        (Some(fixed), _) => Some(fixed),
                        _ if chip.has_fp16 => None,
                        (_, Some(range)) => Some(Fixed::covering(range, 16)),
                        (_, None) => return Err(self.no_range(value, name)),
                    }
                }
            };
            let Some(fixed) = fixed else { continue };
            if chip.has_fp16 && self.joins.in_float.contains(&value) && !self.by_name.activations.contains_key(&value) {
                unused.insert(value, fixed);
            } else {
                known.insert(value, bounded.unwrap_or(Range::ALL).within(fixed.range()));
                encodings.insert(value, fixed);
            }
        }
        let held =
            self.ties.values().filter_map(|(_, value)| Some((value, *encodings.get(&self.ties.leader(value)?)?)));
        Ok(Activations { held: held.collect(), derived, unused })
    }

    /// An encoding that follows from the operator, or from its operands' encodings.
    fn implied(&self, value: Value, bits: u8, held: impl Fn(Value) -> Option<Fixed>) -> Option<Fixed> {
        let g = &self.program.graph;
        let (op, operands, is_calibrated) = (g.op(value)?, g.operands(value), self.observations.samples > 0);
        if let Some(table) = g.tensor(operands[0]).filter(|_| keeps_encoding(g, value)) {
            // All of the table counts, not only the rows that calibration met.
            let given = g.grid(operands[0]).and_then(|grid| grid.as_fixed()).filter(|it| it.bits.is_multiple_of(8));
            return given.or_else(|| Some(Fixed::covering(Range::of_tensor(table), bits)));
        }
        let mut live =
            operands.iter().filter(|it| g.tensor(**it).is_none() && g.dtype(**it).is_float()).map(|it| held(*it));
        if is_calibrated {
            return required_encoding(op, bits);
        }
        let first = live.next()??;
        let fits = |it: &Value| g.tensor(*it).is_none_or(|it| first.range().contains(Range::of_tensor(it)));
        let only_copies = matches!(op, Op::Concat(_) | Op::Select(_)) || *op == crate::ops::Unary::RELU.into();
        let copied = only_copies && live.all(|other| other == Some(first)) && operands.iter().all(fits);
        required_encoding(op, first.bits).or(copied.then_some(first))
    }

    fn calibrated(
        &self,
        value: Value,
        bits: u8,
        reachable: &Reachable,
        needed: &HashMap<Value, Range>,
        is_output: bool,
    ) -> Option<Fixed> {
        /// The steps that 16 bits have to spare keep a mask this much further from scores that were not seen.
        const MASK_MARGIN: f32 = 16.0;
        let whole = *reachable.ranges.get(&value)?;
        let extremes = whole.within(*needed.get(&value).unwrap_or(&Range::ALL));
        let exact = reachable.flags.contains(&value).then(|| exact_steps(&self.program.graph, value, extremes, bits));
        exact.flatten().or_else(|| {
            let mut range = self.calibrated_range(value, extremes, bits, is_output);
            if reachable.masked.contains(&value) || (whole.low <= HIGHEST_MASK && whole.low < extremes.low) {
                range.low = extremes.low - if bits > 8 { MASK_MARGIN } else { 0.0 };
            }
            Some(Fixed::covering(range, bits))
        })
    }

    fn calibrated_range(&self, value: Value, extremes: Range, bits: u8, is_output: bool) -> Range {
        let g = &self.program.graph;
        let seen = self.observations.get(value).expect("it has a range");
        match (self.settings.ranges, &seen.histogram) {
            (RangeMethod::Auto, _) if bits > 8 => {
                let possible = if let Some(Op::Unary(function)) = g.op(value) { limits(*function) } else { Range::ALL };
                let headroom = if self.joins.crowded.contains(&value) { CROWDED_HEADROOM } else { HEADROOM };
                extremes.union(extremes.times(headroom)).within(possible)
            }
            // The largest outputs are the ones that an app acts on.
            (RangeMethod::Auto, _) if is_output => extremes,
            // The histogram knows nothing of what only could have been seen.
            (method, Some(histogram)) if seen.range.contains(extremes) => histogram.range(extremes, method, bits),
            _ => extremes,
        }
    }

    fn no_range(&self, value: Value, name: &str) -> Error {
        let message = format!("`{name}` has no encoding, none can be derived, and the chip has no fp16 to hold it in");
        let finding = Finding::error(Code::CalibrationMissing, message, super::SUPPLY_DATA);
        Error::new(ErrorKind::Refused, [self.program.graph.origin(value).blame(finding)])
    }
}

/// Steps on which a flag's one, or an integer, lies exactly. A mask that is a step off is no longer equal to zero.
fn exact_steps(g: &Graph, value: Value, extremes: Range, bits: u8) -> Option<Fixed> {
    if Range::new(0.0, 1.0).contains(extremes) {
        return Some(Fixed::covering(extremes, bits));
    }
    let has_room = bits > 8 && (extremes.high - extremes.low) * HEADROOM <= f32::from(u16::MAX);
    let extremes = extremes.times(if has_room { HEADROOM } else { 1.0 });
    let scale = Fixed::covering(extremes, bits).scale().log2().ceil().exp2();
    matches!(g.op(value), Some(Op::Cast(_)))
        .then(|| Fixed::new(bits, scale, (-extremes.low.min(0.0) / scale).round() as i32))
}
