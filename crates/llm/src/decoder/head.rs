//! The layer that gives the logits, in slices that the NPU's fast memory can hold.

use hexlift_compiler::{Flow, Network, Parameters};
use hexlift_diag::Result;

use super::{Decoder, EMBEDDING, HEAD, normalized};
use crate::Config;

pub(super) const GAINS: &str = "model.norm.weight";
/// No later layer can make up for its errors.
pub(super) const BITS: u8 = 8;
const SLICE: usize = 16_384;

pub(super) struct Head {
    slices: Vec<String>,
}

impl Head {
    pub fn load(decoder: &Decoder, is_tuned: bool, parameters: &mut Parameters) -> Result<Self> {
        let Config { vocabulary, ties_embeddings, .. } = decoder.config;
        let mut slices = Vec::new();
        for first in (0..vocabulary).step_by(SLICE) {
            let rows = decoder.linear_rows(
                if ties_embeddings { EMBEDDING } else { HEAD },
                first,
                SLICE.min(vocabulary - first),
            )?;
            let name = format!("{HEAD}.from_{first}");
            decoder.reading(rows, GAINS, is_tuned)?.store(parameters, &name, BITS);
            slices.push(name);
        }
        Ok(Self { slices })
    }

    pub fn build(&self, net: &mut Network, config: &Config, x: Flow) -> Result<Flow> {
        net.scope(HEAD);
        let normal = normalized(net, config, x)?;
        let slices = self.slices.iter().map(|name| net.layer(name, normal)).collect::<Result<Vec<_>>>()?;
        net.concat(&slices, 3)
    }
}
