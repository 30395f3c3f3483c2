//! Pooling.

use std::ops::Range;

use hexlift_tensor::{DType, Tensor, for_each_index, row_major_strides};

use super::image::{Padding, spatial_shape};
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Binary, Pool, Pooling, Reduction, Unary, Window, WindowAxis},
    value::Value,
};

/// The geometry of a pool.
#[derive(Clone, Debug)]
pub struct PoolParams {
    /// The kernel, strides, dilations and explicit padding.
    pub window: Window,
    /// Whether that padding holds.
    pub padding: Padding,
    /// The size of the result is rounded up, so that a last window may overhang the padding.
    pub rounds_up: bool,
}

impl PoolParams {
    /// The window with its declared padding, for the image `x`.
    pub fn declared_window(&self, g: &Graph, x: Value) -> Result<Window> {
        self.padding.resolve(&self.window, &spatial_shape(g, x)?)
    }

    /// The declared window, with the padding at the end that rounding up implies.
    pub fn effective_window(&self, g: &Graph, x: Value) -> Result<Window> {
        let mut window = self.declared_window(g, x)?;
        for (axis, &size) in window.0.iter_mut().zip(&g.ty(x).shape[2..]) {
            ensure!(
                axis.before.max(axis.after) < axis.receptive_field(),
                "its padding is as wide as its window"
            );
            let longer = WindowAxis {
                after: axis.after + axis.stride - 1,
                ..*axis
            };
            if self.rounds_up
                && let Some(places) = longer.places(size)
            {
                // A window that would start in the padding is left out.
                let places = places.min((axis.before + size).div_ceil(axis.stride)).max(1);
                axis.after = ((places - 1) * axis.stride + axis.receptive_field()).saturating_sub(axis.before + size);
            }
        }
        Ok(window)
    }
}

/// Reduces all spatial axes to size 1.
pub fn global_pool(g: &mut Graph, x: Value, kind: Reduction) -> Result<Value> {
    let axes = Vec::from_iter(1..=spatial_shape(g, x)?.len());
    g.with_axis_last(x, 1, |g, image| g.reduce(kind, image, &axes))
}

/// The largest element of each window.
pub fn max_pool(g: &mut Graph, x: Value, params: &PoolParams) -> Result<Value> {
    let pool = Pool {
        kind: Pooling::Max,
        window: params.effective_window(g, x)?,
    };
    g.with_axis_last(x, 1, |g, image| g.apply(pool, &[image]))
}

/// How the pixels of one plane of an image are numbered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PixelOrder {
    /// The last spatial axis counts fastest.
    RowMajor,
    /// The first spatial axis counts fastest.
    ColumnMajor,
}

/// Where in the flattened `x` each window of [`max_pool`] first has its largest element.
pub fn max_pool_indices(g: &mut Graph, x: Value, params: &PoolParams, order: PixelOrder) -> Result<Value> {
    const MAX_TAPS: usize = 1024;
    let window = params.effective_window(g, x)?;
    let largest = max_pool(g, x, params)?;
    let shape = g.shape(x);
    let places = g.shape(largest);
    let rank = g.rank(x);
    let count = window.kernel().into_iter().fold(1, usize::saturating_mul);
    ensure!(
        count <= MAX_TAPS,
        "hexlift finds indices only in windows of up to {MAX_TAPS} elements"
    );
    g.workload.add_constant(count * places[2..].iter().sum::<usize>())?;
    let strides = match order {
        PixelOrder::RowMajor => row_major_strides(&shape[2..]),
        PixelOrder::ColumnMajor => (2..rank).map(|axis| shape[2..axis].iter().product()).collect(),
    };
    let mut taps = Vec::new();
    let mut found = g.indices(&[], [0]);
    for_each_index(&window.kernel(), |tap| taps.push(tap.to_vec()));
    for tap in taps.iter().rev() {
        let mut seen = x;
        let mut position = g.indices(&[], [0]);
        let mut conditions = Vec::new();
        for (i, sliding) in window.0.iter().enumerate() {
            let at = Vec::from_iter((0..places[i + 2]).map(|place| sliding.position(place, tap[i], shape[i + 2])));
            seen = g.take(seen, i + 2, &Vec::from_iter(at.iter().map(|pixel| pixel.unwrap_or(0))))?;
            let offsets = g.table(DType::Int64, &[at.len()], |place| {
                at[place].map_or(-1.0, |pixel| (pixel * strides[i]) as f64)
            })?;
            let offsets = g.along_axis(offsets, i + 2, rank)?;
            conditions.push(g.with_scalar(Binary::GreaterOrEqual, offsets, 0.0)?);
            position = g.add(position, offsets)?;
        }
        conditions.push(g.binary(Binary::GreaterOrEqual, seen, largest)?);
        let is_largest = g.combine(Binary::And, &conditions)?;
        found = g.select(is_largest, position, found)?;
    }
    let pixels: usize = shape[2..].iter().product();
    let planes = g.table(DType::Int64, &[&shape[..2], &vec![1; rank - 2]].concat(), |plane| {
        (plane * pixels) as f64
    })?;
    g.add(found, planes)
}

/// The `p`-norm, given how to take the mean over `count` elements of a channels-last image.
fn lp_norm(
    g: &mut Graph,
    x: Value,
    p: usize,
    count: usize,
    mean: impl FnOnce(&mut Graph, Value) -> Result<Value>,
) -> Result<Value> {
    ensure!(p > 0, "its p is 0");
    let p = p as f64;
    // No power overflows, since each element is measured against the largest of its plane.
    let magnitudes = g.unary(Unary::Abs, x)?;
    let largest = g.reduce(Reduction::Max, magnitudes, &Vec::from_iter(2..g.rank(x)))?;
    let unit = g.with_scalar(Binary::Max, largest, 1.0)?;
    let ratios = g.div(magnitudes, unit)?;
    let powers = g.with_scalar(Binary::Pow, ratios, p)?;
    let mean = g.with_axis_last(powers, 1, mean)?;
    let root = g.with_scalar(Binary::Pow, mean, p.recip())?;
    let restored = g.mul(root, unit)?;
    g.scale(restored, (count as f64).powf(p.recip()))
}

/// The `p`-norm of each window.
pub fn lp_pool(g: &mut Graph, x: Value, params: &PoolParams, p: usize) -> Result<Value> {
    let window = params.effective_window(g, x)?;
    let count = window.kernel().into_iter().fold(1, usize::saturating_mul);
    lp_norm(g, x, p, count, |g, image| {
        g.apply(
            Pool {
                kind: Pooling::Mean,
                window,
            },
            &[image],
        )
    })
}

/// The `p`-norm of each plane.
pub fn global_lp_pool(g: &mut Graph, x: Value, p: usize) -> Result<Value> {
    let size = spatial_shape(g, x)?;
    let axes = Vec::from_iter(1..=size.len());
    lp_norm(g, x, p, size.iter().product(), |g, image| {
        g.reduce(Reduction::Mean, image, &axes)
    })
}

/// What the sum of a window is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AverageOver {
    /// The number of its taps that lie on the image.
    Image,
    /// The number of its taps that lie on the image or on the declared padding.
    PaddedImage,
}

/// The mean of each window.
pub fn average_pool(g: &mut Graph, x: Value, params: &PoolParams, over: AverageOver) -> Result<Value> {
    let size = spatial_shape(g, x)?;
    let declared = params.declared_window(g, x)?;
    let window = params.effective_window(g, x)?;
    // The core pool divides by the whole window. Where fewer taps count, a constant makes up for it.
    g.with_axis_last(x, 1, |g, image| {
        let mean = g.apply(
            Pool {
                kind: Pooling::Mean,
                window,
            },
            &[image],
        )?;
        let places = g.shape(mean)[1..=size.len()].to_vec();
        g.workload.add_constant(places.iter().sum())?;
        let mut factors = Vec::new();
        for (index, &axis) in declared.0.iter().enumerate() {
            let size = size[index];
            let padded = axis.before + size + axis.after;
            let counted = if over == AverageOver::PaddedImage {
                0..padded
            } else {
                axis.before..axis.before + size
            };
            let factor = |place| axis.kernel as f64 / taps_within(axis, place, &counted) as f64;
            factors.push(Vec::from_iter((0..places[index]).map(factor)));
        }
        if factors.iter().flatten().all(|&factor| factor == 1.0) {
            return Ok(mean);
        }
        g.workload.add_constant(places.iter().product())?;
        let mut corrections = Vec::new();
        for_each_index(&places, |place| {
            corrections.push(place.iter().zip(&factors).map(|(&i, axis)| axis[i]).product())
        });
        let correction = g.constant(Tensor::from_reals(
            g.dtype(mean),
            &[places, vec![1]].concat(),
            corrections,
        ));
        g.mul(mean, correction)
    })
}

/// How many taps of the window at `place` lie in this range of the padded axis.
fn taps_within(axis: WindowAxis, place: usize, range: &Range<usize>) -> usize {
    let taps_before = |end: usize| {
        end.saturating_sub(place * axis.stride)
            .div_ceil(axis.dilation)
            .min(axis.kernel)
    };
    taps_before(range.end) - taps_before(range.start)
}
