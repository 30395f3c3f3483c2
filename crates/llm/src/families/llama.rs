//! Llama 2 and 3, and what has their architecture, such as SmolLM2.

use hexlift_diag::Result;

use super::{Family, read_attention_bias};
use crate::{Config, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    read,
};

pub(super) fn read(settings: &mut Settings) -> Result<Config> {
    let mut config = Config::plain(settings)?;
    read_attention_bias(settings, &mut config)?;
    config.has_mlp_bias = settings.flag("mlp_bias")?;
    Ok(config)
}
