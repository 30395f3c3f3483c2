//! Folds constant steps into the weights, biases and windows of the layers beside them.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Linear, Op, Pad, PadMode, Pool, Pooling, inverse},
    pattern::either_order,
};
use hexlift_tensor::FP16_MAX;

use super::{Rule, layout::as_transpose};
use crate::rewrite::Context;

pub(super) const RULES: &[Rule] = &[
    ("matmul-to-linear", matmul_to_linear),
    ("fold-scale-and-bias", fold_scale_and_bias),
    ("fold-across-sum", fold_across_sum),
    ("fold-pad", fold_pad),
];

/// A product with one constant matrix is a fully connected layer.
fn matmul_to_linear(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (Op::MatMul(_), &[x, weights]) = (g.op(value)?, g.operands(value)) else { return None };
    let matrix = g.tensor(weights)?.shape()[g.rank(weights) - 2..].to_vec();
    let (weights, bias) = (g.reshape(weights, &matrix).ok()?, g.filled(g.dtype(x), &matrix[1..], 0.0).ok()?);
    g.apply(Linear, &[x, weights, bias]).ok()
}

/// A scale or a bias for each output channel, after a layer that has both. This is how BatchNorm disappears.
fn fold_scale_and_bias(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (&Op::Binary(step @ (Binary::Add | Binary::Mul)), &[layer, constant]) = (g.op(value)?, g.operands(value))
    else {
        return None;
    };
    let (op, &[x, mut weights, bias]) = (g.op(layer)?.clone(), g.operands(layer)) else { return None };
    let channel_axis = match &op {
        Op::Conv(_) | Op::ConvTranspose(_) | Op::GroupNorm(_) | Op::Linear(_) => g.rank(layer) - 1,
        Op::Normalize(normalize) => normalize.axis,
        _ => return None,
    };
    let is_per_channel = g.tensor(constant)?.ty().elements() == g.ty(constant).shape[channel_axis];
    if !is_per_channel
        || g.ty(value) != g.ty(layer)
        || !g.has_one_user(layer)
        || g.tensor(weights).and(g.tensor(bias)).is_none()
    {
        return None;
    }
    let constant = if matches!(op, Op::Normalize(_)) { constant } else { g.along_axis(constant, 0, 1).ok()? };
    let fits_fp16 = |g: &Graph, folded: Value| {
        Some(folded).filter(|_| g.tensor(folded).is_some_and(|it| f64::from(it.largest_magnitude()) <= FP16_MAX))
    };
    let bias = g.binary(step, bias, constant).ok().and_then(|folded| fits_fp16(g, folded))?;
    if step == Binary::Mul {
        // Weights that are already quantized keep their integers, which a change of sign would not allow.
        let (params, factors) = (g.quant_params(weights).cloned(), g.tensor(constant)?.to_f32());
        if params.is_some() && !(op.has_weights() && factors.iter().all(|&factor| factor > 0.0)) {
            return None;
        }
        let scaled = g.mul(weights, constant).ok().and_then(|folded| fits_fp16(g, folded))?;
        weights = g.constant_with_params(g.tensor(scaled)?.clone(), params.map(|params| params.scaled(&factors)));
    }
    g.current_origin = g.origin(layer).clone();
    g.apply(op, &[x, weights, bias]).ok()
}

/// `(layer + x) * scale + bias` becomes `layer' + x * scale`, where the NPU scales as it adds.
fn fold_across_sum(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    /// Up to here, a term cannot overflow where the sum did not, unless the terms nearly cancel.
    const LARGEST_SCALE: f32 = 4.0;
    let [scaled, bias] = cx.in_fp16().and_then(|()| g.as_binary(value, Binary::Add))?;
    let [sum, scale] = g.as_binary(scaled, Binary::Mul).filter(|_| g.has_one_user(scaled))?;
    let terms = g.as_binary(sum, Binary::Add).filter(|_| g.has_one_user(sum) && g.ty(sum) == g.ty(value))?;
    g.tensor(bias).and(g.tensor(scale)).filter(|it| it.largest_magnitude() <= LARGEST_SCALE)?;
    either_order(terms).into_iter().find_map(|[layer, x]| {
        g.op(layer).filter(|op| op.has_weights())?;
        let layer = g.on_behalf_of(layer, |g| {
            let scaled = g.mul(layer, scale).ok().and_then(|it| fold_scale_and_bias(g, cx, it))?;
            g.add(scaled, bias).ok().and_then(|it| fold_scale_and_bias(g, cx, it))
        })?;
        g.mul(x, scale).and_then(|x| g.add(layer, x)).ok()
    })
}

/// Padding that a window can apply by itself.
pub(super) fn fold_pad(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (mut op, mut operands) =
        (g.op(value).filter(|op| matches!(op, Op::Conv(_) | Op::Pool(_)))?.clone(), g.operands(value).to_vec());
    // Padding of the model's own input lies before the transpose to channels-last.
    let (padded, perm) =
        as_transpose(g, operands[0]).unwrap_or_else(|| (operands[0], (0..g.rank(operands[0])).collect()));
    let Op::Pad(Pad { margins, mode: PadMode::Constant(fill) }) = g.op(padded)?.with_axes_moved(&inverse(&perm))?
    else {
        return None;
    };
    let is_pool = matches!(op, Op::Pool(_));
    let window = match &mut op {
        Op::Conv(conv) if fill.0 == 0.0 => &mut conv.window,
        Op::Pool(Pool { kind: Pooling::Mean, window }) if fill.0 == 0.0 => window,
        Op::Pool(Pool { kind: Pooling::Max, window }) if f64::from(fill.0) <= -FP16_MAX => window,
        _ => return None,
    };
    for margin in margins {
        let axis = window.0.get_mut(margin.axis.checked_sub(1)?)?;
        (axis.before, axis.after) = (axis.before + margin.before, axis.after + margin.after);
        if is_pool && axis.before.max(axis.after) >= axis.receptive_field() {
            return None;
        }
    }
    operands[0] = g.transpose(g.operands(padded)[0], &perm).ok()?;
    g.apply(op, &operands).ok()
}
