//! What every job runs on: the SDK store, and the worker processes that load Qualcomm's libraries and ONNX Runtime.

mod reference;
pub(crate) mod sdk;
mod settings;
pub(crate) mod worker;

use std::sync::OnceLock;

use hexlift_diag::Result;

use self::{
    sdk::Sdk,
    worker::{Worker, protocol::Job},
};
use crate::event::{Event, Events};

pub(crate) use self::{
    reference::{Reference, run_on_cpu},
    settings::{Settings, path_from_env},
};

/// One SDK, which is chosen, and installed if need be, when it is first used. `sdk/` has the methods for that.
pub(crate) struct Toolchain {
    pub settings: Settings,
    pub events: Events,
    chosen_sdk: OnceLock<Sdk>,
}

impl Toolchain {
    pub fn new(settings: Settings, events: Events) -> Self {
        Self {
            settings,
            events,
            chosen_sdk: OnceLock::new(),
        }
    }

    /// The same SDK, for a job inside a job: only its log is passed on.
    pub fn without_progress(&self) -> Result<Self> {
        let chosen_sdk = self.sdk()?.clone().into();
        Ok(Self {
            settings: self.settings.clone(),
            events: self.events.log_only(),
            chosen_sdk,
        })
    }

    pub fn start_worker(&self, job: &Job) -> Result<Worker> {
        Worker::start(&self.settings.worker_program, self.events.clone(), job)
    }

    pub fn report(&self, event: Event<'_>) {
        self.events.report(event);
    }
}
