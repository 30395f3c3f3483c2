//! Resize. ONNX has many more sampling rules than the NPU, so the taps are worked out here: the NPU's own operator is
//! used only where it has the very same taps, and gathers spell out the rest.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value, check_size, ensure,
    ops::{Resize, Sampling, Taps},
    workload::Workload,
};
use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axes, sizes};

pub(super) const OPERATORS: Family = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// The taps are listed for each position of an axis.
const MAX_AXIS_SIZE: usize = 1 << 22;

#[derive(Clone, Copy)]
struct AxisChange {
    from: usize,
    to: usize,
    /// Not always `to / from`: a scale that the model gives is used as it is.
    scale: f32,
    /// The part of the input that `tf_crop_and_resize` takes, as fractions.
    crop: [f32; 2],
}

const WHOLE: [f32; 2] = [0.0, 1.0];

impl AxisChange {
    fn is_kept(self) -> bool {
        self.scale == 1.0 && self.crop == WHOLE
    }
}

/// Where in the input an output position lies. In `f32`, so that it is floored as in ONNX Runtime.
type Transform = fn(f32, AxisChange) -> f32;

const TRANSFORMS: [(&str, Transform); 7] = [
    ("half_pixel", half_pixel),
    ("pytorch_half_pixel", |x, axis| if axis.to > 1 { half_pixel(x, axis) } else { 0.0 }),
    ("align_corners", |x, axis| if axis.to > 1 { x * (axis.from - 1) as f32 / (axis.to - 1) as f32 } else { 0.0 }),
    ("asymmetric", asymmetric),
    ("tf_half_pixel_for_nn", |x, axis| (x + 0.5) / axis.scale),
    ("half_pixel_symmetric", |x, axis| half_pixel(x, axis) + (axis.from as f32 - axis.to as f32 / axis.scale) / 2.0),
    (CROPPING, |x, AxisChange { from, to, crop: [start, end], .. }| {
        let (last, length) = ((from - 1) as f32, end - start);
        start * last + if to > 1 { x * length * last / (to - 1) as f32 } else { length * last / 2.0 }
    }),
];

const CROPPING: &str = "tf_crop_and_resize";

fn half_pixel(x: f32, axis: AxisChange) -> f32 {
    (x + 0.5) / axis.scale - 0.5
}

fn asymmetric(x: f32, axis: AxisChange) -> f32 {
    x / axis.scale
}

/// How far `f32` can put a coordinate from the tie that it is.
fn slack(coordinate: f32) -> f32 {
    1.5 * f32::EPSILON * (coordinate.abs() + 1.0)
}

type Rounding = fn(f32) -> f32;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", |x| (x - 0.5 - slack(x)).ceil()),
    ("round_prefer_ceil", |x| (x + 0.5 + slack(x)).floor()),
    ("floor", f32::floor),
    ("ceil", f32::ceil),
];

#[derive(Clone, Copy)]
enum Kernel {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

struct Filter {
    kernel: Kernel,
    excludes_outside: bool,
    /// Whether the kernel widens as much as the image shrinks.
    antialias: bool,
}

impl Filter {
    /// The number of taps for one position.
    fn width(&self, axis: AxisChange) -> usize {
        let radius = match self.kernel {
            Kernel::Nearest(_) => return 1,
            Kernel::Linear => 1.0,
            Kernel::Cubic(_) => 2.0,
        };
        2 * (radius / self.narrowing(axis)).ceil() as usize
    }

    fn narrowing(&self, axis: AxisChange) -> f64 {
        if self.antialias { f64::from(axis.scale).clamp((axis.from as f64).recip(), 1.0) } else { 1.0 }
    }

    fn taps(&self, coordinate: f32, axis: AxisChange) -> Taps {
        let size = axis.from;
        let (radius, a) = match self.kernel {
            Kernel::Nearest(round) => return vec![((round(coordinate) as usize).min(size - 1), 1.0)],
            Kernel::Linear => (1.0, None),
            Kernel::Cubic(coefficient) => (2.0, Some(coefficient)),
        };
        let narrowing = self.narrowing(axis);
        let tap = |position: i64| {
            let d = (position as f64 - f64::from(coordinate)).abs() * narrowing;
            let weight = match a {
                _ if d >= radius => 0.0,
                None => 1.0 - d,
                Some(a) if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
                Some(a) => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            };
            let inside = position.clamp(0, size as i64 - 1);
            (inside as usize, if self.excludes_outside && inside != position { 0.0 } else { weight })
        };
        let reach = (self.width(axis) / 2) as i64;
        let taps: Taps =
            (1 - reach..=reach).map(|offset| tap((coordinate.floor() as i64).saturating_add(offset))).collect();
        let total: f64 = taps.iter().map(|&(_, weight)| weight).sum();
        taps.into_iter().map(|(position, weight)| (position, if total == 0.0 { 0.0 } else { weight / total })).collect()
    }
}

fn resize(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, crops) = (node.input(0)?, node.string("coordinate_transformation_mode")?.is_some_and(|it| it == CROPPING));
    let (changes, is_old) = (axis_changes(g, node, crops)?, node.opset < 11);
    // Until opset 11 there was one way: asymmetric, and to the pixel below unless the image shrinks.
    let (grows, shrinks) = (changes.iter().any(|it| it.scale > 1.0), changes.iter().any(|it| it.scale < 1.0));
    let (transform, rounding): (Transform, Rounding) = match is_old {
        true => (asymmetric, if shrinks { f32::ceil } else { f32::floor }),
        false => {
            (node.choice("coordinate_transformation_mode", &TRANSFORMS)?, node.choice("nearest_mode", &ROUNDINGS)?)
        }
    };
    let cubic = Kernel::Cubic(node.float("cubic_coeff_a", -0.75)?.into());
    let filter = Filter {
        kernel: node
            .choice("mode", &[("nearest", Kernel::Nearest(rounding)), ("linear", Kernel::Linear), ("cubic", cubic)])?,
        excludes_outside: node.flag("exclude_outside", false)?,
        antialias: node.flag("antialias", false)?,
    };
    let is_nearest = matches!(filter.kernel, Kernel::Nearest(_));
    if is_old && is_nearest && grows && shrinks {
        return Err(NodeError::unsupported("it both grows and shrinks", "Export the model with opset 11 or later."));
    } else if !g.dtype(x).is_float() && !is_nearest {
        return Err(NodeError::unsupported("it interpolates integers", MOVE_OUT));
    }
    for &axis in changes.iter().filter(|axis| !axis.is_kept()) {
        g.workload.add_constant(axis.to * filter.width(axis))?;
    }
    let taps_of = |axis: AxisChange| match axis.is_kept() {
        true => (0..axis.to).map(|position| vec![(position, 1.0)]).collect(),
        false => (0..axis.to).map(|position| filter.taps(transform(position as f32, axis), axis)).collect(),
    };
    let taps: Vec<Vec<Taps>> = changes.iter().map(|&axis| taps_of(axis)).collect();
    let (mut y, beyond) = (sample(g, x, &changes, &taps)?, node.float("extrapolation_value", 0.0)?);
    for (axis, &change) in changes.iter().enumerate().filter(|(_, change)| crops && !change.is_kept()) {
        let is_inside =
            |position: usize| (0.0..=(change.from - 1) as f32).contains(&transform(position as f32, change));
        let flags = g.table(DType::Bool, &[change.to], |position| is_inside(position).into())?;
        y = g.along_axis(flags, axis, changes.len()).and_then(|flags| g.keep_where(flags, y, beyond.into()))?;
    }
    Ok(y)
}

fn sample(g: &mut Graph, x: Value, changes: &[AxisChange], taps: &[Vec<Taps>]) -> Result<Value> {
    if changes.iter().all(|axis| axis.is_kept() || axis.from == 1) {
        return g.broadcast(x, &changes.iter().map(|axis| axis.to).collect::<Vec<_>>());
    }
    if let [batch, channels, height, width] = changes[..]
        && batch.is_kept()
        && channels.is_kept()
        && g.dtype(x).is_float()
    {
        let agrees = |sampling: Sampling, axis: usize| {
            sampling.taps(changes[axis].from, changes[axis].to).is_some_and(|native| same_taps(&native, &taps[axis]))
        };
        if let Some(sampling) = Sampling::ALL.into_iter().find(|&sampling| agrees(sampling, 2) && agrees(sampling, 3)) {
            return g.with_axis_last(x, 1, |g, image| {
                g.apply(Resize { sampling, height: height.to, width: width.to }, &[image])
            });
        }
    }
    (0..changes.len())
        .filter(|&axis| !changes[axis].is_kept())
        .try_fold(x, |x, axis| weighted_gather(g, x, axis, &taps[axis]))
}

fn axis_changes(g: &Graph, node: &Node, crops: bool) -> Result<Vec<AxisChange>> {
    let ty = g.ty(node.input(0)?);
    let axes = node.ints("axes")?.map_or(Ok((0..ty.rank()).collect()), |axes| resolve_axes(&axes, ty.rank()))?;
    let (scales, region) = match node.opset {
        ..9 => (node.floats("scales")?, None),
        9 | 10 => (Some(node.constant(g, 1)?.to_f32()), None),
        // The region is there for any way of sampling, and counts only for one.
        _ => (node.optional_constant(g, 2)?.map(|it| it.to_f32()), node.optional(1).filter(|_| crops)),
    };
    let (scales, region) = (
        scales.filter(|it| it.len() == axes.len()),
        region.map(|_| node.constant(g, 1)).transpose()?.map(|it| it.to_f32()),
    );
    ensure!(!crops || region.as_ref().is_some_and(|it| it.len() == 2 * axes.len()), "its roi does not fit its axes");
    let wanted = sizes("size", &node.optional_list(g, 3)?.unwrap_or_default(), 1)?;
    ensure!(scales.is_some() != (wanted.len() == axes.len()), "it needs either a scale or a size for each axis");

    type Pick = Option<fn(f32, f32) -> f32>;
    let policies: [(&str, Pick); 3] =
        [("stretch", None), ("not_larger", Some(f32::min)), ("not_smaller", Some(f32::max))];
    let ratios: Vec<f32> = wanted.iter().zip(&axes).map(|(&to, &axis)| to as f32 / ty.shape[axis] as f32).collect();
    let common =
        node.choice("keep_aspect_ratio_policy", &policies)?.and_then(|pick| ratios.iter().copied().reduce(pick));

    let mut changes: Vec<_> =
        ty.shape.iter().map(|&size| AxisChange { from: size, to: size, scale: 1.0, crop: WHOLE }).collect();
    for (i, &axis) in axes.iter().enumerate() {
        let from = ty.shape[axis];
        let (to, scale) = match (&scales, common) {
            (Some(scales), _) => ((from as f32 * scales[i]) as usize, scales[i]),
            (None, Some(scale)) => ((from as f32 * scale).round() as usize, scale),
            (None, None) => (wanted[i], ratios[i]),
        };
        let crop = region.as_ref().map_or(WHOLE, |region| [region[i], region[axes.len() + i]]);
        changes[axis] = AxisChange { from, to, scale, crop };
    }
    for &AxisChange { from, to, .. } in &changes {
        ensure!(from > 0 && (1..=MAX_AXIS_SIZE).contains(&to), "it cannot resize an axis from {from} to {to}");
    }
    let resized = TensorType::new(ty.dtype, changes.iter().map(|axis| axis.to).collect::<Vec<_>>());
    check_size(&resized)?;
    Workload::check_tensor(&resized)?;
    Ok(changes)
}

fn weight_at(taps: &Taps, position: usize) -> f64 {
    taps.iter().filter(|tap| tap.0 == position).map(|tap| tap.1).sum()
}

fn same_taps(a: &[Taps], b: &[Taps]) -> bool {
    /// Covers the rounding of `f32` coordinates, and is below that of fp16.
    const TOLERANCE: f64 = 2e-4;
    a.iter()
        .zip(b)
        .all(|(a, b)| a.iter().chain(b).all(|&(at, _)| (weight_at(a, at) - weight_at(b, at)).abs() < TOLERANCE))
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
            g.matmul(rows, matrix)
                .and_then(|it| g.reshape(it, &[&g.shape(rows)[..g.rank(rows) - 1], &[taps.len()]].concat()))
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
