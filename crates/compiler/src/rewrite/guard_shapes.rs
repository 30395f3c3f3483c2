//! Guards against arrangements of shapes that Qualcomm's compiler silently gets wrong, as seen with QAIRT 2.51.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Concat, Conv, ConvTranspose, MatMul, Op, Pool, Select, Unary},
};

use super::{Required, guard::may_be_fp16};
use crate::{htp::limits::MAX_RANK, rewrite::Context};

/// These look at reshapes, so they come after the last rule that makes one.
pub(super) const RULES: &[Required] = &[
    ("guard-thin-conv", guard_thin_conv),
    ("guard-dilated-chain", guard_dilated_chain),
    ("guard-joined-rows", guard_joined_rows),
    ("guard-reshaped-sum", guard_reshaped_sum),
    ("guard-reshaped-linear", guard_reshaped_linear),
    ("guard-reshaped-sigmoid", guard_reshaped_sigmoid),
    ("guard-batch-product", guard_batch_product),
    ("guard-choice", guard_choice),
    ("guard-slopes", guard_slopes),
];

pub(super) fn unreshaped(g: &Graph, value: Value) -> Option<Value> {
    matches!(g.op(value)?, Op::Reshape(_)).then(|| g.operands(value)[0])
}

/// A constant that is added between two reshapes can scramble the data, if the first changes the last axis. So it is
/// added before both.
fn guard_reshaped_sum(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let sum = unreshaped(g, value)?;
    let [middle, constant] = g.as_binary(sum, Binary::Add)?;
    let (x, addend) = (unreshaped(g, middle)?, g.tensor(constant)?.broadcast(&g.shape(sum)));
    if g.ty(middle) != g.ty(sum) || g.shape(x).last() == g.shape(middle).last() {
        return None;
    }
    let shape = if g.rank(x) <= MAX_RANK { g.shape(x) } else { vec![g.ty(x).elements()] };
    let mut added_first = || {
        let (x, addend) = (g.reshape(x, &shape)?, g.constant(addend.reshape(&shape).without_repeats()));
        let sum = g.add(x, addend)?;
        g.reshape(sum, &g.shape(value))
    };
    Some(added_first())
}

/// The compiler drops the reshapes around a fully connected layer if they restore the number of rows, or in fp16 the two
/// axes before the last, even where the first changes the last axis. It leaves a convolution alone.
fn guard_reshaped_linear(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let linear = unreshaped(g, value).unwrap_or(value);
    let (Op::Linear(_), &[rows, weights, bias]) = (g.op(linear)?, g.operands(linear)) else { return None };
    let ([depth, width], before, after) = (g.dims(weights).ok()?, g.shape(unreshaped(g, rows)?), g.shape(value));
    let ((&last, from), (_, to)) = (before.split_last()?, after.split_last()?);
    let inner = |leading: &[usize]| [0, 1].map(|back| leading.iter().nth_back(back).copied().unwrap_or(1));
    let is_restored = from.iter().product::<usize>() == to.iter().product::<usize>()
        || (may_be_fp16(g, cx, linear) && inner(from) == inner(to) && inner(from) != [1, 1]);
    if last == depth || !is_restored {
        return None;
    }
    let mut convolved = || {
        let image = g.reshape(rows, &[1, 1, g.ty(rows).elements() / depth, depth])?;
        let kernel = g.reshape(weights, &[1, 1, depth, width])?;
        g.apply(Conv::pointwise(2), &[image, kernel, bias]).and_then(|sums| g.reshape(sums, &after))
    };
    Some(convolved())
}

/// The compiler takes a convolution that keeps the shape of one row or one column for a fully connected layer, whatever
/// its kernel, and moves a reshape before it. A clip that changes nothing holds the reshape in place.
fn guard_thin_conv(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let sums = unreshaped(g, value).filter(|&it| may_be_fp16(g, cx, it))?;
    let (Op::Conv(conv), [batch, height, width, channels]) = (g.op(sums)?, g.dims(sums).ok()?) else { return None };
    let (shape, is_padded) = (g.shape(value), conv.window.0.iter().any(|axis| axis.before + axis.after > 0));
    let keeps_shape = g.shape(g.operands(sums)[0])[1..3] == [height, width];
    let only_drops_units = [batch, height, width, channels].ends_with(&shape);
    if !is_padded || !keeps_shape || height.min(width) > 1 || shape.last() != Some(&channels) || only_drops_units {
        return None;
    }
    Some(g.unary(Unary::BARRIER, sums).and_then(|held| g.reshape(held, &shape)))
}

/// Two dilated convolutions in a row are wrong together if their padding is no multiple of the dilation.
fn guard_dilated_chain(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let is_offset = |value: Value| match g.op(value) {
        Some(Op::Conv(conv)) => conv.window.0.iter().any(|axis| !axis.before.is_multiple_of(axis.dilation)),
        _ => false,
    };
    let (op, &[x, weights, bias]) = (g.op(value)?.clone(), g.operands(value)) else { return None };
    if !is_offset(value) || !is_offset(x) || !may_be_fp16(g, cx, value) {
        return None;
    }
    Some(g.unary(Unary::BARRIER, x).and_then(|held| g.apply(op, &[held, weights, bias])))
}

/// A window that slides over the seam between joined rows reads wrong ones, or crashes, if the seam falls on a tile's edge.
fn guard_joined_rows(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (op, operands) = (g.op(value)?.clone(), g.operands(value).to_vec());
    let (Op::Conv(Conv { window, .. })
    | Op::ConvTranspose(ConvTranspose { window, .. })
    | Op::Pool(Pool { window, .. })) = &op
    else {
        return None;
    };
    let ([batch, height, _, _], mut source) =
        (g.dims(operands[0]).ok().filter(|_| window.0[0].kernel > 1)?, operands[0]);
    while let Some(earlier) = unreshaped(g, source).or(g.as_unary(source, Unary::RELU)) {
        source = earlier;
    }
    let &Op::Concat(Concat { axis }) = g.op(source)? else { return None };
    if g.shape(source)[..=axis].iter().product::<usize>() != batch * height || g.shape(source)[axis] != height {
        return None;
    }
    Some(g.unary(Unary::BARRIER, operands[0]).and_then(|held| g.apply(op, &[&[held], &operands[1..]].concat())))
}

/// The compiler moves a Sigmoid before a Concat and a reshape, to rank 5, where it has no kernel for a batch. A clip
/// that changes nothing holds it in place.
fn guard_reshaped_sigmoid(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const SATURATED: f32 = 20.0;
    let x = g.as_unary(value, Unary::Sigmoid).filter(|_| may_be_fp16(g, cx, value))?;
    let parts = if let Some(Op::Concat(_)) = g.op(x) { g.operands(x) } else { &[x] };
    parts.iter().filter_map(|&part| unreshaped(g, part)).find(|&source| g.rank(source) >= MAX_RANK)?;
    Some(g.unary(Unary::clip(-SATURATED, SATURATED), x).and_then(|held| g.unary(Unary::Sigmoid, held)))
}

/// A product of rank 4 can lose all but the first of a batch that only one operand has. So the other is repeated.
fn guard_batch_product(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::MatMul(_), &[a, b], &[batch, _, _, _]) = (g.op(value)?, g.operands(value), &g.shape(value)[..]) else {
        return None;
    };
    let [a, b] = [a, b].map(|x| g.broadcast(x, &[&[batch], &g.shape(x)[1..]].concat()));
    Some(a.and_then(|a| g.apply(MatMul, &[a, b?])))
}

/// In 16-bit fixed point a choice broadcasts only single numbers, and otherwise fails when it is run.
fn guard_choice(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Select(_), operands, shape) = (g.op(value)?, g.operands(value).to_vec(), g.shape(value)) else {
        return None;
    };
    let follows_rounding = |it: &Value| matches!(g.op(g.selected_from(*it)), Some(Op::FakeQuant(_)));
    if !g.dtype(value).is_float() || (cx.fixed_point_bits().is_none() && !operands.iter().any(follows_rounding)) {
        return None;
    }
    Some(select_unbroadcast(g, &operands, &shape))
}

fn select_unbroadcast(g: &mut Graph, operands: &[Value], shape: &[usize]) -> Result<Value> {
    const SMALL_MATRIX: usize = 4096;
    let whole = |(index, &it): (usize, &Value)| match g.ty(it).elements() {
        1 if index > 0 => Ok(it),
        _ => g.broadcast(it, shape),
    };
    let mut operands = operands.iter().enumerate().map(whole).collect::<Result<Vec<_>>>()?;
    // The compiler folds one small matrix of flags and one of numbers into different shapes, but leaves a row alone.
    let count: usize = shape.iter().product();
    if count <= SMALL_MATRIX && shape.iter().rev().take(2).product::<usize>() == count {
        operands = operands.into_iter().map(|it| g.reshape(it, &[g.ty(it).elements()])).collect::<Result<_>>()?;
    }
    g.apply(Select, &operands).and_then(|chosen| g.reshape(chosen, shape))
}

/// In fixed point PRelu has slopes only along the last axis.
fn guard_slopes(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    let [x, slopes] = g.as_binary(value, Binary::PRelu).filter(|_| g.dtype(value).is_float())?;
    if may_be_fp16(g, cx, value) || g.ty(slopes).shape.last().is_none_or(|&last| last == g.ty(slopes).elements()) {
        return None;
    }
    let mut decomposed = || {
        let (positive, negative) = (g.unary(Unary::RELU, x)?, g.unary(Unary::clip(f32::NEG_INFINITY, 0.0), x)?);
        g.mul(negative, slopes).and_then(|sloped| g.add(positive, sloped))
    };
    Some(decomposed())
}
