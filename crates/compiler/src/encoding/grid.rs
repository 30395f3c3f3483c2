//! The steps of a constant, which may differ from element to element.

use hexlift_tensor::{DType, Tensor};

use super::{Fixed, Range, nearest};

/// Each tensor here is float32 and has the constant's shape, so it can be rearranged just as the constant is.
#[derive(Clone)]
pub(crate) struct Grid {
    pub bits: u8,
    pub scales: Tensor,
    pub zero_points: Tensor,
    /// Scales of which those of the blocks are small whole multiples, as in LPBQ.
    pub base_scales: Option<Tensor>,
}

/// Gives each element of `shape` its number, out of one number, one for each position of `axis`, or one for each
/// block of that axis. In the last case `numbers` has the rank of `shape`.
pub(crate) fn spread(numbers: &Tensor, shape: &[usize], axis: usize, block_size: Option<usize>) -> Option<Tensor> {
    let (numbers, count) = (numbers.cast(DType::Float32), numbers.ty().elements());
    if count == 1 {
        return Some(numbers.reshape(&[]).broadcast(shape));
    }
    let size = *shape.get(axis)?;
    let Some(block_size) = block_size else {
        let along: Vec<_> = (0..shape.len()).map(|other| if other == axis { size } else { 1 }).collect();
        return (count == size).then(|| numbers.reshape(&along).broadcast(shape));
    };
    let (block_size, mut blocks) = (block_size.clamp(1, size.max(1)), shape.to_vec());
    blocks[axis] = size.div_ceil(block_size);
    let fits = |(&found, &wanted): (&usize, &usize)| found == wanted || found == 1;
    if numbers.ty().rank() != shape.len() || !numbers.shape().iter().zip(&blocks).all(fits) {
        return None;
    }
    let with_inner = |inner| [&blocks[..=axis], &[inner], &blocks[axis + 1..]].concat();
    let repeated = numbers.broadcast(&blocks).reshape(&with_inner(1)).broadcast(&with_inner(block_size));
    blocks[axis] *= block_size;
    Some(repeated.reshape(&blocks).slice(axis, 0, 1, size))
}

/// One number for each position of the last axis, if the elements there all have the same.
fn by_channel(numbers: &Tensor) -> Option<Vec<f32>> {
    let unique = numbers.without_repeats();
    let (values, width) = (unique.floats(), unique.shape().last().copied().unwrap_or(1));
    let first = values.get(..width)?;
    values.chunks(width).all(|row| row == first).then(|| first.to_vec())
}

fn uniform(numbers: &Tensor) -> Option<f32> {
    Some(Range::of_tensor(numbers)).filter(|range| range.low == range.high).map(|range| range.low)
}

impl Grid {
    pub fn try_map<E>(&self, rearrange: impl Fn(&Tensor) -> Result<Tensor, E>) -> Result<Self, E> {
        let base_scales = self.base_scales.as_ref().map(&rearrange).transpose()?;
        Ok(Self {
            bits: self.bits,
            scales: rearrange(&self.scales)?,
            zero_points: rearrange(&self.zero_points)?,
            base_scales,
        })
    }

    /// The grid of the constant times positive factors: one in all, or one for each position of its last axis.
    pub fn scaled(&self, factors: &[f32]) -> Self {
        let times = |scales: &Tensor| {
            let mut shape = scales.without_repeats().shape().to_vec();
            if let Some(channels) = shape.last_mut() {
                *channels = factors.len().max(*channels);
            }
            let unique = scales.without_repeats().broadcast(&shape).floats();
            Tensor::from_f32(&shape, unique.iter().zip(factors.iter().cycle()).map(|(scale, factor)| scale * factor))
                .broadcast(scales.shape())
        };
        Self { scales: times(&self.scales), base_scales: self.base_scales.as_ref().map(times), ..self.clone() }
    }

    /// The floats that the nearest steps stand for.
    pub fn round(&self, constant: &Tensor) -> Tensor {
        let last = ((1 << self.bits) - 1) as f32;
        let (values, scales, zeros) = (constant.floats(), self.scales.floats(), self.zero_points.floats());
        let steps = values.iter().zip(scales.iter().zip(zeros.iter()));
        let rounded = steps.map(|(x, (scale, zero))| nearest(Range::new(-zero, last - zero).clamp(x / scale)) * scale);
        Tensor::from_vec(constant.shape(), rounded.collect())
    }

    /// The one encoding of all elements, if there is one.
    pub fn as_fixed(&self) -> Option<Fixed> {
        Some(Fixed::new(self.bits.max(8), uniform(&self.scales)?, uniform(&self.zero_points)? as i32))
    }

    /// Scales of which every step is a whole multiple: one in all, or one for each position of the last axis.
    pub fn channel_scales(&self) -> Option<Vec<f32>> {
        by_channel(&self.scales).or_else(|| by_channel(self.base_scales.as_ref()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_spread_over_channels_and_over_blocks_with_a_short_last_one() {
        let spread = |numbers: &[usize], axis, block_size| {
            let numbers = Tensor::from_f32(numbers, (1..=numbers.iter().product::<usize>()).map(|it| it as f32));
            spread(&numbers, &[2, 3], axis, block_size).map(|it| it.to_i64())
        };
        assert_eq!(spread(&[2], 0, None).unwrap(), [1, 1, 1, 2, 2, 2]);
        assert_eq!(spread(&[2, 2], 1, Some(2)).unwrap(), [1, 1, 2, 3, 3, 4]);
        assert_eq!((spread(&[2], 1, None), spread(&[2, 3], 1, Some(2))), (None, None));
    }
}
