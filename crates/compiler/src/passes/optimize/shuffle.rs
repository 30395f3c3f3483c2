//! Recognizes the shuffles of pixels and channels, which arrive as a transpose between two reshapes.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, DepthToSpace},
};

use crate::rewrite::{
    Choice, Context,
    Miss::NoMatch,
    Outcome,
    patterns::{as_transpose, dims, unreshaped},
    require,
};

/// A channels-first image, the shape into which it is split, and the new order of those axes.
fn as_shuffle(g: &Graph, value: Value) -> Option<(Value, Vec<usize>, Vec<usize>)> {
    let (split, perm) = as_transpose(g, unreshaped(g, value)?)?;
    let x = unreshaped(g, split)?;
    (g.rank(x) == 4 && g.dtype(x).is_float()).then(|| (x, g.shape(split), perm))
}

pub(crate) fn fuse_depth_to_space(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (x, split, perm) = as_shuffle(g, value).ok_or(NoMatch)?;
    let [n, _, h, w] = dims(g, x)?;
    let [_, channels, height, _] = dims(g, value)?;
    let size = height / h;
    let (by_channel, expected) = match perm[..] {
        [0, 1, 4, 2, 5, 3] => (true, [n, channels, size, size, h, w]),
        [0, 3, 4, 1, 5, 2] => (false, [n, size, size, channels, h, w]),
        _ => return Err(NoMatch),
    };
    if size < 2 || split != expected || g.shape(value) != [n, channels, h * size, w * size] {
        return Err(NoMatch);
    }
    require(cx.choose(g, Choice::FuseDepthToSpace, true))?;
    Ok(g.with_axis_last(x, 1, |g, image| g.apply(DepthToSpace { size, by_channel }, &[image]))?)
}

/// Weights of zero and one move finite numbers exactly, and the image stays in the NPU's layout.
pub(crate) fn shuffle_by_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_CHANNELS: usize = 1024;
    let (x, split, perm) = as_shuffle(g, value).ok_or(NoMatch)?;
    let ([n, channels, h, w], &[_, groups, each, _, _]) = (dims(g, x)?, &split[..]) else {
        return Err(NoMatch);
    };
    if perm != [0, 2, 1, 3, 4] || split != [n, groups, each, h, w] || g.ty(value) != g.ty(x) || channels > MOST_CHANNELS
    {
        return Err(NoMatch);
    }
    let pays = channels <= MOST_CHANNELS / 2 && !g.passes_an_input(x) && cx.can_add_activations();
    require(cx.choose(g, Choice::ShuffleByConv, pays))?;
    let source = |output: usize| output % groups * each + output / groups;
    let weight = |at: usize| f64::from(at / channels == source(at % channels));
    let weights = g.table(g.dtype(x), &[1, 1, channels, channels], weight)?;
    let bias = g.filled(g.dtype(x), &[channels], 0.0)?;
    Ok(g.with_axis_last(x, 1, |g, image| g.apply(Conv::pointwise(2), &[image, weights, bias]))?)
}
