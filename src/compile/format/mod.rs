//! The files in which runtimes take a context binary. A format is one file here, and a line in [`FORMATS`].

mod binary;
mod epcontext;
mod executorch;
mod litert;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use hexlift_artifact::{FileDigest, FileKind, GraphRecord, Hasher};
use hexlift_compiler::Plan;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_frontend::{Signature, Split};
use hexlift_target::Soc;
use hexlift_tensor::Encoding;

use super::{CompileOptions, package::ContextBinary};
use crate::toolchain::sdk::Sdk;

const FORMATS: &[&dyn OutputFormat] = &[
    &binary::Binary,
    &executorch::Pte,
    &litert::Dispatched,
    &epcontext::EpContext,
];

pub(super) trait OutputFormat: Sync {
    /// The extension that picks it.
    fn extension(&self) -> &'static str;

    /// What it is for, in a message.
    fn purpose(&self) -> &'static str;

    /// The kind of file that it may replace.
    fn kind(&self) -> FileKind;

    /// Checks the options that belong to it. It is called for every format, so that each can refuse its own options
    /// where another `is_chosen`.
    fn check(&self, _options: &CompileOptions, _is_chosen: bool) -> Result<()> {
        Ok(())
    }

    /// What an app must know before it loads the file.
    fn warnings(&self, _options: &CompileOptions, _sdk: &Sdk) -> Vec<Finding> {
        Vec::new()
    }

    /// The name that its runtime expects of the only graph. By default a graph is named after its model's file.
    fn only_graph_name(&self) -> Option<&'static str> {
        None
    }

    /// Whether its runtime calls a graph by the name of its model's signature, if that has one.
    fn keeps_signatures(&self) -> bool {
        false
    }

    /// Gives a plan's inputs and outputs the names and the form that its runtime expects.
    fn name_ports(&self, _plan: &mut Plan) {}

    /// Whether its runtime would confuse the graphs of two contexts that have the same name.
    fn needs_unique_names(&self) -> bool {
        false
    }

    /// The files for one chip, given the output's path and the models' names. By default one holds them all.
    fn files(&self, path: &Path, models: &[String]) -> Vec<OutputFile> {
        vec![OutputFile {
            path: path.to_owned(),
            models: 0..models.len(),
        }]
    }

    /// Whether a file holds the context binary, if that makes it this large. Otherwise the binary lies beside it.
    fn embeds(&self, _options: &CompileOptions, _bytes: u64) -> bool {
        true
    }

    /// Writes one file.
    fn write(&self, contents: &Contents, path: &Path) -> Result<FileDigest>;
}

/// A file that an app loads.
#[derive(Clone)]
pub(super) struct OutputFile {
    pub path: PathBuf,
    /// The positions of its models among those of the build.
    pub models: Range<usize>,
}

/// What goes into one file.
pub(super) struct Contents<'a> {
    pub binary: &'a ContextBinary,
    /// The name under which the binary lies beside the file, unless it is embedded.
    pub binary_beside: Option<&'a str>,
    pub graphs: &'a [GraphRecord],
    /// One for each graph.
    pub sources: &'a [GraphSource<'a>],
    /// The host graph, if `graphs` are the partitions of a model.
    pub split: Option<&'a Split>,
    pub soc: &'static Soc,
    pub sdk: &'a Sdk,
    pub uses_fp16: bool,
    pub options: &'a CompileOptions,
}

/// What is known of a graph besides its record.
pub(super) struct GraphSource<'a> {
    pub signature: Option<&'a Signature>,
    /// Those of its inputs and outputs that are fixed point, by their names in the binary.
    pub encodings: &'a BTreeMap<String, Encoding>,
}

/// The format that a path's extension picks, if the options fit it.
pub(super) fn choose(path: &Path, options: &CompileOptions) -> Result<&'static dyn OutputFormat> {
    let is_named = |format: &dyn OutputFormat| {
        path.extension()
            .is_some_and(|own| own.eq_ignore_ascii_case(format.extension()))
    };
    let Some(&chosen) = FORMATS.iter().find(|format| is_named(**format)) else {
        let mut endings: Vec<_> = FORMATS
            .iter()
            .map(|format| format!(".{} for {}", format.extension(), format.purpose()))
            .collect();
        let last = endings.pop().unwrap_or_default();
        let message = format!("the name `{}` does not say which format to write", path.display());
        return Err(Error::bad_input(
            Code::Usage,
            message,
            format!("End it in {}, or {last}.", endings.join(", ")),
        ));
    };
    for &format in FORMATS {
        format.check(options, is_named(format))?;
    }
    Ok(chosen)
}

/// Creates a file, and hashes it as `fill` writes it.
fn write_hashed(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<FileDigest> {
    let mut file = Hasher::new(fs_err::File::create(path)?);
    fill(&mut file)?;
    Ok(file.finish())
}
