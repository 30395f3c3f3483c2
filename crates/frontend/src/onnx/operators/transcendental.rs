//! The functions that the NPU lacks, in forms that neither cancel nor overflow in fp16.

use std::f64::consts::FRAC_PI_2;

use hexlift_diag::Hint;
use hexlift_ir::{
    Graph, NodeError, Result, Value,
    ops::{Binary, Unary},
};

use super::{Family, Import::One};

pub(super) const OPERATORS: Family = &[
    ("Acos", One(|g, n| asin(g, n.input(0)?).and_then(|angle| g.line(angle, -1.0, FRAC_PI_2)))),
    ("Acosh", One(|g, n| acosh(g, n.input(0)?))),
    ("Asin", One(|g, n| asin(g, n.input(0)?))),
    ("Asinh", One(|g, n| asinh(g, n.input(0)?))),
    ("Atanh", One(|g, n| atanh(g, n.input(0)?))),
    ("Cosh", One(|g, n| cosh(g, n.input(0)?))),
    ("Sinh", One(|g, n| sinh(g, n.input(0)?))),
    ("Tan", One(|g, n| tan(g, n.input(0)?))),
];

/// From here on `asinh` and `acosh` grow as the logarithm does, to within 0.0001. Squares of it still fit fp16.
const LOGARITHMIC: f32 = 64.0;

/// `2 atan(x / (1 + √((1 - x) (1 + x))))`, whose divisor is never zero.
fn asin(g: &mut Graph, x: Value) -> Result<Value> {
    let (below, above) = (g.line(x, -1.0, 1.0)?, g.plus(x, 1.0)?);
    let cosine = g.mul(below, above).and_then(|square| g.unary(Unary::Sqrt, square))?;
    let tangent = g.plus(cosine, 1.0).and_then(|divisor| g.div(x, divisor))?;
    g.unary(Unary::Atan, tangent).and_then(|half| g.scale(half, 2.0))
}

/// Near a pole the cosine has to be small and exact, so it is the sine of what is left of a right angle.
fn tan(g: &mut Graph, x: Value) -> Result<Value> {
    /// As much of π/2 as fp16 holds.
    const RIGHT_ANGLE: f64 = 1.570_312_5;
    /// Up to here, rounding the angle to fp16 changes the result by under 0.7%. Towards a pole that has no bound.
    const STEEPEST: f64 = 1.5;
    let bounded = |x: Value, bound: Binary| match (g.op(x), g.operands(x)) {
        (Some(op), &[x, limit]) if *op == bound.into() && g.uniform(limit).is_some_and(|it| it.abs() <= STEEPEST) => {
            Some(x)
        }
        _ => None,
    };
    let is_held = bounded(x, Binary::Min).and_then(|raised| bounded(raised, Binary::Max)).is_some();
    if !is_held && g.tensor(x).is_none() {
        let advice = Hint::OrRunOnCpu("Clip the angle to within ±1.5 just before it");
        return Err(NodeError::unsupported("near a pole, 16 bits cannot hold the angle closely enough", advice));
    }
    let beyond = g.unary(Unary::Abs, x).and_then(|size| g.plus(size, -RIGHT_ANGLE))?;
    let rest = g.line(beyond, -1.0, std::f64::consts::FRAC_PI_2 - RIGHT_ANGLE)?;
    let (sine, cosine) = (g.unary(Unary::Sin, x)?, g.unary(Unary::Sin, rest)?);
    g.div(sine, cosine)
}

fn cosh(g: &mut Graph, x: Value) -> Result<Value> {
    let negated = g.unary(Unary::Neg, x)?;
    let (rising, falling) = (g.unary(Unary::Exp, x)?, g.unary(Unary::Exp, negated)?);
    g.add(rising, falling).and_then(|sum| g.scale(sum, 0.5))
}

fn sinh(g: &mut Graph, x: Value) -> Result<Value> {
    let (ratio, cosh) = (g.unary(Unary::Tanh, x)?, cosh(g, x)?);
    g.mul(ratio, cosh)
}

/// `log(1 + x)`. Near zero the sum would round most of `x` away, so there it is a series.
fn log1p(g: &mut Graph, x: Value) -> Result<Value> {
    const NEAR: f32 = 0.125;
    let small = g.unary(Unary::clip(-NEAR, NEAR), x)?;
    let mut series = g.scale(small, -1.0 / 4.0)?;
    for coefficient in [1.0 / 3.0, -1.0 / 2.0, 1.0] {
        series = g.plus(series, coefficient).and_then(|sum| g.mul(sum, small))?;
    }
    let logarithm = g.plus(x, 1.0).and_then(|sum| g.unary(Unary::Log, sum))?;
    let is_near = g.unary(Unary::Abs, x).and_then(|size| g.with_scalar(Binary::Less, size, NEAR.into()))?;
    g.select(is_near, series, logarithm)
}

fn atanh(g: &mut Graph, x: Value) -> Result<Value> {
    let negated = g.unary(Unary::Neg, x)?;
    let (above, below) = (log1p(g, x)?, log1p(g, negated)?);
    g.sub(above, below).and_then(|difference| g.scale(difference, 0.5))
}

/// `log(1 + excess(x))` up to [`LOGARITHMIC`], continued by the logarithm.
fn log_like(g: &mut Graph, x: Value, excess: fn(&mut Graph, Value) -> Result<Value>) -> Result<Value> {
    let near = g.unary(Unary::clip(f32::NEG_INFINITY, LOGARITHMIC), x)?;
    let near = excess(g, near).and_then(|excess| log1p(g, excess))?;
    let far = g.unary(Unary::clip(LOGARITHMIC, f32::INFINITY), x)?;
    let far = g.scale(far, LOGARITHMIC.recip().into()).and_then(|ratio| g.unary(Unary::Log, ratio))?;
    g.add(near, far)
}

fn asinh(g: &mut Graph, x: Value) -> Result<Value> {
    let (sign, size) = (g.unary(Unary::Sign, x)?, g.unary(Unary::Abs, x)?);
    let size = log_like(g, size, |g, x| {
        let square = g.mul(x, x)?;
        let root = g.plus(square, 1.0).and_then(|sum| g.unary(Unary::Sqrt, sum))?;
        let root_less_one = g.plus(root, 1.0).and_then(|divisor| g.div(square, divisor))?;
        g.add(x, root_less_one)
    })?;
    g.mul(size, sign)
}

fn acosh(g: &mut Graph, x: Value) -> Result<Value> {
    log_like(g, x, |g, x| {
        let (below, above) = (g.plus(x, -1.0)?, g.plus(x, 1.0)?);
        let root = g.mul(below, above).and_then(|square| g.unary(Unary::Sqrt, square))?;
        g.add(below, root)
    })
}
