//! Operators that cut, join and pad.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, AxisPadding, Filling, SliceRange, Triangle},
};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, required, resolve_axes, resolve_axis, sizes};

pub(super) const OPERATORS: Family = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(concat)),
    ("Pad", One(pad)),
    ("Slice", One(slice)),
    ("Split", Many(split)),
    ("Trilu", One(trilu)),
];

fn concat(g: &mut Graph, node: &Node) -> Result<Value> {
    let parts = node.all_inputs()?;
    // Exporters join an empty cache of any rank to the real tensors.
    let rank = g.rank(
        parts
            .iter()
            .copied()
            .find(|&part| g.ty(part).elements() > 0)
            .unwrap_or(parts[0]),
    );
    g.concat(&parts, resolve_axis(required("axis", node.int("axis")?)?, rank)?)
}

fn split(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let count = node.output_count();
    let axis = node.axis(0, g.rank(x))?;
    let total = g.ty(x).shape[axis];
    ensure!(
        node.int("num_outputs")?.is_none_or(|declared| declared == count as i64),
        "its num_outputs is not {count}"
    );
    let lengths = match node.moved_list(g, "split", 1, 13)? {
        Some(lengths) => sizes("length", &lengths, 0)?,
        None => {
            let longest = total.div_ceil(count);
            (0..count)
                .map(|part| total.saturating_sub(part * longest).min(longest))
                .collect()
        }
    };
    ensure!(lengths.len() == count, "{lengths:?} does not split {total} in {count}");
    nn::split(g, x, axis, &lengths)
}

/// The given axes, or the first `count`.
fn axes_or_first(given: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    resolve_axes(&given.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

fn slice(g: &mut Graph, node: &Node) -> Result<Value> {
    let list = |name: &str, index: usize| node.moved_list(g, name, index, 10);
    let x = node.input(0)?;
    let starts = required("starts", list("starts", 1)?)?;
    let ends = required("ends", list("ends", 2)?)?;
    let axes = axes_or_first(list("axes", 3)?, starts.len(), g.rank(x))?;
    let steps = node.optional_list(g, 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!(
        [&starts, &ends, &steps].iter().all(|list| list.len() == axes.len()),
        "its lists differ in length"
    );
    let range = |i: usize| SliceRange {
        axis: axes[i],
        start: starts[i],
        end: ends[i],
        step: steps[i],
    };
    nn::slice(g, x, &Vec::from_iter((0..axes.len()).map(range)))
}

fn pad(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let amounts = required("pads", node.moved_list(g, "pads", 1, 11)?)?;
    let axes = axes_or_first(node.optional_list(g, 3)?, g.rank(x), g.rank(x))?;
    ensure!(
        amounts.len() == 2 * axes.len(),
        "it has {} pads for {} axes",
        amounts.len(),
        axes.len()
    );
    let number = if node.opset < 11 {
        node.float("value", 0.0)?
    } else {
        0.0
    };
    let value = Filling::Value(node.optional(2).unwrap_or_else(|| g.scalar(x, number.into())));
    let modes = [
        ("constant", value),
        ("reflect", Filling::Reflect),
        ("edge", Filling::Edge),
        ("wrap", Filling::Wrap),
    ];
    let padding = |i: usize| AxisPadding {
        axis: axes[i],
        before: amounts[i],
        after: amounts[axes.len() + i],
    };
    nn::pad(
        g,
        x,
        &Vec::from_iter((0..axes.len()).map(padding)),
        node.choice("mode", &modes)?,
    )
}

fn center_crop_pad(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let wanted = sizes("size", &node.list(g, 1)?, 1)?;
    let axes = axes_or_first(node.ints("axes")?, g.rank(x), g.rank(x))?;
    nn::center_crop_pad(g, x, &axes, &wanted)
}

fn trilu(g: &mut Graph, node: &Node) -> Result<Value> {
    let kept = if node.flag("upper", true)? {
        Triangle::Upper
    } else {
        Triangle::Lower
    };
    let diagonal = node.optional_number(g, 1)?.unwrap_or(0.0) as i64;
    nn::triangular(g, node.input(0)?, kept, diagonal)
}
