//! Mixed precision: finds few layers whose promotion to more bits meets an accuracy target, by simulation on the CPU.
//!
//! Noise from separate sources adds up, roughly. So the sensitivity of each is measured alone, the most sensitive are
//! promoted until a simulation of the whole graph meets the target, and then each that turns out to be spare is dropped.

use std::collections::HashMap;

use hexlift_diag::Result;
use hexlift_ir::{Graph, Value};
use hexlift_target::Soc;
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::{
    activations::MissingRange,
    assemble::Quantized,
    quantizer::{Chip, Overrides, Quantizer},
    sensitivity::NoiseSource,
};
use crate::scheme::Scheme;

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
            promotions.extend(self.most_sensitive_first(&scheme, most_weight_bits)?);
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
        Ok(self
            .quantizer
            .setup
            .worst_noise(self.samples, &actual, &self.expected)
            .db()
            >= self.target_db)
    }

    /// The promotions of all that has fewer bits than it could.
    fn most_sensitive_first(&self, scheme: &Scheme, most_weight_bits: u8) -> Result<Vec<Promotion>> {
        let sources = self.quantizer.sources_below(scheme, 16, most_weight_bits);
        let affordable = self.quantizer.affordable_for_ranking(sources.len(), RANKING_BUDGET);
        let samples = &self.samples[..affordable.clamp(1, self.samples.len())];
        let sensitivities = self.quantizer.sensitivities(scheme, &sources, samples)?;
        let mut ranked: Vec<_> = sensitivities.into_iter().zip(sources).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let promotion = |(_, source)| match source {
            NoiseSource::Activation(value) => Promotion::Activation(value),
            NoiseSource::Weights(layer) => Promotion::Weights {
                layer,
                bits: most_weight_bits,
            },
        };
        Ok(ranked.into_iter().map(promotion).collect())
    }
}

fn run_all(g: &Graph, scheme: &Scheme, samples: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
    samples.par_iter().map(|inputs| scheme.run(g, inputs)).collect()
}
