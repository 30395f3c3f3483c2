//! The files of a model: one that a front end reads, or a folder that AIMET exported.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use hexlift_artifact::{FileDigest, SourceRecord};
use hexlift_device::quote;
use hexlift_diag::{Code, Error, Result};

use crate::hub::HubId;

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
        if let Some(error) = published_otherwise(path) {
            return Err(error);
        }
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

/// The error for a Hugging Face folder or hub id, which says how to compile such a model.
fn published_otherwise(path: &Path) -> Option<Error> {
    let shown = path.display().to_string();
    let build = format!("hexlift llm build {}", quote(&shown));
    if let Some(id) = HubId::of(path) {
        let message =
            format!("`{shown}` is no file. It looks like a Hugging Face hub id, and this command downloads no model");
        let fix = format!(
            "For a language model, run `{build}`. Download any other with `hf download {}`, and pass a .onnx file in it.",
            id.repository
        );
        return Some(Error::bad_input(Code::ModelUnreadable, message, fix));
    }
    if !path.join("config.json").is_file() || only_file(path, "encodings").is_ok() {
        return None;
    }
    let exports = [path.to_owned(), path.join("onnx")].map(|folder| files_in(&folder, "onnx").unwrap_or_default());
    let fix = match exports.concat().into_iter().min() {
        Some(export) => format!(
            "Pass one of its ONNX files, such as {}.",
            quote(&export.display().to_string())
        ),
        None => format!(
            "For a language model, run `{build}`. Export any other to ONNX, with optimum-cli or torch.onnx.export."
        ),
    };
    let message = format!("`{shown}` is a Hugging Face model's folder, and no single graph");
    Some(Error::bad_input(Code::ModelUnreadable, message, fix))
}

fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let file = entry?.path();
        let is_hidden = file_name(&file).starts_with('.');
        if !is_hidden && file.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension)) {
            found.push(file);
        }
    }
    Ok(found)
}

fn only_file(folder: &Path, extension: &str) -> Result<PathBuf> {
    let mut found = files_in(folder, extension)?;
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
