//! `verify`: compares an artifact on the emulator or a device with its model on the CPU.

mod compare;
mod generate;
mod images;
mod layers;
mod pairing;
mod plan;
mod random;
mod replay;
mod samples;
mod tolerance;

use std::path::{Path, PathBuf};

use hexlift_compiler::{Precision, with_image_inputs};
use hexlift_diag::{Finding, Result};
use hexlift_frontend::onnx;
use hexlift_onnx::Model;
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    artifact::{Artifact, Interface},
    data::{Data, NamedTensors},
    event::Event,
    executor::Executor,
    remote::{DeviceRun, OnDevice},
    source::Source,
    toolchain::Toolchain,
};

pub use self::{
    compare::{Metric, OutputCheck},
    layers::LayerCheck,
    plan::PlanCheck,
    tolerance::Tolerance,
};
pub(crate) use self::{
    images::Images,
    random::check_not_random,
    samples::{Expected, Samples},
};
pub(crate) use self::{samples::run_reference, samples::samples_for};

/// What to compare.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// A context binary, `.pte`, EPContext model or DLC, made by any tool.
    pub artifact: PathBuf,
    /// The ONNX model that it should agree with, or its `.aimet` folder.
    pub model: PathBuf,
    /// The inputs to compare on. By default they are generated.
    pub data: Option<Data>,
    /// The graph or method to run, if the artifact has several. The default is `forward`.
    pub graph: Option<String>,
    /// How close the results must be.
    pub tolerance: Tolerance,
    /// The device to run on, in place of the emulator.
    pub device: Option<OnDevice>,
    /// Whether to compare the inner tensors too. The artifact must be hexlift's, and the model the one that it was made of.
    pub layers: bool,
    /// The errata whose workarounds the build left out, besides those that the settings name.
    pub(crate) disabled_workarounds: Vec<String>,
}

impl VerifyOptions {
    /// Compares on generated inputs, with the default tolerance.
    pub fn new(artifact: impl Into<PathBuf>, model: impl Into<PathBuf>) -> Self {
        Self {
            artifact: artifact.into(),
            model: model.into(),
            data: None,
            graph: None,
            tolerance: Tolerance::default(),
            device: None,
            layers: false,
            disabled_workarounds: Vec::new(),
        }
    }
}

/// How an artifact compared with its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether the NPU computed the plan, and every output is within its threshold.
    pub passed: bool,
    /// The number of samples, of all graphs together.
    pub samples: usize,
    /// Whether hexlift generated the inputs.
    pub generated_inputs: bool,
    /// Whether the samples are some that calibration saw, because there were too few to hold any out.
    pub calibration_inputs: bool,
    /// Whether a twin that shares no weights was run, because the emulator cannot load the artifact itself.
    pub unshared_twin: bool,
    /// Each output against the simulation of its plan. It is empty if hexlift cannot know or simulate the plan.
    pub plan: Vec<PlanCheck>,
    /// Each output of each graph and chip against the float model, at its worst sample and part.
    pub outputs: Vec<OutputCheck>,
    /// The inner tensors in the order in which they are computed, if they were asked for.
    #[serde(skip_deserializing)]
    pub layers: Option<Vec<LayerCheck>>,
    /// The latency and the libraries, if a device ran it.
    #[serde(skip_deserializing)]
    pub device: Option<DeviceRun>,
    /// An error for each output that failed, and a device's warnings.
    pub findings: Vec<Finding>,
}

pub(crate) fn verify(toolchain: &Toolchain, options: &VerifyOptions) -> Result<Verification> {
    let path = Source::of(&options.model)?.onnx;
    let model = Model::load(&path)?;
    let executor = Executor::choose(toolchain, &options.artifact, options.device.as_ref())?;
    let artifact = Artifact::open(toolchain, &options.artifact)?;
    let interface = executor.interface(&artifact, options.graph.as_deref())?;
    let forms = artifact.images(&interface);
    let data = options.data.as_ref().map(|data| artifact.data_for(toolchain, &interface, data));
    let shapes = pairing::open_shapes(&model, &interface.inputs, &forms);
    let program = if interface.host_graph.is_some() {
        onnx::import_hybrid(&model, &shapes)?
    } else {
        onnx::import(&model, &shapes, &Default::default())?
    };
    check_not_random(&model, &program, true)?;
    let images = Images::new(&program, forms);
    let samples = samples::samples_for(toolchain, &with_image_inputs(program, &images.forms)?, data.as_deref())?
        .passed_as(images);
    let ports = pairing::inputs(&samples.inputs[0], &interface.inputs)?.ports;
    let mut samples = samples.within(ports.into_iter().map(|port| interface.inputs[port].range));
    let disabled = [&toolchain.settings.disabled_workarounds[..], &options.disabled_workarounds].concat();
    let replay = match replay::Replay::of(disabled, &artifact, &interface, &path, &model, &shapes) {
        Err(error) if options.layers => return Err(error),
        replay => replay.ok(),
    };
    if let Some(replay) = &replay {
        samples.add_plan(replay.soc, replay.program.clone());
    }
    let expected = samples::run_reference(toolchain, &path, samples)?;
    let mut verification =
        compare(toolchain, executor, &interface, &expected, options.tolerance, artifact.precision(&interface))?;
    match replay {
        Some(replay) if options.layers => {
            layers::compare_layers(toolchain, replay, &path, &expected, options, &mut verification)?
        }
        Some(_) => verification.point_to_layers(&options.artifact, &options.model),
        None => {}
    }
    Ok(verification)
}

/// Runs the samples, and asks both questions of each output: did the NPU compute the plan, and is that close enough?
pub(crate) fn compare(
    toolchain: &Toolchain,
    mut executor: Executor,
    interface: &Interface,
    expected: &Expected,
    tolerance: Tolerance,
    precision: Precision,
) -> Result<Verification> {
    let samples = &expected.samples;
    let results = run_paired(toolchain, &mut executor, interface, expected)?;
    let soc = interface.calls.first().and_then(|call| call.soc());
    let mut plan = match soc.and_then(|soc| samples.plan_for(soc)) {
        Some(program) => {
            toolchain.report(Event::Stage("Simulating the plan on the CPU"));
            plan::check(program, samples, &results)
        }
        None => Vec::new(),
    };
    let mut outputs = Vec::new();
    for result in &results {
        let parts = samples.parts_of(&result.name, &result.pairs[0].1);
        for limit in tolerance.limits(precision, result.pairs[0].1.dtype().is_float()) {
            outputs.push(OutputCheck::new(&result.name, &parts, &result.pairs, limit));
        }
    }
    let (graph, soc) = (interface.name.to_owned(), soc.map(|soc| soc.part.clone()));
    plan.iter_mut().for_each(|check| (check.graph, check.soc) = (graph.clone(), soc.clone()));
    outputs.iter_mut().for_each(|check| (check.graph, check.soc) = (graph.clone(), soc.clone()));

    let follows_plan = !plan.is_empty();
    let failures: Vec<_> = outputs.iter().filter_map(|it| it.finding(samples.are_generated(), follows_plan)).collect();
    let (device, warnings) = executor.finish();
    let mut verification = Verification {
        passed: failures.is_empty(),
        samples: samples.inputs.len(),
        generated_inputs: samples.are_generated(),
        calibration_inputs: samples.have_calibrated,
        unshared_twin: false,
        plan: Vec::new(),
        outputs,
        layers: None,
        device,
        findings: [failures, warnings].concat(),
    };
    verification.add_plan_checks(plan);
    Ok(verification)
}

/// Each of the model's outputs, in its order.
fn run_paired(
    toolchain: &Toolchain,
    executor: &mut Executor,
    interface: &Interface,
    expected: &Expected,
) -> Result<Vec<OutputResults>> {
    let inputs = &expected.samples.inputs;
    let given = pairing::inputs(&inputs[0], &interface.inputs)?;
    let taken = expected.outputs.iter().map(|sample| pairing::outputs(sample, &interface.outputs));
    let taken = taken.collect::<Result<Vec<_>>>()?.swap_remove(0);
    for (what, _) in [("inputs", &given), ("outputs", &taken)].iter().filter(|(_, it)| it.by_position) {
        toolchain
            .report(Event::Notice(&format!("The artifact's {what} have other names, and are matched by position")));
    }
    let in_order = |sample: &NamedTensors| {
        let mut placed: Vec<_> = given.ports.iter().zip(sample).collect();
        placed.sort_by_key(|&(port, _)| port);
        placed.into_iter().map(|(_, named)| named.clone()).collect()
    };
    let actual = executor.execute(interface, &inputs.iter().map(in_order).collect::<Vec<_>>())?;

    let results = |(index, &port): (usize, &usize)| {
        let name = &expected.outputs[0][index].0;
        let pair = |(actual, on_cpu): (&NamedTensors, &NamedTensors)| {
            let on_cpu = interface.outputs[port].dequantized(on_cpu[index].1.clone());
            (expected.samples.as_reals(name, &actual[port].1), expected.samples.as_reals(name, &on_cpu))
        };
        OutputResults { name: name.clone(), pairs: actual.iter().zip(&expected.outputs).map(pair).collect() }
    };
    Ok(taken.ports.iter().enumerate().map(results).collect())
}

/// One output over all samples.
struct OutputResults {
    name: String,
    /// The NPU's tensor and the CPU's.
    pairs: Vec<(Tensor, Tensor)>,
}

impl Verification {
    /// More bits are no cure for a miscompile, so its finding takes the place of those that would advise them.
    pub(crate) fn add_plan_checks(&mut self, checks: Vec<PlanCheck>) {
        let faults: Vec<_> = checks.iter().filter_map(PlanCheck::finding).collect();
        if !faults.is_empty() {
            self.passed = false;
            self.findings.retain(|finding| !finding.is_error());
            self.findings.splice(..0, faults);
        }
        self.plan = checks;
    }

    /// Adds to each failure's fix the command that looks inside.
    pub(crate) fn point_to_layers(&mut self, artifact: &Path, model: &Path) {
        let [artifact, model] = [artifact, model].map(|path| hexlift_device::quote(&path.to_string_lossy()));
        let advice = format!(
            " To find the layer at fault, run `hexlift verify {artifact} --against {model} --layers`, with any --input."
        );
        self.findings.iter_mut().filter(|it| it.is_error()).for_each(|failure| failure.fix += &advice);
    }

    /// The verification of two graphs of one chip, or with `same_samples` of the same graphs for two chips.
    pub(crate) fn merge(mut self, other: Self, same_samples: bool) -> Self {
        self.passed &= other.passed;
        self.samples += if same_samples { 0 } else { other.samples };
        self.calibration_inputs |= other.calibration_inputs;
        self.plan.extend(other.plan);
        self.outputs.extend(other.outputs);
        self.findings.extend(other.findings);
        self
    }
}
