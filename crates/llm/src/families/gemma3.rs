//! Gemma 3's text decoder: Gemma 2 with a norm on each head, and a second RoPE for the layers with the window.

use hexlift_diag::Result;

use super::{Family, gemma2::gemma};
use crate::{Config, Rope, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    // `transformers` 5 has an object for each type of layer. Before it, the usual keys were the full layers'.
    let mut by_type = Settings(settings.take("rope_parameters")?.unwrap_or_default());
    let mut local = Settings(by_type.take("sliding_attention")?.unwrap_or_default());
    settings.0.extend(
        by_type
            .0
            .shift_remove("full_attention")
            .map(|full| ("rope_parameters".into(), full)),
    );
    settings.or_default("rope_theta", 1e6);
    local.or_default(
        "rope_theta",
        settings.positive("rope_local_base_freq", Some(Rope::USUAL_THETA))?,
    );

    let period = settings.size("sliding_window_pattern", Some(6))?;
    let mut config = gemma(settings, period)?;
    let local_rope = Rope::parse(&mut local, config.head_size / 2)?;
    config.local_rope = config.window.map(|_| local_rope);
    config.normalizes_heads = true;
    settings.restore("rope_parameters.sliding_attention", local);
    settings.restore("rope_parameters", by_type);
    Ok(config)
}
