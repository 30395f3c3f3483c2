//! The measures behind a verdict: how close an output is to the float model's, and whether the NPU computed the plan.

mod axes;
mod closeness;
mod deviation;
mod masks;
pub mod metric;
mod noise;
mod padding;
mod parts;

pub use self::{
    closeness::{Closeness, PartSummary},
    deviation::Deviation,
    noise::Noise,
    padding::Padding,
    parts::Parts,
};
pub(crate) use self::{masks::HIGHEST_MASK, parts::trace_parts};
