//! The kinds of problem, each with its fix.

use std::sync::LazyLock;

use hexlift_diag::{Code, Finding, Severity};
use serde::Deserialize;

/// What a finding's code stands for.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Cause {
    /// The code, such as `stub-missing`.
    pub code: Code,
    /// The stage at which the problem shows.
    pub stage: String,
    /// What is wrong.
    pub meaning: String,
    /// What to do.
    pub fix: String,
    /// The public reports of it. `owner/name#12` is an issue on GitHub.
    #[serde(default)]
    pub sources: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    cause: Vec<Cause>,
}

static CAUSES: LazyLock<Vec<Cause>> = LazyLock::new(|| {
    let files = [
        include_str!("../data/causes.toml"),
        include_str!("../data/own_causes.toml"),
    ];
    files
        .into_iter()
        .flat_map(|text| toml::from_str::<Table>(text).expect("the causes are valid").cause)
        .collect()
});

impl Cause {
    /// Every cause, in the order of the stages.
    pub fn all() -> &'static [Self] {
        &CAUSES
    }

    /// The cause that has this code.
    pub fn of(code: Code) -> &'static Self {
        Self::all()
            .iter()
            .find(|cause| cause.code == code)
            .expect("a test holds every code to a cause")
    }

    /// An error with the usual fix for `code`.
    pub fn error(code: Code, message: impl Into<String>) -> Finding {
        Finding::error(code, message, &Self::of(code).fix)
    }

    /// As [`Self::error`], for a warning.
    pub fn warning(code: Code, message: impl Into<String>) -> Finding {
        Self::error(code, message).with_severity(Severity::Warning)
    }

    /// As [`Self::error`], for a note.
    pub fn note(code: Code, message: impl Into<String>) -> Finding {
        Self::error(code, message).with_severity(Severity::Note)
    }
}
