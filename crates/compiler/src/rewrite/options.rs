//! What decides how a graph is rewritten.

use std::collections::BTreeSet;

use super::{
    choice::{ForcedChoices, RecordedChoices},
    exact::ExactForm,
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
    /// The names of the rules and the errata's workarounds that are switched off.
    pub disabled: BTreeSet<String>,
    /// The names of the passes after which the graph is [dumped](crate::Optimized::dumps).
    pub dump_after: BTreeSet<String>,
}

/// The graph after one pass, as text.
#[derive(Clone, Debug)]
pub struct Dump {
    /// The name of the pass.
    pub pass: &'static str,
    /// One line for each node.
    pub text: String,
}
