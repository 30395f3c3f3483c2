//! The lowerings that are faster for some shapes and slower for others.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use crate::{
    graph::{Graph, Value},
    ops::Op,
};

macro_rules! choices {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal,)*) => {
        /// A rewrite that hexlift applies where it expects a gain, and that can be forced or forbidden.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Choice {
            $($(#[doc = $doc])+ #[serde(rename = $name)] $variant,)*
        }

        impl Choice {
            /// All of them, those that tend to matter most first.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in files, which is also that of its rewrite.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// What it does, as a sentence.
            pub fn description(self) -> &'static str {
                match self { $(Self::$variant => concat!($($doc),+).trim_start()),* }
            }
        }
    };
}

choices! {
    /// Computes each head of an attention by itself.
    SplitHeads = "split-heads",
    /// Folds a sequence into the rows of an image for a convolution.
    FoldSequence = "fold-sequence",
    /// Stands a sequence up as one column for a convolution.
    StandSequence = "stand-sequence",
    /// Moves the pixels of one stride into the channels.
    SpaceToDepth = "space-to-depth",
    /// Computes a dilated convolution tap by tap.
    SplitDilatedConv = "split-dilated-conv",
    /// Moves the samples of one stride into the channels.
    FoldStride = "fold-stride",
    /// Moves the columns of one stride into the channels.
    FoldColumnStride = "fold-column-stride",
    /// Gives each slice of a layer's outputs a layer of its own.
    SplitProjection = "split-projection",
    /// Computes only the rows that a later slice keeps.
    HoistSlice = "hoist-slice",
    /// Takes the mean of an image by pooling.
    PoolMean = "pool-mean",
    /// Computes a grouped convolution as a dense one, with zeros between the groups.
    UngroupConv = "ungroup-conv",
    /// Enlarges an image by two matrix products.
    ResizeByProducts = "resize-by-products",
    /// Shuffles channels by a convolution.
    ShuffleByConv = "shuffle-by-conv",
    /// Reflects a border one line at a time, and pads the columns before the rows.
    PadByLines = "pad-by-lines",
    /// Convolves an image before its pixels are doubled, with a transposed convolution.
    FoldUpsampling = "fold-upsampling",
}

impl Choice {
    /// A saved file of encodings names the tensors of the rewritten graph, so in fixed point the defaults cannot change.
    fn is_default_in_fixed_point(self) -> bool {
        matches!(self, Self::SplitDilatedConv | Self::FoldStride | Self::FoldColumnStride)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The choices that are forced (`true`) or forbidden (`false`) wherever they are possible.
pub type ForcedChoices = BTreeMap<Choice, bool>;

/// For each choice that was possible, and whether it was taken, the nodes in question.
pub type Decisions = BTreeMap<(Choice, bool), BTreeSet<String>>;

/// What goes with a graph through its rewrites.
#[derive(Clone, Default)]
pub(crate) struct Steering {
    pub choices: ForcedChoices,
    pub is_quantized: bool,
    pub decisions: Decisions,
}

impl Graph {
    /// `Some` if the choice is to be taken here, where it is possible. `pays` is the rule's own forecast.
    pub(super) fn choose(&mut self, choice: Choice, pays: bool) -> Option<()> {
        let Steering { choices, is_quantized, decisions } = &mut self.steering;
        let by_default = pays && (!*is_quantized || choice.is_default_in_fixed_point());
        let is_taken = choices.get(&choice).copied().unwrap_or(by_default);
        decisions.entry((choice, is_taken)).or_default().insert(self.current_origin.name.clone());
        is_taken.then_some(())
    }

    /// Whether some of a value comes straight from an input, which may hold infinities. A weight of zero makes NaN of those.
    pub(super) fn passes_an_input(&self, value: Value) -> bool {
        let (mut waiting, mut seen) = (vec![value], HashSet::new());
        while let Some(source) = waiting.pop().map(|it| self.selected_from(it)) {
            match self.op(source) {
                None if self.tensor(source).is_none() => return true,
                Some(Op::Concat(_)) if seen.insert(source) => waiting.extend(self.operands(source)),
                _ => {}
            }
        }
        false
    }

    /// `Some` unless the graph is to be quantized. For rewrites that are no [`Choice`], and were measured only in fp16.
    pub(super) fn in_fp16(&self) -> Option<()> {
        (!self.steering.is_quantized).then_some(())
    }
}
