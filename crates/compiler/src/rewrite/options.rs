//! What decides how a graph is rewritten.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    choice::{ForcedChoices, RecordedChoices},
    exact::ExactForm,
    remedy::Repairs,
    target::Target,
};

/// The number formats in which the graph will run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Numerics {
    /// Every float is fp16.
    #[default]
    Fp16,
    /// It is quantized, and some activations may stay in fp16.
    Mixed,
    /// Every activation is quantized.
    FixedPoint {
        /// The width of most activations.
        bits: u8,
    },
}

/// The options of the passes.
#[derive(Clone, Debug, Default)]
pub struct PassOptions {
    /// The chip and the SDK.
    pub target: Target,
    /// The number formats.
    pub numerics: Numerics,
    /// The choices that are forced or forbidden everywhere.
    pub choices: ForcedChoices,
    /// The decisions of the build that is being repeated, which replace the heuristics of the other choices.
    pub recorded: Option<RecordedChoices>,
    /// The functions that get a high-precision decomposition.
    pub exact: Vec<ExactForm>,
    /// The names of the nodes to which a form in `exact` is limited. One with no entry applies to all.
    pub exact_layers: BTreeMap<ExactForm, BTreeSet<String>>,
    /// The remedies for faults of Qualcomm's compiler that no erratum lists.
    pub repairs: Repairs,
    /// The names of the rules and the errata's workarounds that are switched off.
    pub disabled: BTreeSet<String>,
    /// The names of the passes after which the graph is [dumped](crate::Optimized::dumps).
    pub dump_after: BTreeSet<String>,
}

impl PassOptions {
    /// Whether the model's node of this name gets the form.
    pub(crate) fn is_exact(&self, form: ExactForm, node: &str) -> bool {
        self.exact.contains(&form) && self.exact_layers.get(&form).is_none_or(|nodes| nodes.contains(node))
    }
}

/// The graph after one pass, as text.
#[derive(Clone, Debug)]
pub struct Dump {
    /// The name of the pass.
    pub pass: &'static str,
    /// One line for each node.
    pub text: String,
}
