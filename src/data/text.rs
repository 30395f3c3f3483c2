//! Turns lines of text into token ids, and the mask and other inputs that go with them.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{DType, Tensor};
use tokenizers::{
    Encoding, PaddingDirection, PaddingParams, PaddingStrategy, PostProcessor, Tokenizer, TruncationParams,
};

use super::{Notify, Problem, fit};

const TOKENIZER: &str = "tokenizer.json";

/// The `tokenizer.json` beside a file. Hugging Face keeps ONNX files in a folder `onnx`, below their tokenizer.
pub(super) fn tokenizer_beside(file: &Path) -> Option<PathBuf> {
    let folder = std::path::absolute(file).ok()?.with_file_name("");
    let mut places = vec![file.with_file_name(TOKENIZER)];
    if file.is_dir() {
        places.insert(0, file.join(TOKENIZER));
    }
    if folder.ends_with("onnx") {
        places.push(folder.with_file_name(TOKENIZER));
    }
    places.into_iter().find(|place| place.is_file())
}

/// The file that a user means by a tokenizer's path, which may be its folder.
pub(super) fn tokenizer_file(path: &Path) -> PathBuf {
    if path.is_dir() {
        path.join(TOKENIZER)
    } else {
        path.to_owned()
    }
}

/// What an input of a text model takes.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ids,
    Mask,
    TokenTypes,
    Positions,
}

impl Role {
    fn of(spec: &TensorSpec, is_only_input: bool) -> Option<Self> {
        let name = spec.name.to_lowercase();
        // TensorFlow's exporters add to the names, as in `serving_default_input_ids:0`.
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let holds_ids = spec.ty.dtype.is_integer() && spec.ty.dtype.size() > 1;
        if has(&["decoder", "global"]) {
            None
        } else if has(&["attention_mask", "input_mask"]) || name == "mask" {
            Some(Self::Mask)
        } else if has(&["type_ids", "segment_ids"]) {
            Some(Self::TokenTypes)
        } else if has(&["position_ids"]) {
            Some(Self::Positions)
        } else if holds_ids
            && (is_only_input || has(&["input_ids", "word_ids", "token_ids", "tokens"]) || name == "ids")
        {
            Some(Self::Ids)
        } else {
            None
        }
    }
}

fn ids_input(specs: &[TensorSpec]) -> Option<&TensorSpec> {
    specs
        .iter()
        .find(|spec| Role::of(spec, specs.len() == 1) == Some(Role::Ids))
}

pub(super) fn takes_tokens(specs: &[TensorSpec]) -> bool {
    ids_input(specs).is_some()
}

/// Whether the inputs have an attention mask, which hides padding with zeros.
pub(super) fn takes_mask(specs: &[TensorSpec]) -> bool {
    specs
        .iter()
        .any(|spec| Role::of(spec, false) == Some(Role::Mask) && !spec.ty.dtype.is_float() && spec.ty.rank() <= 2)
}

fn tokenize(tokenizer: &Tokenizer, line: &Bytes) -> Result<Encoding, Problem> {
    let encoded = tokenizer.encode_fast(String::from_utf8_lossy(line), true);
    encoded.map_err(|error| {
        Problem::unreadable(
            format!("it cannot be tokenized: {error}"),
            "Use the model's own tokenizer.",
        )
    })
}

/// A tokenizer that is set up for a model's inputs.
pub(super) struct TextEncoder {
    tokenizer: Tokenizer,
    /// One for each input.
    roles: Vec<Role>,
    length: usize,
    /// The same without padding and truncation, if the model has several sizes to pick from.
    measuring: Option<Tokenizer>,
}

impl TextEncoder {
    pub fn new(file: Option<&Path>, specs: &[TensorSpec], has_sizes: bool, notify: Notify) -> Result<Self, Problem> {
        let (roles, length) = roles_and_length(specs)?;
        let Some(file) = file else {
            return Err(Problem::unreadable(
                format!("it is text, and there is no {TOKENIZER} beside it or the model"),
                format!(
                    "Name the model's own with --tokenizer. If it is meant as an input list, write name:=file for each of {}.",
                    fit::describe(specs)
                ),
            ));
        };
        let damaged = |error: tokenizers::Error| {
            Problem::unreadable(
                format!("`{}` cannot be read as a tokenizer: {error}", file.display()),
                "Download the model's tokenizer.json, or make it with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER).",
            )
        };
        let mut tokenizer = Tokenizer::from_file(file).map_err(damaged)?;
        let special = tokenizer
            .get_post_processor()
            .map_or(0, |processor| processor.added_tokens(false));
        if length <= special {
            return Err(Problem::mismatch(
                format!(
                    "the model takes {length} token(s), which leaves no room beside the tokenizer's {special} special ones"
                ),
                "Compile the model for a longer sequence, with --dim or --shape.",
            ));
        }
        let padding = padding(&tokenizer, file, length);
        let mut measuring = has_sizes.then(|| tokenizer.clone());
        if let Some(measuring) = &mut measuring {
            measuring.with_padding(None).with_truncation(None).map_err(damaged)?;
        }
        let padded = if has_sizes {
            "the smallest size that fits".to_owned()
        } else {
            format!("{length} tokens")
        };
        notify(format!(
            "Each line of text is a sample, tokenized by `{}` and padded with `{}` to {padded}",
            file.display(),
            padding.pad_token
        ));
        let truncation = TruncationParams {
            max_length: length,
            stride: 0,
            ..tokenizer.get_truncation().cloned().unwrap_or_default()
        };
        tokenizer.with_padding(Some(padding));
        tokenizer.with_truncation(Some(truncation)).map_err(damaged)?;
        Ok(Self {
            tokenizer,
            roles,
            length,
            measuring,
        })
    }

    /// How many tokens a line has, for a model of several sizes.
    pub fn count(&self, line: &Bytes) -> Result<usize, Problem> {
        Ok(tokenize(self.measuring.as_ref().unwrap_or(&self.tokenizer), line)?.len())
    }

    /// Fails if [`Self::encode`] would truncate a line.
    pub fn check_fits(&self, line: &Bytes) -> Result<(), Problem> {
        if tokenize(&self.tokenizer, line)?.get_overflowing().is_empty() {
            return Ok(());
        }
        Err(Problem::mismatch(
            format!("it has more than the {} tokens that the model takes", self.length),
            "Split or shorten the line, or compile the model for a longer sequence, with --dim or --shape.",
        ))
    }

    /// A tensor for each input.
    pub fn encode(&self, line: &Bytes, specs: &[TensorSpec], notify: Notify) -> Result<Vec<Tensor>, Problem> {
        let encoded = tokenize(&self.tokenizer, line)?;
        if !encoded.get_overflowing().is_empty() && self.measuring.is_none() {
            notify(format!("Lines of more than {} tokens are truncated", self.length));
        }
        let mask = encoded.get_attention_mask();
        let is_padded_on_left = self
            .tokenizer
            .get_padding()
            .is_some_and(|padding| matches!(padding.direction, PaddingDirection::Left));
        let first = if is_padded_on_left {
            mask.iter().take_while(|&&flag| flag == 0).count()
        } else {
            0
        };
        let positions: Vec<u32> = (0..self.length)
            .map(|position| position.saturating_sub(first) as u32)
            .collect();
        let tensor = |(role, spec): (&Role, &TensorSpec)| {
            let numbers = match role {
                Role::Ids => encoded.get_ids(),
                Role::Mask => mask,
                Role::TokenTypes => encoded.get_type_ids(),
                Role::Positions => &positions,
            };
            Tensor::from_integers(
                DType::Int64,
                &spec.ty.shape,
                numbers.iter().map(|&number| number.into()),
            )
        };
        Ok(self.roles.iter().zip(specs).map(tensor).collect())
    }
}

fn roles_and_length(specs: &[TensorSpec]) -> Result<(Vec<Role>, usize), Problem> {
    let fix = "Tokenize the text yourself, and save an array for each input with numpy.savez.";
    let Some(ids) = ids_input(specs) else {
        let message = format!("it is text, and the model takes no token ids: {}", fit::describe(specs));
        return Err(Problem::mismatch(message, fix));
    };
    let length = ids.ty.elements();
    if ids.ty.shape.last() != Some(&length) {
        return Err(Problem::mismatch(
            format!("it is text, and `{}` ({}) is not one sequence", ids.name, ids.ty),
            format!("Compile the model for a batch of 1. Or: {fix}"),
        ));
    }
    let mut roles = Vec::new();
    for spec in specs {
        // A mask of more axes is one that is added to the scores.
        let fits = spec.ty.elements() == length && spec.ty.rank() <= 2;
        match Role::of(spec, specs.len() == 1) {
            Some(role) if fits && !roles.contains(&role) => roles.push(role),
            _ => {
                let message = format!("it is text, which gives no value for `{}` ({})", spec.name, spec.ty);
                return Err(Problem::mismatch(message, fix));
            }
        }
    }
    Ok((roles, length))
}

/// The tokenizer's own padding, or else that which `tokenizer_config.json` names, or else a usual token.
fn padding(tokenizer: &Tokenizer, file: &Path, length: usize) -> PaddingParams {
    const USUAL: [&str; 4] = ["[PAD]", "<pad>", "<|endoftext|>", "</s>"];
    let own = tokenizer.get_padding().cloned().unwrap_or_else(|| {
        let config = fs_err::read(file.with_file_name("tokenizer_config.json")).unwrap_or_default();
        let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
        let named = config["pad_token"].as_str().or(config["pad_token"]["content"].as_str());
        let pad_id = named
            .into_iter()
            .chain(USUAL)
            .find_map(|token| tokenizer.token_to_id(token))
            .unwrap_or(0);
        PaddingParams {
            direction: if config["padding_side"] == "left" {
                PaddingDirection::Left
            } else {
                PaddingDirection::Right
            },
            pad_id,
            pad_token: tokenizer.id_to_token(pad_id).unwrap_or_default(),
            ..PaddingParams::default()
        }
    });
    PaddingParams {
        strategy: PaddingStrategy::Fixed(length),
        pad_to_multiple_of: None,
        ..own
    }
}
