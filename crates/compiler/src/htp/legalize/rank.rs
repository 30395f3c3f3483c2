//! Keeps tensors at the ranks that the NPU handles best.
//!
//! The NPU has no rank above 5, is slow at 5, and multiplies matrices wrongly there. Its image operators want exactly 4.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Gather, MatMul, Op, Reduce, Reduction, Transpose, WindowAxis},
};

use crate::{
    htp::{
        limits::{CHANNEL_BLOCK, MAX_RANK, PREFERRED_RANK},
        permutation::Permutation,
    },
    rewrite::{Context, Miss::NoMatch, Outcome, patterns::moves_nothing, require},
};

/// Applies `op` to the operands in other shapes, and gives the result the shape of `value`.
fn reshaped(g: &mut Graph, value: Value, op: Op, operands: &[Value], shapes: &[Vec<usize>]) -> Result<Value> {
    let operands = operands
        .iter()
        .zip(shapes)
        .map(|(&operand, shape)| g.reshape(operand, shape))
        .collect::<Result<Vec<_>>>()?;
    let result = g.apply(op, &operands)?;
    g.reshape(result, &g.shape(value))
}

/// Drops unit axes and merges axes that stay together. What is still too high is done in several steps.
pub(crate) fn simplify_transpose(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Transpose(Transpose(perm))), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let shape = g.shape(x);
    if moves_nothing(&shape, perm) {
        return Ok(g.reshape(x, &g.shape(value))?);
    }
    if shape.len() <= PREFERRED_RANK {
        return Err(NoMatch);
    }
    let permutation = Permutation::new(&shape, perm);
    let moved = if permutation.rank() == MAX_RANK {
        permutation.apply(g, x)?
    } else {
        permutation.apply_in_steps(g, x)?
    };
    Ok(g.reshape(moved, &g.shape(value))?)
}

/// Merges neighbouring axes that the operator does not work along, where all operands broadcast them alike.
pub(crate) fn merge_axes(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?;
    let operands = g.operands(value).to_vec();
    let shape = g.shape(value);
    let worked = op.axes().ok_or(NoMatch)?;
    require(shape.len() > PREFERRED_RANK)?;
    let pattern = |axis: usize| {
        operands
            .iter()
            .map(|&operand| g.ty(operand).shape[axis] == 1)
            .collect::<Vec<_>>()
    };
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let kept: Vec<usize> = (0..shape.len())
        .filter(|axis| worked.contains(axis) || shape[*axis] > 1)
        .collect();
    for (count, &axis) in kept.iter().enumerate() {
        let is_too_high = groups.len() + kept.len() - count > PREFERRED_RANK;
        match groups.last_mut() {
            Some(group)
                if is_too_high
                    && !worked.contains(&axis)
                    && !worked.contains(&group[0])
                    && pattern(axis) == pattern(group[0]) =>
            {
                group.push(axis)
            }
            _ => groups.push(vec![axis]),
        }
    }
    let moved: Vec<usize> = (0..shape.len())
        .map(|axis| groups.iter().position(|group| group.contains(&axis)).unwrap_or(0))
        .collect();
    let merged = |operand: &Value| {
        groups
            .iter()
            .map(|group| group.iter().map(|&axis| g.ty(*operand).shape[axis]).product())
            .collect()
    };
    let (op, shapes): (_, Vec<Vec<usize>>) = (
        op.with_axes_moved(&moved).ok_or(NoMatch)?,
        operands.iter().map(merged).collect(),
    );
    Ok(reshaped(g, value, op, &operands, &shapes)?)
}

/// Only in fixed point does the NPU have a maximum and a minimum at rank 5. Each run of neighbouring axes is reduced
/// as the middle one of three.
pub(crate) fn merge_reduced_axes(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(Op::Reduce(Reduce { kind, mut axes })), &[mut x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    let is_missing =
        matches!(kind, Reduction::Max | Reduction::Min) && (!g.dtype(x).is_float() || cx.may_be_fp16(g, value));
    if !is_missing || g.rank(x) <= PREFERRED_RANK {
        return Err(NoMatch);
    }
    axes.sort_unstable();
    let mut shape = g.shape(x);
    for run in axes.chunk_by(|a, b| a + 1 == *b) {
        let first = run[0];
        let end = run[run.len() - 1] + 1;
        let three = [&shape[..first], &shape[first..end], &shape[end..]].map(|sizes| sizes.iter().product());
        x = g.reshape(x, &three).and_then(|lines| g.reduce(kind, lines, &[1]))?;
        shape[first..end].fill(1);
    }
    Ok(g.reshape(x, &shape)?)
}

/// Merges the leading axes of an operator that must not stay at its rank, whichever way its operands broadcast.
pub(crate) fn merge_batch_axes(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let mut operands = g.operands(value).to_vec();
    let shape = g.shape(value);
    let merged_axes = shape
        .len()
        .checked_sub(PREFERRED_RANK)
        .filter(|&extra| extra > 0)
        .ok_or(NoMatch)?
        + 1;
    let batched = match op {
        Op::Linear(_) => 1,
        Op::MatMul(MatMul) => 2,
        Op::Binary(Binary::And | Binary::Max | Binary::Min | Binary::Or | Binary::PRelu) => 2,
        Op::Binary(_) if shape.len() > MAX_RANK => 2,
        // The compiler crashes on a rank-5 Select that broadcasts.
        Op::Select(_) => 3,
        _ => return Err(NoMatch),
    };
    let mut shapes: Vec<_> = operands.iter().map(|&operand| g.shape(operand)).collect();
    for (operand, own) in operands.iter_mut().zip(&mut shapes).take(batched) {
        // An operand that is broadcast along only some of these axes has to be repeated.
        if own[..merged_axes].iter().any(|&size| size > 1) {
            own[..merged_axes].copy_from_slice(&shape[..merged_axes]);
            *operand = g.broadcast(*operand, own)?;
        }
        let batch = own.drain(..merged_axes).product();
        own.insert(0, batch);
    }
    Ok(reshaped(g, value, op, &operands, &shapes)?)
}

/// A gather of high rank, or with a scalar index, becomes one on `[outer, axis, inner]` with a list of indices.
pub(crate) fn flatten_gather(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    const SMALL_RESULT: usize = 1024;
    let (Some(&Op::Gather(Gather { axis })), &[data, indices]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    // The compiler fails on a gather along the last axis of an image that was just made channels-first.
    let follows_transpose = axis == 3 && g.op(data) == Some(&Transpose(vec![0, 3, 1, 2]).into());
    let shape = g.shape(data);
    // The compiler can scramble a large result, if the indices have several axes and each picks less than a block of channels.
    let is_narrow = axis + 1 == shape.len() || shape[shape.len() - 1] < CHANNEL_BLOCK;
    let may_scramble = is_narrow && g.rank(indices) > 1 && g.ty(value).elements() > SMALL_RESULT;
    if g.rank(indices) > 0 && g.rank(value) <= PREFERRED_RANK && !follows_transpose && !may_scramble {
        return Err(NoMatch);
    }
    let flat = vec![
        shape[..axis].iter().product(),
        shape[axis],
        shape[axis + 1..].iter().product(),
    ];
    Ok(reshaped(
        g,
        value,
        Gather { axis: 1 }.into(),
        &[data, indices],
        &[flat, vec![g.ty(indices).elements()]],
    )?)
}

/// An operator on sequences becomes one on images that are one row high.
pub(crate) fn lift_to_image(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let mut op = g.op(value).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let mut shapes: Vec<_> = operands.iter().map(|&operand| g.shape(operand)).collect();
    match (&mut op, shapes[0].len()) {
        (Op::Conv(conv), 3) => conv.window.0.insert(0, WindowAxis::POINT),
        (Op::Pool(pool), 3) => pool.window.0.insert(0, WindowAxis::POINT),
        (Op::ConvTranspose(conv), 3) => {
            conv.window.0.insert(0, WindowAxis::POINT);
            conv.extra.insert(0, 0);
        }
        (Op::GroupNorm(_), rank) if rank != PREFERRED_RANK => {
            let pixels = shapes[0].drain(1..rank - 1).product();
            shapes[0].insert(1, pixels);
        }
        _ => return Err(NoMatch),
    }
    shapes[0].insert(1, 1);
    if matches!(op, Op::Conv(_) | Op::ConvTranspose(_)) {
        shapes[1].insert(0, 1);
    }
    Ok(reshaped(g, value, op, &operands, &shapes)?)
}
