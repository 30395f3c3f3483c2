//! Tells from the graph which tensors may hold an attention mask. A number that is merely very negative is none.

use std::collections::HashSet;

use hexlift_ir::{
    Graph, InputRole, Value,
    ops::{Binary, Op, Unary},
    roles::input_roles,
};
use hexlift_tensor::Range;

/// A masked score is at or below this.
pub(crate) const HIGHEST_MASK: f32 = -5_000.0;

/// The values in which a flag, a mask input or a constant mask can make some elements very negative.
pub(super) fn masked_values(g: &Graph) -> HashSet<Value> {
    let mut flags = HashSet::new();
    let mut masked = HashSet::new();
    for ((_, input), role) in g.inputs().iter().zip(input_roles(g)) {
        if matches!(role, InputRole::AdditiveMask | InputRole::KeepMask) {
            flags.insert(*input);
            masked.insert(*input);
        }
    }
    for (value, _) in g.live() {
        let Some(op) = g.op(value) else { continue };
        let operands = g.operands(value);
        let is_flag = |operand: &Value| flags.contains(operand) || !g.dtype(*operand).is_float();
        let is_fill = |operand: &Value| g.uniform(*operand).is_some_and(|fill| fill <= HIGHEST_MASK.into());
        let makes_mask = match op {
            Op::Select(_) | Op::Concat(_) => operands.iter().any(is_fill),
            Op::Binary(Binary::Mul) => {
                let is_large = g
                    .uniform(operands[1])
                    .is_some_and(|factor| -factor.abs() <= HIGHEST_MASK.into());
                is_flag(&operands[0]) && is_large
            }
            _ => false,
        };
        let holds_mask = |operand: &Value| masked.contains(operand) || is_constant_mask(g, *operand);
        if makes_mask || (passes_mask(op) && operands.iter().any(holds_mask)) {
            masked.insert(value);
        }
        let is_simple = op.is_elementwise() || op.only_selects();
        if is_simple
            && operands
                .iter()
                .all(|operand| is_flag(operand) || g.uniform(*operand).is_some())
        {
            flags.insert(value);
        }
    }
    masked
}

fn passes_mask(op: &Op) -> bool {
    match op {
        Op::Binary(binary) => matches!(
            binary,
            Binary::Add | Binary::Sub | Binary::Mul | Binary::Max | Binary::Min
        ),
        Op::Softmax(softmax) => softmax.log,
        Op::Cast(_) | Op::Concat(_) | Op::Pad(_) | Op::FakeQuant(_) | Op::Select(_) | Op::Unary(Unary::Clip(..)) => {
            true
        }
        _ => op.only_selects(),
    }
}

/// A causal mask holds only zeros and one very negative number.
fn is_constant_mask(g: &Graph, value: Value) -> bool {
    let Some(constant) = g.tensor(value).filter(|tensor| tensor.dtype().is_float()) else {
        return false;
    };
    let Range { low, high } = Range::of_tensor(constant);
    low <= HIGHEST_MASK
        && high == 0.0
        && constant
            .without_repeats()
            .floats()
            .iter()
            .all(|&x| x == low || x == 0.0)
}

/// Sets to zero the elements that are masked on both sides, since a mask's size would hide any error in the rest.
/// Returns whether each was.
pub(super) fn clear_masked(actual: &mut [f32], expected: &mut [f32]) -> Vec<bool> {
    /// A mask lies at least this many times further out than all else.
    const GAP: f32 = 8.0;
    /// The NPU's form of a mask is no lower than about this.
    const LOWEST_HELD: f32 = -50_000.0;
    let largest_other = expected
        .iter()
        .filter(|&&x| x > HIGHEST_MASK)
        .map(|x| x.abs())
        .reduce(f32::max);
    let stands_apart = largest_other.is_some_and(|largest| GAP * largest <= -HIGHEST_MASK);
    let clear = |(actual, expected): (&mut f32, &mut f32)| {
        let is_kept = match *expected {
            ..=LOWEST_HELD => *actual <= HIGHEST_MASK,
            ..=HIGHEST_MASK => (*actual / *expected - 1.0).abs() <= 0.02,
            _ => false,
        };
        if stands_apart && is_kept {
            (*actual, *expected) = (0.0, 0.0);
        }
        stands_apart && is_kept
    };
    actual.iter_mut().zip(expected).map(clear).collect()
}
