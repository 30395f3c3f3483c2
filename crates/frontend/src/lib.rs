//! Reads models into hexlift's graph.
//!
//! A file format is an implementation of [`Frontend`] and a line in `READERS`. [`open`] picks the one for a file.

#![forbid(unsafe_code)]

mod cpu;
mod edited;
mod frontend;
pub mod onnx;
mod onnx_file;
mod open_sizes;
mod shapes;
pub mod tflite;

use std::path::Path;

use hexlift_diag::Result;

pub use crate::{
    cpu::{CpuModel, CpuRun, InferTypes, Interpreted, LiteRtRun, Runtimes},
    edited::{open_edited, tensor_names},
    frontend::{Frontend, Head, Signature, StoredPort},
    onnx::{
        CpuNode, Distribution, Edits, NoiseInput, PartitionLoad, RandomNode, Split, check_pin, count_name,
        guarded_length, nearest,
    },
    open_sizes::{ArrayShapes, sizes_from_data},
    shapes::{DeclaredInput, Dim, InputShapes},
};

/// Opens each signature of a file, of which there is at least one, or returns `None` if it has another format.
type Reader = fn(&Path) -> Result<Option<Vec<Box<dyn Frontend>>>>;

/// They are tried in order. ONNX has no magic number, so it comes last and takes whatever is left.
const READERS: &[Reader] = &[tflite::read, onnx_file::read];

/// Parses a file of any format that hexlift reads, and gives a model for each of its signatures. Most have one.
/// The weights are not read until they are used.
pub fn open(path: &Path) -> Result<Vec<Box<dyn Frontend>>> {
    READERS
        .iter()
        .find_map(|read| read(path).transpose())
        .expect("the last reader takes any file")
}
