//! The table of passes, in the order in which they run.

mod names;
mod pass;

use hexlift_ir::Graph;

use self::pass::Mode;
use crate::{
    htp::{
        errata::{HIDDEN_SEAM, graph as erratum},
        legalize::{exact, functions, integer, length, rank, residual, wide, window},
        remedies::forms,
    },
    passes::{
        canonicalize::{algebra, fuse, mask, precise},
        optimize::{
            attention, branches, diagonals, dilation, fold, kernels, layout, movement, pad, rows, selection, sequence,
            shuffle, slices, stride, upsampling,
        },
    },
    rewrite::{Choice, Dump, PassOptions, Rewriter, Rule, RuleFn},
};

pub use self::{
    names::rewrite_names,
    pass::{Pass, Phase},
};

/// The passes, in the order in which they run. A comment says what fixes a pass's place.
pub const PASSES: &[Pass] = &[
    // Formulas are recognized first, while they still read as the exporter wrote them.
    Pass {
        name: "simplify",
        phase: Phase::Canonicalize,
        mode: Mode::Fixpoint(&[ALGEBRA, FUSIONS]),
    },
    // It reads angles and hashes as sums of products, before a factor is folded into a layer.
    Pass {
        name: "exact-arithmetic",
        phase: Phase::Canonicalize,
        mode: Mode::Once(&[
            LOOK_UP_ANGLE,
            Rule::optional(LOOK_UP_TIMESTEP, precise::look_up_timestep),
            REDUCE_HASH,
        ]),
    },
    // It needs Softmax whole, and each mask still apart from any bias.
    Pass {
        name: "masks",
        phase: Phase::Canonicalize,
        mode: Mode::Stateful {
            rules: mask::RULES,
            run: mask::run,
        },
    },
    // The layout rules would pull the steps of a shuffle or a selection apart.
    Pass {
        name: "shuffles",
        phase: Phase::Optimize,
        mode: Mode::Once(&[
            choice(Choice::FuseDepthToSpace, shuffle::fuse_depth_to_space),
            choice(Choice::ShuffleByConv, shuffle::shuffle_by_conv),
            choice(Choice::GatherDiagonals, diagonals::gather_diagonals),
            choice(Choice::FuseSpaceToDepth, selection::fuse_space_to_depth),
            choice(Choice::JoinByProduct, selection::join_by_product),
            choice(Choice::SumByProduct, kernels::sum_by_product),
        ]),
    },
    // A scale or a bias meets its layer only once the transposes between them are gone.
    Pass {
        name: "layout",
        phase: Phase::Optimize,
        mode: Mode::Fixpoint(&[ALGEBRA, LAYOUT, FOLDS]),
    },
    // These need the layers that folding made, and open the way for more of it.
    Pass {
        name: "slices",
        phase: Phase::Optimize,
        mode: Mode::FixpointWithCleanup {
            rules: &[
                choice(Choice::SplitProjection, slices::split_projection),
                choice(Choice::HoistSlice, slices::hoist_slice),
                choice(Choice::ScaleQueries, attention::scale_queries),
            ],
            cleanup: &[LAYOUT, FOLDS],
        },
    },
    // These need the layout settled, and make layers and windows that may need decomposing.
    Pass {
        name: "substitutes",
        phase: Phase::Optimize,
        mode: Mode::Once(&[
            choice(Choice::FoldUpsampling, upsampling::fold_upsampling),
            choice(Choice::OrderDepthByPixel, upsampling::order_depth_by_pixel),
            choice(Choice::SelectByProduct, selection::select_by_product),
            choice(Choice::ScaleByConv, kernels::scale_by_conv),
            Rule::optional("mean-without-stride", kernels::mean_without_stride),
        ]),
    },
    // Its slices would keep the rules before it from matching, and its joins need the workarounds after it.
    Pass {
        name: "rows",
        phase: Phase::Optimize,
        mode: Mode::Stateful {
            rules: rows::RULES,
            run: rows::run,
        },
    },
    // It follows the last fusion, and what it emits needs legalizing. Its rules match only the nodes that a repair names.
    Pass {
        name: "repairs",
        phase: Phase::WorkAround,
        mode: Mode::Once(&[
            Rule::optional("repair-by-argument", forms::repair_by_argument),
            Rule::optional("repair-by-definition", forms::repair_by_definition),
        ]),
    },
    // Each group makes work for the others. No fusion or fold may follow: it would undo a decomposition.
    Pass {
        name: "decompose",
        phase: Phase::Legalize,
        mode: Mode::Fixpoint(&[DILATIONS, STRIDES, WINDOWS, INTEGERS, DECOMPOSITIONS, LONG_AXES]),
    },
    // The workarounds emit the operators that they match, so they run once, after all integer arithmetic is made.
    // Sequences are laid out once they are in pieces, and before `ranks` makes images of them.
    Pass {
        name: "integers-and-sequences",
        phase: Phase::WorkAround,
        mode: Mode::Once(&[
            erratum::integers::SHIFTING_DIVISION.rule(),
            erratum::integers::INTEGER_LOOKUP.rule(),
            choice(Choice::FoldSequence, sequence::fold_sequence),
            choice(Choice::StandSequence, sequence::stand_sequence),
            choice(Choice::StrideBothAxes, sequence::stride_both_axes),
        ]),
    },
    // The pass before it adds paddings and signs.
    Pass {
        name: "decompose-again",
        phase: Phase::Legalize,
        mode: Mode::Fixpoint(&[DECOMPOSITIONS]),
    },
    // It needs Softmax on the last axis, and what it emits needs `values`.
    Pass {
        name: "exact-forms",
        phase: Phase::Legalize,
        mode: Mode::Once(&[
            Rule::required("exact-sigmoid", exact::exact_sigmoid),
            Rule::required("exact-gelu", exact::exact_gelu),
            Rule::required("exact-softmax", exact::exact_softmax),
        ]),
    },
    // These keep the operator that they protect, so they run once, after the last rule that emits one. The algebra
    // rules must not follow, since they would merge the clips.
    Pass {
        name: "values",
        phase: Phase::WorkAround,
        mode: Mode::Once(&[
            erratum::functions::FUNCTION_DOMAIN.rule(),
            erratum::functions::LARGE_ANGLE.rule(),
            erratum::functions::FUSED_TANH.rule(),
            Rule::required("rescale-length", length::rescale_length),
            erratum::functions::LARGE_DIVISOR.rule(),
            erratum::functions::POWER_UNDERFLOW.rule(),
            erratum::functions::ROUNDING_CAST.rule(),
            erratum::shapes::FRAMED_CONCAT.rule(),
            Rule::optional("shrink-residual", residual::shrink_residual),
            Rule::optional("normalize-shrunk", residual::normalize_shrunk),
        ]),
    },
    // The decompositions added transposes and reshapes.
    Pass {
        name: "layout-again",
        phase: Phase::Optimize,
        mode: Mode::Fixpoint(&[LAYOUT, &[choice(Choice::StayFolded, sequence::stay_folded)]]),
    },
    // It multiplies the nodes of an attention, so it follows every rule that works on those.
    Pass {
        name: "heads",
        phase: Phase::Optimize,
        mode: Mode::Once(&[choice(Choice::SplitHeads, attention::split_heads)]),
    },
    // These keep the layout that was chosen.
    Pass {
        name: "kernels",
        phase: Phase::Optimize,
        mode: Mode::Once(&[
            choice(Choice::PoolMean, kernels::pool_mean),
            choice(Choice::UngroupConv, kernels::ungroup_conv),
            choice(Choice::ResizeByProducts, kernels::resize_by_products),
            choice(Choice::SpreadByConv, upsampling::spread_by_conv),
            choice(Choice::GatherColumns, selection::gather_columns),
            choice(Choice::MaskEachHead, attention::mask_each_head),
            choice(Choice::MaskEachQuery, attention::mask_each_query),
            Rule::optional("put-larger-first", kernels::put_larger_first),
        ]),
    },
    // The transposes that are left have nowhere to sink.
    Pass {
        name: "movement",
        phase: Phase::Optimize,
        mode: Mode::Fixpoint(&[&[choice(Choice::MergeTransposes, movement::merge_transposes)]]),
    },
    // Every pass before it may raise a rank.
    Pass {
        name: "ranks",
        phase: Phase::Legalize,
        mode: Mode::Fixpoint(&[RANKS, &[SINK_RESHAPE]]),
    },
    // These look at reshapes, so they come after the last rule that moves one.
    Pass {
        name: "shapes",
        phase: Phase::WorkAround,
        mode: Mode::Once(&[
            erratum::windows::THIN_CONV.rule(),
            Rule::required("separate-dilated-convs", erratum::unconfirmed::separate_dilated_convs),
            HIDDEN_SEAM.rule(),
            erratum::shapes::RESHAPED_SUM.rule(),
            erratum::shapes::RESHAPED_LINEAR.rule(),
            erratum::shapes::RESHAPED_SIGMOID.rule(),
            erratum::shapes::LOST_BATCH.rule(),
            Rule::required("broadcast-select", erratum::unconfirmed::broadcast_select_operands),
            Rule::required("decompose-prelu", functions::decompose_prelu),
        ]),
    },
    // This and the next are last, because any rule that moves a reshape would undo them.
    Pass {
        name: "narrow-images",
        phase: Phase::Optimize,
        mode: Mode::Once(&[choice(Choice::PackMask, kernels::pack_mask)]),
    },
    Pass {
        name: "wide-rows",
        phase: Phase::Legalize,
        mode: Mode::Once(&[Rule::required("fold-wide-row", wide::fold_wide_row)]),
    },
];

const ALGEBRA: &[Rule] = &[
    Rule::optional("drop-neutral-operand", algebra::drop_neutral_operand),
    Rule::optional("drop-cast-detour", algebra::drop_cast_detour),
    Rule::optional("drop-quantized-nan-test", algebra::drop_quantized_nan_test),
    Rule::optional("invert-constant", algebra::invert_constant),
    Rule::optional("expand-power", algebra::expand_power),
    Rule::optional("merge-constants", algebra::merge_constants),
    Rule::optional("merge-bounds", algebra::merge_bounds),
    Rule::optional("gather-to-slice", algebra::gather_to_slice),
    Rule::optional("broadcast-late", algebra::broadcast_late),
];

const FUSIONS: &[Rule] = &[
    Rule::optional("fuse-activation", fuse::fuse_activation),
    Rule::optional("fuse-norm", fuse::fuse_norm),
    Rule::optional("fuse-softmax", fuse::fuse_softmax),
    Rule::optional("fuse-group-norm", fuse::fuse_group_norm),
];

const LOOK_UP_ANGLE: Rule = Rule::optional("look-up-angle", precise::look_up_angle);
const LOOK_UP_TIMESTEP: &str = "look-up-timestep";
const REDUCE_HASH: Rule = Rule::optional("reduce-hash", precise::reduce_hash);

const SINK_RESHAPE: Rule = Rule::optional("sink-reshape", layout::sink_reshape);
const LAYOUT: &[Rule] = &[
    Rule::optional("sink-transpose", layout::sink_transpose),
    Rule::optional("sink-transpose-past-reshape", layout::sink_transpose_past_reshape),
    choice(Choice::SinkPastGather, layout::sink_past_gather),
    SINK_RESHAPE,
];

const FOLDS: &[Rule] = &[
    Rule::optional("matmul-to-linear", fold::matmul_to_linear),
    Rule::optional("fold-scale-and-bias", fold::fold_scale_and_bias),
    choice(Choice::FoldAcrossSum, fold::fold_across_sum),
    choice(Choice::MergeSeparable, branches::merge_separable),
    choice(Choice::MergeBranches, branches::merge_branches),
    choice(Choice::FoldGather, fold::fold_gather),
    Rule::optional("fold-pad", fold::fold_pad),
];

const DILATIONS: &[Rule] = &[choice(Choice::SplitDilatedConv, dilation::split_dilated_conv)];

const STRIDES: &[Rule] = &[
    choice(Choice::UpsampleByChannels, upsampling::upsample_by_channels),
    choice(Choice::FoldStride, stride::fold_stride),
    choice(Choice::SpaceToDepth, stride::space_to_depth),
    choice(Choice::FoldColumnStride, stride::fold_column_stride),
];

const WINDOWS: &[Rule] = &[
    Rule::required("separate-pool", window::separate_pool),
    Rule::required("pool-as-gathers", window::pool_as_gathers),
    Rule::required("stack-conv", window::stack_conv),
    Rule::required("dilated-mean-as-conv", window::dilated_mean_as_conv),
    erratum::windows::PADDED_AVERAGE.rule(),
    erratum::windows::WIDE_PADDING.rule(),
    erratum::windows::PADDED_MAX_POOL.rule(),
    erratum::windows::COLUMN_POOL.rule(),
    Rule::required("stride-afterwards", window::stride_afterwards),
    Rule::required(
        "decompose-dilated-conv-transpose",
        window::decompose_dilated_conv_transpose,
    ),
    erratum::windows::OUTPUT_PADDING.rule(),
];

const INTEGERS: &[Rule] = &[
    Rule::required("wrap-around", integer::wrap_around),
    Rule::required("decompose-bitwise", integer::decompose_bitwise),
    Rule::required("decompose-remainder", integer::decompose_remainder),
    Rule::required("decompose-integer-power", integer::decompose_integer_power),
    Rule::required("decompose-integer-mean", integer::decompose_integer_mean),
    Rule::required("decompose-integer-matmul", integer::decompose_integer_matmul),
    erratum::integers::INTEGER_SUM.rule(),
];

const DECOMPOSITIONS: &[Rule] = &[
    erratum::functions::WIDE_LOG_SOFTMAX.rule(),
    Rule::required("work-on-last-axis", functions::work_on_last_axis),
    Rule::required("decompose-function", functions::decompose_function),
    erratum::functions::COARSE_SOFTPLUS.rule(),
    choice(Choice::PadByLines, pad::pad_by_lines),
    erratum::shapes::NATIVE_PAD.rule(),
    Rule::required("decompose-product", functions::decompose_product),
    erratum::functions::LONG_RUNNING_SUM.rule(),
    Rule::required("decompose-quantize", functions::decompose_quantize),
    erratum::functions::NEGATIVE_TO_BOOL.rule(),
    Rule::required("widen-bool", functions::widen_bool),
];

const LONG_AXES: &[Rule] = &[
    choice(Choice::FoldSequence, sequence::fold_long_sequence),
    erratum::windows::LONG_WINDOW.rule(),
    Rule::required("split-wide-linear", wide::split_wide_linear),
    Rule::required("decompose-wide-norm", wide::decompose_wide_norm),
    erratum::integers::LONG_ARGMAX.rule(),
];

const RANKS: &[Rule] = &[
    choice(Choice::TransposeInSteps, movement::transpose_in_steps),
    Rule::required("simplify-transpose", rank::simplify_transpose),
    Rule::required("merge-axes", rank::merge_axes),
    Rule::required("merge-reduced-axes", rank::merge_reduced_axes),
    Rule::required("merge-batch-axes", rank::merge_batch_axes),
    Rule::required("flatten-gather", rank::flatten_gather),
    Rule::required("lift-to-image", rank::lift_to_image),
];

const fn choice(choice: Choice, apply: RuleFn) -> Rule {
    Rule::optional(choice.name(), apply)
}

/// The graph with its formulas fused, and with the rewrites that are exact for every input. A timestep that arrives
/// in float32 is left as it is, because the input itself is rounded.
pub(crate) fn with_exact_arithmetic(graph: &Graph) -> Graph {
    let options = PassOptions::default();
    let mut rewriter = Rewriter::new(graph, &options);
    rewriter.run_to_fixpoint(&[ALGEBRA, FUSIONS]);
    rewriter.run_once(&[
        LOOK_UP_ANGLE,
        Rule::optional(LOOK_UP_TIMESTEP, precise::look_up_float16_timestep),
        REDUCE_HASH,
    ]);
    rewriter.take_graph()
}

/// Runs every pass, and returns the dumps that the options ask for.
pub(crate) fn run(rewriter: &mut Rewriter) -> Vec<Dump> {
    let mut dumps = Vec::new();
    for pass in PASSES {
        pass.run(rewriter);
        if rewriter.context.options.dump_after.contains(pass.name) {
            dumps.push(Dump {
                pass: pass.name,
                text: rewriter.graph().to_string(),
            });
        }
    }
    dumps
}
