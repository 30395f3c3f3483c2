//! What the graphs of one part have in common: weights and encodings, under names that depend on no shape.

use std::{collections::BTreeMap, sync::Arc};

use hexlift_tensor::{Encoding, QuantizedTensor, Tensor};

#[derive(Clone, Default)]
pub(super) struct Parameters {
    pub layers: BTreeMap<String, Layer>,
    /// The encodings of activations. Calibration keeps those that are here already.
    pub encodings: BTreeMap<String, Encoding>,
}

/// A linear layer, as a pointwise convolution.
#[derive(Clone)]
pub(super) struct Layer {
    pub weights: Weights,
    pub bias: Tensor,
}

/// A tensor of shape `[1, 1, inputs, outputs]`.
#[derive(Clone)]
pub(super) enum Weights {
    /// Calibration will quantize them to this width.
    Float {
        values: Tensor,
        bits: u8,
    },
    Quantized(Arc<QuantizedTensor>),
}

impl Parameters {
    pub fn extend(&mut self, other: Self) {
        self.layers.extend(other.layers);
        self.encodings.extend(other.encodings);
    }
}
