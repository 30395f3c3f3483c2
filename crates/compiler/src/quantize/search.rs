//! Mixed precision: finds few layers whose raising meets an accuracy target, by simulation on the CPU.
//!
//! Noise from separate sources adds up, roughly. So each source is measured alone, the loudest are raised until a
//! simulation of the whole graph meets the target, and then each that turns out to be spare is lowered again.

use std::collections::{HashMap, HashSet};

use hexlift_diag::Result;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::{Chip, Operand, Overrides, Quantized, Quantizer, Scheme};
use crate::{
    Noise,
    cpu::in_parallel,
    graph::{Graph, Value},
    ops::Op,
};

/// A source of noise, and the bits that would quiet it.
#[derive(Clone, Copy, PartialEq)]
enum Raise {
    Activation(Value),
    Weights(Value, u8),
}

/// The ranking is measured on as many samples as take about this many multiplications, and on one at least.
const RANKING_BUDGET: u64 = 400_000_000_000;

impl Quantizer {
    /// Quantizes with as few layers raised as give each float output a signal-to-noise ratio of `target_db` on these
    /// samples, in simulation. If that cannot be done, all are raised.
    pub fn quantize_to_target(&self, soc: &Soc, samples: &[Vec<Tensor>], target_db: f64) -> Result<Quantized> {
        let (g, chip) = (&self.program.graph, Chip::of(soc));
        let run_all = |scheme: &Scheme| -> Result<Vec<_>> {
            in_parallel(samples, |inputs| g.run_with(inputs, |value, operands| scheme.simulate(g, value, operands)))
                .into_iter()
                .collect()
        };
        let expected = run_all(&Scheme::default())?;
        let meets = |raises: &[Raise]| -> Result<bool> {
            let actual = run_all(&self.apply(&self.raised(raises), chip)?.program.scheme)?;
            Ok(Noise::of_worst_output(&self.output_parts, &actual, &expected).db() >= target_db)
        };
        // 16-bit weights are slow, and are only considered when nothing else is left.
        let mut raises = Vec::new();
        for most_weight_bits in [8, chip.most_weight_bits] {
            if meets(&raises)? {
                break;
            }
            let scheme = self.apply(&self.raised(&raises), chip)?.program.scheme;
            let (settled, sources) = (raises.len(), self.sources(&scheme, most_weight_bits));
            raises.extend(self.loudest_first(&scheme, sources, samples)?);
            if !meets(&raises)? {
                continue;
            }
            let (mut too_few, mut enough) = (settled, raises.len());
            while enough - too_few > 1 {
                let middle = too_few.midpoint(enough);
                if meets(&raises[..middle])? { enough = middle } else { too_few = middle }
            }
            raises.truncate(enough);
            let affordable = (RANKING_BUDGET / (g.multiplications() * samples.len() as u64).max(1)) as usize;
            for index in (0..enough - 1).rev().take(affordable) {
                let fewer = [&raises[..index], &raises[index + 1..]].concat();
                raises = if meets(&fewer)? { fewer } else { raises };
            }
            break;
        }
        let mut quantized = self.apply(&self.raised(&raises), chip)?;
        let names: HashMap<Value, &str> = self.ties.values().map(|(name, value)| (value, name)).collect();
        let name = |raise: &Raise| match raise {
            Raise::Activation(value) => names[value].to_owned(),
            Raise::Weights(layer, _) => super::weights_name(names[layer]),
        };
        quantized.raised = raises.iter().map(name).collect();
        Ok(quantized)
    }

    fn raised(&self, raises: &[Raise]) -> Overrides {
        let mut overrides = self.by_name.clone();
        for &raise in raises {
            match raise {
                Raise::Activation(leader) => _ = overrides.activations.insert(leader, Some(16)),
                Raise::Weights(layer, bits) => _ = overrides.weights.insert(layer, bits),
            }
        }
        overrides
    }

    /// What is neither given nor set by name, and can have more bits.
    fn sources(&self, scheme: &Scheme, most_weight_bits: u8) -> Vec<Raise> {
        let g = &self.program.graph;
        let is_free =
            |it: &Value| !matches!(g.op(*it), Some(Op::Quantize(_))) && !self.by_name.activations.contains_key(it);
        let narrow =
            self.ties.leaders().map(|(_, it)| it).filter(|it| scheme.held.get(it).is_some_and(|it| it.bits == 8));
        let weights = |(_, layer): (&str, Value)| {
            let kernel = scheme.kernels.get(&layer).filter(|_| g.op(layer).is_some_and(Op::has_weights))?;
            let Operand::Constant(stored) = &kernel.operands[1] else { return None };
            let is_free = g.grid(g.operands(layer)[1]).is_none() && !self.by_name.weights.contains_key(&layer);
            (is_free && stored.bits < most_weight_bits).then_some(Raise::Weights(layer, most_weight_bits))
        };
        narrow.filter(is_free).map(Raise::Activation).chain(self.ties.values().filter_map(weights)).collect()
    }

    fn loudest_first(&self, scheme: &Scheme, sources: Vec<Raise>, samples: &[Vec<Tensor>]) -> Result<Vec<Raise>> {
        let g = &self.program.graph;
        let affordable = RANKING_BUDGET / (g.multiplications() * sources.len() as u64 / 2).max(1);
        let mut noises = vec![0.0; sources.len()];
        for inputs in samples.iter().take(affordable.max(1) as usize) {
            let mut floats = HashMap::new();
            let expected = g.run_with(inputs, |value, operands| {
                g.compute(value, &operands).inspect(|it| _ = floats.insert(value, it.clone()))
            })?;
            let alone = |source: &Raise| with_one_source(g, scheme, *source, inputs, &floats);
            for (noise, actual) in noises.iter_mut().zip(in_parallel(&sources, alone)) {
                let worst = Noise::of_worst_output(&self.output_parts, &[actual?], std::slice::from_ref(&expected));
                *noise += worst.fraction().powi(2);
            }
        }
        let mut ranked: Vec<_> = noises.into_iter().zip(sources).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(ranked.into_iter().map(|(_, source)| source).collect())
    }
}

/// The outputs with only one thing rounded. What does not depend on it is taken from `floats`.
fn with_one_source(
    g: &Graph,
    scheme: &Scheme,
    source: Raise,
    inputs: &[Tensor],
    floats: &HashMap<Value, Tensor>,
) -> Result<Vec<Tensor>> {
    let mut changed = HashSet::new();
    g.run_with(inputs, |value, mut operands| {
        let result = match source {
            Raise::Activation(leader) if leader == value => scheme.held[&value].round(&floats[&value]),
            Raise::Weights(layer, _) if layer == value => {
                for (tensor, operand) in operands.iter_mut().zip(&scheme.kernels[&value].operands) {
                    if let Operand::Constant(stored) = operand {
                        *tensor = stored.reals().clone();
                    }
                }
                g.compute(value, &operands)?
            }
            _ if g.operands(value).iter().any(|it| changed.contains(it)) => g.compute(value, &operands)?,
            _ => return Ok(floats[&value].clone()),
        };
        changed.insert(value);
        Ok(result)
    })
}
