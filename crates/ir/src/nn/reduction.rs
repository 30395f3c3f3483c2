//! Reductions, running sums and rankings.

use hexlift_tensor::DType;

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{ArgMinMax, Binary, CumSum, Margin, PadMode, Real, Reduction, TopK, Unary},
    value::Value,
};

/// How [`reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceKind {
    /// As a core operator does.
    Core(Reduction),
    /// The sum of their magnitudes.
    L1,
    /// The root of the sum of their squares.
    L2,
    /// The sum of their squares.
    SumOfSquares,
    /// The logarithm of their sum.
    LogSum,
    /// The logarithm of the sum of their exponentials, computed so that it cannot overflow.
    LogSumExp,
}

/// Combines the elements along these axes, which stay with size 1. [`Graph::squeeze`] drops them.
pub fn reduce(g: &mut Graph, x: Value, kind: ReduceKind, axes: &[usize]) -> Result<Value> {
    match kind {
        ReduceKind::Core(reduction) => g.reduce(reduction, x, axes),
        ReduceKind::L1 => {
            let magnitudes = g.unary(Unary::Abs, x)?;
            g.reduce(Reduction::Sum, magnitudes, axes)
        }
        ReduceKind::L2 => {
            let sum = reduce(g, x, ReduceKind::SumOfSquares, axes)?;
            g.unary(Unary::Sqrt, sum)
        }
        ReduceKind::SumOfSquares => {
            let squares = g.mul(x, x)?;
            g.reduce(Reduction::Sum, squares, axes)
        }
        ReduceKind::LogSum => {
            let sum = g.reduce(Reduction::Sum, x, axes)?;
            g.unary(Unary::Log, sum)
        }
        ReduceKind::LogSumExp => {
            let (shifted, largest) = g.subtract_max(x, axes)?;
            let rest = g.log_sum_exp(shifted, axes)?;
            g.add(rest, largest)
        }
    }
}

/// Which end of the order by size is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extreme {
    /// The largest elements.
    Largest,
    /// The smallest elements.
    Smallest,
}

/// Which of several equal elements is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TieBreak {
    /// The one with the lowest index.
    First,
    /// The one with the highest index.
    Last,
}

/// The index of the largest or smallest element along an axis, which stays with size 1.
pub fn arg_min_max(g: &mut Graph, x: Value, axis: usize, extreme: Extreme, tie_break: TieBreak) -> Result<Value> {
    let op = ArgMinMax {
        largest: extreme == Extreme::Largest,
        axis,
    };
    if tie_break == TieBreak::First {
        return g.apply(op, &[x]);
    }
    let reversed = g.reverse(x, axis)?;
    let from_end = g.apply(op, &[reversed])?;
    let last = g.scalar(from_end, (g.ty(x).shape[axis] - 1) as f64);
    g.sub(last, from_end)
}

/// The options of [`cumulative_sum`] and [`cumulative_product`].
#[derive(Clone, Copy, Debug, Default)]
pub struct CumulativeParams {
    /// The axis to run along.
    pub axis: usize,
    /// Whether it runs from the end of the axis.
    pub is_reversed: bool,
    /// Each result leaves out its own element.
    pub is_exclusive: bool,
}

/// The running sums along an axis.
pub fn cumulative_sum(g: &mut Graph, x: Value, params: CumulativeParams) -> Result<Value> {
    cumulative(g, x, params, 0.0, |g, terms| {
        g.apply(CumSum { axis: params.axis }, &[terms])
    })
}

/// The running products along an axis.
pub fn cumulative_product(g: &mut Graph, x: Value, params: CumulativeParams) -> Result<Value> {
    cumulative(g, x, params, 1.0, |g, factors| {
        g.scan(Binary::Mul, factors, params.axis)
    })
}

fn cumulative(
    g: &mut Graph,
    x: Value,
    params: CumulativeParams,
    neutral: f32,
    scan: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    let CumulativeParams {
        axis,
        is_reversed,
        is_exclusive,
    } = params;
    let mut terms = if is_reversed { g.reverse(x, axis)? } else { x };
    if is_exclusive {
        let shifted = g.pad(
            terms,
            [Margin {
                axis,
                before: 1,
                after: 0,
            }],
            PadMode::Constant(Real(neutral)),
        )?;
        terms = g.narrow(shifted, axis, 0, g.ty(x).shape[axis])?;
    }
    let results = scan(g, terms)?;
    if is_reversed {
        g.reverse(results, axis)
    } else {
        Ok(results)
    }
}

/// The results of [`top_k`].
#[derive(Clone, Copy, Debug)]
pub struct TopKOutputs {
    /// The chosen elements, the most extreme first.
    pub values: Value,
    /// Their indices. Those of equal elements rise.
    pub indices: Value,
}

/// The `count` largest or smallest elements along an axis.
pub fn top_k(g: &mut Graph, x: Value, axis: usize, count: usize, extreme: Extreme) -> Result<TopKOutputs> {
    let dtype = g.dtype(x);
    let length = g.ty(x).shape[axis];
    ensure!((1..=length).contains(&count), "it takes {count} of {length} elements");
    let last = g.rank(x) - 1;
    let moved = g.swap_axes(x, axis, last)?;
    let mut shape = g.shape(moved);
    shape[last] = count;
    // The smallest elements are the largest of their negatives, which need a signed type.
    let sign = if extreme == Extreme::Largest { 1.0 } else { -1.0 };
    let rows = g.reshape(moved, &[g.ty(x).elements() / length, length])?;
    let rows = g.cast(rows, if dtype.is_float() { dtype } else { DType::Int64 })?;
    let rows = g.scale(rows, sign)?;
    let best = g.apply(TopK { count }, &[rows])?;
    let values = g.scale(best, sign)?;
    let values = g.cast(values, dtype)?;
    let indices = stable_positions(g, rows, best)?;
    let mut restore = |rows: Value| {
        let moved = g.reshape(rows, &shape)?;
        g.swap_axes(moved, axis, last)
    };
    Ok(TopKOutputs {
        values: restore(values)?,
        indices: restore(indices)?,
    })
}

/// Where each of the sorted values `best` lies in its row. The NPU's own positions put equal values in any order, so
/// the n-th of several equal values is looked up as the place where they have occurred n times.
fn stable_positions(g: &mut Graph, rows: Value, best: Value) -> Result<Value> {
    let [_, count] = g.dims(best)?;
    let wanted = g.unsqueeze(best, 2)?;
    let mut is_equal = |among: Value| {
        let among = g.unsqueeze(among, 1)?;
        g.binary(Binary::Equal, among, wanted)
    };
    let in_row = is_equal(rows)?;
    let in_best = is_equal(best)?;
    let is_earlier = g.table(DType::Bool, &[count, count], |at| (at % count < at / count).into())?;
    let flags = g.binary(Binary::And, in_best, is_earlier)?;
    let earlier = g.cast(flags, DType::Int32)?;
    let skipped = g.reduce(Reduction::Sum, earlier, &[2])?;
    let flags = g.cast(in_row, DType::Int32)?;
    let occurred = g.apply(CumSum { axis: 2 }, &[flags])?;
    let flags = g.binary(Binary::LessOrEqual, occurred, skipped)?;
    let is_before = g.cast(flags, DType::Int64)?;
    g.reduce(Reduction::Sum, is_before, &[2])
}
