//! Gemma 2: a norm on either side of each block, GELU, soft caps, and a window in every other layer.

use hexlift_diag::Result;

use super::{Family, read_attention_bias, with_window};
use crate::{Config, config::Activation, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    settings.or_default("attn_logit_softcapping", 50.0);
    settings.or_default("final_logit_softcapping", 30.0);
    let mut config = gemma(settings, 2)?;
    config.score_cap = cap(settings, "attn_logit_softcapping")?;
    // Some files say it twice.
    settings.expect("sliding_window_size", config.window);
    Ok(config)
}

/// What Gemma 2 and 3 share. Of every `period` layers, all but the last have the window.
pub(super) fn gemma(settings: &mut Settings, period: usize) -> Result<Config> {
    settings.or_default("head_dim", 256);
    settings.or_default("sliding_window", 4096);
    settings.or_default("tie_word_embeddings", true);
    settings.expect("hidden_activation", "gelu_pytorch_tanh");
    settings.expect("hidden_act", "gelu_pytorch_tanh");
    let mut config = with_window(settings, |layer| !(layer + 1).is_multiple_of(period))?;
    read_attention_bias(settings, &mut config)?;
    config.multipliers.embedding = (config.hidden as f32).sqrt();
    config.multipliers.scores = settings.positive("query_pre_attn_scalar", Some(256.0))?.sqrt().recip() as f32;
    config.logit_cap = cap(settings, "final_logit_softcapping")?;
    config.activation = Activation::GeluTanh;
    config.norm_offset = 1.0;
    config.has_post_norms = true;
    Ok(config)
}

fn cap(settings: &mut Settings, key: &str) -> Result<Option<f32>> {
    Ok(settings.optional_positive(key)?.map(|cap| cap as f32))
}
