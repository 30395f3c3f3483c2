//! Puts a scheme together for one chip and one choice of widths.

use std::collections::{BTreeSet, HashMap, HashSet};

use hexlift_diag::{Code, Finding, Hint, Result};
use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_target::Soc;
use hexlift_tensor::Encoding;
use rayon::prelude::*;

use super::{
    activations::MissingRange,
    kernels,
    layer::{Layer, LayerIo, WeightSource},
    lpbq::TILE,
    quantizer::{Chip, Overrides, Quantizer},
};
use crate::{
    encodings::Encodings,
    precision::Precision,
    program::Program,
    rewrite::Numerics,
    scheme::{Kernel, Operand, Scheme},
};

/// A program in fixed point for one chip, with the record of how it was quantized.
#[derive(Clone)]
#[non_exhaustive]
pub struct Quantized {
    /// The program.
    pub program: Program,
    /// The file that repeats it, with the same model and no data.
    pub encodings: Encodings,
    /// The precisions in which its layers compute, the coarsest first.
    pub precisions: Vec<Precision>,
    /// The tensors and weights that were promoted to more bits to meet a target.
    pub promoted: Vec<String>,
    /// Warnings and notes.
    pub findings: Vec<Finding>,
}

/// A scheme, and how it came about.
pub(super) struct Assignment {
    pub scheme: Scheme,
    pub layers: HashMap<Value, Layer>,
    /// The representatives for which there was no encoding and no data.
    pub without_range: Vec<Value>,
    /// The encodings that the joins in fp16 would have on a chip without it.
    pub unless_fp16: HashMap<Value, Encoding>,
}

impl Quantizer {
    /// Quantizes as the settings say.
    pub fn quantize(&self, soc: &'static Soc) -> Result<Quantized> {
        self.quantize_with(&self.overrides, soc)
    }

    /// Quantizes without making the encodings file. Every activation must have a preset or a calibrated range.
    pub fn program(&self, soc: &'static Soc) -> Result<Program> {
        let assignment = self.assign(&self.overrides, self.chip(soc), MissingRange::Refuse)?;
        Ok(self.program_for(soc, assignment.scheme))
    }

    /// A program that takes the time that the quantized graph would take. Where a range is not known it has a nominal
    /// one, so it must only be timed.
    pub fn estimate(&self, soc: &'static Soc) -> Result<Program> {
        let assignment = self.assign(&self.overrides, self.chip(soc), MissingRange::Nominal)?;
        Ok(self.program_for(soc, assignment.scheme))
    }

    pub(super) fn program_for(&self, soc: &'static Soc, scheme: Scheme) -> Program {
        Program::new(self.optimized.clone(), scheme).for_target(self.target(soc))
    }

    pub(super) fn quantize_with(&self, overrides: &Overrides, soc: &'static Soc) -> Result<Quantized> {
        let chip = self.chip(soc);
        // A graph that was optimized for fixed point alone lacks the workarounds that fp16 needs.
        let can_use_fp16 = chip.has_fp16 && self.setup.numerics == Numerics::Mixed;
        let missing = if can_use_fp16 {
            MissingRange::Fp16
        } else {
            MissingRange::Bounds
        };
        let assignment = self.assign(overrides, chip, missing)?;

        let mut findings = self.warnings.clone();
        findings.extend(self.note_on_missing_ranges(&assignment.without_range, can_use_fp16));
        findings.extend(warning_on_requantized(self.graph(), &assignment));
        findings.extend(self.warning_on_unused_blocks(&assignment));
        Ok(Quantized {
            encodings: self.record(&assignment),
            precisions: self.precisions(&assignment.scheme),
            program: self.program_for(soc, assignment.scheme),
            promoted: Vec::new(),
            findings,
        })
    }

    pub(super) fn assign(&self, overrides: &Overrides, chip: Chip, missing: MissingRange) -> Result<Assignment> {
        let activations = self.activations(overrides, chip, missing)?;
        let encodings = activations.encodings;
        let live = self.graph().live();
        let kernels: Vec<_> = live
            .par_iter()
            .map(|&(value, _)| self.kernel(value, &encodings, overrides, chip))
            .collect();

        let mut scheme = Scheme {
            encodings,
            kernels: HashMap::new(),
            quantized_io: self.setup.settings.quantized_io,
        };
        let mut layers = HashMap::new();
        for ((value, _), kernel) in live.into_iter().zip(kernels) {
            let Some((kernel, layer)) = kernel? else { continue };
            scheme.kernels.insert(value, kernel);
            if let Some(layer) = layer {
                layers.insert(value, layer);
            }
        }
        Ok(Assignment {
            scheme,
            layers,
            without_range: activations.without_range,
            unless_fp16: activations.unless_fp16,
        })
    }

    /// `None` unless the value is computed in fixed point.
    fn kernel(
        &self,
        value: Value,
        encodings: &HashMap<Value, Encoding>,
        overrides: &Overrides,
        chip: Chip,
    ) -> Result<Option<(Kernel, Option<Layer>)>> {
        let g = self.graph();
        let (Some(op), Some(bits)) = (g.op(value), kernels::width(g, encodings, value, chip)) else {
            return Ok(None);
        };
        let mut kernel = kernels::kernel(g, encodings, value, bits, chip);
        if let Some(table) = self.presets.constants.get(&g.operands(value)[0]) {
            kernel.operands[0] = Operand::Constant(table.clone());
        }
        let Operand::Activation(input) = kernel.operands[0] else {
            return Ok(Some((kernel, None)));
        };
        if !op.has_weights() {
            return Ok(Some((kernel, None)));
        }
        let io = LayerIo {
            input,
            output: kernel.result.unwrap_or(input),
        };
        let layer = self.layer(value, io, overrides.weights.get(&value).copied(), chip)?;
        if let Some(layer) = &layer {
            kernel.operands[1] = Operand::Constant(layer.weights.clone());
            kernel.operands[2] = Operand::Constant(layer.bias.clone());
        }
        Ok(Some((kernel, layer)))
    }

    /// The precisions of the layers with weights, and of any other activations whose width no such layer has.
    fn precisions(&self, scheme: &Scheme) -> Vec<Precision> {
        let g = self.graph();
        let activations = || self.groups.activations().map(|(_, value)| value);
        let layers = activations().filter(|&value| g.op(value).is_some_and(Op::has_weights));
        let mut all: BTreeSet<_> = layers.map(|layer| scheme.precision(g, layer)).collect();
        let covered: HashSet<u8> = all
            .iter()
            .filter_map(|precision| Some(precision.bits()?.activations))
            .collect();
        for value in activations() {
            match scheme.encodings.get(&value) {
                Some(encoding) if covered.contains(&encoding.bits) => continue,
                Some(encoding) => all.insert(Precision::with_bits(8, encoding.bits)),
                None => all.insert(Precision::Fp16),
            };
        }
        if all.is_empty() {
            // A graph of integers alone is as exact in any.
            all.insert(self.setup.settings.precision.unwrap_or(Precision::W8A8));
        }
        all.into_iter().collect()
    }

    fn warning_on_unused_blocks(&self, assignment: &Assignment) -> Option<Finding> {
        let size = self.setup.settings.block_size?.get();
        if assignment.layers.values().any(|layer| layer.weights.blocks().is_some()) {
            return None;
        }
        let message = format!("blocks of {size} were asked for, and no layer was given any");
        let fix = format!(
            "They are for matrix products and 1×1 convolutions in w4a16 that have a multiple of {} inputs and of {TILE} outputs, and no scales yet.",
            size.max(TILE)
        );
        Some(Finding::warning(Code::Usage, message, fix))
    }

    fn note_on_missing_ranges(&self, without_range: &[Value], are_fp16: bool) -> Option<Finding> {
        if without_range.is_empty() {
            return None;
        }
        let how = if are_fp16 {
            "are held in fp16"
        } else {
            "have 16 bits over the widest range that they can reach"
        };
        let message = format!("{} tensor(s) have no encoding, and {how}", without_range.len());
        let shown = &without_range[..without_range.len().min(SHOWN)];
        let names = self.groups.representatives().filter(|(_, value)| shown.contains(value));
        let evidence: Vec<_> = names.map(|(name, _)| name.to_owned()).collect();
        Some(Finding::note(Code::CalibrationMissing, message, Hint::CalibrateTheRest).with_evidence(evidence))
    }
}

/// How many names a finding lists.
pub(super) const SHOWN: usize = 10;

/// A warning for the constants whose imported parameters the NPU cannot use.
fn warning_on_requantized(g: &Graph, assignment: &Assignment) -> Option<Finding> {
    let loses_params = |(source, operand): (&Value, &Operand)| match (g.quant_params(*source), operand) {
        (Some(params), Operand::Constant(constant)) => {
            params.encoding().is_none_or(|encoding| encoding.bits > constant.bits())
        }
        _ => false,
    };
    let mut nodes = Vec::new();
    for (value, _) in g.live() {
        let Some(kernel) = assignment.scheme.kernels.get(&value) else {
            continue;
        };
        let is_requantized = match assignment.layers.get(&value) {
            Some(layer) => layer.source == WeightSource::Requantized,
            None => g.operands(value).iter().zip(&kernel.operands).any(loses_params),
        };
        if is_requantized {
            nodes.push(g.origin(value).to_string());
        }
    }
    if nodes.is_empty() {
        return None;
    }
    let message = format!(
        "the constants of {} node(s) have blocks, offsets, scales or bits that the NPU cannot use there, and were rounded once more",
        nodes.len()
    );
    let fix = "To keep the quantized values exactly, export weights as symmetric per channel or as LPBQ, and other constants per tensor.";
    nodes.truncate(SHOWN);
    Some(Finding::warning(Code::EncodingsChanged, message, fix).with_evidence(nodes))
}
