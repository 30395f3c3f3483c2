//! A rule looks at one value, whose operands are already rewritten, and may add nodes and return an equal value. One
//! that gives up half way does no harm, because nothing reads what it added.

use hexlift_ir::{Graph, NodeError, Value};

use super::{
    context::Context,
    options::PassOptions,
    target::{Affected, Target},
};

/// Why a rule gave no replacement.
#[derive(Debug)]
pub(crate) enum Miss {
    /// The rule is not for this value, or would not pay.
    NoMatch,
    /// The rule is for this value, and its replacement could not be built.
    Failed(NodeError),
}

impl From<NodeError> for Miss {
    fn from(error: NodeError) -> Self {
        Self::Failed(error)
    }
}

pub(crate) type Outcome<T = Value> = Result<T, Miss>;

/// No match unless the condition holds.
pub(crate) fn require(condition: bool) -> Outcome<()> {
    if condition { Ok(()) } else { Err(Miss::NoMatch) }
}

/// For a caller that goes on if there is no match, but not after a failure.
pub(crate) fn matched<T>(outcome: Outcome<T>) -> Result<Option<T>, NodeError> {
    match outcome {
        Ok(found) => Ok(Some(found)),
        Err(Miss::NoMatch) => Ok(None),
        Err(Miss::Failed(error)) => Err(error),
    }
}

/// What follows when a rule fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// The rule only improves the graph, and is skipped.
    Optional,
    /// Without the rule the NPU refuses the node or gets it wrong, so the node is refused.
    Required,
}

pub(crate) type RuleFn = fn(&mut Graph, &Context, Value) -> Outcome;

#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub name: &'static str,
    pub need: Need,
    /// The targets that need it, if it works around an erratum.
    pub affects: Option<Affected>,
    pub apply: RuleFn,
}

impl Rule {
    pub const fn optional(name: &'static str, apply: RuleFn) -> Self {
        Self {
            name,
            need: Need::Optional,
            affects: None,
            apply,
        }
    }

    pub const fn required(name: &'static str, apply: RuleFn) -> Self {
        Self {
            name,
            need: Need::Required,
            affects: None,
            apply,
        }
    }

    pub fn is_for(&self, target: &Target) -> bool {
        self.affects.is_none_or(|affected| affected.includes(target))
    }

    pub fn is_enabled(&self, options: &PassOptions) -> bool {
        self.is_for(&options.target) && !options.disabled.contains(self.name)
    }
}
