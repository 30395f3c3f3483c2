//! The inputs to verify on, with what is known of the outputs that they should give.

use std::path::Path;

use hexlift_compiler::{Parts, Program};
use hexlift_diag::Result;
use hexlift_ir::{Imported, InputRole};
use hexlift_runtime::TensorSpec;
use hexlift_target::Soc;
use hexlift_tensor::{Encoding, Tensor};

use super::{Images, generate};
use crate::{
    data::{Data, NamedTensors},
    toolchain::{self, Toolchain},
};

pub(crate) struct Samples {
    pub inputs: Vec<NamedTensors>,
    /// Whether calibration saw these very inputs.
    pub have_calibrated: bool,
    pub(super) images: Images,
    /// If the inputs were generated, how the model uses each.
    generated: Option<Vec<InputRole>>,
    outputs: Vec<ModelOutput>,
    /// For each chip, the program that was lowered for it.
    plans: Vec<(&'static Soc, Program)>,
}

struct ModelOutput {
    name: String,
    parts: Parts,
    /// What its integers stand for, if the model itself quantizes it.
    encoding: Option<Encoding>,
}

/// Inputs, with the CPU's outputs for them.
pub(crate) struct Expected {
    pub(super) samples: Samples,
    pub(super) outputs: Vec<NamedTensors>,
}

impl Samples {
    /// For a program as it was imported.
    pub fn of(program: &Imported, inputs: Vec<NamedTensors>) -> Self {
        let described = program.outputs().into_iter().zip(Parts::of_outputs(program)).zip(program.output_encodings());
        let outputs = described.map(|((port, parts), encoding)| ModelOutput { name: port.name, parts, encoding });
        Self {
            inputs,
            have_calibrated: false,
            images: Images::default(),
            generated: None,
            outputs: outputs.collect(),
            plans: Vec::new(),
        }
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
        for (index, (role, range)) in self.generated.iter().flatten().zip(ranges).enumerate() {
            let Some(range) = range.filter(|_| *role == InputRole::Data) else { continue };
            for (_, data) in self.inputs.iter_mut().map(|sample| &mut sample[index]) {
                if data.dtype().is_float() {
                    *data = generate::within(data, range);
                }
            }
        }
        self
    }

    pub fn add_plan(&mut self, soc: &'static Soc, program: Program) {
        self.plans.push((soc, program));
    }

    /// A binary knows its chip only by a number, which several parts share.
    pub(super) fn plan_for(&self, soc: &Soc) -> Option<&Program> {
        self.plans.iter().find(|(planned, _)| planned.model == soc.model).map(|(_, program)| program)
    }

    pub(super) fn are_generated(&self) -> bool {
        self.generated.is_some()
    }

    fn output(&self, name: &str) -> Option<&ModelOutput> {
        self.outputs.iter().find(|output| output.name == name)
    }

    /// An output that comes from a node on the CPU is one part.
    pub(super) fn parts_of(&self, name: &str, result: &Tensor) -> Parts {
        let traced = self.output(name).filter(|output| output.parts.elements() == result.ty().elements());
        traced.map_or_else(|| Parts::whole(result.shape()), |output| output.parts.clone())
    }

    /// An output that the model quantizes is compared as the numbers that it stands for.
    pub(super) fn as_reals(&self, name: &str, result: &Tensor) -> Tensor {
        match self.output(name).and_then(|output| output.encoding) {
            Some(encoding) if result.dtype().is_integer() => encoding.dequantize(result),
            _ => result.clone(),
        }
    }
}

pub(crate) fn samples_for(toolchain: &Toolchain, program: &Imported, data: Option<&Data>) -> Result<Samples> {
    let ports: Vec<_> = program.inputs().into_iter().map(|input| TensorSpec::new(input.name, input.ty)).collect();
    let inputs = data.map_or_else(|| generate::samples(program), |data| data.load(&toolchain.events, &ports))?;
    Ok(Samples { generated: data.is_none().then(|| program.input_roles()), ..Samples::of(program, inputs) })
}

pub(crate) fn run_reference(toolchain: &Toolchain, model: &Path, samples: Samples) -> Result<Expected> {
    let inputs: Vec<_> = samples.inputs.iter().map(|sample| samples.images.for_model(sample)).collect();
    Ok(Expected { outputs: toolchain::run_on_cpu(toolchain, model, &inputs)?, samples })
}
