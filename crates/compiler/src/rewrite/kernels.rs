//! Picks, among operators that compute the same, the one for which the NPU has the faster kernel.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Conv, Linear, Op, Pool, Pooling, Reduction, Window, WindowAxis},
};

use super::{Choice, Rule, layout::as_transpose};
use crate::rewrite::Context;

/// These come after the layout pass, and keep the layout that it chose.
pub(super) const RULES: &[Rule] = &[
    (Choice::PoolMean.name(), pool_mean),
    (Choice::UngroupConv.name(), ungroup_conv),
    (Choice::ResizeByProducts.name(), resize_by_products),
    ("put-larger-first", put_larger_first),
];

/// The pool is faster only if its stride is its size.
fn pool_mean(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    const LONGEST_SIDE: usize = 128;
    let (Op::Reduce(reduce), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let [batch, height, width, channels] = g.dims(x).ok()?;
    let is_image_mean = reduce.kind == Reduction::Mean && g.shape(value) == [batch, 1, 1, channels];
    if !is_image_mean || !g.dtype(x).is_float() || height.min(width) < 2 || height.max(width) > LONGEST_SIDE {
        return None;
    }
    cx.choose(g, Choice::PoolMean, true)?;
    let window =
        Window([height, width].map(|size| WindowAxis { kernel: size, stride: size, ..WindowAxis::POINT }).into());
    g.apply(Pool { kind: Pooling::Mean, window }, &[x]).ok()
}

/// Groups that are narrower than the NPU's 32 channels are computed one by one.
fn ungroup_conv(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    const MOST_WEIGHTS: usize = 1 << 22;
    let (Op::Conv(Conv { window, groups }), &[x, weights, bias]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    let [height, width, each, outputs] = g.dims(weights).ok().filter(|_| g.quant_params(weights).is_none())?;
    if groups == 1 || each == 1 || g.tensor(weights)?.ty().elements() * groups > MOST_WEIGHTS {
        return None;
    }
    // It reads more weights, which is for a measurement to weigh.
    cx.choose(g, Choice::UngroupConv, false)?;
    let mut dense = || {
        let is_own = |at: usize| f64::from(at / outputs == at % outputs / (outputs / groups));
        let own = g.table(g.dtype(x), &[groups, 1, outputs], is_own)?;
        let spread = g.reshape(weights, &[height * width, 1, each, outputs]).and_then(|it| g.mul(it, own))?;
        let weights = g.reshape(spread, &[height, width, groups * each, outputs])?;
        g.apply(Conv { window: window.clone(), groups: 1 }, &[x, weights, bias])
    };
    dense().ok()
}

/// A segmentation ends in a resize and the transpose to channels-first. This way the small image is transposed.
fn resize_by_products(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    const LONGEST_SIDE: usize = 256;
    const LEAST_GROWTH: usize = 16;
    let (resized, _) = as_transpose(g, value).filter(|(x, perm)| *perm == [0, 3, 1, 2] && g.has_one_user(*x))?;
    let (&Op::Resize(resize), &[x]) = (g.op(resized)?, g.operands(resized)) else { return None };
    let [_, height, width, _] = g.dims(x).ok().filter(|it| it[1].max(it[2]) <= LONGEST_SIDE)?;
    let grows = resize.height * resize.width >= LEAST_GROWTH * height * width;
    cx.choose(g, Choice::ResizeByProducts, grows && !g.passes_an_input(x))?;
    let mut stretched = |x: Value, perm: [usize; 4], from: usize, to: usize| {
        let taps = resize.sampling.taps(from, to)?;
        let weight = |at: usize| taps[at % to].iter().filter(|tap| tap.0 == at / to).map(|tap| tap.1).sum();
        let (weights, bias) = (g.table(g.dtype(x), &[from, to], weight).ok()?, g.filled(g.dtype(x), &[to], 0.0).ok()?);
        g.transpose(x, &perm).and_then(|lines| g.apply(Linear, &[lines, weights, bias])).ok()
    };
    let columns = stretched(x, [0, 3, 2, 1], height, resize.height)?;
    stretched(columns, [0, 1, 3, 2], width, resize.width)
}

/// It has a fast form only for a second operand that is broadcast.
fn put_larger_first(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    let (&Op::Binary(op @ (Binary::Add | Binary::Mul)), &[a, b]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    let is_broadcast = g.dtype(value).is_float() && g.ty(a) != g.ty(value) && g.ty(b) == g.ty(value);
    cx.in_fp16().filter(|()| is_broadcast).and_then(|()| g.apply(op, &[b, a]).ok())
}
