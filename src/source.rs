//! The files of a model: one that a front end reads, or a folder that AIMET exported.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use hexlift_artifact::{FileDigest, SourceRecord};
use hexlift_diag::{Code, Error, Result};

pub(crate) struct Source {
    pub model: PathBuf,
    pub encodings: Option<PathBuf>,
    digest: OnceLock<Result<FileDigest>>,
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Source {
    pub fn of(path: &Path) -> Result<Self> {
        let mut source = Self {
            model: path.to_owned(),
            encodings: None,
            digest: OnceLock::new(),
        };
        if path.is_dir() {
            source.model = only_file(path, "onnx")?;
            source.encodings = Some(only_file(path, "encodings")?);
        }
        Ok(source)
    }

    /// The name and the hash of the model's file, which is read the first time only.
    pub fn record(&self) -> Result<SourceRecord> {
        let digest = self
            .digest
            .get_or_init(|| Ok(FileDigest::of_file(&self.model)?))
            .clone()?;
        Ok(SourceRecord {
            file: file_name(&self.model),
            digest,
        })
    }
}

fn only_file(folder: &Path, extension: &str) -> Result<PathBuf> {
    let mut found = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let file = entry?.path();
        let is_hidden = file_name(&file).starts_with('.');
        if !is_hidden && file.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension)) {
            found.push(file);
        }
    }
    if found.len() != 1 {
        let message = format!(
            "`{}` is a folder with {} .{extension} files, and AIMET's has one",
            folder.display(),
            found.len()
        );
        let fix = "Pass the .onnx file itself, and any encodings with --encodings.";
        return Err(Error::bad_input(Code::ModelUnreadable, message, fix));
    }
    Ok(found.remove(0))
}
