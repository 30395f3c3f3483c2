//! Convolutions that take long strides over a thin sequence, as the first layer of an audio model does.

use super::Rule;
use crate::{
    graph::{Graph, Value},
    ops::{Conv, Margin, Op, PadMode, Window, WindowAxis},
};

pub(super) const RULES: &[Rule] = &[("fold-stride", fold_stride)];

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
    if axis.stride < SHORTEST_STRIDE || axis.dilation > 1 || channels >= CHANNEL_BLOCK || g.grid(weights).is_some() {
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
