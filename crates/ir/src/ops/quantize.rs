//! The encodings that a model or a file prescribes, as nodes. No rewrite folds anything across one.

use hexlift_tensor::{DType, Encoding, Tensor, TensorType};

use super::{Operation, ensure_floats};
use crate::error::Result;

/// Quantizes floats with this encoding and dequantizes them again, so that they stay floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FakeQuant(pub Encoding);

impl Operation for FakeQuant {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs).map(|()| inputs[0].clone())
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(self.0.fake_quant(inputs[0]))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}

/// The integers of this type that stand for floats which are already fake-quantized with this encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantize(pub Encoding, pub DType);

impl Quantize {
    /// The encoding with the zero point in the integer type's own range, which for a signed type is centred on zero.
    pub fn encoding(self) -> Encoding {
        let lowest = self
            .1
            .integer_range()
            .filter(|range| *range.start() < 0)
            .map_or(0, |_| -(1 << (self.0.bits - 1)));
        Encoding::of_type(self.1, self.0.scale, self.0.zero_point + lowest)
    }
}

impl Operation for Quantize {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs).map(|()| TensorType::new(self.1, inputs[0].shape.clone()))
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(self.encoding().quantize(inputs[0], self.1))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}
