//! Convolutions. The operands are a channels-last image, `weights[kernel.., inputs per group, outputs]` and a bias.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, Window, WindowAxis, ensure_floats};
use crate::{ensure, error::Result};

/// A convolution of a channels-last image with `weights[kernel.., inputs per group, outputs]`, plus a bias.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// How the kernel slides over the image.
    pub window: Window,
    /// The number of groups of channels.
    pub groups: usize,
}

impl Conv {
    /// A convolution with a kernel of one, over this many axes.
    pub fn pointwise(axes: usize) -> Self {
        Self {
            window: Window(vec![WindowAxis::POINT; axes]),
            groups: 1,
        }
    }
}

/// The transpose of a convolution, with operands like those of [`Conv`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvTranspose {
    /// The window of the convolution that is transposed.
    pub window: Window,
    /// The number of groups of channels.
    pub groups: usize,
    /// How much each spatial axis of the result is lengthened at its end.
    pub extra: Vec<usize>,
}

impl ConvTranspose {
    /// Whether the NPU's own operator gets it right.
    pub fn is_native(&self) -> bool {
        let is_plain = self
            .window
            .0
            .iter()
            .zip(&self.extra)
            .all(|(axis, &extra)| axis.dilation == 1 && extra == 0);
        is_plain && self.window.0.len() <= 2
    }
}

/// Checks the weights against the image, and returns the number of output channels.
fn output_channels(inputs: &[&TensorType], window: &Window, groups: usize) -> Result<usize> {
    ensure_floats(inputs)?;
    let channels = inputs[0].shape[inputs[0].rank() - 1];
    let outputs = inputs[1].shape[inputs[1].rank() - 1];
    let divides = groups > 0 && channels.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    let fits = divides && inputs[1].shape == [window.kernel(), vec![channels / groups, outputs]].concat();
    ensure!(
        fits && channels > 0,
        "the weights do not fit {channels} input channels in {groups} group(s)"
    );
    ensure!(
        inputs[2].shape == [outputs],
        "the bias {} does not fit {outputs} output channels",
        inputs[2]
    );
    Ok(outputs)
}

/// The sums of a convolution, in either direction.
struct Sums {
    image: Vec<f64>,
    weights: Vec<f64>,
    sums: Vec<f64>,
    group_inputs: usize,
    groups: usize,
    outputs: usize,
}

impl Sums {
    fn new(inputs: &[&Tensor], groups: usize, output: &TensorType) -> Self {
        let &[.., group_inputs, outputs] = inputs[1].shape() else {
            unreachable!("the weights were checked")
        };
        let sums = inputs[2].broadcast(&output.shape).to_f64();
        Self {
            image: inputs[0].to_f64(),
            weights: inputs[1].to_f64(),
            sums,
            group_inputs,
            groups,
            outputs,
        }
    }

    fn add(&mut self, from_pixel: usize, tap: usize, to_pixel: usize) {
        for output in 0..self.outputs {
            let first_input = (from_pixel * self.groups + output / (self.outputs / self.groups)) * self.group_inputs;
            for input in 0..self.group_inputs {
                let weight = self.weights[(tap * self.group_inputs + input) * self.outputs + output];
                self.sums[to_pixel * self.outputs + output] += self.image[first_input + input] * weight;
            }
        }
    }
}

impl Operation for Conv {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let channels = output_channels(inputs, &self.window, self.groups)?;
        Ok(TensorType::new(
            inputs[0].dtype,
            self.window.output_shape(&inputs[0].shape, channels)?,
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let mut sums = Sums::new(inputs, self.groups, output);
        self.window
            .for_each_tap(&output.shape, inputs[0].shape(), |place, tap, pixel| {
                sums.add(pixel, tap, place)
            });
        Ok(Tensor::from_reals(output.dtype, &output.shape, sums.sums))
    }
}

impl Operation for ConvTranspose {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let mut output = inputs[0].clone();
        *output.shape.last_mut().expect("an image has channels") = output_channels(inputs, &self.window, self.groups)?;
        for ((size, axis), extra) in output.shape[1..].iter_mut().zip(&self.window.0).zip(&self.extra) {
            let full = size.saturating_sub(1) * axis.stride + axis.receptive_field() + extra;
            ensure!(
                *size > 0 && full > axis.before + axis.after,
                "its padding leaves nothing of the output"
            );
            *size = full - axis.before - axis.after;
        }
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let mut sums = Sums::new(inputs, self.groups, output);
        self.window
            .for_each_tap(inputs[0].shape(), &output.shape, |place, tap, pixel| {
                sums.add(place, tap, pixel)
            });
        Ok(Tensor::from_reals(output.dtype, &output.shape, sums.sums))
    }
}
