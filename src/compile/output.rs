//! Which files a compile writes, and under which names.

use std::{
    collections::HashSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use hexlift_artifact::FileKind;
use hexlift_diag::{Code, Error, Result};
use hexlift_target::{ExecuTorch, Soc};

use super::CompileOptions;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Binary,
    Pte(ExecuTorch),
    EpContext,
}

/// The files for one chip.
pub(super) struct Destination {
    pub soc: &'static Soc,
    pub format: Format,
    /// What apps load: one file, or an EPContext model for each graph.
    pub files: Vec<PathBuf>,
    /// Where the context binary goes if it is kept as a file.
    pub binary: PathBuf,
}

fn usage<T>(message: String, fix: &str) -> Result<T> {
    Err(Error::bad_input(Code::Usage, message, fix))
}

impl Format {
    pub fn of(options: &CompileOptions) -> Result<Self> {
        let path = requested_path(options);
        let format = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "bin" => Self::Binary,
            "pte" => Self::Pte(options.executorch.unwrap_or(ExecuTorch::NEWEST)),
            "onnx" => Self::EpContext,
            _ => {
                let fix = "End it in .bin for a context binary, .pte for ExecuTorch, or .onnx for ONNX Runtime.";
                return usage(format!("the name `{}` does not say which format to write", path.display()), fix);
            }
        };
        match (format, options.executorch) {
            (Self::Pte(release), _) if release < ExecuTorch::OLDEST_WRITTEN => usage(
                format!("hexlift does not write files for ExecuTorch {release}"),
                &format!("Upgrade the app to {} or later.", ExecuTorch::OLDEST_WRITTEN),
            ),
            (Self::Binary | Self::EpContext, Some(_)) => {
                usage("--executorch applies only to a .pte".to_owned(), "Name the output as in -o model.pte.")
            }
            (Self::Binary | Self::Pte(_), _) if !options.embed => usage(
                "--no-embed applies only to an EPContext model".to_owned(),
                "Name the output as in -o model_npu.onnx.",
            ),
            _ => Ok(format),
        }
    }

    pub fn kind(self) -> FileKind {
        match self {
            Self::Binary => FileKind::ContextBinary,
            Self::Pte(_) => FileKind::Pte,
            Self::EpContext => FileKind::EpContext,
        }
    }
}

pub(super) fn requested_path(options: &CompileOptions) -> PathBuf {
    let default = || Path::new(options.models[0].file_name().unwrap_or_default()).with_extension("bin");
    options.output.clone().unwrap_or_else(default)
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The models' file names, in the characters that every runtime takes in a graph's name.
pub(super) fn graph_names(models: &[PathBuf], format: Format) -> Vec<String> {
    if let (Format::Pte(_), [_]) = (format, models) {
        return vec!["forward".to_owned()];
    }
    let mut taken = HashSet::new();
    let name = |model: &PathBuf| {
        let stem = model.file_stem().unwrap_or_default().to_string_lossy();
        let stem: String = stem.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        let mut candidates = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}_{number}")));
        candidates.find(|name| taken.insert(name.clone())).expect("the numbers do not end")
    };
    models.iter().map(name).collect()
}

/// `out_suffix.pte` for `out.pte`.
fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let [stem, extension] = [path.file_stem(), path.extension()].map(Option::unwrap_or_default);
    path.with_file_name([stem, "_".as_ref(), suffix.as_ref(), ".".as_ref(), extension].join(OsStr::new("")))
}

/// Where a build that failed is kept: `out.failed.pte` for `out.pte`.
pub(super) fn failed_path(path: &Path) -> PathBuf {
    path.with_extension("failed").with_added_extension(path.extension().unwrap_or_default())
}

impl Destination {
    /// One for each chip.
    pub fn plan(options: &CompileOptions, format: Format, graphs: &[String]) -> Vec<Self> {
        let (mut socs, mut seen) = (options.socs.clone(), HashSet::new());
        socs.retain(|soc| seen.insert(&soc.part));
        let path = requested_path(options);
        let path_for = |soc: &Soc| if socs.len() > 1 { with_suffix(&path, &soc.part) } else { path.clone() };
        socs.iter().map(|soc| Self::new(soc, format, path_for(soc), graphs)).collect()
    }

    /// The same names in another folder.
    pub fn within(&self, folder: &Path) -> Self {
        let moved = |path: &PathBuf| folder.join(path.file_name().unwrap_or_default());
        Self { files: self.files.iter().map(moved).collect(), binary: moved(&self.binary), ..*self }
    }

    fn new(soc: &'static Soc, format: Format, path: PathBuf, graphs: &[String]) -> Self {
        let (binary, files) = match (format, graphs) {
            (Format::EpContext, [_]) => (binary_beside(&path), vec![path]),
            (Format::EpContext, _) => (binary_beside(&path), graphs.iter().map(|it| with_suffix(&path, it)).collect()),
            _ => (path.clone(), vec![path]),
        };
        Self { soc, format, files, binary }
    }

    /// The file from which an app loads the graph at this position.
    pub fn file_of(&self, graph: usize) -> &Path {
        self.files.get(graph).unwrap_or(&self.files[0])
    }
}

/// ONNX Runtime refuses a name with two dots in a row.
pub(super) fn binary_beside(model: &Path) -> PathBuf {
    model.with_file_name(file_name(&with_suffix(model, "qnn").with_extension("bin")).replace("..", "_"))
}
