//! The `.tflite` file format, which LiteRT runs: [`Model::decode`] reads it, and [`Model::to_bytes`] writes it.
//!
//! A decoded model has been checked so far that each index in it leads somewhere. Its weights stay where they are.

#![forbid(unsafe_code)]

mod builtins;
mod contents;
mod model;
mod patch;
mod read;
mod slots;
mod write;

pub use hexlift_flatbuffer::Malformed;

pub use crate::{
    model::{
        Blocks, ElementType, Level, Model, Operator, OptionValue, Quantization, Signature, Sparsity, Subgraph,
        TensorInfo,
    },
    patch::Patch,
};

/// The custom operator that stands for a partition that was compiled for an NPU.
pub const DISPATCH: &str = "DISPATCH_OP";

const IDENTIFIER: &str = "TFL3";
const VERSION: u32 = 3;

/// Whether a file begins as a `.tflite` model does.
pub fn is_tflite(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(IDENTIFIER.as_bytes())
}
