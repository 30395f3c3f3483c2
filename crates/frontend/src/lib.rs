//! Reads models into hexlift's graph.

#![forbid(unsafe_code)]

pub mod onnx;
