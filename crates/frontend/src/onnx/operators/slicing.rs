//! Operators that cut, join and pad.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Gather, Margin, PadMode, Real, Slice, Span},
};
use hexlift_tensor::DType;

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, required, resolve_axes, resolve_axis, size, sizes};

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
    let rank = g.rank(parts.iter().copied().find(|&part| g.ty(part).elements() > 0).unwrap_or(parts[0]));
    g.concat(&parts, resolve_axis(required("axis", node.int("axis")?)?, rank)?)
}

fn split(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let (x, count) = (node.input(0)?, node.output_count());
    let axis = node.axis(0, g.rank(x))?;
    let total = g.ty(x).shape[axis];
    ensure!(node.int("num_outputs")?.is_none_or(|declared| declared == count as i64), "its num_outputs is not {count}");
    let lengths = match node.moved_list(g, "split", 1, 13)? {
        Some(lengths) => sizes("length", &lengths, 0)?,
        None => (0..count)
            .map(|part| total.saturating_sub(part * total.div_ceil(count)).min(total.div_ceil(count)))
            .collect(),
    };
    ensure!(
        lengths.len() == count && lengths.iter().sum::<usize>() == total,
        "{lengths:?} does not split {total} in {count}"
    );
    let starts = lengths.iter().scan(0, |next, &len| Some(std::mem::replace(next, *next + len)));
    starts.zip(&lengths).map(|(start, &len)| g.narrow(x, axis, start, len)).collect()
}

/// The given axes, or the first `count`.
fn axes_or_first(given: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    resolve_axes(&given.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

fn slice(g: &mut Graph, node: &Node) -> Result<Value> {
    let list = |name: &str, index: usize| node.moved_list(g, name, index, 10);
    let (x, starts, ends) =
        (node.input(0)?, required("starts", list("starts", 1)?)?, required("ends", list("ends", 2)?)?);
    let axes = axes_or_first(list("axes", 3)?, starts.len(), g.rank(x))?;
    let steps = node.optional_list(g, 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!([&starts, &ends, &steps].iter().all(|list| list.len() == axes.len()), "its lists differ in length");
    ensure!(!steps.contains(&0), "it has a step of 0");
    let spans = axes.iter().enumerate().filter_map(|(i, &axis)| {
        let (size, step) = (g.ty(x).shape[axis] as i64, steps[i]);
        let resolve = |bound: i64| if bound < 0 { bound + size } else { bound };
        let (start, end) = match step > 0 {
            true => (resolve(starts[i]).clamp(0, size), resolve(ends[i]).clamp(0, size)),
            false => (resolve(starts[i]).max(0).min(size - 1), resolve(ends[i]).max(-1).min(size - 1)),
        };
        let len = ((end - start) * step.signum()).max(0).unsigned_abs().div_ceil(step.unsigned_abs()) as usize;
        let span = Span { axis, start: start.max(0) as usize, step: if len > 1 { step as isize } else { 1 }, len };
        (span.len != size as usize || span.step != 1).then_some(span)
    });
    g.apply(Slice { spans: spans.collect() }, &[x])
}

#[derive(Clone, Copy)]
enum Filling {
    Value(Value),
    Reflect,
    Edge,
    Wrap,
}

fn pad(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, amounts) = (node.input(0)?, required("pads", node.moved_list(g, "pads", 1, 11)?)?);
    let axes = axes_or_first(node.optional_list(g, 3)?, g.rank(x), g.rank(x))?;
    ensure!(amounts.len() == 2 * axes.len(), "it has {} pads for {} axes", amounts.len(), axes.len());
    let number = if node.opset < 11 { node.float("value", 0.0)? } else { 0.0 };
    let value = Filling::Value(node.optional(2).unwrap_or_else(|| g.scalar(x, number.into())));
    let modes = [("constant", value), ("reflect", Filling::Reflect), ("edge", Filling::Edge), ("wrap", Filling::Wrap)];
    let ends = axes.iter().enumerate().map(|(i, &axis)| (axis, [amounts[i], amounts[axes.len() + i]]));
    crop_and_pad(g, x, ends.collect(), node.choice("mode", &modes)?)
}

fn center_crop_pad(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, wanted) = (node.input(0)?, sizes("size", &node.list(g, 1)?, 1)?);
    let axes = axes_or_first(node.ints("axes")?, g.rank(x), g.rank(x))?;
    ensure!(axes.len() == wanted.len(), "it has {} sizes for {} axes", wanted.len(), axes.len());
    let growth = axes.iter().zip(wanted).map(|(&axis, size)| (axis, size as i64 - g.ty(x).shape[axis] as i64));
    let ends = growth.map(|(axis, growth)| (axis, [growth / 2, growth - growth / 2])).collect();
    let zero = g.scalar(x, 0.0);
    crop_and_pad(g, x, ends, Filling::Value(zero))
}

/// Each axis has an amount for either end. A negative one crops.
fn crop_and_pad(g: &mut Graph, mut x: Value, amounts: Vec<(usize, [i64; 2])>, filling: Filling) -> Result<Value> {
    let mut margins = Vec::new();
    for (axis, ends) in amounts {
        let [cut_before, cut_after] = ends.map(|amount| amount.min(0).unsigned_abs() as usize);
        let kept = g.ty(x).shape[axis].saturating_sub(cut_before).saturating_sub(cut_after);
        ensure!(kept > 0 || cut_before.max(cut_after) == 0, "it crops the whole of axis {axis}");
        x = g.narrow(x, axis, cut_before, kept)?;
        margins.push(Margin { axis, before: size("pad", ends[0].max(0), 0)?, after: size("pad", ends[1].max(0), 0)? });
    }
    let is_narrow = |margin: &Margin| margin.before.max(margin.after) < g.ty(x).shape[margin.axis];
    let mode = match filling {
        Filling::Value(value) => {
            ensure!(g.ty(value).elements() == 1, "its value is {}, not one number", g.ty(value));
            let is_exact = |number: &f64| g.dtype(x).is_float() || f64::from(*number as f32) == *number;
            g.uniform(value).filter(is_exact).map(|number| PadMode::Constant(Real(number as f32)))
        }
        Filling::Reflect => margins.iter().all(is_narrow).then_some(PadMode::Reflect),
        Filling::Edge => Some(PadMode::Edge),
        Filling::Wrap => None,
    };
    match mode {
        Some(mode) => g.pad(x, margins, mode),
        None => margins.into_iter().try_fold(x, |x, margin| join_margins(g, x, margin, filling)),
    }
}

/// For a value that is computed, and for margins that go around or back and forth.
fn join_margins(g: &mut Graph, x: Value, Margin { axis, before, after }: Margin, filling: Filling) -> Result<Value> {
    let (mut shape, size) = (g.shape(x), g.ty(x).shape[axis] as i64);
    let mut margin = |start: i64, len: usize| {
        shape[axis] = len;
        let period = match filling {
            Filling::Value(value) => return g.reshape(value, &[]).and_then(|value| g.broadcast(value, &shape)),
            Filling::Reflect => (2 * size - 2).max(1),
            _ => size.max(1),
        };
        let source = |phase: i64| if phase < size { phase } else { period - phase } as f64;
        let sources = g.table(DType::Int64, &[len], |at| source((start + at as i64).rem_euclid(period)))?;
        ensure!(size > 0 || len == 0, "it has nothing to fill axis {axis} with");
        g.apply(Gather { axis }, &[x, sources])
    };
    let parts = [margin(-(before as i64), before)?, x, margin(size, after)?];
    g.concat(&parts, axis)
}

fn trilu(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, upper) = (node.input(0)?, node.flag("upper", true)?);
    let diagonal = node.optional_number(g, 1)?.unwrap_or(0.0) as i64;
    ensure!(g.rank(x) >= 2, "its input {} is not a matrix", g.ty(x));
    let (rows, columns) = (g.ty(x).shape[g.rank(x) - 2], g.ty(x).shape[g.rank(x) - 1]);
    let kept = g.table(DType::Bool, &[rows, columns], |at| {
        let offset = (at % columns) as i64 - (at / columns) as i64;
        f64::from(if upper { offset >= diagonal } else { offset <= diagonal })
    })?;
    g.keep_where(kept, x, 0.0)
}
