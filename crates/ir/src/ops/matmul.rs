//! Matrix products.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, broadcast_shapes, ensure_floats, ensure_same_dtype};
use crate::{ensure, error::Result};

/// A product of the last two axes. The others broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatMul;

/// `start` plus the product of a row and a matrix.
fn accumulate(start: &[f64], row: &[f64], matrix: &[f64]) -> Vec<f64> {
    let mut sums = start.to_vec();
    for (x, weights) in row.iter().zip(matrix.chunks(start.len())) {
        sums.iter_mut()
            .zip(weights)
            .for_each(|(sum, weight)| *sum += x * weight);
    }
    sums
}

impl Operation for MatMul {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_same_dtype(inputs)?;
        let a = inputs[0];
        let b = inputs[1];
        let batch = a.rank() - 2;
        ensure!(
            a.shape[batch + 1] == b.shape[batch] && b.shape[batch] > 0,
            "{a} cannot be multiplied by {b}"
        );
        let batch_shape = broadcast_shapes(&[&a.shape[..batch], &b.shape[..batch]])?;
        Ok(TensorType::new(
            a.dtype,
            [batch_shape, vec![a.shape[batch], b.shape[batch + 1]]].concat(),
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let batch = output.rank() - 2;
        let [a, b] = [0, 1].map(|i| {
            inputs[i]
                .broadcast(&[&output.shape[..batch], &inputs[i].shape()[batch..]].concat())
                .to_f64()
        });
        let rows = output.shape[batch];
        let inner = inputs[1].shape()[batch];
        let zeros = vec![0.0; output.shape[batch + 1]];
        let size = inner * zeros.len();
        let values = a
            .chunks(inner)
            .enumerate()
            .flat_map(|(i, row)| accumulate(&zeros, row, &b[i / rows * size..][..size]));
        Ok(Tensor::from_reals(output.dtype, &output.shape, values))
    }
}

/// `x[.., K]` times constant `weights[K, N]`, plus constant `bias[N]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Linear;

impl Operation for Linear {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs)?;
        let mut output = inputs[0].clone();
        let features = std::mem::replace(output.shape.last_mut().expect("it was a matrix"), inputs[2].elements());
        ensure!(
            inputs[1].shape == [features, inputs[2].elements()],
            "{} cannot be multiplied by {}",
            inputs[0],
            inputs[1]
        );
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let [x, weights, bias] = [0, 1, 2].map(|index| inputs[index].to_f64());
        let values = x
            .chunks(inputs[1].shape()[0])
            .flat_map(|row| accumulate(&bias, row, &weights));
        Ok(Tensor::from_reals(output.dtype, &output.shape, values))
    }
}
