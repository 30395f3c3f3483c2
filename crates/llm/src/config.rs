//! A model's `config.json`. A setting that is not read here is refused.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Rope, files::read_json};

/// Settings that change nothing in what a trained model computes.
const HARMLESS: [&str; 20] = [
    "attention_dropout",
    "attn_implementation",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "is_llama_config",
    "max_length",
    "max_window_layers",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "use_cache",
];
/// Each `model_type`, with the prefix of its class in `transformers`.
const FAMILIES: [(&str, &str); 4] = [
    ("llama", "Llama"),
    ("mistral", "Mistral"),
    ("qwen2", "Qwen2"),
    ("qwen3", "Qwen3"),
];
/// This limit is above any size in a real model, and low enough that products of three do not overflow.
const MAX_SIZE: usize = 1 << 20;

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
    pub(crate) epsilon: f32,
    pub(crate) ties_embeddings: bool,
    pub(crate) has_qkv_bias: bool,
    pub(crate) has_output_bias: bool,
    pub(crate) has_mlp_bias: bool,
    /// Whether queries and keys pass through an RMSNorm for each head (QK-norm).
    pub(crate) normalizes_heads: bool,
}

/// A limit on the context length.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ContextLimit {
    /// The limit.
    pub tokens: usize,
    /// The key of `config.json` that sets it.
    pub setting: &'static str,
}

/// The settings that have not been read yet.
pub(crate) struct Settings(pub Map<String, Value>);

impl Settings {
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value.clone()).map_err(|_| invalid(format!("`{key}` cannot be {value}")))
    }

    pub fn positive(&mut self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self
            .take(key)?
            .or(default)
            .ok_or_else(|| invalid(format!("`{key}` is missing")))?;
        if number > 0.0 {
            Ok(number)
        } else {
            Err(invalid(format!("`{key}` cannot be {number}")))
        }
    }

    fn size(&mut self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.take(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(invalid(format!("`{key}` is {size}, and must be from 1 to {MAX_SIZE}"))),
            None => Err(invalid(format!("`{key}` is missing"))),
        }
    }

    /// Refuses a setting that is given with any value but `supported`.
    pub fn expect(&mut self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let Some(given) = self.take::<Value>(key)? else {
            return Ok(());
        };
        let is_same_number = given.is_number() && given.as_f64() == supported.as_f64();
        if given == supported || is_same_number {
            Ok(())
        } else {
            Err(unsupported(key, &given))
        }
    }

    /// Refuses any setting that was not read, unless it is harmless or turned off.
    pub fn finish(self) -> Result<()> {
        for (key, value) in &self.0 {
            let is_harmless = key.starts_with('_') || key.ends_with("_version") || HARMLESS.contains(&key.as_str());
            let is_off = matches!(value, Value::Null | Value::Bool(false));
            if !is_harmless && !is_off {
                return Err(unsupported(key, value));
            }
        }
        Ok(())
    }
}

fn invalid(why: String) -> Error {
    Error::bad_input(
        Code::ModelInvalid,
        format!("in config.json, {why}"),
        "Use the file as the model was published.",
    )
}

pub(crate) fn unsupported(key: &str, value: &Value) -> Error {
    let message = format!("config.json sets `{key}` to {value}, which hexlift does not implement");
    let fix = "Use a Llama, Mistral, Qwen 2 or Qwen 3 model without that setting. If it has no effect, remove it.";
    Error::refused(Code::LlmUnsupported, message, fix)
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
        Self::parse(Settings(read_json(&folder.join("config.json"))?))
    }

    fn parse(mut settings: Settings) -> Result<Self> {
        if ["quantization_config", "quantization"]
            .iter()
            .any(|key| settings.0.get(*key).is_some_and(Value::is_object))
        {
            return Err(already_quantized("config.json has quantization settings"));
        }
        let family: String = settings
            .take("model_type")?
            .ok_or_else(|| invalid("`model_type` is missing".into()))?;
        let Some((_, class)) = FAMILIES.iter().find(|(known, _)| *known == family) else {
            return Err(unsupported("model_type", &family.into()));
        };
        settings.expect("architectures", [format!("{class}ForCausalLM")])?;
        settings.expect("hidden_act", "silu")?;
        let hidden = settings.size("hidden_size", None)?;
        let heads = settings.size("num_attention_heads", None)?;
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        let head_size = settings.size("head_dim", Some(if family == "qwen3" { 128 } else { hidden / heads }))?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return Err(invalid(format!(
                "{heads} heads of size {head_size} cannot share {kv_heads} heads of keys"
            )));
        }
        let layers = settings.size("num_hidden_layers", None)?;
        settings.expect("layer_types", vec!["full_attention"; layers])?;
        let has_attention_bias =
            matches!(&*family, "llama" | "qwen3") && settings.take("attention_bias")? == Some(true);
        let config = Self {
            layers,
            hidden,
            intermediate: settings.size("intermediate_size", None)?,
            heads,
            kv_heads,
            head_size,
            vocabulary: settings.size("vocab_size", None)?,
            max_context: max_context(&mut settings, &family)?,
            rope: Rope::parse(&mut settings)?,
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))? as f32,
            ties_embeddings: settings.take("tie_word_embeddings")?.unwrap_or(false),
            has_qkv_bias: has_attention_bias || family == "qwen2",
            has_output_bias: has_attention_bias,
            has_mlp_bias: family == "llama" && settings.take("mlp_bias")? == Some(true),
            normalizes_heads: family == "qwen3",
            family,
        };
        settings.finish()?;
        Ok(config)
    }

    /// The size of the KV cache for a full context, at 8 bits.
    pub fn cache_bytes(&self, context: usize) -> u64 {
        [self.layers, 2 * self.kv_heads, self.head_size, context]
            .iter()
            .fold(1, |bytes, &size| size.saturating_mul(bytes)) as u64
    }
}

/// Sliding-window attention is plain attention within its window, so the window limits the context.
fn max_context(settings: &mut Settings, family: &str) -> Result<ContextLimit> {
    const MISTRAL_WINDOW: usize = 4096;
    let trained = settings.positive("max_position_embeddings", None)? as usize;
    let is_mistral = family == "mistral";
    let slides = is_mistral || settings.take("use_sliding_window")? == Some(true);
    let window = if is_mistral && !settings.0.contains_key("sliding_window") {
        Some(MISTRAL_WINDOW)
    } else {
        settings.take("sliding_window")?
    };
    Ok(match window {
        Some(tokens) if slides && tokens < trained => ContextLimit {
            tokens,
            setting: "sliding_window",
        },
        _ => ContextLimit {
            tokens: trained,
            setting: "max_position_embeddings",
        },
    })
}
