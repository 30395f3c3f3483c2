//! The changes to a recipe's choices that a search tries.

use std::collections::{BTreeSet, VecDeque};

use hexlift_compiler::Choice;

use crate::stages::Choices;

#[derive(Clone, Copy)]
pub(super) enum Change {
    Rewrite(Choice, bool),
    OptimizationLevel(u8),
}

impl Change {
    pub fn applied_to(self, choices: &Choices) -> Choices {
        let mut choices = choices.clone();
        match self {
            Self::Rewrite(choice, on) => _ = choices.rewrites.insert(choice, on),
            Self::OptimizationLevel(level) => choices.optimization_level = Some(level),
        }
        choices
    }

    pub fn name(self) -> String {
        self.applied_to(&Choices::default()).to_string()
    }
}

/// The other way of each decision that was met, but for those that the user made. Taking a rewrite comes first: one
/// that is taken by default has usually been measured.
pub(super) fn changes(given: &Choices, decisions: &BTreeSet<(Choice, bool)>) -> VecDeque<Change> {
    let mut undecided: Vec<_> = decisions
        .iter()
        .filter(|(choice, _)| !given.rewrites.contains_key(choice))
        .collect();
    undecided.sort_by_key(|&&(choice, was_taken)| (was_taken, choice));
    let mut changes: VecDeque<_> = undecided
        .into_iter()
        .map(|&(choice, was_taken)| Change::Rewrite(choice, !was_taken))
        .collect();
    if given.optimization_level.is_none() {
        changes.push_back(Change::OptimizationLevel(2));
    }
    changes
}
