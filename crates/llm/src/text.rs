//! The tokenizer, the special tokens and the chat template.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Config,
    files::{not_json, read_optional_json, read_text},
    template,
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
    tokenizer: tokenizers::Tokenizer,
    tokenizer_text: String,
    template: Option<String>,
    /// The text of the special tokens that templates use, by name.
    special: Map<String, Value>,
    /// The template's `enable_thinking`, if it is set.
    thinking: Option<bool>,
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
        let text = read_text(path)?;
        let mut settings = read_optional_json(&path.with_file_name(TOKENIZER_CONFIG))?;
        let template = path.with_file_name(TEMPLATE);
        if template.exists() {
            settings.insert("chat_template".into(), read_text(&template)?.into());
        }
        Self::new(text.clone(), &settings).map_err(|error| not_json(path, &text, &error.to_string()))
    }

    /// A tokenizer from the contents of its `tokenizer.json` and `tokenizer_config.json`.
    pub(crate) fn new(tokenizer_text: String, settings: &Map<String, Value>) -> tokenizers::Result<Self> {
        let mut tokenizer: tokenizers::Tokenizer = tokenizer_text.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        let token = |name: &str| {
            let given = settings.get(name)?;
            Some((name.to_owned(), given.get("content").unwrap_or(given).as_str()?.into()))
        };
        let template = match settings.get("chat_template") {
            Some(Value::Array(templates)) => templates
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| text(&entry["template"])),
            other => other.and_then(text),
        };
        Ok(Self {
            tokenizer,
            tokenizer_text,
            template,
            special: SPECIAL_TOKENS.into_iter().filter_map(token).collect(),
            thinking: None,
        })
    }

    /// Tells the template whether the model is to think before it answers. Returns whether the template asks.
    pub fn set_thinking(&mut self, thinks: bool) -> bool {
        self.thinking = Some(thinks);
        self.template
            .as_ref()
            .is_some_and(|template| template.contains("enable_thinking"))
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

    /// The EOS tokens, which end an answer: the tokenizer's, and the `eos_token_id` of each of these named files. It
    /// fails if the tokenizer is another model's.
    pub(crate) fn end_tokens(&self, config: &Config, files: &[(&str, &Map<String, Value>)]) -> Result<Vec<u32>> {
        self.check_size(config.vocabulary)?;
        let size = self.size();
        let mut ends = Vec::new();
        for (file, json) in files {
            let given = json.get("eos_token_id").cloned().unwrap_or_default();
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
        // Before a later query Genie puts the first of them after its last answer, so that is the template's.
        if let Some(end) = self.end_of_turn() {
            ends.retain(|&other| other != end);
            ends.insert(0, end);
        }
        if ends.is_empty() {
            Err(mismatch("no file names a token that ends a text".into()))
        } else {
            Ok(ends)
        }
    }

    /// The special token that the template puts right after an answer.
    pub fn end_of_turn(&self) -> Option<u32> {
        const ANSWER: &str = "Good morning";
        let turns = [Turn::new("user", "Hello"), Turn::new("assistant", ANSWER)];
        let text = self.render(&turns, false).ok()??;
        let after = text.rsplit_once(ANSWER)?.1.trim_start();
        let first = *self.encode(after).ok()?.first()?;
        self.tokenizer
            .get_added_tokens_decoder()
            .get(&first)?
            .special
            .then_some(first)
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
        let text = self.render(turns, add_generation_prompt)?;
        text.map(|text| self.encode(&text)).transpose()
    }

    fn render(&self, turns: &[Turn], add_generation_prompt: bool) -> Result<Option<String>> {
        let Some(template) = &self.template else {
            return Ok(None);
        };
        let mut variables = json!({"messages": turns, "add_generation_prompt": add_generation_prompt, "tools": null});
        for (name, token) in &self.special {
            variables[name] = token.clone();
        }
        if let Some(thinks) = self.thinking {
            variables["enable_thinking"] = thinks.into();
        }
        template::render(template, &variables).map(Some).map_err(|error| {
            let fix = format!("Put a working template in {TEMPLATE}, beside the tokenizer.");
            Error::bad_input(
                Code::ChatTemplateInvalid,
                format!("the chat template fails: {error}"),
                fix,
            )
        })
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
