//! Operators that read at indices.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, SequenceLayout},
};

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axis};

pub(super) const OPERATORS: Family = &[
    ("Compress", One(compress)),
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("NonZero", One(|g, n| nn::non_zero(g, n.input(0)?))),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", One(reverse_sequence)),
];

fn gather(g: &mut Graph, node: &Node) -> Result<Value> {
    let data = node.input(0)?;
    nn::gather(g, data, node.input(1)?, node.axis(0, g.rank(data))?, node.index_mode)
}

fn gather_elements(g: &mut Graph, node: &Node) -> Result<Value> {
    let data = node.input(0)?;
    nn::gather_elements(g, data, node.input(1)?, node.axis(0, g.rank(data))?, node.index_mode)
}

fn gather_nd(g: &mut Graph, node: &Node) -> Result<Value> {
    nn::gather_nd(
        g,
        node.input(0)?,
        node.input(1)?,
        node.size("batch_dims", 0, 0)?,
        node.index_mode,
    )
}

fn one_hot(g: &mut Graph, node: &Node) -> Result<Value> {
    let indices = node.input(0)?;
    let depth = node.count_input(g, 1, "depth")?;
    nn::one_hot(g, indices, node.input(2)?, depth, node.axis(-1, g.rank(indices) + 1)?)
}

fn reverse_sequence(g: &mut Graph, node: &Node) -> Result<Value> {
    let is_time_major = node.flag("batch_axis", true)?;
    ensure!(
        node.int("time_axis")?.unwrap_or(0) == i64::from(!is_time_major),
        "its axes are not 0 and 1"
    );
    let layout = if is_time_major {
        SequenceLayout::TimeMajor
    } else {
        SequenceLayout::BatchMajor
    };
    nn::reverse_sequence(g, node.input(0)?, node.input(1)?, layout)
}

/// With a constant condition, the size of the result is known.
fn compress(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let flags: Vec<bool> = node
        .constant(g, 1)?
        .to_i64()
        .into_iter()
        .map(|flag| flag != 0)
        .collect();
    let axis = node
        .int("axis")?
        .map(|axis| resolve_axis(axis, g.rank(x)))
        .transpose()?;
    nn::compress(g, x, &flags, axis)
}
