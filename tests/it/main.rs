//! Tests that run Qualcomm's real compiler and emulator, and ONNX Runtime, on small models that they build.
//!
//! They are one program, so that the SDKs are installed once. Those are kept in Cargo's `target/tmp`.

mod bad_artifacts;
mod bad_models;
mod cache;
mod check;
mod compile;
mod data;
mod deploy;
mod docs;
mod doctor;
mod encodings;
mod exact;
mod explain;
mod fixtures;
mod foreign;
mod formats;
mod hosts;
mod how_to;
mod hybrid;
mod images;
mod inspect;
mod layers;
mod llm;
mod masks;
mod models;
mod operators;
mod page;
mod plans;
mod qdq;
mod quantize;
mod random_graphs;
mod report;
mod rewrites;
mod runtimes;
mod sdk;
mod seeded_llm;
mod selftest;
mod stock;
mod support;
mod terminal;
mod tune;
mod verify;
mod wide;
mod worker;
