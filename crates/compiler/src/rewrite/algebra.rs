//! Small identities that remove work, and bring formulas into one form.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Slice, Span, Unary},
};
use hexlift_tensor::{DType, FP16_MAX, FP16_SMALLEST_NORMAL};

use super::Rule;
use crate::rewrite::Context;

pub(super) const RULES: &[Rule] = &[
    ("drop-neutral-operand", drop_neutral_operand),
    ("drop-cast-detour", drop_cast_detour),
    ("drop-quantized-nan-test", drop_quantized_nan_test),
    ("invert-constant", invert_constant),
    ("expand-power", expand_power),
    ("merge-constants", merge_constants),
    ("merge-bounds", merge_bounds),
    ("gather-to-slice", gather_to_slice),
    ("broadcast-late", broadcast_late),
];

/// Whether fp16 holds each of these numbers with its full precision.
fn is_normal_fp16(g: &Graph, constant: Value) -> bool {
    let numbers = g.tensor(constant).map(|tensor| tensor.without_repeats().to_f64());
    numbers.is_some_and(|it| it.iter().all(|x| *x == 0.0 || (FP16_SMALLEST_NORMAL..=FP16_MAX).contains(&x.abs())))
}

/// `x + 0`, `x * 1`, `x and true`, a choice that is always the same, and the like.
fn drop_neutral_operand(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let kept = match (g.op(value)?, g.operands(value)) {
        (Op::Binary(Binary::Add | Binary::Sub | Binary::Or), &[x, other]) if g.uniform(other)? == 0.0 => x,
        (Op::Binary(Binary::Mul | Binary::Div | Binary::Pow | Binary::And), &[x, other])
            if g.uniform(other)? == 1.0 =>
        {
            x
        }
        (Op::Select(_), &[condition, then, otherwise]) => [otherwise, then][g.uniform(condition)? as usize],
        _ => return None,
    };
    g.broadcast(kept, &g.shape(value)).ok()
}

/// A float widened and narrowed again, or a bool that went through a number.
fn drop_cast_detour(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (Op::Cast(_), &[middle]) = (g.op(value)?, g.operands(value)) else { return None };
    let (Op::Cast(_), &[x]) = (g.op(middle)?, g.operands(middle)) else { return None };
    let (from, through) = (g.dtype(x), g.dtype(middle));
    let is_exact = from == DType::Bool || (from.is_float() && through.is_float() && through.size() > from.size());
    is_exact.then(|| g.cast(x, g.dtype(value)).ok())?
}

/// No step stands for NaN.
fn drop_quantized_nan_test(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let Op::FakeQuant(_) = g.op(g.as_unary(value, Unary::IsNan)?)? else { return None };
    g.filled(DType::Bool, &g.shape(value), 0.0).ok()
}

/// `x - c` becomes `x + (-c)` and `x / c` becomes `x * (1 / c)`, which is faster and can be folded.
fn invert_constant(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (&Op::Binary(op), &[x, other]) = (g.op(value)?, g.operands(value)) else { return None };
    // `scores - 1e9 * padding` is a mask too.
    if let Some((flag, factor)) =
        g.as_with_scalar(other, Binary::Mul).filter(|it| op == Binary::Sub && it.1 >= FP16_MAX)
    {
        let negated = g.scale(flag, -factor).ok()?;
        return g.add(x, negated).ok();
    }
    let constant = g.tensor(other).filter(|it| it.dtype().is_float())?;
    match op {
        Binary::Sub => {
            let negated = g.constant(constant.map(|c| -c));
            g.add(x, negated).ok()
        }
        Binary::Div => {
            let inverted = g.constant(constant.map(f64::recip));
            is_normal_fp16(g, inverted).then(|| g.mul(x, inverted).ok())?
        }
        _ => None,
    }
}

/// Small powers become products and roots. The NPU's general power goes through a logarithm.
fn expand_power(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (x, exponent) = g.as_with_scalar(value, Binary::Pow)?;
    let positive = match exponent.abs() {
        0.5 => g.unary(Unary::Sqrt, x).ok()?,
        count @ (1.0 | 2.0 | 3.0 | 4.0) => (1..count as usize).try_fold(x, |power, _| g.mul(power, x)).ok()?,
        _ => return None,
    };
    if exponent > 0.0 {
        return Some(positive);
    }
    let one = g.scalar(x, 1.0);
    g.binary(Binary::Div, one, positive).ok()
}

/// `(x * a) * b` becomes `x * (a * b)`, and likewise for sums.
fn merge_constants(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (&Op::Binary(op @ (Binary::Add | Binary::Mul)), &[inner, b]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    let [x, a] = g.as_binary(inner, op).filter(|_| g.has_one_user(inner))?;
    let largest = g.tensor(a)?.ty().elements().max(g.tensor(b)?.ty().elements());
    let merged = g.binary(op, a, b).ok().filter(|&merged| g.ty(merged).elements() <= largest)?;
    is_normal_fp16(g, merged).then(|| g.binary(op, x, merged).ok())?
}

/// Constant bounds become one Clip, which the NPU applies inside a convolution.
fn merge_bounds(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let bounds = |value: Value| match (g.op(value)?, g.operands(value)) {
        (Op::Unary(Unary::Clip(low, high)), &[x]) => Some((x, low.0, high.0)),
        (Op::Binary(Binary::Max), _) => {
            g.as_with_scalar(value, Binary::Max).map(|(x, low)| (x, low as f32, f32::INFINITY))
        }
        (Op::Binary(Binary::Min), _) => {
            g.as_with_scalar(value, Binary::Min).map(|(x, high)| (x, f32::NEG_INFINITY, high as f32))
        }
        _ => None,
    };
    let (mut x, mut low, mut high) = bounds(value).filter(|_| g.dtype(value).is_float())?;
    if let Some((inner, inner_low, inner_high)) = bounds(x).filter(|&(_, a, b)| a.max(low) <= b.min(high)) {
        (x, low, high) = (inner, low.max(inner_low), high.min(inner_high));
    }
    // A bound beyond the far end of fp16's range would change every value, and must be refused as a constant.
    (f64::from(low) <= FP16_MAX && f64::from(high) >= -FP16_MAX).then(|| g.unary(Unary::clip(low, high), x).ok())?
}

/// Constant indices that are evenly spaced.
fn gather_to_slice(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (&Op::Gather(gather), &[x, indices]) = (g.op(value)?, g.operands(value)) else { return None };
    let indices = g.tensor(indices)?.to_i64();
    let step = indices.get(1).map_or(1, |second| second - indices[0]);
    if step <= 0 || indices.windows(2).any(|pair| pair[1] - pair[0] != step) {
        return None;
    }
    let span = Span { axis: gather.axis, start: indices[0] as usize, step: step as isize, len: indices.len() };
    let sliced = g.apply(Slice { spans: vec![span] }, &[x]).ok()?;
    g.reshape(sliced, &g.shape(value)).ok()
}

/// An elementwise operator broadcasts by itself, so it can work on operands that are not repeated.
fn broadcast_late(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let op = g.op(value).filter(|op| op.is_elementwise())?.clone();
    let operands = g.operands(value).to_vec();
    let unrepeated = |operand: Value| match (g.op(operand), g.tensor(operand)) {
        (Some(Op::Broadcast(_)), _) => g.operands(operand)[0],
        (_, Some(tensor)) => g.constant(tensor.without_repeats()),
        _ => operand,
    };
    let operands: Vec<_> = operands.into_iter().map(unrepeated).collect();
    let result = g.apply(op, &operands).ok()?;
    g.broadcast(result, &g.shape(value)).ok()
}
