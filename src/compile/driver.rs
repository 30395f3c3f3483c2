//! What the stages of one compile have in common.

use std::time::Instant;

use hexlift_compiler::Target;
use hexlift_diag::Result;
use hexlift_target::Soc;

use super::{output::Destination, request::Request};
use crate::{event::Event, remote::OnDevice, toolchain::Toolchain};

/// Runs the stages, which are its methods in `plan.rs`, `candidate.rs` and `judge.rs`. A policy changes its fields for
/// builds that are only trials.
#[derive(Clone, Copy)]
pub(super) struct Driver<'a> {
    pub toolchain: &'a Toolchain,
    pub request: &'a Request,
    /// One for each chip to build for.
    pub destinations: &'a [Destination],
    pub verifies: bool,
    /// Whether the policies repair a fault of Qualcomm's compiler. [`Self::candidate`] alone never does.
    pub repairs: bool,
    /// The device that verifies, in place of the emulator.
    pub device: Option<&'a OnDevice>,
    /// When Qualcomm's compiler is stopped.
    pub deadline: Option<Instant>,
}

impl<'a> Driver<'a> {
    pub fn new(toolchain: &'a Toolchain, request: &'a Request) -> Self {
        Self {
            toolchain,
            request,
            destinations: &request.destinations,
            verifies: request.options.verify,
            repairs: request.options.repairs(),
            device: None,
            deadline: request.options.deadline,
        }
    }

    pub fn for_first_chip(self) -> Self {
        Self {
            destinations: &self.destinations[..1],
            ..self
        }
    }

    pub fn target(&self, soc: &'static Soc) -> Result<Target> {
        Ok(Target {
            soc: Some(soc),
            sdk: Some(self.toolchain.sdk()?.version),
        })
    }

    pub fn begin(&self, stage: &str) {
        self.toolchain.report(Event::Stage(stage));
    }
}
