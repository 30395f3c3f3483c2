//! Operators that change a shape, tell one, or make a tensor of one.

use hexlift_ir::{Graph, Result, Value, check_size, ensure, nn, ops::broadcast_shapes};
use hexlift_tensor::TensorType;

use super::{
    Family,
    Import::{Moves, One},
};
use crate::tflite::{
    node::{Node, resolve_axis, to_size},
    tensors::value_type,
};

pub(super) const OPERATORS: Family = &[
    ("BROADCAST_ARGS", One(common_shape)),
    ("BROADCAST_TO", Moves(|g, n| g.broadcast(n.input(0)?, &n.sizes(g, 1)?))),
    (
        "EXPAND_DIMS",
        Moves(|g, n| g.unsqueeze(n.input(0)?, n.axis(g, 1, g.rank(n.input(0)?) + 1)?)),
    ),
    ("FILL", One(|g, n| g.broadcast(n.input(1)?, &n.sizes(g, 0)?))),
    ("RANGE", One(range)),
    ("RANK", One(|g, n| integers(g, n, &[], vec![g.rank(n.input(0)?)]))),
    ("RESHAPE", Moves(reshape)),
    ("REVERSE_V2", Moves(reverse)),
    ("SHAPE", One(shape)),
    ("SQUEEZE", Moves(squeeze)),
    ("TILE", Moves(tile)),
    ("TRANSPOSE", Moves(transpose)),
    (
        "ZEROS_LIKE",
        One(|g, n| g.filled(g.dtype(n.input(0)?), &g.shape(n.input(0)?), 0.0)),
    ),
];

/// A constant in the type that the node's result is declared with.
fn integers(g: &mut Graph, node: &Node, shape: &[usize], numbers: Vec<usize>) -> Result<Value> {
    g.table(value_type(node.output_info(0)?)?, shape, |at| numbers[at] as f64)
}

pub(super) fn axes(listed: &[i64], rank: usize) -> Result<Vec<usize>> {
    listed.iter().map(|&axis| resolve_axis(axis, rank)).collect()
}

fn shape(g: &mut Graph, node: &Node) -> Result<Value> {
    // The result is declared with it.
    node.ignore("out_type");
    let shape = g.shape(node.input(0)?);
    integers(g, node, &[shape.len()], shape)
}

fn common_shape(g: &mut Graph, node: &Node) -> Result<Value> {
    let (a, b) = (node.sizes(g, 0)?, node.sizes(g, 1)?);
    let rank = a.len().max(b.len());
    let [a, b] = [a, b].map(|shape| [vec![1; rank - shape.len()], shape].concat());
    integers(g, node, &[rank], broadcast_shapes(&[&a, &b])?)
}

fn range(g: &mut Graph, node: &Node) -> Result<Value> {
    let [start, limit, step] = [node.number(g, 0)?, node.number(g, 1)?, node.number(g, 2)?];
    nn::range(g, g.dtype(node.input(0)?), start, limit, step)
}

/// The shape is its second input if that is a vector, and else its option. A size of -1 takes what the others leave.
fn reshape(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let mut wanted = node.ints("new_shape");
    if node.optional(1)?.is_some_and(|shape| g.rank(shape) == 1) {
        wanted = node.list(g, 1)?;
    } else if wanted == [0] {
        // That is how old converters wrote a scalar's shape.
        wanted.clear();
    }
    let open = wanted.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| if Some(axis) == open { Ok(1) } else { to_size(size) };
    let mut ty = TensorType::new(
        g.dtype(x),
        wanted.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?,
    );
    check_size(&ty)?;
    if let Some(axis) = open {
        ty.shape[axis] = g.ty(x).elements() / ty.elements().max(1);
    }
    g.reshape(x, &ty.shape)
}

fn squeeze(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let shape = g.shape(x);
    let mut dropped = axes(&node.ints("squeeze_dims"), shape.len())?;
    if dropped.is_empty() {
        dropped.extend((0..shape.len()).filter(|&axis| shape[axis] == 1));
    }
    g.squeeze(x, &dropped)
}

fn reverse(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let reversed = axes(&node.list(g, 1)?, g.rank(x))?;
    reversed.into_iter().try_fold(x, |x, axis| g.reverse(x, axis))
}

fn tile(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, repeats) = (node.input(0)?, node.sizes(g, 1)?);
    ensure!(!repeats.contains(&0), "its result is empty");
    nn::tile(g, x, &repeats)
}

fn transpose(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    g.transpose(x, &axes(&node.list(g, 1)?, g.rank(x))?)
}
