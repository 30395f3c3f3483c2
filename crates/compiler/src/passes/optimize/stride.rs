//! Convolutions that take strides over few channels, as the first layer of an audio or a vision model does.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, Margin, Op, PadMode, SpaceToDepth, Window, WindowAxis},
};

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{Choice, Context, Miss::NoMatch, Outcome, patterns::dims, require},
};

/// Where folding began to win in Qualcomm's simulator.
const SHORTEST_STRIDE: usize = 8;

/// The positions within one stride become channels, which leaves a short convolution with no stride.
pub(crate) fn fold_stride(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(Op::Conv(Conv { window, groups: 1 })), &[x, weights, bias]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let (&[axis], &[batch, length, channels], &[_, places, outputs]) =
        (&window.0[..], &g.shape(x)[..], &g.shape(value)[..])
    else {
        return Err(NoMatch);
    };
    // In 16-bit fixed point the padding can cost ten times the convolution.
    let is_allowed = g.quant_params(weights).is_none() && cx.fixed_point_bits() != Some(16);
    if axis.stride == 1 || axis.dilation > 1 || channels >= CHANNEL_BLOCK || !is_allowed {
        return Err(NoMatch);
    }
    require(cx.choose(g, Choice::FoldStride, axis.stride >= SHORTEST_STRIDE))?;
    let taps = axis.kernel.div_ceil(axis.stride);
    let rows = places + taps - 1;
    let depth = axis.stride * channels;
    let after = (rows * axis.stride).saturating_sub(axis.before + length);
    let x = g.pad(
        x,
        [Margin {
            axis: 1,
            before: axis.before,
            after,
        }],
        PadMode::ZEROS,
    )?;
    let x = g.narrow(x, 1, 0, rows * axis.stride)?;
    let unused_taps = Margin {
        axis: 0,
        before: 0,
        after: taps * axis.stride - axis.kernel,
    };
    let weights = g.pad(weights, [unused_taps], PadMode::ZEROS)?;
    let operands = [
        g.reshape(x, &[batch, rows, depth])?,
        g.reshape(weights, &[taps, depth, outputs])?,
        bias,
    ];
    Ok(g.apply(
        Conv {
            window: Window(vec![WindowAxis {
                kernel: taps,
                ..WindowAxis::POINT
            }]),
            groups: 1,
        },
        &operands,
    )?)
}

/// A window that takes strides, as one that slides over blocks of one stride each.
struct OverBlocks {
    window: WindowAxis,
    /// The zeros that fill the kernel up to whole blocks.
    unused_taps: Margin,
}

impl OverBlocks {
    /// For this axis of the kernel of a convolution from `x` to `y`.
    fn new(g: &Graph, sliding: WindowAxis, axis: usize, [x, y]: [Value; 2]) -> Option<Self> {
        let stride = sliding.stride;
        let size = g.ty(x).shape[axis + 1];
        let places = g.ty(y).shape[axis + 1];
        if stride == 1 || sliding.dilation > 1 || !size.is_multiple_of(stride) {
            return None;
        }
        let before = sliding.before.div_ceil(stride);
        let leading = before * stride - sliding.before;
        let kernel = (leading + sliding.kernel).div_ceil(stride);
        let after = (places + kernel - 1).checked_sub(before + size / stride)?;
        let unused_taps = Margin {
            axis,
            before: leading,
            after: kernel * stride - leading - sliding.kernel,
        };
        Some(Self {
            window: WindowAxis {
                kernel,
                before,
                after,
                ..WindowAxis::POINT
            },
            unused_taps,
        })
    }
}

/// The window and the operands, if `value` is a convolution of an image with weights that may be padded. Those
/// that came with quantization parameters would lose them.
fn as_image_conv(g: &Graph, value: Value) -> Option<([WindowAxis; 2], [Value; 3])> {
    let (Op::Conv(Conv { window, groups: 1 }), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    g.quant_params(weights)
        .is_none()
        .then_some((window.0[..].try_into().ok()?, [x, weights, bias]))
}

/// Folds the strides of both axes of an image into the channels. Qualcomm's compiler does that by itself only where
/// the windows do not overlap.
pub(crate) fn space_to_depth(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_CHANNELS: usize = 4;
    const LONGEST_STRIDE: usize = 4;
    const LONGEST_SHORT_KERNEL: usize = 5;
    let ([rows, columns], [x, weights, bias]) = as_image_conv(g, value).ok_or(NoMatch)?;
    let stride = rows.stride;
    let [.., channels, outputs] = dims::<4>(g, weights)?;
    let down = OverBlocks::new(g, rows, 0, [x, value]).ok_or(NoMatch)?;
    let across = OverBlocks::new(g, columns, 1, [x, value]).ok_or(NoMatch)?;
    if columns.stride != stride || rows.kernel.min(columns.kernel) <= stride || channels >= CHANNEL_BLOCK {
        return Err(NoMatch);
    }
    // In fp16 a short kernel gains only where the image has to be rearranged anyway.
    let is_ready = cx.in_fp16() && g.op(x).is_none() && rows.kernel <= LONGEST_SHORT_KERNEL;
    let pays = channels <= MOST_CHANNELS && stride <= LONGEST_STRIDE && !is_ready;
    require(cx.choose(g, Choice::SpaceToDepth, pays))?;
    let height = down.window.kernel;
    let width = across.window.kernel;
    let weights = g.pad(weights, [down.unused_taps, across.unused_taps], PadMode::ZEROS)?;
    let weights = g.reshape(weights, &[height, stride, width, stride * channels * outputs])?;
    let weights = g.transpose(weights, &[0, 2, 1, 3])?;
    let weights = g.reshape(weights, &[height, width, stride * stride * channels, outputs])?;
    let blocks = g.apply(SpaceToDepth(stride), &[x])?;
    Ok(g.apply(
        Conv {
            window: Window(vec![down.window, across.window]),
            groups: 1,
        },
        &[blocks, weights, bias],
    )?)
}

/// Folds the stride of the columns alone into the channels, which moves no data.
pub(crate) fn fold_column_stride(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const NARROWEST_KERNEL: usize = 5;
    let ([rows, columns], [x, weights, bias]) = as_image_conv(g, value).ok_or(NoMatch)?;
    let [batch, height, width, channels] = dims(g, x)?;
    let outputs = g.ty(bias).elements();
    let depth = columns.stride * channels;
    let across = OverBlocks::new(g, columns, 1, [x, value]).ok_or(NoMatch)?;
    require(depth <= CHANNEL_BLOCK)?;
    let pays = cx.fixed_point_bits().is_some() && columns.kernel >= NARROWEST_KERNEL;
    require(cx.choose(g, Choice::FoldColumnStride, pays))?;
    let weights = g.pad(weights, [across.unused_taps], PadMode::ZEROS)?;
    let x = g.reshape(x, &[batch, height, width / columns.stride, depth])?;
    let operands = [
        x,
        g.reshape(weights, &[rows.kernel, across.window.kernel, depth, outputs])?,
        bias,
    ];
    Ok(g.apply(
        Conv {
            window: Window(vec![rows, across.window]),
            groups: 1,
        },
        &operands,
    )?)
}
