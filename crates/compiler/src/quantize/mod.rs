//! Quantization: from a graph, any encodings that came with it and any calibration data, to a [`Scheme`].
//!
//! It works on the rewritten graph, so what hexlift spells out itself is quantized like the rest.

mod activations;
mod assemble;
mod bounds;
mod calibrate;
mod compensate;
mod equalize;
mod histogram;
mod joins;
mod kernels;
mod layer;
mod names;
mod network;
mod observe;
mod probe;
mod ranges;
mod scheme;
mod search;
mod settings;
mod ties;
mod weights;

use std::collections::{BTreeMap, HashMap, HashSet};

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::Soc;

use self::{joins::Joins, observe::Observations, ties::Ties};
use crate::{
    Encodings, InputRole, Parts, Program,
    encoding::{Fixed, Numbers},
    graph::Value,
    ops::Op,
};

pub use self::{
    probe::{Drift, LayerError, Probe},
    settings::{Precision, QuantizeSettings, RangeMethod},
};
pub(crate) use self::{
    scheme::{Kernel, Operand, Scheme},
    weights::Stored,
};

const SUPPLY_DATA: &str = "Pass some dozens of typical inputs with --calibration: .npz or .npy files, images, or an input_list.txt. Or pass AIMET's encodings with --encodings.";

/// Holds a rewritten program and what is known of its tensors, and quantizes it for any chip.
pub struct Quantizer {
    program: Program,
    settings: QuantizeSettings,
    roles: Vec<InputRole>,
    /// Of the outputs, as the model has them.
    output_parts: Vec<Parts>,
    ties: Ties,
    joins: Joins,
    observations: Observations,
    /// Of weights and activations that nothing else decides. `None` is fp16.
    default_bits: Option<(u8, u8)>,
    /// What a file chose for leaders; `None` is fp16.
    chosen: HashMap<Value, Option<Fixed>>,
    chosen_weights: HashMap<Value, Numbers>,
    /// The integers of the constants that were rounded beforehand.
    rounded: HashMap<Value, Stored>,
    by_name: Overrides,
}

/// Bits that differ from the default, by leader and by layer.
#[derive(Clone, Default)]
struct Overrides {
    activations: HashMap<Value, Option<u8>>,
    weights: HashMap<Value, u8>,
}

#[derive(Clone, Copy)]
struct Chip {
    has_fp16: bool,
    /// Also of the second factor of a matrix product.
    most_weight_bits: u8,
    rescales_coarsely: bool,
}

impl Chip {
    fn of(soc: &Soc) -> Self {
        let is_old = soc.htp_arch < 73;
        Self { has_fp16: soc.fp16, most_weight_bits: if is_old { 8 } else { 16 }, rescales_coarsely: is_old }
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

fn weights_name(layer: &str) -> String {
    format!("{layer}#weights")
}

impl Quantizer {
    /// Takes a program as it was imported, and optimizes it. `will_calibrate` is whether [`Self::calibrate`] follows.
    pub fn new(mut program: Program, settings: &QuantizeSettings, will_calibrate: bool) -> Result<Self> {
        let (roles, saved) = (program.input_roles(), program.encodings.clone());
        let mut counts = BTreeMap::<u8, usize>::new();
        for (value, _) in program.graph.live() {
            if let Some(Op::Quantize(steps)) = program.graph.op(value) {
                *counts.entry(steps.0.bits).or_default() += 1;
            }
        }
        let has_given = !counts.is_empty();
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
                Code::Usage,
                message,
                "Leave out --precision, or calibrate anew without --encodings.",
            ));
        }
        if let Some(((_, asked), (_, given))) = settings.precision.and_then(Precision::bits).zip(usual)
            && !counts.contains_key(&asked)
        {
            let message = format!(
                "the given encodings have {given} bits and are kept, so --precision applies only to tensors that have none"
            );
            program.warnings.push(Finding::warning(
                Code::Usage,
                message,
                "To choose the precision, quantize the float model.",
            ));
        }
        let is_asked = default_bits.is_some() || settings.layers.iter().any(|(_, it)| *it != Precision::Fp16);
        if is_asked && !has_given && saved.chosen.is_empty() && !will_calibrate {
            let message = "quantizing needs to know the range of each tensor, and there is no data to measure them on";
            return Err(Error::bad_input(Code::CalibrationMissing, message, SUPPLY_DATA));
        }

        let keeps_floats = saved.given.iter().chain(&saved.chosen).any(|entry| entry.encoding.is_none())
            || settings.layers.iter().any(|(_, precision)| *precision == Precision::Fp16);
        // With given encodings it is not known yet whether some tensor will be left to fp16.
        program.graph.fixed_point_bits = default_bits.map(|(_, bits)| bits).filter(|_| !has_given && !keeps_floats);
        program.graph.steering.is_quantized = true;
        if !saved.chosen.is_empty() {
            let asked = std::mem::replace(&mut program.graph.steering.choices, saved.choices.clone());
            if !asked.is_empty() && asked != saved.choices {
                let message =
                    format!("`{}` was made with other choices of rewrites, and fits only those", saved.source);
                return Err(Error::bad_input(Code::Usage, message, "Calibrate anew, without --encodings."));
            }
        }
        let output_parts = program.output_parts();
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
        let mut ties = Ties::of(&program.graph, &HashSet::new());
        let saved_joins = ties.names.iter().filter(|(name, _)| saved.float_joins.contains(name));
        let joins = Joins { in_float: saved_joins.map(|(_, value)| *value).collect(), ..Joins::default() };
        if !joins.in_float.is_empty() {
            ties = Ties::of(&program.graph, &joins.in_float);
        }
        let mut quantizer = Self {
            program,
            settings,
            roles,
            output_parts,
            ties,
            joins,
            observations: Observations::default(),
            default_bits,
            chosen: HashMap::new(),
            chosen_weights: HashMap::new(),
            rounded: HashMap::new(),
            by_name: Overrides::default(),
        };
        if quantizer.program.refusals.is_empty() {
            let warning = quantizer.restore()?;
            quantizer.program.warnings.extend(warning);
            quantizer.by_name = quantizer.overrides_by_name()?;
        }
        Ok(quantizer)
    }

    /// The optimized program, in floats.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The parts of each output.
    pub fn output_parts(&self) -> &[Parts] {
        &self.output_parts
    }

    /// Quantizes as the settings say.
    pub fn quantize(&self, soc: &Soc) -> Result<Quantized> {
        self.apply(&self.by_name, Chip::of(soc))
    }

    fn activation_bits(&self, leader: Value) -> Option<u8> {
        self.chosen.get(&leader).map_or(self.default_bits.map(|(_, bits)| bits), |chosen| chosen.map(|it| it.bits))
    }
}
