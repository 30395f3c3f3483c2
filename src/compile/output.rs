//! The names of the files that a compile writes.

use std::{
    collections::HashSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use hexlift_artifact::litert::graph_name;
use hexlift_target::Soc;

use super::{
    CompileOptions,
    format::{OutputFile, OutputFormat},
};
use crate::source::file_name;

/// The files for one chip.
pub(super) struct Destination {
    pub soc: &'static Soc,
    pub files: Vec<OutputFile>,
    /// Where the context binary goes if it is not embedded.
    pub binary: PathBuf,
}

impl Destination {
    /// One for each chip.
    pub fn all(options: &CompileOptions, format: &dyn OutputFormat, models: &[String]) -> Vec<Self> {
        let mut seen = HashSet::new();
        let socs: Vec<_> = options.socs.iter().filter(|soc| seen.insert(&soc.part)).collect();
        let requested = requested_path(options);
        let of_chip = |&&soc: &&&'static Soc| {
            let path = if socs.len() > 1 {
                with_suffix(&requested, &soc.part)
            } else {
                requested.clone()
            };
            Self {
                soc,
                files: format.files(&path, models),
                binary: binary_beside(&path),
            }
        };
        socs.iter().map(of_chip).collect()
    }

    /// The position of the file that holds a model.
    pub fn file_of(&self, model: usize) -> usize {
        self.files
            .iter()
            .position(|file| file.models.contains(&model))
            .expect("every model is in a file")
    }

    /// Where a model is kept if the build fails.
    pub fn failed_path_of(&self, model: usize) -> PathBuf {
        failed_path(&self.files[self.file_of(model)].path)
    }
}

pub(super) fn requested_path(options: &CompileOptions) -> PathBuf {
    let default = || Path::new(options.models[0].file_name().unwrap_or_default()).with_extension("bin");
    options.output.clone().unwrap_or_else(default)
}

/// A model that is to become a graph.
pub(super) struct Unnamed<'a> {
    pub path: &'a Path,
    /// The name of its signature, if it has one.
    pub key: Option<String>,
    /// Whether its file has other signatures too.
    pub has_siblings: bool,
}

/// A name for each model's graph: its file's, its signature's, or both where several files have several.
pub(super) fn model_names(models: &[Unnamed], format: &dyn OutputFormat) -> Vec<String> {
    let is_one_file = models.iter().all(|model| model.path == models[0].path);
    let mut taken = HashSet::new();
    let name = |model: &Unnamed| {
        let file = graph_name(&model.path.file_stem().unwrap_or_default().to_string_lossy());
        let stem = match (&model.key, format.only_graph_name()) {
            (Some(key), _) if is_one_file && (model.has_siblings || format.keeps_signatures()) => key.clone(),
            (Some(key), _) if model.has_siblings => format!("{file}_{key}"),
            (_, Some(name)) if models.len() == 1 => name.to_owned(),
            _ => file,
        };
        let mut candidates = [stem.clone()]
            .into_iter()
            .chain((2..).map(|number| format!("{stem}_{number}")));
        candidates
            .find(|name| taken.insert(name.clone()))
            .expect("the numbers do not end")
    };
    models.iter().map(name).collect()
}

/// `out_suffix.pte` for `out.pte`.
pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let [stem, extension] = [path.file_stem(), path.extension()].map(Option::unwrap_or_default);
    path.with_file_name([stem, "_".as_ref(), suffix.as_ref(), ".".as_ref(), extension].join(OsStr::new("")))
}

/// Where a build that failed is kept: `out.failed.pte` for `out.pte`.
pub(super) fn failed_path(path: &Path) -> PathBuf {
    path.with_extension("failed")
        .with_added_extension(path.extension().unwrap_or_default())
}

/// `out_qnn.bin` for `out.onnx`. ONNX Runtime refuses a name with two dots in a row.
pub(super) fn binary_beside(artifact: &Path) -> PathBuf {
    artifact.with_file_name(file_name(&with_suffix(artifact, "qnn").with_extension("bin")).replace("..", "_"))
}
