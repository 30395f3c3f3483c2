//! Operators that cut, join and pad.

use std::ops::Range;

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, AxisPadding, Filling, SliceRange},
};

use super::{
    Family,
    Import::{Many, Moves, One},
};
use crate::tflite::node::{Node, resolve_axis, to_size};

pub(super) const OPERATORS: Family = &[
    ("CONCATENATION", One(concatenate)),
    (
        "DYNAMIC_UPDATE_SLICE",
        One(|g, n| nn::update_slice(g, n.input(0)?, n.input(1)?, n.input(2)?)),
    ),
    (
        "MIRROR_PAD",
        Moves(|g, n| pad(g, n, n.choice("mode", &[Filling::Reflect, Filling::Symmetric])?)),
    ),
    ("PACK", One(pack)),
    ("PAD", One(pad_with_value)),
    ("PADV2", One(pad_with_value)),
    ("SLICE", Moves(slice)),
    ("SPLIT", Many(split_evenly)),
    ("SPLIT_V", Many(split)),
    ("STRIDED_SLICE", Moves(strided_slice)),
    ("UNPACK", Many(unpack)),
];

fn concatenate(g: &mut Graph, node: &Node) -> Result<Value> {
    // LiteRT fuses none to it.
    node.choice("fused_activation_function", &[()])?;
    let parts = node.all_inputs()?;
    g.concat(&parts, resolve_axis(node.int("axis"), g.rank(parts[0]))?)
}

fn pack(g: &mut Graph, node: &Node) -> Result<Value> {
    let parts = node.all_inputs()?;
    ensure!(
        node.size("values_count")? == parts.len(),
        "its values_count is not {}",
        parts.len()
    );
    g.stack(&parts, resolve_axis(node.int("axis"), g.rank(parts[0]) + 1)?)
}

fn unpack(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let (axis, count) = (resolve_axis(node.int("axis"), g.rank(x))?, part_count(node, "num")?);
    ensure!(g.shape(x)[axis] == count, "{} does not have {count} parts", g.ty(x));
    (0..count).map(|position| g.at(x, axis, position)).collect()
}

fn part_count(node: &Node, option: &'static str) -> Result<usize> {
    let count = node.operator.outputs.len();
    ensure!(node.size(option)? == count, "its {option} is not {count}");
    Ok(count)
}

fn split_evenly(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(1)?;
    let (axis, count) = (node.axis(g, 0, g.rank(x))?, part_count(node, "num_splits")?);
    nn::split(g, x, axis, &vec![g.shape(x)[axis] / count; count])
}

/// A length of -1 takes what the others leave.
fn split(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    part_count(node, "num_splits")?;
    let x = node.input(0)?;
    let (given, axis) = (node.list(g, 1)?, node.axis(g, 2, g.rank(x))?);
    let others = given.iter().filter(|&&length| length != -1);
    let rest = others.fold(g.shape(x)[axis] as i64, |rest, &length| rest.saturating_sub(length));
    let lengths = given
        .iter()
        .map(|&length| to_size(if length == -1 { rest } else { length }));
    nn::split(g, x, axis, &lengths.collect::<Result<Vec<_>>>()?)
}

/// The input at `index` has an amount before and one after each of these axes of the first input.
pub(super) fn margins(g: &Graph, node: &Node, index: usize, axes: Range<usize>) -> Result<Vec<AxisPadding>> {
    let (x, amounts) = (node.input(0)?, node.sizes(g, index)?);
    let fits = amounts.len() == 2 * axes.len() && axes.end <= g.rank(x);
    ensure!(fits, "the margins {amounts:?} do not fit {}", g.ty(x));
    let margin = |(axis, pair): (usize, &[usize])| AxisPadding {
        axis,
        before: pair[0] as i64,
        after: pair[1] as i64,
    };
    Ok(axes.zip(amounts.chunks(2)).map(margin).collect())
}

fn pad(g: &mut Graph, node: &Node, filling: Filling) -> Result<Value> {
    let x = node.input(0)?;
    let amounts = margins(g, node, 1, 0..g.rank(x))?;
    nn::pad(g, x, &amounts, filling)
}

fn pad_with_value(g: &mut Graph, node: &Node) -> Result<Value> {
    let value = g.or_zeros(node.optional(2)?, g.dtype(node.input(0)?), &[])?;
    pad(g, node, Filling::Value(value))
}

/// A size of -1 reaches to the end.
fn slice(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let (shape, starts, sizes) = (g.shape(x), node.sizes(g, 1)?, node.list(g, 2)?);
    ensure!(
        starts.len() == shape.len() && sizes.len() == shape.len(),
        "its lists do not fit {shape:?}"
    );
    let mut ranges = Vec::new();
    for (axis, (start, size)) in starts.into_iter().zip(sizes).enumerate() {
        let end = if size == -1 {
            shape[axis]
        } else {
            start + to_size(size)?
        };
        ensure!(start <= end && end <= shape[axis], "it reaches outside {shape:?}");
        ranges.push(SliceRange {
            axis,
            start: start as i64,
            end: end as i64,
            step: 1,
        });
    }
    nn::slice(g, x, &ranges)
}

/// Python's `x[a:b:c, i, None, ...]`. Each mask has a bit for each entry between the brackets.
fn strided_slice(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let (starts, ends, steps) = (node.list(g, 1)?, node.list(g, 2)?, node.list(g, 3)?);
    let count = starts.len();
    ensure!(
        ends.len() == count && steps.len() == count && count < 32,
        "its lists differ in length"
    );
    let [has_no_start, has_no_end, is_ellipsis, is_new_axis, is_index] = [
        "begin_mask",
        "end_mask",
        "ellipsis_mask",
        "new_axis_mask",
        "shrink_axis_mask",
    ]
    .map(|name| {
        let mask = node.int(name);
        move |entry: usize| mask >> entry & 1 == 1
    });
    let ends_are_lengths = node.flag("offset");
    let shape = g.shape(x);
    let named = (0..count)
        .filter(|&entry| !is_ellipsis(entry) && !is_new_axis(entry))
        .count();
    let ellipses = (0..count).filter(|&entry| is_ellipsis(entry)).count();
    ensure!(
        named <= shape.len() && ellipses <= 1,
        "its entries do not fit {shape:?}"
    );

    let mut ranges = Vec::new();
    // The axis of the input that each of the result's comes from, unless it is new.
    let mut sources = Vec::new();
    let mut axis = 0;
    for entry in 0..count {
        if is_ellipsis(entry) {
            let skipped = shape.len() - named;
            sources.extend((axis..axis + skipped).map(Some));
            axis += skipped;
            continue;
        }
        if is_new_axis(entry) {
            sources.push(None);
            continue;
        }
        let size = shape[axis] as i64;
        let mut step = steps[entry].clamp(-size - 1, size + 1);
        let (first, past_last) = if step > 0 { (0, size) } else { (size - 1, -size - 1) };
        let mut start = if has_no_start(entry) {
            first
        } else {
            starts[entry].clamp(-size - 1, size)
        };
        let mut end = if has_no_end(entry) { past_last } else { ends[entry] };
        if is_index(entry) {
            ensure!(
                (-size..size).contains(&start),
                "the index {start} is outside an axis of size {size}"
            );
            start = start.rem_euclid(size);
            (end, step) = (start + 1, 1);
        } else {
            sources.push(Some(axis));
            if ends_are_lengths && !has_no_end(entry) {
                end = end.saturating_add(if start < 0 { start + size } else { start });
            }
        }
        ranges.push(SliceRange { axis, start, end, step });
        axis += 1;
    }
    sources.extend((axis..shape.len()).map(Some));
    let sliced = nn::slice(g, x, &ranges)?;
    let sizes = g.shape(sliced);
    g.reshape(
        sliced,
        &Vec::from_iter(sources.into_iter().map(|axis| axis.map_or(1, |axis| sizes[axis]))),
    )
}
