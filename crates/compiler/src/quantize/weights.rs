//! Rounds constants to the integers that the NPU holds.

use std::sync::OnceLock;

use hexlift_tensor::{DType, Tensor, TensorType};

use crate::encoding::{Fixed, Grid, Numbers, Range, nearest};

/// A constant as integers.
#[derive(Clone)]
pub(crate) struct Stored {
    pub steps: Tensor,
    pub bits: u8,
    /// One in all, or one for each position of the last axis.
    pub scales: Vec<f32>,
    /// In the type of `steps`.
    pub zero_point: i32,
    reals: OnceLock<Tensor>,
}

impl Stored {
    pub fn of_steps(steps: Tensor, bits: u8, scales: Vec<f32>, zero_point: i32) -> Self {
        Self { steps, bits, scales, zero_point, reals: OnceLock::new() }
    }

    /// With one encoding, in unsigned integers.
    pub fn whole(constant: &Tensor, fixed: Fixed) -> Self {
        let steps =
            round(&constant.without_repeats(), &[fixed.scale()], fixed.reach(), fixed.zero_point, fixed.dtype());
        let (steps, scales) = (steps.broadcast(constant.shape()), vec![fixed.scale()]);
        Self::of_steps(steps, fixed.bits, scales, fixed.zero_point)
    }

    /// In signed integers.
    pub fn symmetric(constant: &Tensor, bits: u8, scales: Vec<f32>) -> Self {
        // Four bits exist only with a scale for each channel, which the bias must then have too.
        let scales = if bits < 8 { scales.repeat(channel_count(constant) / scales.len()) } else { scales };
        let steps = round(constant, &scales, signed_reach(bits), 0, if bits > 8 { DType::Int16 } else { DType::Int8 });
        Self::of_steps(steps, bits, scales, 0)
    }

    /// `None` if it does not fit 32 bits.
    pub fn bias(bias: &[f32], scales: Vec<f32>) -> Option<Self> {
        let step =
            |(bias, scale): (&f32, &f32)| i32::try_from((f64::from(*bias) / f64::from(*scale)).round() as i64).ok();
        let steps = bias.iter().zip(scales.iter().cycle()).map(step).collect::<Option<Vec<_>>>()?;
        let steps = Tensor::from_integers(DType::Int32, &[bias.len()], steps.into_iter().map(i64::from));
        Some(Self::of_steps(steps, 32, scales, 0))
    }

    /// The weights on the steps that were given for them, if the NPU can hold those exactly.
    pub fn on_grid(weights: &Tensor, grid: &Grid, most_bits: u8) -> Option<Self> {
        let is_symmetric = Range::of_tensor(&grid.zero_points) == Range::of(&[f32::from(grid.bits - 1).exp2()]);
        let (scales, is_plain) = (grid.channel_scales()?, is_symmetric && grid.base_scales.is_none());
        if is_plain && [4, 8, 16].contains(&grid.bits) && grid.bits <= most_bits {
            return Some(Self::symmetric(weights, grid.bits, scales));
        }
        let rounded = grid.round(weights);
        if let Some(fixed) = grid.as_fixed().filter(|fixed| fixed.bits == 8) {
            return Some(Self::whole(&rounded, fixed));
        }
        let counts =
            |(range, scale): (&Range, &f32)| Range::new(nearest(range.low / scale), nearest(range.high / scale));
        let used =
            channel_ranges(&rounded).iter().zip(scales.iter().cycle()).map(counts).fold(Range::EMPTY, Range::union);
        let bits = [8, 16].into_iter().find(|&bits| bits <= most_bits && signed_reach(bits).contains(used))?;
        Some(Self::symmetric(&rounded, bits, scales))
    }

    /// The floats that the integers stand for.
    pub fn reals(&self) -> &Tensor {
        self.reals.get_or_init(|| {
            let (mut values, zero) = (self.steps.to_f32(), self.zero_point as f32);
            for row in values.chunks_mut(self.scales.len()) {
                row.iter_mut().zip(&self.scales).for_each(|(step, scale)| *step = (*step - zero) * scale);
            }
            Tensor::from_vec(self.steps.shape(), values)
        })
    }

    /// Of symmetric weights, for an encodings file.
    pub fn numbers(&self) -> Numbers {
        Numbers {
            bits: self.bits,
            scales: self.scales.clone(),
            zero_points: vec![1 << (self.bits - 1)],
            ..Numbers::default()
        }
    }
}

pub(super) fn signed_reach(bits: u8) -> Range {
    let half = f32::from(bits - 1).exp2();
    Range::new(-half, half - 1.0)
}

/// Every weight passes through here, so each loop is over one row, and vectorizes.
fn round(constant: &Tensor, scales: &[f32], reach: Range, zero_point: i32, dtype: DType) -> Tensor {
    fn each<const SIZE: usize>(values: &[f32], scales: &[f32], step: impl Fn(f32, f32) -> [u8; SIZE]) -> Vec<u8> {
        const ROW: usize = 1024;
        let scales = if let [scale] = scales { &[*scale; ROW][..] } else { scales };
        let mut steps = Vec::with_capacity(values.len());
        values
            .chunks(scales.len())
            .for_each(|row| steps.extend(row.iter().zip(scales).map(|(&x, &scale)| step(x, scale))));
        steps.into_flattened()
    }
    // The integer is in the low bits of a float that has no room for a fraction.
    const NO_FRACTION: f32 = 12_582_912.0;
    let step = |x: f32, scale: f32| (reach.clamp(x / scale) + NO_FRACTION).to_bits().wrapping_add_signed(zero_point);
    let bytes = match dtype.size() {
        1 => each(&constant.floats(), scales, |x, scale| [step(x, scale) as u8]),
        _ => each(&constant.floats(), scales, |x, scale| (step(x, scale) as u16).to_le_bytes()),
    };
    Tensor::from_bytes(TensorType::new(dtype, constant.shape()), bytes).expect("there is a step for each element")
}

fn channel_count(weights: &Tensor) -> usize {
    weights.shape()[weights.shape().len() - 1]
}

/// The range at each position of the last axis.
pub(super) fn channel_ranges(weights: &Tensor) -> Vec<Range> {
    let (mut lows, mut highs) = (vec![0.0_f32; channel_count(weights)], vec![0.0_f32; channel_count(weights)]);
    for row in weights.floats().chunks(lows.len()) {
        lows.iter_mut().zip(row).for_each(|(low, &x)| *low = if x < *low { x } else { *low });
        highs.iter_mut().zip(row).for_each(|(high, &x)| *high = if x > *high { x } else { *high });
    }
    lows.into_iter().zip(highs).map(|(low, high)| Range::new(low, high)).collect()
}

/// A scale for each channel. With few bits it pays to clip the largest weights.
pub(super) fn channel_scales(weights: &Tensor, bits: u8) -> Vec<f32> {
    let ranges = channel_ranges(weights);
    let whole = Fixed::symmetric(ranges.iter().copied().fold(Range::EMPTY, Range::union), bits).scale();
    // A channel of zeros has no scale of its own, and its bias needs one that is not far from the others.
    let scale =
        |range: Range| if range.magnitude().is_normal() { Fixed::symmetric(range, bits).scale() } else { whole };
    let (widest, values) = (ranges.into_iter().map(scale).collect::<Vec<_>>(), weights.floats());
    let mut best: Vec<(f32, f32)> = widest.iter().map(|&scale| (f32::INFINITY, scale)).collect();
    for share in (0..12).map(|step| 1.0 - 0.05 * step as f32).filter(|_| bits < 8) {
        let (scales, mut errors) =
            (widest.iter().map(|scale| scale * share).collect::<Vec<_>>(), vec![0.0; best.len()]);
        let reach = signed_reach(bits);
        for row in values.chunks(best.len()) {
            for (error, (x, scale)) in errors.iter_mut().zip(row.iter().zip(&scales)) {
                *error += (nearest(reach.clamp(x / scale)) * scale - x).powi(2);
            }
        }
        best.iter_mut()
            .zip(errors.into_iter().zip(scales))
            .filter(|(best, new)| new.0 < best.0)
            .for_each(|(best, new)| *best = new);
    }
    best.into_iter().map(|(_, scale)| scale).collect()
}

/// What the rounding of `weights[taps.., inputs per group, outputs]` takes from each output, for inputs of these means.
pub(super) fn mean_error(weights: &Tensor, stored: &Stored, means: &[f32]) -> Vec<f32> {
    let (outputs, depth) = (channel_count(weights), weights.shape()[weights.shape().len() - 2]);
    let (width, reach) = (outputs / (means.len() / depth), signed_reach(stored.bits));
    let scales: Vec<f32> = stored.scales.iter().copied().cycle().take(outputs).collect();
    let mut errors = vec![0.0; outputs];
    for (index, row) in weights.floats().chunks(outputs).enumerate() {
        let groups = errors.chunks_mut(width).zip(row.chunks(width).zip(scales.chunks(width)));
        for ((errors, (row, scales)), mean) in groups.zip(means[index % depth..].iter().step_by(depth)) {
            for (error, (x, scale)) in errors.iter_mut().zip(row.iter().zip(scales)) {
                *error += mean * (x - nearest(reach.clamp(x / scale)) * scale);
            }
        }
    }
    errors
}
