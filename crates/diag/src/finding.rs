//! The one shape in which hexlift reports a problem.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Code;

/// How much a finding matters. The gravest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The job cannot be done, or its result is wrong.
    Error,
    /// The job was done, but something may need attention.
    Warning,
    /// Context for other findings.
    Note,
}

/// A cause, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of problem.
    pub code: Code,
    /// How much it matters.
    pub severity: Severity,
    /// What happened.
    pub message: String,
    /// What to do.
    pub fix: String,
    /// The model's node at fault, where there is one.
    pub node: Option<String>,
    /// The log lines or facts that support the finding.
    pub evidence: Vec<String>,
    /// The message as it was before [`Self::at`] put a location before it.
    #[serde(skip)]
    reason: Option<String>,
}

impl Finding {
    /// A finding that stops the job.
    pub fn error(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            code,
            severity: Severity::Error,
            message: message.into(),
            fix: fix.into(),
            node: None,
            evidence: Vec::new(),
            reason: None,
        }
    }

    /// A finding that may need attention, or that says what is not known.
    pub fn warning(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::error(code, message, fix).with_severity(Severity::Warning)
    }

    /// A finding that only informs.
    pub fn note(code: Code, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::error(code, message, fix).with_severity(Severity::Note)
    }

    /// Whether it stops the job.
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The same finding at another severity.
    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Blames a node of the model.
    pub fn with_node(self, node: &str) -> Self {
        Self {
            node: Some(node.to_owned()),
            ..self
        }
    }

    /// Says where it happened, such as in which model or for which chip, before the message.
    pub fn at(mut self, location: impl fmt::Display) -> Self {
        let located = format!("{location}: {}", self.message);
        let message = std::mem::replace(&mut self.message, located);
        self.reason.get_or_insert(message);
        self
    }

    /// What happened, without the locations that [`Self::at`] added.
    pub fn reason(&self) -> &str {
        self.reason.as_deref().unwrap_or(&self.message)
    }

    /// Attaches log lines, or the facts that were compared.
    pub fn with_evidence(self, evidence: impl Into<Vec<String>>) -> Self {
        Self {
            evidence: evidence.into(),
            ..self
        }
    }
}
