//! Operators that read or write at indices.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    nn::{self, ScatterParams, ScatterReduction, SequenceLayout},
    ops::Binary,
};
use hexlift_tensor::DType;

use super::{Family, Import::One};
use crate::tflite::node::{Node, resolve_axis, to_size};

pub(super) const OPERATORS: Family = &[
    ("EMBEDDING_LOOKUP", One(embedding)),
    ("GATHER", One(gather)),
    (
        "GATHER_ND",
        One(|g, n| nn::gather_nd(g, n.input(0)?, n.input(1)?, 0, n.index_mode)),
    ),
    ("ONE_HOT", One(one_hot)),
    ("REVERSE_SEQUENCE", One(reverse_sequence)),
    ("SCATTER_ND", One(scatter)),
];

fn embedding(g: &mut Graph, node: &Node) -> Result<Value> {
    let table = node.input(1)?;
    nn::gather(
        g,
        table,
        node.input(0)?,
        resolve_axis(0, g.rank(table))?,
        node.index_mode,
    )
}

fn gather(g: &mut Graph, node: &Node) -> Result<Value> {
    let (data, indices) = (node.input(0)?, node.input(1)?);
    let axis = resolve_axis(node.int("axis"), g.rank(data))?;
    let batch_axes = match node.int("batch_dims") {
        count @ ..0 => resolve_axis(count, g.rank(indices))?,
        count => to_size(count)?,
    };
    if batch_axes == 0 {
        return nn::gather(g, data, indices, axis, node.index_mode);
    }
    if batch_axes != axis {
        return Err(NodeError::unsupported(
            "its axis does not follow its batch axes",
            MOVE_OUT,
        ));
    }
    let tuples = g.unsqueeze(indices, g.rank(indices))?;
    nn::gather_nd(g, data, tuples, batch_axes, node.index_mode)
}

fn one_hot(g: &mut Graph, node: &Node) -> Result<Value> {
    let (indices, depth) = (node.input(0)?, to_size(node.number(g, 1)? as i64)?);
    // A negative index does not count from the end, but switches nothing on.
    let is_valid = g.with_scalar(Binary::GreaterOrEqual, indices, 0.0)?;
    let indices = g.keep_where(is_valid, indices, depth as f64)?;
    let values = [g.reshape(node.input(3)?, &[1])?, g.reshape(node.input(2)?, &[1])?];
    let values = g.concat(&values, 0)?;
    nn::one_hot(
        g,
        indices,
        values,
        depth,
        resolve_axis(node.int("axis"), g.rank(indices) + 1)?,
    )
}

fn reverse_sequence(g: &mut Graph, node: &Node) -> Result<Value> {
    let layout = match (node.int("batch_dim"), node.int("seq_dim")) {
        (0, 1) => SequenceLayout::BatchMajor,
        (1, 0) => SequenceLayout::TimeMajor,
        _ => return Err(NodeError::unsupported("its axes are not 0 and 1", MOVE_OUT)),
    };
    let lengths = g.cast(node.input(1)?, DType::Int64)?;
    nn::reverse_sequence(g, node.input(0)?, lengths, layout)
}

fn scatter(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = ScatterParams {
        indices: node.input(0)?,
        updates: node.input(1)?,
        reduction: Some(ScatterReduction::Add),
        index_mode: node.index_mode,
    };
    let zeros = g.filled(g.dtype(params.updates), &node.sizes(g, 2)?, 0.0)?;
    nn::scatter_nd(g, zeros, &params)
}
