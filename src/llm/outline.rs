//! Decides everything about a build before its long work starts, and refuses what cannot succeed.

use std::collections::BTreeSet;

use hexlift_compiler::{BlockSize, Precision};
use hexlift_diag::{Code, Error, Result};
use hexlift_llm::{ContextLimit, Corpus, Cut, Model, Shape};
use hexlift_target::size;
use serde::Serialize;

use super::{
    LlmOptions,
    forecast::{self, Forecast},
};

const DEFAULT_CONTEXT: usize = 4096;
const MIN_CONTEXT: usize = 32;
/// A window's mask counts positions in 16 bits.
const MAX_WINDOWED_CONTEXT: usize = 32_768;
/// Each has two graphs in every part, which take time and memory to compile.
const MAX_CONTEXTS: usize = 8;
const MAX_TABLE_BYTES: u64 = u32::MAX as u64;
const DEFAULT_CALIBRATION_TOKENS: usize = 4096;
/// Larger models get 4 bits unless they are asked to have 8, which few devices have the memory for.
const MAX_WEIGHTS_IN_8_BITS: u64 = 2_000_000_000;
/// Genie on the emulator takes minutes for a few tokens of a model of this size.
const MAX_WEIGHTS_EMULATED: u64 = 200_000_000;

/// How the compiled parts are tested on the emulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) enum Emulation {
    Off,
    /// One call of each part.
    ByPart,
    /// The whole model, for a few tokens.
    InGenie,
}

/// What is decided about a build.
#[derive(Serialize)]
pub(super) struct Outline {
    pub bits: u8,
    pub block_size: Option<BlockSize>,
    pub shapes: Vec<Shape>,
    pub corpus: Corpus,
    pub emulation: Emulation,
    pub shares_weights: bool,
    /// The size of the embedding table that Genie looks up; 0 if a part has the embedding.
    pub table_bytes: u64,
    pub cuts: Vec<Cut>,
}

impl Outline {
    pub fn new(model: &Model, options: &LlmOptions) -> Result<(Self, Forecast)> {
        let weights: u64 = model.blocks(8).iter().map(|block| block.weights).sum();
        let bits = match options.precision {
            None if weights <= MAX_WEIGHTS_IN_8_BITS => 8,
            Some(Precision::W8A16) => 8,
            None | Some(Precision::W4A16) => 4,
            Some(other) => {
                return Err(usage(
                    format!("a language model cannot be built in {other}"),
                    "Use w8a16 or w4a16.",
                ));
            }
        };
        let exported = model.exported_shapes();
        if options.block_size != Some(BlockSize::SMALLEST) && (bits != 4 || exported.is_some()) {
            let message = "--block-size and --per-channel apply only to weights that hexlift rounds to 4 bits";
            return Err(usage(message.to_owned(), "Leave it out, or add --precision w4a16."));
        }
        let shapes = match &exported {
            Some(shapes) => {
                check_export_options(options, shapes[0].context)?;
                check_context(model, shapes[0].context)?;
                shapes.clone()
            }
            None => Shape::prefill_and_decode(&contexts(model, options)?),
        };
        let context = shapes[shapes.len() - 1].context;
        // Genie's lookahead feeds only tokens, and it takes the longer axis of the embeddings for their width.
        let has_table = exported.is_none() && !options.decoding.lookahead && model.config.hidden >= shapes[0].tokens;
        let table_bytes = if has_table { model.config.table_bytes() } else { 0 };
        if table_bytes > MAX_TABLE_BYTES {
            let message = format!(
                "the embedding table takes {}, and Genie reads up to 4 GiB",
                size(table_bytes)
            );
            return Err(Error::refused(Code::LlmUnsupported, message, "Use a smaller model."));
        }
        let mut corpus = Corpus::default();
        if exported.is_none() {
            let tokens = options.calibration_tokens.unwrap_or(DEFAULT_CALIBRATION_TOKENS);
            corpus.calibration =
                Corpus::calibration(&model.tokenizer, context, options.calibration.as_deref(), tokens)?;
        }
        let emulation = if !options.verify {
            Emulation::Off
        } else if options.verify_by_part || weights > MAX_WEIGHTS_EMULATED {
            Emulation::ByPart
        } else {
            Emulation::InGenie
        };
        if options.verify {
            corpus.evaluation = Corpus::evaluation(&model.tokenizer, context, options.evaluate.as_deref())?;
        }
        // This tries the chat template, so that a broken one is refused now.
        model.tokenizer.token_to_prepend()?;
        let shares_weights = options.share_weights && shapes.len() > 1;
        let mut outline = Self {
            bits,
            block_size: options.block_size,
            shapes,
            corpus,
            emulation,
            shares_weights,
            table_bytes,
            cuts: Vec::new(),
        };
        outline.cuts = forecast::cut(model, &outline, options.max_memory)?;
        let forecast = Forecast::new(model, &outline, options.soc);
        Ok((outline, forecast))
    }

    /// The longest context.
    pub fn context(&self) -> usize {
        self.shapes[self.shapes.len() - 1].context
    }

    /// Every context length, in ascending order.
    pub fn contexts(&self) -> Vec<usize> {
        let mut contexts = Vec::from_iter(self.shapes.iter().map(|shape| shape.context));
        contexts.dedup();
        contexts
    }

    pub fn calibration_tokens(&self) -> usize {
        self.corpus.calibration.iter().map(Vec::len).sum()
    }

    pub fn part_names(&self) -> Vec<String> {
        (1..=self.cuts.len())
            .map(|part| format!("part_{part}_of_{}.bin", self.cuts.len()))
            .collect()
    }
}

fn usage(message: String, fix: impl Into<String>) -> Error {
    Error::bad_input(Code::Usage, message, fix)
}

/// The context lengths that were asked for, in ascending order.
fn contexts(model: &Model, options: &LlmOptions) -> Result<Vec<usize>> {
    let longest = options
        .context
        .unwrap_or(model.config.max_context.tokens.min(DEFAULT_CONTEXT));
    let contexts = BTreeSet::from_iter(options.shorter_contexts.iter().copied().chain([longest]));
    if let Some(longer) = contexts.last().filter(|&&last| last > longest) {
        let message = format!("the shorter context of {longer} is longer than the context of {longest}");
        return Err(usage(message, "Give the longest as the context."));
    }
    if contexts.len() > MAX_CONTEXTS {
        let message = format!("{} context lengths are too many for one bundle", contexts.len());
        return Err(usage(message, format!("Give up to {MAX_CONTEXTS}.")));
    }
    contexts
        .iter()
        .rev()
        .try_for_each(|&context| check_context(model, context))?;
    Ok(Vec::from_iter(contexts))
}

fn check_context(model: &Model, context: usize) -> Result<()> {
    let ContextLimit {
        tokens: longest,
        setting,
    } = model.config.max_context;
    if context > longest {
        let message = format!("a context of {context} is longer than the model's: its `{setting}` is {longest}");
        return Err(usage(message, format!("Pass --context {longest}, or less.")));
    }
    if let Some(window) = model.config.window().filter(|&window| window < context) {
        if model.exported_shapes().is_some() {
            let message = format!("the export's context of {context} is longer than its `sliding_window` of {window}");
            return Err(usage(
                message,
                "Export it with a shorter one, or build from the Hugging Face folder.",
            ));
        }
        if context > MAX_WINDOWED_CONTEXT {
            let message = format!("a context of {context} is too long for a model with a sliding window");
            return Err(usage(
                message,
                format!("Pass --context {MAX_WINDOWED_CONTEXT}, or less."),
            ));
        }
    }
    if context < MIN_CONTEXT {
        return Err(usage(
            format!("a context of {context} is too short"),
            format!("Use {MIN_CONTEXT} or more."),
        ));
    }
    Ok(())
}

fn check_export_options(options: &LlmOptions, context: usize) -> Result<()> {
    let flags = [
        ("--precision", options.precision.is_some()),
        (
            "--context",
            options
                .context
                .iter()
                .chain(&options.shorter_contexts)
                .any(|&asked| asked != context),
        ),
        (
            "--calibration",
            options.calibration.is_some() || options.calibration_tokens.is_some(),
        ),
    ];
    let Some((flag, _)) = flags.iter().find(|(_, is_given)| *is_given) else {
        return Ok(());
    };
    let message = format!("{flag} cannot change an export, which has its own encodings and a context of {context}");
    Err(usage(message, "Leave it out, or build from the Hugging Face folder."))
}
