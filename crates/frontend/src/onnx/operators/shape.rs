//! Operators that give the same elements another shape or order.

use hexlift_ir::{Graph, NodeError, Result, Value, ensure, ops::broadcast_shapes};

use super::{Family, Import::One};
use crate::onnx::node::{Node, required, resolve_axes, resolve_axis, size, sizes};

pub(super) const OPERATORS: Family = &[
    ("DepthToSpace", One(depth_to_space)),
    ("Expand", One(expand)),
    ("Flatten", One(flatten)),
    ("Reshape", One(reshape)),
    ("SpaceToDepth", One(space_to_depth)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

fn reshape(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, wanted, zero_is_a_size) = (node.input(0)?, node.list(g, 1)?, node.flag("allowzero", false)?);
    let current = g.ty(x).clone();
    let sizes = wanted.iter().enumerate().map(|(axis, &wanted)| match wanted {
        -1 => Ok(1),
        0 if !zero_is_a_size && axis < current.rank() => Ok(current.shape[axis]),
        _ => size("size", wanted, 0),
    });
    let mut shape = sizes.collect::<Result<Vec<_>>>()?;
    if let Some(open) = wanted.iter().position(|&size| size == -1) {
        let known = shape.iter().fold(1_usize, |product, &size| product.saturating_mul(size));
        let is_clear = known > 0 && current.elements().is_multiple_of(known) && !wanted[open + 1..].contains(&-1);
        ensure!(is_clear, "{current} cannot take the shape {wanted:?}");
        shape[open] = current.elements() / known;
    }
    g.reshape(x, &shape)
}

fn flatten(g: &mut Graph, node: &Node) -> Result<Value> {
    let (shape, axis) = (g.shape(node.input(0)?), node.int("axis")?.unwrap_or(1));
    let axis = if axis == shape.len() as i64 { shape.len() } else { resolve_axis(axis, shape.len())? };
    g.reshape(node.input(0)?, &[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn squeeze(g: &mut Graph, node: &Node) -> Result<Value> {
    let shape = g.shape(node.input(0)?);
    let axes = match node.moved_list(g, "axes", 1, 13)? {
        Some(axes) if !axes.is_empty() => resolve_axes(&axes, shape.len())?,
        _ => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
    };
    g.squeeze(node.input(0)?, &axes)
}

fn unsqueeze(g: &mut Graph, node: &Node) -> Result<Value> {
    let (mut shape, axes) = (g.shape(node.input(0)?), required("axes", node.moved_list(g, "axes", 1, 13)?)?);
    let mut axes = resolve_axes(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    g.reshape(node.input(0)?, &shape)
}

fn transpose(g: &mut Graph, node: &Node) -> Result<Value> {
    let rank = g.rank(node.input(0)?);
    let perm = node.ints("perm")?.map_or(Ok((0..rank).rev().collect()), |perm| resolve_axes(&perm, rank))?;
    g.transpose(node.input(0)?, &perm)
}

fn expand(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, mut wanted) = (node.input(0)?, sizes("size", &node.list(g, 1)?, 0)?);
    let x = g.unsqueeze_to(x, g.rank(x).max(wanted.len()))?;
    wanted.splice(..0, vec![1; g.rank(x) - wanted.len()]);
    g.broadcast(x, &broadcast_shapes(&[&g.shape(x), &wanted])?)
}

fn tile(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, repeats) = (node.input(0)?, sizes("number of repeats", &node.list(g, 1)?, 0)?);
    ensure!(repeats.len() == g.rank(x), "it has {} repeats for {}", repeats.len(), g.ty(x));
    repeats.into_iter().enumerate().try_fold(x, |x, (axis, count)| {
        let mut shape = g.shape(x);
        let (outer, inner) = (shape[..axis].iter().product(), shape[axis..].iter().product());
        let is_broadcast = shape[axis] == 1 || count == 1;
        shape[axis] *= count;
        if is_broadcast {
            return g.broadcast(x, &shape);
        }
        let blocks = g.reshape(x, &[outer, 1, inner])?;
        let repeated = g.broadcast(blocks, &[outer, count, inner])?;
        g.reshape(repeated, &shape)
    })
}

/// The image's shape, the size of a block, and whether the channel is the outermost part of the depth.
fn blocks(g: &Graph, node: &Node) -> Result<([usize; 4], usize, bool)> {
    let shape =
        g.shape(node.input(0)?).try_into().map_err(|_| NodeError::invalid("its input does not have four axes"))?;
    let block = size("block size", required("blocksize", node.int("blocksize")?)?, 1)?;
    Ok((shape, block, node.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn rearrange(g: &mut Graph, x: Value, split: [usize; 6], perm: [usize; 6], merged: [usize; 4]) -> Result<Value> {
    let split = g.reshape(x, &split)?;
    let moved = g.transpose(split, &perm)?;
    g.reshape(moved, &merged)
}

fn depth_to_space(g: &mut Graph, node: &Node) -> Result<Value> {
    let ([n, depth, h, w], b, channel_first) = blocks(g, node)?;
    let c = depth / (b * b);
    let (split, perm) =
        if channel_first { ([n, c, b, b, h, w], [0, 1, 4, 2, 5, 3]) } else { ([n, b, b, c, h, w], [0, 3, 4, 1, 5, 2]) };
    rearrange(g, node.input(0)?, split, perm, [n, c, h * b, w * b])
}

fn space_to_depth(g: &mut Graph, node: &Node) -> Result<Value> {
    let ([n, c, h, w], b, channel_first) = blocks(g, node)?;
    let perm = if channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    rearrange(g, node.input(0)?, [n, c, h / b, b, w / b, b], perm, [n, c.saturating_mul(b * b), h / b, w / b])
}
