//! The builtin operators: their codes, and the layout of their options.

use self::Kind::{Attributes, Byte, Float, Ignored, Int, Ints, Text};
use crate::slots::operator::{LATER_OPTIONS, OPTIONS};

pub(crate) const CUSTOM: usize = 32;

/// Each one's code is its position.
const NAMES: &str = "\
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR \
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC \
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH \
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER \
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE \
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM \
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE \
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK \
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL \
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL \
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND \
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM \
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS \
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE \
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU \
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 \
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE \
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE \
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE \
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG \
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT \
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT \
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL \
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE \
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE";

pub(crate) fn name_of(code: usize) -> Option<&'static str> {
    NAMES.split(' ').nth(code)
}

pub(crate) fn code_of(name: &str) -> Option<usize> {
    NAMES.split(' ').position(|known| known == name)
}

/// How an option is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A flag, or one of a few choices.
    Byte,
    Int,
    Float,
    Ints,
    Text,
    /// LiteRT's interpreter does not read it either.
    Ignored,
    /// The same, but LiteRT needs these bytes to be there.
    Attributes,
}

/// The table that holds the options of some operators.
pub(crate) struct Layout {
    /// The slot of the union that has it.
    pub union: u16,
    /// Its number in that union.
    pub tag: u8,
    operators: &'static str,
    /// Each one's slot is its position.
    pub fields: &'static [(&'static str, Kind)],
}

const fn layout(tag: u8, operators: &'static str, fields: &'static [(&'static str, Kind)]) -> Layout {
    Layout {
        union: OPTIONS,
        tag,
        operators,
        fields,
    }
}

const PADDING: (&str, Kind) = ("padding", Byte);
const STRIDE_W: (&str, Kind) = ("stride_w", Int);
const STRIDE_H: (&str, Kind) = ("stride_h", Int);
const DILATION_W: (&str, Kind) = ("dilation_w_factor", Int);
const DILATION_H: (&str, Kind) = ("dilation_h_factor", Int);
const ACTIVATION: (&str, Kind) = ("fused_activation_function", Byte);
const BIAS_TYPE: (&str, Kind) = ("quantized_bias_type", Byte);
const ASYMMETRIC: (&str, Kind) = ("asymmetric_quantize_inputs", Byte);
const AXIS: (&str, Kind) = ("axis", Int);
const ALIGN_CORNERS: (&str, Kind) = ("align_corners", Byte);
const HALF_PIXEL: (&str, Kind) = ("half_pixel_centers", Byte);
const POWER_OF_TWO: (&str, Kind) = ("pot_scale_int16", Byte);
const IGNORED: (&str, Kind) = ("", Ignored);

/// Those of the operators that hexlift imports, unless they are empty.
#[rustfmt::skip]
const LAYOUTS: &[Layout] = &[
    layout(1, "CONV_2D", &[PADDING, STRIDE_W, STRIDE_H, ACTIVATION, DILATION_W, DILATION_H, BIAS_TYPE]),
    layout(2, "DEPTHWISE_CONV_2D", &[
        PADDING, STRIDE_W, STRIDE_H, ("depth_multiplier", Int), ACTIVATION, DILATION_W, DILATION_H,
    ]),
    layout(5, "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D", &[
        PADDING, STRIDE_W, STRIDE_H, ("filter_width", Int), ("filter_height", Int), ACTIVATION,
    ]),
    layout(8, "FULLY_CONNECTED", &[
        ACTIVATION, ("weights_format", Byte), ("keep_num_dims", Byte), ASYMMETRIC, BIAS_TYPE,
    ]),
    layout(9, "SOFTMAX", &[("beta", Float)]),
    layout(10, "CONCATENATION", &[AXIS, ACTIVATION]),
    layout(11, "ADD", &[ACTIVATION, POWER_OF_TWO]),
    layout(12, "L2_NORMALIZATION", &[ACTIVATION]),
    layout(13, "LOCAL_RESPONSE_NORMALIZATION", &[("radius", Int), ("bias", Float), ("alpha", Float), ("beta", Float)]),
    layout(15, "RESIZE_BILINEAR", &[IGNORED, IGNORED, ALIGN_CORNERS, HALF_PIXEL]),
    layout(17, "RESHAPE", &[("new_shape", Ints)]),
    layout(19, "SPACE_TO_DEPTH", &[("block_size", Int)]),
    layout(21, "MUL", &[ACTIVATION]),
    layout(23, "GATHER", &[AXIS, ("batch_dims", Int)]),
    layout(27, "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", &[("keep_dims", Byte)]),
    layout(28, "SUB", &[ACTIVATION, POWER_OF_TWO]),
    layout(29, "DIV", &[ACTIVATION]),
    layout(30, "SQUEEZE", &[("squeeze_dims", Ints)]),
    layout(32, "STRIDED_SLICE", &[
        ("begin_mask", Int), ("end_mask", Int), ("ellipsis_mask", Int), ("new_axis_mask", Int),
        ("shrink_axis_mask", Int), ("offset", Byte),
    ]),
    layout(35, "SPLIT", &[("num_splits", Int)]),
    layout(37, "CAST", &[IGNORED, IGNORED]),
    layout(40, "ARG_MAX", &[("output_type", Byte)]),
    layout(49, "TRANSPOSE_CONV", &[PADDING, STRIDE_W, STRIDE_H, ACTIVATION, BIAS_TYPE]),
    layout(55, "SHAPE", &[("out_type", Byte)]),
    layout(57, "ARG_MIN", &[("output_type", Byte)]),
    layout(59, "PACK", &[("values_count", Int), AXIS]),
    layout(61, "ONE_HOT", &[AXIS]),
    layout(64, "UNPACK", &[("num", Int), AXIS]),
    layout(71, "UNIDIRECTIONAL_SEQUENCE_LSTM", &[
        ACTIVATION, ("cell_clip", Float), ("proj_clip", Float), ("time_major", Byte), ASYMMETRIC,
        ("diagonal_recurrent_tensors", Byte),
    ]),
    layout(74, "RESIZE_NEAREST_NEIGHBOR", &[ALIGN_CORNERS, HALF_PIXEL]),
    layout(75, "LEAKY_RELU", &[("alpha", Float)]),
    layout(77, "MIRROR_PAD", &[("mode", Byte)]),
    layout(79, "SPLIT_V", &[("num_splits", Int)]),
    layout(87, "REVERSE_SEQUENCE", &[("seq_dim", Int), ("batch_dim", Int)]),
    layout(92, "IF", &[("then_subgraph_index", Int), ("else_subgraph_index", Int)]),
    layout(93, "WHILE", &[("cond_subgraph_index", Int), ("body_subgraph_index", Int)]),
    layout(94, "DEPTH_TO_SPACE", &[("block_size", Int)]),
    layout(101, "BATCH_MATMUL", &[("adj_x", Byte), ("adj_y", Byte), ASYMMETRIC]),
    layout(102, "CUMSUM", &[("exclusive", Byte), ("reverse", Byte)]),
    layout(106, "CONV_3D", &[
        PADDING, ("stride_d", Int), STRIDE_W, STRIDE_H, ACTIVATION, ("dilation_d_factor", Int), DILATION_W, DILATION_H,
    ]),
    layout(116, "GELU", &[("approximate", Byte)]),
    Layout {
        union: LATER_OPTIONS,
        // Its attributes, their format and its version are for accelerators that know it by name.
        ..layout(21, "STABLEHLO_COMPOSITE", &[
            ("name", Text), ("decomposition_subgraph_index", Int), ("", Attributes), IGNORED, IGNORED,
        ])
    },
];

pub(crate) fn layout_of(operator: &str) -> Option<&'static Layout> {
    let is_its = |layout: &&Layout| layout.operators.split(' ').any(|name| name == operator);
    LAYOUTS.iter().find(is_its)
}
