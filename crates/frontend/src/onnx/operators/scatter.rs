//! Operators that write to indexed places. Each place looks up what is written to it, so the order of writes is exact.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value, check_size, ensure,
    ops::{ArgMinMax, Binary, Gather, Reduction},
};
use hexlift_tensor::{DType, TensorType};

use super::{
    Family,
    Import::One,
    indexing::{from_start, rows_and_positions},
    window::explicit_window,
};
use crate::onnx::node::{Node, required, resolve_axis, sizes};

pub(super) const OPERATORS: Family = &[
    ("Col2Im", One(col_to_image)),
    ("MaxUnpool", One(max_unpool)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("TensorScatter", One(tensor_scatter)),
];

/// How an update joins what is there. `None` replaces it.
type Joining = Option<(Binary, Reduction)>;

const SUM: Joining = Some((Binary::Add, Reduction::Sum));

fn joining(node: &Node) -> Result<Joining> {
    let (most, least) = (Some((Binary::Max, Reduction::Max)), Some((Binary::Min, Reduction::Min)));
    let product = Some((Binary::Mul, Reduction::Prod));
    node.choice("reduction", &[("none", None), ("add", SUM), ("mul", product), ("max", most), ("min", least)])
}

/// Writes `updates[lines, count, width]` to the places of `data[lines, size, width]` that `positions[lines, count]` name.
fn scatter(g: &mut Graph, data: Value, positions: Value, updates: Value, joining: Joining) -> Result<Value> {
    let ([lines, size, width], [_, count]) = (g.dims(data)?, g.dims(positions)?);
    ensure!(g.shape(updates) == [lines, count, width], "its updates do not fit its indices");
    if count == 0 {
        return Ok(data);
    }
    let (rows, new_rows) = (g.reshape(data, &[lines * size, width])?, g.reshape(updates, &[lines * count, width])?);
    let result = match g.tensor(positions).cloned() {
        Some(positions) => {
            g.workload.add_constant(lines * size.max(count))?;
            let positions = positions.to_i64();
            ensure!(
                positions.iter().all(|it| (0..size as i64).contains(it)),
                "an index is outside an axis of size {size}"
            );
            let mut writers = vec![Vec::new(); lines * size];
            positions
                .iter()
                .enumerate()
                .for_each(|(update, &at)| writers[update / count * size + at as usize].push(update));
            scatter_to_known(g, rows, &writers, new_rows, joining)?
        }
        None => {
            let hits = hits(g, positions, size, if joining.is_none() || joining == SUM { 1 } else { width })?;
            match joining {
                None => replace_where_hit(g, rows, hits, new_rows)?,
                Some(joining) => join_where_hit(g, data, hits, updates, joining)?,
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
    joining: Joining,
) -> Result<Value> {
    let [size, width] = g.dims(rows)?;
    let (op, reduction) = match joining {
        Some(joining) => joining,
        None => {
            let sources = writers.iter().enumerate().map(|(row, own)| own.last().map_or(row, |update| size + update));
            return g.concat(&[rows, updates], 0).and_then(|both| g.take(both, 0, &Vec::from_iter(sources)));
        }
    };
    // A row with fewer updates than the most is filled up with what changes nothing.
    let neutral = match op {
        Binary::Add | Binary::Mul => g.filled(g.dtype(rows), &[1, width], f64::from(op == Binary::Mul))?,
        _ => rows,
    };
    let (depth, count) = (writers.iter().map(Vec::len).max().unwrap_or(1), g.ty(updates).shape[0]);
    let (spare, both) = (g.ty(neutral).shape[0], g.concat(&[updates, neutral], 0)?);
    let sources = g.table(DType::Int64, &[depth, size], |index| {
        writers[index % size].get(index / size).copied().unwrap_or(count + index % size % spare) as f64
    })?;
    let layers = g.apply(Gather { axis: 0 }, &[both, sources])?;
    g.reduce(reduction, layers, &[0]).and_then(|joined| g.binary(op, rows, joined))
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
    let (places, positions) = (g.counting(DType::Int64, size, 1, 3)?, g.unsqueeze(positions, 1)?);
    g.binary(Binary::Equal, positions, places)
}

fn replace_where_hit(g: &mut Graph, rows: Value, hits: Value, updates: Value) -> Result<Value> {
    let [lines, size, count] = g.dims(hits)?;
    let from_end = g.reverse(hits, 2).and_then(|hits| g.apply(ArgMinMax { largest: true, axis: 2 }, &[hits]))?;
    let ends = g.table(DType::Int64, &[lines, 1, 1], |line| ((line + 1) * count - 1) as f64)?;
    let latest = g.sub(ends, from_end).and_then(|latest| g.reshape(latest, &[lines * size]))?;
    let written = g.apply(Gather { axis: 0 }, &[updates, latest])?;
    let is_hit = g.reduce(Reduction::Max, hits, &[2]).and_then(|any| g.reshape(any, &[lines * size, 1]))?;
    g.select(is_hit, written, rows)
}

fn join_where_hit(
    g: &mut Graph,
    data: Value,
    hits: Value,
    updates: Value,
    (op, reduction): (Binary, Reduction),
) -> Result<Value> {
    let joined = if op == Binary::Add && g.dtype(data).is_float() {
        g.cast(hits, g.dtype(data)).and_then(|hits| g.matmul(hits, updates))?
    } else {
        let neutral = match op {
            Binary::Add | Binary::Mul => g.scalar(data, f64::from(op == Binary::Mul)),
            _ => g.unsqueeze(data, 2)?,
        };
        let (hits, updates) = (g.unsqueeze(hits, 3)?, g.unsqueeze(updates, 1)?);
        let all = g.select(hits, updates, neutral)?;
        g.reduce(reduction, all, &[2]).and_then(|joined| g.squeeze(joined, &[2]))?
    };
    g.binary(op, data, joined)
}

/// The same with everything in one line, and `width` elements to each position.
fn scatter_flat(
    g: &mut Graph,
    data: Value,
    positions: Value,
    updates: Value,
    width: usize,
    joining: Joining,
) -> Result<Value> {
    let (shape, count) = (g.shape(data), g.ty(positions).elements());
    let (rows, positions) =
        (g.reshape(data, &[1, g.ty(data).elements() / width.max(1), width])?, g.reshape(positions, &[1, count])?);
    let updates = g.reshape(updates, &[1, count, width])?;
    scatter(g, rows, positions, updates, joining).and_then(|result| g.reshape(result, &shape))
}

fn scatter_nd(g: &mut Graph, node: &Node) -> Result<Value> {
    let (rows, positions) = rows_and_positions(g, node.input(0)?, node.input(1)?, 0)?;
    scatter_flat(g, node.input(0)?, positions, node.input(2)?, g.shape(rows)[1..].iter().product(), joining(node)?)
}

fn scatter_elements(g: &mut Graph, node: &Node) -> Result<Value> {
    let (data, updates) = (node.input(0)?, node.input(2)?);
    let (shape, axis) = (g.shape(data), node.axis(0, g.rank(data))?);
    let indices = from_start(g, node.input(1)?, shape[axis])?;
    let (picked, positions) = (g.shape(indices), g.flat_positions(&shape, indices, axis)?);
    ensure!(g.shape(updates) == picked, "its updates do not fit its indices");
    if (0..shape.len()).any(|other| other != axis && picked[other] != shape[other]) {
        return scatter_flat(g, data, positions, updates, 1, joining(node)?);
    }
    // Each line along the axis has its own updates, so only those need be compared with its places.
    let (last, lines) = (shape.len() - 1, g.ty(data).elements() / shape[axis].max(1));
    let (moved, indices) = (g.swap_axes(data, axis, last)?, g.swap_axes(indices, axis, last)?);
    let updates = g.swap_axes(updates, axis, last).and_then(|it| g.reshape(it, &[lines, picked[axis], 1]))?;
    let (rows, indices) = (g.reshape(moved, &[lines, shape[axis], 1])?, g.reshape(indices, &[lines, picked[axis]])?);
    let result = scatter(g, rows, indices, updates, joining(node)?)?;
    g.reshape(result, &g.shape(moved)).and_then(|result| g.swap_axes(result, axis, last))
}

/// Writes a run of positions into a cache, from a start that each sample has for itself.
fn tensor_scatter(g: &mut Graph, node: &Node) -> Result<Value> {
    let (cache, update) = (node.input(0)?, node.input(1)?);
    let (shape, axis) = (g.shape(cache), resolve_axis(node.int("axis")?.unwrap_or(-2), g.rank(cache))?);
    ensure!(axis > 0 && g.rank(update) == shape.len(), "{} cannot be written into {}", g.ty(update), g.ty(cache));
    let (count, heads, width) =
        (g.shape(update)[axis], shape[1..axis].iter().product(), shape[axis + 1..].iter().product());
    let starts = node.optional(2).map_or_else(|| g.filled(DType::Int64, &shape[..1], 0.0), Ok)?;
    let (starts, offsets) = (g.along_axis(starts, 0, 2)?, g.counting(DType::Int64, count, 1, 2)?);
    let mut positions = g.add(starts, offsets)?;
    if node.choice("mode", &[("linear", false), ("circular", true)])? {
        positions = g.with_scalar(Binary::Mod, positions, shape[axis] as f64)?;
    }
    let (lines, positions) = (shape[0] * heads, g.repeat_each(positions, 0, heads)?);
    ensure!(g.ty(positions).shape[0] == lines, "it does not have one index for each sample");
    let (rows, update) = (g.reshape(cache, &[lines, shape[axis], width])?, g.reshape(update, &[lines, count, width])?);
    scatter(g, rows, positions, update, None).and_then(|result| g.reshape(result, &shape))
}

fn max_unpool(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, kernel) = (node.input(0)?, sizes("size", &required("kernel_shape", node.ints("kernel_shape")?)?, 1)?);
    let (window, mut shape) = (explicit_window(node, &kernel)?, g.shape(x));
    ensure!(shape.len() == kernel.len() + 2 && !shape.contains(&0), "a kernel of {kernel:?} does not fit {shape:?}");
    for (size, axis) in shape[2..].iter_mut().zip(&window.0) {
        *size = ((*size - 1) * axis.stride + axis.kernel).saturating_sub(axis.before + axis.after);
    }
    let shape = node.optional_list(g, 2)?.map_or(Ok(shape), |given| sizes("size", &given, 1))?;
    let zeros = g.filled(g.dtype(x), &shape, 0.0)?;
    scatter_flat(g, zeros, node.input(1)?, x, 1, None)
}

/// Adds each tap of each window to the pixel under it.
fn col_to_image(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, image, kernel) =
        (node.input(0)?, sizes("size", &node.list(g, 1)?, 1)?, sizes("size", &node.list(g, 2)?, 1)?);
    let ([batch, depth, count], window) = (g.dims(x)?, explicit_window(node, &kernel)?);
    ensure!(kernel.len() == image.len(), "a block of {kernel:?} does not fit an image of {image:?}");
    [&image, &kernel].into_iter().try_for_each(|shape| check_size(&TensorType::new(g.dtype(x), shape.clone())))?;
    let (framed, taps) = ([&[1], &image[..], &[1]].concat(), kernel.iter().product::<usize>());
    let places = window.output_shape(&framed, 1)?;
    ensure!(places.iter().product::<usize>() == count, "an image of {image:?} does not have {count} blocks");
    let (planes, pixels) = (batch * depth / taps, image.iter().product());
    let updates = g.reshape(x, &[planes, taps * count]).and_then(|x| g.swap_axes(x, 0, 1))?;
    g.workload.add_constant(usize::max(pixels, taps * count))?;
    let mut writers = vec![Vec::new(); pixels];
    window.for_each_tap(&places, &framed, |place, tap, pixel| writers[pixel].push(tap * count + place));
    let zeros = g.filled(g.dtype(x), &[pixels, planes], 0.0)?;
    let sums = scatter_to_known(g, zeros, &writers, updates, SUM)?;
    let sums = g.reshape(sums, &[pixels, planes]).and_then(|sums| g.swap_axes(sums, 0, 1))?;
    g.reshape(sums, &[vec![batch, depth / taps], image].concat())
}
