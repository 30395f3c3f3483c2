//! `doctor`: tests the host and a device by using them.

mod device;
mod host;
mod privacy;
mod smoke_test;

use hexlift_diag::{Error, Finding, Severity};
use serde::Serialize;

use self::privacy::Secrets;
use crate::{target::Target, toolchain::Toolchain};

pub(crate) use self::smoke_test::SmokeTest;

/// The state of the host, and of a device. It holds no serial number, host name or home folder.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Whether no finding is an error.
    pub passed: bool,
    /// What was looked at, in order.
    pub checks: Vec<Observation>,
    /// Errors first.
    pub findings: Vec<Finding>,
}

/// One thing that was looked at.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Observation {
    /// What it is.
    pub name: String,
    /// What was found.
    pub detail: String,
    /// The gravest of its findings, if it has any.
    pub severity: Option<Severity>,
}

impl Diagnosis {
    fn add(&mut self, name: &str, detail: impl Into<String>, findings: impl IntoIterator<Item = Finding>) {
        let findings = Vec::from_iter(findings);
        let severity = findings.iter().map(|finding| finding.severity).min();
        self.checks.push(Observation {
            name: name.to_owned(),
            detail: detail.into(),
            severity,
        });
        self.findings.extend(findings);
    }

    fn add_outcome(&mut self, name: &str, outcome: Result<String, Error>) {
        match outcome {
            Ok(detail) => self.add(name, detail, []),
            Err(Error { findings, .. }) => self.add(name, findings[0].code.as_str(), findings),
        }
    }
}

pub(crate) fn doctor(toolchain: &Toolchain, target: &Target) -> Diagnosis {
    let secrets = Secrets::of_host(toolchain);
    let guarded = Toolchain::new(toolchain.settings.clone(), secrets.guard(toolchain.events.clone()));
    let mut diagnosis = Diagnosis::default();
    let is_sdk_usable = host::examine(&guarded, &mut diagnosis);
    if target.device.is_some() {
        device::examine(&guarded, target, is_sdk_usable, &secrets, &mut diagnosis);
    }
    diagnosis.findings.sort_by_key(|finding| finding.severity);
    diagnosis.findings.dedup();
    diagnosis.passed = !diagnosis.findings.iter().any(Finding::is_error);
    secrets.hide_in(&mut diagnosis);
    diagnosis
}
