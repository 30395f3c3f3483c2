//! Reading at indices. Each builder ends in the one core gather, on positions in the flattened data.

use hexlift_diag::{Code, Hint};
use hexlift_tensor::{DType, for_each_index};

use crate::{
    ensure,
    error::{NodeError, Result},
    graph::Graph,
    ops::{Binary, Gather},
    value::Value,
};

/// How indices that depend on the data are treated. In both modes a negative index counts from the end, and a
/// constant one outside its axis is an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IndexMode {
    /// The model keeps them within their axis.
    #[default]
    Trusted,
    /// They are clamped to their axis. A branch that runs speculatively needs that, because its condition may be what
    /// keeps them in range.
    Clamped,
}

/// Indices into an axis of this size, with those that count from its end resolved.
pub(super) fn from_start(g: &mut Graph, indices: Value, size: usize, mode: IndexMode) -> Result<Value> {
    ensure!(
        g.dtype(indices).is_integer(),
        "the indices are {}, not integers",
        g.dtype(indices)
    );
    let mut indices = g.cast(indices, DType::Int64)?;
    for index in g
        .tensor(indices)
        .map(|tensor| tensor.without_repeats().to_i64())
        .unwrap_or_default()
    {
        ensure!(
            (-(size as i64)..size as i64).contains(&index),
            "the index {index} is outside an axis of size {size}"
        );
    }
    if mode == IndexMode::Clamped {
        indices = g.clamp(indices, -(size as f64), size as f64 - 1.0)?;
    }
    wrap_negative(g, indices, size)
}

fn wrap_negative(g: &mut Graph, indices: Value, size: usize) -> Result<Value> {
    let is_negative = g.with_scalar(Binary::Less, indices, 0.0)?;
    let wrapped = g.with_scalar(Binary::Add, indices, size as f64)?;
    g.select(is_negative, wrapped, indices)
}

/// Replaces one axis of `data` with the axes of `indices`, as NumPy's `take` does.
pub fn gather(g: &mut Graph, data: Value, indices: Value, axis: usize, mode: IndexMode) -> Result<Value> {
    let indices = from_start(g, indices, g.ty(data).shape[axis], mode)?;
    g.apply(Gather { axis }, &[data, indices])
}

/// The rows of a matrix that `ids` name.
pub fn embedding(g: &mut Graph, table: Value, ids: Value, mode: IndexMode) -> Result<Value> {
    g.dims::<2>(table)?;
    gather(g, table, ids, 0, mode)
}

/// One element for each of `indices`, which have the rank of `data`, as PyTorch's `gather` gives.
pub fn gather_elements(g: &mut Graph, data: Value, indices: Value, axis: usize, mode: IndexMode) -> Result<Value> {
    let indices = from_start(g, indices, g.ty(data).shape[axis], mode)?;
    g.take_along_axis(data, indices, axis)
}

/// Data as rows, one for each index tuple there could be, and the row that each given tuple names.
pub(super) struct IndexedRows {
    pub rows: Value,
    pub positions: Value,
}

pub(super) fn index_rows(
    g: &mut Graph,
    data: Value,
    tuples: Value,
    batch_axes: usize,
    mode: IndexMode,
) -> Result<IndexedRows> {
    let shape = g.shape(data);
    let mut listed = g.shape(tuples);
    let indexed_axes = batch_axes + listed.pop().unwrap_or(0);
    let fits = indexed_axes > batch_axes && indexed_axes <= shape.len() && listed.starts_with(&shape[..batch_axes]);
    ensure!(
        fits,
        "indices of shape {:?} do not fit data of shape {shape:?}",
        g.shape(tuples)
    );

    let batch_shape = [&shape[..batch_axes], &vec![1; listed.len() - batch_axes]].concat();
    let mut positions = g.table(DType::Int64, &batch_shape, |sample| sample as f64)?;
    for (part, &size) in shape[batch_axes..indexed_axes].iter().enumerate() {
        let column = g.narrow(tuples, listed.len(), part, 1)?;
        let column = g.reshape(column, &listed)?;
        let outer = g.scale(positions, size as f64)?;
        let inner = from_start(g, column, size, mode)?;
        positions = g.add(outer, inner)?;
    }
    let rows = g.reshape(
        data,
        &[&[shape[..indexed_axes].iter().product()], &shape[indexed_axes..]].concat(),
    )?;
    Ok(IndexedRows { rows, positions })
}

/// The slices that the index tuples along the last axis of `tuples` name. Both share their first `batch_axes` axes.
pub fn gather_nd(g: &mut Graph, data: Value, tuples: Value, batch_axes: usize, mode: IndexMode) -> Result<Value> {
    let IndexedRows { rows, positions } = index_rows(g, data, tuples, batch_axes, mode)?;
    g.apply(Gather { axis: 0 }, &[rows, positions])
}

/// Inserts an axis of size `depth` that holds `values[1]` at each index and `values[0]` elsewhere. An index outside
/// the axis switches nothing on.
pub fn one_hot(g: &mut Graph, indices: Value, values: Value, depth: usize, axis: usize) -> Result<Value> {
    let indices = g.cast(indices, DType::Int64)?;
    let indices = wrap_negative(g, indices, depth)?;
    let indices = g.unsqueeze(indices, axis)?;
    let classes = g.counting(DType::Int64, depth, axis, g.rank(indices))?;
    let is_on = g.binary(Binary::Equal, indices, classes)?;
    let off = g.at(values, 0, 0)?;
    let on = g.at(values, 0, 1)?;
    g.select(is_on, on, off)
}

/// The order of the first two axes of a batch of sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceLayout {
    /// `[steps, batch, ..]`.
    TimeMajor,
    /// `[batch, steps, ..]`.
    BatchMajor,
}

impl SequenceLayout {
    pub(super) fn batch_axis(self) -> usize {
        usize::from(self == Self::TimeMajor)
    }

    pub(super) fn time_axis(self) -> usize {
        usize::from(self == Self::BatchMajor)
    }
}

/// Reverses the first `lengths[sample]` steps of each sequence.
pub fn reverse_sequence(g: &mut Graph, x: Value, lengths: Value, layout: SequenceLayout) -> Result<Value> {
    ensure!(g.rank(x) >= 2, "the input {} is not a batch of sequences", g.ty(x));
    let shape = g.shape(x);
    let time_axis = layout.time_axis();
    let lengths = g.along_axis(lengths, layout.batch_axis(), 2)?;
    let times = g.counting(DType::Int64, shape[time_axis], time_axis, 2)?;
    let is_within = g.binary(Binary::Less, times, lengths)?;
    let remaining = g.sub(lengths, times)?;
    let mirrored = g.plus(remaining, -1.0)?;
    let sources = g.select(is_within, mirrored, times)?;
    let positions = g.flat_positions(&shape[..2], sources, time_axis)?;
    let rows = g.reshape(x, &[&[shape[0] * shape[1]], &shape[2..]].concat())?;
    g.apply(Gather { axis: 0 }, &[rows, positions])
}

/// The positions of an axis whose flag is set. Without an axis, `x` is flattened first.
pub fn compress(g: &mut Graph, mut x: Value, flags: &[bool], axis: Option<usize>) -> Result<Value> {
    if axis.is_none() {
        x = g.reshape(x, &[g.ty(x).elements()])?;
    }
    let axis = axis.unwrap_or(0);
    let kept: Vec<usize> = (0..flags.len().min(g.ty(x).shape[axis]))
        .filter(|&position| flags[position])
        .collect();
    g.take(x, axis, &kept)
}

/// `[rank, count]`: the coordinates of the elements that are not zero. `x` must be a constant.
pub fn non_zero(g: &mut Graph, x: Value) -> Result<Value> {
    let Some(x) = g.tensor(x).cloned() else {
        let advice = Hint::OrRunOnCpu("End the model before it");
        return Err(NodeError::new(
            Code::DynamicShape,
            "the size of its result depends on the data",
            advice,
        ));
    };
    ensure!(x.ty().rank() > 0, "hexlift does not know it for a scalar");
    g.workload.add_constant(x.ty().elements() * x.ty().rank())?;
    let mut elements = x.to_f64().into_iter();
    let mut found = Vec::new();
    for_each_index(x.shape(), |index| {
        if elements.next() != Some(0.0) {
            found.extend_from_slice(index);
        }
    });
    let rows = g.indices(&[found.len() / x.ty().rank(), x.ty().rank()], found);
    g.swap_axes(rows, 0, 1)
}
