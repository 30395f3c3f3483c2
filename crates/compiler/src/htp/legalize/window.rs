//! Replaces the convolutions and pools that the NPU lacks.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    ops::{Binary, Conv, ConvTranspose, Margin, Op, PadMode, Pool, Pooling, Slice, Span, Window, WindowAxis},
};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

/// The NPU pools in two dimensions at most. A box can be pooled along one axis after another.
pub(crate) fn separate_pool(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Pool(Pool { kind, window })), &[mut x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(window.0.len() > 2)?;
    for (axis, sliding) in (1..).zip(&window.0) {
        let mut shape = g.shape(x);
        let lines = g.reshape(
            x,
            &[
                shape[..axis].iter().product(),
                shape[axis],
                shape[axis + 1..].iter().product(),
            ],
        )?;
        shape[axis] = g.ty(value).shape[axis];
        x = g
            .apply(
                Pool {
                    kind,
                    window: Window(vec![*sliding]),
                },
                &[lines],
            )
            .and_then(|pooled| g.reshape(pooled, &shape))?;
    }
    Ok(x)
}

/// The NPU's max pool has no dilation, and takes no integers.
pub(crate) fn pool_as_gathers(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (
        Some(Op::Pool(Pool {
            kind: Pooling::Max,
            window,
        })),
        &[x],
    ) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    if g.dtype(x).is_float() && window.0.iter().all(|axis| axis.dilation == 1) {
        return Err(NoMatch);
    }
    Ok(max_by_gathers(g, value, &window)?)
}

/// A max pool as the Maximum of what each tap sees. A tap in the padding is replaced by one of the same window.
pub(crate) fn max_by_gathers(g: &mut Graph, value: Value, window: &Window) -> Result<Value> {
    let mut x = g.operands(value)[0];
    for (axis, sliding) in (1..).zip(&window.0) {
        let size = g.ty(x).shape[axis];
        let places = g.ty(value).shape[axis];
        let seen = |tap: usize| {
            let inside = |place| {
                (tap..sliding.kernel)
                    .chain(0..tap)
                    .find_map(|tap| sliding.position(place, tap, size))
            };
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
}

/// In three dimensions the NPU's convolution has no dilation or groups. That is a sum of convolutions in one dimension
/// fewer, of the planes that each tap of the first axis sees.
pub(crate) fn stack_conv(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Conv(Conv { window, groups })), &[x, weights, bias]) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let is_plain = groups == 1 && window.0.iter().all(|axis| axis.dilation == 1);
    let (&depth, rest) = window
        .0
        .split_first()
        .filter(|(_, rest)| rest.len() > 1 + usize::from(is_plain))
        .ok_or(NoMatch)?;
    let shape = g.shape(x);
    let places = g.ty(value).shape[1];
    let padded = g.pad(
        x,
        [Margin {
            axis: 1,
            before: depth.before,
            after: depth.after,
        }],
        PadMode::ZEROS,
    )?;
    let zeros = g.filled(g.dtype(bias), &g.shape(bias), 0.0)?;
    let mut terms = Vec::new();
    for tap in 0..depth.kernel {
        let seen = Span {
            axis: 1,
            start: tap * depth.dilation,
            step: depth.stride as isize,
            len: places,
        };
        let planes = g.apply(Slice { spans: vec![seen] }, &[padded])?;
        let planes = g.reshape(planes, &[&[shape[0] * places], &shape[2..]].concat())?;
        let own = g.at(weights, 0, tap)?;
        let conv = Conv {
            window: Window(rest.to_vec()),
            groups,
        };
        terms.push(g.apply(conv, &[planes, own, if tap == 0 { bias } else { zeros }])?);
    }
    let sum = g.combine(Binary::Add, &terms)?;
    Ok(g.reshape(sum, &g.shape(value))?)
}

/// The NPU's average pool has no dilation.
pub(crate) fn dilated_mean_as_conv(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    mean_as_conv(g, value, |axis| axis.dilation > 1)
}

/// An average pool as a depthwise convolution, if one of its axes needs that.
pub(crate) fn mean_as_conv(g: &mut Graph, value: Value, needs_it: fn(&WindowAxis) -> bool) -> Outcome {
    let (
        Some(Op::Pool(Pool {
            kind: Pooling::Mean,
            window,
        })),
        &[x],
    ) = (g.op(value), g.operands(value))
    else {
        return Err(NoMatch);
    };
    require(window.0.iter().any(needs_it))?;
    let window = window.clone();
    let kernel = window.kernel();
    let groups = g.ty(x).shape[g.rank(x) - 1];
    let weight = 1.0 / kernel.iter().product::<usize>() as f64;
    let weights = g.filled(g.dtype(x), &[kernel, vec![1, groups]].concat(), weight)?;
    let bias = g.filled(g.dtype(x), &[groups], 0.0)?;
    Ok(g.apply(Conv { window, groups }, &[x, weights, bias])?)
}

/// A depthwise convolution cannot have both a dilation and a stride. A slice takes the strides afterwards.
pub(crate) fn stride_afterwards(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Conv(mut conv)), operands) = (g.op(value).cloned(), g.operands(value).to_vec()) else {
        return Err(NoMatch);
    };
    let has = |property: fn(&WindowAxis) -> usize| conv.window.0.iter().any(|axis| property(axis) > 1);
    if conv.groups == 1 || !has(|axis| axis.dilation) || !has(|axis| axis.stride) {
        return Err(NoMatch);
    }
    let span = |(axis, sliding): (usize, &mut WindowAxis)| Span {
        axis,
        start: 0,
        step: std::mem::replace(&mut sliding.stride, 1) as isize,
        len: g.ty(value).shape[axis],
    };
    let spans = (1..).zip(&mut conv.window.0).map(span).collect();
    let dense = g.apply(conv, &operands)?;
    Ok(g.apply(Slice { spans }, &[dense])?)
}

/// The NPU's transposed convolution has no dilation.
pub(crate) fn decompose_dilated_conv_transpose(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Some(Op::ConvTranspose(conv)) = g.op(value) else {
        return Err(NoMatch);
    };
    require(conv.window.0.iter().any(|axis| axis.dilation > 1))?;
    let conv = conv.clone();
    Ok(convolve_spread(g, conv, value)?)
}

/// The same as a transposed convolution: an ordinary one, with the kernel mirrored, of the image spread out with zeros.
pub(crate) fn convolve_spread(g: &mut Graph, conv: ConvTranspose, value: Value) -> Result<Value> {
    let [mut x, mut weights, bias] = [0, 1, 2].map(|index| g.operands(value)[index]);
    let ConvTranspose { mut window, groups, .. } = conv;
    for (index, window) in window.0.iter_mut().enumerate() {
        let axis = index + 1;
        x = spread(g, x, axis, window.stride)?;
        let mirrored = Span {
            axis: index,
            start: window.kernel - 1,
            step: -1,
            len: window.kernel,
        };
        weights = g.apply(Slice { spans: vec![mirrored] }, &[weights])?;

        // Padding wider than the window crops the image instead.
        let overhang = window.receptive_field() - 1;
        let needed = g.ty(value).shape[axis] + window.receptive_field() - 1;
        let cropped = window.before.saturating_sub(overhang);
        let before = overhang.saturating_sub(window.before);
        let kept = g.ty(x).shape[axis].saturating_sub(cropped).min(needed - before);
        x = g.narrow(x, axis, cropped, kept)?;
        *window = WindowAxis {
            stride: 1,
            before,
            after: needed - before - kept,
            ..*window
        };
    }
    g.apply(Conv { window, groups }, &[x, weights, bias])
}

/// Follows each position of an axis with `stride - 1` zeros.
fn spread(g: &mut Graph, x: Value, axis: usize, stride: usize) -> Result<Value> {
    let mut shape = g.shape(x);
    let rows = g.reshape(
        x,
        &[shape[..=axis].iter().product(), 1, shape[axis + 1..].iter().product()],
    )?;
    let padded = g.pad(
        rows,
        [Margin {
            axis: 1,
            before: 0,
            after: stride - 1,
        }],
        PadMode::ZEROS,
    )?;
    shape[axis] *= stride;
    g.reshape(padded, &shape)
}
