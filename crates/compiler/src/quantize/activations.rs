//! Chooses the encoding of each activation.

use std::collections::{HashMap, HashSet};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Hint, Result};
use hexlift_ir::{
    Graph, InputRole, Value,
    ops::{Op, Unary},
};
use hexlift_tensor::{Encoding, Range};

use super::{
    bounds::{bounds, limits},
    groups::{is_activation, keeps_encoding, required_encoding},
    quantizer::{Chip, Overrides, Quantizer},
    ranges::{self, Reachable},
    settings::RangeMethod,
};
use crate::accuracy::HIGHEST_MASK;

/// At 16 bits a range is this much wider than what was seen. It costs one bit, and saves unseen data from clipping.
const HEADROOM: f32 = 2.0;

/// The headroom of a tensor that joins small parts to large ones, and has no bit to spare.
const JOIN_HEADROOM: f32 = 1.125;

/// What becomes of an activation that has neither an encoding nor a calibrated range.
#[derive(Clone, Copy)]
pub(super) enum MissingRange {
    Fp16,
    /// It gets 16 bits over all that it can reach, and is refused if that has no bound.
    Bounds,
    Refuse,
    /// It gets some range, for a program that is only timed.
    Nominal,
}

#[derive(Default)]
pub(super) struct Activations {
    pub encodings: HashMap<Value, Encoding>,
    /// The representatives for which there was no encoding and no data.
    pub without_range: Vec<Value>,
    /// The encodings that the joins in fp16 would have on a chip without it.
    pub unless_fp16: HashMap<Value, Encoding>,
}

/// What calibration shows of the whole graph.
struct Calibrated {
    reachable: Reachable,
    needed: HashMap<Value, Range>,
    /// The representatives of the outputs.
    outputs: HashSet<Value>,
    /// The representatives of the second factors of matrix products.
    second_factors: HashSet<Value>,
    /// The representatives of what a Softmax reads.
    scores: HashSet<Value>,
}

impl Quantizer {
    pub(super) fn activations(&self, overrides: &Overrides, chip: Chip, missing: MissingRange) -> Result<Activations> {
        let g = self.graph();
        let reachable = ranges::reachable(g, &self.setup.roles, &self.observations);
        let calibrated = Calibrated {
            needed: ranges::needed(g, &reachable.ranges, &self.observations),
            reachable,
            outputs: g
                .outputs()
                .iter()
                .filter_map(|(_, output)| self.groups.representative(*output))
                .collect(),
            second_factors: self.operand_groups(1, |op| matches!(op, Op::MatMul(_))),
            scores: self.operand_groups(0, |op| matches!(op, Op::Softmax(_))),
        };
        let mut result = Activations::default();
        let mut of_groups = HashMap::<Value, Encoding>::new();
        let mut all_bounds = HashMap::<Value, Range>::new();
        for (name, value) in self.groups.activations() {
            let own_bounds = self.bounds(value, &all_bounds);
            if let Some(range) = own_bounds {
                all_bounds.insert(value, range);
            }
            if self.groups.representative(value) != Some(value) {
                continue;
            }

            let encoding = if let Some(Op::FakeQuant(imported)) = g.op(value) {
                imported.0
            } else {
                let Some(bits) = self.width(value, overrides) else {
                    continue;
                };
                if let Some(encoding) = self.known_encoding(value, bits, &of_groups, &calibrated) {
                    encoding
                } else {
                    result.without_range.push(value);
                    match (missing, own_bounds) {
                        (MissingRange::Fp16, _) => continue,
                        (MissingRange::Bounds, Some(range)) => Encoding::covering(range, 16),
                        (MissingRange::Nominal, _) => self.nominal_encoding(value, bits, &of_groups),
                        (MissingRange::Bounds | MissingRange::Refuse, _) => {
                            return Err(self.no_range(value, name, chip));
                        }
                    }
                }
            };
            if chip.has_fp16 && self.joins.in_fp16.contains(&value) && !self.overrides.activations.contains_key(&value)
            {
                result.unless_fp16.insert(value, encoding);
            } else {
                all_bounds.insert(value, own_bounds.unwrap_or(Range::ALL).within(encoding.range()));
                of_groups.insert(value, encoding);
            }
        }
        for (_, value) in self.groups.activations() {
            if let Some(encoding) = self.of_group(value, &of_groups) {
                result.encodings.insert(value, encoding);
            }
        }
        Ok(result)
    }

    /// The representatives of one operand of each such operator.
    fn operand_groups(&self, position: usize, is_reader: impl Fn(&Op) -> bool) -> HashSet<Value> {
        let g = self.graph();
        self.groups
            .activations()
            .filter(|&(_, value)| g.op(value).is_some_and(&is_reader))
            .filter_map(|(_, reader)| self.groups.representative(g.operands(reader)[position]))
            .collect()
    }

    fn of_group(&self, value: Value, of_groups: &HashMap<Value, Encoding>) -> Option<Encoding> {
        of_groups.get(&self.groups.representative(value)?).copied()
    }

    /// The range that a value stays in for any input, given those of the values before it.
    fn bounds(&self, value: Value, earlier: &HashMap<Value, Range>) -> Option<Range> {
        let g = self.graph();
        if let Some(Op::Cast(_)) = g.op(value) {
            let source = g.selected_from(g.operands(value)[0]);
            let mut inputs = g.inputs().iter().zip(&self.setup.roles);
            if inputs.any(|((_, input), role)| *input == source && *role == InputRole::KeepMask) {
                return Some(Range::new(0.0, 1.0));
            }
        }
        bounds(g, value, |operand| earlier.get(&operand).copied())
    }

    /// The width of a group. `None` is fp16.
    fn width(&self, representative: Value, overrides: &Overrides) -> Option<u8> {
        if let Some(&bits) = overrides.activations.get(&representative) {
            return bits;
        }
        let bits = self.activation_bits(representative)?;
        Some(if self.joins.widened.contains(&representative) {
            16
        } else {
            bits
        })
    }

    /// A preset encoding, or else one that the operator implies, or else a calibrated one.
    fn known_encoding(
        &self,
        value: Value,
        bits: u8,
        of_groups: &HashMap<Value, Encoding>,
        calibrated: &Calibrated,
    ) -> Option<Encoding> {
        if let Some(Some(preset)) = self.presets.activations.get(&value) {
            return Some(preset.with_bits(bits));
        }
        self.implied_encoding(value, bits, of_groups)
            .or_else(|| self.calibrated_encoding(value, bits, calibrated))
    }

    /// An encoding that follows from the operator, or from its operands' encodings.
    fn implied_encoding(&self, value: Value, bits: u8, of_groups: &HashMap<Value, Encoding>) -> Option<Encoding> {
        let g = self.graph();
        let op = g.op(value)?;
        let operands = g.operands(value);
        if keeps_encoding(g, value)
            && let Some(table) = g.tensor(operands[0])
        {
            // All of the table counts, not only the rows that calibration met.
            return match g.quant_params(operands[0]).and_then(|params| params.encoding()) {
                Some(imported) if imported.bits.is_multiple_of(8) => Some(imported),
                _ => Some(Encoding::covering(Range::of_tensor(table), bits)),
            };
        }
        if self.observations.samples > 0 {
            return required_encoding(op, bits);
        }

        let activations = operands.iter().filter(|&&operand| is_activation(g, operand));
        let mut encodings = activations.map(|&operand| self.of_group(operand, of_groups));
        let first = encodings.next()??;
        if let Some(required) = required_encoding(op, first.bits) {
            return Some(required);
        }
        let only_copies = matches!(op, Op::Concat(_) | Op::Select(_)) || *op == Op::Unary(Unary::RELU);
        let mut constants = operands.iter().filter_map(|&operand| g.tensor(operand));
        let keeps_first = only_copies
            && encodings.all(|other| other == Some(first))
            && constants.all(|constant| first.range().contains(Range::of_tensor(constant)));
        keeps_first.then_some(first)
    }

    fn calibrated_encoding(&self, value: Value, bits: u8, calibrated: &Calibrated) -> Option<Encoding> {
        /// At 16 bits there is room to keep a mask this much further from scores that were not seen.
        const MASK_MARGIN: f32 = 16.0;
        let Calibrated {
            reachable,
            needed,
            outputs,
            second_factors,
            scores,
        } = calibrated;
        let whole = *reachable.ranges.get(&value)?;
        let extremes = whole.within(*needed.get(&value).unwrap_or(&Range::ALL));
        if reachable.flags.contains(&value)
            && let Some(exact) = exact_encoding(self.graph(), value, extremes, bits)
        {
            return Some(exact);
        }
        let mut range = self.calibrated_range(value, extremes, bits, outputs.contains(&value));
        if reachable.masked.contains(&value) || (whole.low <= HIGHEST_MASK && whole.low < extremes.low) {
            range.low = extremes.low - if bits > 8 { MASK_MARGIN } else { 0.0 };
        }
        // A Softmax would have finer scores converted, and gains nothing from them.
        if bits > 8 && scores.contains(&value) && matches!(self.graph().op(value), Some(Op::MatMul(_))) {
            range = range.union(Range::new(-0.5, 0.5));
        }
        // In 16 bits a product needs it symmetric, and a layer can write it so at no cost.
        if bits > 8 && second_factors.contains(&value) && self.graph().op(value).is_some_and(Op::has_weights) {
            return Some(Encoding::symmetric(range, bits));
        }
        Some(Encoding::covering(range, bits))
    }

    fn calibrated_range(&self, value: Value, extremes: Range, bits: u8, is_output: bool) -> Range {
        let statistics = self.observations.get(value).expect("it has a range");
        match (self.setup.settings.ranges, &statistics.histogram) {
            (RangeMethod::Auto, _) if bits > 8 => {
                let possible = match self.graph().op(value) {
                    Some(Op::Unary(function)) => limits(*function),
                    _ => Range::ALL,
                };
                let headroom = if self.joins.widened.contains(&value) {
                    JOIN_HEADROOM
                } else {
                    HEADROOM
                };
                extremes.union(extremes.times(headroom)).within(possible)
            }
            // The largest outputs are the ones that an app acts on.
            (RangeMethod::Auto, _) if is_output => extremes,
            // The histogram knows nothing of what only could have been seen.
            (method, Some(histogram)) if statistics.range.contains(extremes) => histogram.range(extremes, method, bits),
            _ => extremes,
        }
    }

    /// A range near that of the first operand, so that the requantization between them is an ordinary one.
    fn nominal_encoding(&self, value: Value, bits: u8, of_groups: &HashMap<Value, Encoding>) -> Encoding {
        let g = self.graph();
        if let Some(required) = g.op(value).and_then(|op| required_encoding(op, bits)) {
            return required;
        }
        let operand = g
            .operands(value)
            .iter()
            .find_map(|&operand| self.of_group(operand, of_groups));
        let magnitude = operand.map_or(1.0, |encoding| encoding.range().magnitude());
        Encoding::covering(Range::new(-magnitude, 1.25 * magnitude), bits)
    }

    fn no_range(&self, value: Value, name: &str, chip: Chip) -> Error {
        let file = &self.setup.file;
        let finding = if file.repeats_a_build() && (chip.has_fp16 || file.given.is_empty()) {
            let message = format!(
                "`{name}` has no encoding in `{}`, which was made for another model or with other rewrites",
                file.file
            );
            Finding::error(Code::CalibrationMissing, message, Hint::CalibrateTheRest)
        } else {
            let message =
                format!("`{name}` has no encoding, none can be derived, and the chip has no fp16 to hold it in");
            Finding::error(Code::CalibrationMissing, message, Hint::SupplyCalibration)
        };
        Error::new(ErrorKind::Refused, [self.graph().origin(value).blame(finding)])
    }
}

/// An encoding that represents a flag's one, or an integer, exactly. A mask that is one LSB off no longer equals zero.
fn exact_encoding(g: &Graph, value: Value, extremes: Range, bits: u8) -> Option<Encoding> {
    if Range::new(0.0, 1.0).contains(extremes) {
        return Some(Encoding::covering(extremes, bits));
    }
    if !matches!(g.op(value), Some(Op::Cast(_))) {
        return None;
    }
    let has_room = bits > 8 && (extremes.high - extremes.low) * HEADROOM <= f32::from(u16::MAX);
    let extremes = extremes.times(if has_room { HEADROOM } else { 1.0 });
    let scale = Encoding::covering(extremes, bits).scale.log2().ceil().exp2();
    Some(Encoding::new(
        bits,
        scale,
        (-extremes.low.min(0.0) / scale).round() as i32,
    ))
}
