//! The functions that the NPU lacks, in forms that neither cancel nor overflow in fp16.

use std::f64::consts::FRAC_PI_2;

use hexlift_diag::Hint;

use crate::{
    error::{NodeError, Result},
    graph::Graph,
    ops::{Binary, Unary},
    value::Value,
};

/// From here on `asinh` and `acosh` grow as the logarithm does, to within 0.0001. Squares of it still fit fp16.
const LOGARITHMIC: f32 = 64.0;

/// The arccosine.
pub fn acos(g: &mut Graph, x: Value) -> Result<Value> {
    let angle = asin(g, x)?;
    g.affine(angle, -1.0, FRAC_PI_2)
}

/// The arcsine, as `2 atan(x / (1 + √((1 - x) (1 + x))))`, whose divisor is never zero.
pub fn asin(g: &mut Graph, x: Value) -> Result<Value> {
    let below = g.affine(x, -1.0, 1.0)?;
    let above = g.plus(x, 1.0)?;
    let square = g.mul(below, above)?;
    let cosine = g.unary(Unary::Sqrt, square)?;
    let divisor = g.plus(cosine, 1.0)?;
    let tangent = g.div(x, divisor)?;
    let half = g.unary(Unary::Atan, tangent)?;
    g.scale(half, 2.0)
}

/// The tangent of a constant, or of an angle that was just clipped to within ±1.5.
pub fn tan(g: &mut Graph, x: Value) -> Result<Value> {
    /// As much of π/2 as fp16 holds.
    const RIGHT_ANGLE: f64 = 1.570_312_5;
    /// Up to here, rounding the angle to fp16 changes the result by under 0.7%. Towards a pole that has no bound.
    const STEEPEST: f64 = 1.5;
    let bounded = |x: Value, bound: Binary| match (g.op(x), g.operands(x)) {
        (Some(op), &[x, limit])
            if *op == bound.into() && g.uniform(limit).is_some_and(|limit| limit.abs() <= STEEPEST) =>
        {
            Some(x)
        }
        _ => None,
    };
    let is_clipped = bounded(x, Binary::Min)
        .and_then(|raised| bounded(raised, Binary::Max))
        .is_some();
    if !is_clipped && g.tensor(x).is_none() {
        let advice = Hint::OrRunOnCpu("Clip the angle to within ±1.5 just before it");
        return Err(NodeError::unsupported(
            "near a pole, 16 bits cannot hold the angle closely enough",
            advice,
        ));
    }
    // Near a pole the cosine has to be small and exact, so it is the sine of what is left of a right angle.
    let size = g.unary(Unary::Abs, x)?;
    let beyond = g.plus(size, -RIGHT_ANGLE)?;
    let rest = g.affine(beyond, -1.0, FRAC_PI_2 - RIGHT_ANGLE)?;
    let sine = g.unary(Unary::Sin, x)?;
    let cosine = g.unary(Unary::Sin, rest)?;
    g.div(sine, cosine)
}

/// The hyperbolic cosine.
pub fn cosh(g: &mut Graph, x: Value) -> Result<Value> {
    let negated = g.unary(Unary::Neg, x)?;
    let rising = g.unary(Unary::Exp, x)?;
    let falling = g.unary(Unary::Exp, negated)?;
    let sum = g.add(rising, falling)?;
    g.scale(sum, 0.5)
}

/// The hyperbolic sine.
pub fn sinh(g: &mut Graph, x: Value) -> Result<Value> {
    let ratio = g.unary(Unary::Tanh, x)?;
    let cosh = cosh(g, x)?;
    g.mul(ratio, cosh)
}

/// `log(1 + x)`. Near zero the sum would round most of `x` away, so there it is a series.
fn log1p(g: &mut Graph, x: Value) -> Result<Value> {
    const NEAR: f32 = 0.125;
    let small = g.unary(Unary::clip(-NEAR, NEAR), x)?;
    let mut series = g.scale(small, -1.0 / 4.0)?;
    for coefficient in [1.0 / 3.0, -1.0 / 2.0, 1.0] {
        let sum = g.plus(series, coefficient)?;
        series = g.mul(sum, small)?;
    }
    let sum = g.plus(x, 1.0)?;
    let logarithm = g.unary(Unary::Log, sum)?;
    let size = g.unary(Unary::Abs, x)?;
    let is_near = g.with_scalar(Binary::Less, size, NEAR.into())?;
    g.select(is_near, series, logarithm)
}

/// The inverse hyperbolic tangent.
pub fn atanh(g: &mut Graph, x: Value) -> Result<Value> {
    let negated = g.unary(Unary::Neg, x)?;
    let above = log1p(g, x)?;
    let below = log1p(g, negated)?;
    let difference = g.sub(above, below)?;
    g.scale(difference, 0.5)
}

/// `log(1 + excess(x))` up to [`LOGARITHMIC`], continued by the logarithm.
fn log_like(g: &mut Graph, x: Value, excess: fn(&mut Graph, Value) -> Result<Value>) -> Result<Value> {
    let near = g.unary(Unary::clip(f32::NEG_INFINITY, LOGARITHMIC), x)?;
    let excess = excess(g, near)?;
    let near = log1p(g, excess)?;
    let far = g.unary(Unary::clip(LOGARITHMIC, f32::INFINITY), x)?;
    let ratio = g.scale(far, LOGARITHMIC.recip().into())?;
    let far = g.unary(Unary::Log, ratio)?;
    g.add(near, far)
}

/// The inverse hyperbolic sine.
pub fn asinh(g: &mut Graph, x: Value) -> Result<Value> {
    let sign = g.unary(Unary::Sign, x)?;
    let size = g.unary(Unary::Abs, x)?;
    let size = log_like(g, size, |g, x| {
        let square = g.mul(x, x)?;
        let sum = g.plus(square, 1.0)?;
        let root = g.unary(Unary::Sqrt, sum)?;
        let divisor = g.plus(root, 1.0)?;
        let root_less_one = g.div(square, divisor)?;
        g.add(x, root_less_one)
    })?;
    g.mul(size, sign)
}

/// The inverse hyperbolic cosine.
pub fn acosh(g: &mut Graph, x: Value) -> Result<Value> {
    log_like(g, x, |g, x| {
        let below = g.plus(x, -1.0)?;
        let above = g.plus(x, 1.0)?;
        let square = g.mul(below, above)?;
        let root = g.unary(Unary::Sqrt, square)?;
        g.add(below, root)
    })
}
