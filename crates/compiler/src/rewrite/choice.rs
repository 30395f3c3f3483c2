//! The lowerings that are faster for some shapes and slower for others.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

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
    /// Merges parallel convolutions of one image, and its identity, into one.
    MergeBranches = "merge-branches",
    /// Merges a depthwise convolution and the pointwise one after it.
    MergeSeparable = "merge-separable",
    /// Merges a chain of reshapes and transposes into one permutation.
    MergeTransposes = "merge-transposes",
    /// Does a transpose of five axes as several of four.
    TransposeInSteps = "transpose-in-steps",
    /// Gathers by relative position with reshapes and slices.
    GatherDiagonals = "gather-diagonals",
    /// Gives a shuffle of pixels to the NPU's own operator.
    FuseDepthToSpace = "fuse-depth-to-space",
    /// Orders a layer's outputs by pixel for the shuffle after it.
    OrderDepthByPixel = "order-depth-by-pixel",
    /// Scales the queries of an attention in place of its scores.
    ScaleQueries = "scale-queries",
    /// Folds a scale and a bias after a residual sum into its terms.
    FoldAcrossSum = "fold-across-sum",
    /// Gives a convolution of one row the same stride on both axes.
    StrideBothAxes = "stride-both-axes",
    /// Gives any move of pixels into channels to the NPU's own operator.
    FuseSpaceToDepth = "fuse-space-to-depth",
    /// Folds a permutation of channels into the layer after it.
    FoldGather = "fold-gather",
    /// Gathers from an image while its channels are last.
    SinkPastGather = "sink-past-gather",
    /// Joins and negates parts of a row by a matrix product.
    JoinByProduct = "join-by-product",
    /// Picks single channels by a matrix product.
    SelectByProduct = "select-by-product",
    /// Gathers the columns of an image that a slice skips or reverses.
    GatherColumns = "gather-columns",
    /// Applies a scale and a bias for each channel by a depthwise convolution.
    ScaleByConv = "scale-by-conv",
    /// Takes a cumulative sum by a matrix product.
    SumByProduct = "sum-by-product",
    /// Shuffles pixels to a channels-first image by a convolution and two transposes.
    SpreadByConv = "spread-by-conv",
    /// Repeats a mask of an attention's keys for each head.
    MaskEachHead = "mask-each-head",
    /// Repeats a mask of an attention's keys for each query.
    MaskEachQuery = "mask-each-query",
    /// Pads a sequence to a multiple of eight rows, through all its layers.
    PadRows = "pad-rows",
    /// Computes a transposed convolution of a sequence as a plain one with more channels.
    UpsampleByChannels = "upsample-by-channels",
    /// Keeps a long sequence in rows between its convolutions.
    StayFolded = "stay-folded",
    /// Takes the Sigmoid of a mask with its pixels in the channels.
    PackMask = "pack-mask",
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

/// The choices of an earlier build, each with the nodes at which it was taken. `None` leaves a choice to its heuristic,
/// and one that is not listed is not taken.
pub type RecordedChoices = BTreeMap<Choice, Option<BTreeSet<String>>>;

/// What makes a later build decide as this one did, whatever has become of the heuristics.
pub(crate) fn record_choices(decisions: &Decisions) -> RecordedChoices {
    let mut recorded = RecordedChoices::new();
    for (&(choice, is_taken), nodes) in decisions {
        if is_taken {
            // One node can become several operators, and its name cannot tell those apart.
            let is_ambiguous = decisions
                .get(&(choice, false))
                .is_some_and(|declined| !declined.is_disjoint(nodes));
            recorded.insert(choice, if is_ambiguous { None } else { Some(nodes.clone()) });
        }
    }
    recorded
}
