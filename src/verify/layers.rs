//! `verify --layers`: makes a debug build, whose inner tensors are outputs too, and names the layer at fault.

use hexlift_compiler::{Drift, LayerError, Precision, Probe, Program};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_ir::Port;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;
use serde::Serialize;

use super::{Reference, Samples, Tolerance, Verification, plan};
use crate::{
    data::NamedTensors,
    event::Event,
    remote::OnDevice,
    stages::{CpuReference, ScratchBuild, tensors},
    toolchain::Toolchain,
};

/// How one inner tensor compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerCheck {
    /// The tensor's name in the model.
    pub name: String,
    /// The node that computes it. An activation that only clips is counted with the layer before it.
    pub node: String,
    /// That node's operator, or `input`.
    pub op_type: String,
    /// How it is computed.
    pub precision: Precision,
    /// The ratio of signal to noise against the CPU's tensor, in decibels.
    pub snr_db: f64,
    /// The same for only the noise that this layer added to what it was given.
    pub own_snr_db: f64,
    /// The least `own_snr_db` that passes.
    pub threshold_db: f64,
    /// The cause of its error, if it is below the threshold.
    pub drift: Option<Drift>,
}

impl LayerCheck {
    /// `has_fault` is whether the NPU did not compute the plan of the layer's graph.
    fn new(layer: &LayerError, tolerance: Tolerance, has_fault: bool) -> Self {
        let threshold_db = tolerance.layer_limit(layer.precision);
        let fails = layer.own.db() < threshold_db || (has_fault && layer.is_miscompiled);
        Self {
            name: layer.tensor.clone(),
            node: layer.origin.name.clone(),
            op_type: layer.origin.op_type.clone(),
            precision: layer.precision,
            snr_db: layer.total.db(),
            own_snr_db: layer.own.db(),
            threshold_db,
            drift: fails.then_some(layer.cause),
        }
    }
}

/// Builds and runs one graph with some of its inner tensors as further outputs.
pub(crate) struct DebugBuild<'a> {
    pub toolchain: &'a Toolchain,
    pub cpu: &'a CpuReference,
    /// The inputs of the whole model, and the description of this graph's outputs.
    pub samples: &'a Samples,
    pub program: &'a Program,
    pub soc: &'static Soc,
    pub optimization_level: Option<u8>,
    pub device: Option<&'a OnDevice>,
}

/// What a debug build with every inner tensor gave.
struct Observed {
    probe: Probe,
    /// The graph's own inputs, and its outputs on the CPU.
    reference: Reference,
    /// Its outputs on the NPU.
    outputs: Vec<NamedTensors>,
}

impl DebugBuild<'_> {
    /// The error of each layer. `has_fault` is whether the NPU did not compute the graph's plan.
    pub fn layer_checks(&self, tolerance: Tolerance, has_fault: bool) -> Result<Vec<LayerCheck>> {
        Ok(self
            .observe()?
            .probe
            .layers()
            .iter()
            .map(|layer| LayerCheck::new(layer, tolerance, has_fault))
            .collect())
    }

    fn compile(&self, probe: &Probe, inner_count: usize) -> Result<ScratchBuild> {
        ScratchBuild::new(
            self.toolchain,
            probe.plan(inner_count),
            self.soc,
            self.optimization_level,
        )
    }

    fn observe(&self) -> Result<Observed> {
        let names = |ports: Vec<Port>| Vec::from_iter(ports.into_iter().map(|port| port.name));
        let input_names = names(self.program.inputs());
        let output_names = names(self.program.outputs());
        let mut probe = Probe::new(self.program.clone());
        let inner_names = probe.names();
        let build = self.compile(&probe, inner_names.len())?;
        let mut run_on_cpu = self
            .cpu
            .load(self.toolchain, [&input_names[..], &output_names, &inner_names].concat())?;

        let mut samples = self.samples.with_inputs(Vec::new());
        let mut expected = Vec::new();
        let mut outputs = Vec::new();
        for sample in &self.samples.inputs {
            let on_cpu = run_on_cpu(sample)?;
            let inputs = on_cpu.pick_inputs(&input_names);
            let mut on_npu = build
                .run(self.toolchain, std::slice::from_ref(&inputs), self.device)?
                .remove(0);
            let inner = tensors(on_npu.split_off(output_names.len()));
            probe.add(&tensors(inputs.clone()), &inner, &tensors(on_cpu.pick(&inner_names)))?;
            samples.inputs.push(inputs);
            expected.push(on_cpu.pick(&output_names));
            outputs.push(on_npu);
        }
        Ok(Observed {
            probe,
            reference: Reference::of_graph(samples, expected),
            outputs,
        })
    }

    /// Whether the graph's own outputs are what the plan says.
    fn follows_plan(&self, reference: &Reference, actual: &[NamedTensors]) -> bool {
        let results: Vec<_> = (0..reference.outputs[0].len())
            .map(|output| reference.results(output, actual.iter().map(|sample| &sample[output].1), Tensor::clone))
            .collect();
        plan::check(self.program, reference, &results)
            .iter()
            .all(|check| check.passed)
    }

    /// For a fault that vanishes when all tensors are exposed: bisects for how many of the first ones it takes.
    fn fewest_that_hide_the_fault(&self, Observed { probe, reference, .. }: &Observed) -> Result<usize> {
        let mut too_few = None::<usize>;
        let mut enough = probe.names().len();
        while too_few.map_or(0, |count| count + 1) < enough {
            let count = too_few.map_or(0, |count| count.midpoint(enough));
            self.toolchain.report(Event::Stage(&format!(
                "Compiling a debug build with {count} inner tensor(s)"
            )));
            let actual = self
                .compile(probe, count)?
                .run(self.toolchain, &reference.samples.inputs, self.device)?;
            if self.follows_plan(reference, &actual) {
                enough = count
            } else {
                too_few = Some(count)
            }
        }
        Ok(enough)
    }

    /// Where a build that does not follow its plan goes wrong.
    fn locate_miscompile(&self, observed: &Observed, layers: &[LayerError]) -> Result<Finding> {
        let fault = |message: String| Finding::error(Code::CompilerFault, message, plan::REPORT_FAULT);
        if let Some(layer) = layers.iter().find(|layer| layer.is_miscompiled) {
            let message = format!(
                "it is the first layer that the NPU does not compute as planned: `{}` has a signal-to-noise ratio of {:.1} dB by its own error",
                layer.tensor,
                layer.own.db()
            );
            return Ok(layer.origin.blame(fault(message)));
        }
        if !self.follows_plan(&observed.reference, &observed.outputs) {
            return Ok(fault(
                "every layer is as planned, so the fault is in what moves or converts the outputs".to_owned(),
            ));
        }
        Ok(match self.fewest_that_hide_the_fault(observed)?.checked_sub(1).map(|last| &layers[last]) {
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

/// Adds the layers of a model's graphs to its verification, with a finding for the one at fault.
pub(super) fn compare(builds: Vec<DebugBuild>, tolerance: Tolerance, verification: &mut Verification) -> Result<()> {
    let has_fault = verification.plan.iter().any(|check| !check.passed);
    let mut layers = Vec::new();
    let mut miscompile = None;
    for build in builds {
        build
            .toolchain
            .report(Event::Stage("Compiling a debug build that shows its inner tensors"));
        let observed = build.observe()?;
        let of_graph = observed.probe.layers();
        if has_fault {
            miscompile = Some(build.locate_miscompile(&observed, &of_graph)?);
        }
        layers.extend(of_graph);
    }

    let limit = |layer: &LayerError| tolerance.layer_limit(layer.precision);
    let culprit = if has_fault {
        miscompile
    } else if let Some(layer) = layers.iter().find(|layer| layer.own.db() < limit(layer)) {
        Some(finding(
            layer,
            "it is the first layer whose error is over the limit",
            limit(layer),
        ))
    } else if verification.passed {
        None
    } else {
        let verdict = "no layer is over the limit by itself, but errors add up, and most come from here";
        let noisiest = layers.iter().min_by(|a, b| a.own.db().total_cmp(&b.own.db()));
        noisiest.map(|layer| finding(layer, verdict, limit(layer)))
    };
    if let Some(culprit) = culprit {
        let severity = if verification.passed {
            Severity::Warning
        } else {
            Severity::Error
        };
        verification.findings.insert(0, culprit.with_severity(severity));
    }
    verification.layers = Some(
        layers
            .iter()
            .map(|layer| LayerCheck::new(layer, tolerance, has_fault))
            .collect(),
    );
    Ok(())
}

fn finding(layer: &LayerError, verdict: &str, limit: f64) -> Finding {
    let span = |[low, high]: [f32; 2]| format!("{low:.4} to {high:.4}");
    let values = span(layer.values);
    let range = layer.range.map(span).unwrap_or_default();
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
            "a scale that clips its weights, or is too coarse for them or for a tensor inside it".to_owned(),
            "Correct their encoding, or give it more bits with --layer-precision or --target-snr.",
        ),
        Drift::Fp16Overflow => (
            format!("fp16 overflow: it, or a tensor inside it, goes beyond ±65504 (its values run from {values})"),
            "Rescale this part of the model, or compile with --precision w8a16, whose ranges follow the data.",
        ),
        _ => (
            "a difference between its lowering and the model that rounding does not explain".to_owned(),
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
