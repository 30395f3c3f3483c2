//! Joins the enlarging of an image or a sequence with the convolution beside it.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, ConvTranspose, DepthToSpace, Margin, MatMul, Op, PadMode, Resize, Sampling, Window, WindowAxis},
};
use hexlift_tensor::FP16_MAX;

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{
        Choice, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{as_transpose, comes_from_layer, dims},
        require,
    },
};

/// Taps that see copies of one pixel are summed beforehand, which leaves a transposed convolution of the small image.
pub(crate) fn fold_upsampling(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// The kernel grows, and reading it costs more than is saved unless the image is large and the layer narrow.
    const FEWEST_PIXELS: usize = 64 * 64;
    const MOST_PAIRS: usize = 128 * 128;
    let (Some(Op::Conv(Conv { window, groups: 1 })), &[enlarged, weights, bias]) =
        (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let (
        Some(&Op::Resize(Resize {
            sampling: Sampling::Nearest,
            height,
            width,
        })),
        &[x],
    ) = (g.op(enlarged), g.operands(enlarged))
    else {
        return Err(NoMatch);
    };
    let [_, rows, columns, _] = dims(g, x)?;
    let [down, across, inputs, outputs] = dims(g, weights)?;
    let is_plain =
        |axis: &WindowAxis| axis.stride == 1 && axis.dilation == 1 && axis.before.max(axis.after) < axis.kernel;
    let has_room = g.quant_params(weights).is_none()
        && 4.0 * f64::from(g.tensor(weights).ok_or(NoMatch)?.largest_magnitude()) <= FP16_MAX;
    if [height, width] != [2 * rows, 2 * columns]
        || !window.0.iter().all(is_plain)
        || !has_room
        || !g.has_one_user(enlarged)
    {
        return Err(NoMatch);
    }
    let pays = [down, across] == [3, 3] && height * width >= FEWEST_PIXELS && inputs * outputs <= MOST_PAIRS;
    // In fixed point the summed weights add a decibel of noise.
    require(cx.choose(g, Choice::FoldUpsampling, pays && cx.in_fp16()))?;
    let transposed = |&WindowAxis {
                          kernel, before, after, ..
                      }: &WindowAxis| WindowAxis {
        kernel: kernel + 1,
        stride: 2,
        dilation: 1,
        before: kernel - 1 - before,
        after: kernel - 1 - after,
    };
    let conv = ConvTranspose {
        window: Window(window.0.iter().map(transposed).collect()),
        groups: 1,
        extra: vec![0; 2],
    };
    let taps = down * across;
    let new_taps = (down + 1) * (across + 1);
    let covers = |new: usize, old: usize, kernel: usize| (kernel - 1..=kernel).contains(&(new + old));
    let coverage = |at: usize| {
        let new = at / taps;
        let old = at % taps;
        f64::from(covers(new / (across + 1), old / across, down) && covers(new % (across + 1), old % across, across))
    };
    let merger = g.table(g.dtype(x), &[new_taps, taps], coverage)?;
    let old = g.reshape(weights, &[taps, inputs * outputs])?;
    let summed = g
        .apply(MatMul, &[merger, old])
        .and_then(|sums| g.reshape(sums, &[down + 1, across + 1, inputs, outputs]))?;
    Ok(g.apply(conv, &[x, summed, bias])?)
}

/// The NPU spreads channels several times faster if those of one pixel lie together, and a layer can give them so.
pub(crate) fn order_depth_by_pixel(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(&Op::DepthToSpace(DepthToSpace { size, by_channel: true })), &[layer]) = (g.op(value), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let (Some(op @ Op::Conv(Conv { groups: 1, .. })), &[x, weights, bias]) = (g.op(layer).cloned(), g.operands(layer))
    else {
        return Err(NoMatch);
    };
    require(g.tensor(weights).is_some() && g.tensor(bias).is_some() && g.has_one_user(layer))?;
    require(g.quant_params(weights).is_none() && cx.choose(g, Choice::OrderDepthByPixel, cx.can_add_activations()))?;
    let channels = g.shape(value)[3];
    let pixels = size * size;
    let order = Vec::from_iter((0..channels * pixels).map(|at| at % channels * pixels + at / channels));
    let operands = [x, g.take(weights, 3, &order)?, g.take(bias, 0, &order)?];
    let layer = g.on_behalf_of(layer, |g| g.apply(op, &operands))?;
    Ok(g.apply(
        DepthToSpace {
            size,
            by_channel: false,
        },
        &[layer],
    )?)
}

/// An upscaler ends in a shuffle to a few channels and the transpose to channels-first, which the NPU does a pixel at a
/// time. This way a convolution lines up a block of pixels in each row, and the transposes move whole blocks.
pub(crate) fn spread_by_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_CHANNELS: usize = 512;
    const FEWEST_PIXELS: usize = 256 * 256;
    let (image, perm) = as_transpose(g, value).ok_or(NoMatch)?;
    let (Some(&Op::DepthToSpace(DepthToSpace { size, by_channel })), &[x]) = (g.op(image), g.operands(image)) else {
        return Err(NoMatch);
    };
    let [batch, rows, columns, depth] = dims(g, x)?;
    let channels = depth / (size * size);
    let joined = (2..=CHANNEL_BLOCK / size)
        .rfind(|&count| columns.is_multiple_of(count))
        .ok_or(NoMatch)?;
    let wide_depth = joined * depth;
    let block = joined * size;
    require(perm == [0, 3, 1, 2] && batch == 1 && g.has_one_user(image) && wide_depth <= MOST_CHANNELS)?;
    let is_large = rows * columns * size * size >= FEWEST_PIXELS && 2 * block > CHANNEL_BLOCK;
    // In 16-bit fixed point the NPU's own way is as fast.
    let gains = cx.in_fp16() || cx.fixed_point_bits() == Some(8);
    require(cx.choose(g, Choice::SpreadByConv, is_large && gains && comes_from_layer(g, x)))?;

    let source = |output: usize| {
        let channel = output / (size * block);
        let pixel = output / block % size * size + output % size;
        let within = if by_channel {
            channel * size * size + pixel
        } else {
            pixel * channels + channel
        };
        output % block / size * depth + within
    };
    let weight = |at: usize| f64::from(at / wide_depth == source(at % wide_depth));
    let operands = [
        g.reshape(x, &[batch, rows, columns / joined, wide_depth])?,
        g.table(g.dtype(x), &[1, 1, wide_depth, wide_depth], weight)?,
        g.filled(g.dtype(x), &[wide_depth], 0.0)?,
    ];
    let lined_up = g.apply(Conv::pointwise(2), &operands)?;
    let blocks = g.reshape(lined_up, &[rows, columns / joined, channels * size, block])?;
    let blocks = g.transpose(blocks, &[0, 2, 1, 3])?;
    let lines = g.reshape(blocks, &[rows, channels, size, columns * size])?;
    let planes = g.transpose(lines, &[1, 0, 2, 3])?;
    Ok(g.reshape(planes, &g.shape(value))?)
}

/// A transposed convolution of a sequence becomes a plain one, with a group of output channels for each of the places
/// that one input position spreads to.
pub(crate) fn upsample_by_channels(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const SHORTEST: usize = 64;
    let (Some(Op::ConvTranspose(ConvTranspose { window, groups: 1, .. })), &[x, weights, bias]) =
        (g.op(value), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let [
        WindowAxis {
            kernel,
            stride,
            dilation: 1,
            before,
            ..
        },
    ] = window.0[..]
    else {
        return Err(NoMatch);
    };
    let [batch, length, inputs] = dims(g, x)?;
    let [_, places, outputs] = dims(g, value)?;
    require(stride > 1 && before < kernel && g.tensor(weights).is_some() && g.quant_params(weights).is_none())?;
    // The places of group `q` are reached from the input positions `q - behind` to `q + ahead`.
    let behind = (kernel - 1 - before) / stride;
    let ahead = before.div_ceil(stride);
    let taps = behind + 1 + ahead;
    let groups = places.div_ceil(stride);
    let after = (groups + ahead)
        .checked_sub(length)
        .filter(|&after| after < taps)
        .ok_or(NoMatch)?;
    require(cx.choose(
        g,
        Choice::UpsampleByChannels,
        length >= SHORTEST && cx.can_add_activations(),
    ))?;

    let unused_first = ahead * stride - before;
    let whole_strides = Margin {
        axis: 0,
        before: unused_first,
        after: taps * stride - unused_first - kernel,
    };
    let weights = g.pad(weights, [whole_strides], PadMode::ZEROS)?;
    let weights = g.reshape(weights, &[taps, stride, inputs, outputs])?;
    let weights = g.reverse(weights, 0)?;
    let weights = g.transpose(weights, &[0, 2, 1, 3])?;
    let weights = g.reshape(weights, &[taps, inputs, stride * outputs])?;
    let bias = g.concat(&vec![bias; stride], 0)?;
    let sliding = WindowAxis {
        kernel: taps,
        before: behind,
        after,
        ..WindowAxis::POINT
    };
    let conv = Conv {
        window: Window(vec![sliding]),
        groups: 1,
    };
    let grouped = g.apply(conv, &[x, weights, bias])?;
    let spread = g.reshape(grouped, &[batch, groups * stride, outputs])?;
    Ok(g.narrow(spread, 1, 0, places)?)
}
