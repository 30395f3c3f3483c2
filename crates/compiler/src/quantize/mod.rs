//! Post-training quantization: from an optimized graph, any encodings that came with it and any calibration data, to a
//! [`Program`](crate::Program) in fixed point.
//!
//! It works after the passes, so the operators that they introduce are quantized like the rest.

mod activations;
mod assemble;
mod bounds;
mod calibrate;
mod equalize;
mod gptq;
mod groups;
mod hessians;
mod histogram;
mod joins;
mod kernels;
mod layer;
pub(crate) mod observe;
mod overrides;
mod quantizer;
pub(crate) mod ranges;
mod restore;
mod save;
mod search;
mod settings;
mod setup;
mod weights;

pub use self::{
    assemble::Quantized,
    calibrate::Sample,
    quantizer::Quantizer,
    settings::{QuantizeSettings, RangeMethod, Rounding},
    setup::QuantizeSetup,
};
