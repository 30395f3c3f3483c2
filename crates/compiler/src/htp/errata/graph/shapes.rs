//! Arrangements of reshapes, joins and broadcasts that Qualcomm's compiler gets wrong.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Concat, Conv, Margin, MatMul, Op, Pad, PadMode, Unary},
};

use crate::{
    htp::{
        errata::{Erratum, QAIRT_2_51, Workaround},
        legalize::pad::pad_axis,
        limits::MAX_RANK,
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
    NATIVE_PAD,
    FRAMED_CONCAT,
    RESHAPED_SUM,
    RESHAPED_LINEAR,
    RESHAPED_SIGMOID,
    LOST_BATCH,
    SWAPPING_RESHAPE,
];

pub(crate) const NATIVE_PAD: Erratum = Erratum {
    name: "native-pad",
    fault: "Pad is wrong for some shapes in every mode, and so is the sum of two of them",
    remedy: "a Concat; for integers, of a matrix for each axis",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(pad_by_concat),
};

fn pad_by_concat(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Pad(Pad { margins, mode })), &[x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    let is_framed_integer = matches!(mode, PadMode::Constant(_)) && margins.len() > 1 && !g.dtype(x).is_float();
    let pad = |x, margin| {
        if is_framed_integer {
            pad_as_matrix(g, x, margin, mode)
        } else {
            pad_axis(g, x, margin, mode, false)
        }
    };
    Ok(margins.into_iter().try_fold(x, pad)?)
}

/// The compiler makes one padding again of joins along several axes, and for integers leaves some of it unwritten.
fn pad_as_matrix(g: &mut Graph, x: Value, Margin { axis, before, after }: Margin, mode: PadMode) -> Result<Value> {
    let mut shape = g.shape(x);
    let rows = shape[..axis].iter().product();
    let run = shape[axis + 1..].iter().product::<usize>();
    let matrix = g.reshape(x, &[rows, shape[axis] * run])?;
    let padded = pad_axis(
        g,
        matrix,
        Margin {
            axis: 1,
            before: before * run,
            after: after * run,
        },
        mode,
        false,
    )?;
    shape[axis] += before + after;
    g.reshape(padded, &shape)
}

pub(crate) const FRAMED_CONCAT: Erratum = Erratum {
    name: "framed-concat",
    fault: "A sum can misread a Concat that has constants at both ends",
    remedy: "two Concats",
    affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
    workaround: Workaround::Graph(concat_in_two),
};

fn concat_in_two(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Concat(Concat { axis })), &[first, ref middle @ .., last]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    if middle.is_empty() || g.tensor(first).is_none() || g.tensor(last).is_none() {
        return Err(NoMatch);
    }
    let rest = [middle, &[last]].concat();
    let rest = g.concat(&rest, axis)?;
    Ok(g.concat(&[first, rest], axis)?)
}

pub(crate) const RESHAPED_SUM: Erratum = Erratum {
    name: "reshaped-sum",
    fault: "A constant that is added between two reshapes scrambles the data, if the first changes the last axis",
    remedy: "the Add before both",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(add_before_reshapes),
};

fn add_before_reshapes(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let sum = unreshaped(g, value).ok_or(NoMatch)?;
    let [middle, constant] = g.as_binary(sum, Binary::Add).ok_or(NoMatch)?;
    let x = unreshaped(g, middle).ok_or(NoMatch)?;
    let addend = g.tensor(constant).ok_or(NoMatch)?.broadcast(&g.shape(sum));
    if g.ty(middle) != g.ty(sum) || g.shape(x).last() == g.shape(middle).last() {
        return Err(NoMatch);
    }
    let shape = if g.rank(x) <= MAX_RANK {
        g.shape(x)
    } else {
        vec![g.ty(x).elements()]
    };
    let x = g.reshape(x, &shape)?;
    let addend = g.constant(addend.reshape(&shape).without_repeats());
    let sum = g.add(x, addend)?;
    Ok(g.reshape(sum, &g.shape(value))?)
}

pub(crate) const RESHAPED_LINEAR: Erratum = Erratum {
    name: "reshaped-linear",
    fault: "A fully connected layer between two reshapes is wrong, or does not compile, if they restore the number of rows or the two axes before the last",
    remedy: "a convolution",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(linear_as_conv),
};

/// The compiler drops the reshapes around a fully connected layer if they restore the number of rows, or in fp16 the two
/// axes before the last, even where the first changes the last axis. It leaves a convolution alone.
fn linear_as_conv(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let linear = unreshaped(g, value).unwrap_or(value);
    let (Some(Op::Linear(_)), &[rows, weights, bias]) = (g.op(linear), g.operands(linear)) else {
        return Err(NoMatch);
    };
    let [depth, width] = dims(g, weights)?;
    let before = g.shape(unreshaped(g, rows).ok_or(NoMatch)?);
    let after = g.shape(value);
    let (&last, from) = before.split_last().ok_or(NoMatch)?;
    let (_, to) = after.split_last().ok_or(NoMatch)?;
    let inner = |leading: &[usize]| [0, 1].map(|back| leading.iter().nth_back(back).copied().unwrap_or(1));
    let is_restored = from.iter().product::<usize>() == to.iter().product::<usize>()
        || (cx.may_be_fp16(g, linear) && inner(from) == inner(to) && inner(from) != [1, 1]);
    if last == depth || !is_restored {
        return Err(NoMatch);
    }
    let image = g.reshape(rows, &[1, 1, g.ty(rows).elements() / depth, depth])?;
    let kernel = g.reshape(weights, &[1, 1, depth, width])?;
    let sums = g.apply(Conv::pointwise(2), &[image, kernel, bias])?;
    Ok(g.reshape(sums, &after)?)
}

pub(crate) const RESHAPED_SIGMOID: Erratum = Erratum {
    name: "reshaped-sigmoid",
    fault: "In fp16, a Sigmoid after a reshape from five axes with a batch does not compile",
    remedy: "a Clip that changes nothing between them",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(clip_before_sigmoid),
};

/// The compiler moves a Sigmoid before a Concat and a reshape, to rank 5, where it has no kernel for a batch. A clip
/// that changes nothing holds it in place.
fn clip_before_sigmoid(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const SATURATED: f32 = 20.0;
    let x = g.as_unary(value, Unary::Sigmoid).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    let parts = if let Some(Op::Concat(_)) = g.op(x) {
        g.operands(x)
    } else {
        &[x]
    };
    require(
        parts
            .iter()
            .filter_map(|&part| unreshaped(g, part))
            .any(|source| g.rank(source) >= MAX_RANK),
    )?;
    let clipped = g.unary(Unary::clip(-SATURATED, SATURATED), x)?;
    Ok(g.unary(Unary::Sigmoid, clipped)?)
}

pub(crate) const LOST_BATCH: Erratum = Erratum {
    name: "lost-batch",
    fault: "A MatMul can lose all but the first of a batch that only one operand has",
    remedy: "the other operand broadcast",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(broadcast_batch),
};

fn broadcast_batch(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::MatMul(_)), &[a, b], &[batch, _, _, _]) = (g.op(value), g.operands(value), &g.shape(value)[..])
    else {
        return Err(NoMatch);
    };
    let [a, b] = [a, b].map(|x| g.broadcast(x, &[&[batch], &g.shape(x)[1..]].concat()));
    let a = a?;
    Ok(g.apply(MatMul, &[a, b?])?)
}

pub(crate) const SWAPPING_RESHAPE: Erratum = Erratum {
    name: "swapping-reshape",
    fault: "A Reshape that swaps a unit axis with the next one is taken for a transpose that has no kernel, and does not compile",
    remedy: "a flat tensor in between",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Lowering,
};

/// Whether a reshape meets [`SWAPPING_RESHAPE`].
pub(crate) fn swaps_unit_axis(from: &[usize], to: &[usize]) -> bool {
    match *from {
        [_, _, .., 1, width, depth] if width > 1 => {
            to.ends_with(&[width, 1, depth]) || (depth == 1 && to.ends_with(&[width, 1]))
        }
        _ => false,
    }
}
