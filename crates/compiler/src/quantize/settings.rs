//! What a quantization is asked for.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{htp::narrow::BLOCK_SIZES, precision::Precision};

/// How the range of an activation is chosen from the values seen in calibration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RangeMethod {
    /// The least mean squared error at 8 bits. At 16, where a bit can be spared, twice the extremes.
    #[default]
    Auto,
    /// From the smallest value to the largest.
    MinMax,
    /// The range that leaves out, at each end, what this percentage leaves of the values.
    Percentile(f64),
    /// The range whose rounding and clipping give the least mean squared error.
    LeastError,
}

/// How weights are rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Rounding {
    /// Each weight to the nearest value.
    #[default]
    Nearest,
    /// GPTQ: a layer's remaining weights make up for each rounding error, as measured on the calibration data. Grouped
    /// and transposed convolutions, and 16-bit weights, are rounded to nearest.
    Gptq,
}

impl FromStr for Rounding {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "nearest" => Ok(Self::Nearest),
            "gptq" => Ok(Self::Gptq),
            _ => Err("write nearest or gptq".to_owned()),
        }
    }
}

/// How many 4-bit weights of an output channel share a scale, in LPBQ: 16, 32, 64, 128 or 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "usize")]
pub struct BlockSize(usize);

impl BlockSize {
    /// The size that loses least.
    pub const SMALLEST: Self = Self(16);
    const ADVICE: &str = "write 16, 32, 64, 128 or 256";

    /// The number of weights.
    pub fn get(self) -> usize {
        self.0
    }
}

impl TryFrom<usize> for BlockSize {
    type Error = &'static str;

    fn try_from(size: usize) -> Result<Self, Self::Error> {
        BLOCK_SIZES.contains(&size).then_some(Self(size)).ok_or(Self::ADVICE)
    }
}

impl FromStr for BlockSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse::<usize>().map_err(|_| Self::ADVICE)?.try_into()
    }
}

/// How to quantize whatever the model and an encodings file leave open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QuantizeSettings {
    /// The precision of most layers. By default it is that of most of the model's own encodings, or else fp16.
    pub precision: Option<Precision>,
    /// Precisions for single layers, by the name of a node or of its output. `*` and `?` are wildcards, and the last
    /// match counts.
    pub layers: Vec<(String, Precision)>,
    /// How ranges are chosen.
    pub ranges: RangeMethod,
    /// How weights are rounded.
    pub rounding: Rounding,
    /// Gives 4-bit weights a scale for each block (LPBQ), in the layers for which the NPU has that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<BlockSize>,
    /// Whether cross-layer equalization runs first.
    pub equalize: bool,
    /// Whether biases make up for the mean error of weights that are rounded to nearest (bias correction).
    pub correct_bias: bool,
    /// Whether the inputs and outputs stay quantized, instead of being floats.
    pub quantized_io: bool,
    /// The names of each output that is the next call's input, and of that input. The two get one encoding.
    #[serde(skip)]
    pub state: Vec<(String, String)>,
}

impl Default for QuantizeSettings {
    fn default() -> Self {
        Self {
            precision: None,
            layers: Vec::new(),
            ranges: RangeMethod::Auto,
            rounding: Rounding::Nearest,
            block_size: None,
            equalize: false,
            correct_bias: true,
            quantized_io: false,
            state: Vec::new(),
        }
    }
}
