//! Convolutions that take strides over few channels, as the first layer of an audio or a vision model does.

use super::Rule;
use crate::{
    graph::{Graph, Value},
    ops::{Conv, Margin, Op, PadMode, Window, WindowAxis},
};

pub(super) const RULES: &[Rule] = &[("fold-stride", fold_stride), ("fold-column-stride", fold_column_stride)];

/// Where folding began to win in Qualcomm's simulator.
const SHORTEST_STRIDE: usize = 8;
/// The NPU works on this many channels at once, however few there are.
const CHANNEL_BLOCK: usize = 32;

/// The positions within one stride become channels, which leaves a short convolution with no stride.
fn fold_stride(g: &mut Graph, value: Value) -> Option<Value> {
    let (Op::Conv(Conv { window, groups: 1 }), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    let (&[axis], &[batch, length, channels], &[_, places, outputs]) =
        (&window.0[..], &g.shape(x)[..], &g.shape(value)[..])
    else {
        return None;
    };
    // In 16-bit fixed point the padding can cost ten times the convolution.
    let is_allowed = g.grid(weights).is_none() && g.fixed_point_bits != Some(16);
    if axis.stride < SHORTEST_STRIDE || axis.dilation > 1 || channels >= CHANNEL_BLOCK || !is_allowed {
        return None;
    }
    let taps = axis.kernel.div_ceil(axis.stride);
    let (rows, depth) = (places + taps - 1, axis.stride * channels);
    let after = (rows * axis.stride).saturating_sub(axis.before + length);
    let mut folded = || {
        let x = g.pad(x, [Margin { axis: 1, before: axis.before, after }], PadMode::ZEROS)?;
        let x = g.narrow(x, 1, 0, rows * axis.stride)?;
        let unused_taps = Margin { axis: 0, before: 0, after: taps * axis.stride - axis.kernel };
        let weights = g.pad(weights, [unused_taps], PadMode::ZEROS)?;
        let operands = [g.reshape(x, &[batch, rows, depth])?, g.reshape(weights, &[taps, depth, outputs])?, bias];
        g.apply(Conv { window: Window(vec![WindowAxis { kernel: taps, ..WindowAxis::POINT }]), groups: 1 }, &operands)
    };
    folded().ok()
}

/// The same for the columns of an image, where it moves nothing: the kernel is widened with zeros instead.
fn fold_column_stride(g: &mut Graph, value: Value) -> Option<Value> {
    const NARROWEST_KERNEL: usize = 5;
    let (Op::Conv(Conv { window, groups: 1 }), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    let (&[rows, columns], &[batch, height, width, channels], &[_, _, places, outputs]) =
        (&window.0[..], &g.shape(x)[..], &g.shape(value)[..])
    else {
        return None;
    };
    let (stride, depth) = (columns.stride, columns.stride * channels);
    let pays =
        g.fixed_point_bits.is_some() && stride > 1 && columns.kernel >= NARROWEST_KERNEL && depth <= CHANNEL_BLOCK;
    if !pays || columns.dilation > 1 || !width.is_multiple_of(stride) || g.grid(weights).is_some() {
        return None;
    }
    let before = columns.before.div_ceil(stride);
    let leading = before * stride - columns.before;
    let kernel = (leading + columns.kernel).div_ceil(stride);
    let after = (places + kernel - 1).checked_sub(before + width / stride)?;
    let mut folded = || {
        let unused_taps = Margin { axis: 1, before: leading, after: kernel * stride - leading - columns.kernel };
        let weights = g.pad(weights, [unused_taps], PadMode::ZEROS)?;
        let x = g.reshape(x, &[batch, height, width / stride, depth])?;
        let operands = [x, g.reshape(weights, &[rows.kernel, kernel, depth, outputs])?, bias];
        let window = Window(vec![rows, WindowAxis { kernel, before, after, ..WindowAxis::POINT }]);
        g.apply(Conv { window, groups: 1 }, &operands)
    };
    folded().ok()
}
