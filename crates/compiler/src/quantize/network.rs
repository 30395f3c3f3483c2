//! Calibrates and quantizes a [`Network`].

use std::collections::{BTreeMap, HashSet};

use hexlift_diag::{Code, Error, Result};
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::{
    Chip, Precision, QuantizeSettings, Quantizer,
    compensate::Moments,
    layer::scales_for,
    observe::{Detail, Observations},
    ties::Ties,
};
use crate::{
    Network, Parameters, Program, Scale,
    cpu::{in_parallel, thread_count},
    graph::Value,
    network::Weights,
};

impl Network<'_> {
    /// Runs `count` samples in floats, and hands each one's outputs to `keep`, in order. Returns the parameters with
    /// an encoding for every tensor and with the weights rounded, each so as to make up for the errors of the others.
    pub fn calibrate(
        self,
        soc: &Soc,
        count: usize,
        load: impl Fn(usize) -> Result<Vec<Tensor>> + Sync,
        mut keep: impl FnMut(Vec<Tensor>),
    ) -> Result<Parameters> {
        let (mut parameters, layers) = (self.parameters.clone(), self.unrounded.clone());
        let mut quantizer = self.into_quantizer();
        let g = &quantizer.program.graph;
        let sources = layers.iter().map(|(_, layer)| g.operands(*layer)[0]);
        let mut moments: BTreeMap<Value, Moments> = sources.map(|it| (it, Moments::new(g.ty(it).shape[3]))).collect();
        let (watched, mut observations) = (Vec::from_iter(moments.keys().copied()), Observations::default());
        for batch in Vec::from_iter(0..count).chunks(2 * thread_count()) {
            let mut inputs = vec![Vec::new(); watched.len()];
            let observe = |&index: &usize| Observations::watching(g, &load(index)?, &Detail::default(), &watched);
            for sample in in_parallel(batch, observe) {
                let (seen, mut tensors) = sample?;
                observations.add(seen);
                keep(tensors.split_off(watched.len()));
                inputs.iter_mut().zip(tensors).for_each(|(all, tensor)| all.push(tensor));
            }
            Moments::add_all(moments.values_mut().zip(inputs));
        }
        quantizer.observations = observations;

        let (g, held) = (&quantizer.program.graph, quantizer.activations(&quantizer.by_name, Chip::of(soc))?.held);
        let named = quantizer.ties.names.iter().filter(|(_, value)| !g.labels(*value).is_empty());
        parameters.scales.extend(named.map(|(name, value)| (name.clone(), Scale::of(held[value]))));
        for (source, moments) in moments {
            let factors = moments.factor();
            for (name, layer) in layers.iter().filter(|(_, layer)| g.operands(*layer)[0] == source) {
                let Some((weights, bias)) = parameters.layers.get_mut(name) else { continue };
                let Weights::Floats { values, bits } = weights else { continue };
                let scales = scales_for(values, &bias.floats(), *bits, (held[&source], held[layer].with_bits(16)));
                *weights = Weights::Rounded(factors.round(values, *bits, scales));
            }
        }
        Ok(parameters)
    }

    /// The graph in fixed point, with quantized inputs and outputs. The parameters must be calibrated.
    pub fn quantize(self, soc: &Soc) -> Result<Program> {
        let quantized = self.into_quantizer().quantize(soc)?;
        match quantized.findings.into_iter().find(|finding| finding.code == Code::CalibrationMissing) {
            Some(finding) => Err(Error::internal(format!("{}: {}", finding.message, finding.evidence.join(", ")))),
            None => Ok(quantized.program),
        }
    }

    fn into_quantizer(self) -> Quantizer {
        let ties = Ties::of(&self.graph, &HashSet::new());
        let leaders = ties.names.iter().filter(|(_, value)| ties.leader(*value) == Some(*value));
        let chosen = leaders.filter_map(|(name, value)| Some((*value, Some(self.parameters.scale(name)?.fixed()))));
        Quantizer {
            chosen: chosen.collect(),
            program: Program::of_graph(self.graph),
            settings: QuantizeSettings { quantized_io: true, ..QuantizeSettings::default() },
            roles: self.roles,
            output_parts: Vec::new(),
            ties,
            joins: Default::default(),
            observations: Observations::default(),
            default_bits: Precision::W8A16.bits(),
            chosen_weights: Default::default(),
            rounded: self.rounded,
            by_name: Default::default(),
        }
    }
}
