//! Pooling.

use std::ops::Range;

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, Pool, Pooling, Reduction, Unary, Window, WindowAxis},
};
use hexlift_tensor::{DType, Tensor, for_each_index, row_major_strides};

use super::{
    Family,
    Import::{Many, One},
    window::{image_size, per_axis, sliding_window},
};
use crate::onnx::node::{Node, required, size};

pub(super) const OPERATORS: Family = &[
    ("AveragePool", One(average_pool)),
    ("GlobalAveragePool", One(|g, n| global_pool(g, n, Reduction::Mean))),
    ("GlobalLpPool", One(global_lp_pool)),
    ("GlobalMaxPool", One(|g, n| global_pool(g, n, Reduction::Max))),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Many(max_pool)),
];

fn global_pool(g: &mut Graph, node: &Node, kind: Reduction) -> Result<Value> {
    let x = node.input(0)?;
    let axes: Vec<usize> = (1..=image_size(g, x)?.len()).collect();
    g.with_axis_last(x, 1, |g, image| g.reduce(kind, image, &axes))
}

/// The window as declared, and with the padding at the end that `ceil_mode` implies.
fn windows(node: &Node, image: &[usize]) -> Result<(Window, Window)> {
    required("kernel_shape", node.ints("kernel_shape")?)?;
    let declared = sliding_window(node, &per_axis(node, "kernel_shape", image.len(), 1)?, image)?;
    let (mut extended, rounds_up) = (declared.clone(), node.flag("ceil_mode", false)?);
    for (axis, &size) in extended.0.iter_mut().zip(image) {
        ensure!(axis.before.max(axis.after) < axis.receptive_field(), "its padding is as wide as its window");
        let longer = WindowAxis { after: axis.after + axis.stride - 1, ..*axis };
        if let Some(places) = longer.places(size).filter(|_| rounds_up) {
            // A window that would start in the padding is left out.
            let places = places.min((axis.before + size).div_ceil(axis.stride)).max(1);
            axis.after = ((places - 1) * axis.stride + axis.receptive_field()).saturating_sub(axis.before + size);
        }
    }
    Ok((declared, extended))
}

fn max_pool(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let (x, counts_by_columns) = (node.input(0)?, node.flag("storage_order", false)?);
    let (_, window) = windows(node, &image_size(g, x)?)?;
    let pool = Pool { kind: Pooling::Max, window: window.clone() };
    let largest = g.with_axis_last(x, 1, |g, image| g.apply(pool, &[image]))?;
    let positions = node.wants_output(1).then(|| first_positions(g, x, largest, &window, counts_by_columns));
    [Ok(largest)].into_iter().chain(positions).collect()
}

/// Where in the flattened image each window first has its largest value.
fn first_positions(g: &mut Graph, x: Value, largest: Value, window: &Window, by_columns: bool) -> Result<Value> {
    const MAX_TAPS: usize = 1024;
    let (shape, places, rank) = (g.shape(x), g.shape(largest), g.rank(x));
    let count = window.kernel().into_iter().fold(1, usize::saturating_mul);
    ensure!(count <= MAX_TAPS, "hexlift finds indices only in windows of up to {MAX_TAPS} elements");
    g.workload.add_constant(count * places[2..].iter().sum::<usize>())?;
    let mut strides = row_major_strides(&shape[2..]);
    if by_columns {
        strides = (2..rank).map(|axis| shape[2..axis].iter().product()).collect();
    }
    let (mut taps, mut found) = (Vec::new(), g.indices(&[], [0]));
    for_each_index(&window.kernel(), |tap| taps.push(tap.to_vec()));
    for tap in taps.iter().rev() {
        let (mut seen, mut position, mut conditions) = (x, g.indices(&[], [0]), Vec::new());
        for (i, sliding) in window.0.iter().enumerate() {
            let at = Vec::from_iter((0..places[i + 2]).map(|place| sliding.position(place, tap[i], shape[i + 2])));
            seen = g.take(seen, i + 2, &Vec::from_iter(at.iter().map(|it| it.unwrap_or(0))))?;
            let offsets =
                g.table(DType::Int64, &[at.len()], |place| at[place].map_or(-1.0, |it| (it * strides[i]) as f64))?;
            let offsets = g.along_axis(offsets, i + 2, rank)?;
            conditions.push(g.with_scalar(Binary::GreaterOrEqual, offsets, 0.0)?);
            position = g.add(position, offsets)?;
        }
        conditions.push(g.binary(Binary::GreaterOrEqual, seen, largest)?);
        found = g.combine(Binary::And, &conditions).and_then(|is_it| g.select(is_it, position, found))?;
    }
    let pixels: usize = shape[2..].iter().product();
    let planes = g.table(DType::Int64, &[&shape[..2], &vec![1; rank - 2]].concat(), |plane| (plane * pixels) as f64)?;
    g.add(found, planes)
}

/// The `p`-norm, given how to take the mean over `count` elements.
fn lp_norm(
    g: &mut Graph,
    node: &Node,
    count: usize,
    mean: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    let (x, p) = (node.input(0)?, size("p", node.int("p")?.unwrap_or(2), 1)? as f64);
    // Measured against the largest of its plane, no power overflows.
    let sizes = g.unary(Unary::Abs, x)?;
    let largest = g.reduce(Reduction::Max, sizes, &Vec::from_iter(2..g.rank(x)))?;
    let unit = g.with_scalar(Binary::Max, largest, 1.0)?;
    let powers = g.div(sizes, unit).and_then(|shares| g.with_scalar(Binary::Pow, shares, p))?;
    let root = g.with_axis_last(powers, 1, mean).and_then(|mean| g.with_scalar(Binary::Pow, mean, p.recip()))?;
    g.mul(root, unit).and_then(|root| g.scale(root, (count as f64).powf(p.recip())))
}

fn lp_pool(g: &mut Graph, node: &Node) -> Result<Value> {
    let (_, window) = windows(node, &image_size(g, node.input(0)?)?)?;
    let count = window.kernel().into_iter().fold(1, usize::saturating_mul);
    lp_norm(g, node, count, |g, image| g.apply(Pool { kind: Pooling::Mean, window }, &[image]))
}

fn global_lp_pool(g: &mut Graph, node: &Node) -> Result<Value> {
    let image = image_size(g, node.input(0)?)?;
    lp_norm(g, node, image.iter().product(), |g, x| g.reduce(Reduction::Mean, x, &Vec::from_iter(1..=image.len())))
}

/// The core pool divides by the whole window. Where ONNX counts fewer taps, a constant makes up for it.
fn average_pool(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, counts_padding) = (node.input(0)?, node.flag("count_include_pad", false)?);
    let size = image_size(g, x)?;
    let (declared, window) = windows(node, &size)?;
    let overhangs = |(declared, axis): (&WindowAxis, &WindowAxis)| axis.dilation > 1 && axis.after > declared.after;
    if counts_padding && declared.0.iter().zip(&window.0).any(overhangs) {
        let reason = "its last dilated window overhangs the padding, and ONNX and ONNX Runtime count that differently";
        return Err(NodeError::unsupported(reason, "Export it with ceil_mode=0 or count_include_pad=0."));
    }
    g.with_axis_last(x, 1, |g, image| {
        let mean = g.apply(Pool { kind: Pooling::Mean, window }, &[image])?;
        let places = g.shape(mean)[1..=size.len()].to_vec();
        g.workload.add_constant(places.iter().sum())?;
        let mut factors = Vec::new();
        for ((&axis, &size), &places) in declared.0.iter().zip(&size).zip(&places) {
            let padded = axis.before + size + axis.after;
            let counted = if counts_padding { 0..padded } else { axis.before..axis.before + size };
            let factor = |place| axis.kernel as f64 / taps_within(axis, place, &counted) as f64;
            factors.push(Vec::from_iter((0..places).map(factor)));
        }
        if factors.iter().flatten().all(|&factor| factor == 1.0) {
            return Ok(mean);
        }
        g.workload.add_constant(places.iter().product())?;
        let mut corrections = Vec::new();
        for_each_index(&places, |place| {
            corrections.push(place.iter().zip(&factors).map(|(&i, axis)| axis[i]).product())
        });
        let correction = g.constant(Tensor::from_reals(g.dtype(mean), &[places, vec![1]].concat(), corrections));
        g.mul(mean, correction)
    })
}

/// How many taps of the window at `place` lie in this range of the padded axis.
fn taps_within(axis: WindowAxis, place: usize, range: &Range<usize>) -> usize {
    let taps_before = |end: usize| end.saturating_sub(place * axis.stride).div_ceil(axis.dilation).min(axis.kernel);
    taps_before(range.end) - taps_before(range.start)
}
