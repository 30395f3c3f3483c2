//! One scale and one zero point for a whole tensor.

use hexlift_tensor::{DType, Tensor};

use crate::ops::Real;

/// The numbers from `low` to `high`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Range {
    pub low: f32,
    pub high: f32,
}

impl Range {
    pub const ALL: Self = Self::new(f32::NEG_INFINITY, f32::INFINITY);
    pub const EMPTY: Self = Self::new(f32::INFINITY, f32::NEG_INFINITY);

    pub const fn new(low: f32, high: f32) -> Self {
        Self { low, high }
    }

    /// NaNs are passed over.
    pub fn of(numbers: &[f32]) -> Self {
        // Separate lanes, and comparisons in place of `min` and `max`, let this vectorize.
        const LANES: usize = 16;
        let (mut lows, mut highs) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
        let (blocks, rest) = numbers.as_chunks::<LANES>();
        for block in blocks {
            for lane in 0..LANES {
                lows[lane] = if block[lane] < lows[lane] { block[lane] } else { lows[lane] };
                highs[lane] = if block[lane] > highs[lane] { block[lane] } else { highs[lane] };
            }
        }
        let lanes = lows.into_iter().zip(highs).chain(rest.iter().map(|&x| (x, x)));
        lanes.fold(Self::EMPTY, |all, (low, high)| all.union(Self::new(low, high)))
    }

    pub fn of_tensor(tensor: &Tensor) -> Self {
        Self::of(&tensor.without_repeats().floats())
    }

    pub fn union(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    pub fn clamp(self, number: f32) -> f32 {
        number.max(self.low).min(self.high)
    }

    /// What becomes of this range when its numbers are held within `bounds`.
    pub fn within(self, bounds: Self) -> Self {
        Self::new(bounds.clamp(self.low), bounds.clamp(self.high))
    }

    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn times(self, factor: f32) -> Self {
        Self::of(&[self.low * factor, self.high * factor])
    }

    pub fn magnitude(self) -> f32 {
        self.high.max(-self.low)
    }
}

/// The nearest integer, halves to the even one, for a magnitude below 2²². It vectorizes on any x86-64.
pub(crate) fn nearest(number: f32) -> f32 {
    const NO_FRACTION: f32 = 12_582_912.0;
    (number + NO_FRACTION) - NO_FRACTION
}

/// real = scale × (step - zero_point), with 8 or 16 bits of unsigned steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fixed {
    pub bits: u8,
    scale: Real,
    pub zero_point: i32,
}

impl Fixed {
    pub fn new(bits: u8, scale: f32, zero_point: i32) -> Self {
        Self { bits, scale: Real(scale), zero_point }
    }

    /// The finest steps that reach over a range, and on which zero lies.
    pub fn covering(range: Range, bits: u8) -> Self {
        /// Below this, products of scales would underflow.
        const NARROWEST: f64 = 1e-12;
        let (low, high) = (f64::from(range.low.min(0.0)), f64::from(range.high.max(0.0)));
        let width = if high - low < NARROWEST { 1.0 } else { high - low };
        let scale = width / f64::from((1 << bits) - 1);
        Self::new(bits, scale as f32, (-low / scale).round() as i32)
    }

    /// The same with zero in the middle.
    pub fn symmetric(range: Range, bits: u8) -> Self {
        let half = 1 << (bits - 1);
        let reach = (range.high / (half - 1) as f32).max(-range.low / half as f32);
        Self::new(bits, if reach.is_normal() { reach } else { 1.0 }, half)
    }

    pub fn is_symmetric(self) -> bool {
        self.zero_point == 1 << (self.bits - 1)
    }

    pub fn scale(self) -> f32 {
        self.scale.0
    }

    pub fn dtype(self) -> DType {
        if self.bits > 8 { DType::Uint16 } else { DType::Uint8 }
    }

    /// The first and the last step, counted from zero.
    pub fn reach(self) -> Range {
        Range::new(-self.zero_point as f32, ((1 << self.bits) - 1 - self.zero_point) as f32)
    }

    pub fn range(self) -> Range {
        self.reach().times(self.scale())
    }

    /// Whether holding numbers within `bounds` first would change no step.
    pub fn saturates_within(self, bounds: Range) -> bool {
        let margin = self.scale() / 2.0;
        Range::new(bounds.low - margin, bounds.high + margin).contains(self.range())
    }

    /// The same range in another number of bits. Widening is exact, and the NPU has a fast path for it.
    pub fn with_bits(self, bits: u8) -> Self {
        match bits.checked_sub(self.bits) {
            Some(added) => Self::new(bits, self.scale() / (1 << added) as f32, self.zero_point << added),
            None => Self::covering(self.range(), bits),
        }
    }

    /// The floats that the nearest steps stand for.
    pub fn round(self, tensor: &Tensor) -> Tensor {
        let (reach, scale) = (self.reach(), self.scale());
        let rounded = tensor.floats().iter().map(|x| nearest(reach.clamp(x / scale)) * scale).collect();
        Tensor::from_vec(tensor.shape(), rounded).cast(tensor.dtype())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_is_a_step_and_widening_keeps_every_step() {
        let narrow = Fixed::covering(Range::new(-1.0, 1.55), 8);
        assert_eq!((narrow.scale(), narrow.zero_point), (0.01, 100));
        let rounded = narrow.round(&Tensor::from_f32(&[4], [0.0, 0.504, -7.0, f32::INFINITY]));
        assert_eq!(rounded.to_f32(), [0.0, 0.5, -1.0, 1.55]);
        assert_eq!(narrow.with_bits(16).round(&rounded), rounded);
    }

    #[test]
    fn a_constant_tensor_gets_a_usable_scale() {
        assert_eq!(Fixed::covering(Range::of(&[0.0; 40]), 8).range(), Range::new(0.0, 1.0));
        assert_eq!(Fixed::covering(Range::of(&[-255.0; 40]), 8), Fixed::new(8, 1.0, 255));
    }
}
