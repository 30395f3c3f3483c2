//! Operators that read an image at computed coordinates, as weighted gathers of whole pixels.

use hexlift_diag::Code;
use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, Gather, Reduction, Unary},
};
use hexlift_tensor::{DType, for_each_index};

use super::{
    Family,
    Import::One,
    window::{explicit_window, image_size},
};
use crate::onnx::node::{Node, size, sizes};

pub(super) const OPERATORS: Family = &[
    ("AffineGrid", One(affine_grid)),
    ("DeformConv", One(deform_conv)),
    ("GridSample", One(grid_sample)),
    ("RoiAlign", One(roi_align)),
];

/// A whole coordinate along one axis, still as a float, and its weight.
#[derive(Clone, Copy)]
struct Tap {
    position: Value,
    weight: Value,
}

impl Tap {
    fn nearest(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        Ok(vec![Self { position: g.unary(Unary::Round, coordinate)?, weight: g.scalar(coordinate, 1.0) }])
    }

    fn linear(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        let low = g.unary(Unary::Floor, coordinate)?;
        let (high, fraction) = (g.plus(low, 1.0)?, g.sub(coordinate, low)?);
        Ok(vec![
            Self { position: low, weight: g.line(fraction, -1.0, 1.0)? },
            Self { position: high, weight: fraction },
        ])
    }

    /// Keys' cubic, with a coefficient of -3/4.
    fn cubic(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        let mut taps = Vec::new();
        for (near, outwards) in Self::linear(g, coordinate)?.into_iter().zip([-1.0, 1.0]) {
            let distance = g.line(near.weight, -1.0, 1.0)?;
            let (square, slope) = (g.mul(distance, distance)?, g.line(distance, 1.25, -2.25)?);
            taps.push(Self { weight: g.mul(square, slope).and_then(|it| g.plus(it, 1.0))?, ..near });
            let lobe = g.combine(Binary::Mul, &[near.weight, near.weight, distance])?;
            taps.push(Self { position: g.plus(near.position, outwards)?, weight: g.scale(lobe, -0.75)? });
        }
        Ok(taps)
    }

    /// With no weight unless `coordinate` lies within the bounds.
    fn only_within(self, g: &mut Graph, coordinate: Value, [low, high]: [f64; 2]) -> Result<Self> {
        let sides = [
            g.with_scalar(Binary::GreaterOrEqual, coordinate, low)?,
            g.with_scalar(Binary::LessOrEqual, coordinate, high)?,
        ];
        let is_within = g.combine(Binary::And, &sides)?;
        Ok(Self { weight: g.keep_where(is_within, self.weight, 0.0)?, ..self })
    }

    fn with_zeros_outside(self, g: &mut Graph, size: usize) -> Result<Self> {
        self.only_within(g, self.position, [-0.5, size as f64 - 0.5])
    }

    /// Mirrored at both bounds, any number of times.
    fn reflected(self, g: &mut Graph, [low, high]: [f64; 2]) -> Result<Self> {
        let (period, shifted) = (2.0 * (high - low).max(1.0), g.plus(self.position, -low)?);
        let periods = g.scale(shifted, period.recip()).and_then(|it| g.unary(Unary::Round, it))?;
        let rest = g.scale(periods, -period).and_then(|whole| g.add(shifted, whole))?;
        Ok(Self { position: g.unary(Unary::Abs, rest).and_then(|it| g.plus(it, low))?, ..self })
    }
}

/// One weighted pixel for each combination of the axes' taps, as `[.., channels]`. `samples` says which image of the
/// channels-first batch each comes from, and broadcasts with the taps. Positions outside read the nearest edge.
fn weighted_pixels(g: &mut Graph, images: Value, samples: Value, taps: &[Vec<Tap>]) -> Result<Vec<Value>> {
    /// fp16 holds every whole number up to here.
    const MAX_SIZE: usize = 2048;
    let (shape, rank) = (g.shape(images), g.rank(images));
    ensure!(!shape.contains(&0), "its image is empty");
    if shape[2..].iter().any(|&size| size > MAX_SIZE) && g.tensor(taps[0][0].position).is_none() {
        let reason = format!("fp16 cannot hold the coordinates of an image that is over {MAX_SIZE} pixels long");
        return Err(NodeError::unsupported(reason, "Use a smaller image, or constant coordinates."));
    }
    let pixels = g.transpose(images, &Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))?;
    let pixels = g.reshape(pixels, &[g.ty(images).elements() / shape[1], shape[1]])?;
    let mut corners = vec![(g.cast(samples, DType::Int64)?, g.scalar(taps[0][0].weight, 1.0))];
    for (taps, &size) in taps.iter().zip(&shape[2..]) {
        let pairs = corners.iter().flat_map(|&corner| taps.iter().map(move |&tap| (corner, tap)));
        let extend = |((row, weight), tap): ((Value, Value), Tap)| {
            let position = g.clamp(tap.position, 0.0, (size - 1) as f64).and_then(|it| g.cast(it, DType::Int64))?;
            Ok((g.scale(row, size as f64).and_then(|row| g.add(row, position))?, g.mul(weight, tap.weight)?))
        };
        corners = pairs.map(extend).collect::<Result<_>>()?;
    }
    let read = |(rows, weight): (Value, Value)| {
        let weight = g.cast(weight, g.dtype(images)).and_then(|weight| g.unsqueeze(weight, g.rank(weight)))?;
        g.apply(Gather { axis: 0 }, &[pixels, rows]).and_then(|pixels| g.mul(pixels, weight))
    };
    corners.into_iter().map(read).collect()
}

#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

fn grid_sample(g: &mut Graph, node: &Node) -> Result<Value> {
    type Filter = fn(&mut Graph, Value) -> Result<Vec<Tap>>;
    let (linear, cubic): (Filter, Filter) = (Tap::linear, Tap::cubic);
    let filters =
        [("linear", linear), ("bilinear", linear), ("nearest", Tap::nearest), ("cubic", cubic), ("bicubic", cubic)];
    let outsides = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
    let (filter, outside) = (node.choice("mode", &filters)?, node.choice("padding_mode", &outsides)?);
    let (images, grid, margin) =
        (node.input(0)?, node.input(1)?, if node.flag("align_corners", false)? { 0.0 } else { 0.5 });
    let (image, shape, listed) = (image_size(g, images)?, g.shape(images), g.shape(grid));
    let fits = listed.len() == shape.len() && listed[0] == shape[0] && listed.last() == Some(&image.len());
    ensure!(
        fits && image.len() <= 3 && g.dtype(images).is_float(),
        "the grid {listed:?} does not fit {}",
        g.ty(images)
    );
    let places = &listed[1..listed.len() - 1];
    let grid = g.reshape(grid, &[shape[0], places.iter().product(), image.len()])?;

    let mut taps = Vec::new();
    for (axis, &size) in image.iter().enumerate() {
        let [low, high] = [-margin, size as f64 - 1.0 + margin];
        let coordinate = g.at(grid, 2, image.len() - 1 - axis)?;
        // It is measured from the centre, to keep a bit of its fraction. An even shift keeps the way that ties round.
        let shift = 2.0 * (low.midpoint(high) / 2.0).round();
        let coordinate = g.line(coordinate, (high - low) / 2.0, low.midpoint(high) - shift)?;
        let placed = filter(g, coordinate)?.into_iter().map(|tap| {
            let tap = Tap { position: g.plus(tap.position, shift)?, ..tap };
            match outside {
                Outside::Zeros => tap.with_zeros_outside(g, size),
                Outside::Border => Ok(tap),
                Outside::Reflection => tap.reflected(g, [low, high]),
            }
        });
        taps.push(placed.collect::<Result<_>>()?);
    }
    let samples = g.counting(DType::Int64, shape[0], 0, 2)?;
    let sum = weighted_pixels(g, images, samples, &taps).and_then(|terms| g.combine(Binary::Add, &terms))?;
    g.swap_axes(sum, 1, 2).and_then(|planes| g.reshape(planes, &[&shape[..2], places].concat()))
}

fn affine_grid(g: &mut Graph, node: &Node) -> Result<Value> {
    let (theta, shape) = (node.input(0)?, sizes("size", &node.list(g, 1)?, 1)?);
    let ([batch, axes, columns], margin) = (g.dims(theta)?, if node.flag("align_corners", false)? { 0.0 } else { 0.5 });
    ensure!(
        shape.len() == axes + 2 && columns == axes + 1 && shape[0] == batch,
        "{} does not fit {shape:?}",
        g.ty(theta)
    );
    let (dtype, image) = (g.dtype(theta), &shape[2..]);
    let mut parts = Vec::new();
    for (axis, &size) in image.iter().enumerate().rev() {
        let (counts, step) = (g.counting(dtype, size, axis, axes)?, 2.0 / (size as f64 - 1.0 + 2.0 * margin).max(1.0));
        parts.push(g.line(counts, step, margin * step - 1.0).and_then(|line| g.broadcast(line, image))?);
    }
    parts.push(g.filled(dtype, image, 1.0)?);
    let points = g.stack(&parts, axes).and_then(|it| g.reshape(it, &[image.iter().product(), columns]))?;
    let moved = g.swap_axes(theta, 1, 2).and_then(|theta| g.matmul(points, theta))?;
    g.reshape(moved, &[&[batch], image, &[axes]].concat())
}

/// The coordinates are `[regions, bins × samples]` for each axis; a region that takes fewer samples repeats its last.
fn roi_align(g: &mut Graph, node: &Node) -> Result<Value> {
    let (images, regions, ratio) =
        (node.input(0)?, node.input(1)?, size("ratio", node.int("sampling_ratio")?.unwrap_or(0), 0)?);
    let ([_, channels, height, width], [count, corners]) = (g.dims(images)?, g.dims(regions)?);
    ensure!(corners == 4 && count > 0, "its regions are {}", g.ty(regions));
    let takes_mean = node.choice("mode", &[("avg", true), ("max", false)])?;
    let is_centred = node
        .choice("coordinate_transformation_mode", &[("half_pixel", true), ("output_half_pixel", false)])?
        && node.opset >= 16;
    let regions = g.line(regions, node.float("spatial_scale", 1.0)?.into(), if is_centred { -0.5 } else { 0.0 })?;

    let (mut taps, mut layout) = (Vec::new(), vec![count]);
    for (column, name, extent) in [(1, "output_height", height), (0, "output_width", width)] {
        let (bins, dtype) = (size("size", node.int(name)?.unwrap_or(1), 1)?, g.dtype(regions));
        let mut corner = |column: usize| g.at(regions, 1, column).and_then(|it| g.along_axis(it, 0, 3));
        let (start, end) = (corner(column)?, corner(column + 2)?);
        let length = g.sub(end, start)?;
        let length = if is_centred { length } else { g.with_scalar(Binary::Max, length, 1.0)? };
        let bin = g.with_scalar(Binary::Div, length, bins as f64)?;
        let taken = if ratio > 0 { g.scalar(bin, ratio as f64) } else { g.unary(Unary::Ceil, bin)? };
        let Some(most) = g.tensor(taken).map(|it| it.largest_magnitude().max(1.0) as usize) else {
            let reason = "with a sampling_ratio of 0, the number of samples depends on the data";
            return Err(NodeError::new(Code::DynamicShape, reason, "Export it with a sampling_ratio, such as 2."));
        };
        let (numbers, divisor) = (g.counting(dtype, most, 2, 3)?, g.with_scalar(Binary::Max, taken, 1.0)?);
        let last = g.plus(divisor, -1.0)?;
        let within_bin =
            g.binary(Binary::Min, numbers, last).and_then(|it| g.plus(it, 0.5)).and_then(|it| g.div(it, divisor))?;
        let offsets = g.counting(dtype, bins, 1, 3).and_then(|bins| g.add(bins, within_bin))?;
        let coordinate = g.mul(offsets, bin).and_then(|offsets| g.add(start, offsets))?;
        let share = g
            .binary(Binary::Less, numbers, taken)
            .and_then(|counts| g.cast(counts, dtype))
            .and_then(|it| g.div(it, divisor))?;

        let mut shape = [count, 1, 1];
        shape[2 - column] = bins * most;
        let held = g.clamp(coordinate, 0.0, extent as f64 - 1.0)?;
        let placed = Tap::linear(g, held)?.into_iter().map(|tap| {
            let Tap { position, weight } = tap.only_within(g, coordinate, [-1.0, extent as f64])?;
            let weight = if takes_mean { g.mul(weight, share)? } else { weight };
            Ok(Tap { position: g.reshape(position, &shape)?, weight: g.reshape(weight, &shape)? })
        });
        taps.push(placed.collect::<Result<_>>()?);
        layout.extend([bins, most]);
    }
    let (op, reduction) = if takes_mean { (Binary::Add, Reduction::Sum) } else { (Binary::Max, Reduction::Max) };
    let samples = g.along_axis(node.input(2)?, 0, 3)?;
    let mut pooled = weighted_pixels(g, images, samples, &taps).and_then(|terms| g.combine(op, &terms))?;
    for (outer, taken) in [(count * layout[1], layout[2]), (count * layout[1] * layout[3], layout[4])] {
        let grouped = g.reshape(pooled, &[outer, taken, g.ty(pooled).elements() / outer / taken])?;
        pooled = g.reduce(reduction, grouped, &[1])?;
    }
    g.reshape(pooled, &[count, layout[1], layout[3], channels]).and_then(|it| g.transpose(it, &[0, 3, 1, 2]))
}

/// Samples under each displaced tap, and multiplies those columns by the weights.
fn deform_conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, weights, dtype) = (node.input(0)?, node.input(1)?, g.dtype(node.input(0)?));
    let ([batch, channels, height, width], [outputs, _, kernel @ ..]) = (g.dims(x)?, g.dims::<4>(weights)?);
    let [groups, offset_groups] = ["group", "offset_group"].map(|name| size(name, node.int(name)?.unwrap_or(1), 1));
    let (groups, offset_groups, window) = (groups?, offset_groups?, explicit_window(node, &kernel)?);
    let places = window.output_shape(&[batch, height, width, channels], 1)?[1..3].to_vec();
    let (images, tap_count, place_count) = (batch * offset_groups, kernel[0] * kernel[1], places[0] * places[1]);
    let offsets = g.reshape(node.input(2)?, &[images, tap_count, 2, place_count])?;

    let mut taps = Vec::new();
    for (index, (axis, extent)) in window.0.iter().zip([height, width]).enumerate() {
        let mut undisplaced = Vec::new();
        for_each_index(&[&kernel[..], &places].concat(), |at| {
            undisplaced.push((at[2 + index] * axis.stride + at[index] * axis.dilation) as f64 - axis.before as f64);
        });
        // The whole part is added after the split, so that the fraction keeps its precision.
        let (undisplaced, offset) =
            (g.table(dtype, &[tap_count, place_count], |at| undisplaced[at])?, g.at(offsets, 2, index)?);
        let placed = Tap::linear(g, offset)?
            .into_iter()
            .map(|tap| Tap { position: g.add(tap.position, undisplaced)?, ..tap }.with_zeros_outside(g, extent));
        taps.push(placed.collect::<Result<_>>()?);
    }
    let (split, samples) =
        (g.reshape(x, &[images, channels / offset_groups, height, width])?, g.counting(DType::Int64, images, 0, 3)?);
    let mut columns = weighted_pixels(g, split, samples, &taps).and_then(|terms| g.combine(Binary::Add, &terms))?;
    if let Some(mask) = node.optional(4) {
        columns = g.reshape(mask, &[images, tap_count, place_count, 1]).and_then(|mask| g.mul(columns, mask))?;
    }
    let depth = channels / groups * tap_count;
    let columns =
        g.transpose(columns, &[0, 3, 1, 2]).and_then(|it| g.reshape(it, &[batch, groups, depth, place_count]))?;
    let sums =
        g.reshape(weights, &[1, groups, outputs / groups, depth]).and_then(|weights| g.matmul(weights, columns))?;
    let (sums, bias) =
        (g.reshape(sums, &[batch, outputs, places[0], places[1]])?, node.optional(3).map(|it| g.along_axis(it, 1, 4)));
    g.add_optional(sums, bias.transpose()?)
}
