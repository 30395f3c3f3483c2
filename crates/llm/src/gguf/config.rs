//! Turns a GGUF file's metadata into the `config.json` of its model. A key of the architecture that is not read is refused.

use hexlift_diag::{Hint, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Metadata;
use crate::checkpoint::Checkpoint;

type Json = Map<String, Value>;

/// What llama.cpp calls a family, and what its converter does to the weights.
pub(super) struct Architecture {
    pub name: &'static str,
    model_type: &'static str,
    /// Whether the rows of queries and keys are reordered, so that RoPE rotates neighbours.
    pub interleaves_heads: bool,
    /// Reads what only this family has.
    read: fn(&mut Translation) -> Result<()>,
}

const fn architecture(
    name: &'static str,
    model_type: &'static str,
    interleaves_heads: bool,
    read: fn(&mut Translation) -> Result<()>,
) -> Architecture {
    Architecture {
        name,
        model_type,
        interleaves_heads,
        read,
    }
}

/// Mistral's files say `llama`, and have no window.
static ARCHITECTURES: [Architecture; 8] = [
    architecture("gemma2", "gemma2", false, gemma2),
    architecture("gemma3", "gemma3_text", false, gemma3),
    architecture("granite", "granite", true, granite),
    architecture("llama", "llama", true, biases),
    architecture("phi3", "phi3", false, phi3),
    architecture("qwen2", "qwen2", false, |_| Ok(())),
    architecture("qwen3", "qwen3", false, biases),
    architecture("smollm3", "smollm3", true, smollm3),
];

impl Architecture {
    pub fn of(metadata: &mut Metadata) -> Result<&'static Self> {
        if let Some(kind) = metadata.take::<String>("general.type")?.filter(|kind| kind != "model") {
            return Err(metadata.unsupported(&format!("the type `{kind}`"), Hint::PassAsAdapter));
        }
        let name: String = metadata.require("general.architecture")?;
        ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.name)).join(", ");
            let fix = format!("Use a model of one of these: {known}.");
            metadata.unsupported(&format!("the architecture `{name}`"), &fix)
        })
    }
}

struct Translation<'a> {
    prefix: String,
    metadata: &'a mut Metadata,
    checkpoint: &'a mut Checkpoint,
    json: Json,
    layers: usize,
    head_size: usize,
}

/// RoPE's factors are tensors in the file, and leave the checkpoint here.
pub(super) fn translate(
    architecture: &Architecture,
    metadata: &mut Metadata,
    checkpoint: &mut Checkpoint,
) -> Result<Json> {
    let mut t = Translation {
        prefix: format!("{}.", architecture.name),
        metadata,
        checkpoint,
        json: Json::new(),
        layers: 0,
        head_size: 0,
    };
    t.set("model_type", architecture.model_type);
    t.read_sizes()?;
    t.read_rope()?;
    (architecture.read)(&mut t)?;
    t.finish()
}

impl Translation<'_> {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.metadata.take(&format!("{}{key}", self.prefix))
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.json.insert(key.to_owned(), value.into());
    }

    /// A key that the file lacks becomes null, which for a feature means off.
    fn copy(&mut self, own: &str, key: &str) -> Result<()> {
        let value = self.take::<Value>(own)?;
        self.set(key, value);
        Ok(())
    }

    /// Reads a key only if it has this value. Any other is left to be refused.
    fn expect(&mut self, key: &str, supported: impl Into<Value>) {
        let key = format!("{}{key}", self.prefix);
        if self.metadata.values.get(&key) == Some(&supported.into()) {
            self.metadata.values.shift_remove(&key);
        }
    }

    /// A size may be listed for each layer, and then has to be the same for all.
    fn size(&mut self, own: &str, default: Option<usize>) -> Result<usize> {
        let own = format!("{}{own}", self.prefix);
        if let Some(Value::Array(sizes)) = self.metadata.values.get(&own) {
            let Some(size) = sizes.first().filter(|first| sizes.iter().all(|size| size == *first)) else {
                let fix = "Use a dense model whose layers all have attention.";
                return Err(self
                    .metadata
                    .unsupported(&format!("layers that differ in `{own}`"), fix));
            };
            let size = size.clone();
            self.metadata.values.insert(own.clone(), size);
        }
        let size = self.metadata.take::<u32>(&own)?.map(|size| size as usize).or(default);
        size.filter(|&size| size > 0)
            .ok_or_else(|| self.metadata.invalid(&format!("`{own}` is missing, or 0")))
    }

    fn read_sizes(&mut self) -> Result<()> {
        self.layers = self.size("block_count", None)?;
        if self.layers > self.checkpoint.entries.len() {
            let why = format!("there are too few tensors for {} layers", self.layers);
            return Err(self.metadata.invalid(&why));
        }
        let hidden = self.size("embedding_length", None)?;
        let heads = self.size("attention.head_count", None)?;
        self.head_size = self.size("attention.key_length", Some(hidden / heads))?;
        self.expect("attention.value_length", self.head_size);
        let Some(table) = self.checkpoint.entries.get("token_embd.weight") else {
            return Err(self.metadata.invalid("the tensor `token_embd.weight` is missing"));
        };
        let vocabulary = table.shape[0];
        self.expect("vocab_size", vocabulary);
        let sizes = [
            ("num_hidden_layers", self.layers),
            ("hidden_size", hidden),
            ("intermediate_size", self.size("feed_forward_length", None)?),
            ("num_attention_heads", heads),
            (
                "num_key_value_heads",
                self.size("attention.head_count_kv", Some(heads))?,
            ),
            ("head_dim", self.head_size),
            ("vocab_size", vocabulary),
            ("max_position_embeddings", self.size("context_length", None)?),
        ];
        sizes.into_iter().for_each(|(key, size)| self.set(key, size));
        let epsilon = format!("{}attention.layer_norm_rms_epsilon", self.prefix);
        let epsilon: f64 = self.metadata.require(&epsilon)?;
        self.set("rms_norm_eps", epsilon);
        self.set("tie_word_embeddings", !self.checkpoint.contains("output.weight"));
        self.expect("attention.causal", true);
        self.expect("expert_count", 0);
        self.expect("expert_used_count", 0);
        Ok(())
    }

    fn read_rope(&mut self) -> Result<()> {
        let theta = self.take::<f64>("rope.freq_base")?.unwrap_or(10_000.0);
        self.set("rope_theta", theta);
        self.expect("rope.dimension_count", self.head_size);
        self.expect("rope.scaling.type", "none");
        let scaling = self.metadata.values.get(&format!("{}rope.scaling.type", self.prefix));
        if scaling.is_some_and(|scaling| scaling == "linear") {
            self.expect("rope.scaling.type", "linear");
            let factor = self.take::<f64>("rope.scaling.factor")?.unwrap_or(1.0);
            self.set("rope_scaling", json!({"rope_type": "linear", "factor": factor}));
        } else if let Some(divisors) = self.take_tensor("rope_freqs.weight")? {
            self.set("rope_scaling", json!({"rope_type": "divisors", "divisors": divisors}));
        }
        Ok(())
    }

    fn take_tensor(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        if self
            .checkpoint
            .entries
            .get(name)
            .is_none_or(|entry| entry.shape.len() != 1)
        {
            return Ok(None);
        }
        let values = self.checkpoint.floats(name)?;
        self.checkpoint.entries.remove(name);
        Ok(Some(values))
    }

    fn finish(self) -> Result<Json> {
        let unread = self
            .metadata
            .values
            .iter()
            .filter(|(key, _)| key.starts_with(&self.prefix));
        let unread = Vec::from_iter(unread.map(|(key, value)| format!("`{key}` = {value}")));
        if unread.is_empty() {
            return Ok(self.json);
        }
        let fix = "Use a dense model without that. If it has no effect, build from the Hugging Face folder.";
        Err(self.metadata.unsupported(&unread.join(", "), fix))
    }
}

fn biases(t: &mut Translation) -> Result<()> {
    t.set("attention_bias", t.checkpoint.contains("blk.0.attn_q.bias"));
    t.set("mlp_bias", t.checkpoint.contains("blk.0.ffn_up.bias"));
    Ok(())
}

fn smollm3(t: &mut Translation) -> Result<()> {
    let has_rope = t.take::<Vec<bool>>("attention.rope_pattern")?;
    t.set(
        "no_rope_layers",
        Vec::from_iter(has_rope.into_iter().flatten().map(u8::from)),
    );
    biases(t)
}

fn granite(t: &mut Translation) -> Result<()> {
    let scores = t.take::<f64>("attention.scale")?;
    t.set(
        "attention_multiplier",
        scores.unwrap_or((t.head_size as f64).sqrt().recip()),
    );
    t.copy("embedding_scale", "embedding_multiplier")?;
    t.copy("residual_scale", "residual_multiplier")?;
    t.copy("logit_scale", "logits_scaling")?;
    // Granite 4's dense models keep the sizes of the layers that they do not have. This flag switches RoPE on.
    t.metadata.values.retain(|key, _| !key.starts_with("granite.ssm."));
    t.take::<Value>("expert_shared_feed_forward_length")?;
    t.expect("rope.scaling.finetuned", true);
    biases(t)
}

fn phi3(t: &mut Translation) -> Result<()> {
    let window = t.take::<u32>("attention.sliding_window")?;
    t.set("sliding_window", window.filter(|&tokens| tokens > 0));
    if let Some(channels) = t.take::<u32>("rope.dimension_count")? {
        // The half makes up for rounding, since the product with the head's size is cut to an integer.
        t.set(
            "partial_rotary_factor",
            (f64::from(channels) + 0.5) / t.head_size as f64,
        );
    }
    t.copy(
        "rope.scaling.original_context_length",
        "original_max_position_embeddings",
    )?;
    if let Some(short) = t.take_tensor("rope_factors_short.weight")? {
        t.expect("rope.scaling.type", "longrope");
        let scaling = json!({
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": t.take_tensor("rope_factors_long.weight")?,
            "attention_factor": t.take::<f64>("rope.scaling.attn_factor")?.unwrap_or(1.0),
        });
        t.set("rope_scaling", scaling);
    }
    Ok(())
}

fn gemma2(t: &mut Translation) -> Result<()> {
    let window = t.take::<u32>("attention.sliding_window")?.unwrap_or(4096);
    t.copy("attn_logit_softcapping", "attn_logit_softcapping")?;
    gemma(t, Some(window), 2, 46)
}

fn gemma3(t: &mut Translation) -> Result<()> {
    let window = t.take::<u32>("attention.sliding_window")?;
    t.copy("rope.freq_base_swa", "rope_local_base_freq")?;
    gemma(t, window.filter(|&tokens| tokens > 0), 6, 62)
}

/// Of every `period` layers, all but the last have the window, unless the file says otherwise.
fn gemma(t: &mut Translation, window: Option<u32>, period: usize, layers_of_27b: usize) -> Result<()> {
    t.expect("attention.sliding_window_pattern", period);
    let usual = Vec::from_iter((1..=t.layers).map(|layer| !layer.is_multiple_of(period)));
    let slides = t.take("attention.sliding_window_pattern")?.unwrap_or(usual);
    let types = slides.into_iter().map(|slides| match window {
        Some(_) if slides => "sliding_attention",
        _ => "full_attention",
    });
    t.set("layer_types", Vec::from_iter(types));
    t.set("sliding_window", window);
    t.copy("final_logit_softcapping", "final_logit_softcapping")?;
    // The file does not hold this. Only the 27B models differ, and llama.cpp too knows them by their depth.
    let size = |key: &str| t.json[key].as_u64().expect("the sizes are read first") as usize;
    let scalar = if t.layers == layers_of_27b {
        size("hidden_size") / size("num_attention_heads")
    } else {
        t.head_size
    };
    t.set("query_pre_attn_scalar", scalar);
    Ok(())
}
