//! The functions that can get a high-precision decomposition.

use std::{fmt, str::FromStr};

use hexlift_ir::ops::{Op, Unary};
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

    pub(crate) fn replacing(op: &Op) -> Option<Self> {
        match op {
            Op::Unary(Unary::Sigmoid) => Some(Self::Sigmoid),
            Op::Unary(Unary::Gelu | Unary::GeluTanh) => Some(Self::Gelu),
            Op::Softmax(_) => Some(Self::Softmax),
            _ => None,
        }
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
