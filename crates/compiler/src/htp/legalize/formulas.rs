//! Operators written out in simpler ones, for the errata's workarounds and for the remedies.

use std::f64::consts::TAU;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{ArgMinMax, Binary, Reduction, Unary},
};
use hexlift_tensor::DType;

use crate::rewrite::{Outcome, require};

/// The turns are taken off in parts whose multiples are exact.
pub(crate) fn without_whole_turns(g: &mut Graph, angle: Value) -> Result<Value> {
    const PARTS: [f64; 4] = [6.0, 0.25, 0.031_25, TAU - 6.281_25];
    let turns = g.scale(angle, TAU.recip())?;
    let turns = g.unary(Unary::Round, turns)?;
    let mut rest = angle;
    for part in PARTS {
        rest = g.scale(turns, -part).and_then(|whole| g.add(rest, whole))?;
    }
    Ok(rest)
}

/// A Cast of a float to an integer that leaves the NPU nothing to round.
pub(crate) fn truncate(g: &mut Graph, x: Value, to: DType) -> Result<Value> {
    let magnitude = g.unary(Unary::Abs, x)?;
    let sign = g.unary(Unary::Sign, x)?;
    let whole = g.unary(Unary::Floor, magnitude).and_then(|floor| g.mul(floor, sign))?;
    g.cast(whole, to)
}

pub(crate) fn log_softmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let (shifted, _) = g.subtract_max(x, &[axis])?;
    let log_sum = g.log_sum_exp(shifted, &[axis])?;
    g.binary(Binary::Sub, shifted, log_sum)
}

/// `max(x, 0) + log(1 + exp(-|x|))`.
pub(crate) fn softplus(g: &mut Graph, x: Value) -> Result<Value> {
    let magnitude = g.unary(Unary::Abs, x)?;
    let negative = g.unary(Unary::Neg, magnitude)?;
    let small = g.unary(Unary::Exp, negative)?;
    let sum = g.with_scalar(Binary::Add, small, 1.0)?;
    let rest = g.unary(Unary::Log, sum)?;
    let positive = g.unary(Unary::RELU, x)?;
    g.add(positive, rest)
}

/// The least position that holds the extreme.
pub(crate) fn search_for_extreme(g: &mut Graph, x: Value, ArgMinMax { largest, axis }: ArgMinMax) -> Outcome {
    /// The NPU's reductions of integers go through float32.
    const EXACT: usize = 1 << 24;
    let size = g.ty(x).shape[axis];
    require(size <= EXACT)?;
    let (reduction, reaches) = if largest {
        (Reduction::Max, Binary::GreaterOrEqual)
    } else {
        (Reduction::Min, Binary::LessOrEqual)
    };
    let extreme = g.reduce(reduction, x, &[axis])?;
    let is_extreme = g.binary(reaches, x, extreme)?;
    let positions = g.counting(DType::Int64, size, axis, g.rank(x))?;
    let found = g.keep_where(is_extreme, positions, (size - 1) as f64)?;
    Ok(g.reduce(Reduction::Min, found, &[axis])?)
}
