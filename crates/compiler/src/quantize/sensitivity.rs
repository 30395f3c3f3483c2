//! Measures how much of the outputs' noise each rounding causes by itself.

use std::collections::{HashMap, HashSet};

use hexlift_diag::Result;
use hexlift_ir::{Graph, Value};
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::quantizer::Quantizer;
use crate::{
    accuracy::Noise,
    scheme::{Operand, Scheme},
};

/// Something that is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum NoiseSource {
    /// A group of activations, by its representative.
    Activation(Value),
    /// The weights of a layer.
    Weights(Value),
}

impl Quantizer {
    /// The sources with fewer bits than these, whose widths are neither imported nor set by name.
    pub(super) fn sources_below(&self, scheme: &Scheme, activation_bits: u8, weight_bits: u8) -> Vec<NoiseSource> {
        let g = self.graph();
        let mut sources = Vec::new();
        for (_, value) in self.groups.representatives() {
            let is_narrow = scheme
                .encodings
                .get(&value)
                .is_some_and(|encoding| encoding.bits < activation_bits);
            if is_narrow && !self.is_imported(value) && !self.overrides.activations.contains_key(&value) {
                sources.push(NoiseSource::Activation(value));
            }
        }
        for (_, layer) in self.groups.activations() {
            let is_narrow = scheme
                .weights(g, layer)
                .is_some_and(|weights| weights.bits() < weight_bits);
            if is_narrow
                && g.quant_params(g.operands(layer)[1]).is_none()
                && !self.overrides.weights.contains_key(&layer)
            {
                sources.push(NoiseSource::Weights(layer));
            }
        }
        sources
    }

    /// How many samples [`Self::sensitivities`] can take for about this many multiplications.
    pub(super) fn affordable_for_ranking(&self, sources: usize, multiplications: u64) -> usize {
        // On average, half of the graph follows a source.
        (multiplications / (self.graph().multiplications() * sources as u64 / 2).max(1)) as usize
    }

    /// For each source, the power of its noise as a share of the signal's, summed over the samples.
    pub(super) fn sensitivities(
        &self,
        scheme: &Scheme,
        sources: &[NoiseSource],
        samples: &[Vec<Tensor>],
    ) -> Result<Vec<f64>> {
        let g = self.graph();
        let mut sensitivities = vec![0.0; sources.len()];
        for inputs in samples {
            let mut floats = HashMap::new();
            let expected = [g.run_with(inputs, |value, operands| {
                let result = g.compute(value, &operands)?;
                floats.insert(value, result.clone());
                Ok(result)
            })?];
            let measure = |&source: &NoiseSource| {
                let actual = with_one_source(g, scheme, source, inputs, &floats)?;
                Ok(self
                    .setup
                    .worst_noise(std::slice::from_ref(inputs), &[actual], &expected))
            };
            let noises: Vec<Noise> = sources.par_iter().map(measure).collect::<Result<_>>()?;
            for (sensitivity, noise) in sensitivities.iter_mut().zip(noises) {
                *sensitivity += noise.fraction().powi(2);
            }
        }
        Ok(sensitivities)
    }
}

/// The outputs with only one thing quantized. What does not depend on it is taken from `floats`.
fn with_one_source(
    g: &Graph,
    scheme: &Scheme,
    source: NoiseSource,
    inputs: &[Tensor],
    floats: &HashMap<Value, Tensor>,
) -> Result<Vec<Tensor>> {
    let mut changed = HashSet::new();
    g.run_with(inputs, |value, mut operands| {
        let result = match source {
            NoiseSource::Activation(representative) if representative == value => {
                scheme.encodings[&value].fake_quant(&floats[&value])
            }
            NoiseSource::Weights(layer) if layer == value => {
                for (tensor, operand) in operands.iter_mut().zip(&scheme.kernels[&value].operands) {
                    if let Operand::Constant(constant) = operand {
                        *tensor = constant.dequantized().clone();
                    }
                }
                g.compute(value, &operands)?
            }
            _ if g.operands(value).iter().any(|operand| changed.contains(operand)) => g.compute(value, &operands)?,
            _ => return Ok(floats[&value].clone()),
        };
        changed.insert(value);
        Ok(result)
    })
}
