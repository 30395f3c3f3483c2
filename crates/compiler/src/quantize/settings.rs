//! What a quantization is asked for.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// The bits of weights and of activations. The coarsest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub enum Precision {
    W4A8,
    W4A16,
    W8A8,
    W8A16,
    W16A16,
    Fp16,
}

impl Precision {
    const QUANTIZED: [(Self, (u8, u8)); 5] = [
        (Self::W4A8, (4, 8)),
        (Self::W4A16, (4, 16)),
        (Self::W8A8, (8, 8)),
        (Self::W8A16, (8, 16)),
        (Self::W16A16, (16, 16)),
    ];

    /// The bits of the weights and of the activations, unless they are floats.
    pub(crate) fn bits(self) -> Option<(u8, u8)> {
        Self::QUANTIZED.iter().find(|(precision, _)| *precision == self).map(|&(_, bits)| bits)
    }

    pub(crate) fn with_bits(weights: u8, activations: u8) -> Self {
        let found = Self::QUANTIZED.iter().find(|(_, (w, a))| *w >= weights && *a >= activations);
        found.map_or(Self::W16A16, |&(precision, _)| precision)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = Self::QUANTIZED.iter().map(|&(precision, _)| precision).chain([Self::Fp16]);
        all.find(|it| it.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| "write one of fp16, w8a8, w8a16, w4a16, w4a8 and w16a16".to_owned())
    }
}

/// How the range of an activation is chosen from the values seen in calibration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum RangeMethod {
    /// The least squared error at 8 bits. At 16, where steps are plenty, twice the extremes.
    #[default]
    Auto,
    /// From the smallest value to the largest.
    MinMax,
    /// The range that leaves out, at each end, what this percentage leaves of the values.
    Percentile(f64),
    /// The range whose rounding and clipping give the least squared error.
    LeastError,
}

/// How to quantize whatever the model and an encodings file leave open.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizeSettings {
    /// By default, that of most of the model's own encodings, or else fp16.
    pub precision: Option<Precision>,
    /// Precisions for single layers, by the name of a node or of its output. `*` and `?` are wildcards, and the last
    /// match counts.
    pub layers: Vec<(String, Precision)>,
    /// How ranges are chosen.
    pub ranges: RangeMethod,
    /// Whether to even out the weights of neighbouring layers first (cross-layer equalization).
    pub equalize: bool,
    /// Whether biases make up for the mean error of the rounded weights.
    pub correct_bias: bool,
    /// Whether the inputs and outputs stay quantized, instead of being floats.
    pub quantized_io: bool,
}

impl Default for QuantizeSettings {
    fn default() -> Self {
        let (precision, layers, ranges) = Default::default();
        Self { precision, layers, ranges, equalize: false, correct_bias: true, quantized_io: false }
    }
}
