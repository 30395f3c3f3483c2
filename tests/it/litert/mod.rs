//! `.tflite` models in and out, against LiteRT's own interpreter.

mod artifacts;
mod bad_input;
mod builder;
mod models;
mod operators;
mod quantizer;
mod reference;
