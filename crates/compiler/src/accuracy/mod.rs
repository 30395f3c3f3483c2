//! The measures behind a verdict: how close an output is to the float model's, and whether the NPU computed the plan.

mod closeness;
mod deviation;
mod masks;
mod noise;
mod parts;

pub use self::{
    closeness::{Closeness, PartSummary},
    deviation::Deviation,
    noise::Noise,
    parts::Parts,
};
pub(crate) use self::{masks::HIGHEST_MASK, parts::trace_parts};
