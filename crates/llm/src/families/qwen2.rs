//! Qwen 2 and 2.5: biases on queries, keys and values.

use hexlift_diag::Result;

use super::{Family, apply_window_switch, with_window};
use crate::{Config, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    Ok(Config {
        has_qkv_bias: true,
        ..with_late_window(settings)?
    })
}

/// The layers from `max_window_layers` on may have a window.
pub(super) fn with_late_window(settings: &mut Settings) -> Result<Config> {
    settings.or_default("sliding_window", 4096);
    apply_window_switch(settings)?;
    let first: usize = settings.take("max_window_layers")?.unwrap_or(28);
    with_window(settings, |layer| layer >= first)
}
