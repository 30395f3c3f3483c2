//! What can go wrong in a call.

use std::ffi::NulError;

/// The result of a call into QNN.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. The codes say little; the cause is usually in the log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The dynamic loader's message.
    #[error("{0}")]
    Load(String),
    /// The library lacks something that hexlift needs.
    #[error("the library does not provide {0}")]
    Missing(&'static str),
    /// The library returned an error.
    #[error("{call} failed with code {code}")]
    Call {
        /// What was called.
        call: &'static str,
        /// QNN's error code.
        code: u16,
    },
    /// Genie returned an error.
    #[error("{call} failed with status {status}")]
    Genie {
        /// The function.
        call: &'static str,
        /// Genie's status, which is negative.
        status: i32,
    },
    /// An argument that the library would not have checked.
    #[error("{0}")]
    Argument(String),
}

impl Error {
    pub(crate) fn check(call: &'static str, status: u64) -> Result<()> {
        // The code is the low 16 bits.
        match status as u16 {
            0 => Ok(()),
            code => Err(Self::Call { call, code }),
        }
    }
}

impl From<NulError> for Error {
    fn from(_: NulError) -> Self {
        Self::Argument("a name contains a NUL character".to_owned())
    }
}

impl From<libloading::Error> for Error {
    fn from(error: libloading::Error) -> Self {
        Self::Load(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
    }
}
