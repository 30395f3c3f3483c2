//! Closed intervals of floats.

use crate::Tensor;

/// The numbers from `low` to `high`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    /// The lower end.
    pub low: f32,
    /// The upper end.
    pub high: f32,
}

impl Range {
    /// Every number.
    pub const ALL: Self = Self::new(f32::NEG_INFINITY, f32::INFINITY);
    /// No number. It is the identity of [`Self::union`].
    pub const EMPTY: Self = Self::new(f32::INFINITY, f32::NEG_INFINITY);

    /// The range between two ends.
    #[inline]
    pub const fn new(low: f32, high: f32) -> Self {
        Self { low, high }
    }

    /// The range of some numbers, ignoring NaNs.
    pub fn of(numbers: &[f32]) -> Self {
        // Separate SIMD lanes, and comparisons in place of `min` and `max`, let this vectorize.
        const LANES: usize = 16;
        let (mut lows, mut highs) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
        let (blocks, rest) = numbers.as_chunks::<LANES>();
        for block in blocks {
            for lane in 0..LANES {
                lows[lane] = if block[lane] < lows[lane] {
                    block[lane]
                } else {
                    lows[lane]
                };
                highs[lane] = if block[lane] > highs[lane] {
                    block[lane]
                } else {
                    highs[lane]
                };
            }
        }
        let lanes = lows.into_iter().zip(highs).chain(rest.iter().map(|&x| (x, x)));
        lanes.fold(Self::EMPTY, |all, (low, high)| all.union(Self::new(low, high)))
    }

    /// The range of a tensor's elements.
    pub fn of_tensor(tensor: &Tensor) -> Self {
        Self::of(&tensor.without_repeats().floats())
    }

    /// The smallest range that holds both.
    #[inline]
    pub fn union(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// The nearest number in the range.
    #[inline]
    pub fn clamp(self, number: f32) -> f32 {
        number.max(self.low).min(self.high)
    }

    /// The range after clamping to `bounds`.
    pub fn within(self, bounds: Self) -> Self {
        Self::new(bounds.clamp(self.low), bounds.clamp(self.high))
    }

    /// Whether all of `other` lies inside.
    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    /// The range of the products with `factor`.
    pub fn times(self, factor: f32) -> Self {
        Self::of(&[self.low * factor, self.high * factor])
    }

    /// The largest absolute value.
    pub fn magnitude(self) -> f32 {
        self.high.max(-self.low)
    }
}

/// The nearest integer, halves to the even one, for a magnitude below 2²². It vectorizes on any x86-64.
#[inline]
pub fn round_to_even(number: f32) -> f32 {
    const NO_FRACTION: f32 = 12_582_912.0;
    (number + NO_FRACTION) - NO_FRACTION
}
