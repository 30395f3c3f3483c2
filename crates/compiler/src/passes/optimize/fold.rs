//! Folds constant operands into the weights, biases and windows of the layers beside them.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Conv, Gather, Linear, Op, Pad, PadMode, Pool, Pooling, inverse},
    pattern::either_order,
};
use hexlift_tensor::FP16_MAX;

use crate::rewrite::{Choice, Context, Miss::NoMatch, Outcome, matched, patterns::as_transpose, require};

/// A product with one constant matrix is a fully connected layer.
pub(crate) fn matmul_to_linear(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::MatMul(_)), &[x, weights]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let matrix = g.tensor(weights).ok_or(NoMatch)?.shape()[g.rank(weights) - 2..].to_vec();
    require(g.dtype(x).is_float() && g.ty(weights).elements() == matrix[0] * matrix[1])?;
    let weights = g.reshape(weights, &matrix)?;
    let bias = g.filled(g.dtype(x), &matrix[1..], 0.0)?;
    Ok(g.apply(Linear, &[x, weights, bias])?)
}

/// A scale or a bias for each output channel, after a layer that has both. This is how BatchNorm disappears.
pub(crate) fn fold_scale_and_bias(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(function @ (Binary::Add | Binary::Mul))), &[layer, constant]) =
        (g.op(value), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let (Some(op), &[x, mut weights, bias]) = (g.op(layer).cloned(), g.operands(layer)) else {
        return Err(NoMatch);
    };
    let channel_axis = match &op {
        Op::Conv(_) | Op::ConvTranspose(_) | Op::GroupNorm(_) | Op::Linear(_) => g.rank(layer) - 1,
        Op::Normalize(normalize) => normalize.axis,
        _ => return Err(NoMatch),
    };
    let is_per_channel = g.tensor(constant).ok_or(NoMatch)?.ty().elements() == g.ty(constant).shape[channel_axis];
    if !is_per_channel
        || g.ty(value) != g.ty(layer)
        || !g.has_one_user(layer)
        || g.tensor(weights).and(g.tensor(bias)).is_none()
    {
        return Err(NoMatch);
    }
    let constant = if matches!(op, Op::Normalize(_)) {
        constant
    } else {
        g.along_axis(constant, 0, 1)?
    };
    let fits_fp16 = |g: &Graph, folded: Value| {
        g.tensor(folded)
            .is_some_and(|tensor| f64::from(tensor.largest_magnitude()) <= FP16_MAX)
    };
    let bias = g.binary(function, bias, constant)?;
    require(fits_fp16(g, bias))?;
    if function == Binary::Mul {
        // Weights that are already quantized keep their integers, which a change of sign would not allow.
        let params = g.quant_params(weights).cloned();
        let factors = g.tensor(constant).ok_or(NoMatch)?.to_f32();
        if params.is_some() && !(op.has_weights() && factors.iter().all(|&factor| factor > 0.0)) {
            return Err(NoMatch);
        }
        let scaled = g.mul(weights, constant)?;
        require(fits_fp16(g, scaled))?;
        weights = g.constant_with_params(
            g.tensor(scaled).ok_or(NoMatch)?.clone(),
            params.map(|params| params.scaled(&factors)),
        );
    }
    g.current_origin = g.origin(layer).clone();
    Ok(g.apply(op, &[x, weights, bias])?)
}

/// `(layer + x) * scale + bias` becomes `layer' + x * scale`, where the NPU scales as it adds.
pub(crate) fn fold_across_sum(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// Up to here, a term cannot overflow where the sum did not, unless the terms nearly cancel.
    const LARGEST_SCALE: f32 = 4.0;
    let [scaled, bias] = g.as_binary(value, Binary::Add).ok_or(NoMatch)?;
    let [sum, scale] = g.as_binary(scaled, Binary::Mul).ok_or(NoMatch)?;
    require(g.has_one_user(scaled))?;
    let terms = g.as_binary(sum, Binary::Add).ok_or(NoMatch)?;
    require(g.has_one_user(sum) && g.ty(sum) == g.ty(value))?;
    require(g.tensor(bias).is_some() && g.tensor(scale).ok_or(NoMatch)?.largest_magnitude() <= LARGEST_SCALE)?;
    for [layer, x] in either_order(terms) {
        if !g.op(layer).is_some_and(Op::has_weights) {
            continue;
        }
        let folded = g.on_behalf_of(layer, |g| {
            let scaled = g.mul(layer, scale)?;
            let scaled = fold_scale_and_bias(g, cx, scaled)?;
            let shifted = g.add(scaled, bias)?;
            fold_scale_and_bias(g, cx, shifted)
        });
        if let Some(layer) = matched(folded)? {
            // In 8 bits the NPU scales a sum as cheaply as it does a term.
            require(cx.choose(
                g,
                Choice::FoldAcrossSum,
                cx.in_fp16() || cx.fixed_point_bits() == Some(16),
            ))?;
            let x = g.mul(x, scale)?;
            return Ok(g.add(layer, x)?);
        }
    }
    Err(NoMatch)
}

/// Padding that a window can apply by itself.
pub(crate) fn fold_pad(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let mut op = g
        .op(value)
        .filter(|op| matches!(op, Op::Conv(_) | Op::Pool(_)))
        .ok_or(NoMatch)?
        .clone();
    let mut operands = g.operands(value).to_vec();
    // Padding of the model's own input lies before the transpose to channels-last.
    let (padded, perm) =
        as_transpose(g, operands[0]).unwrap_or_else(|| (operands[0], (0..g.rank(operands[0])).collect()));
    let Op::Pad(Pad {
        margins,
        mode: PadMode::Constant(fill),
    }) = g
        .op(padded)
        .ok_or(NoMatch)?
        .with_axes_moved(&inverse(&perm))
        .ok_or(NoMatch)?
    else {
        return Err(NoMatch);
    };
    let is_pool = matches!(op, Op::Pool(_));
    let window = match &mut op {
        Op::Conv(conv) if fill.0 == 0.0 => &mut conv.window,
        Op::Pool(Pool {
            kind: Pooling::Mean,
            window,
        }) if fill.0 == 0.0 => window,
        Op::Pool(Pool {
            kind: Pooling::Max,
            window,
        }) if f64::from(fill.0) <= -FP16_MAX => window,
        _ => return Err(NoMatch),
    };
    for margin in margins {
        let axis = window
            .0
            .get_mut(margin.axis.checked_sub(1).ok_or(NoMatch)?)
            .ok_or(NoMatch)?;
        axis.before += margin.before;
        axis.after += margin.after;
        if is_pool && axis.before.max(axis.after) >= axis.receptive_field() {
            return Err(NoMatch);
        }
    }
    operands[0] = g.transpose(g.operands(padded)[0], &perm)?;
    Ok(g.apply(op, &operands)?)
}

/// A layer that reads its channels in another order has its weights in that order.
pub(crate) fn fold_gather(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(op @ (Op::Conv(Conv { groups: 1, .. }) | Op::Linear(_))), &[gathered, weights, bias]) =
        (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let (Some(&Op::Gather(Gather { axis })), &[x, indices]) = (g.op(gathered), g.operands(gathered)) else {
        return Err(NoMatch);
    };
    require(axis + 1 == g.rank(x) && g.ty(x) == g.ty(gathered))?;
    require(g.tensor(weights).is_some() && g.quant_params(weights).is_none())?;
    let order = Vec::from_iter(
        g.tensor(indices)
            .ok_or(NoMatch)?
            .to_i64()
            .into_iter()
            .map(|index| index as usize),
    );
    let mut sorted = order.clone();
    sorted.sort_unstable();
    require(sorted.into_iter().eq(0..order.len()))?;
    require(cx.choose(g, Choice::FoldGather, cx.can_add_activations()))?;
    let weights = g.take(weights, g.rank(weights) - 2, &inverse(&order))?;
    Ok(g.apply(op, &[x, weights, bias])?)
}
