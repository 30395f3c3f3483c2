//! Reads the keys of a `config.json`, and refuses all that are left at once.

use hexlift_diag::{Code, Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Settings of training, of sampling and of `transformers` itself, which change nothing in what a model computes.
/// Older releases saved them all, with their defaults.
const HARMLESS: &str = "
    attention_dropout embd_pdrop resid_pdrop initializer_range init_method gradient_checkpointing pretraining_tp
    router_aux_loss_coef finetuning_task problem_type id2label label2id num_labels task_specific_params

    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id tokenizer_class prefix

    max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens

    attn_implementation auto_map cache_implementation chunk_size_feed_forward dtype torch_dtype use_bfloat16
    is_decoder is_llama_config max_window_layers name_or_path output_attentions output_hidden_states output_scores
    return_dict return_dict_in_generate torchscript transformers.js_config unsloth_fixed use_cache";
/// This limit is above any size in a real model, and low enough that products of three do not overflow.
const MAX_SIZE: usize = 1 << 20;

/// The settings that have not been read yet.
pub(crate) struct Settings(pub Map<String, Value>);

impl Settings {
    /// A setting that is null counts as missing.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value.clone()).map_err(|_| invalid(format!("`{key}` cannot be {value}")))
    }

    /// Gives a key that the file lacks the value that `transformers` has for it. One that is null stays so.
    pub fn or_default(&mut self, key: &str, default: impl Into<Value>) {
        self.0.entry(key).or_insert(default.into());
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn optional_positive(&mut self, key: &str) -> Result<Option<f64>> {
        match self.take::<f64>(key)? {
            Some(number) if number <= 0.0 => Err(invalid(format!("`{key}` cannot be {number}"))),
            number => Ok(number),
        }
    }

    pub fn positive(&mut self, key: &str, default: Option<f64>) -> Result<f64> {
        self.optional_positive(key)?.or(default).ok_or_else(|| missing(key))
    }

    pub fn size(&mut self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.take(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(invalid(format!("`{key}` is {size}, and must be from 1 to {MAX_SIZE}"))),
            None => Err(missing(key)),
        }
    }

    /// A list that must have this length, if it is given.
    pub fn list<T: DeserializeOwned>(&mut self, key: &str, length: usize) -> Result<Option<Vec<T>>> {
        match self.take::<Vec<T>>(key)? {
            Some(list) if list.len() != length => {
                Err(invalid(format!("`{key}` has {} entries, not {length}", list.len())))
            }
            list => Ok(list),
        }
    }

    /// Reads a setting only if it has the value `supported`. Any other is left to be refused with the rest.
    pub fn expect(&mut self, key: &str, supported: impl Into<Value>) {
        let supported = supported.into();
        let is_same =
            |given: &Value| *given == supported || (given.is_number() && given.as_f64() == supported.as_f64());
        if self.0.get(key).is_some_and(is_same) {
            self.0.shift_remove(key);
        }
    }

    /// Takes back what was not read of the object that `key` held, to refuse it with the rest.
    pub fn restore(&mut self, key: &str, unread: Self) {
        self.0.extend(
            unread
                .0
                .into_iter()
                .map(|(inner, value)| (format!("{key}.{inner}"), value)),
        );
    }

    /// Refuses the settings that were not read, but for those that are harmless or turned off.
    pub fn finish(self) -> Result<()> {
        let is_harmless = |key: &str| {
            key.starts_with('_') || key.ends_with("_version") || HARMLESS.split_whitespace().any(|known| known == key)
        };
        let is_off = |value: &Value| {
            matches!(value, Value::Null | Value::Bool(false)) || value.as_object().is_some_and(Map::is_empty)
        };
        let unread = self.0.iter().filter(|(key, value)| !is_harmless(key) && !is_off(value));
        let unread = Vec::from_iter(unread.map(|(key, value)| format!("`{key}` to {value}")));
        if unread.is_empty() {
            return Ok(());
        }
        Err(Error::refused(
            Code::LlmUnsupported,
            format!(
                "config.json sets {}, which hexlift does not implement",
                unread.join(", ")
            ),
            "Use a model without that. If a setting has no effect, remove it.",
        ))
    }
}

pub(crate) fn missing(key: &str) -> Error {
    invalid(format!("`{key}` is missing"))
}

pub(crate) fn invalid(why: String) -> Error {
    Error::bad_input(
        Code::ModelInvalid,
        format!("in config.json, {why}"),
        "Use the file as the model was published.",
    )
}
