//! Operators that give the same elements another shape or order.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, BlockOrder},
};

use super::{Family, Import::One};
use crate::onnx::node::{Node, required, resolve_axes, resolve_axis, size, sizes};

pub(super) const OPERATORS: Family = &[
    (
        "DepthToSpace",
        One(|g, n| nn::depth_to_space(g, n.input(0)?, n.count("blocksize")?, block_order(n)?)),
    ),
    (
        "Expand",
        One(|g, n| nn::expand(g, n.input(0)?, &sizes("size", &n.list(g, 1)?, 0)?)),
    ),
    ("Flatten", One(flatten)),
    ("Reshape", One(reshape)),
    (
        "SpaceToDepth",
        One(|g, n| nn::space_to_depth(g, n.input(0)?, n.count("blocksize")?, block_order(n)?)),
    ),
    ("Squeeze", One(squeeze)),
    (
        "Tile",
        One(|g, n| nn::tile(g, n.input(0)?, &sizes("number of repeats", &n.list(g, 1)?, 0)?)),
    ),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

fn reshape(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let wanted = node.list(g, 1)?;
    let zero_is_a_size = node.flag("allowzero", false)?;
    let current = g.ty(x).clone();
    let sizes = wanted.iter().enumerate().map(|(axis, &wanted)| match wanted {
        -1 => Ok(1),
        0 if !zero_is_a_size && axis < current.rank() => Ok(current.shape[axis]),
        _ => size("size", wanted, 0),
    });
    let mut shape = sizes.collect::<Result<Vec<_>>>()?;
    if let Some(inferred) = wanted.iter().position(|&size| size == -1) {
        let known = shape
            .iter()
            .fold(1_usize, |product, &size| product.saturating_mul(size));
        let is_clear = known > 0 && current.elements().is_multiple_of(known) && !wanted[inferred + 1..].contains(&-1);
        ensure!(is_clear, "{current} cannot take the shape {wanted:?}");
        shape[inferred] = current.elements() / known;
    }
    g.reshape(x, &shape)
}

fn flatten(g: &mut Graph, node: &Node) -> Result<Value> {
    let shape = g.shape(node.input(0)?);
    let axis = node.int("axis")?.unwrap_or(1);
    let axis = if axis == shape.len() as i64 {
        shape.len()
    } else {
        resolve_axis(axis, shape.len())?
    };
    g.reshape(
        node.input(0)?,
        &[shape[..axis].iter().product(), shape[axis..].iter().product()],
    )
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
    let mut shape = g.shape(node.input(0)?);
    let axes = required("axes", node.moved_list(g, "axes", 1, 13)?)?;
    let mut axes = resolve_axes(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    for axis in axes {
        shape.insert(axis, 1);
    }
    g.reshape(node.input(0)?, &shape)
}

fn transpose(g: &mut Graph, node: &Node) -> Result<Value> {
    let rank = g.rank(node.input(0)?);
    let perm = node
        .ints("perm")?
        .map_or(Ok((0..rank).rev().collect()), |perm| resolve_axes(&perm, rank))?;
    g.transpose(node.input(0)?, &perm)
}

fn block_order(node: &Node) -> Result<BlockOrder> {
    node.choice("mode", &[("DCR", BlockOrder::ByPixel), ("CRD", BlockOrder::ByChannel)])
}
