//! Stores weights that were not rounded to nearest, so that a file repeats them without the calibration data.

use std::io::Read;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{
    Compression,
    read::{DeflateDecoder, DeflateEncoder},
};
use hexlift_tensor::{QuantizedTensor, Tensor};
use serde::{Deserialize, Serialize};

use super::Fingerprint;

/// How far each quantized weight is from the nearest value. Most are 0 or ±1, so they take under two bits each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Adjustments {
    /// A byte for each weight, deflated and in base64.
    offsets: String,
    /// The hash of the adjusted weights.
    checksum: Fingerprint,
}

impl Adjustments {
    /// Both tensors hold a weight in a byte.
    pub fn between(nearest: &QuantizedTensor, adjusted: &QuantizedTensor) -> Self {
        let adjusted = adjusted.values().to_bytes();
        let nearest = nearest.values().to_bytes();
        let offsets: Vec<u8> = adjusted
            .iter()
            .zip(&nearest)
            .map(|(to, from)| to.wrapping_sub(*from))
            .collect();
        let mut deflated = Vec::new();
        DeflateEncoder::new(&offsets[..], Compression::default())
            .read_to_end(&mut deflated)
            .expect("it is in memory");
        Self {
            offsets: BASE64_STANDARD.encode(deflated),
            checksum: Fingerprint::of_bytes(&adjusted),
        }
    }

    /// The adjusted weights, unless these adjustments are damaged or were made for others.
    pub fn apply(&self, nearest: &QuantizedTensor) -> Option<QuantizedTensor> {
        let deflated = BASE64_STANDARD.decode(&self.offsets).ok()?;
        let from = nearest.values().to_bytes();
        let mut values = vec![0_u8; from.len()];
        DeflateDecoder::new(&deflated[..]).read_exact(&mut values).ok()?;
        values
            .iter_mut()
            .zip(&from)
            .for_each(|(value, from)| *value = value.wrapping_add(*from));
        if Fingerprint::of_bytes(&values) != self.checksum {
            return None;
        }
        Some(nearest.with_values(Tensor::from_bytes(nearest.values().ty().clone(), values)?))
    }
}
