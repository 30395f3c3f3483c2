//! The ways in which the NPU resizes a channels-last image.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, ensure_floats, map_lines};
use crate::error::Result;

/// The input positions that make up one output position, each with its weight.
pub type Taps = Vec<(usize, f64)>;

/// Linear interpolation at a coordinate, which is held inside an axis of this size.
fn linear_taps(coordinate: f64, size: usize) -> Taps {
    let coordinate = coordinate.clamp(0.0, (size - 1) as f64);
    vec![
        (coordinate as usize, 1.0 - coordinate.fract()),
        ((coordinate as usize + 1).min(size - 1), coordinate.fract()),
    ]
}

/// The ways in which the NPU samples a resized image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sampling {
    /// Repeats each pixel a whole number of times, where no rounding rule matters.
    Nearest,
    /// Bilinear, with the centres of pixels mapped.
    LinearHalfPixel,
    /// Bilinear, with the first and last pixels mapped to each other.
    LinearAlignCorners,
    /// Bilinear, with the first pixels mapped to each other.
    LinearAsymmetric,
}

impl Sampling {
    /// Every way, in the order of preference.
    pub const ALL: [Self; 4] = [
        Self::Nearest,
        Self::LinearHalfPixel,
        Self::LinearAlignCorners,
        Self::LinearAsymmetric,
    ];

    /// The taps of each position, when an axis goes from one size to another.
    pub fn taps(self, from: usize, to: usize) -> Option<Vec<Taps>> {
        let ratio = from as f64 / to as f64;
        let at = |position: usize| match self {
            Self::Nearest => to.is_multiple_of(from).then(|| vec![(position * from / to, 1.0)]),
            Self::LinearHalfPixel => Some(linear_taps((position as f64 + 0.5) * ratio - 0.5, from)),
            Self::LinearAlignCorners => Some(linear_taps(
                (position * (from - 1)) as f64 / (to - 1).max(1) as f64,
                from,
            )),
            Self::LinearAsymmetric => Some(linear_taps(position as f64 * ratio, from)),
        };
        (0..to).map(at).collect()
    }
}

/// Resizes a channels-last image with two spatial axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Resize {
    /// How the image is read.
    pub sampling: Sampling,
    /// The height of the result.
    pub height: usize,
    /// The width of the result.
    pub width: usize,
}

impl Operation for Resize {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs)?;
        Ok(TensorType::new(
            inputs[0].dtype,
            [inputs[0].shape[0], self.height, self.width, inputs[0].shape[3]],
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        Ok([1, 2].into_iter().fold(inputs[0].clone(), |x, axis| {
            let mut resized = x.ty().clone();
            resized.shape[axis] = output.shape[axis];
            let taps = self
                .sampling
                .taps(x.shape()[axis], output.shape[axis])
                .expect("the builder chose it by its taps");
            map_lines(&x, axis, &resized, |line| {
                taps.iter()
                    .map(|taps| taps.iter().map(|&(position, weight)| line[position] * weight).sum())
                    .collect()
            })
        }))
    }
}
