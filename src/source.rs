//! The files of a model: an ONNX file, or a folder that AIMET exported.

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, Result};

pub(crate) struct Source {
    pub onnx: PathBuf,
    pub encodings: Option<PathBuf>,
}

impl Source {
    pub fn of(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { onnx: path.to_owned(), encodings: None });
        }
        let files: Vec<PathBuf> = fs_err::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        let only = |extension: &str| {
            let is_hidden =
                |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let fits = |file: &&PathBuf| {
                !is_hidden(file) && file.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension))
            };
            match files.iter().filter(fits).collect::<Vec<_>>()[..] {
                [file] => Ok(file.clone()),
                ref found => Err(Error::bad_input(
                    Code::ModelUnreadable,
                    format!(
                        "`{}` is a folder with {} .{extension} files, and AIMET's has one",
                        path.display(),
                        found.len()
                    ),
                    "Pass the .onnx file itself, and any encodings with --encodings.",
                )),
            }
        };
        Ok(Self { onnx: only("onnx")?, encodings: Some(only("encodings")?) })
    }
}
