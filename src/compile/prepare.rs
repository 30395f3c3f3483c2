//! Takes one model from its import to a graph for each chip, through quantization if it is to have any.

use std::{borrow::Cow, collections::BTreeMap};

use hexlift_compiler::{
    Encodings, Noise, Optimized, PassOptions, Precision, QuantizeSetup, Quantized, Quantizer, Rounding, Sample,
    optimize, with_image_inputs,
};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_frontend::onnx::{self, InputShapes};
use hexlift_onnx::Model;
use hexlift_runtime::TensorSpec;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::{
    CompileOptions, Survey,
    graph::Graph,
    holdout::Holdout,
    images,
    output::{Destination, Format},
    trial,
};
use crate::{
    data::{Data, NamedTensors},
    event::Event,
    source::Source,
    toolchain::Toolchain,
    verify::{self, Images, Samples, check_not_random},
};

/// A model that is imported, and of which all that can be checked quickly has been.
pub(super) struct Imported<'a> {
    program: hexlift_ir::Imported,
    encodings: Encodings,
    pub images: Images,
    is_quantized: bool,
    calibration: Option<Cow<'a, Data>>,
    /// What to verify on, unless that comes from the calibration data.
    samples: Option<Samples>,
}

pub(super) struct Prepared {
    /// One for each destination.
    pub graphs: Vec<Graph>,
    pub samples: Option<Samples>,
    pub rewrites: BTreeMap<&'static str, usize>,
    pub findings: Vec<Finding>,
    pub survey: Survey,
}

/// The entry for one model, of a list that has one for each or one for all.
pub(super) fn for_model<T>(list: &[T], index: usize) -> Option<&T> {
    list.get(index).or(list.first())
}

/// How many samples the emulator can run in some tens of seconds.
fn affordable(program: &Optimized, least: u64) -> usize {
    (8_000_000_000 / program.graph().multiplications().max(1)).clamp(least, 16) as usize
}

fn tensors(sample: NamedTensors) -> Vec<Tensor> {
    sample.into_iter().map(|(_, tensor)| tensor).collect()
}

impl<'a> Imported<'a> {
    pub fn new(
        toolchain: &Toolchain,
        options: &'a CompileOptions,
        index: usize,
        source: &Source,
        model: &Model,
        shapes: &InputShapes,
    ) -> Result<Self> {
        let usage = |message: &str, fix| Err(Error::bad_input(Code::Usage, message, fix));
        let file = for_model(&options.encodings, index).or(source.encodings.as_ref());
        let encodings = file.map(|it| Encodings::load(it)).transpose()?.unwrap_or_default();
        let program = onnx::import(model, shapes, &encodings.imported())?;
        if options.verify || !options.allow_cpu {
            check_not_random(model, &program, options.allow_cpu)?;
        }
        let images = Images::new(&program, images::forms_for(&program, &encodings, &options.images)?);
        let program = with_image_inputs(program, &images.forms)?;
        let encodings = encodings.with_images(&images.forms);
        let data_in = |list: &'a [Data]| for_model(list, index).map(|data| data.for_forms(&images.forms));
        let (settings, calibration, data) = (&options.quantize, data_in(&options.calibration), data_in(&options.data));
        let has_encodings = file.is_some() || !program.activation_encodings().is_empty();
        let is_quantized = has_encodings
            || settings.layers.iter().map(|it| it.1).chain(settings.precision).any(|it| it != Precision::Fp16);
        if has_encodings && settings.precision == Some(Precision::Fp16) {
            return usage(
                "the model comes with encodings, so it cannot be compiled in fp16",
                "Leave out --precision, or pass the float model alone.",
            );
        } else if !is_quantized
            && (calibration.is_some()
                || settings.quantized_io
                || settings.rounding != Rounding::Nearest
                || options.target_snr_db.is_some())
        {
            return usage(
                "--calibration, --target-snr, --rounding and --quantized-io apply only to a quantized model",
                "Add --precision w8a8, w8a16 or w4a16.",
            );
        } else if is_quantized && options.exact.as_ref().is_some_and(|forms| !forms.is_empty()) {
            return usage("--exact applies only in fp16", "Leave it out. In fixed point, --target-snr adds bits.");
        } else if has_encodings && options.target_snr_db.is_some() {
            return usage(
                "--target-snr chooses encodings, and those that are given are kept",
                "Pass the float model alone, with --precision and --calibration.",
            );
        } else if settings.equalize && (has_encodings || calibration.is_none()) {
            return usage(
                "--equalize changes weights and ranges, so it needs a float model and --calibration",
                "Leave it out. A file that hexlift saved repeats it by itself.",
            );
        } else if options.target_snr_db.is_some() && calibration.is_none() {
            return Err(Error::bad_input(
                Code::CalibrationMissing,
                "--target-snr needs data to measure the ratio on",
                "Add --calibration.",
            ));
        } else if !is_quantized {
            options
                .socs
                .iter()
                .try_for_each(|soc| check_has_fp16(soc, "Quantize it, with --precision w8a16 and --calibration."))?;
        }
        let wants_samples = options.verify && program.refusals.is_empty() && (data.is_some() || calibration.is_none());
        let samples = wants_samples.then(|| verify::samples_for(toolchain, &program, data.as_deref())).transpose()?;
        Ok(Self { program, encodings, images, is_quantized, calibration, samples })
    }

    pub fn prepare(
        self,
        toolchain: &Toolchain,
        options: &CompileOptions,
        name: String,
        format: Format,
        to: &[Destination],
    ) -> Result<Prepared> {
        let Self { program, encodings, images, is_quantized, calibration, mut samples } = self;
        for (name, form) in &images.forms {
            toolchain.report(Event::Notice(&format!("The app passes `{name}` {form}")));
        }
        let passes = PassOptions {
            choices: options.choices.rewrites.clone(),
            exact: options.exact.clone().unwrap_or_default(),
            disabled: toolchain
                .settings
                .disabled_workarounds
                .iter()
                .chain(&options.disabled_workarounds)
                .cloned()
                .collect(),
            ..PassOptions::default()
        };
        let repeats_a_build = encodings.repeats_a_build();
        let prepared = |program: &Optimized, mut graphs: Vec<Graph>, samples: Option<Samples>, findings| {
            graphs.iter_mut().for_each(|graph| graph.arithmetic.images.clone_from(&images.forms));
            let survey = Survey {
                approximated: if is_quantized { Default::default() } else { program.approximations() },
                decisions: program.decisions().clone(),
                repeats_a_build,
                work: program.work(),
                advice: program.advice(),
                sample: samples.as_ref().map(|it| it.first().clone()),
            };
            let samples = samples.map(|it| it.passed_as(images.clone()));
            Prepared { graphs, samples, rewrites: program.rewrites().clone(), findings, survey }
        };
        if !is_quantized {
            let program = optimize(&program, &passes).in_fp16();
            let graphs = vec![Graph::lower(toolchain, &program, name, format); to.len()];
            if let Some(samples) = &mut samples {
                to.iter().for_each(|destination| samples.add_plan(destination.soc, program.clone()));
            }
            return Ok(prepared(program.optimized(), graphs, samples, Vec::new()));
        }
        program.check_whole()?;
        let ports: Vec<TensorSpec> =
            program.inputs().into_iter().map(|input| TensorSpec::new(input.name, input.ty)).collect();
        let mut no_samples = Samples::of(&program, Vec::new());
        let dataset = calibration.as_ref().map(|data| data.open(&toolchain.events, &ports)).transpose()?;
        let setup = QuantizeSetup::new(&program, &options.quantize, encodings, dataset.is_some())?;
        let mut quantizer = Quantizer::new(optimize(&program, &setup.pass_options(passes)), &setup)?;
        drop(program);
        let mut judged_on = Vec::new();
        if let Some(dataset) = &dataset {
            let Holdout { calibration, verification, overlaps } =
                Holdout::of(dataset, affordable(quantizer.optimized(), 1), options);
            toolchain.report(Event::Stage(&format!("Calibrating on {} sample(s)", calibration.count())));
            let load = |index| Ok(Sample { name: calibration.name(index), inputs: tensors(calibration.get(index)?) });
            quantizer.calibrate(calibration.count(), load)?;
            if options.target_snr_db.is_some() {
                judged_on = calibration.spread(affordable(quantizer.optimized(), 4))?;
            }
            if options.verify && samples.is_none() {
                (no_samples.inputs, no_samples.have_calibrated) = (verification.all()?, overlaps);
                samples = Some(no_samples);
            }
        }
        let (mut graphs, mut findings) = (Vec::new(), Vec::new());
        for &Destination { soc, .. } in to {
            let quantized = match options.target_snr_db {
                Some(target) => reach_target(toolchain, &quantizer, &setup, soc, &judged_on, target),
                None => quantizer.quantize(soc),
            };
            let quantized = quantized.map_err(|error| options.blame_soc(soc, error))?;
            if quantized.precisions.contains(&Precision::Fp16) {
                check_has_fp16(
                    soc,
                    "Give every layer an encoding or a precision in fixed point, or add --calibration.",
                )?;
            }
            findings
                .extend(quantized.findings.iter().filter(|it| !findings.contains(*it)).cloned().collect::<Vec<_>>());
            if let Some(samples) = &mut samples {
                samples.add_plan(soc, quantized.program.clone());
            }
            graphs.push(Graph::lower_quantized(toolchain, quantized, name.clone(), format));
        }
        samples = samples.map(|it| it.within(graphs[0].ranges.clone()));
        Ok(prepared(quantizer.optimized(), graphs, samples, findings))
    }
}

fn check_has_fp16(soc: &Soc, fix: &str) -> Result<()> {
    if soc.fp16 {
        Ok(())
    } else {
        Err(Error::refused(Code::Fp16Unsupported, format!("{soc} has no fp16, and runs only quantized graphs"), fix))
    }
}

/// Searches in simulation. Where the emulator then falls short of that, the search aims higher by as much.
fn reach_target(
    toolchain: &Toolchain,
    quantizer: &Quantizer,
    setup: &QuantizeSetup,
    soc: &'static Soc,
    samples: &[NamedTensors],
    target: f64,
) -> Result<Quantized> {
    const ROUNDS: usize = 4;
    let inputs: Vec<_> = samples.iter().cloned().map(tensors).collect();
    let expected = inputs.iter().map(|it| quantizer.optimized().graph().run(it)).collect::<Result<Vec<_>>>()?;
    let (mut aim, mut best) = (target, None::<(f64, Quantized)>);
    for round in 1..=ROUNDS {
        toolchain.report(Event::Stage(&format!("Searching for the fewest layers that give {aim:.1} dB")));
        let quantized = quantizer.quantize_to_target(soc, &inputs, aim)?;
        if best.as_ref().is_none_or(|(_, best)| best.promoted != quantized.promoted) {
            let actual =
                trial::try_plan(toolchain, quantized.program.lower(), soc, None)?.run(toolchain, samples, None)?;
            let actual: Vec<_> = actual.into_iter().map(tensors).collect();
            let reached = Noise::of_worst_output(setup.output_parts(), &actual, &expected).db();
            if reached >= target {
                return Ok(quantized);
            }
            best = best.filter(|(best, _)| *best > reached).or(Some((reached, quantized)));
        }
        aim += best.as_ref().map_or(0.0, |(reached, _)| target - reached) + round as f64;
    }
    let (reached, mut quantized) = best.expect("there was a round");
    let message =
        format!("the target of {target} dB is out of reach: the best choice gives {reached:.1} dB on the emulator");
    let fix = "Lower --target-snr, or find what limits it with `hexlift verify --layers`.";
    quantized.findings.insert(0, Finding::error(Code::VerificationFailed, message, fix));
    Ok(quantized)
}
