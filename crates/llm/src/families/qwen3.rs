//! Qwen 3: a norm on each head of the queries and keys.

use hexlift_diag::Result;

use super::{Family, qwen2::with_late_window, read_attention_bias};
use crate::{Config, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    settings.or_default("head_dim", 128);
    let mut config = with_late_window(settings)?;
    read_attention_bias(settings, &mut config)?;
    config.normalizes_heads = true;
    Ok(config)
}
