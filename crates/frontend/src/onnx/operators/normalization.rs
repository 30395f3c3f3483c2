//! Normalizations.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, GroupNorm, Norm, Real, Reduction, Unary},
};
use hexlift_tensor::{DType, FP16_SMALLEST_NORMAL};

use super::{
    Family,
    Import::{Many, One},
    window::image_size,
};
use crate::onnx::node::{Node, resolve_axes};

pub(super) const OPERATORS: Family = &[
    ("BatchNormalization", One(batch_norm)),
    ("GroupNormalization", One(|g, n| group_norm(g, n, Some(n.count("num_groups")?)))),
    ("InstanceNormalization", One(|g, n| group_norm(g, n, None))),
    ("LayerNormalization", Many(|g, n| layer_norm(g, n, Norm::Layer))),
    ("LRN", One(local_response_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", Many(|g, n| layer_norm(g, n, Norm::Rms))),
    // ONNX Runtime writes its own name for it into the standard domain.
    ("SimplifiedLayerNormalization", Many(|g, n| layer_norm(g, n, Norm::Rms))),
];

/// `x * scale + bias`, which must not grow `x`. Constant ones are folded into what comes before by a rewrite.
fn affine(g: &mut Graph, x: Value, scale: Value, bias: Option<Value>) -> Result<Value> {
    let scale = g.cast(scale, g.dtype(x))?;
    let mut y = g.mul(x, scale)?;
    if let Some(bias) = bias {
        let bias = g.cast(bias, g.dtype(x))?;
        y = g.add(y, bias)?;
    }
    ensure!(g.ty(y) == g.ty(x), "the scale or bias does not fit {}", g.ty(x));
    Ok(y)
}

fn batch_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    if node.flag("training_mode", false)? || node.output_count() > 1 {
        return Err(NodeError::unsupported("it is in training mode", "Call model.eval() before exporting."));
    }
    // It only updates the statistics in training.
    node.ignore("momentum");
    ensure!(node.flag("spatial", true)?, "hexlift knows it only with statistics for each channel");
    let x = node.input(0)?;
    ensure!(g.rank(x) >= 1, "its input is a scalar");
    let mut per_channel = |index: usize| {
        let vector = g.cast(node.input(index)?, DType::Float32)?;
        g.along_axis(vector, 1.min(g.rank(x) - 1), g.rank(x))
    };
    let (gain, shift, mean, variance) = (per_channel(1)?, per_channel(2)?, per_channel(3)?, per_channel(4)?);
    let variance = g.with_scalar(Binary::Add, variance, node.float("epsilon", 1e-5)?.into())?;
    let deviation = g.unary(Unary::Sqrt, variance)?;
    let scale = g.binary(Binary::Div, gain, deviation)?;
    let scaled_mean = g.mul(mean, scale)?;
    let bias = g.binary(Binary::Sub, shift, scaled_mean)?;
    affine(g, x, scale, Some(bias))
}

fn layer_norm(g: &mut Graph, node: &Node, norm: Norm) -> Result<Vec<Value>> {
    // The NPU chooses the precision of the statistics itself.
    node.ignore("stash_type");
    let (x, epsilon) = (node.input(0)?, node.float("epsilon", 1e-5)?);
    let axis = node.axis(-1, g.rank(x))?;
    let bias = if norm == Norm::Layer { node.optional(2) } else { None };
    let [y, mean, inverse] = normalized(g, norm, x, axis, epsilon, (node.input(1)?, bias))?;
    Ok(if norm == Norm::Layer { vec![y, mean, inverse] } else { vec![y, inverse] })
}

/// The result over the axes from `axis` on, and in float32 the mean and the inverse of the deviation.
pub(super) fn normalized(
    g: &mut Graph,
    norm: Norm,
    x: Value,
    axis: usize,
    epsilon: f32,
    (scale, bias): (Value, Option<Value>),
) -> Result<[Value; 3]> {
    let standard = g.with_trailing_axes_merged(x, axis, |g, rows| g.normalize(norm, rows, axis, epsilon))?;
    let y = affine(g, standard, scale, bias)?;
    let (x, axes) = (g.cast(x, DType::Float32)?, Vec::from_iter(axis..g.rank(x)));
    let mean = g.reduce(Reduction::Mean, x, &axes)?;
    let centred = if norm == Norm::Layer { g.sub(x, mean)? } else { x };
    let (deviation, one) = (deviation(g, centred, &axes, epsilon.into())?, g.scalar(x, 1.0));
    Ok([y, mean, g.div(one, deviation)?])
}

fn deviation(g: &mut Graph, centred: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
    let variance = g.mul(centred, centred).and_then(|squares| g.reduce(Reduction::Mean, squares, axes))?;
    g.plus(variance, epsilon).and_then(|variance| g.unary(Unary::Sqrt, variance))
}

fn mean_variance_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let axes = resolve_axes(&node.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]), g.rank(x))?;
    let centred = g.reduce(Reduction::Mean, x, &axes).and_then(|mean| g.sub(x, mean))?;
    // The smallest fp16 number stands in for an epsilon that would vanish there.
    let epsilon = f64::from(node.float("epsilon", 1e-9)?).max(6e-8);
    let divisor = deviation(g, centred, &axes, 0.0).and_then(|deviation| g.plus(deviation, epsilon))?;
    g.div(centred, divisor)
}

fn local_response_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, span, bias) = (node.input(0)?, node.count("size")?, f64::from(node.float("bias", 1.0)?));
    let (share, power) = (f64::from(node.float("alpha", 1e-4)?) / span as f64, node.float("beta", 0.75)?);
    g.with_axis_last(x, 1, |g, x| {
        // The share is applied before the square, which would overflow fp16 in the networks that have this layer.
        let squares = g.scale(x, share.sqrt()).and_then(|small| g.mul(small, small))?;
        let channels = g.ty(x).shape[g.rank(x) - 1];
        let is_near = |from: usize, to: usize| from + (span - 1) / 2 >= to && from <= to + span / 2;
        let band = g.table(g.dtype(x), &[channels, channels], |at| is_near(at / channels, at % channels).into())?;
        let base = g.matmul(squares, band).and_then(|sums| g.plus(sums, bias))?;
        g.with_scalar(Binary::Pow, base, (-power).into()).and_then(|factor| g.mul(x, factor))
    })
}

/// Without `groups`, each channel is its own group.
fn group_norm(g: &mut Graph, node: &Node, groups: Option<usize>) -> Result<Value> {
    // As for `layer_norm`.
    node.ignore("stash_type");
    let (x, epsilon) = (node.input(0)?, Real(node.float("epsilon", 1e-5)?));
    if g.rank(x) == 2 && groups.is_some() {
        let pixel = g.unsqueeze(x, 2)?;
        let y = group_norm(g, &node.with_inputs([pixel, node.input(1)?, node.input(2)?]), groups)?;
        return g.reshape(y, &g.shape(x));
    }
    image_size(g, x)?;
    let (dtype, channels) = (g.dtype(x), g.ty(x).shape[1]);
    let (ones, zeros) = (g.filled(dtype, &[channels], 1.0)?, g.filled(dtype, &[channels], 0.0)?);
    let mut per_channel = |index: usize| {
        // Until opset 21 a group had one scale and bias for all its channels.
        let count = if node.opset < 21 { groups.unwrap_or(channels) } else { channels };
        let column = g.reshape(node.input(index)?, &[count, 1])?;
        let repeated = g.broadcast(column, &[count, channels / count.max(1)])?;
        g.reshape(repeated, &[channels])
    };
    let (scale, bias) = (per_channel(1)?, per_channel(2)?);
    g.with_axis_last(x, 1, |g, image| {
        let standard = g.apply(GroupNorm { groups: groups.unwrap_or(channels), epsilon }, &[image, ones, zeros])?;
        affine(g, standard, scale, Some(bias))
    })
}

fn lp_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, p) = (node.input(0)?, node.int("p")?.unwrap_or(2));
    ensure!(p == 1 || p == 2, "its p is {p}, not 1 or 2");
    let axes = [node.axis(-1, g.rank(x))?];
    let terms = if p == 1 { g.unary(Unary::Abs, x)? } else { g.mul(x, x)? };
    // Unlike a sum of magnitudes, their mean cannot overflow.
    let (kind, count) = if p == 1 { (Reduction::Mean, g.ty(x).shape[axes[0]]) } else { (Reduction::Sum, 1) };
    let total = g.reduce(kind, terms, &axes)?;
    let norm = if p == 1 { total } else { g.unary(Unary::Sqrt, total)? };
    // A line of zeros must not be divided by zero.
    let divisor = g.with_scalar(Binary::Max, norm, FP16_SMALLEST_NORMAL)?;
    g.div(x, divisor).and_then(|shares| g.scale(shares, (count as f64).recip()))
}
