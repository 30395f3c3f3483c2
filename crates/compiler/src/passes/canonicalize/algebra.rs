//! Small identities that remove work, and bring formulas into one form.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Slice, Span, Unary},
};
use hexlift_tensor::{DType, FP16_MAX, FP16_SMALLEST_NORMAL};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

/// Whether fp16 holds each of these numbers with its full precision.
fn is_normal_fp16(g: &Graph, constant: Value) -> bool {
    let is_normal = |number: f64| number == 0.0 || (FP16_SMALLEST_NORMAL..=FP16_MAX).contains(&number.abs());
    g.tensor(constant)
        .is_some_and(|tensor| tensor.without_repeats().to_f64().into_iter().all(is_normal))
}

/// `x + 0`, `x * 1`, `x and true`, a Select that always picks the same, and the like.
pub(crate) fn drop_neutral_operand(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let kept = match (g.op(value).ok_or(NoMatch)?, g.operands(value)) {
        (Op::Binary(Binary::Add | Binary::Sub | Binary::Or), &[x, other]) if g.uniform(other) == Some(0.0) => x,
        (Op::Binary(Binary::Mul | Binary::Div | Binary::Pow | Binary::And), &[x, other])
            if g.uniform(other) == Some(1.0) =>
        {
            x
        }
        (Op::Select(_), &[condition, then, otherwise]) => {
            [otherwise, then][g.uniform(condition).ok_or(NoMatch)? as usize]
        }
        _ => return Err(NoMatch),
    };
    Ok(g.broadcast(kept, &g.shape(value))?)
}

/// A float widened and narrowed again, or a bool that went through a number.
pub(crate) fn drop_cast_detour(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Cast(_)), &[middle]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let (Some(Op::Cast(_)), &[x]) = (g.op(middle), g.operands(middle)) else {
        return Err(NoMatch);
    };
    let from = g.dtype(x);
    let through = g.dtype(middle);
    let is_exact = from == DType::Bool || (from.is_float() && through.is_float() && through.size() > from.size());
    require(is_exact)?;
    Ok(g.cast(x, g.dtype(value))?)
}

/// A quantized value cannot be NaN.
pub(crate) fn drop_quantized_nan_test(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let x = g.as_unary(value, Unary::IsNan).ok_or(NoMatch)?;
    require(matches!(g.op(x), Some(Op::FakeQuant(_))))?;
    Ok(g.filled(DType::Bool, &g.shape(value), 0.0)?)
}

/// `x - c` becomes `x + (-c)` and `x / c` becomes `x * (1 / c)`, which is faster and can be folded.
pub(crate) fn invert_constant(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(op)), &[x, other]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    // `scores - 1e9 * padding` is a mask too.
    if op == Binary::Sub
        && let Some((flag, factor)) = g.as_with_scalar(other, Binary::Mul)
        && factor >= FP16_MAX
    {
        let negated = g.scale(flag, -factor)?;
        return Ok(g.add(x, negated)?);
    }
    let constant = g
        .tensor(other)
        .filter(|tensor| tensor.dtype().is_float())
        .ok_or(NoMatch)?;
    match op {
        Binary::Sub => {
            let negated = g.constant(constant.map(|c| -c));
            Ok(g.add(x, negated)?)
        }
        Binary::Div => {
            let inverted = g.constant(constant.map(f64::recip));
            require(is_normal_fp16(g, inverted))?;
            Ok(g.mul(x, inverted)?)
        }
        _ => Err(NoMatch),
    }
}

/// Small powers become products and roots. The NPU's general power goes through a logarithm.
pub(crate) fn expand_power(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (x, exponent) = g.as_with_scalar(value, Binary::Pow).ok_or(NoMatch)?;
    let positive = match exponent.abs() {
        0.5 => g.unary(Unary::Sqrt, x)?,
        count @ (1.0 | 2.0 | 3.0 | 4.0) => (1..count as usize).try_fold(x, |power, _| g.mul(power, x))?,
        _ => return Err(NoMatch),
    };
    if exponent > 0.0 {
        return Ok(positive);
    }
    let one = g.scalar(x, 1.0);
    Ok(g.binary(Binary::Div, one, positive)?)
}

/// `(x * a) * b` becomes `x * (a * b)`, and likewise for sums.
pub(crate) fn merge_constants(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(op @ (Binary::Add | Binary::Mul))), &[inner, b]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let [x, a] = g.as_binary(inner, op).ok_or(NoMatch)?;
    require(g.has_one_user(inner))?;
    require(g.tensor(a).is_some() && g.tensor(b).is_some())?;
    let largest = g.ty(a).elements().max(g.ty(b).elements());
    let merged = g.binary(op, a, b)?;
    require(g.ty(merged).elements() <= largest)?;
    require(is_normal_fp16(g, merged))?;
    Ok(g.binary(op, x, merged)?)
}

/// Constant bounds become one Clip, which the NPU applies inside a convolution.
pub(crate) fn merge_bounds(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let bounds = |value: Value| match (g.op(value)?, g.operands(value)) {
        (Op::Unary(Unary::Clip(low, high)), &[x]) => Some((x, low.0, high.0)),
        (Op::Binary(Binary::Max), _) => g
            .as_with_scalar(value, Binary::Max)
            .map(|(x, low)| (x, low as f32, f32::INFINITY)),
        (Op::Binary(Binary::Min), _) => g
            .as_with_scalar(value, Binary::Min)
            .map(|(x, high)| (x, f32::NEG_INFINITY, high as f32)),
        _ => None,
    };
    let (mut x, mut low, mut high) = bounds(value).ok_or(NoMatch)?;
    require(g.dtype(value).is_float())?;
    if let Some((inner, inner_low, inner_high)) = bounds(x).filter(|&(_, a, b)| a.max(low) <= b.min(high)) {
        (x, low, high) = (inner, low.max(inner_low), high.min(inner_high));
    }
    // A bound beyond the far end of fp16's range would change every value, and must be refused as a constant.
    require(f64::from(low) <= FP16_MAX && f64::from(high) >= -FP16_MAX)?;
    Ok(g.unary(Unary::clip(low, high), x)?)
}

/// Constant indices that are evenly spaced.
pub(crate) fn gather_to_slice(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Gather(gather)), &[x, indices]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let indices = g.tensor(indices).ok_or(NoMatch)?.to_i64();
    let step = indices.get(1).map_or(1, |second| second - indices[0]);
    if step <= 0 || indices.windows(2).any(|pair| pair[1] - pair[0] != step) {
        return Err(NoMatch);
    }
    let span = Span {
        axis: gather.axis,
        start: indices[0] as usize,
        step: step as isize,
        len: indices.len(),
    };
    let sliced = g.apply(Slice { spans: vec![span] }, &[x])?;
    Ok(g.reshape(sliced, &g.shape(value))?)
}

/// An elementwise operator broadcasts by itself, so it can work on operands that are not repeated.
pub(crate) fn broadcast_late(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).filter(|op| op.is_elementwise()).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let unbroadcast = |operand: Value| match (g.op(operand), g.tensor(operand)) {
        (Some(Op::Broadcast(_)), _) => g.operands(operand)[0],
        (_, Some(tensor)) => g.constant(tensor.without_repeats()),
        _ => operand,
    };
    let operands: Vec<_> = operands.into_iter().map(unbroadcast).collect();
    let result = g.apply(op, &operands)?;
    Ok(g.broadcast(result, &g.shape(value))?)
}
