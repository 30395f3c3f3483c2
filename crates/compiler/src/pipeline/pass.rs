//! A row of the table of passes.

use std::fmt;

use crate::rewrite::{Rewriter, Rule};

/// One step of the pipeline.
pub struct Pass {
    /// The name, by which the graph after it can be [dumped](crate::PassOptions::dump_after).
    pub name: &'static str,
    /// What the pass is chiefly for.
    pub phase: Phase,
    pub(super) mode: Mode,
}

/// What a pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Bringing equal things into one form.
    Canonicalize,
    /// Making the graph faster.
    Optimize,
    /// Replacing what the NPU lacks.
    Legalize,
    /// Avoiding [errata](crate::errata).
    WorkAround,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Canonicalize => "canonicalize",
            Self::Optimize => "optimize",
            Self::Legalize => "legalize",
            Self::WorkAround => "work around",
        })
    }
}

pub(super) enum Mode {
    /// Each value gets the first rule that matches it. What that adds is not looked at.
    Once(&'static [Rule]),
    /// Each group runs once in turn, until none matches.
    Fixpoint(&'static [&'static [Rule]]),
    /// `rules` run to a fixpoint and then `cleanup` does, for as long as `rules` match.
    FixpointWithCleanup {
        rules: &'static [Rule],
        cleanup: &'static [&'static [Rule]],
    },
    /// The pass runs once, and its rules share an analysis.
    Stateful {
        rules: &'static [&'static str],
        run: fn(&mut Rewriter),
    },
}

impl Pass {
    /// Whether the pass is repeated until none of its rules matches, or else runs once.
    pub fn runs_to_fixpoint(&self) -> bool {
        matches!(self.mode, Mode::Fixpoint(_) | Mode::FixpointWithCleanup { .. })
    }

    /// The names of its rules, in the order in which they are tried.
    pub fn rule_names(&self) -> Vec<&'static str> {
        match self.mode {
            Mode::Stateful { rules, .. } => rules.to_vec(),
            _ => self.stateless_rules().iter().map(|rule| rule.name).collect(),
        }
    }

    pub(super) fn stateless_rules(&self) -> Vec<Rule> {
        match self.mode {
            Mode::Once(rules) => rules.to_vec(),
            Mode::Fixpoint(groups) => groups.concat(),
            Mode::FixpointWithCleanup { rules, cleanup } => [rules, &cleanup.concat()].concat(),
            Mode::Stateful { .. } => Vec::new(),
        }
    }

    pub(super) fn run(&self, rewriter: &mut Rewriter) {
        match self.mode {
            Mode::Once(rules) => _ = rewriter.run_once(rules),
            Mode::Fixpoint(groups) => _ = rewriter.run_to_fixpoint(groups),
            Mode::FixpointWithCleanup { rules, cleanup } => rewriter.run_with_cleanup(rules, cleanup),
            Mode::Stateful { run, .. } => run(rewriter),
        }
    }
}
