//! Splits what is too long along one axis for the NPU, which keeps a whole row in its on-chip memory.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, GroupNorm, Linear, Norm, Op, Real, Reduction, Softmax, Unary},
    workload::LONGEST_AXIS,
};
use hexlift_tensor::folded_row;

use super::exact::decomposed_softmax;
use crate::{
    htp::limits::PREFERRED_RANK,
    rewrite::{Context, Miss::NoMatch, Outcome, patterns::dims, require},
};

/// The on-chip memory holds a few rows of this many elements, even on the chips that have only 2 MB.
const WIDEST_ROW: usize = 1 << 17;

/// The starts and lengths of the fewest equal pieces of at most this length.
pub(crate) fn pieces(total: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let length = total.div_ceil(total.div_ceil(most));
    (0..total)
        .step_by(length)
        .map(move |start| (start, length.min(total - start)))
}

/// With too many features on either side a layer runs out of on-chip memory, or takes minutes to compile.
pub(crate) fn split_wide_linear(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    const MOST_FEATURES: usize = 60_000;
    let (Some(Op::Linear(_)), &[x, weights, bias]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let [inputs, outputs] = dims(g, weights)?;
    let last = g.rank(x) - 1;
    require(inputs.max(outputs) > MOST_FEATURES)?;
    let mut parts = Vec::new();
    if outputs > MOST_FEATURES {
        for (start, len) in pieces(outputs, LONGEST_AXIS) {
            let operands = [x, g.narrow(weights, 1, start, len)?, g.narrow(bias, 0, start, len)?];
            parts.push(g.apply(Linear, &operands)?);
        }
        return Ok(g.concat(&parts, last)?);
    }
    let zeros = g.filled(g.dtype(bias), &[outputs], 0.0)?;
    for (start, len) in pieces(inputs, LONGEST_AXIS) {
        let part = g.narrow(x, last, start, len)?;
        let rows = g.narrow(weights, 0, start, len)?;
        parts.push(g.apply(Linear, &[part, rows, if start == 0 { bias } else { zeros }])?);
    }
    Ok(g.combine(Binary::Add, &parts)?)
}

/// Softmax and the norms need all that they normalize at once. Reductions and elementwise operators can be tiled.
pub(crate) fn decompose_wide_norm(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let operands = g.operands(value).to_vec();
    let shape = g.shape(value);
    let standard = match op {
        Op::Softmax(Softmax { axis, log: false }) if shape[axis] > WIDEST_ROW => {
            return Ok(decomposed_softmax(g, operands[0], axis)?);
        }
        Op::Normalize(norm) if shape[norm.axis] > WIDEST_ROW => {
            standardized(g, operands[0], &[norm.axis], norm.norm, norm.epsilon)
        }
        Op::GroupNorm(GroupNorm { groups, epsilon })
            if shape[1..shape.len() - 1].iter().any(|&size| size > LONGEST_AXIS) =>
        {
            let channels = shape[shape.len() - 1];
            let pixels = shape[1..shape.len() - 1].iter().product();
            let (grouped, axes): (&[usize], &[usize]) = match channels / groups {
                1 => (&[shape[0], pixels, channels], &[1]),
                width => (&[shape[0], pixels, groups, width], &[1, 3]),
            };
            let standard = g
                .reshape(operands[0], grouped)
                .and_then(|x| standardized(g, x, axes, Norm::Layer, epsilon));
            standard.and_then(|standard| g.reshape(standard, &shape))
        }
        _ => return Err(NoMatch),
    };
    let standard = standard?;
    let scaled = g.mul(standard, operands[1])?;
    Ok(g.add(scaled, operands[2])?)
}

/// Both roots have the form that `rescale_length` keeps from overflowing.
fn standardized(g: &mut Graph, mut x: Value, axes: &[usize], norm: Norm, epsilon: Real) -> Result<Value> {
    let root = |g: &mut Graph, kind: Reduction, x: Value, axes: &[usize]| {
        g.mul(x, x)
            .and_then(|squares| g.reduce(kind, squares, axes))
            .and_then(|sum| g.unary(Unary::Sqrt, sum))
    };
    if norm == Norm::Layer {
        x = g.reduce(Reduction::Mean, x, axes).and_then(|mean| g.sub(x, mean))?;
    }
    let deviation = root(g, Reduction::Mean, x, axes)?;
    let least = g.filled(g.dtype(x), &g.shape(deviation), f64::from(epsilon.0).sqrt())?;
    let divisor = g
        .concat(&[deviation, least], axes[0])
        .and_then(|both| root(g, Reduction::Sum, both, &axes[..1]))?;
    g.div(x, divisor)
}

/// A last axis becomes two, in an operator that does not mind.
pub(crate) fn fold_wide_row(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let mut op = g
        .op(value)
        .filter(|op| op.is_elementwise() || matches!(op, Op::Reduce(_)))
        .ok_or(NoMatch)?
        .clone();
    let operands = g.operands(value).to_vec();
    let last = g.rank(value).checked_sub(1).ok_or(NoMatch)?;
    let row = folded_row(
        operands
            .iter()
            .map(|&operand| g.ty(operand).shape[last])
            .max()
            .filter(|&size| size > WIDEST_ROW)
            .ok_or(NoMatch)?,
    )
    .ok_or(NoMatch)?;
    // To make room, a leading axis of size 1 goes.
    let dropped =
        usize::from(last + 1 >= PREFERRED_RANK && operands.iter().all(|&operand| g.ty(operand).shape[0] == 1));
    if let Op::Reduce(reduce) = &mut op {
        if reduce.axes.contains(&last) {
            reduce.axes.push(last + 1);
        }
        reduce.axes = reduce
            .axes
            .iter()
            .filter_map(|axis| axis.checked_sub(dropped))
            .collect();
    }
    if last - dropped >= PREFERRED_RANK {
        return Err(NoMatch);
    }
    let fold = |&operand: &Value| {
        let shape = g.shape(operand);
        g.reshape(
            operand,
            &[&shape[dropped..last], if shape[last] > 1 { &row } else { &[1, 1] }].concat(),
        )
    };
    let folded = operands.iter().map(fold).collect::<Result<Vec<_>>>();
    let folded = folded?;
    let result = g.apply(op, &folded)?;
    Ok(g.reshape(result, &g.shape(value))?)
}
