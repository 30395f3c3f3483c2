//! Loads a compiled artifact, binds its buffers once, and runs it: on the NPU, or on x86-64 on Qualcomm's emulator.
//!
//! An artifact is a context binary, or a `.pte`, `.tflite` or EPContext model that leaves nothing to the CPU. Qualcomm's libraries
//! are loaded into this process. Nothing here depends on hexlift's compiler.
//!
//! ```no_run
//! use hexlift_runtime::Runtime;
//!
//! let runtime = Runtime::open("lib".as_ref(), |_level, _line| {})?;
//! let artifact = runtime.open_artifact("model.pte".as_ref())?;
//! let mut method = runtime.load(&artifact, None)?;
//!
//! let image = vec![0.5; method.inputs()[0].ty.elements()];
//! let mut scores = vec![0.0; method.outputs()[0].ty.elements()];
//! for _ in 0..100 {
//!     method.write_input(0, &image)?;
//!     method.execute()?;
//!     method.read_output(0, &mut scores)?;
//! }
//! # Ok::<(), hexlift_diag::Error>(())
//! ```

#![forbid(unsafe_code)]

mod artifact;
mod bound;
mod choose;
mod convert;
mod error;
pub mod fit;
mod libraries;
mod loaded;
mod resolve;
mod runtime;
mod spec;
mod types;

pub use hexlift_qnn::{BinaryInfo, GraphInfo, Hardware, LogLevel, LogSink, NodeCycles, Performance, Vote};

pub use crate::{
    artifact::Artifact,
    convert::fits_fp16,
    error::needs_runtime,
    libraries::mapped_libraries,
    loaded::LoadedMethod,
    resolve::{Call, ResolvedMethod, shares_weights},
    runtime::Runtime,
    spec::TensorSpec,
    types::{check_type, stored_type},
};
