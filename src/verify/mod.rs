//! `verify`: compares an artifact on the emulator or a device with its model on the CPU.

mod compare;
mod generate;
mod images;
mod layers;
mod pairing;
mod reference;
mod tolerance;

use std::path::{Path, PathBuf};

use hexlift_compiler::{InputRole, Program};
use hexlift_onnx::Model;
use serde::{Deserialize, Serialize};

pub use self::{
    compare::{Metric, OutputCheck},
    layers::LayerCheck,
    tolerance::Tolerance,
};
pub(crate) use self::{images::Images, reference::Reference};
use crate::{
    Data, DeviceRun, Encoding, Event, Finding, NamedTensors, OnDevice, Precision, Result, Session, Tensor,
    artifact::{Artifact, Interface},
    place::Place,
    port::Port,
    source::Source,
};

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
        }
    }
}

/// How an artifact compared with its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether every output is within its threshold.
    pub passed: bool,
    /// The number of samples, of all graphs together.
    pub samples: usize,
    /// Whether hexlift generated the inputs.
    pub generated_inputs: bool,
    /// Whether a twin that shares no weights was run, because the emulator cannot load the artifact itself.
    pub unshared_twin: bool,
    /// Each output of each graph and chip, at its worst sample.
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

/// Inputs for a model.
pub(crate) struct Samples {
    inputs: Vec<NamedTensors>,
    /// If they were generated, how the model uses each.
    generated: Option<Vec<InputRole>>,
    /// The outputs that the model quantizes. They are compared as the numbers that they stand for.
    encoded: Vec<(String, Encoding)>,
    images: Images,
}

pub(crate) fn encoded_outputs(program: &Program) -> Vec<(String, Encoding)> {
    let outputs = program.outputs().into_iter().zip(program.output_encodings());
    outputs.filter_map(|(port, encoding)| Some((port.name, encoding?))).collect()
}

impl Samples {
    pub fn given(inputs: Vec<NamedTensors>, encoded: Vec<(String, Encoding)>) -> Self {
        Self { inputs, generated: None, encoded, images: Images::default() }
    }

    /// Notes which of the inputs are not in the model's own form.
    pub fn passed_as(self, images: Images) -> Self {
        Self { images, ..self }
    }

    pub fn first(&self) -> &NamedTensors {
        &self.inputs[0]
    }

    /// Keeps generated inputs within the ranges of those that are quantized.
    pub fn within(mut self, ranges: impl IntoIterator<Item = Option<[f32; 2]>>) -> Self {
        for (((_, data), role), range) in self.inputs[0].iter_mut().zip(self.generated.iter().flatten()).zip(ranges) {
            if let Some(range) = range.filter(|_| *role == InputRole::Data && data.dtype().is_float()) {
                *data = generate::within(data, range);
            }
        }
        self
    }
}

/// Inputs, with the CPU's outputs for them.
pub(crate) struct Expected {
    samples: Samples,
    outputs: Vec<NamedTensors>,
}

impl Session {
    /// Runs an artifact on the emulator or a device and a model in ONNX Runtime, and compares their outputs.
    ///
    /// Outputs that differ are not an error: check [`Verification::passed`].
    pub fn verify(&self, options: &VerifyOptions) -> Result<Verification> {
        let path = Source::of(&options.model)?.onnx;
        let model = Model::load(&path)?;
        let place = Place::choose(self, &options.artifact, options.device.as_ref())?;
        let artifact = Artifact::open(self, &options.artifact)?;
        let interface = place.interface(&artifact, options.graph.as_deref())?;
        let forms = artifact.images(&interface);
        let data = options.data.as_ref().map(|data| data.for_forms(&forms));
        let shapes = pairing::open_shapes(&model, &interface.inputs, &forms);
        let program = Program::import(&model, &shapes)?;
        let images = Images::new(&program, forms);
        let samples = self.samples_for(&program.with_images(&images.forms)?, data.as_deref())?.passed_as(images);
        let ports = pairing::inputs(&samples.inputs[0], &interface.inputs)?.ports;
        let samples = samples.within(ports.into_iter().map(|port| interface.inputs[port].range));
        let twin =
            options.layers.then(|| layers::Twin::of(&artifact, &interface, &path, &model, &shapes)).transpose()?;
        let expected = self.run_reference(&path, samples)?;
        let mut verification =
            self.compare(place, &interface, &expected, options.tolerance, artifact.precision(&interface))?;
        match twin {
            Some(twin) => self.compare_layers(twin, &expected, options, &mut verification)?,
            None if artifact.manifest.is_some() && interface.frame.is_none() => {
                verification.point_to_layers(&options.artifact, &options.model)
            }
            None => {}
        }
        Ok(verification)
    }

    pub(crate) fn samples_for(&self, program: &Program, data: Option<&Data>) -> Result<Samples> {
        let ports: Vec<_> = program.inputs().into_iter().map(Port::from).collect();
        let inputs = data.map_or_else(|| Ok(vec![generate::inputs(program)]), |data| data.load(self, &ports))?;
        Ok(Samples {
            inputs,
            generated: data.is_none().then(|| program.input_roles()),
            encoded: encoded_outputs(program),
            images: Images::default(),
        })
    }

    pub(crate) fn run_reference(&self, model: &Path, samples: Samples) -> Result<Expected> {
        let inputs: Vec<_> = samples.inputs.iter().map(|sample| samples.images.for_model(sample)).collect();
        Ok(Expected { outputs: self.run_on_cpu(model, &inputs)?, samples })
    }

    pub(crate) fn compare(
        &self,
        mut place: Place,
        interface: &Interface,
        expected: &Expected,
        tolerance: Tolerance,
        precision: Precision,
    ) -> Result<Verification> {
        let (inputs, generated) = (&expected.samples.inputs, expected.samples.generated.is_some());
        let given = pairing::inputs(&inputs[0], &interface.inputs)?;
        let taken = expected.outputs.iter().map(|sample| pairing::outputs(sample, &interface.outputs));
        let taken = taken.collect::<Result<Vec<_>>>()?.swap_remove(0);
        for (what, _) in [("inputs", &given), ("outputs", &taken)].iter().filter(|(_, it)| it.by_position) {
            self.report(Event::Notice(&format!("The artifact's {what} have other names, and are matched by position")));
        }
        let in_order = |sample: &NamedTensors| {
            let mut placed: Vec<_> = given.ports.iter().zip(sample).collect();
            placed.sort_by_key(|&(port, _)| port);
            placed.into_iter().map(|(_, named)| named.clone()).collect()
        };
        let actual = place.execute(interface, &inputs.iter().map(in_order).collect::<Vec<_>>())?;

        let check_output = |(index, &port): (usize, &usize)| {
            let encoded = expected.samples.encoded.iter().find(|(name, _)| *name == expected.outputs[0][index].0);
            let as_reals = |it: Tensor| {
                encoded.filter(|_| it.dtype().is_integer()).map_or(it.clone(), |(_, encoding)| encoding.dequantize(&it))
            };
            let pair = |(actual, expected): (&NamedTensors, &NamedTensors)| {
                (
                    as_reals(actual[port].1.clone()),
                    as_reals(interface.outputs[port].as_reals(expected[index].1.clone())),
                )
            };
            let (pairs, name): (Vec<_>, _) =
                (actual.iter().zip(&expected.outputs).map(pair).collect(), &expected.outputs[0][index].0);
            tolerance.limits(precision, pairs[0].1.dtype().is_float()).into_iter().map(move |limit| {
                let mut check = OutputCheck::new(name, &pairs, limit);
                interface.name.clone_into(&mut check.graph);
                check.soc = interface.calls.first().and_then(|call| call.soc()).map(|soc| soc.part.clone());
                check
            })
        };
        let outputs: Vec<OutputCheck> = taken.ports.iter().enumerate().flat_map(check_output).collect();
        let failures: Vec<Finding> = outputs.iter().filter_map(|check| check.finding(generated)).collect();
        let (device, warnings) = place.finish();
        Ok(Verification {
            passed: failures.is_empty(),
            samples: inputs.len(),
            generated_inputs: generated,
            unshared_twin: false,
            outputs,
            layers: None,
            device,
            findings: [failures, warnings].concat(),
        })
    }
}

impl Verification {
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
        self.outputs.extend(other.outputs);
        self.findings.extend(other.findings);
        self
    }
}
