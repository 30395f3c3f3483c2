//! Activation functions.

use hexlift_tensor::DType;

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{ArgMinMax, Binary, Real, Softmax, Unary},
    value::Value,
};

/// A function of one element, with its parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// One that is a core operator, such as a sigmoid or GELU.
    Core(Unary),
    /// `max(x, 0)`, of floats or integers.
    Relu,
    /// `x`, times this slope where it is negative.
    LeakyRelu(f32),
    /// `x` where it is above this threshold, and else 0.
    ThresholdedRelu(f32),
    /// `slope * x + offset`, clipped to the range from 0 to 1.
    HardSigmoid {
        /// The factor of `x`.
        slope: f32,
        /// The value at 0.
        offset: f32,
    },
    /// `alpha * elu(x / alpha)`, for this positive `alpha`.
    Celu(f32),
    /// `gamma * elu(x, alpha)`.
    Selu {
        /// How far below 0 the ELU saturates.
        alpha: f32,
        /// The factor of the result.
        gamma: f32,
    },
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `x / (1 + |x|)`.
    Softsign,
    /// `x * sigmoid(slope * x)`. With a slope of 1 it is SiLU.
    Swish(f32),
    /// `x` moved towards 0 where its magnitude is above a threshold, and else 0.
    Shrink {
        /// The largest magnitude that becomes 0.
        threshold: f32,
        /// How far the other elements move.
        bias: f32,
    },
}

/// Applies an activation function to each element.
pub fn activate(g: &mut Graph, x: Value, function: Activation) -> Result<Value> {
    match function {
        Activation::Core(function) => g.unary(function, x),
        Activation::Relu if g.dtype(x).is_float() => g.unary(Unary::RELU, x),
        Activation::Relu => g.with_scalar(Binary::Max, x, 0.0),
        Activation::LeakyRelu(slope) => g.with_scalar(Binary::PRelu, x, slope.into()),
        Activation::ThresholdedRelu(threshold) => {
            let passes = g.with_scalar(Binary::Greater, x, threshold.into())?;
            g.keep_where(passes, x, 0.0)
        }
        Activation::HardSigmoid { slope, offset } => {
            let line = g.affine(x, slope.into(), offset.into())?;
            g.unary(Unary::clip(0.0, 1.0), line)
        }
        Activation::Celu(alpha) => {
            ensure!(alpha > 0.0, "its alpha is not positive");
            let scaled = g.scale(x, f64::from(alpha).recip())?;
            let elu = g.unary(Unary::Elu(Real(1.0)), scaled)?;
            g.scale(elu, alpha.into())
        }
        Activation::Selu { alpha, gamma } => {
            let elu = g.unary(Unary::Elu(Real(alpha)), x)?;
            g.scale(elu, gamma.into())
        }
        Activation::Mish => {
            let softplus = g.unary(Unary::Softplus, x)?;
            let gate = g.unary(Unary::Tanh, softplus)?;
            g.mul(x, gate)
        }
        Activation::Softsign => {
            let magnitude = g.unary(Unary::Abs, x)?;
            let divisor = g.plus(magnitude, 1.0)?;
            g.div(x, divisor)
        }
        Activation::Swish(slope) => g.swish(x, slope.into()),
        Activation::Shrink { threshold, bias } => shrink(g, x, threshold.into(), bias.into()),
    }
}

fn shrink(g: &mut Graph, x: Value, threshold: f64, bias: f64) -> Result<Value> {
    ensure!(
        g.dtype(x).is_float() && threshold >= 0.0,
        "it needs floats, and a threshold that is not negative"
    );
    let magnitude = g.unary(Unary::Abs, x)?;
    let passes = g.with_scalar(Binary::Greater, magnitude, threshold)?;
    let sign = g.unary(Unary::Sign, x)?;
    let shift = g.scale(sign, -bias)?;
    let shrunk = g.add(x, shift)?;
    g.keep_where(passes, shrunk, 0.0)
}

/// `x`, times `slopes` where it is negative. The slopes must broadcast to `x`.
pub fn prelu(g: &mut Graph, x: Value, slopes: Value) -> Result<Value> {
    let y = g.binary(Binary::PRelu, x, slopes)?;
    ensure!(g.ty(y) == g.ty(x), "the slope does not broadcast to {}", g.ty(x));
    Ok(y)
}

/// Holds `x` between the bounds that are given. A rewrite makes constant bounds one operator again.
pub fn clip(g: &mut Graph, mut x: Value, low: Option<Value>, high: Option<Value>) -> Result<Value> {
    if let Some(low) = low {
        x = g.binary(Binary::Max, x, low)?;
    }
    if let Some(high) = high {
        x = g.binary(Binary::Min, x, high)?;
    }
    Ok(x)
}

/// The softmax along one axis.
pub fn softmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    g.apply(Softmax { axis, log: false }, &[x])
}

/// The logarithm of the softmax along one axis.
pub fn log_softmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    g.apply(Softmax { axis, log: true }, &[x])
}

/// 1 at the first largest element along an axis, and 0 elsewhere.
pub fn hardmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let first = g.apply(ArgMinMax { largest: true, axis }, &[x])?;
    let positions = g.counting(DType::Int64, g.ty(x).shape[axis], axis, g.rank(x))?;
    let is_first = g.binary(Binary::Equal, first, positions)?;
    g.cast(is_first, g.dtype(x))
}
