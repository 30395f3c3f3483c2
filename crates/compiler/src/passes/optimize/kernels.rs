//! Picks, among operators that compute the same, the one for which the NPU has the faster kernel.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Conv, CumSum, Linear, Op, Pool, Pooling, Reduction, Slice, Span, Unary, Window, WindowAxis},
};

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{
        Choice, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{as_transpose, dims},
        require,
    },
};

/// The pool is faster only if its stride is its size.
pub(crate) fn pool_mean(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const LONGEST_SIDE: usize = 128;
    let (Some(Op::Reduce(reduce)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let [batch, height, width, channels] = dims(g, x)?;
    let is_image_mean = reduce.kind == Reduction::Mean && g.shape(value) == [batch, 1, 1, channels];
    if !is_image_mean || !g.dtype(x).is_float() || height.min(width) < 2 || height.max(width) > LONGEST_SIDE {
        return Err(NoMatch);
    }
    // In 8 bits a pool is the slower of the two, and in 16 they are level.
    require(cx.choose(g, Choice::PoolMean, cx.in_fp16()))?;
    let window = Window(
        [height, width]
            .map(|size| WindowAxis {
                kernel: size,
                stride: size,
                ..WindowAxis::POINT
            })
            .into(),
    );
    Ok(g.apply(
        Pool {
            kind: Pooling::Mean,
            window,
        },
        &[x],
    )?)
}

/// Groups that are narrower than the NPU's 32 channels are computed one by one.
pub(crate) fn ungroup_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_WEIGHTS: usize = 1 << 22;
    let (Some(Op::Conv(Conv { window, groups })), &[x, weights, bias]) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let [height, width, each, outputs] = dims(g, weights)?;
    require(g.quant_params(weights).is_none())?;
    if groups == 1 || each == 1 || g.tensor(weights).ok_or(NoMatch)?.ty().elements() * groups > MOST_WEIGHTS {
        return Err(NoMatch);
    }
    // The dense form reads more weights, which is for a measurement to weigh.
    require(cx.choose(g, Choice::UngroupConv, false))?;
    let is_own = |at: usize| f64::from(at / outputs == at % outputs / (outputs / groups));
    let own = g.table(g.dtype(x), &[groups, 1, outputs], is_own)?;
    let spread = g
        .reshape(weights, &[height * width, 1, each, outputs])
        .and_then(|grouped| g.mul(grouped, own))?;
    let weights = g.reshape(spread, &[height, width, groups * each, outputs])?;
    Ok(g.apply(
        Conv {
            window: window.clone(),
            groups: 1,
        },
        &[x, weights, bias],
    )?)
}

/// A segmentation ends in a resize and the transpose to channels-first. This way the small image is transposed.
pub(crate) fn resize_by_products(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const LONGEST_SIDE: usize = 256;
    const LEAST_GROWTH: usize = 16;
    let (resized, _) = as_transpose(g, value)
        .filter(|(x, perm)| *perm == [0, 3, 1, 2] && g.has_one_user(*x))
        .ok_or(NoMatch)?;
    let (Some(&Op::Resize(resize)), &[x]) = (g.op(resized), g.operands(resized)) else {
        return Err(NoMatch);
    };
    let [_, height, width, _] = dims(g, x)?;
    require(height.max(width) <= LONGEST_SIDE)?;
    let grows = resize.height * resize.width >= LEAST_GROWTH * height * width;
    // In fixed point the products are faster too, but add a decibel of noise.
    require(cx.choose(
        g,
        Choice::ResizeByProducts,
        cx.in_fp16() && grows && !g.passes_an_input(x),
    ))?;
    let mut stretched = |x: Value, perm: [usize; 4], from: usize, to: usize| -> Outcome {
        let taps = resize.sampling.taps(from, to).ok_or(NoMatch)?;
        let weight = |at: usize| {
            taps[at % to]
                .iter()
                .filter(|(source, _)| *source == at / to)
                .map(|(_, weight)| weight)
                .sum()
        };
        let weights = g.table(g.dtype(x), &[from, to], weight)?;
        let bias = g.filled(g.dtype(x), &[to], 0.0)?;
        Ok(g.transpose(x, &perm)
            .and_then(|lines| g.apply(Linear, &[lines, weights, bias]))?)
    };
    let columns = stretched(x, [0, 3, 2, 1], height, resize.height)?;
    stretched(columns, [0, 1, 3, 2], width, resize.width)
}

/// The NPU has a fast kernel only for a second operand that is broadcast.
pub(crate) fn put_larger_first(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(op @ (Binary::Add | Binary::Mul))), &[a, b]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let is_broadcast = g.dtype(value).is_float() && g.ty(a) != g.ty(value) && g.ty(b) == g.ty(value);
    require(is_broadcast)?;
    Ok(g.apply(op, &[b, a])?)
}

/// In fixed point the NPU sums one element after another. A product with a triangle of ones does all at once.
pub(crate) fn sum_by_product(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const LONGEST: usize = 1024;
    const FEWEST_LINES: usize = 64;
    let (Some(&Op::CumSum(CumSum { axis })), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let length = g.shape(x)[axis];
    require(g.dtype(x).is_float() && length <= LONGEST)?;
    let has_many_lines = g.ty(x).elements() / length >= FEWEST_LINES;
    require(cx.choose(
        g,
        Choice::SumByProduct,
        has_many_lines && cx.fixed_point_bits().is_some(),
    ))?;
    let triangle = g.table(g.dtype(x), &[length, length], |at| {
        f64::from(at / length <= at % length)
    })?;
    let bias = g.filled(g.dtype(x), &[length], 0.0)?;
    Ok(g.with_axis_last(x, axis, |g, lines| g.apply(Linear, &[lines, triangle, bias]))?)
}

/// In fp16, a mean over a window that is not square takes a thousand times as long if its stride is more than two.
pub(crate) fn mean_without_stride(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (
        Some(Op::Pool(Pool {
            kind: Pooling::Mean,
            window,
        })),
        &[x],
    ) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let is_square =
        matches!(window.0[..], [rows, columns] if rows.kernel == columns.kernel && rows.stride == columns.stride);
    let places = g.shape(value);
    let takes_strides = window
        .0
        .iter()
        .zip(&places[1..])
        .any(|(axis, &count)| axis.stride > 2 && count > 1);
    require(cx.in_fp16() && takes_strides && !is_square)?;
    let spans = window.0.iter().zip(1..).map(|(sliding, axis)| Span {
        axis,
        start: 0,
        step: sliding.stride as isize,
        len: places[axis],
    });
    let spans = spans.collect();
    let window = Window(window.0.iter().map(|&axis| WindowAxis { stride: 1, ..axis }).collect());
    let means = g.apply(
        Pool {
            kind: Pooling::Mean,
            window,
        },
        &[x],
    )?;
    Ok(g.apply(Slice { spans }, &[means])?)
}

/// In fixed point, a BatchNorm that no layer took in is faster as a depthwise convolution, which also takes in a Relu.
pub(crate) fn scale_by_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const FEWEST_PIXELS: usize = 49;
    let [scaled, bias] = g.as_binary(value, Binary::Add).ok_or(NoMatch)?;
    let [x, scale] = g.as_binary(scaled, Binary::Mul).ok_or(NoMatch)?;
    let [_, height, width, channels] = dims(g, x)?;
    let is_per_channel = |operand: Value| g.tensor(operand).is_some() && g.shape(operand) == [1, 1, 1, channels];
    require(g.dtype(x).is_float() && g.has_one_user(scaled) && is_per_channel(scale) && is_per_channel(bias))?;
    require(channels > 1 && g.quant_params(scale).is_none() && g.quant_params(bias).is_none())?;
    let is_image = height > 1 && height * width >= FEWEST_PIXELS && channels >= CHANNEL_BLOCK;
    require(cx.choose(g, Choice::ScaleByConv, is_image && cx.fixed_point_bits().is_some()))?;
    let bias = g.reshape(bias, &[channels])?;
    let conv = Conv {
        groups: channels,
        ..Conv::pointwise(2)
    };
    Ok(g.apply(conv, &[x, scale, bias])?)
}

/// A mask of one channel fills a thirty-second of each tile, and in 16 bits a Sigmoid pays for the whole tile.
pub(crate) fn pack_mask(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_CHANNELS: usize = 2;
    const FEWEST_PIXELS: usize = 64 * 64;
    const SATURATED: f32 = 20.0;
    let x = g.as_unary(value, Unary::Sigmoid).ok_or(NoMatch)?;
    let [batch, height, width, channels] = dims(g, x)?;
    require(channels <= MOST_CHANNELS && (width * channels).is_multiple_of(CHANNEL_BLOCK))?;
    let gains = cx.in_fp16() || cx.fixed_point_bits() == Some(16);
    require(cx.choose(g, Choice::PackMask, gains && height * width >= FEWEST_PIXELS))?;
    let mut packed = g.reshape(x, &[batch, height, width * channels / CHANNEL_BLOCK, CHANNEL_BLOCK])?;
    // In fp16 Qualcomm's compiler would move the Sigmoid back before the reshape.
    if cx.in_fp16() {
        packed = g.unary(Unary::clip(-SATURATED, SATURATED), packed)?;
    }
    let result = g.unary(Unary::Sigmoid, packed)?;
    Ok(g.reshape(result, &g.shape(value))?)
}
