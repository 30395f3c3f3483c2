//! Tests of the passes and of lowering. They need neither Qualcomm's libraries nor ONNX Runtime.

mod blocks;
mod encodings;
mod models;
mod pipeline;
mod plans;
mod rules;
