//! A benchmark model with its data, as `export_models.py` and `make_samples.py` write them.

use std::path::Path;

use hexlift::{Data, InputShapes, QuantizeSettings, Result, Session, Soc, Tensor};
use hexlift_compiler::{PassOptions, Program, QuantizeSetup, Quantizer, Sample, optimize};
use hexlift_frontend::onnx;
use hexlift_ir::Imported;
use hexlift_onnx::Model;
use rayon::prelude::*;

pub struct Benchmark {
    pub model: Imported,
    pub calibration: Vec<Vec<Tensor>>,
    pub tests: Vec<Vec<Tensor>>,
}

impl Benchmark {
    pub fn load(folder: &str, name: &str) -> Result<Self> {
        let (session, path) = (Session::builder().build()?, |suffix| {
            Path::new(folder).join(format!("{name}.{suffix}"))
        });
        let model = onnx::import(
            &Model::load(&path("onnx"))?,
            &InputShapes::default(),
            &Default::default(),
        )?;
        let inputs: Vec<_> = model.inputs().into_iter().map(|port| (port.name, port.ty)).collect();
        let read = |suffix| -> Result<Vec<Vec<Tensor>>> {
            let samples = session.read_data(&Data::Path(path(suffix)), &inputs)?;
            Ok(samples
                .into_iter()
                .map(|sample| sample.into_iter().map(|(_, tensor)| tensor).collect())
                .collect())
        };
        Ok(Self {
            calibration: read("calibration")?,
            tests: read("test")?,
            model,
        })
    }

    /// The float model's outputs for each test sample.
    pub fn expected(&self) -> Result<Vec<Vec<Tensor>>> {
        self.run(&self.float_program())
    }

    /// The same of a build for SM8650, simulated on the CPU.
    pub fn quantized(&self, settings: &QuantizeSettings) -> Result<Vec<Vec<Tensor>>> {
        self.run(&self.quantized_program(settings)?)
    }

    pub fn float_program(&self) -> Program {
        optimize(&self.model, &PassOptions::default()).in_fp16()
    }

    pub fn quantized_program(&self, settings: &QuantizeSettings) -> Result<Program> {
        let setup = QuantizeSetup::new(&self.model, settings, Default::default(), true)?;
        let mut quantizer = Quantizer::new(
            optimize(&self.model, &setup.pass_options(PassOptions::default())),
            &setup,
        )?;
        quantizer.calibrate(self.calibration.len(), |index| {
            Ok(Sample {
                name: index.to_string(),
                inputs: self.calibration[index].clone(),
            })
        })?;
        Ok(quantizer.quantize(Soc::find("SM8650")?)?.program)
    }

    fn run(&self, program: &Program) -> Result<Vec<Vec<Tensor>>> {
        self.tests.par_iter().map(|sample| program.simulate(sample)).collect()
    }
}
