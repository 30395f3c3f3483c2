//! Writing to indexed places. Each place looks up what is written to it, so the order of writes is exact.

use hexlift_tensor::{DType, TensorType};

use super::{
    image::check_window,
    indexing::{IndexMode, IndexedRows, from_start, index_rows},
};
use crate::{
    ensure,
    error::{MOVE_OUT, NodeError, Result},
    graph::Graph,
    ops::{ArgMinMax, Binary, Gather, Reduction, Window},
    size::check_size,
    value::Value,
};

/// How an update is combined with what its place holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScatterReduction {
    /// The updates are added.
    Add,
    /// The updates are multiplied.
    Mul,
    /// The larger stays.
    Max,
    /// The smaller stays.
    Min,
}

impl ScatterReduction {
    /// The operator for two values, and that for many.
    fn operators(self) -> (Binary, Reduction) {
        match self {
            Self::Add => (Binary::Add, Reduction::Sum),
            Self::Mul => (Binary::Mul, Reduction::Prod),
            Self::Max => (Binary::Max, Reduction::Max),
            Self::Min => (Binary::Min, Reduction::Min),
        }
    }
}

/// What [`scatter_nd`] and [`scatter_elements`] write.
#[derive(Clone, Copy, Debug)]
pub struct ScatterParams {
    /// Where the updates go.
    pub indices: Value,
    /// The new elements.
    pub updates: Value,
    /// Without one, the last update of a place replaces what it holds.
    pub reduction: Option<ScatterReduction>,
    /// How indices outside their axis are treated.
    pub index_mode: IndexMode,
}

/// Writes the slices that the index tuples along the last axis of the indices name.
pub fn scatter_nd(g: &mut Graph, data: Value, params: &ScatterParams) -> Result<Value> {
    let IndexedRows { rows, positions } = index_rows(g, data, params.indices, 0, params.index_mode)?;
    scatter_flat(
        g,
        data,
        positions,
        params.updates,
        g.shape(rows)[1..].iter().product(),
        params.reduction,
    )
}

/// Writes single elements, at indices along one axis, as PyTorch's `scatter` does.
pub fn scatter_elements(g: &mut Graph, data: Value, axis: usize, params: &ScatterParams) -> Result<Value> {
    let ScatterParams {
        indices,
        updates,
        reduction,
        index_mode,
    } = *params;
    let shape = g.shape(data);
    let indices = from_start(g, indices, shape[axis], index_mode)?;
    let picked = g.shape(indices);
    let positions = g.flat_positions(&shape, indices, axis)?;
    ensure!(g.shape(updates) == picked, "its updates do not fit its indices");
    if (0..shape.len()).any(|other| other != axis && picked[other] != shape[other]) {
        return scatter_flat(g, data, positions, updates, 1, reduction);
    }
    // Each line along the axis has its own updates, so only those need be compared with its places.
    let last = shape.len() - 1;
    let lines = g.ty(data).elements() / shape[axis].max(1);
    let moved = g.swap_axes(data, axis, last)?;
    let indices = g.swap_axes(indices, axis, last)?;
    let updates = g.swap_axes(updates, axis, last)?;
    let updates = g.reshape(updates, &[lines, picked[axis], 1])?;
    let rows = g.reshape(moved, &[lines, shape[axis], 1])?;
    let indices = g.reshape(indices, &[lines, picked[axis]])?;
    let result = scatter(g, rows, indices, updates, reduction)?;
    let result = g.reshape(result, &g.shape(moved))?;
    g.swap_axes(result, axis, last)
}

/// Writes `update` over a part of `x`. The vector `starts` has its first position along each axis, and is clamped so
/// that all of it fits.
pub fn update_slice(g: &mut Graph, x: Value, mut update: Value, starts: Value) -> Result<Value> {
    let (shape, part) = (g.shape(x), g.shape(update));
    let fits = part.len() == shape.len() && part.iter().zip(&shape).all(|(len, size)| (1..=*size).contains(len));
    ensure!(
        fits && g.shape(starts) == [shape.len()],
        "{} cannot be written into {}",
        g.ty(update),
        g.ty(x)
    );
    let starts = g.cast(starts, DType::Int64)?;
    let mut covered = Vec::new();
    for axis in (0..shape.len()).filter(|&axis| part[axis] < shape[axis]) {
        let start = g.narrow(starts, 0, axis, 1)?;
        let start = g.clamp(start, 0.0, (shape[axis] - part[axis]) as f64)?;
        let positions = g.counting(DType::Int64, shape[axis], 0, 1)?;
        let offsets = g.sub(positions, start)?;
        let sources = g.clamp(offsets, 0.0, (part[axis] - 1) as f64)?;
        if part[axis] > 1 {
            update = g.apply(Gather { axis }, &[update, sources])?;
        }
        let is_inside = g.binary(Binary::Equal, offsets, sources)?;
        covered.push(g.along_axis(is_inside, axis, shape.len())?);
    }
    if covered.is_empty() {
        return Ok(update);
    }
    let is_covered = g.combine(Binary::And, &covered)?;
    g.select(is_covered, update, x)
}

/// The options of [`write_to_cache`].
#[derive(Clone, Copy, Debug)]
pub struct CacheWriteParams {
    /// The axis of the positions. It is not the first, which is the batch.
    pub axis: usize,
    /// `[batch]`: where each sample's update starts. The default is 0.
    pub starts: Option<Value>,
    /// An update that passes the end of the cache goes on at its start.
    pub is_circular: bool,
}

/// Writes a run of positions into a KV cache of fixed size.
pub fn write_to_cache(g: &mut Graph, cache: Value, update: Value, params: &CacheWriteParams) -> Result<Value> {
    let CacheWriteParams {
        axis,
        starts,
        is_circular,
    } = *params;
    let shape = g.shape(cache);
    ensure!(
        axis > 0 && g.rank(update) == shape.len(),
        "{} cannot be written into {}",
        g.ty(update),
        g.ty(cache)
    );
    let count = g.shape(update)[axis];
    let heads = shape[1..axis].iter().product();
    let width = shape[axis + 1..].iter().product();
    let starts = g.or_zeros(starts, DType::Int64, &shape[..1])?;
    let starts = g.along_axis(starts, 0, 2)?;
    let offsets = g.counting(DType::Int64, count, 1, 2)?;
    let mut positions = g.add(starts, offsets)?;
    if is_circular {
        positions = g.with_scalar(Binary::Mod, positions, shape[axis] as f64)?;
    }
    let lines = shape[0] * heads;
    let positions = g.repeat_each(positions, 0, heads)?;
    ensure!(
        g.ty(positions).shape[0] == lines,
        "it does not have one index for each sample"
    );
    let rows = g.reshape(cache, &[lines, shape[axis], width])?;
    let update = g.reshape(update, &[lines, count, width])?;
    let result = scatter(g, rows, positions, update, None)?;
    g.reshape(result, &shape)
}

/// Undoes a max pool with this window: the elements of `x` go to their `indices` in flattened zeros. The shape of
/// the result is by default the smallest that pools to that of `x`.
pub fn max_unpool(
    g: &mut Graph,
    x: Value,
    indices: Value,
    window: &Window,
    result_shape: Option<&[usize]>,
) -> Result<Value> {
    let mut shape = g.shape(x);
    let kernel = window.kernel();
    ensure!(
        shape.len() == kernel.len() + 2 && !shape.contains(&0),
        "a kernel of {kernel:?} does not fit {shape:?}"
    );
    for (size, axis) in shape[2..].iter_mut().zip(&window.0) {
        *size = ((*size - 1) * axis.stride + axis.kernel).saturating_sub(axis.before + axis.after);
    }
    let zeros = g.filled(g.dtype(x), result_shape.unwrap_or(&shape), 0.0)?;
    scatter_flat(g, zeros, indices, x, 1, None)
}

/// Adds each tap of each window in `x[batch, channels × taps, places]` to the pixel under it, as PyTorch's `fold` does.
pub fn col_to_image(g: &mut Graph, x: Value, image: &[usize], window: &Window) -> Result<Value> {
    let [batch, depth, count] = g.dims(x)?;
    check_window(window, image)?;
    let kernel = window.kernel();
    check_size(&TensorType::new(g.dtype(x), image))?;
    check_size(&TensorType::new(g.dtype(x), kernel.clone()))?;
    let image_shape = [&[1], image, &[1]].concat();
    let taps = kernel.iter().product::<usize>();
    let places = window.output_shape(&image_shape, 1)?;
    ensure!(
        places.iter().product::<usize>() == count,
        "an image of {image:?} does not have {count} blocks"
    );
    let planes = batch * depth / taps;
    let pixels = image.iter().product();
    let by_plane = g.reshape(x, &[planes, taps * count])?;
    let updates = g.swap_axes(by_plane, 0, 1)?;
    g.workload.add_constant(usize::max(pixels, taps * count))?;
    let mut writers = vec![Vec::new(); pixels];
    window.for_each_tap(&places, &image_shape, |place, tap, pixel| {
        writers[pixel].push(tap * count + place)
    });
    let zeros = g.filled(g.dtype(x), &[pixels, planes], 0.0)?;
    let sums = scatter_to_known(g, zeros, &writers, updates, Some(ScatterReduction::Add))?;
    let sums = g.reshape(sums, &[pixels, planes])?;
    let sums = g.swap_axes(sums, 0, 1)?;
    g.reshape(sums, &[&[batch, depth / taps], image].concat())
}

/// Writes `updates[lines, count, width]` to the places of `data[lines, size, width]` that `positions[lines, count]` name.
fn scatter(
    g: &mut Graph,
    data: Value,
    positions: Value,
    updates: Value,
    reduction: Option<ScatterReduction>,
) -> Result<Value> {
    let [lines, size, width] = g.dims(data)?;
    let [_, count] = g.dims(positions)?;
    ensure!(
        g.shape(updates) == [lines, count, width],
        "its updates do not fit its indices"
    );
    if count == 0 {
        return Ok(data);
    }
    let rows = g.reshape(data, &[lines * size, width])?;
    let new_rows = g.reshape(updates, &[lines * count, width])?;
    let result = match g.tensor(positions).cloned() {
        Some(positions) => {
            g.workload.add_constant(lines * size.max(count))?;
            let positions = positions.to_i64();
            ensure!(
                positions.iter().all(|position| (0..size as i64).contains(position)),
                "an index is outside an axis of size {size}"
            );
            let mut writers = vec![Vec::new(); lines * size];
            for (update, &position) in positions.iter().enumerate() {
                writers[update / count * size + position as usize].push(update);
            }
            scatter_to_known(g, rows, &writers, new_rows, reduction)?
        }
        None => {
            let compared_width = if matches!(reduction, None | Some(ScatterReduction::Add)) {
                1
            } else {
                width
            };
            let hits = hits(g, positions, size, compared_width)?;
            match reduction {
                None => replace_where_hit(g, rows, hits, new_rows)?,
                Some(reduction) => reduce_where_hit(g, data, hits, updates, reduction)?,
            }
        }
    };
    g.reshape(result, &[lines, size, width])
}

/// `writers` lists the updates of each row, in order.
fn scatter_to_known(
    g: &mut Graph,
    rows: Value,
    writers: &[Vec<usize>],
    updates: Value,
    reduction: Option<ScatterReduction>,
) -> Result<Value> {
    let [size, width] = g.dims(rows)?;
    let Some((op, reduction)) = reduction.map(ScatterReduction::operators) else {
        let sources = writers
            .iter()
            .enumerate()
            .map(|(row, own)| own.last().map_or(row, |update| size + update));
        let both = g.concat(&[rows, updates], 0)?;
        return g.take(both, 0, &Vec::from_iter(sources));
    };
    // A row with fewer updates than the most is filled up with what changes nothing.
    let neutral = match op {
        Binary::Add | Binary::Mul => g.filled(g.dtype(rows), &[1, width], f64::from(op == Binary::Mul))?,
        _ => rows,
    };
    let depth = writers.iter().map(Vec::len).max().unwrap_or(1);
    let count = g.ty(updates).shape[0];
    let spare = g.ty(neutral).shape[0];
    let both = g.concat(&[updates, neutral], 0)?;
    let sources = g.table(DType::Int64, &[depth, size], |index| {
        writers[index % size]
            .get(index / size)
            .copied()
            .unwrap_or(count + index % size % spare) as f64
    })?;
    let layers = g.apply(Gather { axis: 0 }, &[both, sources])?;
    let joined = g.reduce(reduction, layers, &[0])?;
    g.binary(op, rows, joined)
}

/// `[lines, size, count]`: whether each update goes to each place.
fn hits(g: &mut Graph, positions: Value, size: usize, width: usize) -> Result<Value> {
    const MAX_PAIRS: usize = 1 << 26;
    let pairs = g.ty(positions).elements().saturating_mul(size).saturating_mul(width);
    if pairs > MAX_PAIRS {
        let reason =
            format!("with indices that are not constant it compares {pairs} pairs, and the limit is {MAX_PAIRS}");
        return Err(NodeError::unsupported(reason, MOVE_OUT));
    }
    let places = g.counting(DType::Int64, size, 1, 3)?;
    let positions = g.unsqueeze(positions, 1)?;
    g.binary(Binary::Equal, positions, places)
}

fn replace_where_hit(g: &mut Graph, rows: Value, hits: Value, updates: Value) -> Result<Value> {
    let [lines, size, count] = g.dims(hits)?;
    let reversed = g.reverse(hits, 2)?;
    let from_end = g.apply(ArgMinMax { largest: true, axis: 2 }, &[reversed])?;
    let ends = g.table(DType::Int64, &[lines, 1, 1], |line| ((line + 1) * count - 1) as f64)?;
    let latest = g.sub(ends, from_end)?;
    let latest = g.reshape(latest, &[lines * size])?;
    let written = g.apply(Gather { axis: 0 }, &[updates, latest])?;
    let any = g.reduce(Reduction::Max, hits, &[2])?;
    let is_hit = g.reshape(any, &[lines * size, 1])?;
    g.select(is_hit, written, rows)
}

fn reduce_where_hit(
    g: &mut Graph,
    data: Value,
    hits: Value,
    updates: Value,
    reduction: ScatterReduction,
) -> Result<Value> {
    let (op, reduction) = reduction.operators();
    let joined = if op == Binary::Add && g.dtype(data).is_float() {
        let hits = g.cast(hits, g.dtype(data))?;
        g.matmul(hits, updates)?
    } else {
        let neutral = match op {
            Binary::Add | Binary::Mul => g.scalar(data, f64::from(op == Binary::Mul)),
            _ => g.unsqueeze(data, 2)?,
        };
        let hits = g.unsqueeze(hits, 3)?;
        let updates = g.unsqueeze(updates, 1)?;
        let all = g.select(hits, updates, neutral)?;
        let joined = g.reduce(reduction, all, &[2])?;
        g.squeeze(joined, &[2])?
    };
    g.binary(op, data, joined)
}

/// Like [`scatter`], with everything in one line, and `width` elements to each position.
fn scatter_flat(
    g: &mut Graph,
    data: Value,
    positions: Value,
    updates: Value,
    width: usize,
    reduction: Option<ScatterReduction>,
) -> Result<Value> {
    let shape = g.shape(data);
    let count = g.ty(positions).elements();
    let rows = g.reshape(data, &[1, g.ty(data).elements() / width.max(1), width])?;
    let positions = g.reshape(positions, &[1, count])?;
    let updates = g.reshape(updates, &[1, count, width])?;
    let result = scatter(g, rows, positions, updates, reduction)?;
    g.reshape(result, &shape)
}
