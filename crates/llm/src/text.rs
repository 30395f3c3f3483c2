//! The tokenizer, the special tokens and the chat template.

use std::{
    fmt::Write,
    path::{Path, PathBuf},
};

use chrono::{Local, NaiveDateTime};
use hexlift_diag::{Code, Error, Result};
use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Config,
    files::{not_json, read_optional_json, read_text},
};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Turn {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Turn {
    /// A message from its parts.
    pub fn new(role: &str, content: &str) -> Self {
        Self {
            role: role.to_owned(),
            content: content.to_owned(),
        }
    }
}

/// How a model's text becomes tokens.
pub struct Tokenizer {
    folder: PathBuf,
    tokenizer: tokenizers::Tokenizer,
    tokenizer_text: String,
    template: Option<String>,
    /// The text of the special tokens that templates use, by name.
    special: Map<String, Value>,
}

fn mismatch(why: String) -> Error {
    let fix = "Take the tokenizer's files, config.json and the weights from the same model.";
    Error::bad_input(
        Code::TokenizerMismatch,
        format!("the tokenizer does not fit the model: {why}"),
        fix,
    )
}

impl Tokenizer {
    /// Reads the `tokenizer.json` of a model's folder, and the files beside it.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(TOKENIZER);
        if !path.exists() {
            let fix = "Download it too, or make it with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).";
            return Err(Error::bad_input(
                Code::ModelUnreadable,
                format!("`{}` is missing", path.display()),
                fix,
            ));
        }
        Self::with_tokenizer(&path)
    }

    /// Reads a tokenizer file of any name, and the files beside it.
    pub fn with_tokenizer(path: &Path) -> Result<Self> {
        let folder = path.with_file_name("");
        let tokenizer_text = read_text(path)?;
        let damaged = |error: tokenizers::Error| not_json(path, &tokenizer_text, &error.to_string());
        let mut tokenizer: tokenizers::Tokenizer = tokenizer_text.parse().map_err(damaged)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        let settings = read_optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let token = |name: &str| {
            let given = settings.get(name)?;
            Some((name.to_owned(), given.get("content").unwrap_or(given).as_str()?.into()))
        };
        let template = match settings.get("chat_template") {
            _ if folder.join(TEMPLATE).exists() => Some(read_text(&folder.join(TEMPLATE))?),
            Some(Value::Array(templates)) => templates
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| text(&entry["template"])),
            other => other.and_then(text),
        };
        let special = SPECIAL_TOKENS.into_iter().filter_map(token).collect();
        Ok(Self {
            folder,
            tokenizer,
            tokenizer_text,
            template,
            special,
        })
    }

    /// The size of the vocabulary: one more than the highest token id.
    pub fn size(&self) -> usize {
        self.tokenizer
            .get_vocab(true)
            .into_values()
            .max()
            .map_or(0, |id| id as usize + 1)
    }

    /// Fails unless the tokenizer suits a model with this many logits. Models pad their vocabulary by some hundreds.
    pub fn check_size(&self, logits: usize) -> Result<()> {
        let size = self.size();
        let fits = size <= logits && logits - size <= (logits / 20).max(128);
        if fits {
            Ok(())
        } else {
            Err(mismatch(format!("it has {size} tokens, and the model {logits}")))
        }
    }

    /// The EOS tokens, which end an answer. It fails if the tokenizer is another model's.
    pub(crate) fn end_tokens(&self, config: &Config) -> Result<Vec<u32>> {
        self.check_size(config.vocabulary)?;
        let size = self.size();
        let mut ends = Vec::new();
        for file in ["generation_config.json", "config.json"] {
            let given = read_optional_json(&self.folder.join(file))?
                .shift_remove("eos_token_id")
                .unwrap_or_default();
            let ids = given.as_array().map_or(std::slice::from_ref(&given), Vec::as_slice);
            for id in ids.iter().filter(|id| !id.is_null()) {
                let known = id.as_u64().filter(|&id| id < size as u64);
                ends.push(
                    known.ok_or_else(|| mismatch(format!("{file} ends texts with {id}, which it lacks")))? as u32,
                );
            }
        }
        let added = self.tokenizer.get_added_tokens_decoder();
        let none_is_special = !added.is_empty() && ends.iter().all(|id| !added.contains_key(id));
        if none_is_special && let Some(id) = ends.first() {
            let word = self.tokenizer.id_to_token(*id).unwrap_or_default();
            return Err(mismatch(format!(
                "the model ends texts with token {id}, which it has as the ordinary `{word}`"
            )));
        }
        if let Some(word) = self.special.get("eos_token").and_then(Value::as_str) {
            let lacks = || mismatch(format!("it lacks `{word}`, with which {TOKENIZER_CONFIG} ends texts"));
            ends.push(self.tokenizer.token_to_id(word).ok_or_else(lacks)?);
        }
        ends.sort_unstable();
        ends.dedup();
        if ends.is_empty() {
            Err(mismatch("no file names a token that ends a text".into()))
        } else {
            Ok(ends)
        }
    }

    /// The BOS token, if the tokenizer puts one before a plain text.
    pub fn start_token(&self) -> Option<u32> {
        let encoded = self.tokenizer.encode("a", true).ok()?;
        (*encoded.get_special_tokens_mask().first()? == 1).then(|| encoded.get_ids()[0])
    }

    /// The BOS token that Genie has to put before a prompt, because the model wants it and no template supplies it.
    pub fn token_to_prepend(&self) -> Result<Option<u32>> {
        let opening = self.chat(&[Turn::new("user", "Hello")], true)?.unwrap_or_default();
        Ok(self.start_token().filter(|start| opening.first() != Some(start)))
    }

    /// Tokenizes a text, adding no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.tokenizer.encode_fast(text, false);
        Ok(encoded
            .map_err(|error| mismatch(format!("it cannot read the text: {error}")))?
            .get_ids()
            .to_vec())
    }

    /// Turns tokens into text, leaving out special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer
            .decode(tokens, true)
            .map_err(|error| mismatch(format!("it cannot write the text: {error}")))
    }

    /// Applies the chat template, if there is one, and tokenizes the result.
    pub fn chat(&self, turns: &[Turn], add_generation_prompt: bool) -> Result<Option<Vec<u32>>> {
        /// Real templates take some hundred instructions for a turn.
        const MAX_FUEL: u64 = 5_000_000;
        let Some(template) = &self.template else {
            return Ok(None);
        };
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .expect("it is valid"),
        );
        jinja.set_fuel(Some(MAX_FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |why: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
        });
        // Finished conversations are calibration data, which has to give the same bytes on any day.
        let now = if add_generation_prompt {
            Local::now().naive_local()
        } else {
            NaiveDateTime::default()
        };
        jinja.add_function("strftime_now", move |format: String| {
            let mut text = String::new();
            write!(text, "{}", now.format(&format))
                .map(|()| text)
                .map_err(minijinja::Error::from)
        });
        let mut variables = json!({"messages": turns, "add_generation_prompt": add_generation_prompt, "tools": null});
        for (name, token) in &self.special {
            variables[name] = token.clone();
        }
        let rendered = jinja.render_str(&without_generation_tags(template), minijinja::value::Serde(&variables));
        let text = rendered.map_err(|error| {
            let fix = format!("Put a working template in {TEMPLATE}, beside the tokenizer.");
            Error::bad_input(
                Code::ChatTemplateInvalid,
                format!("the chat template fails: {error}"),
                fix,
            )
        })?;
        self.encode(&text).map(Some)
    }

    /// The names and contents of the files from which the tokenizer can be loaded again.
    pub fn files(&self) -> Vec<(&'static str, String)> {
        let special = (TOKENIZER_CONFIG, format!("{:#}\n", Value::Object(self.special.clone())));
        let template = self.template.clone().map(|template| (TEMPLATE, template));
        [(TOKENIZER, self.tokenizer_text.clone()), special]
            .into_iter()
            .chain(template)
            .collect()
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// `transformers` puts its own tag, `{% generation %}`, around what a model is trained on. It adds no text.
fn without_generation_tags(template: &str) -> String {
    let plain = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    Vec::from_iter(template.split("{%").map(plain)).join("{%")
}
