//! Mixed precision: finds few layers whose promotion to more bits meets an accuracy target, by simulation on the CPU.
//!
//! Noise from separate sources adds up, roughly. So the sensitivity of each is measured alone, the most sensitive are
//! promoted until a simulation of the whole graph meets the target, and then each that turns out to be spare is dropped.

use std::collections::{HashMap, HashSet};

use hexlift_diag::Result;
use hexlift_ir::{Graph, Value};
use hexlift_target::Soc;
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::{
    activations::MissingRange,
    assemble::Quantized,
    quantizer::{Chip, Overrides, Quantizer},
};
use crate::{
    accuracy::Noise,
    scheme::{Operand, Scheme},
};

/// A source of noise, and the width that would quiet it.
#[derive(Clone, Copy, PartialEq)]
enum Promotion {
    /// A group gets 16 bits.
    Activation(Value),
    Weights {
        layer: Value,
        bits: u8,
    },
}

/// Sensitivity is measured on as many samples as take about this many multiplications, and on one at least.
const RANKING_BUDGET: u64 = 400_000_000_000;

struct Search<'a> {
    quantizer: &'a Quantizer,
    chip: Chip,
    samples: &'a [Vec<Tensor>],
    /// The outputs in floats.
    expected: Vec<Vec<Tensor>>,
    target_db: f64,
}

impl Quantizer {
    /// Quantizes with as few promotions as give each float output a signal-to-noise ratio of `target_db` on these
    /// samples, in simulation. If that cannot be done, everything is promoted.
    pub fn quantize_to_target(&self, soc: &'static Soc, samples: &[Vec<Tensor>], target_db: f64) -> Result<Quantized> {
        let expected = run_all(self.graph(), &Scheme::default(), samples)?;
        let search = Search {
            quantizer: self,
            chip: self.chip(soc),
            samples,
            expected,
            target_db,
        };
        let promotions = search.run()?;

        let mut quantized = self.quantize_with(&search.overrides(&promotions), soc)?;
        let names: HashMap<Value, &str> = self.groups.activations().map(|(name, value)| (value, name)).collect();
        for promotion in promotions {
            quantized.promoted.push(match promotion {
                Promotion::Activation(value) => names[&value].to_owned(),
                Promotion::Weights { layer, .. } => format!("{}#weights", names[&layer]),
            });
        }
        Ok(quantized)
    }
}

impl Search<'_> {
    fn run(&self) -> Result<Vec<Promotion>> {
        let mut promotions = Vec::new();
        // 16-bit weights are slow, and are only considered when nothing else is left.
        for most_weight_bits in [8, self.chip.most_weight_bits] {
            if self.meets_target(&promotions)? {
                break;
            }
            let scheme = self.scheme(&promotions)?;
            let too_few = promotions.len();
            promotions.extend(self.most_sensitive_first(&scheme, self.candidates(&scheme, most_weight_bits))?);
            if self.meets_target(&promotions)? {
                promotions.truncate(self.shortest_prefix(&promotions, too_few)?);
                return self.without_spare(promotions);
            }
        }
        Ok(promotions)
    }

    /// Bisects for the fewest leading promotions that meet the target, which all of them do.
    fn shortest_prefix(&self, promotions: &[Promotion], mut too_few: usize) -> Result<usize> {
        let mut enough = promotions.len();
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            if self.meets_target(&promotions[..middle])? {
                enough = middle;
            } else {
                too_few = middle;
            }
        }
        Ok(enough)
    }

    /// Tries leaving out each promotion but the last, as far as the budget goes.
    fn without_spare(&self, mut promotions: Vec<Promotion>) -> Result<Vec<Promotion>> {
        let cost = self.quantizer.graph().multiplications() * self.samples.len() as u64;
        let affordable = (RANKING_BUDGET / cost.max(1)) as usize;
        for index in (0..promotions.len() - 1).rev().take(affordable) {
            let mut fewer = promotions.clone();
            fewer.remove(index);
            if self.meets_target(&fewer)? {
                promotions = fewer;
            }
        }
        Ok(promotions)
    }

    fn overrides(&self, promotions: &[Promotion]) -> Overrides {
        let mut overrides = self.quantizer.overrides.clone();
        for &promotion in promotions {
            match promotion {
                Promotion::Activation(representative) => {
                    overrides.activations.insert(representative, Some(16));
                }
                Promotion::Weights { layer, bits } => {
                    overrides.weights.insert(layer, bits);
                }
            }
        }
        overrides
    }

    fn scheme(&self, promotions: &[Promotion]) -> Result<Scheme> {
        Ok(self
            .quantizer
            .assign(&self.overrides(promotions), self.chip, MissingRange::Bounds)?
            .scheme)
    }

    fn meets_target(&self, promotions: &[Promotion]) -> Result<bool> {
        let actual = run_all(self.quantizer.graph(), &self.scheme(promotions)?, self.samples)?;
        Ok(self.worst_noise(&actual, &self.expected).db() >= self.target_db)
    }

    fn worst_noise(&self, actual: &[Vec<Tensor>], expected: &[Vec<Tensor>]) -> Noise {
        Noise::of_worst_output(self.quantizer.setup.output_parts(), actual, expected)
    }

    /// What is neither imported nor set by name, and can have more bits.
    fn candidates(&self, scheme: &Scheme, most_weight_bits: u8) -> Vec<Promotion> {
        let Quantizer { groups, overrides, .. } = self.quantizer;
        let g = self.quantizer.graph();
        let mut candidates = Vec::new();
        for (_, value) in groups.representatives() {
            let is_narrow = scheme.encodings.get(&value).is_some_and(|encoding| encoding.bits == 8);
            if is_narrow && !self.quantizer.is_imported(value) && !overrides.activations.contains_key(&value) {
                candidates.push(Promotion::Activation(value));
            }
        }
        for (_, layer) in groups.activations() {
            let is_narrow = scheme
                .weights(g, layer)
                .is_some_and(|weights| weights.bits() < most_weight_bits);
            if is_narrow && g.quant_params(g.operands(layer)[1]).is_none() && !overrides.weights.contains_key(&layer) {
                candidates.push(Promotion::Weights {
                    layer,
                    bits: most_weight_bits,
                });
            }
        }
        candidates
    }

    fn most_sensitive_first(&self, scheme: &Scheme, candidates: Vec<Promotion>) -> Result<Vec<Promotion>> {
        let g = self.quantizer.graph();
        let affordable = RANKING_BUDGET / (g.multiplications() * candidates.len() as u64 / 2).max(1);
        let mut sensitivities = vec![0.0; candidates.len()];
        for inputs in self.samples.iter().take(affordable.max(1) as usize) {
            let mut floats = HashMap::new();
            let expected = [g.run_with(inputs, |value, operands| {
                let result = g.compute(value, &operands)?;
                floats.insert(value, result.clone());
                Ok(result)
            })?];
            let measure = |&candidate: &Promotion| {
                let actual = with_one_source(g, scheme, candidate, inputs, &floats)?;
                Ok(self.worst_noise(&[actual], &expected))
            };
            let noises: Vec<Noise> = candidates.par_iter().map(measure).collect::<Result<_>>()?;
            for (sensitivity, noise) in sensitivities.iter_mut().zip(noises) {
                *sensitivity += noise.fraction().powi(2);
            }
        }
        let mut ranked: Vec<_> = sensitivities.into_iter().zip(candidates).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(ranked.into_iter().map(|(_, candidate)| candidate).collect())
    }
}

fn run_all(g: &Graph, scheme: &Scheme, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
    samples.par_iter().map(|inputs| scheme.run(g, inputs)).collect()
}

/// The outputs with only one thing quantized. What does not depend on it is taken from `floats`.
fn with_one_source(
    g: &Graph,
    scheme: &Scheme,
    source: Promotion,
    inputs: &[Tensor],
    floats: &HashMap<Value, Tensor>,
) -> Result<Vec<Tensor>> {
    let mut changed = HashSet::new();
    g.run_with(inputs, |value, mut operands| {
        let result = match source {
            Promotion::Activation(representative) if representative == value => {
                scheme.encodings[&value].fake_quant(&floats[&value])
            }
            Promotion::Weights { layer, .. } if layer == value => {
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
