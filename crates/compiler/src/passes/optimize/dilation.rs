//! Widely dilated convolutions.
//!
//! The NPU loads the whole area that a window spans. When the taps lie far apart most of that is never used, and much
//! of it is padding.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, Margin, Op, PadMode, Slice, Span, Window, WindowAxis},
};
use hexlift_tensor::for_each_index;

use crate::rewrite::{Choice, Context, Miss::NoMatch, Outcome, require};

const MAX_TAPS: usize = 25;

/// One position of the kernel, with the part of the image that it sees and the padding around its result.
struct Tap {
    position: Vec<usize>,
    spans: Vec<Span>,
    margins: Vec<Margin>,
}

/// The limits are where splitting began to win in Qualcomm's simulator. With few channels the sums cost more than the
/// loads that they save.
fn is_worth_splitting(window: &Window, channels: usize) -> bool {
    const TILE: usize = 8;
    const SPANNED_ELEMENTS: usize = 200_000;
    const SEQUENCE_CHANNELS: usize = 256;
    let spanned = window.0.iter().fold(channels, |elements, axis| {
        elements.saturating_mul(axis.receptive_field() + TILE - 1)
    });
    let dilation = window.0.iter().map(|axis| axis.dilation).max().unwrap_or(1);
    match window.0.len() {
        1 => dilation > 1 && channels >= SEQUENCE_CHANNELS,
        _ => dilation > 2 && spanned >= SPANNED_ELEMENTS,
    }
}

/// One 1x1 convolution for each tap, on just the part of the image that the tap sees, shifted into place and summed.
pub(crate) fn split_dilated_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(Op::Conv(Conv { window, groups: 1 })), &[x, weights, bias]) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let kernel = window.kernel();
    let image = g.shape(x);
    let output = g.shape(value);
    // A model that is already quantized has no encodings for the partial sums, and in 16 bits those cost too much.
    let can_sum = g.quant_params(weights).is_none() && cx.fixed_point_bits() != Some(16);
    if window.0.iter().all(|axis| axis.dilation == 1) || kernel.iter().product::<usize>() > MAX_TAPS || !can_sum {
        return Err(NoMatch);
    }
    let pays = is_worth_splitting(&window, image[image.len() - 1]);
    require(cx.choose(g, Choice::SplitDilatedConv, pays))?;
    let mut parts = Vec::new();
    for_each_index(&kernel, |tap| {
        let per_axis = window
            .0
            .iter()
            .enumerate()
            .map(|(i, &axis)| seen_by(axis, tap[i], i + 1, image[i + 1], output[i + 1]));
        if let Some((spans, margins)) = per_axis.collect() {
            parts.push(Tap {
                position: tap.to_vec(),
                spans,
                margins,
            });
        }
    });

    // The bias has to reach every position. It rides on a tap that does, if there is one.
    let carrier = parts
        .iter()
        .position(|tap| tap.margins.iter().all(|margin| margin.before + margin.after == 0));
    let zeros = g.filled(g.dtype(bias), &g.shape(bias), 0.0)?;
    let pointwise = Conv::pointwise(kernel.len());
    let mut sum = carrier.is_none().then_some(bias);
    for (
        index,
        Tap {
            position,
            spans,
            margins,
        },
    ) in parts.into_iter().enumerate()
    {
        let tap_weights = position
            .iter()
            .enumerate()
            .try_fold(weights, |weights, (axis, &at)| g.narrow(weights, axis, at, 1))?;
        let seen = g.apply(Slice { spans }, &[x])?;
        let part = g.apply(
            pointwise.clone(),
            &[seen, tap_weights, if carrier == Some(index) { bias } else { zeros }],
        )?;
        let placed = g.pad(part, margins, PadMode::ZEROS)?;
        sum = Some(match sum {
            Some(sum) => g.add(sum, placed)?,
            None => placed,
        });
    }
    sum.filter(|&sum| g.ty(sum) == g.ty(value)).ok_or(NoMatch)
}

/// The positions that a tap sees along one axis, and the places before and after those where it sees only padding.
fn seen_by(window: WindowAxis, tap: usize, axis: usize, size: usize, places: usize) -> Option<(Span, Margin)> {
    let mut inside = (0..places).filter_map(|place| Some((place, window.position(place, tap, size)?)));
    let (first_place, start) = inside.next()?;
    let len = inside.count() + 1;
    Some((
        Span {
            axis,
            start,
            step: window.stride as isize,
            len,
        },
        Margin {
            axis,
            before: first_place,
            after: places - first_place - len,
        },
    ))
}
