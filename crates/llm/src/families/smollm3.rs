//! SmolLM3: Llama with some layers that have no RoPE.

use hexlift_diag::Result;

use super::{Family, apply_window_switch, read_attention_bias, with_window};
use crate::{Config, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    settings.or_default("rope_theta", 2e6);
    settings.or_default("tie_word_embeddings", true);
    let interval = settings.size("no_rope_layer_interval", Some(4))?;
    // Despite its name, this list has a 1 for each layer that has RoPE.
    let listed: Vec<u8> = settings.take("no_rope_layers")?.unwrap_or_default();
    let has_rope = |layer: usize| match listed.get(layer) {
        Some(&flag) => flag != 0,
        None => !(layer + 1).is_multiple_of(interval),
    };
    apply_window_switch(settings)?;
    let mut config = with_window(settings, |layer| !has_rope(layer))?;
    for (layer, kind) in config.layer_kinds.iter_mut().enumerate() {
        kind.has_rope = has_rope(layer);
    }
    read_attention_bias(settings, &mut config)?;
    config.has_mlp_bias = settings.flag("mlp_bias")?;
    Ok(config)
}
