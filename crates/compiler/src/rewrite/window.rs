//! Replaces the convolutions and pools that the NPU lacks, or silently gets wrong.
//!
//! Each comment says what Qualcomm's emulator was seen to do, with QAIRT 2.51.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    ops::{Binary, Conv, ConvTranspose, Margin, Op, PadMode, Pool, Pooling, Slice, Span, Window, WindowAxis},
};

use super::Required;
use crate::rewrite::Context;

pub(super) const RULES: &[Required] = &[
    ("separate-pool", separate_pool),
    ("pool-as-gathers", pool_as_gathers),
    ("stack-conv", stack_conv),
    ("pool-as-conv", pool_as_conv),
    ("unfold-padding", unfold_padding),
    ("unfold-stride", unfold_stride),
    ("stride-afterwards", stride_afterwards),
    ("spell-out-conv-transpose", spell_out_conv_transpose),
];

/// It pools in two dimensions at most. A box can be pooled along one axis after another.
fn separate_pool(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Pool(Pool { kind, window }), &[mut x]) = (g.op(value)?.clone(), g.operands(value)) else { return None };
    let separated = || {
        for (axis, sliding) in (1..).zip(&window.0) {
            let mut shape = g.shape(x);
            let lines =
                g.reshape(x, &[shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()])?;
            shape[axis] = g.ty(value).shape[axis];
            x = g
                .apply(Pool { kind, window: Window(vec![*sliding]) }, &[lines])
                .and_then(|it| g.reshape(it, &shape))?;
        }
        Ok(x)
    };
    (window.0.len() > 2).then(separated)
}

/// Its maximum has no dilation, and takes no integers. A tap in the padding is replaced by one of the same window.
fn pool_as_gathers(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Pool(Pool { kind: Pooling::Max, window }), &[mut x]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    if g.dtype(x).is_float() && window.0.iter().all(|axis| axis.dilation == 1) {
        return None;
    }
    let mut gathered = || {
        for (axis, sliding) in (1..).zip(&window.0) {
            let (size, places) = (g.ty(x).shape[axis], g.ty(value).shape[axis]);
            let seen = |tap: usize| {
                let inside =
                    |place| (tap..sliding.kernel).chain(0..tap).find_map(|tap| sliding.position(place, tap, size));
                let positions: Option<Vec<_>> = (0..places).map(inside).collect();
                g.take(
                    x,
                    axis,
                    &positions.ok_or_else(|| NodeError::unsupported("a window sees only padding", MOVE_OUT))?,
                )
            };
            let taps = (0..sliding.kernel).map(seen).collect::<Result<Vec<_>>>()?;
            x = g.combine(Binary::Max, &taps)?;
        }
        Ok(x)
    };
    Some(gathered())
}

/// In three dimensions it has no dilation or groups. That is a sum of convolutions in one dimension fewer, of the planes
/// that each tap of the first axis sees.
fn stack_conv(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Conv(Conv { window, groups }), &[x, weights, bias]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    let is_plain = groups == 1 && window.0.iter().all(|axis| axis.dilation == 1);
    let (&depth, rest) = window.0.split_first().filter(|(_, rest)| rest.len() > 1 + usize::from(is_plain))?;
    let (shape, places) = (g.shape(x), g.ty(value).shape[1]);
    let mut stacked = || {
        let padded = g.pad(x, [Margin { axis: 1, before: depth.before, after: depth.after }], PadMode::ZEROS)?;
        let (zeros, mut terms) = (g.filled(g.dtype(bias), &g.shape(bias), 0.0)?, Vec::new());
        for tap in 0..depth.kernel {
            let seen = Span { axis: 1, start: tap * depth.dilation, step: depth.stride as isize, len: places };
            let planes = g.apply(Slice { spans: vec![seen] }, &[padded])?;
            let (planes, own) =
                (g.reshape(planes, &[&[shape[0] * places], &shape[2..]].concat())?, g.at(weights, 0, tap)?);
            let conv = Conv { window: Window(rest.to_vec()), groups };
            terms.push(g.apply(conv, &[planes, own, if tap == 0 { bias } else { zeros }])?);
        }
        g.combine(Binary::Add, &terms).and_then(|sum| g.reshape(sum, &g.shape(value)))
    };
    Some(stacked())
}

/// Its mean gives zeros for some paddings, and has no dilation. A depthwise convolution computes the same.
fn pool_as_conv(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Pool(Pool { kind: Pooling::Mean, window }), &[x]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    if window.0.iter().all(|axis| axis.before + axis.after == 0 && axis.dilation == 1) {
        return None;
    }
    let (kernel, groups) = (window.kernel(), *g.shape(x).last()?);
    let share = 1.0 / kernel.iter().product::<usize>() as f64;
    let convolved = || {
        let weights = g.filled(g.dtype(x), &[kernel, vec![1, groups]].concat(), share)?;
        let bias = g.filled(g.dtype(x), &[groups], 0.0)?;
        g.apply(Conv { window, groups }, &[x, weights, bias])
    };
    Some(convolved())
}

/// Takes the leading padding out of a window that cannot be trusted with it.
fn unfold_padding(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (mut op, operands) = (g.op(value)?.clone(), g.operands(value).to_vec());
    let (window, mode, is_unsafe): (_, _, fn(&WindowAxis) -> bool) = match &mut op {
        // It reads outside the image if the first window lies wholly in the padding.
        Op::Conv(conv) => (&mut conv.window, PadMode::ZEROS, |axis| axis.before >= axis.receptive_field()),
        // It misplaces strided windows that begin in the padding, if they are even or lie half in it. A repeated edge
        // changes no maximum.
        Op::Pool(Pool { kind: Pooling::Max, window }) => (window, PadMode::Edge, |axis| {
            axis.stride > 1 && axis.dilation == 1 && (axis.kernel % 2 == 0 || 2 * axis.before >= axis.kernel)
        }),
        _ => return None,
    };
    let unsafe_axes = window.0.iter_mut().zip(1..).filter(|(window, _)| is_unsafe(window));
    let margins =
        unsafe_axes.map(|(window, axis)| Margin { axis, before: std::mem::take(&mut window.before), after: 0 });
    Some(g.pad(operands[0], margins, mode).and_then(|padded| g.apply(op, &[&[padded], &operands[1..]].concat())))
}

/// Its maximum crashes on a window that is one column wide and skips columns. A slice skips them instead.
fn unfold_stride(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Pool(mut pool), &[x]) = (g.op(value)?.clone(), g.operands(value)) else { return None };
    let axis = pool.window.0.len();
    let columns = pool.window.0.last_mut().filter(|it| it.kernel == 1 && it.stride > 1 && it.before + it.after == 0)?;
    let step = std::mem::replace(&mut columns.stride, 1) as isize;
    let kept = Span { axis, start: 0, step, len: g.ty(value).shape[axis] };
    Some(g.apply(Slice { spans: vec![kept] }, &[x]).and_then(|x| g.apply(pool, &[x])))
}

/// A depthwise convolution cannot have both a dilation and a stride. A slice takes the strides afterwards.
fn stride_afterwards(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Conv(mut conv), operands) = (g.op(value)?.clone(), g.operands(value).to_vec()) else { return None };
    let has = |property: fn(&WindowAxis) -> usize| conv.window.0.iter().any(|axis| property(axis) > 1);
    if conv.groups == 1 || !has(|axis| axis.dilation) || !has(|axis| axis.stride) {
        return None;
    }
    let span = |(axis, sliding): (usize, &mut WindowAxis)| Span {
        axis,
        start: 0,
        step: std::mem::replace(&mut sliding.stride, 1) as isize,
        len: g.ty(value).shape[axis],
    };
    let spans = (1..).zip(&mut conv.window.0).map(span).collect();
    Some(g.apply(conv, &operands).and_then(|dense| g.apply(Slice { spans }, &[dense])))
}

/// Its own has no dilation, and is wrong with output padding or in three dimensions. The same is an ordinary
/// convolution, with the kernel mirrored, of the image spread out with zeros.
fn spell_out_conv_transpose(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let Op::ConvTranspose(conv) = g.op(value)?.clone() else { return None };
    (!conv.is_native()).then(|| convolve_spread(g, conv, value))
}

fn convolve_spread(g: &mut Graph, conv: ConvTranspose, value: Value) -> Result<Value> {
    let [mut x, mut weights, bias] = [0, 1, 2].map(|index| g.operands(value)[index]);
    let ConvTranspose { mut window, groups, .. } = conv;
    for (index, window) in window.0.iter_mut().enumerate() {
        let axis = index + 1;
        x = spread(g, x, axis, window.stride)?;
        let mirrored = Span { axis: index, start: window.kernel - 1, step: -1, len: window.kernel };
        weights = g.apply(Slice { spans: vec![mirrored] }, &[weights])?;

        // Padding wider than the window crops the image instead.
        let (overhang, needed) = (window.receptive_field() - 1, g.ty(value).shape[axis] + window.receptive_field() - 1);
        let (cropped, before) = (window.before.saturating_sub(overhang), overhang.saturating_sub(window.before));
        let kept = g.ty(x).shape[axis].saturating_sub(cropped).min(needed - before);
        x = g.narrow(x, axis, cropped, kept)?;
        *window = WindowAxis { stride: 1, before, after: needed - before - kept, ..*window };
    }
    g.apply(Conv { window, groups }, &[x, weights, bias])
}

/// Follows each position of an axis with `stride - 1` zeros.
fn spread(g: &mut Graph, x: Value, axis: usize, stride: usize) -> Result<Value> {
    let mut shape = g.shape(x);
    let rows = g.reshape(x, &[shape[..=axis].iter().product(), 1, shape[axis + 1..].iter().product()])?;
    let padded = g.pad(rows, [Margin { axis: 1, before: 0, after: stride - 1 }], PadMode::ZEROS)?;
    shape[axis] *= stride;
    g.reshape(padded, &shape)
}
