//! How every part of hexlift reports a problem: a [`Finding`] has a [`Code`], the cause and the fix, and an [`Error`]
//! is a list of findings.
//!
//! Programs branch on the code, never on the words. A library crate that wants to point to an option of the command
//! line gives a [`Hint`] as its fix, so that the flags are spelled in one place.

#![forbid(unsafe_code)]

mod code;
mod error;
mod finding;
mod hint;

pub use code::Code;
pub use error::{Error, ErrorKind, Result};
pub use finding::{Finding, Severity};
pub use hint::Hint;
