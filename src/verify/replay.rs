//! Makes an artifact's plan again, from its model, its manifest and its encodings.

use std::path::Path;

use hexlift_artifact::{FileDigest, Manifest};
use hexlift_compiler::{
    Choice, Encodings, PassOptions, Program, QuantizeSettings, QuantizeSetup, Quantizer, Target, optimize,
    with_image_inputs,
};
use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::onnx::{self, InputShapes};
use hexlift_onnx::Model;
use hexlift_target::Soc;

use crate::artifact::{Artifact, Interface};

pub(super) struct Replay {
    /// Optimized or quantized, and ready to be lowered.
    pub program: Program,
    pub soc: &'static Soc,
    pub optimization_level: Option<u8>,
}

impl Replay {
    /// The errors are for `--layers`, which cannot do without it.
    pub fn of(
        disabled_workarounds: Vec<String>,
        artifact: &Artifact,
        interface: &Interface,
        path: &Path,
        model: &Model,
        shapes: &InputShapes,
    ) -> Result<Self> {
        if interface.host_graph.is_some() {
            let message = "--layers cannot look inside an artifact that leaves nodes to the CPU";
            return Err(Error::bad_input(
                Code::Usage,
                message,
                "Cut the model before those nodes, and compile that part.",
            ));
        }
        let (Some(manifest), Some(record)) = (&artifact.manifest, artifact.record_of(interface)) else {
            let message = format!(
                "`{}` has no manifest, and --layers has to build it again to look inside",
                interface.path.display()
            );
            return Err(Error::bad_input(
                Code::Usage,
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
                Code::ModelMismatch,
                message,
                format!("Pass `{}` as it was then, or compile again.", record.source.file),
            ));
        }
        let (soc, saved) =
            (Soc::find(&manifest.target.soc)?, Manifest::encodings_path(interface.path, &manifest.graphs, record));
        let images = artifact.images(interface);
        let target = Target { soc: Some(soc), sdk: None };
        let passes =
            PassOptions { target, disabled: disabled_workarounds.into_iter().collect(), ..PassOptions::default() };
        let program = if manifest.target.precision == "fp16" {
            let exact: Vec<_> = manifest.exact.iter().filter_map(|form| form.parse().ok()).collect();
            let made = |choice: &Choice| Some((*choice, *manifest.choices.get(choice.name())?));
            let choices = Choice::ALL.iter().filter_map(made).collect();
            let imported = with_image_inputs(onnx::import(model, shapes, &Default::default())?, &images)?;
            optimize(&imported, &PassOptions { choices, exact, ..passes }).in_fp16()
        } else {
            let digest = saved.exists().then(|| FileDigest::of_file(&saved)).transpose()?;
            if !manifest.encodings.iter().any(|it| Some(&it.digest) == digest.as_ref()) {
                let state = if digest.is_some() { "has changed since" } else { "is missing" };
                let message = format!(
                    "--layers needs the encodings that the artifact was compiled with, and `{}` {state}",
                    saved.display()
                );
                return Err(Error::refused(
                    Code::EncodingsMismatch,
                    message,
                    "Compile again, with --encodings if you edited the file.",
                ));
            }
            let encodings = Encodings::load(&saved)?;
            let imported = with_image_inputs(onnx::import(model, shapes, &encodings.imported())?, &images)?;
            let setup = QuantizeSetup::new(&imported, &QuantizeSettings::default(), encodings, false)?;
            Quantizer::new(optimize(&imported, &setup.pass_options(passes)), &setup)?.quantize(soc)?.program
        };
        Ok(Self { program, soc, optimization_level: manifest.optimization_level })
    }
}
