//! Reductions, running sums and rankings.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, Extreme, ReduceKind, TieBreak},
    ops::Reduction,
};

use super::{
    Family,
    Import::{Many, One},
    activation::along_last_axis,
    shape::axes,
};
use crate::tflite::{
    node::{Node, resolve_axis, to_size},
    tensors::value_type,
};

pub(super) const OPERATORS: Family = &[
    ("ARG_MAX", One(|g, n| arg_min_max(g, n, Extreme::Largest))),
    ("ARG_MIN", One(|g, n| arg_min_max(g, n, Extreme::Smallest))),
    ("CUMSUM", One(cumulative_sum)),
    ("L2_NORMALIZATION", One(l2_normalize)),
    ("MEAN", One(|g, n| reduce(g, n, Reduction::Mean))),
    ("REDUCE_ALL", One(|g, n| reduce(g, n, Reduction::Min))),
    ("REDUCE_ANY", One(|g, n| reduce(g, n, Reduction::Max))),
    ("REDUCE_MAX", One(|g, n| reduce(g, n, Reduction::Max))),
    ("REDUCE_MIN", One(|g, n| reduce(g, n, Reduction::Min))),
    ("REDUCE_PROD", One(|g, n| reduce(g, n, Reduction::Prod))),
    ("SUM", One(|g, n| reduce(g, n, Reduction::Sum))),
    ("TOPK_V2", Many(top_k)),
];

/// An axis may be listed twice, and with none the input stays as it is.
fn reduce(g: &mut Graph, node: &Node, kind: Reduction) -> Result<Value> {
    let x = node.input(0)?;
    let listed = node.list(g, 1)?;
    let mut axes = if g.rank(x) == 0 {
        Vec::new()
    } else {
        axes(&listed, g.rank(x))?
    };
    axes.sort_unstable();
    axes.dedup();
    let reduced = nn::reduce(g, x, ReduceKind::Core(kind), &axes)?;
    if node.flag("keep_dims") {
        Ok(reduced)
    } else {
        g.squeeze(reduced, &axes)
    }
}

fn arg_min_max(g: &mut Graph, node: &Node, extreme: Extreme) -> Result<Value> {
    // The result is declared with it.
    node.ignore("output_type");
    let x = node.input(0)?;
    let axis = node.axis(g, 1, g.rank(x))?;
    let index = nn::arg_min_max(g, x, axis, extreme, TieBreak::First)?;
    let index = g.squeeze(index, &[axis])?;
    g.cast(index, value_type(node.output_info(0)?)?)
}

fn cumulative_sum(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let params = nn::CumulativeParams {
        axis: node.axis(g, 1, g.rank(x))?,
        is_reversed: node.flag("reverse"),
        is_exclusive: node.flag("exclusive"),
    };
    nn::cumulative_sum(g, x, params)
}

fn l2_normalize(g: &mut Graph, node: &Node) -> Result<Value> {
    // LiteRT fuses none to it.
    node.choice("fused_activation_function", &[()])?;
    along_last_axis(g, node.input(0)?, nn::l2_normalize)
}

fn top_k(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let (x, count) = (node.input(0)?, to_size(node.number(g, 1)? as i64)?);
    let best = nn::top_k(g, x, resolve_axis(-1, g.rank(x))?, count, Extreme::Largest)?;
    Ok(vec![
        best.values,
        g.cast(best.indices, value_type(node.output_info(1)?)?)?,
    ])
}
