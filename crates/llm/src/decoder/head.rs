//! The LM head, in slices of the vocabulary that fit the NPU's on-chip memory (VTCM).

use hexlift_diag::Result;
use hexlift_ir::Value;

use super::{Decoder, EMBEDDING, HEAD, capped, graph::DecoderGraph, parameters::Parameters, rms_norm};
use crate::Config;

pub(super) const NORM_WEIGHTS: &str = "model.norm.weight";
/// The bit width of the head's weights. No later layer can make up for their errors.
pub(super) const BITS: u8 = 8;
const SLICE: usize = 16_384;

pub(super) struct Head {
    slices: Vec<String>,
}

impl Head {
    pub fn load(decoder: &Decoder, is_transformed: bool, parameters: &mut Parameters) -> Result<Self> {
        let Config {
            vocabulary,
            ties_embeddings,
            multipliers,
            logit_cap,
            ..
        } = decoder.config;
        let source = if ties_embeddings { EMBEDDING } else { HEAD };
        let mut slices = Vec::new();
        for first in (0..vocabulary).step_by(SLICE) {
            let mut slice = decoder.linear_rows(source, first, SLICE.min(vocabulary - first))?;
            slice.scale(multipliers.logits / logit_cap.unwrap_or(1.0));
            let name = format!("{HEAD}.from_{first}");
            decoder
                .fold_norm(slice, NORM_WEIGHTS, is_transformed)?
                .store(parameters, &name, BITS);
            slices.push(name);
        }
        Ok(Self { slices })
    }

    pub fn build(&self, g: &mut DecoderGraph, config: &Config, x: Value) -> Result<Value> {
        g.begin_block(HEAD, "output layer");
        let normalized = rms_norm(&mut g.ir, x, None, config)?;
        let slices = self
            .slices
            .iter()
            .map(|name| g.layer(name, normalized))
            .collect::<Result<Vec<_>>>()?;
        let logits = g.ir.concat(&slices, 3)?;
        Ok(capped(&mut g.ir, logits, config.logit_cap)?)
    }
}
