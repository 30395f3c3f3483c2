//! Reductions, running sums and rankings.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, Extreme, ReduceKind, TieBreak},
    ops::Reduction,
};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, resolve_axes, resolve_axis};

pub(super) const OPERATORS: Family = &[
    ("ArgMax", One(|g, n| arg_min_max(g, n, Extreme::Largest))),
    ("ArgMin", One(|g, n| arg_min_max(g, n, Extreme::Smallest))),
    (
        "CumProd",
        One(|g, n| nn::cumulative_product(g, n.input(0)?, cumulative_params(g, n)?)),
    ),
    (
        "CumSum",
        One(|g, n| nn::cumulative_sum(g, n.input(0)?, cumulative_params(g, n)?)),
    ),
    ("ReduceL1", One(|g, n| reduce(g, n, ReduceKind::L1))),
    ("ReduceL2", One(|g, n| reduce(g, n, ReduceKind::L2))),
    ("ReduceLogSum", One(|g, n| reduce(g, n, ReduceKind::LogSum))),
    ("ReduceLogSumExp", One(|g, n| reduce(g, n, ReduceKind::LogSumExp))),
    ("ReduceMax", One(|g, n| reduce(g, n, ReduceKind::Core(Reduction::Max)))),
    (
        "ReduceMean",
        One(|g, n| reduce(g, n, ReduceKind::Core(Reduction::Mean))),
    ),
    ("ReduceMin", One(|g, n| reduce(g, n, ReduceKind::Core(Reduction::Min)))),
    (
        "ReduceProd",
        One(|g, n| reduce(g, n, ReduceKind::Core(Reduction::Prod))),
    ),
    ("ReduceSum", One(|g, n| reduce(g, n, ReduceKind::Core(Reduction::Sum)))),
    ("ReduceSumSquare", One(|g, n| reduce(g, n, ReduceKind::SumOfSquares))),
    ("TopK", Many(top_k)),
];

fn reduce(g: &mut Graph, node: &Node, kind: ReduceKind) -> Result<Value> {
    // The axes have been an input since this opset.
    let since = if kind == ReduceKind::Core(Reduction::Sum) {
        13
    } else {
        18
    };
    let x = node.input(0)?;
    let mut axes = resolve_axes(&node.moved_list(g, "axes", 1, since)?.unwrap_or_default(), g.rank(x))?;
    if !node.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..g.rank(x)).collect();
    }
    let reduced = nn::reduce(g, x, kind, &axes)?;
    drop_axes_unless_kept(g, node, reduced, &axes)
}

fn drop_axes_unless_kept(g: &mut Graph, node: &Node, reduced: Value, axes: &[usize]) -> Result<Value> {
    if node.flag("keepdims", true)? {
        Ok(reduced)
    } else {
        g.squeeze(reduced, axes)
    }
}

fn arg_min_max(g: &mut Graph, node: &Node, extreme: Extreme) -> Result<Value> {
    let x = node.input(0)?;
    let axis = node.axis(0, g.rank(x))?;
    let tie_break = if node.flag("select_last_index", false)? {
        TieBreak::Last
    } else {
        TieBreak::First
    };
    let index = nn::arg_min_max(g, x, axis, extreme, tie_break)?;
    drop_axes_unless_kept(g, node, index, &[axis])
}

fn cumulative_params(g: &Graph, node: &Node) -> Result<nn::CumulativeParams> {
    Ok(nn::CumulativeParams {
        axis: resolve_axis(node.number(g, 1)? as i64, g.rank(node.input(0)?))?,
        is_reversed: node.flag("reverse", false)?,
        is_exclusive: node.flag("exclusive", false)?,
    })
}

fn top_k(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // Unsorted results may come in any order.
    node.ignore("sorted");
    let x = node.input(0)?;
    let extreme = if node.flag("largest", true)? {
        Extreme::Largest
    } else {
        Extreme::Smallest
    };
    let count = if node.opset < 10 {
        node.count("k")?
    } else {
        node.count_input(g, 1, "k")?
    };
    let best = nn::top_k(g, x, node.axis(-1, g.rank(x))?, count, extreme)?;
    Ok(vec![best.values, best.indices])
}
