//! Guards operators that the NPU has, but silently gets wrong for some values.
//!
//! Each comment says what Qualcomm's emulator was seen to do, with QAIRT 2.51. A guard keeps the operator that it
//! guards, so these rules run once.

use std::f64::consts::TAU;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Cast, Concat, Op, Reduction, Unary},
};
use hexlift_tensor::FP16_MAX;

use super::{Required, guard_shapes::unreshaped};
use crate::rewrite::Context;

pub(super) const RULES: &[Required] = &[
    ("guard-domain", guard_domain),
    ("guard-angle", guard_angle),
    ("guard-fused-activation", guard_fused_activation),
    ("guard-length", guard_length),
    ("guard-division", guard_division),
    ("guard-power", guard_power),
    ("guard-truncation", guard_truncation),
    ("guard-framed-concat", guard_framed_concat),
];

/// Below this, `exp` is zero in fp16.
const LOWEST_EXPONENT: f32 = -20.0;
/// The smallest fp16 number above zero.
const TINIEST: f32 = 5.960_464_5e-8;

pub(super) fn may_be_fp16(g: &Graph, cx: &Context, value: Value) -> bool {
    let is_quantized =
        |&operand: &Value| g.tensor(operand).is_some() || matches!(g.op(operand), Some(Op::FakeQuant(_)));
    g.dtype(value).is_float() && cx.fixed_point_bits().is_none() && !g.operands(value).iter().all(is_quantized)
}

/// Holds an argument where the function works. Beyond these bounds its result no longer changes in fp16.
fn guard_domain(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Unary(function), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let domain = match function {
        _ if !may_be_fp16(g, cx, value) => return None,
        // It gives -131008 below -88.
        Unary::Exp => Unary::clip(LOWEST_EXPONENT, 12.0),
        // It gives -7.6 for zero, which is also what a tiny number becomes in fp16.
        Unary::Log => Unary::clip(TINIEST, f32::INFINITY),
        // It gives -131008 beyond ±32768.
        Unary::Atan => Unary::clip(-30_000.0, 30_000.0),
        _ => return None,
    };
    Some(g.unary(domain, x).and_then(|held| g.unary(function, held)))
}

/// Its error grows with the angle, to 20% at 100. So whole turns are taken off first, in parts whose multiples are exact.
fn guard_angle(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const PARTS: [f64; 4] = [6.0, 0.25, 0.031_25, TAU - 6.281_25];
    let (&Op::Unary(function @ (Unary::Cos | Unary::Sin)), &[x]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    if !may_be_fp16(g, cx, value) {
        return None;
    }
    let mut reduced = || {
        let turns = g.scale(x, TAU.recip()).and_then(|turns| g.unary(Unary::Round, turns))?;
        let mut rest = x;
        for part in PARTS {
            rest = g.scale(turns, -part).and_then(|whole| g.add(rest, whole))?;
        }
        g.unary(function, rest)
    };
    Some(reduced())
}

/// After a layer, or a sum or scaling that it can make one of, it takes Tanh from a coarse table and is up to 3.5% low.
/// A clip that changes nothing parts them.
fn guard_fused_activation(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const SATURATED: f32 = 10.0;
    let x = g.as_unary(value, Unary::Tanh).filter(|_| may_be_fp16(g, cx, value))?;
    let source = g.selected_from(x);
    let multiplies_live = g.as_binary(source, Binary::Mul).is_some_and(|[_, factor]| g.tensor(factor).is_none());
    g.op(source).filter(|op| !multiplies_live && !matches!(op, Op::Unary(Unary::Clip(..))))?;
    Some(g.unary(Unary::clip(-SATURATED, SATURATED), x).and_then(|held| g.unary(Unary::Tanh, held)))
}

/// A square overflows from 256 on and vanishes below 0.0002, where the root of their sum is still far within range. So
/// the terms are measured against the largest.
fn guard_length(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    /// The reciprocals of both are normal fp16 numbers.
    const UNITS: [f32; 2] = [1e-4, 16_000.0];
    let radicand = g.as_unary(value, Unary::Sqrt).filter(|_| may_be_fp16(g, cx, value))?;
    let with_epsilon = g.as_with_scalar(radicand, Binary::Add).filter(|(_, it)| (0.0..=1.0).contains(it));
    let (sum, epsilon) = with_epsilon.unwrap_or((radicand, 0.0));
    let total = g.selected_from(sum);
    let (Op::Reduce(reduce), &[squares]) = (g.op(total)?.clone(), g.operands(total)) else { return None };
    let [x, _] = g.as_binary(unreshaped(g, squares).unwrap_or(squares), Binary::Mul).filter(|[a, b]| a == b)?;
    let is_same_order = sum == total || (matches!(g.op(sum)?, Op::Reshape(_)) && g.operands(sum) == [total]);
    if !is_same_order || g.ty(sum) != g.ty(value) || !matches!(reduce.kind, Reduction::Mean | Reduction::Sum) {
        return None;
    }
    let mut guarded = || {
        let x = g.reshape(x, &g.shape(squares))?;
        let largest = g.unary(Unary::Abs, x).and_then(|sizes| g.reduce(Reduction::Max, sizes, &reduce.axes))?;
        let count = if reduce.kind == Reduction::Sum { g.ty(x).elements() / g.ty(total).elements() } else { 1 };
        let floor = (epsilon / count as f64).sqrt();
        let unit = g.unary(Unary::clip(UNITS[0].max(floor as f32), UNITS[1]), largest)?;
        let shares = g.div(x, unit)?;
        // Unlike their sum, their mean cannot overflow.
        let mut mean = g.mul(shares, shares).and_then(|squares| g.reduce(Reduction::Mean, squares, &reduce.axes))?;
        if epsilon > 0.0 {
            let floor = g.scalar(unit, floor);
            let share = g.div(floor, unit)?;
            mean = g.mul(share, share).and_then(|square| g.add(mean, square))?;
        }
        let root = g.unary(Unary::Sqrt, mean).and_then(|root| g.scale(root, (count as f64).sqrt()))?;
        g.mul(root, unit).and_then(|length| g.reshape(length, &g.shape(value)))
    };
    Some(guarded())
}

/// It gives zero for any divisor above 16384, whose reciprocal is subnormal. Such a divisor is scaled down first.
fn guard_division(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const LARGE: f64 = 16_000.0;
    let [x, divisor] = g.as_binary(value, Binary::Div).filter(|_| may_be_fp16(g, cx, value))?;
    let is_small = matches!(g.op(divisor), Some(Op::Unary(Unary::Sqrt | Unary::Sigmoid | Unary::Tanh)));
    // A constant beyond fp16 is left as it is, to be refused.
    let needs_nothing =
        g.tensor(divisor).is_some_and(|it| !(LARGE..=FP16_MAX).contains(&it.largest_magnitude().into()));
    if is_small || needs_nothing {
        return None;
    }
    let mut scaled = || {
        let magnitude = g.unary(Unary::Abs, divisor)?;
        let (is_large, eighth, one) =
            (g.with_scalar(Binary::Greater, magnitude, LARGE)?, g.scalar(x, 0.125), g.scalar(x, 1.0));
        let factor = g.select(is_large, eighth, one)?;
        let (x, divisor) = (g.mul(x, factor)?, g.mul(divisor, factor)?);
        g.binary(Binary::Div, x, divisor)
    };
    Some(scaled())
}

/// It gives zero for `0⁰`, and 131008 for a result below `2⁻¹²⁶`. A small constant exponent meets neither.
fn guard_power(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let [base, exponent] = g.as_binary(value, Binary::Pow).filter(|_| may_be_fp16(g, cx, value))?;
    if g.uniform(exponent).is_some_and(|it| it != 0.0 && it.abs() <= 5.0) {
        return None;
    }
    let mut guarded = || {
        let magnitude = g.unary(Unary::Abs, base)?;
        let held = g.unary(Unary::clip(TINIEST, f32::INFINITY), magnitude)?;
        let logarithm = g.unary(Unary::Log, held).and_then(|logarithm| g.mul(logarithm, exponent))?;
        let (vanishes, is_one) = (
            g.with_scalar(Binary::Less, logarithm, LOWEST_EXPONENT.into())?,
            g.with_scalar(Binary::Equal, exponent, 0.0)?,
        );
        let (zero, one) = (g.scalar(value, 0.0), g.scalar(value, 1.0));
        g.select(vanishes, zero, value).and_then(|power| g.select(is_one, one, power))
    };
    Some(guarded())
}

/// Whether a float is known, within this many steps back, to hold whole numbers. In fixed point they are only nearly
/// whole, and must be rounded to the nearest.
fn is_whole(g: &Graph, x: Value, steps: usize) -> bool {
    let all = |operands: &[Value]| steps > 0 && operands.iter().all(|&it| is_whole(g, it, steps - 1));
    match (g.op(x), g.operands(x)) {
        (None, _) => g.uniform(x).is_some_and(|number| number.fract() == 0.0),
        (Some(Op::FakeQuant(steps)), _) => steps.0.scale == 1.0,
        (Some(Op::Unary(Unary::Ceil | Unary::Floor | Unary::Round)), _) => true,
        (Some(Op::Unary(Unary::Clip(low, high))), x) => [low, high].iter().all(|it| it.0.floor() == it.0) && all(x),
        (Some(Op::Binary(Binary::Add | Binary::Mul | Binary::Sub) | Op::Unary(Unary::Abs)), operands) => all(operands),
        (Some(op), operands) => op.only_selects() && all(&operands[..1]),
    }
}

/// It may round a float that is cast to an integer, where ONNX truncates.
fn guard_truncation(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Cast(Cast(to)), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    if !g.dtype(x).is_float() || !to.is_integer() || is_whole(g, x, 8) {
        return None;
    }
    let mut truncated = || {
        let (magnitude, sign) = (g.unary(Unary::Abs, x)?, g.unary(Unary::Sign, x)?);
        let whole = g.unary(Unary::Floor, magnitude).and_then(|floor| g.mul(floor, sign))?;
        g.cast(whole, to)
    };
    Some(truncated())
}

/// A sum can misread a concatenation that has constants at both ends. So one end is joined first.
fn guard_framed_concat(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Concat(Concat { axis }), &[first, ref middle @ .., last]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    if middle.is_empty() || g.tensor(first).is_none() || g.tensor(last).is_none() {
        return None;
    }
    let rest = [middle, &[last]].concat();
    Some(g.concat(&rest, axis).and_then(|rest| g.concat(&[first, rest], axis)))
}
