//! Loads a compiled artifact and runs it.

#![forbid(unsafe_code)]

mod spec;
mod types;

pub use crate::{spec::TensorSpec, types::stored_type};
