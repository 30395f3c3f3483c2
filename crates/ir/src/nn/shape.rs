//! Giving the same elements another shape or order.

use hexlift_tensor::DType;

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Slice, Span, broadcast_shapes, inverse},
    value::Value,
};

/// Broadcasts `x` together with a shape, so that either may have the larger size or rank.
pub fn expand(g: &mut Graph, x: Value, shape: &[usize]) -> Result<Value> {
    let x = g.unsqueeze_to(x, g.rank(x).max(shape.len()))?;
    let shape = [&vec![1; g.rank(x) - shape.len()], shape].concat();
    g.broadcast(x, &broadcast_shapes(&[&g.shape(x), &shape])?)
}

/// Repeats the whole of `x` this many times along each axis.
pub fn tile(g: &mut Graph, x: Value, repeats: &[usize]) -> Result<Value> {
    ensure!(
        repeats.len() == g.rank(x),
        "it has {} repeats for {}",
        repeats.len(),
        g.ty(x)
    );
    repeats.iter().copied().enumerate().try_fold(x, |x, (axis, count)| {
        let mut shape = g.shape(x);
        let outer = shape[..axis].iter().product();
        let inner = shape[axis..].iter().product();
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

/// The order in which a pixel's depth holds the channels of a block of pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockOrder {
    /// Each pixel's channels come together, as in TensorFlow.
    ByPixel,
    /// Each channel's pixels come together, as in PyTorch's `PixelShuffle`.
    ByChannel,
}

/// Spreads the depth of each pixel over a square block of this size.
pub fn depth_to_space(g: &mut Graph, x: Value, block: usize, order: BlockOrder) -> Result<Value> {
    let [batch, depth, height, width] = image_shape(g, x, block)?;
    let channels = depth / (block * block);
    let (split, perm) = match order {
        BlockOrder::ByChannel => ([batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]),
        BlockOrder::ByPixel => ([batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]),
    };
    rearrange(g, x, split, perm, [batch, channels, height * block, width * block])
}

/// The inverse of [`depth_to_space`].
pub fn space_to_depth(g: &mut Graph, x: Value, block: usize, order: BlockOrder) -> Result<Value> {
    let [batch, channels, height, width] = image_shape(g, x, block)?;
    let perm = match order {
        BlockOrder::ByChannel => [0, 1, 3, 5, 2, 4],
        BlockOrder::ByPixel => [0, 3, 5, 1, 2, 4],
    };
    let split = [batch, channels, height / block, block, width / block, block];
    rearrange(
        g,
        x,
        split,
        perm,
        [
            batch,
            channels.saturating_mul(block * block),
            height / block,
            width / block,
        ],
    )
}

fn image_shape(g: &Graph, x: Value, block: usize) -> Result<[usize; 4]> {
    ensure!(block > 0, "its blocks are empty");
    ensure!(g.rank(x) == 4, "its input does not have four axes");
    g.dims(x)
}

fn rearrange(g: &mut Graph, x: Value, split: [usize; 6], perm: [usize; 6], merged: [usize; 4]) -> Result<Value> {
    let split = g.reshape(x, &split)?;
    let moved = g.transpose(split, &perm)?;
    g.reshape(moved, &merged)
}

/// Deals the pixels of each block of `x[batch, spatial.., rest..]` out to as many batches. `block` has its sizes.
pub fn space_to_batch(g: &mut Graph, x: Value, block: &[usize]) -> Result<Value> {
    let shape = g.shape(x);
    let divides = |(&size, &block): (&usize, &usize)| block > 0 && size > 0 && size.is_multiple_of(block);
    let fits = shape.len() > block.len() && shape[1..].iter().zip(block).all(divides);
    ensure!(fits, "blocks of {block:?} do not fit {shape:?}");
    let (spatial, rest) = shape[1..].split_at(block.len());
    let counts = Vec::from_iter(spatial.iter().zip(block).map(|(size, block)| size / block));
    let pairs = counts.iter().zip(block).flat_map(|(&count, &block)| [count, block]);
    let split = [shape[0]].into_iter().chain(pairs).chain([rest.iter().product()]);
    let split = g.reshape(x, &Vec::from_iter(split))?;
    let moved = g.transpose(split, &blocks_first(block.len()))?;
    let batch = shape[0] * block.iter().product::<usize>();
    g.reshape(moved, &[&[batch], &counts[..], rest].concat())
}

/// The inverse of [`space_to_batch`].
pub fn batch_to_space(g: &mut Graph, x: Value, block: &[usize]) -> Result<Value> {
    let shape = g.shape(x);
    let pixels = block.iter().fold(1_usize, |all, &size| all.saturating_mul(size));
    let fits = shape.len() > block.len() && (1..=shape[0]).contains(&pixels) && shape[0].is_multiple_of(pixels);
    ensure!(fits, "blocks of {block:?} do not fit {shape:?}");
    let (counts, rest) = shape[1..].split_at(block.len());
    let batch = shape[0] / pixels;
    let split = g.reshape(x, &[block, &[batch], counts, &[rest.iter().product()]].concat())?;
    let moved = g.transpose(split, &inverse(&blocks_first(block.len())))?;
    let spatial = Vec::from_iter(counts.iter().zip(block).map(|(count, block)| count * block));
    g.reshape(moved, &[&[batch], &spatial[..], rest].concat())
}

/// From `[batch, count, block, count, block.., rest]` to `[block.., batch, count.., rest]`.
fn blocks_first(axes: usize) -> Vec<usize> {
    let blocks = (1..=axes).map(|axis| 2 * axis);
    blocks.chain([0]).chain((0..=axes).map(|axis| 2 * axis + 1)).collect()
}

/// Cuts an axis into consecutive parts of these lengths.
pub fn split(g: &mut Graph, x: Value, axis: usize, lengths: &[usize]) -> Result<Vec<Value>> {
    let total = g.ty(x).shape[axis];
    ensure!(
        lengths.iter().sum::<usize>() == total,
        "{lengths:?} does not split {total} in {}",
        lengths.len()
    );
    let mut parts = Vec::new();
    let mut start = 0;
    for &length in lengths {
        parts.push(g.narrow(x, axis, start, length)?);
        start += length;
    }
    Ok(parts)
}

/// A slice of one axis as Python writes it. A negative bound counts from the end, and both are clamped.
#[derive(Clone, Copy, Debug)]
pub struct SliceRange {
    /// The axis.
    pub axis: usize,
    /// The first position.
    pub start: i64,
    /// The position before which it stops.
    pub end: i64,
    /// The distance between positions, which may be negative.
    pub step: i64,
}

/// Takes a strided slice of each of some distinct axes.
pub fn slice(g: &mut Graph, x: Value, ranges: &[SliceRange]) -> Result<Value> {
    let mut spans = Vec::new();
    for &SliceRange { axis, start, end, step } in ranges {
        ensure!(step != 0, "it has a step of 0");
        let size = g.ty(x).shape[axis] as i64;
        let resolve = |bound: i64| if bound < 0 { bound + size } else { bound };
        let (start, end) = if step > 0 {
            (resolve(start).clamp(0, size), resolve(end).clamp(0, size))
        } else {
            (resolve(start).max(0).min(size - 1), resolve(end).max(-1).min(size - 1))
        };
        let len = ((end - start) * step.signum())
            .max(0)
            .unsigned_abs()
            .div_ceil(step.unsigned_abs()) as usize;
        let span = Span {
            axis,
            start: start.max(0) as usize,
            step: if len > 1 { step as isize } else { 1 },
            len,
        };
        if span.len != size as usize || span.step != 1 {
            spans.push(span);
        }
    }
    g.apply(Slice { spans }, &[x])
}

/// A side of a matrix's diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// On and above it.
    Upper,
    /// On and below it.
    Lower,
}

/// Zeroes all but a triangle of each matrix in the last two axes. `diagonal` counts upwards from the main one.
pub fn triangular(g: &mut Graph, x: Value, kept: Triangle, diagonal: i64) -> Result<Value> {
    ensure!(g.rank(x) >= 2, "its input {} is not a matrix", g.ty(x));
    let rows = g.ty(x).shape[g.rank(x) - 2];
    let columns = g.ty(x).shape[g.rank(x) - 1];
    let is_kept = g.table(DType::Bool, &[rows, columns], |at| {
        let offset = (at % columns) as i64 - (at / columns) as i64;
        f64::from(if kept == Triangle::Upper {
            offset >= diagonal
        } else {
            offset <= diagonal
        })
    })?;
    g.keep_where(is_kept, x, 0.0)
}
