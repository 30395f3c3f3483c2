//! The number formats in which a layer can run.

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

/// The widths of a precision in fixed point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits {
    pub weights: u8,
    pub activations: u8,
}

impl Precision {
    const ALL: [Self; 6] = [
        Self::W4A8,
        Self::W4A16,
        Self::W8A8,
        Self::W8A16,
        Self::W16A16,
        Self::Fp16,
    ];

    /// The widths, unless it is fp16.
    pub(crate) fn bits(self) -> Option<Bits> {
        let (weights, activations) = match self {
            Self::W4A8 => (4, 8),
            Self::W4A16 => (4, 16),
            Self::W8A8 => (8, 8),
            Self::W8A16 => (8, 16),
            Self::W16A16 => (16, 16),
            Self::Fp16 => return None,
        };
        Some(Bits { weights, activations })
    }

    /// The coarsest precision that has at least these widths.
    pub(crate) fn with_bits(weights: u8, activations: u8) -> Self {
        let suffices = |bits: Bits| bits.weights >= weights && bits.activations >= activations;
        Self::ALL
            .into_iter()
            .find(|precision| precision.bits().is_some_and(suffices))
            .unwrap_or(Self::W16A16)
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
        let found = Self::ALL
            .into_iter()
            .find(|precision| precision.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| "write one of fp16, w8a8, w8a16, w4a16, w4a8 and w16a16".to_owned())
    }
}
