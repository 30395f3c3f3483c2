//! Looking elements up by index.

use hexlift_tensor::{Tensor, TensorType};

use super::Operation;
use crate::{ensure, error::Result};

/// Replaces an axis of the first operand with the axes of the second, whose elements index it. They are not negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The axis of the first operand that is indexed.
    pub axis: usize,
}

impl Operation for Gather {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let data = inputs[0];
        let indices = inputs[1];
        ensure!(
            indices.dtype.is_integer(),
            "the indices are {}, not integers",
            indices.dtype
        );
        Ok(TensorType::new(
            data.dtype,
            [&data.shape[..self.axis], &indices.shape, &data.shape[self.axis + 1..]].concat(),
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let shape = inputs[0].shape();
        let indices = inputs[1].to_i64();
        let size = shape[self.axis];
        for index in &indices {
            ensure!(
                (0..size as i64).contains(index),
                "the index {index} is outside an axis of size {size}"
            );
        }
        let item = shape[self.axis + 1..].iter().product::<usize>() * output.dtype.size();
        let mut bytes = Vec::new();
        for table in inputs[0].to_bytes().chunks(size * item) {
            for &index in &indices {
                bytes.extend_from_slice(&table[index as usize * item..][..item]);
            }
        }
        Ok(Tensor::from_bytes(output.clone(), bytes).expect("one item for each index"))
    }
}
