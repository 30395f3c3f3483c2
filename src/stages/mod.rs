//! The stages of a build that `compile` and `verify` share. A [`Recipe`] decides what each does.
//!
//! | Stage | Is |
//! |---|---|
//! | [`ImportedModel`] | a model as its front end read it, whole or partitioned |
//! | [`ImportedGraph`] | that model or one partition, with its quantization settings |
//! | `Optimized`, `Program` | the compiler's stages |
//! | [`NamedPlan`] | what is sent to Qualcomm's compiler, through a [`Builder`] |
//!
//! Weights are reference-counted and each stage consumes the one before it, so they are freed as soon as no caller
//! keeps a clone.

mod build;
mod choices;
mod cpu;
mod encodings;
mod error;
mod graph;
mod head;
mod images;
mod import;
mod lower;
mod ports;
mod recipe;
mod scratch;
mod state;
mod trace;

pub use self::choices::Choices;
pub(crate) use self::{
    build::{Builder, build_context},
    cpu::{CpuReference, Values, tensors},
    encodings::EncodingsFile,
    error::{BuildError, Fault},
    graph::ImportedGraph,
    import::{ImportRequest, ImportedModel, specs_of},
    lower::{NamedPlan, Signature},
    ports::keep_quantized,
    recipe::{CpuPlacement, ImageInput, Recipe},
    scratch::ScratchBuild,
    state::{FEWEST_STEPS, Steps, at_rest, carry, keep_unconverted},
};
