//! Softmax and the normalizations.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, Real, ensure_floats, map_lines};
use crate::{ensure, error::Result};

/// The softmax along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Softmax {
    /// The axis whose probabilities add up to one.
    pub axis: usize,
    /// Whether it gives the logarithms of the probabilities.
    pub log: bool,
}

impl Operation for Softmax {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs).map(|()| inputs[0].clone())
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        Ok(map_lines(inputs[0], self.axis, output, |line| {
            let largest = line.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let log_sum = line.iter().map(|x| (x - largest).exp()).sum::<f64>().ln();
            line.iter()
                .map(|x| x - largest - log_sum)
                .map(|x| if self.log { x } else { x.exp() })
                .collect()
        }))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(vec![&mut self.axis])
    }
}

/// The statistics that a [`Normalize`] uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Norm {
    /// Subtracts the mean, and divides by the deviation.
    Layer,
    /// Divides by the root of the mean square.
    Rms,
}

impl Norm {
    fn standardize(self, values: &[f64], epsilon: Real) -> Vec<f64> {
        let count = values.len() as f64;
        let centre = if self == Self::Layer {
            values.iter().sum::<f64>() / count
        } else {
            0.0
        };
        let variance = values.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / count;
        values
            .iter()
            .map(|x| (x - centre) / (variance + f64::from(epsilon.0)).sqrt())
            .collect()
    }
}

/// Normalizes along one axis. The second and third operands are a constant scale and bias, laid along that axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Normalize {
    /// LayerNorm or RMSNorm.
    pub norm: Norm,
    /// The axis over which the statistics are taken.
    pub axis: usize,
    /// What is added to the variance.
    pub epsilon: Real,
}

impl Operation for Normalize {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs)?;
        let mut along_axis = vec![1; inputs[0].rank()];
        along_axis[self.axis] = inputs[0].shape[self.axis];
        ensure!(
            inputs[1..].iter().all(|operand| operand.shape == along_axis),
            "the scale or bias does not fit {}",
            inputs[0]
        );
        Ok(inputs[0].clone())
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let scale = inputs[1].to_f64();
        let bias = inputs[2].to_f64();
        Ok(map_lines(inputs[0], self.axis, output, |line| {
            self.norm
                .standardize(line, self.epsilon)
                .iter()
                .enumerate()
                .map(|(i, x)| x * scale[i] + bias[i])
                .collect()
        }))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(vec![&mut self.axis])
    }
}

/// Normalizes each group of channels of each channels-last image, then applies a scale and bias for each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupNorm {
    /// The number of groups of neighbouring channels.
    pub groups: usize,
    /// What is added to the variance.
    pub epsilon: Real,
}

impl Operation for GroupNorm {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_floats(inputs)?;
        let x = inputs[0];
        let channels = x.shape[x.rank() - 1];
        ensure!(
            self.groups > 0 && channels.is_multiple_of(self.groups),
            "{channels} channels do not make {} groups",
            self.groups
        );
        ensure!(
            inputs[1..].iter().all(|operand| operand.shape == [channels]),
            "the scale or bias does not fit {channels} channels"
        );
        Ok(x.clone())
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let scale = inputs[1].to_f64();
        let bias = inputs[2].to_f64();
        let batch = output.shape[0];
        let channels = scale.len();
        let pixels = output.elements() / batch / channels;
        let planes = inputs[0]
            .reshape(&[batch, pixels, channels])
            .permute(&[0, 2, 1])
            .to_f64();
        let groups = planes.chunks(pixels * channels / self.groups);
        let standard = groups.flat_map(|group| Norm::Layer.standardize(group, self.epsilon));
        let values = standard
            .enumerate()
            .map(|(i, x)| x * scale[i / pixels % channels] + bias[i / pixels % channels]);
        Ok(Tensor::from_reals(output.dtype, &[batch, channels, pixels], values)
            .permute(&[0, 2, 1])
            .reshape(&output.shape))
    }
}
