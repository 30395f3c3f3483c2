//! The main builders, against values that are small enough to work out on paper.

use hexlift_tensor::{DType, Tensor};

use super::*;
use crate::{
    error::Result,
    graph::Graph,
    ops::{Norm, Op, Unary, Window, WindowAxis},
    value::Value,
};

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_vec(shape, values.to_vec())
}

fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(DType::Int64, shape, values.iter().copied())
}

/// A graph whose inputs have the types of these tensors.
fn graph_of<const N: usize>(
    inputs: &[Tensor; N],
    build: impl FnOnce(&mut Graph, [Value; N]) -> Result<Value>,
) -> Result<Graph> {
    let mut g = Graph::default();
    let values = std::array::from_fn(|i| g.add_model_input(&format!("x{i}"), inputs[i].ty().clone()).unwrap());
    let y = build(&mut g, values)?;
    g.add_output("y", y);
    Ok(g)
}

#[track_caller]
fn check<const N: usize>(
    inputs: [Tensor; N],
    build: impl FnOnce(&mut Graph, [Value; N]) -> Result<Value>,
    shape: &[usize],
    expected: &[f32],
) {
    let output = graph_of(&inputs, build).unwrap().evaluate(&inputs).unwrap().remove(0);
    assert_eq!(output.shape(), shape);
    let found = output.to_f32();
    let is_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close, "{found:?} is not {expected:?}");
}

fn window(kernel: usize, stride: usize) -> Window {
    Window(vec![WindowAxis {
        kernel,
        stride,
        ..WindowAxis::POINT
    }])
}

/// Queries of zero attend evenly to the keys that they see, of which the values are 3, 6 and 12.
fn even_attention() -> [Tensor; 2] {
    [
        floats(&[1, 1, 3, 1], &[0.0; 3]),
        floats(&[1, 1, 3, 1], &[3.0, 6.0, 12.0]),
    ]
}

#[test]
fn attention_sees_only_the_keys_that_its_masks_allow() {
    let all = AttentionParams::default();
    let causal = AttentionParams { is_causal: true, ..all };
    let sliding = AttentionParams {
        left_window: Some(1),
        ..causal
    };
    for (params, expected) in [
        (all, [7.0, 7.0, 7.0]),
        (causal, [3.0, 4.5, 7.0]),
        (sliding, [3.0, 4.5, 9.0]),
    ] {
        let build = |g: &mut Graph, [queries, values]: [Value; 2]| {
            Ok(attention(
                g,
                Qkv {
                    queries,
                    keys: values,
                    values,
                },
                &params,
            )?
            .output)
        };
        check(even_attention(), build, &[1, 1, 3, 1], &expected);
    }
}

#[test]
fn attention_scales_its_scores_and_shares_keys_among_heads() {
    // The first head's scores are 0 and ln 3, so its probabilities are 1/4 and 3/4.
    let queries = floats(&[1, 2, 1, 1], &[2.0 * 3_f32.ln(), 0.0]);
    let inputs = [
        queries,
        floats(&[1, 1, 2, 1], &[0.0, 1.0]),
        floats(&[1, 1, 2, 1], &[4.0, 8.0]),
    ];
    let params = AttentionParams {
        scale: Some(0.5),
        ..Default::default()
    };
    check(
        inputs,
        |g, [queries, keys, values]| Ok(attention(g, Qkv { queries, keys, values }, &params)?.output),
        &[1, 2, 1, 1],
        &[7.0, 6.0],
    );
}

#[test]
fn padded_attention_skips_the_keys_past_a_samples_end() {
    let build = |g: &mut Graph, [queries, values]: [Value; 2]| {
        let padding = Some(KeyPadding::Bounds(g.indices(&[1], [2])));
        let params = PaddedAttentionParams {
            scale: None,
            bias: None,
            padding,
            penalty: -1e4,
            is_causal: false,
        };
        padded_attention(
            g,
            Qkv {
                queries,
                keys: values,
                values,
            },
            &params,
        )
    };
    check(even_attention(), build, &[1, 1, 3, 1], &[4.5; 3]);
}

#[test]
fn rotary_embedding_pairs_halves_or_neighbours() {
    for (is_interleaved, expected) in [(false, [-3.0, -4.0, 1.0, 2.0]), (true, [-2.0, 1.0, -4.0, 3.0])] {
        let quarter_turn = [
            floats(&[1, 1, 4], &[1.0, 2.0, 3.0, 4.0]),
            floats(&[1, 1, 2], &[0.0; 2]),
            floats(&[1, 1, 2], &[1.0; 2]),
        ];
        let params = RotaryParams {
            is_interleaved,
            ..Default::default()
        };
        check(
            quarter_turn,
            |g, [x, cos, sin]| {
                rotary_embedding(
                    g,
                    x,
                    RotaryTables {
                        cos,
                        sin,
                        positions: None,
                    },
                    &params,
                )
            },
            &[1, 1, 4],
            &expected,
        );
    }
}

/// Checks a layer of one feature and one hidden unit on the sequence 1, 2, with every activation a ReLU.
#[track_caller]
fn check_recurrent(
    cell: Cell,
    direction: Direction,
    input_weights: &[f32],
    recurrent_weights: &[f32],
    expected: [f32; 2],
) {
    let shape = [1, input_weights.len(), 1];
    let activations = Some(vec![Activation::Relu; 3]);
    let params = RecurrentParams {
        cell,
        direction,
        layout: SequenceLayout::TimeMajor,
        activations,
        clip: None,
    };
    let build = |g: &mut Graph, [sequence, input_weights, recurrent_weights]: [Value; 3]| {
        let inputs = RecurrentInputs {
            sequence,
            input_weights,
            recurrent_weights,
            biases: None,
            lengths: None,
            initial_hidden: None,
            initial_cell: None,
        };
        Ok(recurrent(g, &inputs, &params)?.sequence)
    };
    let inputs = [
        floats(&[2, 1, 1], &[1.0, 2.0]),
        floats(&shape, input_weights),
        floats(&shape, recurrent_weights),
    ];
    check(inputs, build, &[2, 1, 1, 1], &expected);
}

#[test]
fn recurrent_cells_have_their_gates_in_the_documented_order() {
    check_recurrent(Cell::Rnn, Direction::Forward, &[1.0], &[10.0], [1.0, 12.0]);
    check_recurrent(Cell::Rnn, Direction::Reverse, &[1.0], &[10.0], [21.0, 2.0]);
    // Step 1: update 0.25, candidate 4, state 3. Step 2: update 0.5, reset 1, candidate 8 + 3, state (11 + 3) / 2.
    let gru = Cell::Gru {
        resets_after_product: false,
    };
    check_recurrent(gru, Direction::Forward, &[0.25, 0.5, 4.0], &[0.0, 0.0, 1.0], [3.0, 7.0]);
    // Step 1: cell 1 × 3, output 2 × 3. Step 2: cell 1 × 3 + 2 × (6 + 6), output 4 × 27.
    let lstm = Cell::Lstm {
        cell_limit: None,
        couples_gates: false,
        peepholes: None,
    };
    check_recurrent(
        lstm,
        Direction::Forward,
        &[1.0, 2.0, 0.5, 3.0],
        &[0.0, 0.0, 0.0, 1.0],
        [6.0, 108.0],
    );
}

#[test]
fn resize_follows_its_coordinate_transform() {
    let cases = [
        (
            CoordinateTransform::HalfPixel,
            Interpolation::Linear,
            [0.0, 3.0, 9.0, 12.0],
        ),
        (
            CoordinateTransform::AlignCorners,
            Interpolation::Linear,
            [0.0, 4.0, 8.0, 12.0],
        ),
        (
            CoordinateTransform::Asymmetric,
            Interpolation::Linear,
            [0.0, 6.0, 12.0, 12.0],
        ),
        (
            CoordinateTransform::Asymmetric,
            Interpolation::Nearest(Rounding::HalfDown),
            [0.0, 0.0, 12.0, 12.0],
        ),
        (
            CoordinateTransform::Asymmetric,
            Interpolation::Nearest(Rounding::HalfUp),
            [0.0, 12.0, 12.0, 12.0],
        ),
    ];
    for (transform, interpolation, expected) in cases {
        let mut axes = vec![AxisResize::kept(1); 3];
        axes.push(AxisResize::to_size(2, 4));
        let params = ResizeParams {
            axes,
            transform,
            filter: interpolation.into(),
        };
        check(
            [floats(&[1, 1, 1, 2], &[0.0, 12.0])],
            |g, [x]| resize(g, x, &params),
            &[1, 1, 1, 4],
            &expected,
        );
    }
}

#[test]
fn pools_treat_padding_as_they_are_told() {
    let image = || [floats(&[1, 1, 3], &[2.0, 6.0, -4.0])];
    let same = PoolParams {
        window: window(2, 2),
        padding: Padding::SameEnd,
        rounds_up: false,
    };
    let overhanging = PoolParams {
        padding: Padding::Explicit,
        rounds_up: true,
        ..same.clone()
    };
    check(
        image(),
        |g, [x]| average_pool(g, x, &same, AverageOver::Image),
        &[1, 1, 2],
        &[4.0, -4.0],
    );
    check(
        image(),
        |g, [x]| average_pool(g, x, &same, AverageOver::PaddedImage),
        &[1, 1, 2],
        &[4.0, -2.0],
    );
    check(
        image(),
        |g, [x]| average_pool(g, x, &overhanging, AverageOver::PaddedImage),
        &[1, 1, 2],
        &[4.0, -4.0],
    );
    check(image(), |g, [x]| max_pool(g, x, &same), &[1, 1, 2], &[6.0, -4.0]);
    check(
        image(),
        |g, [x]| max_pool_indices(g, x, &same, PixelOrder::RowMajor),
        &[1, 1, 2],
        &[1.0, 2.0],
    );
}

#[test]
fn convolutions_put_an_odd_pixel_of_padding_where_they_are_told() {
    let inputs = || [floats(&[1, 1, 3], &[1.0, 2.0, 3.0]), floats(&[1, 1, 2], &[10.0, 1.0])];
    let params = |padding: Padding, stride: usize| ConvParams {
        window: window(2, stride),
        padding,
        groups: 1,
    };
    check(
        inputs(),
        |g, [x, w]| conv(g, x, w, None, &params(Padding::SameEnd, 1)),
        &[1, 1, 3],
        &[12.0, 23.0, 30.0],
    );
    check(
        inputs(),
        |g, [x, w]| conv(g, x, w, None, &params(Padding::SameStart, 1)),
        &[1, 1, 3],
        &[1.0, 12.0, 23.0],
    );
    let transposed = ConvTransposeParams {
        conv: params(Padding::Explicit, 2),
        output_padding: vec![1],
        output_size: None,
    };
    check(
        inputs(),
        |g, [x, w]| conv_transpose(g, x, w, None, &transposed),
        &[1, 1, 7],
        &[10.0, 1.0, 20.0, 2.0, 30.0, 3.0, 0.0],
    );
}

#[test]
fn a_channels_last_convolution_has_no_transposes() {
    let params = ConvParams {
        window: window(1, 1),
        padding: Padding::Explicit,
        groups: 1,
    };
    let build = |g: &mut Graph, [image]: [Value; 1]| {
        let weights = g.constant(floats(&[1, 2, 1], &[10.0, 1.0]));
        channels_last(g, image, |g, x| conv(g, x, weights, None, &params))
    };
    let inputs = [floats(&[1, 3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])];
    let g = graph_of(&inputs, build).unwrap();
    let ops: Vec<_> = g.live().into_iter().filter_map(|(value, _)| g.op(value)).collect();
    assert!(matches!(ops[..], [Op::Conv(_)]), "{g}");
    check(inputs, build, &[1, 3, 1], &[12.0, 34.0, 56.0]);
}

#[test]
fn scatter_gives_the_same_for_constant_and_computed_indices() {
    let cases = [
        (None, [20.0, 2.0, 30.0]),
        (Some(ScatterReduction::Add), [21.0, 2.0, 73.0]),
        (Some(ScatterReduction::Mul), [20.0, 2.0, 3600.0]),
        (Some(ScatterReduction::Max), [20.0, 2.0, 40.0]),
    ];
    let positions = integers(&[3], &[2, 0, -1]);
    for (reduction, expected) in cases {
        for is_constant in [false, true] {
            let inputs = [
                floats(&[3], &[1.0, 2.0, 3.0]),
                positions.clone(),
                floats(&[3], &[40.0, 20.0, 30.0]),
            ];
            let build = |g: &mut Graph, [data, indices, updates]: [Value; 3]| {
                let indices = if is_constant {
                    g.constant(positions.clone())
                } else {
                    indices
                };
                scatter_elements(
                    g,
                    data,
                    0,
                    &ScatterParams {
                        indices,
                        updates,
                        reduction,
                        index_mode: IndexMode::Trusted,
                    },
                )
            };
            check(inputs, build, &[3], &expected);
        }
    }
}

#[test]
fn gathers_count_from_the_end_and_clamp_on_request() {
    let data = || floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    check(
        [data(), integers(&[2], &[-1, 7])],
        |g, [x, i]| gather(g, x, i, 0, IndexMode::Clamped),
        &[2, 2],
        &[3.0, 4.0, 3.0, 4.0],
    );
    check(
        [data(), integers(&[2, 2], &[1, 0, 0, -1])],
        |g, [x, i]| gather_nd(g, x, i, 0, IndexMode::Trusted),
        &[2],
        &[3.0, 2.0],
    );
    let outside = graph_of(&[data()], |g, [x]| {
        let index = g.indices(&[], [2]);
        gather(g, x, index, 0, IndexMode::Clamped)
    });
    assert_eq!(
        outside.err().unwrap().into_reason(),
        "the index 2 is outside an axis of size 2"
    );
}

#[test]
fn normalizations_use_their_own_statistics() {
    let inputs = || [floats(&[1, 2], &[1.0, 7.0]), floats(&[2], &[1.0, 10.0])];
    for (norm, expected) in [(Norm::Layer, [-1.0, 10.0]), (Norm::Rms, [0.2, 14.0])] {
        let params = LayerNormParams {
            norm,
            first_axis: 1,
            epsilon: 0.0,
        };
        check(
            inputs(),
            |g, [x, scale]| Ok(layer_norm(g, x, Affine { scale, bias: None }, &params)?.output),
            &[1, 2],
            &expected,
        );
    }
    check(inputs(), |g, [x, _]| l1_normalize(g, x, 1), &[1, 2], &[0.125, 0.875]);
    check(
        [floats(&[2, 2], &[3.0, 4.0, 0.0, 0.0])],
        |g, [x]| l2_normalize(g, x, 1),
        &[2, 2],
        &[0.6, 0.8, 0.0, 0.0],
    );
}

#[test]
fn activations_follow_their_formulas() {
    let cases = [
        (Activation::LeakyRelu(0.1), [-0.3, 1.0]),
        (
            Activation::HardSigmoid {
                slope: 0.25,
                offset: 0.5,
            },
            [0.0, 0.75],
        ),
        (Activation::Softsign, [-0.75, 0.5]),
        (
            Activation::Shrink {
                threshold: 2.0,
                bias: 0.5,
            },
            [-2.5, 0.0],
        ),
        (Activation::Core(Unary::Abs), [3.0, 1.0]),
    ];
    for (function, expected) in cases {
        check(
            [floats(&[2], &[-3.0, 1.0])],
            |g, [x]| activate(g, x, function),
            &[2],
            &expected,
        );
    }
}

#[test]
fn rankings_break_ties_by_index() {
    let x = || [floats(&[4], &[5.0, 9.0, 1.0, 9.0])];
    check(
        x(),
        |g, [x]| Ok(top_k(g, x, 0, 3, Extreme::Largest)?.indices),
        &[3],
        &[1.0, 3.0, 0.0],
    );
    check(
        x(),
        |g, [x]| Ok(top_k(g, x, 0, 2, Extreme::Smallest)?.values),
        &[2],
        &[1.0, 5.0],
    );
    check(
        x(),
        |g, [x]| arg_min_max(g, x, 0, Extreme::Largest, TieBreak::Last),
        &[1],
        &[3.0],
    );
    let params = CumulativeParams {
        axis: 0,
        is_reversed: true,
        is_exclusive: true,
    };
    check(
        x(),
        |g, [x]| cumulative_sum(g, x, params),
        &[4],
        &[19.0, 10.0, 9.0, 0.0],
    );
}

#[test]
fn sampling_interpolates_between_pixels() {
    let image = || floats(&[1, 1, 2, 2], &[0.0, 4.0, 8.0, 12.0]);
    let params = GridSampleParams {
        interpolation: GridInterpolation::Linear,
        padding: GridPadding::Zeros,
        alignment: GridAlignment::Centres,
    };
    let grid = floats(&[1, 1, 3, 2], &[0.0, 0.0, 1.0, -1.0, 2.0, 1.0]);
    check(
        [image(), grid],
        |g, [x, grid]| grid_sample(g, x, grid, &params),
        &[1, 1, 1, 3],
        &[6.0, 4.0, 6.0],
    );

    // The two bins are sampled half way down, and a quarter and three quarters of the way across.
    let params = RoiAlignParams {
        height: 1,
        width: 2,
        samples_per_bin: Some(1),
        spatial_scale: 1.0,
        is_centred: false,
        pooling: RoiPooling::Mean,
    };
    let inputs = [image(), floats(&[1, 4], &[0.0, 0.0, 1.0, 1.0]), integers(&[1], &[0])];
    check(
        inputs,
        |g, [x, regions, batch]| roi_align(g, x, regions, batch, &params),
        &[1, 1, 1, 2],
        &[5.0, 7.0],
    );
}

#[test]
fn einsum_contracts_and_takes_diagonals() {
    let x = || [floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0])];
    check(
        x(),
        |g, [x]| einsum(g, "ij,kj->ik", &[x, x]),
        &[2, 2],
        &[5.0, 11.0, 11.0, 25.0],
    );
    check(x(), |g, [x]| einsum(g, "ii", &[x]), &[], &[5.0]);
    check(x(), |g, [x]| determinant(g, x), &[], &[-2.0]);
}

#[test]
fn a_one_sided_dft_gives_half_the_spectrum() {
    let params = DftParams {
        axis: 0,
        length: None,
        is_inverse: false,
        is_onesided: true,
    };
    check(
        [floats(&[4, 1], &[1.0, 2.0, 3.0, 4.0])],
        |g, [x]| dft(g, x, &params),
        &[3, 2],
        &[10.0, 0.0, -2.0, 2.0, -2.0, 0.0],
    );
}

#[test]
fn inverse_hyperbolic_functions_hold_in_each_of_their_ranges() {
    let x = [-0.05_f32, 2.0, 1000.0];
    check([floats(&[3], &x)], |g, [x]| asinh(g, x), &[3], &x.map(f32::asinh));
    let x = [-0.9_f32, 0.05, 0.5];
    check([floats(&[3], &x)], |g, [x]| atanh(g, x), &[3], &x.map(f32::atanh));
}

#[test]
fn quantizing_rounds_and_saturates() {
    let quantization = LinearQuantization {
        scales: floats(&[], &[0.5]),
        zero_points: Tensor::scalar(DType::Int8, -2.0),
        base_scales: None,
        axis: None,
        block_size: None,
    };
    let x = || [floats(&[3], &[1.2, -100.0, 100.0])];
    let to_int8 = |g: &mut Graph, [x]: [Value; 1]| quantize(g, x, &quantization, DType::Int8.into());
    check(x(), to_int8, &[3], &[0.0, -128.0, 127.0]);
    let round_trip = |g: &mut Graph, x: [Value; 1]| {
        let quantized = to_int8(g, x)?;
        dequantize(g, quantized, &quantization, 8)
    };
    check(x(), round_trip, &[3], &[1.0, -63.0, 64.5]);
}

#[test]
fn packed_weights_begin_in_the_low_bits() {
    let mut g = Graph::default();
    let packed = Tensor::from_integers(DType::Uint8, &[2, 2], [0xF0, 0x09, 0xF0, 0x09]);
    let weights = BlockWeights {
        values: unpack(&g, &packed, 4, 3).unwrap(),
        ty: QuantizedType {
            dtype: DType::Uint8,
            bits: 4,
        },
        axis: 1,
        block_size: 2,
        scales: floats(&[2, 2], &[2.0, 2.0, -1.0, 0.0]),
        zero_points: floats(&[], &[8.0]),
    };
    let weights = weights.dequantize(&mut g, DType::Float32).unwrap();
    let reals = g.tensor(weights).unwrap();
    assert_eq!(reals.to_f32(), [-16.0, 14.0, 2.0, 8.0, -7.0, 0.0]);
    assert_eq!(
        g.quant_params(weights).unwrap().fake_quant(reals).to_f32(),
        reals.to_f32()
    );
}
