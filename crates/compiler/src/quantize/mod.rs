//! Quantization: from a graph, any encodings that came with it and any calibration data, to a [`Scheme`].
//!
//! It works on the rewritten graph, so what hexlift spells out itself is quantized like the rest.

mod activations;
mod bounds;
mod equalize;
mod histogram;
mod kernels;
mod layer;
mod names;
mod noise;
mod observe;
mod probe;
mod ranges;
mod scheme;
mod search;
mod settings;
mod ties;
mod weights;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hexlift_target::{Error, Finding, Result, Soc};
use hexlift_tensor::Tensor;

use self::{activations::Activations, observe::Observations, ties::Ties};
pub use self::{
    noise::Noise,
    probe::{Drift, LayerError, Probe},
    settings::{Precision, QuantizeSettings, RangeMethod},
};
pub(crate) use self::{
    scheme::{Kernel, Operand, Scheme},
    weights::Stored,
};
use crate::{
    Encodings, InputRole, Program,
    cpu::{in_parallel, thread_count},
    encoding::{Entry, Fixed, Numbers},
    graph::{Graph, Value},
    ops::Op,
};

const SUPPLY_DATA: &str = "Pass some dozens of typical inputs with --calibration: .npz or .npy files, images, or an input_list.txt. Or pass AIMET's encodings with --encodings.";

/// Holds a rewritten program and what is known of its tensors, and quantizes it for any chip.
pub struct Quantizer {
    program: Program,
    settings: QuantizeSettings,
    roles: Vec<InputRole>,
    ties: Ties,
    observations: Observations,
    /// Of weights and activations that nothing else decides. `None` is fp16.
    default_bits: Option<(u8, u8)>,
    /// What a file chose for leaders; `None` is fp16.
    chosen: HashMap<Value, Option<Fixed>>,
    chosen_weights: HashMap<Value, Numbers>,
    by_name: Choice,
}

/// Bits that differ from the default, by leader and by layer.
#[derive(Clone, Default)]
struct Choice {
    activations: HashMap<Value, Option<u8>>,
    weights: HashMap<Value, u8>,
}

#[derive(Clone, Copy)]
struct Chip {
    has_fp16: bool,
    /// Also of the second factor of a matrix product.
    most_weight_bits: u8,
}

impl Chip {
    fn of(soc: &Soc) -> Self {
        Self { has_fp16: soc.fp16, most_weight_bits: if soc.htp_arch >= 73 { 16 } else { 8 } }
    }
}

/// A program that is ready to be lowered for one chip.
#[derive(Clone)]
#[non_exhaustive]
pub struct Quantized {
    /// The program, which now lowers to fixed point.
    pub program: Program,
    /// What repeats it, with the same model and no data.
    pub encodings: Encodings,
    /// The precisions in which its layers compute, the coarsest first.
    pub precisions: Vec<Precision>,
    /// The tensors and weights that were given more bits to meet a target.
    pub raised: Vec<String>,
    /// Warnings and notes.
    pub findings: Vec<Finding>,
}

/// How exact a layer's weights are, which is less than how they are stored if they came in blocks.
fn weight_bits(g: &Graph, layer: Value, stored: &Stored) -> u8 {
    g.grid(g.operands(layer)[1]).map_or(stored.bits, |grid| grid.bits.min(stored.bits))
}

fn weights_name(layer: &str) -> String {
    format!("{layer}#weights")
}

impl Quantizer {
    /// Takes a program as it was imported, and optimizes it. `will_calibrate` is whether [`Self::calibrate`] follows.
    pub fn new(mut program: Program, settings: &QuantizeSettings, will_calibrate: bool) -> Result<Self> {
        let (roles, saved) = (program.input_roles(), program.encodings.clone());
        let mut counts = BTreeMap::<u8, usize>::new();
        let given = program.graph.live().into_iter().filter_map(|(value, _)| match program.graph.op(value)? {
            Op::Quantize(steps) => Some(steps.0.bits),
            _ => None,
        });
        let has_given = given.inspect(|&bits| *counts.entry(bits).or_default() += 1).count() > 0;
        let usual = counts.iter().max_by_key(|(_, count)| **count).map(|(&bits, _)| (8, bits));
        // The names in a saved file are those of the graph as it was rewritten for the precision that was asked then.
        let precision = saved.precision.or(settings.precision);
        let default_bits = precision.and_then(Precision::bits).or(usual);
        if saved.precision.zip(settings.precision).is_some_and(|(saved, asked)| saved != asked) {
            let message = format!(
                "`{}` was made for {}, which --precision contradicts",
                saved.source,
                precision.unwrap_or(Precision::Fp16)
            );
            return Err(Error::bad_input(
                "usage",
                message,
                "Leave out --precision, or calibrate anew without --encodings.",
            ));
        }
        let is_asked = default_bits.is_some() || settings.layers.iter().any(|(_, it)| *it != Precision::Fp16);
        if is_asked && !has_given && saved.chosen.is_empty() && !will_calibrate {
            let message = "quantizing needs to know the range of each tensor, and there is no data to measure them on";
            return Err(Error::bad_input("calibration-missing", message, SUPPLY_DATA));
        }

        let keeps_floats = saved.given.iter().chain(&saved.chosen).any(|entry| entry.encoding.is_none())
            || settings.layers.iter().any(|(_, precision)| *precision == Precision::Fp16);
        // With given encodings it is not known yet whether some tensor will be left to fp16.
        program.graph.fixed_point_bits = default_bits.map(|(_, bits)| bits).filter(|_| !has_given && !keeps_floats);
        let mut program = program.optimize();
        let equalize = if saved.chosen.is_empty() { settings.equalize && will_calibrate } else { saved.equalized };
        if equalize {
            program.graph = equalize::equalize(&program.graph);
        }
        let settings = QuantizeSettings {
            precision,
            equalize,
            quantized_io: settings.quantized_io || saved.quantized_io,
            ..settings.clone()
        };
        let (ties, (observations, chosen, chosen_weights, by_name)) = (Ties::of(&program.graph), Default::default());
        let mut quantizer =
            Self { program, settings, roles, ties, observations, default_bits, chosen, chosen_weights, by_name };
        if quantizer.program.refusals.is_empty() {
            let warning = quantizer.restore()?;
            quantizer.program.warnings.extend(warning);
            quantizer.by_name = quantizer.choice_by_name()?;
        }
        Ok(quantizer)
    }

    /// The optimized program, in floats.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Measures the tensors on `count` samples. `load` gives each, with a name for errors; only a few are held at once.
    pub fn calibrate(
        &mut self,
        count: usize,
        load: impl Fn(usize) -> Result<(String, Vec<Tensor>)> + Sync,
    ) -> Result<()> {
        self.program.graph.pack_weights();
        let has_histogram = |bits: Option<u8>| match self.settings.ranges {
            RangeMethod::MinMax => false,
            RangeMethod::Auto => bits == Some(8),
            _ => true,
        };
        let bits = |it: &Value| self.by_name.activations.get(it).copied().unwrap_or(self.activation_bits(*it));
        let is_free = |it: &Value| self.program.graph.op(*it).is_none_or(|op| ties::required_encoding(op, 8).is_none());
        let detailed =
            self.ties.leaders().map(|(_, leader)| leader).filter(|it| is_free(it) && has_histogram(bits(it))).collect();
        let observe = |&index: &usize| {
            let (name, inputs) = load(index)?;
            self.program.check_inputs(&inputs)?;
            Observations::of(&self.program.graph, &inputs, &detailed).map_err(|mut error| {
                error.findings.iter_mut().for_each(|it| it.message = format!("{name}: {}", it.message));
                error
            })
        };
        // They are added up in order, so that the result does not depend on the number of cores.
        let mut all = Observations::default();
        for batch in Vec::from_iter(0..count).chunks(2 * thread_count()) {
            in_parallel(batch, observe).into_iter().try_for_each(|sample| sample.map(|it| all.add(it)))?;
        }
        self.observations.add(all);
        self.check_inputs_vary()
    }

    fn check_inputs_vary(&self) -> Result<()> {
        let g = &self.program.graph;
        for ((name, input), role) in g.inputs().iter().zip(&self.roles) {
            let is_blank = self.observations.get(*input).is_some_and(|seen| seen.range.magnitude() == 0.0);
            if is_blank && g.dtype(*input).is_float() && !matches!(role, InputRole::AdditiveMask | InputRole::KeepMask)
            {
                let message =
                    format!("input `{name}` is zero throughout the calibration data, so its range is unknown");
                return Err(Error::bad_input(
                    "calibration-invalid",
                    message,
                    "Calibrate on inputs like those that the app will pass.",
                ));
            }
        }
        Ok(())
    }

    /// Quantizes as the settings say.
    pub fn quantize(&self, soc: &Soc) -> Result<Quantized> {
        self.apply(&self.by_name, Chip::of(soc))
    }

    fn activation_bits(&self, leader: Value) -> Option<u8> {
        self.chosen.get(&leader).map_or(self.default_bits.map(|(_, bits)| bits), |chosen| chosen.map(|it| it.bits))
    }

    fn apply(&self, choice: &Choice, chip: Chip) -> Result<Quantized> {
        let g = &self.program.graph;
        let Activations { held, derived } = self.activations(choice, chip)?;
        let live: Vec<Value> = g.live().into_iter().map(|(value, _)| value).filter(|it| g.op(*it).is_some()).collect();
        let prepare = |&value: &Value| {
            let Some(bits) = kernels::width(g, &held, value) else { return Ok(None) };
            let mut kernel = kernels::kernel(g, &held, value, bits, chip);
            let layer = match (g.op(value).is_some_and(Op::has_weights), &kernel.operands[0]) {
                (true, &Operand::Live(input)) => self.layer(value, input, choice.weights.get(&value).copied(), chip)?,
                _ => None,
            };
            if let Some(layer) = &layer {
                kernel.operands.splice(1.., [&layer.weights, &layer.bias].map(|it| Operand::Constant(it.clone())));
            }
            Ok(Some((value, bits, kernel, layer)))
        };
        let prepared =
            in_parallel(&live, prepare).into_iter().filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;

        let names: HashMap<Value, &str> = self.ties.values().map(|(name, value)| (value, name)).collect();
        let is_ours = |(name, it): &(&str, Value)| {
            !matches!(g.op(*it), Some(Op::Quantize(_))) && !derived.iter().any(|it| it == name)
        };
        let entry = |(name, leader): (&str, Value)| Entry {
            name: name.to_owned(),
            encoding: held.get(&leader).map(|&it| it.into()),
        };
        let mut chosen: Vec<Entry> = self.ties.leaders().filter(is_ours).map(entry).collect();
        let (mut kernels, mut precisions, mut regridded) = (HashMap::new(), Vec::new(), Vec::new());
        for (value, bits, kernel, layer) in prepared {
            kernels.insert(value, kernel);
            let Some(layer) = layer else { continue };
            precisions.push(Precision::with_bits(weight_bits(g, value, &layer.weights), bits));
            regridded.extend(layer.was_regridded.then(|| g.origin(value).to_string()));
            chosen.extend(layer.numbers.map(|it| Entry { name: weights_name(names[&value]), encoding: Some(it) }));
        }
        // What has no weights counts as if they had 8 bits.
        let widths = |bits| precisions.iter().any(|it| it.bits().is_some_and(|it| it.1 == bits));
        let unseen = [8, 16].into_iter().filter(|&bits| !widths(bits) && held.values().any(|it| it.bits == bits));
        precisions.extend(unseen.map(|bits| Precision::with_bits(8, bits)).collect::<Vec<_>>());
        precisions.extend((held.len() < names.len()).then_some(Precision::Fp16));
        precisions.extend(precisions.is_empty().then_some(self.settings.precision.unwrap_or(Precision::W8A8)));
        precisions.sort_unstable();
        precisions.dedup();

        let QuantizeSettings { precision, equalize, quantized_io, .. } = self.settings;
        let mut encodings = Encodings::clone(&self.program.encodings);
        (encodings.precision, encodings.equalized) = (precision, equalize);
        (encodings.quantized_io, encodings.chosen) = (quantized_io, chosen);
        let findings = [self.program.warnings.clone(), notes(derived, regridded, chip)].concat();
        let program = Program { scheme: Arc::new(Scheme { held, kernels, quantized_io }), ..self.program.clone() };
        Ok(Quantized { program, encodings, precisions, raised: Vec::new(), findings })
    }
}

fn notes(derived: Vec<String>, regridded: Vec<String>, chip: Chip) -> Vec<Finding> {
    const SHOWN: usize = 10;
    let mut notes = Vec::new();
    if !derived.is_empty() {
        let how =
            if chip.has_fp16 { "are held in fp16" } else { "have 16 bits over the widest range that they can reach" };
        let message = format!("{} tensor(s) have no encoding, and {how}", derived.len());
        let fix = "To quantize them like the rest, add --calibration.";
        notes.push(
            Finding::note("calibration-missing", message, fix).with_evidence(&derived[..derived.len().min(SHOWN)]),
        );
    }
    if !regridded.is_empty() {
        let message = format!(
            "the weights of {} layer(s) have blocks, offsets or bits that the NPU cannot combine with their activations, and were rounded once more, to 8 bits for each channel",
            regridded.len()
        );
        let fix = "To keep the steps exactly, export the weights as symmetric per channel, or as LPBQ.";
        notes.push(
            Finding::warning("encodings-changed", message, fix).with_evidence(&regridded[..regridded.len().min(SHOWN)]),
        );
    }
    notes
}
