//! Resizing. Formats have many more sampling rules than the NPU, so its own operator is used only where it has the
//! very same taps. The rest is decomposed into gathers or a matrix product.

use hexlift_tensor::{DType, Tensor, TensorType};

use crate::{
    ensure,
    error::{MOVE_OUT, NodeError, Result},
    graph::Graph,
    ops::{Resize, Sampling, Taps},
    size::check_size,
    value::Value,
    workload::Workload,
};

pub use super::interpolation::{AxisResize, CoordinateTransform, Filter, Interpolation, Rounding};

/// The options of [`resize`].
#[derive(Clone, Debug)]
pub struct ResizeParams {
    /// One for each axis of the input.
    pub axes: Vec<AxisResize>,
    /// Where in the input each position of the result lies.
    pub transform: CoordinateTransform,
    /// How the input is read there.
    pub filter: Filter,
}

/// Resizes any of the axes of `x`. Integers can only be resized to the nearest pixel.
pub fn resize(g: &mut Graph, x: Value, params: &ResizeParams) -> Result<Value> {
    let ResizeParams {
        axes,
        transform,
        filter,
    } = params;
    check_sizes(g.ty(x), axes)?;
    if !g.dtype(x).is_float() && !matches!(filter.interpolation, Interpolation::Nearest(_)) {
        return Err(NodeError::unsupported("it interpolates integers", MOVE_OUT));
    }
    for &axis in axes.iter().filter(|axis| !axis.is_kept()) {
        g.workload.add_constant(axis.to * filter.width(axis))?;
    }
    let taps_at = |axis: AxisResize, position: usize| {
        if axis.is_kept() {
            vec![(position, 1.0)]
        } else {
            filter.taps(transform.coordinate(position, axis), axis)
        }
    };
    let taps: Vec<Vec<Taps>> = axes
        .iter()
        .map(|&axis| (0..axis.to).map(|position| taps_at(axis, position)).collect())
        .collect();
    let mut y = sample(g, x, axes, &taps)?;
    if let CoordinateTransform::Crop { fill } = *transform {
        for (index, &axis) in axes.iter().enumerate().filter(|(_, axis)| !axis.is_kept()) {
            let inside = 0.0..=(axis.from - 1) as f32;
            let flags = g.table(DType::Bool, &[axis.to], |position| {
                inside.contains(&transform.coordinate(position, axis)).into()
            })?;
            let flags = g.along_axis(flags, index, axes.len())?;
            y = g.keep_where(flags, y, fill.into())?;
        }
    }
    Ok(y)
}

fn check_sizes(input: &TensorType, axes: &[AxisResize]) -> Result<()> {
    /// The taps are listed for each position of an axis.
    const MAX_AXIS_SIZE: usize = 1 << 22;
    ensure!(
        axes.iter().map(|axis| &axis.from).eq(&input.shape),
        "its axes are not those of {input}"
    );
    for &AxisResize { from, to, .. } in axes {
        ensure!(
            from > 0 && (1..=MAX_AXIS_SIZE).contains(&to),
            "it cannot resize an axis from {from} to {to}"
        );
    }
    let resized = TensorType::new(input.dtype, axes.iter().map(|axis| axis.to).collect::<Vec<_>>());
    check_size(&resized)?;
    Workload::check_tensor(&resized)
}

fn sample(g: &mut Graph, x: Value, changes: &[AxisResize], taps: &[Vec<Taps>]) -> Result<Value> {
    if changes.iter().all(|axis| axis.is_kept() || axis.from == 1) {
        return g.broadcast(x, &changes.iter().map(|axis| axis.to).collect::<Vec<_>>());
    }
    if let [batch, channels, height, width] = changes[..]
        && batch.is_kept()
        && channels.is_kept()
        && g.dtype(x).is_float()
    {
        let agrees = |sampling: Sampling, axis: usize| {
            sampling
                .taps(changes[axis].from, changes[axis].to)
                .is_some_and(|native| same_taps(&native, &taps[axis]))
        };
        if let Some(sampling) = Sampling::ALL
            .into_iter()
            .find(|&sampling| agrees(sampling, 2) && agrees(sampling, 3))
        {
            return g.with_axis_last(x, 1, |g, image| {
                g.apply(
                    Resize {
                        sampling,
                        height: height.to,
                        width: width.to,
                    },
                    &[image],
                )
            });
        }
    }
    (0..changes.len())
        .filter(|&axis| !changes[axis].is_kept())
        .try_fold(x, |x, axis| weighted_gather(g, x, axis, &taps[axis]))
}

fn weight_at(taps: &Taps, position: usize) -> f64 {
    taps.iter().filter(|tap| tap.0 == position).map(|tap| tap.1).sum()
}

fn same_taps(a: &[Taps], b: &[Taps]) -> bool {
    /// Covers the rounding of `f32` coordinates, and is below that of fp16.
    const TOLERANCE: f64 = 2e-4;
    a.iter().zip(b).all(|(a, b)| {
        a.iter()
            .chain(b)
            .all(|&(at, _)| (weight_at(a, at) - weight_at(b, at)).abs() < TOLERANCE)
    })
}

fn weighted_gather(g: &mut Graph, x: Value, axis: usize, taps: &[Taps]) -> Result<Value> {
    const MOST_GATHERS: usize = 4;
    let size = g.ty(x).shape[axis];
    if taps[0].len() > MOST_GATHERS {
        g.workload.add_constant(size * taps.len())?;
        let mut weights = vec![0.0; size * taps.len()];
        for (column, own) in taps.iter().enumerate() {
            for &(position, weight) in own {
                weights[position * taps.len() + column] += weight;
            }
        }
        let matrix = g.constant(Tensor::from_reals(g.dtype(x), &[size, taps.len()], weights));
        return g.with_axis_last(x, axis, |g, rows| {
            let product = g.matmul(rows, matrix)?;
            g.reshape(product, &[&g.shape(rows)[..g.rank(rows) - 1], &[taps.len()]].concat())
        });
    }
    let mut sum = None;
    for tap in 0..taps[0].len() {
        let (positions, weights): (Vec<usize>, Vec<f64>) = taps.iter().map(|taps| taps[tap]).unzip();
        let mut term = g.take(x, axis, &positions)?;
        if taps[0].len() > 1 {
            let weights = g.constant(Tensor::from_reals(g.dtype(x), &[weights.len()], weights));
            let weights = g.along_axis(weights, axis, g.rank(x))?;
            term = g.mul(term, weights)?;
        }
        sum = Some(sum.map_or(Ok(term), |sum| g.add(sum, term))?);
    }
    Ok(sum.expect("every filter has a tap"))
}
