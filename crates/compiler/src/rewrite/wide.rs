//! Splits what is too long along one axis for the NPU, which keeps a whole row in its on-chip memory.
//!
//! Each comment says what Qualcomm's emulator was seen to do, with QAIRT 2.51.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    ops::{ArgMinMax, Binary, Conv, GroupNorm, Linear, Norm, Op, Pool, Real, Reduction, Softmax, Unary, WindowAxis},
    workload::{LONGEST_AXIS, PIECE},
};
use hexlift_tensor::{DType, folded_row};

use super::{Required, exact::spelled_softmax, rank::PREFERRED_RANK};
use crate::rewrite::Context;

pub(super) const RULES: &[Required] = &[
    ("split-long-window", split_long_window),
    ("split-wide-linear", split_wide_linear),
    ("spell-out-wide-norm", spell_out_wide_norm),
    ("spell-out-wide-position", spell_out_wide_position),
];

/// The rules that move reshapes would undo this.
pub(super) const FINAL_RULES: &[Required] = &[("fold-wide-row", fold_wide_row)];

/// Its on-chip memory holds a few rows of this many elements, even on the chips that have only 2 MB.
const WIDEST_ROW: usize = 1 << 17;

/// The starts and lengths of the fewest equal pieces of at most this length.
fn pieces(total: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let length = total.div_ceil(total.div_ceil(most));
    (0..total).step_by(length).map(move |start| (start, length.min(total - start)))
}

/// A strided convolution is wrong beyond 65536 positions, and any takes minutes to compile well before that.
fn split_long_window(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (op, operands) = (g.op(value)?.clone(), g.operands(value).to_vec());
    let (Op::Conv(Conv { window, .. }) | Op::Pool(Pool { window, .. })) = &op else { return None };
    let (axis, &sliding) = (1..).zip(&window.0).find(|&(axis, _)| g.ty(operands[0]).shape[axis] > LONGEST_AXIS)?;
    let (size, places) = (g.ty(operands[0]).shape[axis], g.ty(value).shape[axis]);
    let too_wide = || NodeError::unsupported("its window or its padding is too wide to split its long axis", MOVE_OUT);
    let Some(room) = LONGEST_AXIS.checked_sub(sliding.receptive_field()) else { return Some(Err(too_wide())) };
    let piece = |(first, count): (usize, usize)| {
        // In the padded axis.
        let (from, to) = (first * sliding.stride, (first + count - 1) * sliding.stride + sliding.receptive_field());
        let (start, end) = (from.saturating_sub(sliding.before), to.saturating_sub(sliding.before).min(size));
        let (before, after) = (sliding.before.saturating_sub(from), to.saturating_sub(sliding.before + size));
        let (mut op, length) = (op.clone(), end.checked_sub(start).filter(|&length| length > 0).ok_or_else(too_wide)?);
        if let Op::Conv(Conv { window, .. }) | Op::Pool(Pool { window, .. }) = &mut op {
            window.0[axis - 1] = WindowAxis { before, after, ..sliding };
        }
        let part = g.narrow(operands[0], axis, start, length)?;
        g.apply(op, &[&[part], &operands[1..]].concat())
    };
    let most = PIECE.min(room / sliding.stride + 1);
    let parts = pieces(places, most).map(piece).collect::<Result<Vec<_>>>();
    Some(parts.and_then(|parts| g.concat(&parts, axis)))
}

/// With more features than this on either side it runs out of on-chip memory, or takes minutes to compile.
fn split_wide_linear(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    const MOST_FEATURES: usize = 60_000;
    let (Op::Linear(_), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else { return None };
    let ([inputs, outputs], last) = (g.dims(weights).ok()?, g.rank(x) - 1);
    let split = || {
        let mut parts = Vec::new();
        if outputs > MOST_FEATURES {
            for (start, len) in pieces(outputs, LONGEST_AXIS) {
                let operands = [x, g.narrow(weights, 1, start, len)?, g.narrow(bias, 0, start, len)?];
                parts.push(g.apply(Linear, &operands)?);
            }
            return g.concat(&parts, last);
        }
        let zeros = g.filled(g.dtype(bias), &[outputs], 0.0)?;
        for (start, len) in pieces(inputs, LONGEST_AXIS) {
            let (part, rows) = (g.narrow(x, last, start, len)?, g.narrow(weights, 0, start, len)?);
            parts.push(g.apply(Linear, &[part, rows, if start == 0 { bias } else { zeros }])?);
        }
        g.combine(Binary::Add, &parts)
    };
    (inputs.max(outputs) > MOST_FEATURES).then(split)
}

/// These need all that they normalize at once. Reductions and elementwise operators can be tiled.
fn spell_out_wide_norm(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (op, operands, shape) = (g.op(value)?.clone(), g.operands(value).to_vec(), g.shape(value));
    let standard = match op {
        Op::Softmax(Softmax { axis, log: false }) if shape[axis] > WIDEST_ROW => {
            return Some(spelled_softmax(g, operands[0], axis));
        }
        Op::Normalize(it) if shape[it.axis] > WIDEST_ROW => {
            standardized(g, operands[0], &[it.axis], it.norm, it.epsilon)
        }
        Op::GroupNorm(GroupNorm { groups, epsilon })
            if shape[1..shape.len() - 1].iter().any(|&size| size > LONGEST_AXIS) =>
        {
            let (channels, pixels) = (shape[shape.len() - 1], shape[1..shape.len() - 1].iter().product());
            let (grouped, axes): (&[usize], &[usize]) = match channels / groups {
                1 => (&[shape[0], pixels, channels], &[1]),
                width => (&[shape[0], pixels, groups, width], &[1, 3]),
            };
            let standard = g.reshape(operands[0], grouped).and_then(|x| standardized(g, x, axes, Norm::Layer, epsilon));
            standard.and_then(|standard| g.reshape(standard, &shape))
        }
        _ => return None,
    };
    Some(standard.and_then(|standard| g.mul(standard, operands[1])).and_then(|scaled| g.add(scaled, operands[2])))
}

/// Both roots have the form that is guarded against overflow.
fn standardized(g: &mut Graph, mut x: Value, axes: &[usize], norm: Norm, epsilon: Real) -> Result<Value> {
    let root = |g: &mut Graph, kind: Reduction, x: Value, axes: &[usize]| {
        g.mul(x, x).and_then(|squares| g.reduce(kind, squares, axes)).and_then(|it| g.unary(Unary::Sqrt, it))
    };
    if norm == Norm::Layer {
        x = g.reduce(Reduction::Mean, x, axes).and_then(|mean| g.sub(x, mean))?;
    }
    let deviation = root(g, Reduction::Mean, x, axes)?;
    let least = g.filled(g.dtype(x), &g.shape(deviation), f64::from(epsilon.0).sqrt())?;
    let divisor = g.concat(&[deviation, least], axes[0]).and_then(|both| root(g, Reduction::Sum, both, &axes[..1]))?;
    g.div(x, divisor)
}

/// In a longer row it does not give the first of several equal elements.
fn spell_out_wide_position(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    /// Its reductions of integers go through float32.
    const EXACT: usize = 1 << 24;
    let (&Op::ArgMinMax(ArgMinMax { largest, axis }), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let size = Some(g.ty(x).shape[axis]).filter(|size| (LONGEST_AXIS + 1..=EXACT).contains(size))?;
    let mut spelled = || {
        let extreme = g.reduce(if largest { Reduction::Max } else { Reduction::Min }, x, &[axis])?;
        let is_it = g.binary(if largest { Binary::GreaterOrEqual } else { Binary::LessOrEqual }, x, extreme)?;
        let positions = g.counting(DType::Int64, size, axis, g.rank(x))?;
        g.keep_where(is_it, positions, (size - 1) as f64).and_then(|found| g.reduce(Reduction::Min, found, &[axis]))
    };
    Some(spelled())
}

/// A last axis becomes two, in an operator that does not mind.
fn fold_wide_row(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let mut op = g.op(value).filter(|op| op.is_elementwise() || matches!(op, Op::Reduce(_)))?.clone();
    let (operands, last) = (g.operands(value).to_vec(), g.rank(value).checked_sub(1)?);
    let row = folded_row(operands.iter().map(|&it| g.ty(it).shape[last]).max().filter(|&size| size > WIDEST_ROW)?)?;
    // To make room, a leading axis of size 1 goes.
    let dropped = usize::from(last + 1 >= PREFERRED_RANK && operands.iter().all(|&it| g.ty(it).shape[0] == 1));
    if let Op::Reduce(reduce) = &mut op {
        reduce.axes.extend(reduce.axes.contains(&last).then_some(last + 1));
        reduce.axes = reduce.axes.iter().filter_map(|axis| axis.checked_sub(dropped)).collect();
    }
    if last - dropped >= PREFERRED_RANK {
        return None;
    }
    let fold = |&operand: &Value| {
        let shape = g.shape(operand);
        g.reshape(operand, &[&shape[dropped..last], if shape[last] > 1 { &row } else { &[1, 1] }].concat())
    };
    let folded = operands.iter().map(fold).collect::<Result<Vec<_>>>();
    Some(folded.and_then(|folded| g.apply(op, &folded)).and_then(|result| g.reshape(result, &g.shape(value))))
}
