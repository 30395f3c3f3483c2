//! Merges what is linear in one image into one convolution: parallel branches, as RepVGG, MobileOne and FastViT have
//! them in training, and the two steps of a separable convolution.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Conv, Margin, Op, Pad, PadMode, Window, WindowAxis},
};
use hexlift_tensor::FP16_MAX;

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{Choice, Context, Miss::NoMatch, Outcome, patterns::dims, require},
};

/// A convolution with constant operands, which may be only in the making.
struct Branch {
    conv: Conv,
    x: Value,
    weights: Value,
    bias: Value,
}

impl Branch {
    /// A convolution that nothing else reads.
    fn of_conv(g: &Graph, value: Value) -> Option<Self> {
        Self::of_any_conv(g, value).filter(|_| g.has_one_user(value))
    }

    fn of_any_conv(g: &Graph, value: Value) -> Option<Self> {
        let (Op::Conv(conv), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
            return None;
        };
        let is_free = |constant: Value| g.tensor(constant).is_some() && g.quant_params(constant).is_none();
        if !is_free(weights) || !is_free(bias) {
            return None;
        }
        Some(Self {
            conv: conv.clone(),
            x,
            weights,
            bias,
        })
    }

    /// The other branch's input, with a scale and a bias for each channel as a BatchNorm leaves them, or with neither.
    /// It may have got more channels, of zeros.
    fn of_identity(g: &mut Graph, value: Value, beside: &Self) -> Outcome<Self> {
        let channels = *g.shape(value).last().ok_or(NoMatch)?;
        let mut x = value;
        let mut peel = |function: Binary| {
            let [operand, constant] = g.as_binary(x, function)?;
            let is_per_channel = g.tensor(constant)?.ty().elements() == *g.shape(constant).last()?;
            if x == beside.x || !is_per_channel || !g.has_one_user(x) {
                return None;
            }
            x = operand;
            Some(constant)
        };
        let bias = peel(Binary::Add);
        let scale = peel(Binary::Mul);
        require(g.ty(x) == g.ty(value))?;
        if x != beside.x && beside.conv.groups == 1 {
            x = without_added_channels(g, x).ok_or(NoMatch)?;
        }
        require(x == beside.x)?;

        let axes = beside.conv.window.0.len();
        let inputs = g.ty(x).shape[axes + 1];
        let each = inputs / beside.conv.groups;
        let shape = [vec![1; axes], vec![each, channels]].concat();
        let mut weights = g.table(g.dtype(x), &shape, |at| {
            f64::from(at % channels < inputs && at / channels == at % channels % each)
        })?;
        if let Some(scale) = scale {
            weights = g.mul(weights, scale)?;
        }
        let bias = match bias {
            Some(bias) => g
                .along_axis(bias, 0, 1)
                .and_then(|bias| g.broadcast(bias, &[channels]))?,
            None => g.filled(g.dtype(x), &[channels], 0.0)?,
        };
        let conv = Conv {
            window: Window(vec![WindowAxis::POINT; axes]),
            groups: beside.conv.groups,
        };
        Ok(Self { conv, x, weights, bias })
    }

    /// The zeros around its kernel that make it one for this window, if it lies within that.
    fn margins_within(&self, window: &Window) -> Option<Vec<Margin>> {
        let mut margins = Vec::new();
        for (axis, (inner, outer)) in self.conv.window.0.iter().zip(&window.0).enumerate() {
            if inner.stride != outer.stride || inner.dilation != 1 || outer.dilation != 1 {
                return None;
            }
            let before = outer.before.checked_sub(inner.before)?;
            let after = outer.kernel.checked_sub(before + inner.kernel)?;
            margins.push(Margin { axis, before, after });
        }
        Some(margins)
    }

    fn weights_for(&self, g: &mut Graph, margins: Vec<Margin>) -> Result<Value> {
        g.pad(self.weights, margins, PadMode::ZEROS)
    }
}

/// The image that `value` is, but for channels of zeros after its own.
fn without_added_channels(g: &Graph, value: Value) -> Option<Value> {
    let Op::Pad(Pad { margins, mode }) = g.op(value)? else {
        return None;
    };
    let only_adds = matches!(margins[..], [Margin { axis, before: 0, .. }] if axis == g.rank(value) - 1);
    (only_adds && *mode == PadMode::ZEROS).then(|| g.operands(value)[0])
}

fn fits_fp16(g: &Graph, constant: Value) -> bool {
    g.tensor(constant)
        .is_some_and(|tensor| f64::from(tensor.largest_magnitude()) <= FP16_MAX)
}

/// A depthwise convolution and a pointwise one straight after it are a dense one. The NPU computes 32 channels from 32 at
/// once, so with few of them that takes no longer than the first alone, and it can then take in a residual sum.
pub(crate) fn merge_separable(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_BLOCKS: usize = 3 * 3;
    let pointwise = Branch::of_any_conv(g, value).filter(|branch| branch.conv == Conv::pointwise(2));
    let pointwise = pointwise.ok_or(NoMatch)?;
    let depthwise = Branch::of_conv(g, pointwise.x).ok_or(NoMatch)?;
    let [height, width, each, channels] = dims(g, depthwise.weights)?;
    let is_plain = depthwise.conv.window.0.iter().all(|axis| axis.dilation == 1);
    require(each == 1 && channels == depthwise.conv.groups && is_plain)?;

    let outputs = g.ty(pointwise.bias).elements();
    let taps = g.reshape(depthwise.weights, &[height, width, channels, 1])?;
    let weights = g.mul(taps, pointwise.weights)?;
    let first_bias = g.reshape(depthwise.bias, &[1, 1, 1, channels])?;
    let bias = g.apply(Conv::pointwise(2), &[first_bias, pointwise.weights, pointwise.bias])?;
    let bias = g.reshape(bias, &[outputs])?;
    require(fits_fp16(g, weights) && fits_fp16(g, bias))?;

    let blocks = height * width * channels.div_ceil(CHANNEL_BLOCK) * outputs.div_ceil(CHANNEL_BLOCK);
    require(cx.choose(
        g,
        Choice::MergeSeparable,
        blocks <= MOST_BLOCKS && cx.can_add_activations(),
    ))?;
    let dense = Conv {
        groups: 1,
        ..depthwise.conv
    };
    Ok(g.apply(dense, &[depthwise.x, weights, bias])?)
}

/// The sum or the difference of two branches is one convolution, with the larger of their windows.
pub(crate) fn merge_branches(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// About a decibel more than the branches have apart.
    const MOST_NOISE: f32 = 1.25;
    let (Some(&Op::Binary(function @ (Binary::Add | Binary::Sub))), &[a, b]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(a != b && g.ty(a) == g.ty(b))?;
    let [first, second] = match (Branch::of_conv(g, a), Branch::of_conv(g, b)) {
        (Some(first), Some(second)) => [first, second],
        (Some(first), None) => {
            let second = Branch::of_identity(g, b, &first)?;
            [first, second]
        }
        (None, Some(second)) => [Branch::of_identity(g, a, &second)?, second],
        (None, None) => return Err(NoMatch),
    };
    require(first.x == second.x && first.conv.groups == second.conv.groups)?;
    let taps = |branch: &Branch| branch.conv.window.kernel().iter().product::<usize>();
    let conv = if taps(&first) >= taps(&second) {
        &first.conv
    } else {
        &second.conv
    };
    let first_margins = first.margins_within(&conv.window).ok_or(NoMatch)?;
    let second_margins = second.margins_within(&conv.window).ok_or(NoMatch)?;

    let first_weights = first.weights_for(g, first_margins)?;
    let second_weights = second.weights_for(g, second_margins)?;
    let weights = g.binary(function, first_weights, second_weights)?;
    let bias = g.binary(function, first.bias, second.bias)?;
    require(fits_fp16(g, weights) && fits_fp16(g, bias))?;

    // One large tap, such as an identity's, would coarsen the quantization of all the others in its channel.
    let noise_apart = rounding_noise(g, first.weights) + rounding_noise(g, second.weights);
    // Rounding a few weights does less harm than rounding the sums that merging saves.
    let few_weights = if cx.fixed_point_bits() == Some(8) { 7 * 7 } else { 3 * 3 };
    let weights_per_output = g.ty(weights).elements() / g.ty(bias).elements();
    let keeps_precision = weights_per_output <= few_weights || rounding_noise(g, weights) <= MOST_NOISE * noise_apart;
    let pays = cx.in_fp16() || (cx.can_add_activations() && keeps_precision);
    require(cx.choose(g, Choice::MergeBranches, pays))?;
    Ok(g.apply(conv.clone(), &[first.x, weights, bias])?)
}

/// What rounding the weights adds to a layer's result, up to a factor: each weight but a zero or the largest of its
/// channel is off by a fraction of that largest one.
fn rounding_noise(g: &Graph, weights: Value) -> f32 {
    let tensor = g.tensor(weights).expect("they are constant");
    let outputs = tensor.shape()[g.rank(weights) - 1];
    let mut largest = vec![0.0_f32; outputs];
    let mut counts = vec![0_usize; outputs];
    for (at, weight) in tensor.to_f32().into_iter().enumerate() {
        largest[at % outputs] = largest[at % outputs].max(weight.abs());
        counts[at % outputs] += usize::from(weight != 0.0);
    }
    (0..outputs)
        .map(|channel| largest[channel].powi(2) * counts[channel].saturating_sub(1) as f32)
        .sum()
}
