//! Orders the mixed precisions between two uniform ones, from the fastest to the most accurate.
//!
//! Noise from separate sources adds up, roughly, and so does time. So each step gives more bits to the source that
//! loses the most noise for the time that it adds. Both are only models: a caller weighs the rungs for real.

use std::collections::HashMap;

use hexlift_diag::Result;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::{
    activations::MissingRange,
    assemble::Quantized,
    cost::{CostModel, Widths},
    quantizer::{Overrides, Quantizer},
    sensitivity::NoiseSource,
};
use crate::{precision::Precision, program::Program};

/// Bisecting this many rungs takes five trials.
const MOST_RUNGS: usize = 32;

/// A width for each activation and each layer's weights.
#[derive(Clone)]
pub struct Rung(Overrides);

/// A source with more bits.
#[derive(Clone, Copy)]
struct Step {
    source: NoiseSource,
    /// `None` is fp16.
    bits: Option<u8>,
}

/// The greedy ascent.
struct Climb {
    cost: CostModel,
    widths: Widths,
    /// The noise of each source at the bottom.
    sensitivities: HashMap<NoiseSource, f64>,
    sources: Vec<NoiseSource>,
    bottom: Widths,
    top: Precision,
}

impl Quantizer {
    /// The widths that the settings ask for.
    pub fn usual_rung(&self) -> Rung {
        Rung(self.overrides.clone())
    }

    /// The program with a rung's widths.
    pub fn program_at(&self, rung: &Rung, soc: &'static Soc) -> Result<Program> {
        let assignment = self.assign(&rung.0, self.chip(soc), MissingRange::Bounds)?;
        Ok(self.program_for(soc, assignment.scheme))
    }

    /// Quantizes with a rung's widths.
    pub fn quantize_at(&self, rung: &Rung, soc: &'static Soc) -> Result<Quantized> {
        self.quantize_with(&rung.0, soc)
    }

    /// The rungs from `bottom`, which is in fixed point, up to `top`, about evenly spaced in time. Sensitivity is
    /// measured on as many of the samples as take about `multiplications`, and on one at least.
    pub fn ladder(
        &self,
        soc: &'static Soc,
        [bottom, top]: [Precision; 2],
        samples: &[Vec<Tensor>],
        multiplications: u64,
    ) -> Result<Vec<Rung>> {
        let chip = self.chip(soc);
        let Rung(lowest) = self.uniform_rung(bottom);
        let scheme = self.assign(&lowest, chip, MissingRange::Bounds)?.scheme;
        let sources = match top.bits() {
            Some(bits) => self.sources_below(&scheme, bits.activations, bits.weights.min(chip.most_weight_bits)),
            None => self.sources_below(&scheme, u8::MAX, u8::MAX),
        };
        let count = self.affordable_for_ranking(sources.len(), multiplications);
        let sensitivities = self.sensitivities(&scheme, &sources, &samples[..count.clamp(1, samples.len())])?;

        let widths = Widths::of(self.graph(), &self.groups, &scheme);
        let mut climb = Climb {
            cost: CostModel::new(self.graph(), &self.groups),
            bottom: widths.clone(),
            widths,
            sensitivities: sources.iter().copied().zip(sensitivities).collect(),
            sources,
            top,
        };
        let mut steps = Vec::new();
        while let Some((step, added_us)) = climb.best_step() {
            climb.widths.set(step.source, step.bits);
            steps.push((step, added_us));
        }
        Ok(rungs(lowest, &steps))
    }

    /// One precision in fixed point for all that is free to change. The joins before an output keep the bits that they need.
    pub fn uniform_rung(&self, precision: Precision) -> Rung {
        let bits = precision.bits().expect("it is in fixed point");
        let mut overrides = self.overrides.clone();
        for (_, value) in self.groups.representatives() {
            let width = if self.joins.widened.contains(&value) {
                16
            } else {
                bits.activations
            };
            overrides.activations.entry(value).or_insert(Some(width));
        }
        for (_, layer) in self.groups.activations() {
            overrides.weights.entry(layer).or_insert(bits.weights);
        }
        Rung(overrides)
    }
}

/// Takes the steps in turn, each of which comes with the time that it adds. A rung is left where the next step would
/// pass a mark, so it has every step that is free.
fn rungs(mut overrides: Overrides, steps: &[(Step, f64)]) -> Vec<Rung> {
    let spacing = steps.iter().map(|(_, added_us)| added_us).sum::<f64>() / (MOST_RUNGS - 1) as f64;
    let mut rungs = Vec::new();
    let mut us = 0.0;
    let mut mark = 0.0;
    for &(Step { source, bits }, added_us) in steps {
        us += added_us;
        if us > mark && spacing > 0.0 {
            rungs.push(Rung(overrides.clone()));
            mark = ((us / spacing).floor() + 1.0) * spacing;
        }
        match (source, bits) {
            (NoiseSource::Activation(value), _) => drop(overrides.activations.insert(value, bits)),
            (NoiseSource::Weights(layer), Some(bits)) => drop(overrides.weights.insert(layer, bits)),
            (NoiseSource::Weights(_), None) => unreachable!("weights follow their layer into fp16"),
        }
    }
    rungs.push(Rung(overrides));
    rungs
}

impl Climb {
    /// The step that removes the most noise for its time, and that time.
    fn best_step(&mut self) -> Option<(Step, f64)> {
        let mut best: Option<(f64, Step, f64)> = None;
        for index in 0..self.sources.len() {
            let source = self.sources[index];
            let before = self.widths.get(source);
            let Some(bits) = self.next_width(source, before) else {
                continue;
            };
            let noise = self.noise_around(source);
            let us = self.cost.us_around(source, &self.widths);
            self.widths.set(source, bits);
            let removed = noise - self.noise_around(source);
            let added_us = self.cost.us_around(source, &self.widths) - us;
            self.widths.set(source, before);

            let merit = if added_us <= 0.0 {
                f64::INFINITY
            } else {
                removed / added_us
            };
            if best.is_none_or(|(most, ..)| merit > most) {
                best = Some((merit, Step { source, bits }, added_us));
            }
        }
        best.map(|(_, step, added_us)| (step, added_us))
    }

    /// The width after this one, unless the top is reached.
    fn next_width(&self, source: NoiseSource, bits: Option<u8>) -> Option<Option<u8>> {
        let bits = bits?;
        match (source, self.top.bits()) {
            (NoiseSource::Activation(_), None) => Some(None),
            (NoiseSource::Weights(_), None) => None,
            (NoiseSource::Activation(_), Some(top)) => (bits < top.activations).then_some(Some(2 * bits)),
            (NoiseSource::Weights(_), Some(top)) => (bits < top.weights).then_some(Some(2 * bits)),
        }
    }

    /// The noise of a source, and of the weights that go into fp16 with it.
    fn noise_around(&self, source: NoiseSource) -> f64 {
        let mut noise = 0.0;
        if let NoiseSource::Activation(_) = source {
            noise += self.noise(source);
        }
        for layer in self.cost.operators_at(source) {
            if !self.cost.is_in_fp16(layer, &self.widths) {
                noise += self.noise(NoiseSource::Weights(layer));
            }
        }
        noise
    }

    /// Each bit takes three quarters off the power of the noise.
    fn noise(&self, source: NoiseSource) -> f64 {
        let Some(sensitivity) = self.sensitivities.get(&source) else {
            return 0.0;
        };
        match (self.bottom.get(source), self.widths.get(source)) {
            // An infinite sensitivity has to stay comparable.
            (Some(measured), Some(bits)) => sensitivity.min(1e12) * 0.25_f64.powi((bits - measured).into()),
            _ => 0.0,
        }
    }
}
