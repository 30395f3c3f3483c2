//! The kinds of file that hexlift writes. Each may replace only another of its kind.

use std::{
    io::{Cursor, ErrorKind},
    path::Path,
};

use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::Model;
use memchr::memmem;
use zip::ZipArchive;

use crate::{Blob, Context, PendingFile, epcontext, signature::Signature};

/// A kind of output, which is told by its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A QNN context binary.
    ContextBinary,
    /// An ExecuTorch program.
    Pte,
    /// An ONNX model with EPContext nodes.
    EpContext,
    /// A `.tflite` with compiled partitions.
    LiteRt,
    /// A manifest, encodings or choices in hexlift's own format.
    OwnJson,
    /// A NumPy archive.
    Npz,
    /// A web page.
    Html,
    /// A JUnit XML report.
    Junit,
}

impl FileKind {
    /// The kind of a compiled artifact, or `None` for any other file.
    pub fn of_artifact(blob: &Blob) -> Option<Self> {
        [Self::ContextBinary, Self::Pte, Self::EpContext, Self::LiteRt]
            .into_iter()
            .find(|kind| kind.matches(blob))
    }

    /// Fails unless the path can be written, and holds nothing, an empty file, or a file of this kind.
    pub fn check_replaceable(self, path: &Path) -> Result<()> {
        PendingFile::create(path)?;
        let existing = match Blob::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            existing => existing?,
        };
        if existing.is_empty() || self.matches(&existing) {
            return Ok(());
        }
        let message = format!(
            "`{}` is not {}, so it is not replaced by one",
            path.display(),
            self.description()
        );
        Err(Error::bad_input(
            Code::OutputWouldOverwrite,
            message,
            "Choose another name, or delete that file.",
        ))
    }

    fn description(self) -> &'static str {
        match self {
            Self::ContextBinary => "a context binary",
            Self::Pte => "an ExecuTorch program",
            Self::EpContext => "a compiled EPContext model",
            Self::LiteRt => "a compiled LiteRT model",
            Self::OwnJson => "a JSON file of hexlift's",
            Self::Npz => "a NumPy archive",
            Self::Html => "a web page",
            Self::Junit => "a JUnit report",
        }
    }

    fn matches(self, blob: &Blob) -> bool {
        let signature = Signature::of(blob);
        match self {
            Self::ContextBinary => signature == Some(Signature::Context) && Context::new(blob.clone()).is_plausible(),
            Self::Pte => signature == Some(Signature::Pte),
            Self::EpContext => {
                signature == Some(Signature::Onnx)
                    && Model::decode(blob.bytes(), "").is_ok_and(|model| epcontext::is_compiled(&model))
            }
            Self::LiteRt => {
                signature == Some(Signature::Tflite)
                    && hexlift_tflite::Model::decode(&blob.bytes()).is_ok_and(|model| model.is_compiled())
            }
            // Each has a key such as `hexlift_version`, which AIMET's encodings lack.
            Self::OwnJson => signature == Some(Signature::Json) && memmem::find(blob, b"\"hexlift_").is_some(),
            Self::Npz => signature == Some(Signature::Zip) && holds_only_arrays(blob),
            Self::Html => begins_with_tag(blob, "<!doctype html") || begins_with_tag(blob, "<html"),
            Self::Junit => begins_with_tag(blob, "<testsuite"),
        }
    }
}

/// Fails if an output would replace one of the files that its command reads, under any spelling of the path.
pub fn check_is_not_read(output: &Path, read: &[impl AsRef<Path>]) -> Result<()> {
    let Ok(existing) = output.canonicalize() else {
        return Ok(());
    };
    if read
        .iter()
        .any(|file| file.as_ref().canonicalize().is_ok_and(|file| file == existing))
    {
        let message = format!(
            "`{}` is read by this command, and would be overwritten",
            output.display()
        );
        return Err(Error::bad_input(
            Code::OutputWouldOverwrite,
            message,
            "Choose another name with -o.",
        ));
    }
    Ok(())
}

fn holds_only_arrays(zip: &[u8]) -> bool {
    let Ok(archive) = ZipArchive::new(Cursor::new(zip)) else {
        return false;
    };
    archive
        .file_names()
        .all(|name| name.is_ok_and(|name| name.ends_with(".npy")))
}

/// Whether a file is markup with this tag near its start, where a declaration or a comment may come first.
fn begins_with_tag(contents: &[u8], tag: &str) -> bool {
    const HEAD_BYTES: usize = 512;
    let head = contents[..contents.len().min(HEAD_BYTES)].to_ascii_lowercase();
    head.trim_ascii_start().starts_with(b"<") && memmem::find(&head, tag.as_bytes()).is_some()
}
