//! Mapped bytes that know where they came from.

use std::{
    ffi::OsString,
    fmt, io,
    ops::{Deref, Range},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::map_file;
use serde::{Deserialize, Serialize};

use crate::scratch::{self, ScratchFile};

/// The archives within one file may together yield this many times its size, and [`MIN_ALLOWANCE`] more.
const MAX_EXPANSION: u64 = 50;
const MIN_ALLOWANCE: u64 = 256 << 20;
const MAX_NESTING: u8 = 4;

/// The code of the error for an archive that passes a limit.
pub(crate) const TOO_LARGE: Code = Code::ArchiveTooLarge;

/// Part of a file, mapped and not yet read.
#[derive(Clone)]
pub struct Blob {
    bytes: Bytes,
    path: PathBuf,
    extent: Extent,
    /// Keeps an unpacked member from vanishing.
    _unpacked: Option<Arc<ScratchFile>>,
    /// What may still be unpacked from the file on disk that all this came from.
    allowance: Arc<AtomicU64>,
    nesting: u8,
}

/// Where another process finds a [`Blob`]'s bytes, for as long as the blob lives.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Extent {
    file: OsString,
    range: Range<usize>,
}

impl Extent {
    /// The file on disk. For a member that was compressed, it is a temporary one.
    pub fn file(&self) -> &Path {
        self.file.as_ref()
    }

    /// The part of that file.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Maps the bytes.
    pub fn map(&self) -> io::Result<Bytes> {
        let file = map_file(self.file.as_ref())?;
        file.get(self.range.clone())
            .map(|part| file.slice_ref(part))
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

impl Blob {
    /// Maps a whole file.
    pub fn open(path: &Path) -> io::Result<Self> {
        let bytes = map_file(path)?;
        Ok(Self {
            path: path.to_owned(),
            extent: Extent {
                file: path.into(),
                range: 0..bytes.len(),
            },
            _unpacked: None,
            allowance: Arc::new((MIN_ALLOWANCE + MAX_EXPANSION * bytes.len() as u64).into()),
            nesting: 0,
            bytes,
        })
    }

    /// The file to name to the user. A member of an archive is `archive!/member`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the bytes lie.
    pub fn extent(&self) -> &Extent {
        &self.extent
    }

    /// The bytes, shared.
    pub fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    /// A part, if it lies inside.
    pub(crate) fn slice(&self, offset: u64, length: u64) -> Option<Self> {
        Some(
            self.narrow(
                self.get(usize::try_from(offset).ok()?..)?
                    .get(..usize::try_from(length).ok()?)?,
            ),
        )
    }

    /// The blob of `part`, which must be borrowed from this one.
    pub(crate) fn narrow(&self, part: &[u8]) -> Self {
        let offset = if part.is_empty() {
            0
        } else {
            part.as_ptr() as usize - self.as_ptr() as usize
        };
        let start = self.extent.range.start + offset;
        let extent = Extent {
            file: self.extent.file.clone(),
            range: start..start + part.len(),
        };
        Self {
            bytes: self.bytes.slice_ref(part),
            extent,
            ..self.clone()
        }
    }

    /// The same bytes as a member of an archive.
    pub(crate) fn into_member(self, path: PathBuf) -> Self {
        Self {
            path,
            nesting: self.nesting + 1,
            ..self
        }
    }

    /// What was unpacked from this archive into a temporary file.
    pub(crate) fn unpacked(&self, file: ScratchFile) -> io::Result<Self> {
        let Self { bytes, extent, .. } = Self::open(&scratch::path_of(&file))?;
        Ok(Self {
            bytes,
            extent,
            _unpacked: Some(Arc::new(file)),
            ..self.clone()
        })
    }

    /// Counts bytes that are about to be taken out of this archive.
    pub(crate) fn spend(&self, bytes: u64) -> Result<()> {
        let spent = self
            .allowance
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes));
        let reason = match spent {
            _ if self.nesting >= MAX_NESTING => format!("lies inside {MAX_NESTING} other archives"),
            Err(_) => format!("expands to more than {MAX_EXPANSION} times its size"),
            Ok(_) => return Ok(()),
        };
        let fix = "If you trust it, unpack it yourself and pass the folder.";
        Err(Error::bad_input(
            TOO_LARGE,
            format!("`{}` {reason}", self.path.display()),
            fix,
        ))
    }

    /// The error for a file that is not whole. `what` is its kind, with the article.
    pub(crate) fn damaged(&self, what: &str, why: impl fmt::Display) -> Error {
        let message = format!(
            "`{}` is {what} that is truncated or damaged: {why}",
            self.path.display()
        );
        Error::bad_input(
            Code::ArtifactUnreadable,
            message,
            "Copy or build it again, and compare the sizes.",
        )
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.path.display(), self.extent.range)
    }
}
