//! The text that calibrates a model, and the text on which the result is tried.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};

use crate::{Tokenizer, Turn, files::read_text};

const PROSE: &str = include_str!("../data/prose.txt");
/// An empty line parts conversations. Each other line is a turn, the user's first, with `\n` for a line break.
const CONVERSATIONS: &str = include_str!("../data/conversations.txt");
const HELD_OUT: &str = include_str!("../data/held_out.txt");
const LONGEST_WINDOW: usize = 256;
const SHORTEST_WINDOW: usize = 16;
/// The activations of every token are held in memory.
const MOST_TRIAL_TOKENS: usize = 32_768;

/// Windows of tokens. Those of each list have one length.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Corpus {
    /// For ranges and for rounding.
    pub calibration: Vec<Vec<u32>>,
    /// For comparing the quantized model with the float one.
    pub evaluation: Vec<Vec<u32>>,
}

impl Corpus {
    fn window(context: usize) -> usize {
        context.min(LONGEST_WINDOW)
    }

    /// At most `tokens` tokens: conversations in turns with the file's text, and after that with our own.
    pub fn calibration(
        tokenizer: &Tokenizer,
        context: usize,
        file: Option<&Path>,
        tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let length = Self::window(context).min(tokens / 3).max(SHORTEST_WINDOW);
        let given = file.map(|file| read_tokens(tokenizer, file, tokens)).transpose()?.unwrap_or_default();
        let mut prose = windows(tokenizer, &[given, tokenizer.encode(PROSE)?].concat(), length).into_iter();
        let mut chats = chat_windows(tokenizer, length)?.into_iter();
        // The user's own text is what the model will meet, so conversations only see to it that their tokens are known.
        let chat_every = if file.is_some() { 8 } else { 2 };
        let next = |at: usize| {
            let chat = at.is_multiple_of(chat_every).then(|| chats.next()).flatten();
            chat.or_else(|| prose.next())
        };
        let mut all: Vec<_> = (0..(tokens / length).max(3) - 1).map_while(next).collect();
        // Rare tokens give activations that no ordinary text does.
        let size = tokenizer.size();
        let spread = (0..length).map(|at| (at * 7919 % length * size / length) as u32);
        all.push(tokenizer.start_token().into_iter().chain(spread).take(length).collect());
        Ok(all)
    }

    /// The file's text, or one window of our own that calibration never sees.
    pub fn evaluation(tokenizer: &Tokenizer, context: usize, file: Option<&Path>) -> Result<Vec<Vec<u32>>> {
        let Some(file) = file else {
            let mut own = windows(tokenizer, &tokenizer.encode(HELD_OUT)?, Self::window(context));
            own.truncate(1);
            return Ok(own);
        };
        Ok(windows(tokenizer, &read_tokens(tokenizer, file, MOST_TRIAL_TOKENS)?, Self::window(context)))
    }
}

fn read_tokens(tokenizer: &Tokenizer, file: &Path, most: usize) -> Result<Vec<u32>> {
    /// Hardly a token is longer, so the rest of a large file need not be tokenized.
    const BYTES_PER_TOKEN: usize = 16;
    let text = read_text(file)?;
    let text = text.trim();
    let mut tokens = tokenizer.encode(&text[..text.floor_char_boundary(most.saturating_mul(BYTES_PER_TOKEN))])?;
    if tokens.len() < SHORTEST_WINDOW {
        let message =
            format!("`{}` has {} tokens, and at least {SHORTEST_WINDOW} are needed", file.display(), tokens.len());
        return Err(Error::bad_input(Code::CalibrationInvalid, message, "Pass some pages of typical text."));
    }
    tokens.truncate(most);
    Ok(tokens)
}

/// They are shorter than `length` only if the whole text is.
fn windows(tokenizer: &Tokenizer, tokens: &[u32], length: usize) -> Vec<Vec<u32>> {
    let start = tokenizer.start_token();
    let pieces = tokens.chunks_exact(tokens.len().clamp(1, length - start.iter().len()));
    pieces.map(|piece| start.iter().chain(piece).copied().collect()).collect()
}

/// Each begins as a conversation does, since a model's first token is unlike all others.
fn chat_windows(tokenizer: &Tokenizer, length: usize) -> Result<Vec<Vec<u32>>> {
    let (mut all, start) = (Vec::new(), tokenizer.token_to_prepend()?);
    for conversation in CONVERSATIONS.replace('\r', "").split("\n\n") {
        let turn = |(line, role): (&str, &&str)| Turn::new(role, &line.replace("\\n", "\n"));
        let turns: Vec<_> = conversation.lines().zip(["user", "assistant"].iter().cycle()).map(turn).collect();
        let plain = || tokenizer.encode(&Vec::from_iter(turns.iter().map(|it| &*it.content)).join("\n\n"));
        let tokens = tokenizer.chat(&turns, false)?.map_or_else(plain, Ok)?;
        all.push(Vec::from_iter(start.into_iter().chain(tokens)));
    }
    let from = |first: usize| all.iter().cycle().skip(first).take(all.len()).flatten().copied().take(length).collect();
    Ok((0..all.len()).map(from).filter(|window: &Vec<u32>| window.len() == length).collect())
}
