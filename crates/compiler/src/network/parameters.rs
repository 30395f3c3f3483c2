//! What the graphs of one network have in common: weights and encodings, by name.

use std::collections::BTreeMap;

use hexlift_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::{
    encoding::{Fixed, Range},
    quantize::Stored,
};

/// How the real numbers of a tensor are held as integers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    bits: u8,
    step: f32,
    zero_point: i32,
}

impl Scale {
    /// The finest that reaches from `low` to `high`, with 8 or 16 bits.
    pub fn between(low: f32, high: f32, bits: u8) -> Self {
        Self::of(Fixed::covering(Range::new(low, high), bits))
    }

    /// The same with zero in the middle.
    pub fn symmetric(magnitude: f32, bits: u8) -> Self {
        Self::of(Fixed::symmetric(Range::new(-magnitude, magnitude), bits))
    }

    /// The nearest numbers that it can hold.
    pub fn round(self, values: &Tensor) -> Tensor {
        self.fixed().round(values)
    }

    /// The integers for those numbers.
    pub fn steps(self, values: &Tensor) -> Tensor {
        Stored::whole(values, self.fixed()).steps
    }

    pub(crate) fn of(fixed: Fixed) -> Self {
        Self { bits: fixed.bits, step: fixed.scale(), zero_point: fixed.zero_point }
    }

    pub(crate) fn fixed(self) -> Fixed {
        Fixed::new(self.bits, self.step, self.zero_point)
    }
}

#[derive(Clone)]
pub(crate) enum Weights {
    Floats { values: Tensor, bits: u8 },
    Rounded(Stored),
}

/// Weights and encodings by name.
#[derive(Clone, Default)]
pub struct Parameters {
    /// Each with its bias.
    pub(crate) layers: BTreeMap<String, (Weights, Tensor)>,
    pub(crate) scales: BTreeMap<String, Scale>,
}

impl Parameters {
    /// Adds `weights[inputs, outputs]`, which calibration will round to 4 or 8 bits.
    pub fn add_layer(&mut self, name: &str, weights: &Tensor, bias: Vec<f32>, bits: u8) {
        let (values, outputs) = (weights.packed().reshape(&[&[1, 1], weights.shape()].concat()), weights.shape()[1]);
        let bias = Tensor::from_vec(&[outputs], bias);
        self.layers.insert(name.to_owned(), (Weights::Floats { values, bits }, bias));
    }

    /// Adds a table of [`Scale::steps`].
    pub fn add_table(&mut self, name: &str, steps: Tensor, scale: Scale) {
        let stored = Stored::of_steps(steps, scale.bits, vec![scale.step], scale.zero_point);
        self.layers.insert(name.to_owned(), (Weights::Rounded(stored), Tensor::scalar(DType::Float32, 0.0)));
        self.set_scale(name, scale);
    }

    /// That of a named tensor.
    pub fn scale(&self, name: &str) -> Option<Scale> {
        self.scales.get(name).copied()
    }

    /// Calibration leaves it as it is.
    pub fn set_scale(&mut self, name: &str, scale: Scale) {
        self.scales.insert(name.to_owned(), scale);
    }

    /// Takes over all of another set.
    pub fn extend(&mut self, other: Self) {
        self.layers.extend(other.layers);
        self.scales.extend(other.scales);
    }
}
