//! The patterns of log lines, and what each means.

use std::sync::{LazyLock, OnceLock};

use hexlift_diag::Code;
use regex::bytes::{Captures, Regex, RegexSet, RegexSetBuilder};
use serde::Deserialize;

/// How much a line proves, most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Weight {
    /// The line names the cause.
    Cause,
    /// It names the step that failed, which has one usual cause.
    Likely,
    /// It counts as `Likely` beside a failure, and is otherwise harmless.
    Suspect,
    /// It ends many different failures.
    Vague,
    /// It shows work on the CPU, and counts only where nothing failed.
    Fallback,
    /// It adds a fact to a cause.
    Detail,
    /// It appears in runs that work.
    Harmless,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Signature {
    pub weight: Weight,
    #[serde(default)]
    pub causes: Vec<Code>,
    pattern: String,
    #[serde(default)]
    pub message: String,
    pub fix: Option<String>,
    pub source: String,
    pub example: String,
    #[serde(skip)]
    compiled: OnceLock<Regex>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    signature: Vec<Signature>,
}

pub(crate) static SIGNATURES: LazyLock<Vec<Signature>> = LazyLock::new(|| {
    toml::from_str::<Table>(include_str!("../data/signatures.toml"))
        .expect("signatures.toml is valid")
        .signature
});

/// One automaton for all patterns reads each line once, however many there are.
static ALL: LazyLock<RegexSet> = LazyLock::new(|| {
    let patterns = SIGNATURES.iter().map(|signature| loose(&signature.pattern));
    RegexSetBuilder::new(patterns)
        .dfa_size_limit(16 << 20)
        .build()
        .expect("the patterns are valid")
});

fn loose(pattern: &str) -> String {
    format!("(?i-u){}", pattern.replace(' ', r"\s+"))
}

/// A pattern for bytes, in which case is ignored and a space stands for any run of spaces.
pub(crate) fn compile(pattern: &str) -> Regex {
    Regex::new(&loose(pattern)).expect("the pattern is valid")
}

/// The signatures that a line has, in the table's order.
pub(crate) fn matching(line: &[u8]) -> impl Iterator<Item = &'static Signature> + use<> {
    ALL.is_match(line)
        .then(|| ALL.matches(line))
        .into_iter()
        .flatten()
        .map(|index| &SIGNATURES[index])
}

impl Signature {
    pub fn regex(&self) -> &Regex {
        self.compiled.get_or_init(|| compile(&self.pattern))
    }

    /// The message, with the facts of one line in it.
    pub fn describe(&self, groups: &Captures) -> Vec<u8> {
        let mut text = Vec::new();
        for (index, part) in self.message.split(['[', ']']).enumerate() {
            let is_optional = index % 2 == 1;
            if !is_optional || group_names(part).all(|name| groups.name(name).is_some()) {
                groups.expand(part.as_bytes(), &mut text);
            }
        }
        text
    }
}

pub(crate) fn group_names(message: &str) -> impl Iterator<Item = &str> {
    message
        .split("${")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once('}')?.0))
}
