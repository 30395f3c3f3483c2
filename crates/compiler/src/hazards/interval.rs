//! Interval arithmetic, in float64 so that it holds the limits of int32 exactly.

use hexlift_ir::ops::{Binary, Unary};
use hexlift_tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub const ALL: Self = Self::new(f64::NEG_INFINITY, f64::INFINITY);
    pub const UNIT: Self = Self::new(0.0, 1.0);
    pub const INT32: Self = Self::new(i32::MIN as f64, i32::MAX as f64);

    pub const fn new(low: f64, high: f64) -> Self {
        Self { low, high }
    }

    pub const fn around_zero(magnitude: f64) -> Self {
        Self::new(-magnitude, magnitude)
    }

    /// The least interval that holds these numbers. NaN, as of zero times infinity, is left out.
    pub fn of(numbers: impl IntoIterator<Item = f64>) -> Self {
        let mut hull = Self::new(f64::INFINITY, f64::NEG_INFINITY);
        for number in numbers {
            hull = Self::new(hull.low.min(number), hull.high.max(number));
        }
        if hull.low <= hull.high { hull } else { Self::ALL }
    }

    pub fn of_tensor(tensor: &Tensor) -> Self {
        Self::of(tensor.without_repeats().to_f64())
    }

    pub fn of_type(dtype: DType) -> Self {
        match dtype.integer_range() {
            _ if dtype == DType::Bool => Self::UNIT,
            Some(range) => Self::new(*range.start() as f64, *range.end() as f64),
            None => Self::ALL,
        }
    }

    pub fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn union(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// The interval after clipping to `bounds`.
    pub fn within(self, bounds: Self) -> Self {
        let clip = |number: f64| number.max(bounds.low).min(bounds.high);
        Self::new(clip(self.low), clip(self.high))
    }

    pub fn times(self, factor: f64) -> Self {
        Self::of([self.low * factor, self.high * factor])
    }

    pub fn truncated(self) -> Self {
        Self::new(self.low.trunc(), self.high.trunc())
    }

    pub fn unary(self, function: Unary) -> Self {
        match function {
            Unary::Cos | Unary::Sin => Self::around_zero(1.0),
            Unary::Gelu | Unary::GeluTanh | Unary::HardSwish => Self::new(-1.0, self.high.max(0.0)),
            // The others are monotonic on each side of zero.
            _ => Self::of(self.turning_points().map(|x| function.compute(x))),
        }
    }

    /// The interval of `self op other`, for an operator that gives numbers and not flags.
    pub fn binary(self, op: Binary, other: Self, is_integer: bool) -> Self {
        let largest_rest = other.magnitude() - f64::from(is_integer);
        let powers_of_two = || Self::new(other.low.clamp(0.0, 64.0).exp2(), other.high.clamp(0.0, 64.0).exp2());
        match op {
            Binary::Div if other.low > 0.0 || other.high < 0.0 => self.at_corners(op, other),
            Binary::Div if is_integer => Self::around_zero(self.magnitude()),
            Binary::Div => Self::ALL,
            Binary::Mod if other.low >= 0.0 => Self::new(0.0, largest_rest),
            Binary::Mod => Self::around_zero(largest_rest),
            Binary::Rem => self.union(Self::new(0.0, 0.0)).within(Self::around_zero(largest_rest)),
            Binary::Pow if self.low < 0.0 => Self::around_zero(self.unary(Unary::Abs).at_corners(op, other).high),
            Binary::ShiftLeft => self.at_corners(Binary::Mul, powers_of_two()),
            Binary::ShiftRight => self.at_corners(Binary::Div, powers_of_two()).unary(Unary::Floor),
            Binary::BitAnd if other.low >= 0.0 => Self::new(0.0, other.high),
            Binary::BitAnd if self.low >= 0.0 => Self::new(0.0, self.high),
            Binary::BitAnd | Binary::BitOr | Binary::BitXor => {
                let both = self.union(other);
                let power = (both.high + 1.0).max(-both.low).log2().ceil().exp2();
                Self::new(if both.low < 0.0 { -power } else { 0.0 }, power - 1.0)
            }
            _ => self.at_corners(op, other),
        }
    }

    /// The ends, and the point nearest to zero.
    fn turning_points(self) -> [f64; 3] {
        [self.low, self.high, self.low.max(0.0).min(self.high)]
    }

    fn at_corners(self, op: Binary, other: Self) -> Self {
        Self::of(
            self.turning_points()
                .into_iter()
                .flat_map(|a| [other.low, other.high].map(|b| op.on_floats(a, b))),
        )
    }
}

#[cfg(test)]
mod tests {
    use hexlift_tensor::TensorType;

    use super::*;
    use hexlift_ir::ops::Operation;

    #[test]
    fn every_result_of_an_integer_operator_lies_in_its_interval() {
        use Binary::*;
        let ranges = [-9..=-2, -5..=7, 0..=8, 1..=3, 4..=4];
        let interval =
            |range: &std::ops::RangeInclusive<i64>| Interval::new(*range.start() as f64, *range.end() as f64);
        let scalar = |number: i64| Tensor::from_integers(DType::Int64, &[], [number]);
        for op in [
            Add, BitAnd, BitOr, BitXor, Div, Max, Min, Mod, Mul, Pow, PRelu, Rem, ShiftLeft, ShiftRight, Sub,
        ] {
            let needs_positive = matches!(op, Pow | ShiftLeft | ShiftRight);
            for left in &ranges {
                for right in ranges.iter().filter(|range| !needs_positive || *range.start() >= 0) {
                    let bounds = interval(left).binary(op, interval(right), true).truncated();
                    for (a, b) in left.clone().flat_map(|a| right.clone().map(move |b| (a, b))) {
                        let result = op.evaluate(&[&scalar(a), &scalar(b)], &TensorType::new(DType::Int64, []));
                        let holds = result
                            .ok()
                            .is_none_or(|result| bounds.contains(Interval::of_tensor(&result)));
                        assert!(holds, "{a} {op:?} {b} is outside {bounds:?}");
                    }
                }
            }
        }
    }
}
