//! `verify --layers`: builds the artifact's twin with its inner tensors as outputs, and names the layer at fault.

use std::{collections::HashMap, path::Path};

use hexlift_compiler::{Drift, LayerError, Precision, Probe};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_tensor::Tensor;
use serde::Serialize;

use super::{Expected, OutputResults, Verification, VerifyOptions, plan, replay::Replay};
use crate::{
    compile,
    data::NamedTensors,
    event::Event,
    toolchain::{Reference, Toolchain},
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

/// Builds and runs an artifact's plan with some of its inner tensors as further outputs.
struct Twin<'a> {
    toolchain: &'a Toolchain,
    replay: &'a Replay,
    expected: &'a Expected,
    options: &'a VerifyOptions,
}

impl Twin<'_> {
    /// Shows every tensor to the probe. Returns the model's own outputs for each sample.
    fn observe(&self, probe: &mut Probe, model: &Path) -> Result<Vec<NamedTensors>> {
        let (toolchain, samples, names) = (self.toolchain, &self.expected.samples, probe.names());
        let trial =
            compile::try_plan(toolchain, probe.plan(names.len()), self.replay.soc, self.replay.optimization_level)?;
        let outputs = &self.expected.outputs[0];
        let inner = names.iter().filter(|&name| outputs.iter().all(|(output, _)| output != name));
        let mut reference = Reference::start(toolchain, model, inner.cloned().collect())?;
        let mut results = Vec::new();
        for sample in &samples.inputs {
            let on_cpu: HashMap<String, Tensor> =
                reference.run(&samples.images.for_model(sample))?.into_iter().collect();
            let mut on_npu =
                trial.run(toolchain, std::slice::from_ref(sample), self.options.device.as_ref())?.remove(0);
            let inputs: Vec<_> = sample.iter().map(|(_, tensor)| tensor.clone()).collect();
            let tapped: Vec<_> = on_npu.drain(outputs.len()..).map(|(_, tensor)| tensor).collect();
            probe.add(&inputs, &tapped, &Vec::from_iter(names.iter().map(|name| on_cpu[name].clone())))?;
            results.push(on_npu);
        }
        Ok(results)
    }

    /// Whether the model's own outputs are what the plan says.
    fn follows_plan(&self, actual: &[NamedTensors]) -> bool {
        let samples = &self.expected.samples;
        let results = |(index, (name, _)): (usize, &(String, Tensor))| {
            let pair = |(actual, expected): (&NamedTensors, &NamedTensors)| {
                (samples.as_reals(name, &actual[index].1), samples.as_reals(name, &expected[index].1))
            };
            OutputResults { name: name.clone(), pairs: actual.iter().zip(&self.expected.outputs).map(pair).collect() }
        };
        let results: Vec<_> = self.expected.outputs[0].iter().enumerate().map(results).collect();
        plan::check(&self.replay.program, samples, &results).iter().all(|check| check.passed)
    }

    /// For a fault that vanishes when all tensors are exposed: how many of the first ones it takes.
    fn fewest_that_hide_the_fault(&self, probe: &Probe) -> Result<usize> {
        let (mut too_few, mut enough) = (None::<usize>, probe.names().len());
        while too_few.map_or(0, |count| count + 1) < enough {
            let count = too_few.map_or(0, |count| count.midpoint(enough));
            self.toolchain.report(Event::Stage(&format!("Compiling a twin that shows {count} inner tensor(s)")));
            let trial =
                compile::try_plan(self.toolchain, probe.plan(count), self.replay.soc, self.replay.optimization_level)?;
            let actual = trial.run(self.toolchain, &self.expected.samples.inputs, self.options.device.as_ref())?;
            if self.follows_plan(&actual) { enough = count } else { too_few = Some(count) }
        }
        Ok(enough)
    }

    /// Where a build that does not follow its plan goes wrong.
    fn locate_miscompile(&self, probe: &Probe, layers: &[LayerError], outputs: &[NamedTensors]) -> Result<Finding> {
        let fault = |message: String| Finding::error(Code::CompilerFault, message, plan::REPORT_FAULT);
        if let Some(layer) = layers.iter().find(|layer| layer.is_miscompiled) {
            let message = format!(
                "it is the first layer that the NPU does not compute as planned: `{}` has a signal-to-noise ratio of {:.1} dB by its own error",
                layer.tensor,
                layer.own.db()
            );
            return Ok(layer.origin.blame(fault(message)));
        }
        if !self.follows_plan(outputs) {
            return Ok(fault(
                "every layer is as planned, so the fault is in what moves or converts the outputs".to_owned(),
            ));
        }
        Ok(match self.fewest_that_hide_the_fault(probe)?.checked_sub(1).map(|last| &layers[last]) {
            Some(layer) => layer.origin.blame(fault(format!(
                "exposing inner tensors made the fault vanish. It does so with `{}`, so Qualcomm's compiler wrongly joins this node with its neighbours",
                layer.tensor
            ))),
            None => Finding::error(
                Code::CompilerFault,
                "the fault vanishes when the model is compiled again",
                "Compile it again: this artifact was made by another hexlift or SDK, or from other weights.",
            ),
        })
    }
}

pub(super) fn compare_layers(
    toolchain: &Toolchain,
    replay: Replay,
    model: &Path,
    expected: &Expected,
    options: &VerifyOptions,
    verification: &mut Verification,
) -> Result<()> {
    toolchain.report(Event::Stage("Compiling a twin that shows its inner tensors"));
    let twin = Twin { toolchain: toolchain, replay: &replay, expected, options };
    let mut probe = Probe::new(replay.program.clone());
    let outputs = twin.observe(&mut probe, model)?;

    let layers = probe.layers();
    let has_fault = verification.plan.iter().any(|check| !check.passed);
    let limit = |layer: &LayerError| options.tolerance.layer_limit(layer.precision);
    let drifts = |layer: &LayerError| layer.own.db() < limit(layer) || (has_fault && layer.is_miscompiled);
    let culprit = if has_fault {
        Some(twin.locate_miscompile(&probe, &layers, &outputs)?)
    } else if let Some(layer) = layers.iter().find(|layer| drifts(layer)) {
        Some(finding(layer, "it is the first layer that drifts", limit(layer)))
    } else if verification.passed {
        None
    } else {
        let verdict = "no layer drifts by itself, but errors add up, and most come from here";
        let noisiest = layers.iter().min_by(|a, b| a.own.db().total_cmp(&b.own.db()));
        noisiest.map(|layer| finding(layer, verdict, limit(layer)))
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
    layer.origin.blame(Finding::error(Code::LayerDrift, message, fix))
}
