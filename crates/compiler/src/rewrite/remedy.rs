//! The general remedies for a fault of Qualcomm's compiler that no erratum lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

/// Another way to compute a node. None changes an encoding. Those that usually cost least sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "`description` says what each is")]
#[non_exhaustive]
pub enum Remedy {
    UnitProduct,
    Barrier,
    MergedAxes,
    SpareElement,
    Pieces,
    ExplicitPadding,
    SwappedAxes,
    UnitStride,
    ReducedArgument,
    Decomposed,
    SixteenBits,
    Fp16,
}

/// The names of the model's nodes, inputs and outputs that get each remedy.
pub type Repairs = BTreeMap<Remedy, BTreeSet<String>>;

impl Remedy {
    /// All of them, in order.
    pub const ALL: [Self; 12] = [
        Self::UnitProduct,
        Self::Barrier,
        Self::MergedAxes,
        Self::SpareElement,
        Self::Pieces,
        Self::ExplicitPadding,
        Self::SwappedAxes,
        Self::UnitStride,
        Self::ReducedArgument,
        Self::Decomposed,
        Self::SixteenBits,
        Self::Fp16,
    ];

    /// What it puts in a node's place, in a few words.
    pub fn description(self) -> &'static str {
        match self {
            Self::UnitProduct => "a product of each operand with 1, against fusion",
            Self::Barrier => "a copy of each operand, against fusion",
            Self::MergedAxes => "the same on fewer axes",
            Self::SpareElement => "the same with a spare tap, feature or row",
            Self::Pieces => "the same in pieces",
            Self::ExplicitPadding => "the padding as an operator of its own",
            Self::SwappedAxes => "the same in another layout",
            Self::UnitStride => "a window with no stride, and a slice",
            Self::ReducedArgument => "the function of a smaller argument that gives the same result",
            Self::Decomposed => "its definition in simpler operators",
            Self::SixteenBits => "the same in 16 bits",
            Self::Fp16 => "the same in fp16",
        }
    }

    /// Whether it is a rule of a pass. Such a rule makes new tensors, which would have no encodings, so it applies
    /// only to a graph that is all in fp16. The others edit the plan.
    pub fn rewrites_graph(self) -> bool {
        matches!(self, Self::ReducedArgument | Self::Decomposed)
    }
}

/// The name under which it is stored.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
