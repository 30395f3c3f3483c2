//! Per-tensor quantization parameters.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::{Range, round_to_even};
use crate::{DType, Tensor};

/// One scale and one zero point for a whole tensor: real = scale × (quantized value − zero point).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Encoding {
    /// The distance between neighbouring real values.
    pub scale: f32,
    /// The quantized value that stands for zero.
    pub zero_point: i32,
    /// The width of a quantized value.
    pub bits: u8,
    /// Whether quantized values are in two's complement. Inside a graph, activations are unsigned.
    pub signed: bool,
}

impl Encoding {
    /// An encoding of unsigned values.
    pub fn new(bits: u8, scale: f32, zero_point: i32) -> Self {
        Self {
            scale,
            zero_point,
            bits,
            signed: false,
        }
    }

    /// An encoding of values that fill an integer type.
    pub fn of_type(dtype: DType, scale: f32, zero_point: i32) -> Self {
        let signed = dtype.integer_range().is_some_and(|range| *range.start() < 0);
        Self {
            scale,
            zero_point,
            bits: 8 * dtype.size() as u8,
            signed,
        }
    }

    /// The finest asymmetric encoding that covers a range and represents zero exactly.
    pub fn covering(range: Range, bits: u8) -> Self {
        /// Below this, products of scales would underflow.
        const NARROWEST: f64 = 1e-12;
        let low = f64::from(range.low.min(0.0));
        let high = f64::from(range.high.max(0.0));
        let width = if high - low < NARROWEST { 1.0 } else { high - low };
        let scale = width / f64::from((1 << bits) - 1);
        Self::new(bits, scale as f32, (-low / scale).round() as i32)
    }

    /// The finest encoding that covers a range and has its zero point in the middle.
    pub fn symmetric(range: Range, bits: u8) -> Self {
        let half = 1 << (bits - 1);
        let scale = (range.high / (half - 1) as f32).max(-range.low / half as f32);
        Self::new(bits, if scale.is_normal() { scale } else { 1.0 }, half)
    }

    /// Whether the zero point is in the middle.
    pub fn is_symmetric(self) -> bool {
        i128::from(self.zero_point) == self.qmin() + (1 << (self.bits - 1))
    }

    /// The narrowest integer type that holds the quantized values.
    pub fn dtype(self) -> DType {
        match (self.bits, self.signed) {
            (..=8, false) => DType::Uint8,
            (..=8, true) => DType::Int8,
            (..=16, false) => DType::Uint16,
            (..=16, true) => DType::Int16,
            (_, false) => DType::Uint32,
            (_, true) => DType::Int32,
        }
    }

    fn qmin(self) -> i128 {
        if self.signed { -(1 << (self.bits - 1)) } else { 0 }
    }

    fn qmax(self) -> i128 {
        self.qmin() + (1 << self.bits) - 1
    }

    /// qmin and qmax, less the zero point.
    pub fn centred_limits(self) -> Range {
        let zero_point = i128::from(self.zero_point);
        Range::new((self.qmin() - zero_point) as f32, (self.qmax() - zero_point) as f32)
    }

    /// The real numbers that it covers.
    pub fn range(self) -> Range {
        self.centred_limits().times(self.scale)
    }

    /// Whether clamping to `bounds` before quantizing would change no quantized value.
    pub fn saturates_within(self, bounds: Range) -> bool {
        let margin = self.scale / 2.0;
        Range::new(bounds.low - margin, bounds.high + margin).contains(self.range())
    }

    /// The same range in another width. Widening is exact, and the NPU has a fast path for it.
    #[must_use]
    pub fn with_bits(self, bits: u8) -> Self {
        let Some(added) = bits.checked_sub(self.bits) else {
            return Self::covering(self.range(), bits);
        };
        Self {
            bits,
            scale: self.scale / (1 << added) as f32,
            zero_point: self.zero_point << added,
            ..self
        }
    }

    /// Quantizes and dequantizes again. The width is at most 16 bits.
    pub fn fake_quant(self, tensor: &Tensor) -> Tensor {
        let limits = self.centred_limits();
        // Comparisons take fewer instructions than `clamp`, and also turn NaN into the lowest value.
        let round = |steps: f32| {
            let above = if steps > limits.low { steps } else { limits.low };
            round_to_even(if above < limits.high { above } else { limits.high })
        };
        let rounded = tensor
            .floats()
            .iter()
            .map(|x| round(x / self.scale) * self.scale)
            .collect();
        Tensor::from_vec(tensor.shape(), rounded).cast(tensor.dtype())
    }

    /// The nearest values of `dtype`, as ONNX's `QuantizeLinear` finds them. What is out of range saturates.
    pub fn quantize(self, reals: &Tensor, dtype: DType) -> Tensor {
        let (lowest, highest) = dtype.integer_range().unwrap_or(i64::MIN..=i64::MAX).into_inner();
        let quantize = |real: f32| {
            let centred = (real / self.scale).round_ties_even() as i64;
            centred.saturating_add(self.zero_point.into()).clamp(lowest, highest)
        };
        Tensor::from_integers(dtype, reals.shape(), reals.to_f32().into_iter().map(quantize))
    }

    /// The real number that a quantized value stands for.
    pub fn real(self, quantized: i64) -> f32 {
        quantized.saturating_sub(self.zero_point.into()) as f32 * self.scale
    }

    /// The float32 numbers that quantized values stand for.
    pub fn dequantize(self, quantized: &Tensor) -> Tensor {
        Tensor::from_f32(
            quantized.shape(),
            quantized.to_i64().into_iter().map(|value| self.real(value)),
        )
    }

    /// Scales are compared by their bits, so that an encoding can be a key.
    fn key(self) -> (u32, i32, u8, bool) {
        (self.scale.to_bits(), self.zero_point, self.bits, self.signed)
    }
}

impl PartialEq for Encoding {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Encoding {}

impl Hash for Encoding {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_round_to_even_saturate_and_come_back() {
        let encoding = Encoding::new(8, 0.5, 10);
        let quantized = encoding.quantize(&Tensor::from_f32(&[4], [0.25, 0.75, -9.0, 999.0]), DType::Uint8);
        assert_eq!(quantized.to_i64(), [10, 12, 0, 255]);
        assert_eq!(encoding.dequantize(&quantized).to_f32(), [0.0, 1.0, -5.0, 122.5]);
    }

    #[test]
    fn zero_is_exact_and_widening_keeps_every_value() {
        let narrow = Encoding::covering(Range::new(-1.0, 1.55), 8);
        assert_eq!((narrow.scale, narrow.zero_point), (0.01, 100));
        let rounded = narrow.fake_quant(&Tensor::from_f32(&[4], [0.0, 0.504, -7.0, f32::INFINITY]));
        assert_eq!(rounded.to_f32(), [0.0, 0.5, -1.0, 1.55]);
        assert_eq!(narrow.with_bits(16).fake_quant(&rounded), rounded);
    }

    #[test]
    fn a_constant_tensor_gets_a_usable_scale() {
        assert_eq!(
            Encoding::covering(Range::of(&[0.0; 40]), 8).range(),
            Range::new(0.0, 1.0)
        );
        assert_eq!(
            Encoding::covering(Range::of(&[-255.0; 40]), 8),
            Encoding::new(8, 1.0, 255)
        );
    }

    #[test]
    fn a_signed_encoding_covers_the_same_range_with_a_lower_zero_point() {
        let signed = Encoding::of_type(DType::Int8, 0.5, 0);
        assert_eq!(
            (signed.range(), signed.dtype()),
            (Encoding::new(8, 0.5, 128).range(), DType::Int8)
        );
        assert!(signed.is_symmetric());
    }
}
