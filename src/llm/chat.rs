//! `llm chat`: a conversation with a bundle.

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use hexlift_artifact::{BundleManifest, Content, GenieConfig, Item};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use hexlift_llm::{Decoding, Tokenizer, Turn};
use serde::Serialize;

use super::resident::{Generated, Resident};
use crate::{
    artifact::shares_weights,
    event::Event,
    genie::{FAILED_VERIFICATION, check_is_finished, damage},
    inspect,
    remote::{OnDevice, Remote},
    toolchain::Toolchain,
};

/// Which bundle to talk to, and where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The bundle's folder, made by any tool.
    pub bundle: PathBuf,
    /// The device to run on, in place of the emulator.
    pub device: Option<OnDevice>,
    /// Changes to the bundle's sampler.
    pub decoding: Decoding,
    /// Whether the model reasons before it answers: the chat template's `enable_thinking`.
    pub thinking: Option<bool>,
}

impl ChatOptions {
    /// On the emulator.
    pub fn new(bundle: impl Into<PathBuf>) -> Self {
        Self {
            bundle: bundle.into(),
            device: None,
            decoding: Decoding::default(),
            thinking: None,
        }
    }
}

/// A bundle that has been checked, and is ready for questions. It is loaded for the first, and stays so.
pub struct Chat<'a> {
    toolchain: &'a Toolchain,
    config: GenieConfig,
    tokenizer: Tokenizer,
    genie: Resident<'a>,
    findings: Vec<Finding>,
}

/// What a model said.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// The text.
    pub text: String,
    /// The tokens of the text.
    pub tokens: Vec<u32>,
    /// The length of the conversation before the answer.
    pub prompt_tokens: usize,
    /// How many of those tokens Genie had from earlier turns, and did not read again.
    pub cached_tokens: usize,
    /// Whether the model gave an EOS token, and was not cut off.
    pub is_complete: bool,
}

pub(crate) fn chat<'a>(toolchain: &'a Toolchain, options: &'a ChatOptions) -> Result<Chat<'a>> {
    options.decoding.check()?;
    check_is_finished(&options.bundle)?;
    let folder = fs_err::canonicalize(&options.bundle)?;
    let item = Item::open(&folder)?;
    let (Content::GenieBundle(config), true) = (item.content, folder.is_dir()) else {
        let message = format!(
            "`{}` is not a folder with one Genie configuration",
            options.bundle.display()
        );
        let finding = Finding::error(
            Code::ArtifactNotRunnable,
            message,
            "Pass a folder that `hexlift llm build` wrote.",
        );
        return Err(Error::new(
            ErrorKind::BadInput,
            item.findings.into_iter().chain([finding]),
        ));
    };
    if options.decoding.lookahead && config.embedding.is_object() {
        let message = "the bundle's embedding is a table on the host, which Genie's lookahead cannot use";
        let fix = "Build the bundle with --lookahead, or leave that out here.";
        return Err(Error::bad_input(Code::Usage, message, fix));
    }
    let remote = options
        .device
        .as_ref()
        .map(|device| Remote::prepare(toolchain, &folder, device))
        .transpose()?;
    let mut findings = if remote.is_some() {
        Vec::new()
    } else {
        check_emulable(toolchain, &folder)?
    };
    let mut tokenizer = Tokenizer::with_tokenizer(&folder.join(config.tokenizer_name()))?;
    if tokenizer.chat(&[Turn::new("user", "Hello")], true)?.is_none() {
        let message = "the bundle has no chat template, so the text is passed as it is, and the model continues it";
        let fix = "For a chat model, put its chat_template.jinja or tokenizer_config.json in the bundle.";
        findings.push(Finding::note(Code::ChatTemplateInvalid, message, fix));
    }
    if options.thinking.is_some_and(|thinks| !tokenizer.set_thinking(thinks)) {
        let message = "the chat template has no `enable_thinking`, so thinking cannot be turned on or off";
        findings.push(Finding::note(Code::Usage, message, "Leave out --no-thinking."));
    }
    let mut config = *config;
    options.decoding.apply(&mut config.json);
    Ok(Chat {
        toolchain,
        genie: Resident::new(toolchain, &folder, &config, tokenizer.end_of_turn(), remote),
        config,
        tokenizer,
        findings,
    })
}

/// Refuses a bundle on which Genie would crash or give wrong tokens.
fn check_emulable(toolchain: &Toolchain, folder: &Path) -> Result<Vec<Finding>> {
    let inspection = inspect::inspect(toolchain, folder)?;
    let mut findings = inspection.findings;
    // Talking to a bundle on the emulator is a way to see how badly it failed.
    for finding in findings
        .iter_mut()
        .filter(|finding| finding.code == FAILED_VERIFICATION)
    {
        finding.severity = Severity::Warning;
    }
    findings.extend(
        BundleManifest::read_in(folder)?
            .iter()
            .flat_map(|manifest| damage(folder, manifest)),
    );
    let graphs = inspection
        .contexts
        .iter()
        .filter(|context| context.graphs.len() > 1)
        .flat_map(|context| &context.graphs);
    if shares_weights(graphs.map(|graph| graph.shared_weights_bytes)) {
        let message = "the bundle's graphs share weights, which the emulator cannot load";
        findings.push(Finding::error(
            Code::ArtifactNotRunnable,
            message,
            "Pass --device, or build it with --no-share.",
        ));
    }
    findings.sort_by_key(|finding| finding.severity);
    if findings.iter().any(Finding::is_error) {
        Err(Error::new(ErrorKind::Refused, findings))
    } else {
        Ok(findings)
    }
}

impl Chat<'_> {
    /// The next turn of a conversation, of which each piece is also reported as an [`Event::Text`].
    ///
    /// `turns` is the whole conversation. If it begins with the last one and its answer, only the rest is read.
    pub fn answer(&mut self, turns: &[Turn], max_tokens: Option<u32>) -> Result<Answer> {
        let toolchain = self.toolchain;
        let tokenizer = &self.tokenizer;
        let prompt = self.prompt(turns)?;
        let prompt_tokens = prompt.len();
        let context = self.config.context_size.unwrap_or(u32::MAX.into());
        let room = context.saturating_sub(prompt_tokens as u64).min(i32::MAX as u64) as u32;
        let too_long = || {
            let message =
                format!("the conversation has {prompt_tokens} tokens, which leaves no room in a context of {context}");
            Error::bad_input(
                Code::Usage,
                message,
                "Shorten it, or build the bundle with a longer --context.",
            )
        };
        if prompt.iter().all(|&token| Some(token) == self.config.start_token) {
            return Err(Error::bad_input(Code::Usage, "the prompt is empty", "Write some text."));
        }
        if room == 0 {
            return Err(too_long());
        }
        let max_tokens = max_tokens.unwrap_or(room).min(room);
        let mut tokens = Vec::new();
        let mut shown = 0;
        let mut show = |text: &str| {
            toolchain.report(Event::Text(text.get(shown..).unwrap_or_default()));
            shown = shown.max(text.len());
        };
        let end_tokens = &self.config.end_tokens;
        let mut on_token = |token: u32| {
            if end_tokens.contains(&token.into()) || tokens.len() == max_tokens as usize {
                return ControlFlow::Break(());
            }
            tokens.push(token);
            // A token can end in the middle of a character.
            if let Ok(text) = tokenizer.decode(&tokens) {
                show(text.trim_end_matches(char::REPLACEMENT_CHARACTER));
            }
            ControlFlow::Continue(())
        };
        let Generated {
            cached_tokens,
            context_ran_out,
        } = self.genie.generate(prompt, max_tokens, &mut on_token)?;
        // Genie needs room for a whole call of the prefill graph.
        if context_ran_out && tokens.is_empty() {
            return Err(too_long());
        }
        let text = tokenizer.decode(&tokens)?;
        show(&text);
        toolchain.report(Event::TextEnd);
        Ok(Answer {
            text,
            is_complete: !context_ran_out && tokens.len() < max_tokens as usize,
            tokens,
            prompt_tokens,
            cached_tokens,
        })
    }

    /// The tokens of a conversation, with the BOS token that the configuration asks for.
    fn prompt(&self, turns: &[Turn]) -> Result<Vec<u32>> {
        let mut prompt = match self.tokenizer.chat(turns, true)? {
            Some(templated) => templated,
            None => {
                let text: String = turns.iter().map(|turn| &*turn.content).collect();
                self.tokenizer
                    .start_token()
                    .into_iter()
                    .chain(self.tokenizer.encode(&text)?)
                    .collect()
            }
        };
        if let Some(start) = self.config.start_token.filter(|start| prompt.first() != Some(start)) {
            prompt.insert(0, start);
        }
        Ok(prompt)
    }

    /// Ends the conversation, and gives the warnings and notes on it.
    pub fn finish(self) -> Vec<Finding> {
        [self.findings, self.genie.finish()].concat()
    }
}
