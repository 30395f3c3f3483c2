//! A tiny model whose result is known.

use std::path::PathBuf;

use hexlift_compiler::Precision;
use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::GraphBuilder;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;
use tempfile::TempDir;

use crate::{
    compile::{self, CompileOptions},
    data::{Data, NamedTensors},
    remote::OnDevice,
    run::{self, RunOptions},
    toolchain::{self, Toolchain},
};

const INPUT: [f32; 4] = [-2.0, 0.5, 1.0, 3.0];

/// `y = relu(x + x)`, which is exact in fp16, and nearly so in fixed point.
pub(crate) struct SmokeTest(TempDir);

impl SmokeTest {
    pub fn new() -> Result<Self> {
        let mut model = GraphBuilder::new(17);
        let x = model.input("x", &[1, INPUT.len()]);
        let sum = model.op("Add", [&x, &x]);
        let y = model.op("Relu", [&sum]);
        model.output("y", &y);
        let smoke_test = Self(tempfile::tempdir()?);
        fs_err::write(smoke_test.model(), model.to_bytes())?;
        Ok(smoke_test)
    }

    fn model(&self) -> PathBuf {
        self.0.path().join("doctor.onnx")
    }

    pub fn on_npu(&self, toolchain: &Toolchain, soc: &'static Soc, device: Option<OnDevice>) -> Result<()> {
        self.on_npu_in(
            if soc.fp16 { Precision::Fp16 } else { Precision::W8A16 },
            toolchain,
            soc,
            device,
        )
    }

    pub fn on_npu_in(
        &self,
        precision: Precision,
        toolchain: &Toolchain,
        soc: &'static Soc,
        device: Option<OnDevice>,
    ) -> Result<()> {
        let binary = self.model().with_extension("bin");
        let mut options = CompileOptions::new(self.model(), soc);
        options.output = Some(binary.clone());
        options.verify = false;
        if precision != Precision::Fp16 {
            options.quantize.precision = Some(precision);
            options.calibration = vec![Data::Samples(samples())];
        }
        compile::compile(toolchain, &options)?;
        judge(
            &run::run(
                toolchain,
                &RunOptions {
                    device,
                    ..RunOptions::new(binary, Data::Samples(samples()))
                },
            )?
            .samples,
        )
    }

    pub fn on_cpu(&self, toolchain: &Toolchain) -> Result<()> {
        judge(&toolchain::run_on_cpu(toolchain, &self.model(), &samples())?)
    }
}

fn samples() -> Vec<NamedTensors> {
    vec![vec![("x".to_owned(), Tensor::from_f32(&[1, INPUT.len()], INPUT))]]
}

fn judge(outputs: &[NamedTensors]) -> Result<()> {
    let found = outputs[0][0].1.to_f32();
    let expected = INPUT.map(|x| (x + x).max(0.0));
    if found
        .iter()
        .zip(expected)
        .all(|(found, expected)| (found - expected).abs() < 0.05)
    {
        return Ok(());
    }
    let message = format!("a tiny graph gave {found:?}, not {expected:?}");
    Err(Error::refused(
        Code::VerificationFailed,
        message,
        "Install the SDK again. If that does not help, please report it.",
    ))
}
