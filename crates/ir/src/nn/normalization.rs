//! Normalizations.

use hexlift_tensor::{DType, FP16_SMALLEST_NORMAL};

use super::image::spatial_shape;
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Binary, GroupNorm, Norm, Real, Reduction, Unary},
    value::Value,
};

/// The learned scale and bias that follow a normalization. A rewrite folds constant ones into it.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    /// The norm's weights.
    pub scale: Value,
    /// What is added after them.
    pub bias: Option<Value>,
}

impl Affine {
    /// `x * scale + bias`, which must not grow `x`.
    fn apply(self, g: &mut Graph, x: Value) -> Result<Value> {
        let scale = g.cast(self.scale, g.dtype(x))?;
        let mut y = g.mul(x, scale)?;
        if let Some(bias) = self.bias {
            let bias = g.cast(bias, g.dtype(x))?;
            y = g.add(y, bias)?;
        }
        ensure!(g.ty(y) == g.ty(x), "the scale or bias does not fit {}", g.ty(x));
        Ok(y)
    }
}

/// The operands of [`batch_norm`], each a vector over the channels.
#[derive(Clone, Copy, Debug)]
pub struct BatchNormParams {
    /// The learned weights.
    pub scale: Value,
    /// The learned bias.
    pub bias: Value,
    /// The running mean.
    pub mean: Value,
    /// The running variance.
    pub variance: Value,
    /// What is added to the variance.
    pub epsilon: f32,
}

/// Batch normalization for inference, along axis 1.
pub fn batch_norm(g: &mut Graph, x: Value, params: &BatchNormParams) -> Result<Value> {
    ensure!(g.rank(x) >= 1, "its input is a scalar");
    let mut per_channel = |vector: Value| {
        let vector = g.cast(vector, DType::Float32)?;
        g.along_axis(vector, 1.min(g.rank(x) - 1), g.rank(x))
    };
    let weights = per_channel(params.scale)?;
    let shift = per_channel(params.bias)?;
    let mean = per_channel(params.mean)?;
    let variance = per_channel(params.variance)?;
    let variance = g.with_scalar(Binary::Add, variance, params.epsilon.into())?;
    let deviation = g.unary(Unary::Sqrt, variance)?;
    let scale = g.div(weights, deviation)?;
    let scaled_mean = g.mul(mean, scale)?;
    let bias = g.sub(shift, scaled_mean)?;
    Affine {
        scale,
        bias: Some(bias),
    }
    .apply(g, x)
}

/// The options of [`layer_norm`].
#[derive(Clone, Copy, Debug)]
pub struct LayerNormParams {
    /// LayerNorm or RMSNorm.
    pub norm: Norm,
    /// The axes from this one on are normalized together.
    pub first_axis: usize,
    /// What is added to the variance.
    pub epsilon: f32,
}

/// The result of [`layer_norm`], and its statistics in float32. Those that nothing reads cost nothing.
#[derive(Clone, Copy, Debug)]
pub struct LayerNormOutputs {
    /// The normalized, scaled and shifted input.
    pub output: Value,
    /// The mean over the normalized axes.
    pub mean: Value,
    /// One over the standard deviation or, for RMSNorm, over the root of the mean square.
    pub inverse_deviation: Value,
}

/// LayerNorm or RMSNorm over the last axes.
pub fn layer_norm(g: &mut Graph, x: Value, affine: Affine, params: &LayerNormParams) -> Result<LayerNormOutputs> {
    let LayerNormParams {
        norm,
        first_axis,
        epsilon,
    } = *params;
    let standard =
        g.with_trailing_axes_merged(x, first_axis, |g, rows| g.normalize(norm, rows, first_axis, epsilon))?;
    let output = affine.apply(g, standard)?;
    let x = g.cast(x, DType::Float32)?;
    let axes = Vec::from_iter(first_axis..g.rank(x));
    let mean = g.reduce(Reduction::Mean, x, &axes)?;
    let centred = if norm == Norm::Layer { g.sub(x, mean)? } else { x };
    let deviation = deviation(g, centred, &axes, epsilon.into())?;
    let one = g.scalar(x, 1.0);
    Ok(LayerNormOutputs {
        output,
        mean,
        inverse_deviation: g.div(one, deviation)?,
    })
}

fn deviation(g: &mut Graph, centred: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
    let squares = g.mul(centred, centred)?;
    let variance = g.reduce(Reduction::Mean, squares, axes)?;
    let variance = g.plus(variance, epsilon)?;
    g.unary(Unary::Sqrt, variance)
}

/// `(x - mean) / (deviation + epsilon)` over these axes.
pub fn mean_variance_norm(g: &mut Graph, x: Value, axes: &[usize], epsilon: f32) -> Result<Value> {
    /// The smallest fp16 number, which replaces an epsilon that would vanish there.
    const LEAST_EPSILON: f64 = 6e-8;
    let mean = g.reduce(Reduction::Mean, x, axes)?;
    let centred = g.sub(x, mean)?;
    let deviation = deviation(g, centred, axes, 0.0)?;
    let divisor = g.plus(deviation, f64::from(epsilon).max(LEAST_EPSILON))?;
    g.div(centred, divisor)
}

/// The options of [`local_response_norm`].
#[derive(Clone, Copy, Debug)]
pub struct LocalResponseParams {
    /// How many neighbouring channels are averaged. An even span reaches further after a channel than before it.
    pub span: usize,
    /// What is added to the weighted mean.
    pub bias: f32,
    /// The weight of the mean.
    pub alpha: f32,
    /// The exponent.
    pub beta: f32,
}

/// `x / (bias + alpha * mean(x²)) ^ beta`, with the mean over neighbouring channels.
pub fn local_response_norm(g: &mut Graph, x: Value, params: &LocalResponseParams) -> Result<Value> {
    let LocalResponseParams {
        span,
        bias,
        alpha,
        beta,
    } = *params;
    ensure!(span > 0, "it averages no channels");
    g.with_axis_last(x, 1, |g, x| {
        // The weight is applied before the square, which would overflow fp16 in the networks that have this layer.
        let small = g.scale(x, (f64::from(alpha) / span as f64).sqrt())?;
        let squares = g.mul(small, small)?;
        let channels = g.ty(x).shape[g.rank(x) - 1];
        let is_near = |from: usize, to: usize| from + (span - 1) / 2 >= to && from <= to + span / 2;
        let band = g.table(g.dtype(x), &[channels, channels], |at| {
            is_near(at / channels, at % channels).into()
        })?;
        let sums = g.matmul(squares, band)?;
        let base = g.plus(sums, bias.into())?;
        let factor = g.with_scalar(Binary::Pow, base, (-beta).into())?;
        g.mul(x, factor)
    })
}

/// The operands and options of [`group_norm`].
#[derive(Clone, Copy, Debug)]
pub struct GroupNormParams {
    /// The number of groups. With one for each channel it is instance normalization.
    pub groups: usize,
    /// The learned weights.
    pub scale: Value,
    /// The learned bias.
    pub bias: Value,
    /// The scale and bias have one number for each group, and not for each channel.
    pub is_affine_per_group: bool,
    /// What is added to the variance.
    pub epsilon: f32,
}

/// Normalizes each group of channels of each sample of `x[batch, channels, spatial..]`.
pub fn group_norm(g: &mut Graph, x: Value, params: &GroupNormParams) -> Result<Value> {
    if g.rank(x) == 2 {
        let pixel = g.unsqueeze(x, 2)?;
        let y = group_norm(g, pixel, params)?;
        return g.reshape(y, &g.shape(x));
    }
    spatial_shape(g, x)?;
    let channels = g.ty(x).shape[1];
    let ones = g.filled(g.dtype(x), &[channels], 1.0)?;
    let zeros = g.filled(g.dtype(x), &[channels], 0.0)?;
    let count = if params.is_affine_per_group {
        params.groups
    } else {
        channels
    };
    let mut per_channel = |vector: Value| {
        let column = g.reshape(vector, &[count, 1])?;
        let repeated = g.broadcast(column, &[count, channels / count.max(1)])?;
        g.reshape(repeated, &[channels])
    };
    let affine = Affine {
        scale: per_channel(params.scale)?,
        bias: Some(per_channel(params.bias)?),
    };
    let op = GroupNorm {
        groups: params.groups,
        epsilon: Real(params.epsilon),
    };
    g.with_axis_last(x, 1, |g, image| {
        let standard = g.apply(op, &[image, ones, zeros])?;
        affine.apply(g, standard)
    })
}

/// Divides each line along an axis by the sum of its magnitudes. A line of zeros stays zeros.
pub fn l1_normalize(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let magnitudes = g.unary(Unary::Abs, x)?;
    // Unlike a sum of magnitudes, their mean cannot overflow.
    let mean = g.reduce(Reduction::Mean, magnitudes, &[axis])?;
    let ratios = divide_by_norm(g, x, mean)?;
    g.scale(ratios, (g.ty(x).shape[axis] as f64).recip())
}

/// Divides each line along an axis by its Euclidean length. A line of zeros stays zeros.
pub fn l2_normalize(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let squares = g.mul(x, x)?;
    let sum = g.reduce(Reduction::Sum, squares, &[axis])?;
    let length = g.unary(Unary::Sqrt, sum)?;
    divide_by_norm(g, x, length)
}

fn divide_by_norm(g: &mut Graph, x: Value, norm: Value) -> Result<Value> {
    let divisor = g.with_scalar(Binary::Max, norm, FP16_SMALLEST_NORMAL)?;
    g.div(x, divisor)
}
