//! Faults in convolutions and pools that show in any plan for them.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    ops::{Concat, Conv, ConvTranspose, Margin, Op, PadMode, Pool, Pooling, Slice, Span, Unary, Window, WindowAxis},
    workload::{LONGEST_AXIS, PIECE},
};

use crate::{
    htp::{
        errata::{Erratum, QAIRT_2_51, Workaround},
        legalize::{
            wide::pieces,
            window::{convolve_spread, mean_as_conv},
        },
    },
    rewrite::{
        Affected, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{dims, unreshaped},
        require,
    },
};

pub(super) const ERRATA: &[Erratum] = &[
    PADDED_AVERAGE,
    WIDE_PADDING,
    PADDED_MAX_POOL,
    COLUMN_POOL,
    OUTPUT_PADDING,
    LONG_WINDOW,
    THIN_CONV,
];

pub(crate) const PADDED_AVERAGE: Erratum = Erratum {
    name: "padded-average",
    fault: "An average pool gives zeros for some paddings",
    remedy: "a depthwise convolution",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(padded_mean_as_conv),
};

fn padded_mean_as_conv(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    mean_as_conv(g, value, |axis| axis.before + axis.after > 0)
}

pub(crate) const WIDE_PADDING: Erratum = Erratum {
    name: "wide-padding",
    fault: "A convolution reads outside the image if its first window lies wholly in the padding",
    remedy: "the padding first",
    affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
    workaround: Workaround::Graph(pad_before_conv),
};

fn pad_before_conv(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Some(Op::Conv(conv)) = g.op(value) else {
        return Err(NoMatch);
    };
    let mut conv = conv.clone();
    let margins = take_leading_padding(&mut conv.window, |axis| axis.before >= axis.receptive_field());
    apply_after_padding(g, value, conv.into(), margins, PadMode::ZEROS)
}

/// Takes the leading padding out of the axes of a window that cannot be trusted with it.
fn take_leading_padding(window: &mut Window, is_faulty: fn(&WindowAxis) -> bool) -> Vec<Margin> {
    let mut margins = Vec::new();
    for (axis, sliding) in (1..).zip(&mut window.0) {
        if is_faulty(sliding) {
            margins.push(Margin {
                axis,
                before: std::mem::take(&mut sliding.before),
                after: 0,
            });
        }
    }
    margins
}

fn apply_after_padding(g: &mut Graph, value: Value, op: Op, margins: Vec<Margin>, mode: PadMode) -> Outcome {
    require(margins.iter().any(|margin| margin.before > 0))?;
    let mut operands = g.operands(value).to_vec();
    operands[0] = g.pad(operands[0], margins, mode)?;
    Ok(g.apply(op, &operands)?)
}

pub(crate) const PADDED_MAX_POOL: Erratum = Erratum {
    name: "padded-max-pool",
    fault: "A max pool misplaces strided windows that begin in the padding, if they are even or lie half in it",
    remedy: "the edge repeated first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(pad_before_max_pool),
};

/// A repeated edge changes no maximum.
fn pad_before_max_pool(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Some(Op::Pool(pool @ Pool { kind: Pooling::Max, .. })) = g.op(value) else {
        return Err(NoMatch);
    };
    let mut pool = pool.clone();
    let margins = take_leading_padding(&mut pool.window, |axis| {
        axis.stride > 1 && axis.dilation == 1 && (axis.kernel % 2 == 0 || 2 * axis.before >= axis.kernel)
    });
    apply_after_padding(g, value, pool.into(), margins, PadMode::Edge)
}

pub(crate) const COLUMN_POOL: Erratum = Erratum {
    name: "column-pool",
    fault: "A max pool crashes on a window that is one column wide and skips columns",
    remedy: "a slice first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(unfold_stride),
};

fn unfold_stride(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Pool(mut pool)), &[x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    let axis = pool.window.0.len();
    let columns = pool
        .window
        .0
        .last_mut()
        .filter(|last| last.kernel == 1 && last.stride > 1 && last.before + last.after == 0)
        .ok_or(NoMatch)?;
    let step = std::mem::replace(&mut columns.stride, 1) as isize;
    let kept = Span {
        axis,
        start: 0,
        step,
        len: g.ty(value).shape[axis],
    };
    let x = g.apply(Slice { spans: vec![kept] }, &[x])?;
    Ok(g.apply(pool, &[x])?)
}

pub(crate) const OUTPUT_PADDING: Erratum = Erratum {
    name: "output-padding",
    fault: "A transposed convolution is wrong with output padding, and in three dimensions",
    remedy: "a convolution of the image spread out with zeros",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(decompose_conv_transpose),
};

fn decompose_conv_transpose(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Some(Op::ConvTranspose(conv)) = g.op(value) else {
        return Err(NoMatch);
    };
    require(!conv.is_native())?;
    let conv = conv.clone();
    Ok(convolve_spread(g, conv, value)?)
}

pub(crate) const LONG_WINDOW: Erratum = Erratum {
    name: "long-window",
    fault: "A strided convolution is wrong beyond 65,536 positions",
    remedy: "pieces",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(split_long_window),
};

/// Any convolution takes minutes to compile well before the fault shows, so the pieces are shorter.
fn split_long_window(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let (Op::Conv(Conv { window, .. }) | Op::Pool(Pool { window, .. })) = &op else {
        return Err(NoMatch);
    };
    let (axis, &sliding) = (1..)
        .zip(&window.0)
        .find(|&(axis, _)| g.ty(operands[0]).shape[axis] > LONGEST_AXIS)
        .ok_or(NoMatch)?;
    let size = g.ty(operands[0]).shape[axis];
    let places = g.ty(value).shape[axis];
    let too_wide = || NodeError::unsupported("its window or its padding is too wide to split its long axis", MOVE_OUT);
    let Some(room) = LONGEST_AXIS.checked_sub(sliding.receptive_field()) else {
        return Err(too_wide().into());
    };
    let piece = |(first, count): (usize, usize)| {
        // In the padded axis.
        let from = first * sliding.stride;
        let to = (first + count - 1) * sliding.stride + sliding.receptive_field();
        let start = from.saturating_sub(sliding.before);
        let end = to.saturating_sub(sliding.before).min(size);
        let before = sliding.before.saturating_sub(from);
        let after = to.saturating_sub(sliding.before + size);
        let mut op = op.clone();
        let length = end
            .checked_sub(start)
            .filter(|&length| length > 0)
            .ok_or_else(too_wide)?;
        if let Op::Conv(Conv { window, .. }) | Op::Pool(Pool { window, .. }) = &mut op {
            window.0[axis - 1] = WindowAxis {
                before,
                after,
                ..sliding
            };
        }
        let part = g.narrow(operands[0], axis, start, length)?;
        g.apply(op, &[&[part], &operands[1..]].concat())
    };
    let most = PIECE.min(room / sliding.stride + 1);
    let parts = pieces(places, most).map(piece).collect::<Result<Vec<_>>>();
    let parts = parts?;
    Ok(g.concat(&parts, axis)?)
}

pub(crate) const THIN_CONV: Erratum = Erratum {
    name: "thin-conv",
    fault: "In fp16, a padded convolution that keeps the shape of one row or one column is wrong before a reshape",
    remedy: "a Clip that changes nothing after it",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(pin_reshape_after_conv),
};

/// The compiler takes a convolution that keeps the shape of one row or one column for a fully connected layer, whatever
/// its kernel, and moves a reshape before it. A clip that changes nothing holds the reshape in place.
fn pin_reshape_after_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let sums = unreshaped(g, value)
        .filter(|&sums| cx.may_be_fp16(g, sums))
        .ok_or(NoMatch)?;
    let (Some(Op::Conv(conv)), [batch, height, width, channels]) = (g.op(sums), dims(g, sums)?) else {
        return Err(NoMatch);
    };
    let shape = g.shape(value);
    let is_padded = conv.window.0.iter().any(|axis| axis.before + axis.after > 0);
    let keeps_shape = g.shape(g.operands(sums)[0])[1..3] == [height, width];
    let only_drops_units = [batch, height, width, channels].ends_with(&shape);
    if !is_padded || !keeps_shape || height.min(width) > 1 || shape.last() != Some(&channels) || only_drops_units {
        return Err(NoMatch);
    }
    let clipped = g.unary(Unary::BARRIER, sums)?;
    Ok(g.reshape(clipped, &shape)?)
}

/// The part of the workaround for `hidden-seam` that looks through reshapes. The fault shows if the seam
/// falls on a tile's edge.
pub(in crate::htp::errata) fn separate_concat_from_window(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let (Op::Conv(Conv { window, .. })
    | Op::ConvTranspose(ConvTranspose { window, .. })
    | Op::Pool(Pool { window, .. })) = &op
    else {
        return Err(NoMatch);
    };
    require(window.0[0].kernel > 1)?;
    let [batch, height, _, _] = dims(g, operands[0])?;
    let mut source = operands[0];
    while let Some(earlier) = unreshaped(g, source).or(g.as_unary(source, Unary::RELU)) {
        source = earlier;
    }
    let Some(&Op::Concat(Concat { axis })) = g.op(source) else {
        return Err(NoMatch);
    };
    if g.shape(source)[..=axis].iter().product::<usize>() != batch * height || g.shape(source)[axis] != height {
        return Err(NoMatch);
    }
    let clipped = g.unary(Unary::BARRIER, operands[0])?;
    Ok(g.apply(op, &[&[clipped], &operands[1..]].concat())?)
}
