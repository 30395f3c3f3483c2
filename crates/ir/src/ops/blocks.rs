//! Moves between the square blocks of a channels-last image and the channels of single pixels.

use hexlift_tensor::{Tensor, TensorType};

use super::Operation;
use crate::{ensure, error::Result};

/// Each block of this size becomes a pixel, with the channels of the block's pixels one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpaceToDepth(pub usize);

impl Operation for SpaceToDepth {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let x = inputs[0];
        let size = self.0;
        ensure!(
            x.rank() == 4 && x.shape[1..3].iter().all(|side| side.is_multiple_of(size)),
            "{x} has no blocks of {size}"
        );
        Ok(TensorType::new(
            x.dtype,
            [
                x.shape[0],
                x.shape[1] / size,
                x.shape[2] / size,
                x.shape[3] * size * size,
            ],
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let size = self.0;
        let shape = &output.shape;
        let blocks = inputs[0].reshape(&[shape[0] * shape[1], size, shape[2], shape[3] / size]);
        Ok(blocks.permute(&[0, 2, 1, 3]).reshape(shape))
    }
}

/// The inverse of [`SpaceToDepth`], but that the channels may come in another order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DepthToSpace {
    /// The pixels along each side of a block.
    pub size: usize,
    /// Whether each channel's pixels come together, as in PyTorch's `PixelShuffle`.
    pub by_channel: bool,
}

impl Operation for DepthToSpace {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let x = inputs[0];
        let size = self.size;
        ensure!(
            x.rank() == 4 && x.shape[3].is_multiple_of(size * size),
            "{x} makes no blocks of {size}"
        );
        Ok(TensorType::new(
            x.dtype,
            [
                x.shape[0],
                x.shape[1] * size,
                x.shape[2] * size,
                x.shape[3] / (size * size),
            ],
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let x = inputs[0];
        let size = self.size;
        let channels = output.shape[3];
        let rows = x.shape()[0] * x.shape()[1];
        let columns = x.shape()[2];
        let blocks = if self.by_channel {
            x.reshape(&[rows, columns, channels, size, size])
                .permute(&[0, 3, 1, 4, 2])
        } else {
            x.reshape(&[rows, columns, size, size, channels])
                .permute(&[0, 2, 1, 3, 4])
        };
        Ok(blocks.reshape(&output.shape))
    }
}
