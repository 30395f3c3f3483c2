//! Puts a scheme together for one chip and one choice of bits, with the record of it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use hexlift_diag::{Code, Finding, Result};

use super::{
    Chip, Kernel, Operand, Overrides, Precision, QuantizeSettings, Quantized, Quantizer, Scheme,
    activations::Activations, kernels, layer::Layer, weights_name,
};
use crate::{
    Encodings, Program,
    cpu::in_parallel,
    encoding::{Entry, Fixed},
    graph::Value,
    ops::Op,
};

impl Quantizer {
    pub(super) fn apply(&self, overrides: &Overrides, chip: Chip) -> Result<Quantized> {
        let g = &self.program.graph;
        let Activations { held, derived, unused } = self.activations(overrides, chip)?;
        let live: Vec<Value> = g.live().into_iter().map(|(value, _)| value).collect();
        let prepared = in_parallel(&live, |&value| self.kernel(value, &held, overrides, chip));

        // What was only derived is left out of the record, so that it is derived again for another chip.
        let left_out: HashSet<&str> = derived.iter().map(String::as_str).collect();
        let is_chosen =
            |(name, it): &(&str, Value)| !matches!(g.op(*it), Some(Op::Quantize(_))) && !left_out.contains(name);
        let entry = |(name, value): (&str, Value)| {
            let encoding = held.get(&value).or(unused.get(&value));
            Entry { name: name.to_owned(), encoding: encoding.map(|&it| it.into()) }
        };
        let mut chosen: Vec<Entry> = self.ties.leaders().filter(is_chosen).map(entry).collect();
        let names: HashMap<Value, &str> = self.ties.values().map(|(name, value)| (value, name)).collect();
        let (mut kernels, mut regridded) = (HashMap::new(), Vec::new());
        for (value, prepared) in live.into_iter().zip(prepared) {
            let Some((kernel, layer)) = prepared? else { continue };
            let loses_grid = |(source, operand): (&Value, &Operand)| match (g.grid(*source), operand) {
                (Some(grid), Operand::Constant(stored)) => grid.as_fixed().is_none_or(|it| it.bits > stored.bits),
                _ => false,
            };
            let was_regridded = layer
                .as_ref()
                .map_or_else(|| g.operands(value).iter().zip(&kernel.operands).any(loses_grid), |it| it.was_regridded);
            regridded.extend(was_regridded.then(|| g.origin(value).to_string()));
            kernels.insert(value, kernel);
            let Some(layer) = layer else { continue };
            chosen.extend(layer.numbers.map(|it| Entry { name: weights_name(names[&value]), encoding: Some(it) }));
        }

        let QuantizeSettings { precision, equalize, quantized_io, .. } = self.settings;
        let mut encodings = Encodings::clone(&self.program.encodings);
        (encodings.precision, encodings.equalized) = (precision, equalize);
        encodings.choices.clone_from(&self.program.graph.steering.choices);
        let float_joins = self.ties.values().filter(|(_, value)| self.joins.in_float.contains(value));
        encodings.float_joins = float_joins.map(|(name, _)| name.to_owned()).collect();
        (encodings.quantized_io, encodings.chosen) = (quantized_io, chosen);
        let (scheme, findings) = (Scheme { held, kernels, quantized_io }, notes(&derived, &regridded, chip));
        Ok(Quantized {
            precisions: self.precisions(&scheme),
            program: Program { scheme: Arc::new(scheme), ..self.program.clone() },
            encodings,
            raised: Vec::new(),
            findings: [self.program.warnings.clone(), findings].concat(),
        })
    }

    /// `None` unless the value is computed in fixed point.
    fn kernel(
        &self,
        value: Value,
        held: &HashMap<Value, Fixed>,
        overrides: &Overrides,
        chip: Chip,
    ) -> Result<Option<(Kernel, Option<Layer>)>> {
        let g = &self.program.graph;
        let Some((op, bits)) = g.op(value).zip(kernels::width(g, held, value)) else { return Ok(None) };
        let mut kernel = kernels::kernel(g, held, value, bits, chip);
        if let Some(table) = self.rounded.get(&g.operands(value)[0]) {
            kernel.operands[0] = Operand::Constant(Arc::new(table.clone()));
        }
        let layer = match kernel.operands[0] {
            Operand::Live(input) if op.has_weights() => self.layer(
                value,
                (input, kernel.result.unwrap_or(input)),
                overrides.weights.get(&value).copied(),
                chip,
            )?,
            _ => None,
        };
        if let Some(layer) = &layer {
            kernel.operands.splice(1.., [&layer.weights, &layer.bias].map(|it| Operand::Constant(it.clone())));
        }
        Ok(Some((kernel, layer)))
    }

    /// Those of the layers with weights, and of any other tensors whose bits no such layer has.
    fn precisions(&self, scheme: &Scheme) -> Vec<Precision> {
        let g = &self.program.graph;
        let values = || self.ties.values().map(|(_, value)| value);
        let layers = values().filter(|it| g.op(*it).is_some_and(Op::has_weights));
        let mut all: BTreeSet<_> = layers.map(|layer| scheme.precision(g, layer)).collect();
        let covered: HashSet<_> = all.iter().filter_map(|it| Some(it.bits()?.1)).collect();
        let others = values().filter(|it| scheme.held.get(it).is_none_or(|fixed| !covered.contains(&fixed.bits)));
        all.extend(
            others.map(|it| scheme.held.get(&it).map_or(Precision::Fp16, |it| Precision::with_bits(8, it.bits))),
        );
        // A graph of integers alone is as exact in any.
        if all.is_empty() {
            vec![self.settings.precision.unwrap_or(Precision::W8A8)]
        } else {
            all.into_iter().collect()
        }
    }
}

fn notes(derived: &[String], regridded: &[String], chip: Chip) -> Vec<Finding> {
    const SHOWN: usize = 10;
    let mut notes = Vec::new();
    if !derived.is_empty() {
        let how =
            if chip.has_fp16 { "are held in fp16" } else { "have 16 bits over the widest range that they can reach" };
        let message = format!("{} tensor(s) have no encoding, and {how}", derived.len());
        let fix = "To quantize them like the rest, add --calibration.";
        notes.push(
            Finding::note(Code::CalibrationMissing, message, fix).with_evidence(&derived[..derived.len().min(SHOWN)]),
        );
    }
    if !regridded.is_empty() {
        let message = format!(
            "the constants of {} node(s) have blocks, offsets, scales or bits that the NPU cannot use there, and were rounded once more",
            regridded.len()
        );
        let fix = "To keep the steps exactly, export weights as symmetric per channel or as LPBQ, and other constants per tensor.";
        notes.push(
            Finding::warning(Code::EncodingsChanged, message, fix)
                .with_evidence(&regridded[..regridded.len().min(SHOWN)]),
        );
    }
    notes
}
