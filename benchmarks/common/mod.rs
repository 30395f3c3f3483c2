//! A benchmark model with its data, as `export_models.py` and `make_samples.py` write them.

use std::path::Path;

use hexlift::{Data, InputShapes, QuantizeSettings, Result, Session, Soc, Tensor};
use hexlift_compiler::{Program, Quantizer, in_parallel};
use hexlift_onnx::Model;

pub struct Benchmark {
    pub program: Program,
    calibration: Vec<Vec<Tensor>>,
    pub tests: Vec<Vec<Tensor>>,
}

impl Benchmark {
    pub fn load(folder: &str, name: &str) -> Result<Self> {
        let (session, path) =
            (Session::builder().build()?, |suffix| Path::new(folder).join(format!("{name}.{suffix}")));
        let program = Program::import(&Model::load(&path("onnx"))?, &InputShapes::default())?;
        let inputs: Vec<_> = program.inputs().into_iter().map(|port| (port.name, port.ty)).collect();
        let read = |suffix| -> Result<Vec<Vec<Tensor>>> {
            let samples = session.read_data(&Data::Path(path(suffix)), &inputs)?;
            Ok(samples.into_iter().map(|sample| sample.into_iter().map(|(_, tensor)| tensor).collect()).collect())
        };
        Ok(Self { calibration: read("calibration")?, tests: read("test")?, program })
    }

    /// The float model's outputs for each test sample.
    pub fn expected(&self) -> Result<Vec<Vec<Tensor>>> {
        self.run(&self.program.clone().optimize())
    }

    /// The same of a build for SM8650, simulated on the CPU.
    pub fn quantized(&self, settings: &QuantizeSettings) -> Result<Vec<Vec<Tensor>>> {
        let mut quantizer = Quantizer::new(self.program.clone(), settings, true)?;
        quantizer
            .calibrate(self.calibration.len(), |index| Ok((index.to_string(), self.calibration[index].clone())))?;
        self.run(&quantizer.quantize(Soc::find("SM8650")?)?.program)
    }

    fn run(&self, program: &Program) -> Result<Vec<Vec<Tensor>>> {
        in_parallel(&self.tests, |sample| program.simulate(sample)).into_iter().collect()
    }
}
