//! Encodings files: AIMET's, and hexlift's own, which repeats a build without data.
//!
//! A saved file has two parts. What holds for any optimizer is keyed by the names of the model's tensors. The rest is in
//! its [`Lock`], where each entry has the fingerprint of the computation that it was measured on. So a change to the
//! passes can leave a tensor without a range, which is reported, but cannot give it the range of another.

mod adjustments;
mod aimet;
mod file;
mod fingerprint;
mod migrate;

pub use self::file::Encodings;
pub(crate) use self::{
    adjustments::Adjustments,
    file::{Lock, Saved, Smoothing},
    fingerprint::{Fingerprint, Fingerprints},
};
