//! Operators that read at indices. Each becomes the one core gather, on positions in the flattened data.

use hexlift_diag::{Code, Hint};
use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, Gather},
};
use hexlift_tensor::{DType, for_each_index};

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axis, size};

pub(super) const OPERATORS: Family = &[
    ("Compress", One(compress)),
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("NonZero", One(non_zero)),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", One(reverse_sequence)),
];

/// Indices into an axis of this size, with those that count from its end resolved.
pub(super) fn from_start(g: &mut Graph, indices: Value, size: usize) -> Result<Value> {
    ensure!(g.dtype(indices).is_integer(), "the indices are {}, not integers", g.dtype(indices));
    let indices = g.cast(indices, DType::Int64)?;
    for index in g.tensor(indices).map(|tensor| tensor.without_repeats().to_i64()).unwrap_or_default() {
        ensure!((-(size as i64)..size as i64).contains(&index), "the index {index} is outside an axis of size {size}");
    }
    // The condition of a branch may be what keeps its indices in range.
    let held = if g.is_speculative { g.clamp(indices, -(size as f64), size as f64 - 1.0)? } else { indices };
    wrapped(g, held, size)
}

fn wrapped(g: &mut Graph, indices: Value, size: usize) -> Result<Value> {
    let (is_negative, wrapped) =
        (g.with_scalar(Binary::Less, indices, 0.0)?, g.with_scalar(Binary::Add, indices, size as f64)?);
    g.select(is_negative, wrapped, indices)
}

fn gather(g: &mut Graph, node: &Node) -> Result<Value> {
    let data = node.input(0)?;
    let axis = node.axis(0, g.rank(data))?;
    let indices = from_start(g, node.input(1)?, g.ty(data).shape[axis])?;
    g.apply(Gather { axis }, &[data, indices])
}

fn gather_elements(g: &mut Graph, node: &Node) -> Result<Value> {
    let data = node.input(0)?;
    let axis = node.axis(0, g.rank(data))?;
    from_start(g, node.input(1)?, g.ty(data).shape[axis]).and_then(|indices| g.pick(data, indices, axis))
}

/// Views `data` as rows, one for each index tuple there could be, and gives the row that each of `tuples` names.
pub(super) fn rows_and_positions(
    g: &mut Graph,
    data: Value,
    tuples: Value,
    batch_axes: usize,
) -> Result<(Value, Value)> {
    let (shape, mut listed) = (g.shape(data), g.shape(tuples));
    let indexed_axes = batch_axes + listed.pop().unwrap_or(0);
    let fits = indexed_axes > batch_axes && indexed_axes <= shape.len() && listed.starts_with(&shape[..batch_axes]);
    ensure!(fits, "indices of shape {:?} do not fit data of shape {shape:?}", g.shape(tuples));

    let batch_shape = [&shape[..batch_axes], &vec![1; listed.len() - batch_axes]].concat();
    let mut positions = g.table(DType::Int64, &batch_shape, |sample| sample as f64)?;
    for (part, &size) in shape[batch_axes..indexed_axes].iter().enumerate() {
        let column = g.narrow(tuples, listed.len(), part, 1)?;
        let column = g.reshape(column, &listed)?;
        let (outer, inner) = (g.scale(positions, size as f64)?, from_start(g, column, size)?);
        positions = g.add(outer, inner)?;
    }
    let rows = g.reshape(data, &[&[shape[..indexed_axes].iter().product()], &shape[indexed_axes..]].concat())?;
    Ok((rows, positions))
}

fn gather_nd(g: &mut Graph, node: &Node) -> Result<Value> {
    let batch_axes = size("batch_dims", node.int("batch_dims")?.unwrap_or(0), 0)?;
    let (rows, positions) = rows_and_positions(g, node.input(0)?, node.input(1)?, batch_axes)?;
    g.apply(Gather { axis: 0 }, &[rows, positions])
}

fn one_hot(g: &mut Graph, node: &Node) -> Result<Value> {
    let (indices, depth, values) =
        (g.cast(node.input(0)?, DType::Int64)?, size("depth", node.number(g, 1)? as i64, 1)?, node.input(2)?);
    let axis = node.axis(-1, g.rank(indices) + 1)?;
    // An index outside the axis switches nothing on.
    let indices = wrapped(g, indices, depth).and_then(|indices| g.unsqueeze(indices, axis))?;
    let is_on =
        g.counting(DType::Int64, depth, axis, g.rank(indices)).and_then(|it| g.binary(Binary::Equal, indices, it))?;
    let (off, on) = (g.at(values, 0, 0)?, g.at(values, 0, 1)?);
    g.select(is_on, on, off)
}

fn reverse_sequence(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, batch_axis) = (node.input(0)?, usize::from(node.flag("batch_axis", true)?));
    ensure!(g.rank(x) >= 2 && node.int("time_axis")?.unwrap_or(0) == 1 - batch_axis as i64, "its axes are not 0 and 1");
    let (shape, time_axis) = (g.shape(x), 1 - batch_axis);
    let (lengths, times) =
        (g.along_axis(node.input(1)?, batch_axis, 2)?, g.counting(DType::Int64, shape[time_axis], time_axis, 2)?);
    let (is_within, mirrored) =
        (g.binary(Binary::Less, times, lengths)?, g.sub(lengths, times).and_then(|it| g.plus(it, -1.0))?);
    let positions = g.select(is_within, mirrored, times).and_then(|it| g.flat_positions(&shape[..2], it, time_axis))?;
    let rows = g.reshape(x, &[&[shape[0] * shape[1]], &shape[2..]].concat())?;
    g.apply(Gather { axis: 0 }, &[rows, positions])
}

/// With a constant condition, the size of the result is known.
fn compress(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, flags) = (node.input(0)?, node.constant(g, 1)?.to_i64());
    let (x, axis) = match node.int("axis")? {
        Some(axis) => (x, resolve_axis(axis, g.rank(x))?),
        None => (g.reshape(x, &[g.ty(x).elements()])?, 0),
    };
    g.take(x, axis, &Vec::from_iter((0..flags.len().min(g.ty(x).shape[axis])).filter(|&at| flags[at] != 0)))
}

fn non_zero(g: &mut Graph, node: &Node) -> Result<Value> {
    let advice = Hint::OrRunOnCpu("End the model before it");
    let unknown = || NodeError::new(Code::DynamicShape, "the size of its result depends on the data", advice);
    let x = g.tensor(node.input(0)?).cloned().ok_or_else(unknown)?;
    ensure!(x.ty().rank() > 0, "hexlift does not know it for a scalar");
    g.workload.add_constant(x.ty().elements() * x.ty().rank())?;
    let (mut elements, mut found) = (x.to_f64().into_iter(), Vec::new());
    for_each_index(x.shape(), |index| found.extend_from_slice(if elements.next() == Some(0.0) { &[] } else { index }));
    let rows = g.indices(&[found.len() / x.ty().rank(), x.ty().rank()], found);
    g.swap_axes(rows, 0, 1)
}
