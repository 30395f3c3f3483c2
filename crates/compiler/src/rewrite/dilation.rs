//! Widely dilated convolutions.
//!
//! The NPU loads the whole area that a window spans. When the taps lie far apart most of that is never used, and much
//! of it is padding.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, Margin, Op, PadMode, Slice, Span, Window, WindowAxis},
};
use hexlift_tensor::for_each_index;

use super::{Choice, Rule};
use crate::rewrite::Context;

pub(super) const RULES: &[Rule] = &[(Choice::SplitDilatedConv.name(), split_dilated_conv)];

const MAX_TAPS: usize = 25;

/// The limits are where splitting began to win in Qualcomm's simulator. With few channels the sums cost more than the
/// loads that they save.
fn is_worth_splitting(window: &Window, channels: usize) -> bool {
    const TILE: usize = 8;
    const SPANNED_ELEMENTS: usize = 200_000;
    const SEQUENCE_CHANNELS: usize = 256;
    let spanned =
        window.0.iter().fold(channels, |elements, axis| elements.saturating_mul(axis.receptive_field() + TILE - 1));
    let dilation = window.0.iter().map(|axis| axis.dilation).max().unwrap_or(1);
    match window.0.len() {
        1 => dilation > 1 && channels >= SEQUENCE_CHANNELS,
        _ => dilation > 2 && spanned >= SPANNED_ELEMENTS,
    }
}

/// One 1x1 convolution for each tap, on just the part of the image that the tap sees, shifted into place and summed.
fn split_dilated_conv(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    let (Op::Conv(Conv { window, groups: 1 }), &[x, weights, bias]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    let (kernel, image, output) = (window.kernel(), g.shape(x), g.shape(value));
    // A model that is already quantized has no encodings for the partial sums, and in 16 bits those cost too much.
    let can_sum = g.quant_params(weights).is_none() && cx.fixed_point_bits() != Some(16);
    if window.0.iter().all(|axis| axis.dilation == 1) || kernel.iter().product::<usize>() > MAX_TAPS || !can_sum {
        return None;
    }
    cx.choose(g, Choice::SplitDilatedConv, is_worth_splitting(&window, image[image.len() - 1]))?;
    let mut parts = Vec::new();
    for_each_index(&kernel, |tap| {
        let per_axis =
            window.0.iter().enumerate().map(|(i, &axis)| seen_by(axis, tap[i], i + 1, image[i + 1], output[i + 1]));
        parts.extend(per_axis.collect::<Option<(Vec<Span>, Vec<Margin>)>>().map(|seen| (tap.to_vec(), seen)));
    });

    // The bias has to reach every position. It rides on a tap that does, if there is one.
    let carrier =
        parts.iter().position(|(_, (_, margins))| margins.iter().all(|margin| margin.before + margin.after == 0));
    let zeros = g.filled(g.dtype(bias), &g.shape(bias), 0.0).ok()?;
    let pointwise = Conv::pointwise(kernel.len());
    let mut sum = carrier.is_none().then_some(bias);
    for (index, (tap, (spans, margins))) in parts.into_iter().enumerate() {
        let tap_weights =
            tap.iter().enumerate().try_fold(weights, |weights, (axis, &at)| g.narrow(weights, axis, at, 1)).ok()?;
        let seen = g.apply(Slice { spans }, &[x]).ok()?;
        let part =
            g.apply(pointwise.clone(), &[seen, tap_weights, if carrier == Some(index) { bias } else { zeros }]).ok()?;
        let placed = g.pad(part, margins, PadMode::ZEROS).ok()?;
        sum = Some(sum.map_or(Ok(placed), |sum| g.add(sum, placed)).ok()?);
    }
    sum.filter(|&sum| g.ty(sum) == g.ty(value))
}

/// The positions that a tap sees along one axis, and the places before and after those where it sees only padding.
fn seen_by(window: WindowAxis, tap: usize, axis: usize, size: usize, places: usize) -> Option<(Span, Margin)> {
    let mut inside = (0..places).filter_map(|place| Some((place, window.position(place, tap, size)?)));
    let (first_place, start) = inside.next()?;
    let len = inside.count() + 1;
    Some((
        Span { axis, start, step: window.stride as isize, len },
        Margin { axis, before: first_place, after: places - first_place - len },
    ))
}
