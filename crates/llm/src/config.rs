//! The architecture of a model, whatever its family.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Rope,
    contract::LOCAL,
    families,
    files::read_json,
    settings::{Settings, invalid},
};

/// The architecture of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Config {
    /// The `model_type`, such as `llama`.
    pub family: String,
    /// The number of layers.
    pub layers: usize,
    /// The `hidden_size`: the width of the residual stream.
    pub hidden: usize,
    /// The `intermediate_size`: the width inside an MLP.
    pub intermediate: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, which is smaller with grouped-query attention.
    pub kv_heads: usize,
    /// The `head_dim`.
    pub head_size: usize,
    /// The `vocab_size`: the number of logits.
    pub vocabulary: usize,
    /// The longest context that the model supports.
    pub max_context: ContextLimit,
    /// The rotary position embedding.
    pub rope: Rope,
    /// Another one for the layers that have the window.
    pub(crate) local_rope: Option<Rope>,
    /// How many positions a layer with sliding-window attention sees, its own among them.
    pub(crate) window: Option<usize>,
    pub(crate) layer_kinds: Vec<LayerKind>,
    pub(crate) epsilon: f32,
    pub(crate) multipliers: Multipliers,
    pub(crate) activation: Activation,
    pub(crate) layout: Layout,
    /// Soft capping: `cap * tanh(x / cap)` of the attention scores.
    pub(crate) score_cap: Option<f32>,
    /// The same of the logits.
    pub(crate) logit_cap: Option<f32>,
    /// What is added to the weights of every norm.
    pub(crate) norm_offset: f32,
    pub(crate) ties_embeddings: bool,
    pub(crate) has_qkv_bias: bool,
    pub(crate) has_output_bias: bool,
    pub(crate) has_mlp_bias: bool,
    /// Whether queries and keys pass through an RMSNorm for each head (QK-norm).
    pub(crate) normalizes_heads: bool,
    /// Whether attention and MLP each have a norm after them too, before the residual sum.
    pub(crate) has_post_norms: bool,
}

/// A limit on the context length.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ContextLimit {
    /// The limit.
    pub tokens: usize,
    /// The key of `config.json` that sets it.
    pub setting: &'static str,
}

/// What differs between the attention layers of one model.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct LayerKind {
    pub has_window: bool,
    pub has_rope: bool,
}

/// Constant factors, which are all folded into weights.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Multipliers {
    pub embedding: f32,
    /// For the attention scores.
    pub scores: f32,
    /// For what each block adds to the residual stream.
    pub residual: f32,
    pub logits: f32,
}

/// The function on an MLP's gate.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) enum Activation {
    Silu,
    GeluTanh,
}

/// How a checkpoint stores the projections of a layer.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Layout {
    /// The one matrix of queries, keys and values, if they are fused.
    pub qkv: Option<&'static str>,
    /// The one matrix of the gate and up projections, if they are fused.
    pub gate_up: Option<&'static str>,
    pub down: &'static str,
}

pub(crate) fn already_quantized(evidence: &str) -> Error {
    let fix = "Download the model in bf16, fp16 or fp32 safetensors. hexlift quantizes it for the NPU itself.";
    Error::refused(
        Code::LlmUnsupported,
        format!("the model is quantized already: {evidence}"),
        fix,
    )
}

impl Config {
    /// Reads the `config.json` of a folder.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::from_json(read_json(&folder.join("config.json"))?)
    }

    /// Reads the contents of a `config.json`.
    pub fn from_json(json: Map<String, Value>) -> Result<Self> {
        if ["quantization_config", "quantization"]
            .iter()
            .any(|key| json.get(*key).is_some_and(Value::is_object))
        {
            return Err(already_quantized("config.json has quantization settings"));
        }
        families::read(Settings(json))
    }

    /// Reads the settings that all families have, and gives the plainest decoder of those sizes.
    pub(crate) fn plain(settings: &mut Settings) -> Result<Self> {
        let hidden = settings.size("hidden_size", None)?;
        let heads = settings.size("num_attention_heads", None)?;
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        let head_size = settings.size("head_dim", Some(hidden / heads))?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return Err(invalid(format!(
                "{heads} heads of size {head_size} cannot share {kv_heads} heads of keys"
            )));
        }
        let layers = settings.size("num_hidden_layers", None)?;
        settings.expect("layer_types", vec!["full_attention"; layers]);
        settings.expect("hidden_act", "silu");
        let kind = LayerKind {
            has_window: false,
            has_rope: true,
        };
        Ok(Self {
            family: String::new(),
            layers,
            hidden,
            intermediate: settings.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_size,
            vocabulary: settings.size("vocab_size", None)?,
            max_context: ContextLimit {
                tokens: settings.positive("max_position_embeddings", None)? as usize,
                setting: "max_position_embeddings",
            },
            rope: Rope::take(settings, head_size / 2)?,
            local_rope: None,
            window: None,
            layer_kinds: vec![kind; layers],
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))? as f32,
            multipliers: Multipliers {
                embedding: 1.0,
                scores: (head_size as f32).sqrt().recip(),
                residual: 1.0,
                logits: 1.0,
            },
            activation: Activation::Silu,
            layout: Layout {
                qkv: None,
                gate_up: None,
                down: "mlp.down_proj",
            },
            score_cap: None,
            logit_cap: None,
            norm_offset: 0.0,
            ties_embeddings: settings.flag("tie_word_embeddings")?,
            has_qkv_bias: false,
            has_output_bias: false,
            has_mlp_bias: false,
            normalizes_heads: false,
            has_post_norms: false,
        })
    }

    /// The sliding window, if any layer has one.
    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// A layer's RoPE, with the prefix of the inputs in which Genie passes it.
    pub(crate) fn rope_of(&self, layer: usize) -> Option<(&'static str, &Rope)> {
        let kind = self.layer_kinds[layer];
        match &self.local_rope {
            _ if !kind.has_rope => None,
            Some(local) if kind.has_window => Some((LOCAL, local)),
            _ => Some(("", &self.rope)),
        }
    }

    /// Whether Genie has to compute two RoPEs.
    pub fn has_second_rope(&self) -> bool {
        self.local_rope.is_some()
    }

    /// The value of Genie's `positional-encoding` setting.
    pub fn positional_encoding(&self) -> Value {
        let Some(local) = &self.local_rope else {
            return self.rope.to_genie();
        };
        let mut local = local.to_genie();
        local["prefix"] = LOCAL.into();
        json!([self.rope.to_genie(), local])
    }

    /// The size of the embedding table, at 16 bits.
    pub fn table_bytes(&self) -> u64 {
        2 * (self.vocabulary * self.hidden) as u64
    }

    /// The size of the KV cache for a full context, at 8 bits.
    pub fn cache_bytes(&self, context: usize) -> u64 {
        [self.layers, 2 * self.kv_heads, self.head_size, context]
            .iter()
            .fold(1, |bytes, &size| size.saturating_mul(bytes)) as u64
    }
}
