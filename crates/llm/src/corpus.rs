//! The calibration set and the evaluation set.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};
use serde::Serialize;

use crate::{Tokenizer, Turn, files::read_text};

const PROSE: &str = include_str!("../data/prose.txt");
/// An empty line separates conversations. Each other line is a turn, the user's first, with `\n` for a line break.
const CONVERSATIONS: &str = include_str!("../data/conversations.txt");
const HELD_OUT: &str = include_str!("../data/held_out.txt");
const MAX_WINDOW: usize = 256;
const MIN_WINDOW: usize = 16;
/// The activations of every token are kept in memory.
const MAX_EVALUATION_TOKENS: usize = 32_768;

/// Windows of tokens. The windows of one set all have the same length.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Corpus {
    /// The calibration set, which gives the activations' ranges and GPTQ's Hessians.
    pub calibration: Vec<Vec<u32>>,
    /// The evaluation set, on which the quantized model is compared with the float one.
    pub evaluation: Vec<Vec<u32>>,
}

impl Corpus {
    fn window(context: usize) -> usize {
        context.min(MAX_WINDOW)
    }

    /// Makes a calibration set of at most `tokens` tokens. Conversations are mixed into the file's text, and after that
    /// into the built-in text.
    pub fn calibration(
        tokenizer: &Tokenizer,
        context: usize,
        file: Option<&Path>,
        tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let length = Self::window(context).min(tokens / 3).max(MIN_WINDOW);
        let mut text = match file {
            Some(file) => read_tokens(tokenizer, file, tokens)?,
            None => Vec::new(),
        };
        text.extend(tokenizer.encode(PROSE)?);
        let mut prose = windows(tokenizer, &text, length).into_iter();
        let mut chats = chat_windows(tokenizer, length)?.into_iter();
        // A few conversations suffice to cover the template's tokens, and the user's own text is what the model will meet.
        let chat_every = if file.is_some() { 8 } else { 4 };
        let next = |at: usize| {
            let chat = if at.is_multiple_of(chat_every) {
                chats.next()
            } else {
                None
            };
            chat.or_else(|| prose.next())
        };
        let mut all: Vec<_> = (0..(tokens / length).max(3) - 1).map_while(next).collect();
        // Rare tokens give activations that no ordinary text does.
        let size = tokenizer.size();
        let spread = (0..length).map(|at| (at * 7919 % length * size / length) as u32);
        all.push(tokenizer.start_token().into_iter().chain(spread).take(length).collect());
        Ok(all)
    }

    /// Makes an evaluation set of the file's text, or of one built-in window that is held out from calibration.
    pub fn evaluation(tokenizer: &Tokenizer, context: usize, file: Option<&Path>) -> Result<Vec<Vec<u32>>> {
        let Some(file) = file else {
            let mut held_out = windows(tokenizer, &tokenizer.encode(HELD_OUT)?, Self::window(context));
            held_out.truncate(1);
            return Ok(held_out);
        };
        Ok(windows(
            tokenizer,
            &read_tokens(tokenizer, file, MAX_EVALUATION_TOKENS)?,
            Self::window(context),
        ))
    }
}

fn read_tokens(tokenizer: &Tokenizer, file: &Path, max_tokens: usize) -> Result<Vec<u32>> {
    /// Hardly a token is longer, so the rest of a large file need not be tokenized.
    const BYTES_PER_TOKEN: usize = 16;
    let text = read_text(file)?;
    let text = text.trim();
    let mut tokens = tokenizer.encode(&text[..text.floor_char_boundary(max_tokens.saturating_mul(BYTES_PER_TOKEN))])?;
    if tokens.len() < MIN_WINDOW {
        let message = format!(
            "`{}` has {} tokens, and at least {MIN_WINDOW} are needed",
            file.display(),
            tokens.len()
        );
        return Err(Error::bad_input(
            Code::CalibrationInvalid,
            message,
            "Pass some pages of typical text.",
        ));
    }
    tokens.truncate(max_tokens);
    Ok(tokens)
}

/// Cuts a text into windows, each after the BOS token. They are shorter than `length` only if the whole text is.
fn windows(tokenizer: &Tokenizer, tokens: &[u32], length: usize) -> Vec<Vec<u32>> {
    let start = tokenizer.start_token();
    let pieces = tokens.chunks_exact(tokens.len().clamp(1, length - start.iter().len()));
    pieces
        .map(|piece| start.iter().chain(piece).copied().collect())
        .collect()
}

/// Each window begins as a conversation does, since a model's first token is unlike all others.
fn chat_windows(tokenizer: &Tokenizer, length: usize) -> Result<Vec<Vec<u32>>> {
    let start = tokenizer.token_to_prepend()?;
    let mut conversations = Vec::new();
    for text in CONVERSATIONS.replace('\r', "").split("\n\n") {
        let mut turns = Vec::new();
        for (line, role) in text.lines().zip(["user", "assistant"].iter().cycle()) {
            turns.push(Turn::new(role, &line.replace("\\n", "\n")));
        }
        let tokens = match tokenizer.chat(&turns, false)? {
            Some(tokens) => tokens,
            None => tokenizer.encode(&Vec::from_iter(turns.iter().map(|turn| &*turn.content)).join("\n\n"))?,
        };
        conversations.push(Vec::from_iter(start.into_iter().chain(tokens)));
    }
    let count = conversations.len();
    let window_from = |first: usize| -> Vec<u32> {
        conversations
            .iter()
            .cycle()
            .skip(first)
            .take(count)
            .flatten()
            .copied()
            .take(length)
            .collect()
    };
    // A window holds about three conversations, so that in this order the first few windows hold them all.
    let mut firsts = Vec::from_iter(0..count);
    firsts.sort_by_key(|first| first % 3);
    Ok(firsts
        .into_iter()
        .map(window_from)
        .filter(|window| window.len() == length)
        .collect())
}
