//! The engine that applies rules to a graph, and the options that steer it. The rules themselves are in `passes` and
//! `htp`, and their order is in `pipeline`.

mod choice;
mod context;
mod exact;
mod options;
pub(crate) mod patterns;
mod remedy;
mod rewriter;
mod rule;
mod target;

pub(crate) use self::{
    choice::record_choices,
    context::Context,
    rewriter::Rewriter,
    rule::{Miss, Need, Outcome, Rule, RuleFn, matched, require},
};
pub use self::{
    choice::{Choice, Decisions, ForcedChoices, RecordedChoices},
    exact::ExactForm,
    options::{Dump, Numerics, PassOptions},
    remedy::{Remedy, Repairs},
    rewriter::SkippedRule,
    target::{Affected, Target},
};
