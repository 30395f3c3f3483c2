//! Gives a GGUF file's tensors the names and the layout that they have in `transformers`.

use std::mem;

use hexlift_diag::Result;

use super::Architecture;
use crate::{
    Config,
    checkpoint::{Checkpoint, mismatch},
};

/// A tensor that is not known keeps its name, under which it is refused later.
pub(super) fn translate(architecture: &Architecture, config: &Config, checkpoint: &mut Checkpoint) -> Result<()> {
    for (own, mut entry) in mem::take(&mut checkpoint.entries) {
        let name = rename(&own, config).unwrap_or(own);
        if architecture.interleaves_heads && (name.contains(".q_proj.") || name.contains(".k_proj.")) {
            entry.interleaved_head = Some(config.head_size);
        }
        if name.ends_with("norm.weight") {
            entry.shift = config.norm_offset;
        }
        if checkpoint.entries.insert(name.clone(), entry).is_some() {
            return Err(mismatch(format!("two tensors stand for `{name}`")));
        }
    }
    Ok(())
}

fn rename(own: &str, config: &Config) -> Option<String> {
    let (module, kind) = own.rsplit_once('.')?;
    let module = match module {
        "token_embd" => "model.embed_tokens".to_owned(),
        "output_norm" => "model.norm".to_owned(),
        "output" => "lm_head".to_owned(),
        _ => {
            let (layer, module) = module.strip_prefix("blk.")?.split_once('.')?;
            format!("model.layers.{layer}.{}", in_layer(module, config)?)
        }
    };
    Some(format!("{module}.{kind}"))
}

fn in_layer(module: &str, config: &Config) -> Option<&'static str> {
    Some(match module {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "ffn_norm" if config.has_post_norms => "pre_feedforward_layernorm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => config.layout.gate_up.unwrap_or("mlp.up_proj"),
        "ffn_down" => config.layout.down,
        _ => return None,
    })
}
