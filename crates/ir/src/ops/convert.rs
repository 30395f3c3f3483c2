//! Changing the element type.

use hexlift_tensor::{DType, Tensor, TensorType};

use super::Operation;
use crate::error::Result;

/// Converts each element to this type. Floats are truncated to integers, and integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cast(pub DType);

impl Operation for Cast {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        Ok(TensorType::new(self.0, inputs[0].shape.clone()))
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(inputs[0].cast(self.0))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}

/// A cast of numbers that are known to fit the type, so that nothing wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NarrowingCast(pub DType);

impl Operation for NarrowingCast {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        Cast(self.0).infer(inputs)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        Cast(self.0).evaluate(inputs, output)
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}
