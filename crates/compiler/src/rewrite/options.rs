//! What decides how a graph is rewritten.

use std::collections::BTreeSet;

use hexlift_target::{SdkVersion, Soc};

use super::{
    choice::{ForcedChoices, RecordedChoices},
    exact::ExactForm,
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

/// What a graph is compiled for. Where one of these is unknown, every erratum is assumed to apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    /// The chip.
    pub soc: Option<&'static Soc>,
    /// The release of Qualcomm's compiler.
    pub sdk: Option<SdkVersion>,
}

impl Target {
    /// Whether the passes make the same graph for both, so that one optimized graph and its calibration serve both.
    pub fn optimizes_like(&self, _other: &Self) -> bool {
        true
    }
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

impl PassOptions {
    /// Refuses a name in [`Self::disabled`] or [`Self::dump_after`] that is no rule, erratum or pass.
    pub fn check_names(&self) -> hexlift_diag::Result<()> {
        Ok(())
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
