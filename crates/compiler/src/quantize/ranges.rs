//! The range of each tensor: what it can hold, and how much of that matters to its users.

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    Graph, InputRole, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::Range;

use super::{
    bounds::{bounds, limits},
    observe::{Observations, with_moderate_mask},
};
use crate::accuracy::HIGHEST_MASK;

pub(crate) struct Reachable {
    pub ranges: HashMap<Value, Range>,
    /// The values that are made of integers, bools and masks by no more than plain arithmetic.
    pub flags: HashSet<Value>,
    /// The values that are very negative where a flag says so.
    pub masked: HashSet<Value>,
}

/// What a flag switches on counts as a mask from here down. Models use anything from -50 to minus infinity.
const WEAKEST_MASK: f32 = -30.0;

/// What calibration saw, widened to what a mask can be, whether or not a sample had padding.
pub(crate) fn reachable(g: &Graph, roles: &[InputRole], observations: &Observations) -> Reachable {
    let roles: HashMap<Value, InputRole> =
        g.inputs().iter().map(|(_, input)| *input).zip(roles.iter().copied()).collect();
    let (mut ranges, mut flags, mut masked) = (HashMap::<Value, Range>::new(), HashSet::new(), HashSet::new());
    for (value, _) in g.live() {
        let Some(mut range) = observations.get(value).map(|statistics| statistics.range) else { continue };
        let (operands, bounded) = (g.operands(value), || bounds(g, value, |it| ranges.get(&it).copied()));
        let is_simple =
            g.op(value).is_some_and(|op| op.is_elementwise() || op.only_selects() || matches!(op, Op::Concat(_)));
        let is_table = matches!(g.op(value), Some(Op::Gather(_))) && g.tensor(operands[0]).is_some();
        let is_flag = match roles.get(&value) {
            Some(InputRole::AdditiveMask) => Some(Range::new(2.0 * HIGHEST_MASK, 0.0)),
            Some(InputRole::KeepMask) => Some(Range::new(0.0, 1.0)),
            _ if !g.dtype(value).is_float() => Some(Range::new(0.0, 1.0)),
            _ if is_simple && !is_table && operands.iter().all(|it| flags.contains(it) || g.tensor(*it).is_some()) => {
                bounded()
            }
            _ => None,
        };
        let is_choice = matches!(g.op(value), Some(Op::Select(_)));
        let constant = |it: &Value| {
            g.tensor(*it).filter(|_| is_simple && !is_table && g.dtype(*it).is_float()).map(Range::of_tensor)
        };
        let limit = if is_choice { WEAKEST_MASK } else { HIGHEST_MASK };
        let is_mask = |it: &Value| masked.contains(it) || constant(it).is_some_and(|it| it.low <= limit);
        // No sample need have taken a branch.
        range = operands.iter().filter(|_| is_choice).filter_map(constant).fold(range, Range::union);
        if let Some(possible) = is_flag {
            range = range.union(possible);
            flags.insert(value);
        } else if is_simple && operands.iter().any(is_mask) {
            range.low = bounded().map_or(range.low, |it| it.low.min(range.low));
        }
        range = with_moderate_mask(range);
        let holds_mask = is_flag.is_some() || (is_simple && operands.iter().any(is_mask));
        if range.low <= WEAKEST_MASK && g.dtype(value).is_float() && holds_mask {
            masked.insert(value);
        }
        ranges.insert(value, range);
    }
    Reachable { ranges, flags, masked }
}

/// For each value, a range beyond which it makes no difference to any user how far it lies. This is what keeps a
/// mask from taking up nearly all the range of the scores that it is added to.
pub(crate) fn needed(g: &Graph, ranges: &HashMap<Value, Range>, observations: &Observations) -> HashMap<Value, Range> {
    let mut needs: HashMap<Value, Range> = g.outputs().iter().map(|(_, output)| (*output, Range::ALL)).collect();
    let from = |low: f32| Range::new(low, f32::INFINITY);
    for (value, _) in g.live().into_iter().rev() {
        let (Some(op), Some(&asked), operands) = (g.op(value), needs.get(&value), g.operands(value)) else { continue };
        for (index, &operand) in operands.iter().enumerate().filter(|(_, it)| g.tensor(**it).is_none()) {
            let other = || operands[1 - index];
            let of_other = || {
                g.tensor(other()).map(Range::of_tensor).or_else(|| ranges.get(&other()).copied()).unwrap_or(Range::ALL)
            };
            let need = match op {
                Op::Softmax(softmax) if !softmax.log => {
                    // All the masked scores of a row together must weigh less than one LSB of the result.
                    const DEPTH: f32 = 9.0;
                    let peak = observations.get(value).map(|it| it.lowest_peak).filter(|it| it.is_finite());
                    from(peak.unwrap_or(0.0) - DEPTH - (g.ty(value).shape[softmax.axis] as f32).ln())
                }
                Op::Unary(clip @ Unary::Clip(..)) => asked.within(limits(*clip)),
                Op::Unary(Unary::Exp) => from(ranges.get(&operand).map_or(0.0, |it| it.high.min(0.0)) - 16.0),
                Op::Unary(Unary::Gelu | Unary::GeluTanh) => from(-5.0),
                Op::Unary(Unary::HardSwish) => from(-3.0),
                Op::Unary(Unary::Sigmoid) => Range::new(-12.0, 12.0),
                Op::Unary(Unary::Tanh) => Range::new(-6.0, 6.0),
                Op::Binary(Binary::Add) if asked != Range::ALL => {
                    Range::new(asked.low - of_other().high, asked.high - of_other().low)
                }
                Op::Binary(Binary::Mul) => {
                    g.uniform(other()).filter(|&it| it != 0.0).map_or(Range::ALL, |it| asked.times(it.recip() as f32))
                }
                Op::Binary(Binary::Max) => asked.within(from(of_other().low)),
                Op::Binary(Binary::Min) => asked.within(Range::new(f32::NEG_INFINITY, of_other().high)),
                Op::Concat(_) | Op::Select(_) => asked,
                _ if op.only_selects() => asked,
                _ => Range::ALL,
            };
            needs.entry(operand).and_modify(|known| *known = known.union(need)).or_insert(need);
        }
    }
    needs
}
