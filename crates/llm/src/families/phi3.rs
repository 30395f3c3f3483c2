//! Phi-3, Phi-3.5 and Phi-4-mini: fused projections, RoPE on a part of each head, and LongRoPE.

use hexlift_diag::Result;

use super::{Family, with_window};
use crate::{
    Config, ContextLimit, Rope,
    settings::{Settings, invalid},
};

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    read,
};

const ORIGINAL: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

fn read(settings: &mut Settings) -> Result<Config> {
    settings.or_default("rms_norm_eps", 1e-5);
    settings.expect("full_attn_mod", 1);
    settings.expect("interpolate_factor", 1);
    let mut rope = Rope::settings(settings)?;
    let share = rope.positive(SHARE, Some(settings.positive(SHARE, Some(1.0))?))?;
    let original = settings.positive(ORIGINAL, Some(rope.positive(ORIGINAL, Some(4096.0))?))?;

    let mut config = with_window(settings, |_| true)?;
    config.layout.qkv = Some("self_attn.qkv_proj");
    config.layout.gate_up = Some("mlp.gate_up_proj");
    let channels = (config.head_size as f64 * share) as usize;
    if !(2..=config.head_size).contains(&channels) || !channels.is_multiple_of(2) {
        return Err(invalid(format!("`{SHARE}` cannot be {share}")));
    }

    // Its first releases had other names for LongRoPE.
    let kind = rope.0.get("rope_type").and_then(|kind| kind.as_str());
    if matches!(kind, Some("longrope" | "su" | "yarn")) {
        rope.0.shift_remove("rope_type");
        let longest = config.max_context.tokens as f64;
        config.rope = Rope::parse_long(&mut rope, channels / 2, original, longest)?;
        // Beyond it the model changes its frequencies and computes the whole cache anew, which Genie cannot do.
        if original < longest {
            config.max_context = ContextLimit {
                tokens: original as usize,
                setting: ORIGINAL,
            };
        }
    } else {
        config.rope = Rope::parse(&mut rope, channels / 2)?;
    }
    settings.restore("rope_scaling", rope);
    Ok(config)
}
