//! `verify --layers`: builds the artifact's twin with its inner tensors as outputs, and names the layer at fault.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use hexlift_artifact::FileDigest;
use hexlift_compiler::{LayerError, Probe, Program, Quantizer};
use hexlift_onnx::Model;
use serde::Serialize;

use super::{Expected, reference::Reference};
use crate::{
    Choice, Drift, Encodings, Error, Event, Finding, InputShapes, Manifest, Precision, QuantizeSettings, Result,
    Session, Severity, Soc, Tensor, Verification, VerifyOptions,
    artifact::{Artifact, Interface},
};

/// How one inner tensor compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerCheck {
    /// The tensor's name in the model.
    pub name: String,
    /// The node that computes it. An activation that only clips is counted with the layer before it.
    pub node: String,
    /// That node's ONNX operator, or `input`.
    pub op_type: String,
    /// How it is computed.
    pub precision: Precision,
    /// The ratio of signal to noise against the CPU's tensor, in decibels.
    pub snr_db: f64,
    /// The same for only the noise that this layer added to what it was given.
    pub own_snr_db: f64,
    /// The least `own_snr_db` that passes.
    pub threshold_db: f64,
    /// Why it drifts, if it is below the threshold.
    pub drift: Option<Drift>,
}

pub(super) struct Twin {
    probe: Probe,
    soc: &'static Soc,
    optimization_level: Option<u8>,
    model: PathBuf,
    outputs: Vec<String>,
}

impl Twin {
    pub fn of(
        artifact: &Artifact,
        interface: &Interface,
        path: &Path,
        model: &Model,
        shapes: &InputShapes,
    ) -> Result<Self> {
        if interface.frame.is_some() {
            let message = "--layers cannot look inside an artifact that leaves nodes to the CPU";
            return Err(Error::bad_input("usage", message, "Cut the model before those nodes, and compile that part."));
        }
        let (Some(manifest), Some(record)) = (&artifact.manifest, artifact.record_of(interface)) else {
            let message = format!(
                "`{}` has no manifest, and --layers has to build it again to look inside",
                interface.path.display()
            );
            return Err(Error::bad_input(
                "usage",
                message,
                "Compile the model with hexlift, and keep the files that it writes together.",
            ));
        };
        if FileDigest::of_file(path)? != record.source.digest {
            let message = format!(
                "--layers needs the model that the artifact was compiled from, and `{}` is another",
                path.display()
            );
            return Err(Error::refused(
                "model-mismatch",
                message,
                format!("Pass `{}` as it was then, or compile again.", record.source.file),
            ));
        }
        let (soc, saved) =
            (Soc::find(&manifest.target.soc)?, Manifest::encodings_path(interface.path, &manifest.graphs, record));
        let images = artifact.images(interface);
        let program = if manifest.target.precision == "fp16" {
            let exact: Vec<_> = manifest.exact.iter().filter_map(|form| form.parse().ok()).collect();
            let made = |choice: &Choice| Some((*choice, *manifest.choices.get(choice.name())?));
            let choices = Choice::ALL.iter().filter_map(made).collect();
            Program::import(model, shapes)?.with_images(&images)?.with_choices(&choices).optimize_with(&exact)
        } else {
            let digest = saved.exists().then(|| FileDigest::of_file(&saved)).transpose()?;
            if !manifest.encodings.iter().any(|it| Some(&it.digest) == digest.as_ref()) {
                let state = if digest.is_some() { "has changed since" } else { "is missing" };
                let message = format!(
                    "--layers needs the encodings that the artifact was compiled with, and `{}` {state}",
                    saved.display()
                );
                return Err(Error::refused(
                    "encodings-mismatch",
                    message,
                    "Compile again, with --encodings if you edited the file.",
                ));
            }
            let program = Program::import_encoded(model, shapes, Encodings::load(&saved)?)?.with_images(&images)?;
            Quantizer::new(program, &QuantizeSettings::default(), false)?.quantize(soc)?.program
        };
        let outputs = model.graph.outputs.iter().map(|output| output.name.clone()).collect();
        let optimization_level = manifest.optimization_level;
        Ok(Self { probe: Probe::new(program), soc, optimization_level, model: path.to_owned(), outputs })
    }
}

impl Session {
    pub(super) fn compare_layers(
        &self,
        twin: Twin,
        expected: &Expected,
        options: &VerifyOptions,
        verification: &mut Verification,
    ) -> Result<()> {
        let Twin { mut probe, soc, optimization_level, model, outputs } = twin;
        self.report(Event::Stage("Compiling a twin that shows its inner tensors"));
        let (trial, names) = (self.try_plan(probe.plan(), soc, optimization_level)?, probe.names());
        let mut reference =
            Reference::start(self, &model, names.iter().filter(|it| !outputs.contains(it)).cloned().collect())?;
        for sample in &expected.samples.inputs {
            let on_cpu: HashMap<String, Tensor> =
                reference.run(&expected.samples.images.for_model(sample))?.into_iter().collect();
            let on_npu = trial.run(self, std::slice::from_ref(sample), options.device.as_ref())?.remove(0);
            let [inputs, actual] = [&sample[..], &on_npu[outputs.len()..]]
                .map(|named| Vec::from_iter(named.iter().map(|it| it.1.clone())));
            probe.add(&inputs, &actual, &Vec::from_iter(names.iter().map(|name| on_cpu[name].clone())))?;
        }

        let layers = probe.layers();
        let limit = |layer: &LayerError| options.tolerance.layer_limit(layer.precision);
        let drifts = |layer: &LayerError| layer.own.db() < limit(layer);
        let noisiest =
            || layers.iter().min_by(|a, b| a.own.db().total_cmp(&b.own.db())).filter(|_| !verification.passed);
        let culprit = match layers.iter().find(|layer| drifts(layer)) {
            Some(layer) => Some(finding(layer, "it is the first layer that drifts", limit(layer))),
            None => noisiest().map(|layer| {
                finding(layer, "no layer drifts by itself, but errors add up, and most come from here", limit(layer))
            }),
        };
        let severity = if verification.passed { Severity::Warning } else { Severity::Error };
        verification.findings.splice(..0, culprit.map(|finding| finding.with_severity(severity)));
        let check = |layer: &LayerError| LayerCheck {
            name: layer.tensor.clone(),
            node: layer.origin.name.clone(),
            op_type: layer.origin.op_type.clone(),
            precision: layer.precision,
            snr_db: layer.total.db(),
            own_snr_db: layer.own.db(),
            threshold_db: limit(layer),
            drift: drifts(layer).then_some(layer.cause),
        };
        verification.layers = Some(layers.iter().map(check).collect());
        Ok(())
    }
}

fn finding(layer: &LayerError, verdict: &str, limit: f64) -> Finding {
    let span = |[low, high]: [f32; 2]| format!("{low:.4} to {high:.4}");
    let (values, range) = (span(layer.values), layer.range.map(span).unwrap_or_default());
    let (why, fix) = match layer.cause {
        Drift::Clipping => (
            format!("clipping: its values run from {values}, and its encoding from {range}"),
            "Correct its encoding, or calibrate on data like this. --ranges min-max clips nothing that calibration saw.",
        ),
        Drift::CoarseScale => (
            format!("too coarse a scale: its values run from {values}, and its encoding from {range}"),
            "Correct its encoding, or give it more bits with --layer-precision or --target-snr.",
        ),
        Drift::CoarseWeights => (
            "a scale that clips its weights, or is too coarse for them or for a step inside it".to_owned(),
            "Correct their encoding, or give it more bits with --layer-precision or --target-snr.",
        ),
        Drift::Fp16Overflow => (
            format!("fp16 overflow: it, or a step inside it, goes beyond ±65504 (its values run from {values})"),
            "Rescale this part of the model, or compile with --precision w8a16, whose ranges follow the data.",
        ),
        _ => (
            "the lowering disagrees with the model by more than rounding explains".to_owned(),
            "Try another precision for it with --layer-precision, and please report it.",
        ),
    };
    let message = format!(
        "{verdict}: `{}` has a signal-to-noise ratio of {:.1} dB by its own error (the limit is {limit}), from {why}",
        layer.tensor,
        layer.own.db()
    );
    layer.origin.blame(Finding::error("layer-drift", message, fix))
}
