//! Reductions, running sums and rankings.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{ArgMinMax, Binary, CumSum, Margin, PadMode, Real, Reduction, TopK, Unary},
};
use hexlift_tensor::DType;

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, resolve_axes, resolve_axis, size};

pub(super) const OPERATORS: Family = &[
    ("ArgMax", One(|g, n| arg_extreme(g, n, true))),
    ("ArgMin", One(|g, n| arg_extreme(g, n, false))),
    ("CumProd", One(|g, n| running(g, n, 1.0, |g, x, axis| g.scan(Binary::Mul, x, axis)))),
    ("CumSum", One(|g, n| running(g, n, 0.0, |g, x, axis| g.apply(CumSum { axis }, &[x])))),
    ("ReduceL1", One(|g, n| reduce(g, n, 18, sum_of_magnitudes))),
    (
        "ReduceL2",
        One(|g, n| reduce(g, n, 18, |g, x, axes| sum_of_squares(g, x, axes).and_then(|sum| g.unary(Unary::Sqrt, sum)))),
    ),
    ("ReduceLogSum", One(|g, n| reduce(g, n, 18, log_sum))),
    ("ReduceLogSumExp", One(|g, n| reduce(g, n, 18, log_sum_exp))),
    ("ReduceMax", One(|g, n| reduce(g, n, 18, |g, x, axes| g.reduce(Reduction::Max, x, axes)))),
    ("ReduceMean", One(|g, n| reduce(g, n, 18, |g, x, axes| g.reduce(Reduction::Mean, x, axes)))),
    ("ReduceMin", One(|g, n| reduce(g, n, 18, |g, x, axes| g.reduce(Reduction::Min, x, axes)))),
    ("ReduceProd", One(|g, n| reduce(g, n, 18, |g, x, axes| g.reduce(Reduction::Prod, x, axes)))),
    ("ReduceSum", One(|g, n| reduce(g, n, 13, |g, x, axes| g.reduce(Reduction::Sum, x, axes)))),
    ("ReduceSumSquare", One(|g, n| reduce(g, n, 18, sum_of_squares))),
    ("TopK", Many(top_k)),
];

/// The axes have been an input since opset `since`.
fn reduce(
    g: &mut Graph,
    node: &Node,
    since: i64,
    build: fn(&mut Graph, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    let mut axes = resolve_axes(&node.moved_list(g, "axes", 1, since)?.unwrap_or_default(), g.rank(x))?;
    if !node.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..g.rank(x)).collect();
    }
    let reduced = build(g, x, &axes)?;
    drop_axes_unless_kept(g, node, reduced, &axes)
}

fn drop_axes_unless_kept(g: &mut Graph, node: &Node, reduced: Value, axes: &[usize]) -> Result<Value> {
    if node.flag("keepdims", true)? { Ok(reduced) } else { g.squeeze(reduced, axes) }
}

fn sum_of_magnitudes(g: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let magnitudes = g.unary(Unary::Abs, x)?;
    g.reduce(Reduction::Sum, magnitudes, axes)
}

fn sum_of_squares(g: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let squares = g.mul(x, x)?;
    g.reduce(Reduction::Sum, squares, axes)
}

fn log_sum(g: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let sum = g.reduce(Reduction::Sum, x, axes)?;
    g.unary(Unary::Log, sum)
}

fn log_sum_exp(g: &mut Graph, x: Value, axes: &[usize]) -> Result<Value> {
    let (shifted, largest) = g.less_largest(x, axes)?;
    let rest = g.log_sum_exp(shifted, axes)?;
    g.add(rest, largest)
}

fn reverse_if(g: &mut Graph, wanted: bool, x: Value, axis: usize) -> Result<Value> {
    if wanted { g.reverse(x, axis) } else { Ok(x) }
}

fn arg_extreme(g: &mut Graph, node: &Node, largest: bool) -> Result<Value> {
    let (x, prefers_last) = (node.input(0)?, node.flag("select_last_index", false)?);
    let axis = node.axis(0, g.rank(x))?;
    let ordered = reverse_if(g, prefers_last, x, axis)?;
    let mut position = g.apply(ArgMinMax { largest, axis }, &[ordered])?;
    if prefers_last {
        let last = g.scalar(position, (g.ty(x).shape[axis] - 1) as f64);
        position = g.binary(Binary::Sub, last, position)?;
    }
    drop_axes_unless_kept(g, node, position, &[axis])
}

fn running(
    g: &mut Graph,
    node: &Node,
    neutral: f32,
    build: fn(&mut Graph, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let (x, runs_backwards) = (node.input(0)?, node.flag("reverse", false)?);
    let axis = resolve_axis(node.number(g, 1)? as i64, g.rank(x))?;
    let mut terms = reverse_if(g, runs_backwards, x, axis)?;
    if node.flag("exclusive", false)? {
        let shifted = g.pad(terms, [Margin { axis, before: 1, after: 0 }], PadMode::Constant(Real(neutral)))?;
        terms = g.narrow(shifted, axis, 0, g.ty(x).shape[axis])?;
    }
    let sums = build(g, terms, axis)?;
    reverse_if(g, runs_backwards, sums, axis)
}

fn top_k(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // Unsorted results may come in any order.
    node.ignore("sorted");
    let (x, is_largest) = (node.input(0)?, node.flag("largest", true)?);
    let count = if node.opset < 10 { node.count("k")? } else { size("k", node.number(g, 1)? as i64, 1)? };
    let (axis, dtype) = (node.axis(-1, g.rank(x))?, g.dtype(x));
    ensure!(count <= g.ty(x).shape[axis], "it takes {count} of {} elements", g.ty(x).shape[axis]);
    let moved = g.swap_axes(x, axis, g.rank(x) - 1)?;
    let (mut shape, signed) = (g.shape(moved), if dtype.is_float() { dtype } else { DType::Int64 });
    let length = std::mem::replace(&mut shape[g.rank(x) - 1], count);
    let flip = |g: &mut Graph, x: Value| g.scale(x, if is_largest { 1.0 } else { -1.0 });
    let rows = g.reshape(moved, &[g.ty(x).elements() / length, length]).and_then(|rows| g.cast(rows, signed))?;
    let rows = flip(g, rows)?;
    let best = g.apply(TopK { count }, &[rows])?;
    let results = [flip(g, best).and_then(|best| g.cast(best, dtype))?, stable_positions(g, rows, best)?];
    results.into_iter().map(|it| g.reshape(it, &shape).and_then(|it| g.swap_axes(it, axis, shape.len() - 1))).collect()
}

/// Where each of the sorted values `best` lies in its row. The NPU's own positions put equal values in any order, so
/// the n-th of several equal values is looked up as the place where they have occurred n times.
fn stable_positions(g: &mut Graph, rows: Value, best: Value) -> Result<Value> {
    let ([_, count], wanted) = (g.dims(best)?, g.unsqueeze(best, 2)?);
    let mut is_equal = |among: Value| g.unsqueeze(among, 1).and_then(|among| g.binary(Binary::Equal, among, wanted));
    let (in_row, in_best) = (is_equal(rows)?, is_equal(best)?);
    let is_earlier = g.table(DType::Bool, &[count, count], |at| (at % count < at / count).into())?;
    let earlier = g.binary(Binary::And, in_best, is_earlier).and_then(|flags| g.cast(flags, DType::Int32))?;
    let skipped = g.reduce(Reduction::Sum, earlier, &[2])?;
    let occurred = g.cast(in_row, DType::Int32).and_then(|flags| g.apply(CumSum { axis: 2 }, &[flags]))?;
    let is_before = g.binary(Binary::LessOrEqual, occurred, skipped).and_then(|flags| g.cast(flags, DType::Int64))?;
    g.reduce(Reduction::Sum, is_before, &[2])
}
