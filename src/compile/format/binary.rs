//! A bare context binary, for apps that call QNN themselves.

use std::path::Path;

use hexlift_artifact::{FileDigest, FileKind};
use hexlift_diag::Result;

use super::{Contents, OutputFormat};

pub(super) struct Binary;

impl OutputFormat for Binary {
    fn extension(&self) -> &'static str {
        "bin"
    }

    fn purpose(&self) -> &'static str {
        "a context binary"
    }

    fn kind(&self) -> FileKind {
        FileKind::ContextBinary
    }

    fn write(&self, contents: &Contents, path: &Path) -> Result<FileDigest> {
        contents.binary.place_at(path)
    }
}
