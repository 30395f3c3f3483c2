//! The layout pass.
//!
//! The importer wraps each image operator in transposes to channels-last and back. These rules move every transpose
//! towards the outputs, through any operator that can work in the other order, until it meets its inverse and both
//! vanish. The model's own transposes are treated no differently.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Gather, Op, Transpose, inverse},
};

use crate::{
    htp::limits::{CHANNEL_BLOCK, PREFERRED_RANK},
    rewrite::{
        Choice, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{as_transpose, moves_nothing},
        require,
    },
};

/// `op(transpose(x))` becomes `transpose(op(x))`, unless the other operands would need more transposing than that saves.
pub(crate) fn sink_transpose(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?;
    let operands = g.operands(value).to_vec();
    let axes = op.axes().ok_or(NoMatch)?;
    let lead = operands
        .iter()
        .rev()
        .copied()
        .filter(|&operand| as_transpose(g, operand).is_some())
        .max_by_key(|&operand| g.ty(operand).elements())
        .ok_or(NoMatch)?;
    let (source, perm) = as_transpose(g, lead).ok_or(NoMatch)?;
    let back = inverse(&perm);
    // These work only along the last axis, so moving them off it would bring the transposes back.
    let last = perm.len() - 1;
    if matches!(op, Op::Normalize(_) | Op::Softmax(_)) && axes == [last] && perm[last] != last {
        return Err(NoMatch);
    }
    let mut saved = 0;
    let mut added = 0;
    for &operand in &operands {
        let elements = g.ty(operand).elements();
        match as_transpose(g, operand) {
            Some((_, same)) if same == perm => saved += elements,
            Some(_) => {}
            None if g.tensor(operand).is_some() || moves_nothing(&g.ty(operand).shape, &back) => {}
            // Of two equals, the one computed last keeps its order. Otherwise this rule would undo itself.
            None if elements >= g.ty(lead).elements() && operand > source => return Err(NoMatch),
            None if g.contains(Transpose(back.clone()), &[operand]) => {}
            None => added += elements,
        }
    }
    if added > saved {
        return Err(NoMatch);
    }
    let op = op.with_axes_moved(&perm).ok_or(NoMatch)?;
    let moved = operands
        .iter()
        .map(|&operand| g.transpose(operand, &back))
        .collect::<Result<Vec<_>>>()?;
    let result = g.apply(op, &moved)?;
    Ok(g.transpose(result, &perm)?)
}

/// A gather of an image's rows or columns copies whole pixels if the channels are last.
pub(crate) fn sink_past_gather(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(&Op::Gather(Gather { axis })), &[transposed, indices]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let (x, perm) = as_transpose(g, transposed).ok_or(NoMatch)?;
    require(g.rank(indices) == 1 && g.dtype(x).is_float() && perm == [0, 3, 1, 2])?;
    let is_wide = g.shape(x)[3] >= CHANNEL_BLOCK / 2;
    require(cx.choose(g, Choice::SinkPastGather, is_wide || axis == 1))?;
    let gathered = g.apply(Gather { axis: perm[axis] }, &[x, indices])?;
    Ok(g.transpose(gathered, &perm)?)
}

/// Pairs up the runs of axes that two shapes of equal size have in common, leaving out unit axes.
fn matching_runs(from: &[usize], to: &[usize]) -> Vec<(Vec<usize>, Vec<usize>)> {
    let mut from_axes = (0..from.len()).filter(|&axis| from[axis] > 1);
    let mut to_axes = (0..to.len()).filter(|&axis| to[axis] > 1);
    let mut runs = Vec::new();
    while let Some(first) = from_axes.next() {
        let mut from_run = vec![first];
        let mut to_run = Vec::new();
        let mut from_size = from[first];
        let mut to_size = 1;
        while from_size != to_size {
            if to_size < from_size {
                let axis = to_axes.next().expect("the shapes have the same size");
                to_size *= to[axis];
                to_run.push(axis);
            } else {
                let axis = from_axes.next().expect("the shapes have the same size");
                from_size *= from[axis];
                from_run.push(axis);
            }
        }
        runs.push((from_run, to_run));
    }
    runs
}

/// `reshape(transpose(x))` becomes `transpose(reshape(x))`, if the axes that are merged are neighbours in `x` too.
pub(crate) fn sink_transpose_past_reshape(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Reshape(_)), &[transposed]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let (x, perm) = as_transpose(g, transposed).ok_or(NoMatch)?;
    let shape = g.shape(value);
    let source = g.shape(x);
    let mut runs = matching_runs(&g.shape(transposed), &shape);
    let are_neighbours = |a: usize, b: usize| a < b && source[a + 1..b].iter().all(|&size| size == 1);
    if !runs
        .iter()
        .all(|(run, _)| run.windows(2).all(|pair| are_neighbours(perm[pair[0]], perm[pair[1]])))
    {
        return Err(NoMatch);
    }
    runs.sort_by_key(|(run, _)| perm[run[0]]);
    // Unit axes can go anywhere. In front, they leave a channels-last tensor with its channels last.
    let units = (0..shape.len()).filter(|&axis| shape[axis] == 1);
    let order: Vec<usize> = units.chain(runs.into_iter().flat_map(|(_, run)| run)).collect();
    let reshaped = g.reshape(x, &order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())?;
    Ok(g.transpose(reshaped, &inverse(&order))?)
}

/// `op(reshape(x))` becomes `reshape(op(x))` for an elementwise `op`, so that it sits next to the layer that made `x`.
pub(crate) fn sink_reshape(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).filter(|op| op.is_elementwise()).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let shape = g.shape(value);
    let before_reshape = |g: &Graph, operand: Value| {
        (matches!(g.op(operand)?, Op::Reshape(_)) && g.ty(operand).shape == shape).then(|| g.operands(operand)[0])
    };
    let x = operands
        .iter()
        .find_map(|&operand| before_reshape(g, operand))
        .ok_or(NoMatch)?;
    let source = g.shape(x);
    // Any other shape might suit the NPU's tiles worse than the one that the model chose.
    let follows_layer = matches!(g.op(x), Some(Op::Conv(_) | Op::Linear(_) | Op::MatMul(_)));
    if source.len() > PREFERRED_RANK
        || !(follows_layer || (source.last() == shape.last() && source.len() >= shape.len()))
    {
        return Err(NoMatch);
    }
    let in_source_shape = |operand: &Value| match g.tensor(*operand) {
        Some(tensor) => Some(g.constant(tensor.broadcast(&shape).reshape_in_place(&source)?.without_repeats())),
        None => before_reshape(g, *operand).filter(|&other| g.ty(other).shape == source),
    };
    let moved = operands
        .iter()
        .map(in_source_shape)
        .collect::<Option<Vec<_>>>()
        .ok_or(NoMatch)?;
    let result = g.apply(op, &moved)?;
    Ok(g.reshape(result, &shape)?)
}
