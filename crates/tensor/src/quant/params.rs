//! Quantization parameters for each tensor, channel or block.

use serde::{Deserialize, Serialize};

use super::{Encoding, Range, round_to_even};
use crate::{DType, Tensor};

/// Scales and zero points as float32 tensors that broadcast against the quantized tensor, by NumPy's rules.
///
/// Scalars are per-tensor parameters, and the shape `[C, 1, .., 1]` gives one for each position of that axis. A
/// constant in a graph has them at its own shape, which describes blocks too and can be rearranged as the constant is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantParams {
    /// The width of a quantized value.
    pub bits: u8,
    /// Whether quantized values are in two's complement.
    pub signed: bool,
    /// The distance between neighbouring real values.
    pub scales: Tensor,
    /// The quantized values that stand for zero.
    pub zero_points: Tensor,
    /// Per-channel scales of which the blocks' scales are small whole multiples, as in LPBQ.
    pub base_scales: Option<Tensor>,
}

impl From<Encoding> for QuantParams {
    fn from(encoding: Encoding) -> Self {
        Self {
            bits: encoding.bits,
            signed: encoding.signed,
            scales: Tensor::from_f32(&[], [encoding.scale]),
            zero_points: Tensor::from_f32(&[], [encoding.zero_point as f32]),
            base_scales: None,
        }
    }
}

impl QuantParams {
    /// Signed, symmetric parameters with one scale, or with one for each position of the last axis.
    pub fn symmetric(bits: u8, scales: Vec<f32>) -> Self {
        // Fewer than 8 bits exist only per channel, even where there is one channel.
        let shape = if scales.len() == 1 && bits >= 8 {
            Vec::new()
        } else {
            vec![scales.len()]
        };
        let zero_points = Tensor::from_f32(&[], [0.0]);
        Self {
            bits,
            signed: true,
            scales: Tensor::from_vec(&shape, scales),
            zero_points,
            base_scales: None,
        }
    }

    /// Moves per-channel scales from the last axis to the first axis of a tensor of this rank.
    #[must_use]
    pub fn with_channels_first(&self, rank: usize) -> Self {
        let &[channels] = self.scales.shape() else {
            return self.clone();
        };
        let mut shape = vec![1; rank];
        shape[0] = channels;
        Self {
            scales: self.scales.reshape(&shape),
            ..self.clone()
        }
    }

    /// The axis of per-channel scales, in a tensor of this rank.
    pub fn channel_axis(&self, rank: usize) -> Option<usize> {
        let (&channels, _) = self.scales.shape().split_first()?;
        if channels != self.scales.ty().elements() {
            return None;
        }
        rank.checked_sub(self.scales.ty().rank())
    }

    /// The zero point, if all elements have the same.
    pub fn zero_point(&self) -> Option<i32> {
        uniform(&self.zero_points).map(|zero_point| zero_point as i32)
    }

    /// The encoding, if all elements have the same. Fewer than 8 bits count as 8.
    pub fn encoding(&self) -> Option<Encoding> {
        let encoding = Encoding::new(self.bits.max(8), uniform(&self.scales)?, self.zero_point()?);
        Some(Encoding {
            signed: self.signed,
            ..encoding
        })
    }

    /// Scales of which every real value is a whole multiple: one in all, or one for each position of the last axis.
    pub fn channel_scales(&self) -> Option<Vec<f32>> {
        by_channel(&self.scales).or_else(|| by_channel(self.base_scales.as_ref()?))
    }

    /// Applies to each of the tensors the rearrangement that their constant undergoes.
    pub fn try_map<E>(&self, rearrange: impl Fn(&Tensor) -> Result<Tensor, E>) -> Result<Self, E> {
        Ok(Self {
            scales: rearrange(&self.scales)?,
            zero_points: rearrange(&self.zero_points)?,
            base_scales: self.base_scales.as_ref().map(&rearrange).transpose()?,
            ..*self
        })
    }

    /// The parameters of the constant times positive factors: one in all, or one for each position of its last axis.
    #[must_use]
    pub fn scaled(&self, factors: &[f32]) -> Self {
        let times = |scales: &Tensor| {
            let mut shape = scales.without_repeats().shape().to_vec();
            if let Some(channels) = shape.last_mut() {
                *channels = factors.len().max(*channels);
            }
            let unique = scales.without_repeats().broadcast(&shape).floats();
            let products = unique
                .iter()
                .zip(factors.iter().cycle())
                .map(|(scale, factor)| scale * factor);
            Tensor::from_f32(&shape, products).broadcast(scales.shape())
        };
        Self {
            scales: times(&self.scales),
            base_scales: self.base_scales.as_ref().map(times),
            ..self.clone()
        }
    }

    /// Quantizes and dequantizes again. The width is at most 16 bits.
    pub fn fake_quant(&self, constant: &Tensor) -> Tensor {
        let limits = Encoding {
            signed: self.signed,
            ..Encoding::new(self.bits, 1.0, 0)
        }
        .centred_limits();
        let values = constant.floats();
        let scales = self.scales.broadcast(constant.shape()).floats();
        let zero_points = self.zero_points.broadcast(constant.shape()).floats();
        let rounded = values
            .iter()
            .zip(scales.iter().zip(zero_points.iter()))
            .map(|(x, (scale, zero_point))| {
                let centred = Range::new(limits.low - zero_point, limits.high - zero_point);
                round_to_even(centred.clamp(x / scale)) * scale
            });
        Tensor::from_vec(constant.shape(), rounded.collect())
    }
}

/// Gives each element of `shape` its number, out of one number, one for each position of `axis`, or one for each
/// block of that axis. In the last case `numbers` has the rank of `shape`.
pub fn spread(numbers: &Tensor, shape: &[usize], axis: usize, block_size: Option<usize>) -> Option<Tensor> {
    let numbers = numbers.cast(DType::Float32);
    let count = numbers.ty().elements();
    if count == 1 {
        return Some(numbers.reshape(&[]).broadcast(shape));
    }
    let size = *shape.get(axis)?;
    let Some(block_size) = block_size else {
        let along: Vec<_> = (0..shape.len())
            .map(|other| if other == axis { size } else { 1 })
            .collect();
        return (count == size).then(|| numbers.reshape(&along).broadcast(shape));
    };
    let block_size = block_size.clamp(1, size.max(1));
    let mut blocks = shape.to_vec();
    blocks[axis] = size.div_ceil(block_size);
    let fits = |(&found, &wanted): (&usize, &usize)| found == wanted || found == 1;
    if numbers.ty().rank() != shape.len() || !numbers.shape().iter().zip(&blocks).all(fits) {
        return None;
    }
    let with_inner = |inner| [&blocks[..=axis], &[inner], &blocks[axis + 1..]].concat();
    let repeated = numbers
        .broadcast(&blocks)
        .reshape(&with_inner(1))
        .broadcast(&with_inner(block_size));
    blocks[axis] *= block_size;
    Some(repeated.reshape(&blocks).slice(axis, 0, 1, size))
}

/// One number for each position of the last axis, if the elements there all have the same.
fn by_channel(numbers: &Tensor) -> Option<Vec<f32>> {
    let unique = numbers.without_repeats();
    let values = unique.floats();
    let width = unique.shape().last().copied().unwrap_or(1);
    let first = values.get(..width)?;
    values.chunks(width).all(|row| row == first).then(|| first.to_vec())
}

fn uniform(numbers: &Tensor) -> Option<f32> {
    Some(Range::of_tensor(numbers))
        .filter(|range| range.low == range.high)
        .map(|range| range.low)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_spread_over_channels_and_over_blocks_with_a_short_last_one() {
        let spread = |numbers: &[usize], axis, block_size| {
            let numbers = Tensor::from_f32(
                numbers,
                (1..=numbers.iter().product::<usize>()).map(|number| number as f32),
            );
            spread(&numbers, &[2, 3], axis, block_size).map(|tensor| tensor.to_i64())
        };
        assert_eq!(spread(&[2], 0, None).unwrap(), [1, 1, 1, 2, 2, 2]);
        assert_eq!(spread(&[2, 2], 1, Some(2)).unwrap(), [1, 1, 2, 3, 3, 4]);
        assert_eq!((spread(&[2], 1, None), spread(&[2, 3], 1, Some(2))), (None, None));
    }

    #[test]
    fn the_shape_of_the_scales_says_which_axis_has_the_channels() {
        let per_channel = QuantParams::symmetric(8, vec![0.5, 2.0]);
        assert_eq!(per_channel.channel_axis(4), Some(3));
        assert_eq!(per_channel.with_channels_first(2).channel_axis(2), Some(0));
        assert_eq!(QuantParams::symmetric(8, vec![0.5]).channel_axis(4), None);
        assert_eq!(QuantParams::symmetric(4, vec![0.5]).channel_axis(4), Some(3));
        let rounded = per_channel.fake_quant(&Tensor::from_f32(&[2, 2], [0.7, 0.7, -99.0, -99.0]));
        assert_eq!(rounded.to_f32(), [0.5, 0.0, -64.0, -100.0]);
    }
}
