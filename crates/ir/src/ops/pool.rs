//! Pooling over a channels-last image.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, Window};
use crate::error::Result;

/// How a [`Pool`] combines the taps of its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// The largest. The padding takes no part.
    Max,
    /// The mean. The padding counts as zeros, so every window is divided by the same number.
    Mean,
}

/// Pools each channel of a channels-last image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    /// How the taps are combined.
    pub kind: Pooling,
    /// How the window slides over the image.
    pub window: Window,
}

impl Operation for Pool {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let x = inputs[0];
        Ok(TensorType::new(
            x.dtype,
            self.window.output_shape(&x.shape, x.shape[x.rank() - 1])?,
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let image = inputs[0].to_f64();
        let channels = output.shape[output.rank() - 1];
        let taps = self.window.kernel().iter().product::<usize>() as f64;
        let mut results = vec![
            if self.kind == Pooling::Max {
                f64::NEG_INFINITY
            } else {
                0.0
            };
            output.elements()
        ];
        self.window
            .for_each_tap(&output.shape, inputs[0].shape(), |place, _, pixel| {
                for (result, &x) in results[place * channels..][..channels]
                    .iter_mut()
                    .zip(&image[pixel * channels..])
                {
                    *result = if self.kind == Pooling::Max {
                        result.max(x)
                    } else {
                        *result + x / taps
                    };
                }
            });
        Ok(Tensor::from_reals(output.dtype, &output.shape, results))
    }
}
