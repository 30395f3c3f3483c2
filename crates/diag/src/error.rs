//! A failed job.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::{Code, Finding};

/// A result whose error explains itself through findings.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Which way a job failed. Each kind has its own exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The question was valid and the answer is no.
    Refused,
    /// Wrong usage, or a file that cannot be read or written.
    BadInput,
    /// hexlift or a library that it runs crashed.
    Crash,
}

impl ErrorKind {
    /// The status with which the command line exits.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Refused => 1,
            Self::BadInput => 2,
            Self::Crash => 3,
        }
    }
}

/// A failed job, with its causes, likeliest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Error {
    /// Which way it failed.
    pub kind: ErrorKind,
    /// Why. There is at least one.
    pub findings: Vec<Finding>,
}

impl Error {
    /// An error made of findings that are already built.
    pub fn new(kind: ErrorKind, findings: impl IntoIterator<Item = Finding>) -> Self {
        Self {
            kind,
            findings: findings.into_iter().collect(),
        }
    }

    /// An error of kind [`ErrorKind::Refused`] with one finding.
    pub fn refused(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, [Finding::error(code, message, fix)])
    }

    /// An error of kind [`ErrorKind::BadInput`] with one finding.
    pub fn bad_input(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadInput, [Finding::error(code, message, fix)])
    }

    /// The code of the likeliest cause.
    pub fn code(&self) -> Code {
        self.findings[0].code
    }

    /// The same error with a location before each message. See [`Finding::at`].
    #[must_use]
    pub fn at(self, location: impl fmt::Display) -> Self {
        Self::new(
            self.kind,
            self.findings.into_iter().map(|finding| finding.at(&location)),
        )
    }

    /// A fault in hexlift itself.
    pub fn internal(message: impl Into<String>) -> Self {
        let fix = "This is a bug in hexlift. Please report it, with the output of the same command run with -v.";
        Self::new(ErrorKind::Crash, [Finding::error(Code::InternalError, message, fix)])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self
            .findings
            .iter()
            .map(|finding| format!("{}: {} ({})", finding.code, finding.message, finding.fix))
            .collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Error {}

/// The message names the file as long as the error comes from `fs_err`.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{FileTooLarge, NotFound, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let (code, fix) = match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => {
                (Code::DiskFull, "Free some space, or write to another disk.")
            }
            NotFound => (Code::FileNotFound, "Check the path."),
            PermissionDenied | ReadOnlyFilesystem => {
                (Code::FileAccess, "Check the permissions, or use another folder.")
            }
            _ => (Code::FileAccess, "Check that the path names the right kind of file."),
        };
        Self::bad_input(code, error.to_string(), fix)
    }
}
