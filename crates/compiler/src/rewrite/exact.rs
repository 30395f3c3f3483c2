//! The functions that can get a high-precision decomposition, what that costs, and what the NPU computes without it.

use std::{fmt, str::FromStr};

use hexlift_ir::ops::{Op, Softmax, Unary};
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

/// A function that has a more exact form than the NPU's own. The cheapest form sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub enum ExactForm {
    Sigmoid,
    Gelu,
    Softmax,
}

impl ExactForm {
    /// Every form.
    pub const ALL: [Self; 3] = [Self::Sigmoid, Self::Gelu, Self::Softmax];

    /// The form that can replace an operator, if it has one.
    pub fn replacing(op: &Op) -> Option<Self> {
        match op {
            Op::Unary(Unary::Sigmoid) => Some(Self::Sigmoid),
            Op::Unary(Unary::Gelu | Unary::GeluTanh) => Some(Self::Gelu),
            Op::Softmax(Softmax { log: false, .. }) => Some(Self::Softmax),
            _ => None,
        }
    }

    /// About how many more operators the form runs on each element than the NPU's own function does.
    pub fn added_operators(self) -> u64 {
        match self {
            Self::Sigmoid => 3,
            Self::Softmax => 5,
            Self::Gelu => 11,
        }
    }

    /// The function's `result` for `input`, with errors of the size and shape that the emulator's kernel makes. They are
    /// not the same errors, so they only tell which layers matter.
    pub fn with_kernel_error(self, input: &Tensor, result: &Tensor) -> Tensor {
        /// Sigmoid, and the factor by which Gelu multiplies its input, are as coarse near 0 as fp16 is at 1.
        const GATE_STEP: f32 = 1.0 / 1024.0;
        /// From here on, Gelu is one step of fp16 too high.
        const GELU_OVERSHOOTS: f32 = 3.6;
        /// Softmax is right to 7 of float32's 23 bits of mantissa.
        const LOST_BITS: u32 = 16;
        let coarse = |gate: f32| (gate / GATE_STEP).round() * GATE_STEP;
        let approximate = |(&x, &y): (&f32, &f32)| match self {
            Self::Sigmoid => coarse(y),
            Self::Gelu if x >= GELU_OVERSHOOTS => y * (1.0 + GATE_STEP),
            Self::Gelu if x.is_normal() => x * coarse(y / x),
            Self::Softmax if y.is_normal() => {
                f32::from_bits((y.to_bits() + (1 << (LOST_BITS - 1))) >> LOST_BITS << LOST_BITS)
            }
            Self::Gelu | Self::Softmax => y,
        };
        let inputs = input.floats();
        let results = result.floats();
        Tensor::from_f32(result.shape(), inputs.iter().zip(results.iter()).map(approximate)).cast(result.dtype())
    }
}

impl fmt::Display for ExactForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for ExactForm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|form| form.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("`{}` is not sigmoid, gelu or softmax", text.trim()))
    }
}
