//! Reading an image at computed coordinates, as weighted gathers of whole pixels.

use hexlift_diag::Code;
use hexlift_tensor::{DType, for_each_index};

use super::image::{check_window, spatial_shape};
use crate::{
    ensure,
    error::{NodeError, Result},
    graph::Graph,
    ops::{Binary, Gather, Reduction, Unary, Window},
    value::Value,
};

/// A whole coordinate along one axis, still as a float, and its weight.
#[derive(Clone, Copy)]
struct Tap {
    position: Value,
    weight: Value,
}

impl Tap {
    fn nearest(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        Ok(vec![Self {
            position: g.unary(Unary::Round, coordinate)?,
            weight: g.scalar(coordinate, 1.0),
        }])
    }

    fn linear(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        let low = g.unary(Unary::Floor, coordinate)?;
        let high = g.plus(low, 1.0)?;
        let fraction = g.sub(coordinate, low)?;
        Ok(vec![
            Self {
                position: low,
                weight: g.affine(fraction, -1.0, 1.0)?,
            },
            Self {
                position: high,
                weight: fraction,
            },
        ])
    }

    /// Keys' cubic, with a coefficient of -3/4.
    fn cubic(g: &mut Graph, coordinate: Value) -> Result<Vec<Self>> {
        let mut taps = Vec::new();
        for (near, outwards) in Self::linear(g, coordinate)?.into_iter().zip([-1.0, 1.0]) {
            let distance = g.affine(near.weight, -1.0, 1.0)?;
            let square = g.mul(distance, distance)?;
            let slope = g.affine(distance, 1.25, -2.25)?;
            let drop = g.mul(square, slope)?;
            taps.push(Self {
                weight: g.plus(drop, 1.0)?,
                ..near
            });
            let lobe = g.combine(Binary::Mul, &[near.weight, near.weight, distance])?;
            taps.push(Self {
                position: g.plus(near.position, outwards)?,
                weight: g.scale(lobe, -0.75)?,
            });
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
        Ok(Self {
            weight: g.keep_where(is_within, self.weight, 0.0)?,
            ..self
        })
    }

    fn with_zeros_outside(self, g: &mut Graph, size: usize) -> Result<Self> {
        self.only_within(g, self.position, [-0.5, size as f64 - 0.5])
    }

    /// Mirrored at both bounds, any number of times.
    fn reflected(self, g: &mut Graph, [low, high]: [f64; 2]) -> Result<Self> {
        let period = 2.0 * (high - low).max(1.0);
        let shifted = g.plus(self.position, -low)?;
        let periods = g.scale(shifted, period.recip())?;
        let periods = g.unary(Unary::Round, periods)?;
        let whole = g.scale(periods, -period)?;
        let rest = g.add(shifted, whole)?;
        let distance = g.unary(Unary::Abs, rest)?;
        Ok(Self {
            position: g.plus(distance, low)?,
            ..self
        })
    }
}

/// One weighted pixel for each combination of the axes' taps, as `[.., channels]`. `samples` says which image of the
/// channels-first batch each comes from, and broadcasts with the taps. Positions outside read the nearest edge.
fn weighted_pixels(g: &mut Graph, images: Value, samples: Value, taps: &[Vec<Tap>]) -> Result<Vec<Value>> {
    /// fp16 holds every whole number up to here.
    const MAX_SIZE: usize = 2048;
    let shape = g.shape(images);
    let rank = g.rank(images);
    ensure!(!shape.contains(&0), "its image is empty");
    if shape[2..].iter().any(|&size| size > MAX_SIZE) && g.tensor(taps[0][0].position).is_none() {
        let reason = format!("fp16 cannot hold the coordinates of an image that is over {MAX_SIZE} pixels long");
        return Err(NodeError::unsupported(
            reason,
            "Use a smaller image, or constant coordinates.",
        ));
    }
    let pixels = g.transpose(images, &Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))?;
    let pixels = g.reshape(pixels, &[g.ty(images).elements() / shape[1], shape[1]])?;
    let mut corners = vec![(g.cast(samples, DType::Int64)?, g.scalar(taps[0][0].weight, 1.0))];
    for (taps, &size) in taps.iter().zip(&shape[2..]) {
        let pairs = corners
            .iter()
            .flat_map(|&corner| taps.iter().map(move |&tap| (corner, tap)));
        let extend = |((row, weight), tap): ((Value, Value), Tap)| {
            let position = g.clamp(tap.position, 0.0, (size - 1) as f64)?;
            let position = g.cast(position, DType::Int64)?;
            let start = g.scale(row, size as f64)?;
            Ok((g.add(start, position)?, g.mul(weight, tap.weight)?))
        };
        corners = pairs.map(extend).collect::<Result<_>>()?;
    }
    let read = |(rows, weight): (Value, Value)| {
        let weight = g.cast(weight, g.dtype(images))?;
        let weight = g.unsqueeze(weight, g.rank(weight))?;
        let pixels = g.apply(Gather { axis: 0 }, &[pixels, rows])?;
        g.mul(pixels, weight)
    };
    corners.into_iter().map(read).collect()
}

/// Where a grid's coordinates -1 and 1 lie on an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridAlignment {
    /// On the outer edges of the first and last pixels.
    Edges,
    /// On their centres. PyTorch calls this `align_corners`.
    Centres,
}

impl GridAlignment {
    /// How far outside the first pixel's centre -1 lies.
    fn margin(self) -> f64 {
        if self == Self::Centres { 0.0 } else { 0.5 }
    }
}

/// How [`grid_sample`] weights the pixels around a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridInterpolation {
    /// The nearest pixel is copied. A half rounds to the even one.
    Nearest,
    /// Two pixels along each axis.
    Linear,
    /// Four pixels along each axis, by Keys' cubic with a coefficient of -0.75.
    Cubic,
}

/// What [`grid_sample`] reads outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The nearest pixel.
    Border,
    /// The image, mirrored at -1 and 1.
    Reflection,
}

/// The options of [`grid_sample`].
#[derive(Clone, Copy, Debug)]
pub struct GridSampleParams {
    /// How pixels are weighted.
    pub interpolation: GridInterpolation,
    /// What lies outside the image.
    pub padding: GridPadding,
    /// Where -1 and 1 lie.
    pub alignment: GridAlignment,
}

/// Reads `images` at the points of `grid[batch, places.., coordinate]`. A point begins with its last axis: x, then y.
pub fn grid_sample(g: &mut Graph, images: Value, grid: Value, params: &GridSampleParams) -> Result<Value> {
    let margin = params.alignment.margin();
    let image = spatial_shape(g, images)?;
    let shape = g.shape(images);
    let grid_shape = g.shape(grid);
    let fits = grid_shape.len() == shape.len() && grid_shape[0] == shape[0] && grid_shape.last() == Some(&image.len());
    ensure!(
        fits && image.len() <= 3 && g.dtype(images).is_float(),
        "the grid {grid_shape:?} does not fit {}",
        g.ty(images)
    );
    let places = &grid_shape[1..grid_shape.len() - 1];
    let grid = g.reshape(grid, &[shape[0], places.iter().product(), image.len()])?;

    let mut taps = Vec::new();
    for (axis, &size) in image.iter().enumerate() {
        let [low, high] = [-margin, size as f64 - 1.0 + margin];
        let coordinate = g.at(grid, 2, image.len() - 1 - axis)?;
        // It is measured from the centre, to keep a bit of its fraction. An even shift keeps the way that ties round.
        let shift = 2.0 * (low.midpoint(high) / 2.0).round();
        let coordinate = g.affine(coordinate, (high - low) / 2.0, low.midpoint(high) - shift)?;
        let neighbours = match params.interpolation {
            GridInterpolation::Nearest => Tap::nearest(g, coordinate)?,
            GridInterpolation::Linear => Tap::linear(g, coordinate)?,
            GridInterpolation::Cubic => Tap::cubic(g, coordinate)?,
        };
        let placed = neighbours.into_iter().map(|tap| {
            let tap = Tap {
                position: g.plus(tap.position, shift)?,
                ..tap
            };
            match params.padding {
                GridPadding::Zeros => tap.with_zeros_outside(g, size),
                GridPadding::Border => Ok(tap),
                GridPadding::Reflection => tap.reflected(g, [low, high]),
            }
        });
        taps.push(placed.collect::<Result<_>>()?);
    }
    let samples = g.counting(DType::Int64, shape[0], 0, 2)?;
    let terms = weighted_pixels(g, images, samples, &taps)?;
    let sum = g.combine(Binary::Add, &terms)?;
    let planes = g.swap_axes(sum, 1, 2)?;
    g.reshape(planes, &[&shape[..2], places].concat())
}

/// The grid for [`grid_sample`] that moves images of these spatial sizes by the matrices `theta[batch, axes, axes + 1]`.
pub fn affine_grid(g: &mut Graph, theta: Value, image: &[usize], alignment: GridAlignment) -> Result<Value> {
    let [batch, axes, columns] = g.dims(theta)?;
    ensure!(
        image.len() == axes && columns == axes + 1,
        "{} does not fit an image of {image:?}",
        g.ty(theta)
    );
    let dtype = g.dtype(theta);
    let margin = alignment.margin();
    let mut parts = Vec::new();
    for (axis, &size) in image.iter().enumerate().rev() {
        let counts = g.counting(dtype, size, axis, axes)?;
        let step = 2.0 / (size as f64 - 1.0 + 2.0 * margin).max(1.0);
        let line = g.affine(counts, step, margin * step - 1.0)?;
        parts.push(g.broadcast(line, image)?);
    }
    parts.push(g.filled(dtype, image, 1.0)?);
    let points = g.stack(&parts, axes)?;
    let points = g.reshape(points, &[image.iter().product(), columns])?;
    let theta = g.swap_axes(theta, 1, 2)?;
    let moved = g.matmul(points, theta)?;
    g.reshape(moved, &[&[batch], image, &[axes]].concat())
}

/// How [`roi_align`] combines the samples of a bin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoiPooling {
    /// The mean of the interpolated samples.
    Mean,
    /// The largest weighted pixel of any sample.
    Max,
}

/// The options of [`roi_align`].
#[derive(Clone, Copy, Debug)]
pub struct RoiAlignParams {
    /// The number of bins down a region.
    pub height: usize,
    /// The number of bins across it.
    pub width: usize,
    /// The samples along each axis of a bin. The default is its size rounded up, which needs constant regions.
    pub samples_per_bin: Option<usize>,
    /// The factor from the regions' coordinates to pixels.
    pub spatial_scale: f32,
    /// Coordinates are shifted by half a pixel, and a region may be smaller than one. torchvision calls this `aligned`.
    pub is_centred: bool,
    /// How the samples of a bin are combined.
    pub pooling: RoiPooling,
}

/// Pools each of `regions[count, (x1, y1, x2, y2)]` from the image that `batch_indices[count]` names.
pub fn roi_align(
    g: &mut Graph,
    images: Value,
    regions: Value,
    batch_indices: Value,
    params: &RoiAlignParams,
) -> Result<Value> {
    let [_, channels, height, width] = g.dims(images)?;
    let [count, corners] = g.dims(regions)?;
    ensure!(corners == 4 && count > 0, "its regions are {}", g.ty(regions));
    ensure!(params.height > 0 && params.width > 0, "it has no bins");
    let regions = g.affine(
        regions,
        params.spatial_scale.into(),
        if params.is_centred { -0.5 } else { 0.0 },
    )?;
    let down = RoiAxis::new(g, regions, 1, params.height, height, params)?;
    let across = RoiAxis::new(g, regions, 0, params.width, width, params)?;
    let (op, reduction) = match params.pooling {
        RoiPooling::Mean => (Binary::Add, Reduction::Sum),
        RoiPooling::Max => (Binary::Max, Reduction::Max),
    };
    let batch_indices = g.along_axis(batch_indices, 0, 3)?;
    let terms = weighted_pixels(g, images, batch_indices, &[down.taps, across.taps])?;
    let mut pooled = g.combine(op, &terms)?;
    let rows = count * params.height;
    for (bins, samples) in [(rows, down.samples), (rows * params.width, across.samples)] {
        let grouped = g.reshape(pooled, &[bins, samples, g.ty(pooled).elements() / bins / samples])?;
        pooled = g.reduce(reduction, grouped, &[1])?;
    }
    let pooled = g.reshape(pooled, &[count, params.height, params.width, channels])?;
    g.transpose(pooled, &[0, 3, 1, 2])
}

/// Where the regions are sampled along one axis.
struct RoiAxis {
    /// Each covers `[regions, bins × samples]`. A region that takes fewer samples repeats its last.
    taps: Vec<Tap>,
    /// The most samples in any bin.
    samples: usize,
}

impl RoiAxis {
    /// `column` is where a region has its start along this axis, and `extent` is the image's size.
    fn new(
        g: &mut Graph,
        regions: Value,
        column: usize,
        bins: usize,
        extent: usize,
        params: &RoiAlignParams,
    ) -> Result<Self> {
        let dtype = g.dtype(regions);
        let mut corner = |column: usize| {
            let coordinates = g.at(regions, 1, column)?;
            g.along_axis(coordinates, 0, 3)
        };
        let start = corner(column)?;
        let end = corner(column + 2)?;
        let length = g.sub(end, start)?;
        let length = if params.is_centred {
            length
        } else {
            g.with_scalar(Binary::Max, length, 1.0)?
        };
        let bin = g.with_scalar(Binary::Div, length, bins as f64)?;
        let taken = match params.samples_per_bin {
            Some(samples) => g.scalar(bin, samples as f64),
            None => g.unary(Unary::Ceil, bin)?,
        };
        let Some(samples) = g.tensor(taken).map(|taken| taken.largest_magnitude().max(1.0) as usize) else {
            let reason = "without a sampling ratio, the number of samples depends on the data";
            return Err(NodeError::new(
                Code::DynamicShape,
                reason,
                "Export it with a sampling ratio, such as 2.",
            ));
        };
        let numbers = g.counting(dtype, samples, 2, 3)?;
        let divisor = g.with_scalar(Binary::Max, taken, 1.0)?;
        let last = g.plus(divisor, -1.0)?;
        let sample = g.binary(Binary::Min, numbers, last)?;
        let centre = g.plus(sample, 0.5)?;
        let within_bin = g.div(centre, divisor)?;
        let bin_numbers = g.counting(dtype, bins, 1, 3)?;
        let in_bins = g.add(bin_numbers, within_bin)?;
        let offsets = g.mul(in_bins, bin)?;
        let coordinate = g.add(start, offsets)?;
        let is_taken = g.binary(Binary::Less, numbers, taken)?;
        let is_taken = g.cast(is_taken, dtype)?;
        let sample_weight = g.div(is_taken, divisor)?;

        let mut shape = [g.ty(regions).shape[0], 1, 1];
        shape[2 - column] = bins * samples;
        let clamped = g.clamp(coordinate, 0.0, extent as f64 - 1.0)?;
        let mut taps = Vec::new();
        for tap in Tap::linear(g, clamped)? {
            let Tap { position, mut weight } = tap.only_within(g, coordinate, [-1.0, extent as f64])?;
            if params.pooling == RoiPooling::Mean {
                weight = g.mul(weight, sample_weight)?;
            }
            taps.push(Tap {
                position: g.reshape(position, &shape)?,
                weight: g.reshape(weight, &shape)?,
            });
        }
        Ok(Self { taps, samples })
    }
}

/// The operands and geometry of [`deform_conv`].
#[derive(Clone, Debug)]
pub struct DeformConvParams {
    /// The window before it is displaced, over two axes.
    pub window: Window,
    /// The number of groups of the weights.
    pub groups: usize,
    /// The number of groups of channels that have offsets of their own.
    pub offset_groups: usize,
    /// `[batch, offset groups × taps × 2, height, width]`: how far each tap moves down and across.
    pub offsets: Value,
    /// `[batch, offset groups × taps, height, width]`: a factor for each tap.
    pub mask: Option<Value>,
}

/// A deformable convolution. It samples under each displaced tap, and multiplies those columns by the weights.
pub fn deform_conv(
    g: &mut Graph,
    x: Value,
    weights: Value,
    bias: Option<Value>,
    params: &DeformConvParams,
) -> Result<Value> {
    let DeformConvParams {
        ref window,
        groups,
        offset_groups,
        offsets,
        mask,
    } = *params;
    let dtype = g.dtype(x);
    let [batch, channels, height, width] = g.dims(x)?;
    let [outputs, _, kernel @ ..] = g.dims::<4>(weights)?;
    check_window(window, &[height, width])?;
    ensure!(
        window.kernel() == kernel && groups > 0 && offset_groups > 0,
        "its weights do not fit its window or groups"
    );
    let places = window.output_shape(&[batch, height, width, channels], 1)?[1..3].to_vec();
    let images = batch * offset_groups;
    let tap_count = kernel[0] * kernel[1];
    let place_count = places[0] * places[1];
    let offsets = g.reshape(offsets, &[images, tap_count, 2, place_count])?;

    let mut taps = Vec::new();
    for (index, (axis, extent)) in window.0.iter().zip([height, width]).enumerate() {
        let mut undisplaced = Vec::new();
        for_each_index(&[&kernel[..], &places].concat(), |at| {
            undisplaced.push((at[2 + index] * axis.stride + at[index] * axis.dilation) as f64 - axis.before as f64);
        });
        // The whole part is added after the split, so that the fraction keeps its precision.
        let undisplaced = g.table(dtype, &[tap_count, place_count], |at| undisplaced[at])?;
        let offset = g.at(offsets, 2, index)?;
        let placed = Tap::linear(g, offset)?.into_iter().map(|tap| {
            Tap {
                position: g.add(tap.position, undisplaced)?,
                ..tap
            }
            .with_zeros_outside(g, extent)
        });
        taps.push(placed.collect::<Result<_>>()?);
    }
    let split = g.reshape(x, &[images, channels / offset_groups, height, width])?;
    let samples = g.counting(DType::Int64, images, 0, 3)?;
    let terms = weighted_pixels(g, split, samples, &taps)?;
    let mut columns = g.combine(Binary::Add, &terms)?;
    if let Some(mask) = mask {
        let mask = g.reshape(mask, &[images, tap_count, place_count, 1])?;
        columns = g.mul(columns, mask)?;
    }
    let depth = channels / groups * tap_count;
    let columns = g.transpose(columns, &[0, 3, 1, 2])?;
    let columns = g.reshape(columns, &[batch, groups, depth, place_count])?;
    let weights = g.reshape(weights, &[1, groups, outputs / groups, depth])?;
    let sums = g.matmul(weights, columns)?;
    let sums = g.reshape(sums, &[batch, outputs, places[0], places[1]])?;
    let bias = bias.map(|bias| g.along_axis(bias, 1, 4)).transpose()?;
    g.add_optional(sums, bias)
}
