//! Keeps a bundle loaded in Genie, on the emulator or a device, and knows which tokens its KV cache holds.

use std::{
    mem,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use hexlift_artifact::GenieConfig;
use hexlift_device::Conversation;
use hexlift_diag::{Finding, Result};
use hexlift_qnn::Query;
use serde_json::Value;

use super::dialog::EmulatedDialog;
use crate::{event::Event, remote::Remote, toolchain::Toolchain};

enum Place<'a> {
    Emulator(Option<EmulatedDialog>),
    Device(Box<Remote<'a>>, Option<Conversation>),
}

pub(super) struct Resident<'a> {
    toolchain: &'a Toolchain,
    /// The configuration's file, and what Genie gets in its place.
    file: PathBuf,
    config: Value,
    place: Place<'a>,
    /// The token with which Genie closes an answer when the next query comes. Without one, no query continues another.
    closing_token: Option<u32>,
    /// The tokens that would come before the next query's. It is empty if they are not known.
    held: Vec<u32>,
}

pub(super) struct Generated {
    pub cached_tokens: usize,
    pub context_ran_out: bool,
}

impl<'a> Resident<'a> {
    /// `end_of_turn` is the token that the chat template puts after an answer.
    pub fn new(
        toolchain: &'a Toolchain,
        folder: &Path,
        bundle: &GenieConfig,
        end_of_turn: Option<u32>,
        remote: Option<Remote<'a>>,
    ) -> Self {
        let mut config = bundle.json.clone();
        // Genie would put it before every query, and not only before the first.
        if let Some(start) = config.pointer_mut("/dialog/context/bos-token") {
            *start = (-1).into();
        }
        // Genie does not tell at which of several EOS tokens it stopped. So it gets just one, and the caller breaks off
        // at the others.
        let is_plain = config["dialog"]["type"] == "basic";
        let closing_token = end_of_turn.filter(|&end| is_plain && bundle.end_tokens.contains(&end.into()));
        if let Some(end) = closing_token
            && let Some(ends) = config.pointer_mut("/dialog/context/eos-token")
        {
            *ends = end.into();
        }
        Self {
            toolchain,
            file: folder.join(&bundle.config),
            config,
            place: remote.map_or(Place::Emulator(None), |remote| Place::Device(remote.into(), None)),
            closing_token,
            held: Vec::new(),
        }
    }

    /// Continues a whole conversation. If `on_token` breaks off, the bundle is loaded anew for the next.
    pub fn generate(
        &mut self,
        conversation: Vec<u32>,
        max_tokens: u32,
        on_token: &mut dyn FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Generated> {
        let held = mem::take(&mut self.held);
        if let Place::Emulator(dialog) = &mut self.place {
            dialog.take_if(|dialog| !dialog.is_of_this_thread());
        }
        let is_loaded = matches!(self.place, Place::Emulator(Some(_)) | Place::Device(_, Some(_)));
        // Genie can also rewind to a common beginning, but then its logits are often wrong.
        let extends = is_loaded && conversation.len() > held.len() && conversation.starts_with(&held);
        let cached_tokens = if extends { held.len() } else { 0 };
        let query = Query {
            prompt: conversation[cached_tokens..].to_vec(),
            max_tokens,
            continues: cached_tokens > 0,
        };
        let mut tokens = conversation;
        let ran_out = self.ask(&query, &mut |token| {
            tokens.push(token);
            on_token(token)
        })?;
        if let (Some(false), Some(closing)) = (ran_out, self.closing_token) {
            tokens.push(closing);
            self.held = tokens;
        }
        Ok(Generated {
            cached_tokens,
            context_ran_out: ran_out == Some(true),
        })
    }

    /// Returns whether the context ran out, unless `on_token` broke off. A process that did not finish is dropped.
    fn ask(&mut self, query: &Query, on_token: &mut dyn FnMut(u32) -> ControlFlow<()>) -> Result<Option<bool>> {
        match &mut self.place {
            Place::Emulator(slot) => {
                let folder = self.file.parent().expect("it is in the bundle");
                let start = || EmulatedDialog::start(self.toolchain, folder, self.config.clone(), &[]);
                let mut dialog = slot.take().map_or_else(start, Ok)?;
                self.toolchain.report(Event::Stage("Running Genie on the emulator"));
                let answered = dialog.ask(query, on_token)?;
                *slot = answered.is_some().then_some(dialog);
                Ok(answered.map(|answered| answered.context_ran_out))
            }
            Place::Device(remote, slot) => {
                let mut runner = slot
                    .take()
                    .map_or_else(|| remote.start_dialog(&self.file, &self.config), Ok)?;
                self.toolchain.report(Event::Stage("Running Genie on the device"));
                let ran_out = remote.ask(&mut runner, query, on_token)?;
                *slot = ran_out.is_some().then_some(runner);
                Ok(ran_out)
            }
        }
    }

    /// Unloads the bundle, and gives what was found about the device.
    pub fn finish(self) -> Vec<Finding> {
        match self.place {
            Place::Emulator(_) => Vec::new(),
            Place::Device(mut remote, _) => remote.take_results().1,
        }
    }
}
