//! An ExecuTorch program, with a method for each graph.

use std::{collections::HashSet, path::Path};

use hexlift_artifact::{FileDigest, FileKind, pte};
use hexlift_compiler::Plan;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::ExecuTorch;

use super::{Contents, OutputFormat, write_hashed};
use crate::{compile::CompileOptions, toolchain::sdk::Sdk};

pub(super) struct Pte;

fn release(options: &CompileOptions) -> ExecuTorch {
    options.executorch.unwrap_or(ExecuTorch::NEWEST)
}

impl OutputFormat for Pte {
    fn extension(&self) -> &'static str {
        "pte"
    }

    fn purpose(&self) -> &'static str {
        "ExecuTorch"
    }

    fn kind(&self) -> FileKind {
        FileKind::Pte
    }

    fn check(&self, options: &CompileOptions, is_chosen: bool) -> Result<()> {
        let Some(release) = options.executorch else {
            return Ok(());
        };
        if !is_chosen {
            let fix = "Name the output as in -o model.pte.";
            return Err(Error::bad_input(
                Code::Usage,
                "--executorch applies only to a .pte",
                fix,
            ));
        }
        if release < ExecuTorch::OLDEST_WRITTEN {
            let message = format!("hexlift does not write files for ExecuTorch {release}");
            let fix = format!("Upgrade the app to {} or later.", ExecuTorch::OLDEST_WRITTEN);
            return Err(Error::bad_input(Code::Usage, message, fix));
        }
        Ok(())
    }

    fn warnings(&self, options: &CompileOptions, sdk: &Sdk) -> Vec<Finding> {
        let release = release(options);
        let ours = sdk.version;
        let Some(usual) = release.usual_sdk().filter(|&usual| usual < ours) else {
            return Vec::new();
        };
        let message = format!(
            "ExecuTorch {release} usually comes with QAIRT {usual}, which cannot load a context made by {ours}"
        );
        let fix = format!("Ship the libraries of QAIRT {ours} or newer in the app, or pass the app's SDK with --sdk.");
        vec![Finding::warning(Code::ContextNewerThanRuntime, message, fix)]
    }

    fn only_graph_name(&self) -> Option<&'static str> {
        Some("forward")
    }

    fn name_ports(&self, plan: &mut Plan) {
        for (position, &(_, index)) in plan.inputs.iter().enumerate() {
            plan.tensors[index].name = pte::input_name(position, &plan.tensors[index].name);
        }
        for &(_, index) in &plan.outputs {
            plan.tensors[index].name = pte::output_name(&plan.tensors[index].name);
        }
        // The runtime reads only how a name begins, so a clash is settled at its end.
        let mut taken = HashSet::new();
        for tensor in &mut plan.tensors {
            while !taken.insert(tensor.name.clone()) {
                tensor.name.push('_');
            }
        }
    }

    fn write(&self, contents: &Contents, path: &Path) -> Result<FileDigest> {
        let binary = contents.binary.bytes()?;
        let program = pte::Program {
            binary: &binary,
            graphs: contents.graphs,
            soc: contents.soc,
            shares_weights: contents.binary.shares_weights,
            uses_fp16: contents.uses_fp16,
            layout: release(contents.options).layout(),
        };
        write_hashed(path, |mut file| pte::write(&mut file, program))
    }
}
