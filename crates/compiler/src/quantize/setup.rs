//! What is settled about a quantization before the passes run.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use hexlift_diag::{Code, Error, Finding, Hint, Result};
use hexlift_ir::{Imported, InputRole};
use hexlift_tensor::Tensor;

use super::{
    gptq::USUAL_DAMPING,
    settings::{QuantizeSettings, Rounding},
};
use crate::{
    accuracy::{Noise, Padding, Parts},
    encodings::{Encodings, Fingerprint},
    precision::{Bits, Precision},
    rewrite::{Numerics, PassOptions},
};

/// The settings, reconciled with the model's own encodings and with a file, and what must be read off the model before
/// the passes change it. One setup serves every optimization of the model.
#[derive(Clone)]
pub struct QuantizeSetup {
    pub(super) settings: QuantizeSettings,
    pub(super) file: Arc<Encodings>,
    /// The widths of whatever nothing else decides. `None` is fp16.
    pub(super) default_bits: Option<Bits>,
    pub(super) numerics: Numerics,
    /// Whether it is for a search, which may give any activation 8 bits.
    pub(super) is_searched: bool,
    /// See [`Self::with_damping`].
    pub(super) damping: f32,
    pub(super) roles: Vec<InputRole>,
    output_parts: Vec<Parts>,
    paddings: Vec<Padding>,
    pub(super) model: Option<Fingerprint>,
    pub(super) warnings: Vec<Finding>,
    /// The entries of the file that name no tensor of the model.
    pub(super) unknown_names: Vec<String>,
}

impl QuantizeSetup {
    /// `model` was imported with the [imported](Encodings::imported) encodings of `file`. `has_data` is whether the
    /// quantizer will be calibrated.
    pub fn new(model: &Imported, settings: &QuantizeSettings, file: Encodings, has_data: bool) -> Result<Self> {
        model.check_whole()?;
        let mut imported_widths = BTreeMap::<u8, usize>::new();
        for encoding in model.activation_encodings() {
            *imported_widths.entry(encoding.bits).or_default() += 1;
        }
        let usual_width = imported_widths
            .iter()
            .max_by_key(|(_, count)| **count)
            .map(|(&bits, _)| bits);
        let has_imported = usual_width.is_some();

        if let (Some(saved), Some(asked)) = (file.precision, settings.precision)
            && saved != asked
        {
            let message = format!(
                "`{}` was made for {saved}, which the precision {asked} contradicts",
                file.file
            );
            return Err(Error::bad_input(Code::Usage, message, Hint::OmitPrecision));
        }
        let precision = file.precision.or(settings.precision);
        let usual_bits = usual_width.map(|activations| Bits {
            weights: 8,
            activations,
        });
        let default_bits = precision.and_then(Precision::bits).or(usual_bits);

        let mut warnings = model.warnings.clone();
        if let (Some(asked), Some(imported)) = (settings.precision.and_then(Precision::bits), usual_width)
            && !imported_widths.contains_key(&asked.activations)
        {
            let message = format!(
                "the given encodings have {imported} bits and are kept, so the precision applies only to tensors that have none"
            );
            warnings.push(Finding::warning(
                Code::Usage,
                message,
                "To choose the precision, quantize the float model.",
            ));
        }
        let layer_precisions = || settings.layers.iter().map(|(_, precision)| *precision);
        let is_asked = default_bits.is_some() || layer_precisions().any(|precision| precision != Precision::Fp16);
        if !has_data && is_asked && !has_imported && !file.repeats_a_build() {
            let message = "quantizing needs to know the range of each tensor, and there is no data to measure them on";
            return Err(Error::bad_input(
                Code::CalibrationMissing,
                message,
                Hint::SupplyCalibration,
            ));
        }
        if !has_data && settings.rounding == Rounding::Gptq {
            let message = "GPTQ needs the inputs of each layer, and there is no data to measure them on";
            return Err(Error::bad_input(
                Code::CalibrationMissing,
                message,
                Hint::CalibrateTheRest,
            ));
        }

        // With imported encodings it is not known yet whether some tensor will be left to fp16.
        let may_keep_floats = has_imported
            || file.given.iter().any(|entry| entry.encoding.is_none())
            || file.activations().any(|entry| entry.encoding.is_none())
            || layer_precisions().any(|precision| precision == Precision::Fp16);
        let numerics = match default_bits {
            Some(bits) if !may_keep_floats => Numerics::FixedPoint { bits: bits.activations },
            _ => Numerics::Mixed,
        };
        let settings = QuantizeSettings {
            precision,
            equalize: if file.repeats_a_build() {
                file.equalized
            } else {
                settings.equalize && has_data
            },
            quantized_io: settings.quantized_io || file.quantized_io,
            ..settings.clone()
        };
        Ok(Self {
            settings,
            default_bits,
            numerics,
            is_searched: false,
            damping: USUAL_DAMPING,
            roles: model.input_roles(),
            output_parts: Parts::of_outputs(model),
            paddings: if has_data {
                Padding::of_outputs(model)
            } else {
                Vec::new()
            },
            model: Some(Fingerprint::of_model(model)),
            warnings,
            unknown_names: unknown_names(model, &file),
            file: Arc::new(file),
        })
    }

    /// For a graph that is written in code, whose author knows the role of each input and names every activation.
    pub fn for_graph(settings: QuantizeSettings, roles: Vec<InputRole>) -> Self {
        Self {
            default_bits: settings.precision.and_then(Precision::bits),
            settings,
            file: Arc::default(),
            numerics: Numerics::Mixed,
            is_searched: false,
            damping: USUAL_DAMPING,
            roles,
            output_parts: Vec::new(),
            paddings: Vec::new(),
            model: None,
            warnings: Vec::new(),
            unknown_names: Vec::new(),
        }
    }

    /// Says how far GPTQ distrusts the calibration data: the share of a Hessian's mean diagonal that is added to that
    /// diagonal if the layer has as many inputs as there are samples. With more samples it is less in proportion.
    #[must_use]
    pub fn with_damping(self, damping: f32) -> Self {
        Self { damping, ..self }
    }

    /// The options with which to optimize the model. A file that repeats a build repeats its choices, but for those
    /// that `options` force or forbid.
    pub fn pass_options(&self, mut options: PassOptions) -> PassOptions {
        options.numerics = self.numerics;
        if self.file.repeats_a_build() {
            for (&choice, &is_forced) in &self.file.choices {
                options.choices.entry(choice).or_insert(is_forced);
            }
            options.recorded = Some(self.file.lock.choices.clone());
        }
        options
    }

    /// The same setup with the encodings of one of its builds, so that other choices can be
    /// [estimated](crate::Quantizer::estimate) without calibrating again.
    #[must_use]
    pub fn reusing(&self, encodings: Arc<Encodings>) -> Self {
        Self {
            file: encodings,
            ..self.clone()
        }
    }

    /// The same setup for a search along a [ladder](crate::Quantizer::ladder), which may end in fp16.
    #[must_use]
    pub fn for_ladder(self, ends_in_fp16: bool) -> Self {
        Self {
            is_searched: true,
            numerics: if ends_in_fp16 { Numerics::Mixed } else { self.numerics },
            ..self
        }
    }

    /// The noise of the worst part of any float output, without padded positions, given each sample's tensors.
    pub fn worst_noise(&self, inputs: &[Vec<Tensor>], actual: &[Vec<Tensor>], expected: &[Vec<Tensor>]) -> Noise {
        let counted = |output: usize| {
            let padding = self.paddings.get(output);
            inputs.iter().map(|sample| padding?.counted(sample)).collect()
        };
        Noise::of_worst_counted(&self.output_parts, actual, expected, counted)
    }
}

/// Whether a tensor is still there after the passes is no fault of the file's, so its names are looked up before them.
fn unknown_names(model: &Imported, file: &Encodings) -> Vec<String> {
    let g = &model.graph;
    let labels = g.live().into_iter().flat_map(|(value, _)| g.labels(value));
    let known: HashSet<&str> = labels.map(|label| label.name.as_str()).collect();
    file.tensors
        .iter()
        .filter(|entry| !known.contains(entry.name.as_str()))
        .map(|entry| entry.name.clone())
        .collect()
}
