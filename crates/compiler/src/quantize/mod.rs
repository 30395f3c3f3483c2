//! Post-training quantization: from an optimized graph, any encodings that came with it and any calibration data, to a
//! [`Program`](crate::Program) in fixed point.
//!
//! It works after the passes, so the operators that they introduce are quantized like the rest.

mod activations;
mod assemble;
mod bounds;
mod calibrate;
mod cost;
mod equalize;
mod gptq;
mod groups;
mod hessians;
mod histogram;
mod joins;
mod kernels;
mod ladder;
mod layer;
mod lpbq;
pub(crate) mod observe;
mod overrides;
mod quantizer;
pub(crate) mod ranges;
mod restore;
mod save;
mod search;
mod sensitivity;
mod settings;
mod setup;
mod smooth;
mod weights;

pub use self::{
    assemble::Quantized,
    calibrate::Sample,
    ladder::Rung,
    quantizer::Quantizer,
    settings::{BlockSize, QuantizeSettings, RangeMethod, Rounding},
    setup::QuantizeSetup,
};
