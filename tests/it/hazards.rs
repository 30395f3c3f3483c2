//! Values that fp16 or int32 cannot hold are computed exactly, or else take real data to verify.

use hexlift::{CompileOptions, DType, Data, NamedTensors, Precision, Soc, Tensor};
use hexlift_compiler::Hazards;
use hexlift_ir::InputRole;
use hexlift_onnx::{GraphBuilder, proto};

use crate::{
    models::{Seeded, import},
    support::{Folder, assert_agrees, named, session},
};

const NEEDS_DATA: &str = "verification-needs-data";

fn floats(g: &mut Seeded, shape: &[usize], values: &[f32]) -> String {
    g.constant(Tensor::from_f32(shape, values.iter().copied()))
}

fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(DType::Int64, shape, values.iter().copied())
}

/// `x op number`, in int64.
fn with_integer(g: &mut Seeded, op: &str, x: &str, number: i64) -> String {
    let number = g.ints(&[number]);
    g.op(op, [x, &number])
}

/// From 1 down to nearly 1/10,000, along the one axis of `shape` that is long.
fn frequencies(g: &mut Seeded, shape: &[usize]) -> String {
    let count: usize = shape.iter().product();
    g.constant(Tensor::from_f32(
        shape,
        (0..count).map(|at| 1e-4_f32.powf(at as f32 / count as f32)),
    ))
}

fn sines_and_cosines(g: &mut Seeded, angles: &str) -> String {
    let (sines, cosines) = (g.op("Sin", [angles]), g.op("Cos", [angles]));
    g.node("Concat", [&sines, &cosines]).attr("axis", -1).finish()
}

/// Embeddings of `t[4, 1]`, in the forms that libraries write them in.
fn embeddings(dtype: DType) -> Seeded {
    let mut g = Seeded::new(0);
    let t = g.typed_input("t", dtype, &[4, 1]);
    let (steps, row) = (g.cast(&t, DType::Float32), frequencies(&mut g, &[1, 16]));
    let product = g.op("Mul", [&steps, &row]);

    let (column, positions) = (frequencies(&mut g, &[1, 16, 1]), g.reshape(&steps, &[1, 1, 4]));
    let outer = g.op("MatMul", [&column, &positions]);
    let half = g.transpose(&outer, &[0, 2, 1]);
    let rotary = g.node("Concat", [&half, &half]).attr("axis", -1).finish();

    let (periods, shifted) = (g.op("Reciprocal", [&row]), g.with("Sub", &steps, 0.5));
    let quotient = g.op("Div", [&shifted, &periods]);
    let (pairs, quarter_turn) = (
        g.reshape(&quotient, &[4, 16, 1]),
        floats(&mut g, &[2], &[0.0, 1.570_796_4]),
    );
    let pairs = g.with_lists("Expand", &pairs, &[&[4, 16, 2]]);
    let interleaved = g.op("Add", [&pairs, &quarter_turn]);
    let interleaved = g.reshape(&interleaved, &[2, 64]);
    let every_third = g.with_lists("Slice", &interleaved, &[&[1], &[64], &[1], &[3]]);

    let (point, weights) = (g.reshape(&steps, &[2, 2]), frequencies(&mut g, &[2, 8]));
    let projected = g.op("MatMul", [&point, &weights]);
    let negated = g.op("Neg", [&projected]);

    for (index, angles) in [product, rotary, every_third, negated].iter().enumerate() {
        let y = sines_and_cosines(&mut g, angles);
        g.output(&format!("y{index}"), &y);
    }
    g
}

/// Compiles with `calibration` in fixed point, and fails unless every output is within `error` on `sample`.
#[track_caller]
fn assert_within(
    g: &GraphBuilder,
    soc: &str,
    calibration: Option<(Precision, NamedTensors)>,
    sample: NamedTensors,
    error: f64,
) {
    let folder = Folder::with_model(g);
    let mut options = CompileOptions::new(folder.path("model.onnx"), Soc::find(soc).unwrap());
    (options.output, options.verify) = (Some(folder.path("model.bin")), false);
    if let Some((precision, sample)) = calibration {
        (options.quantize.precision, options.calibration) = (Some(precision), vec![Data::Samples(vec![sample])]);
    }
    session()
        .compile(&options)
        .unwrap_or_else(|error| panic!("{soc}: {error}"));
    hexlift::write_npz(&folder.path("x.npz"), std::slice::from_ref(&sample)).unwrap();
    let expected = session()
        .run_on_cpu(&folder.path("model.onnx"), &[sample])
        .unwrap()
        .remove(0);
    for ((name, expected), (_, actual)) in expected.iter().zip(&folder.run("x.npz")[0]) {
        let errors = actual
            .to_f64()
            .into_iter()
            .zip(expected.to_f64())
            .map(|(a, b)| (a - b).abs());
        let worst = errors.fold(0.0, f64::max);
        assert!(worst <= error, "{soc}: {name} is {worst} off");
    }
}

#[test]
fn embeddings_of_integers_are_right_whatever_calibration_saw() {
    let g = embeddings(DType::Int64);
    let (seen, unseen) = (
        named(&[("t", integers(&[4, 1], &[0, 2, 3, 5]))]),
        [981, -255, 4097, 16_001],
    );
    let unseen = named(&[("t", integers(&[4, 1], &unseen))]);
    assert_within(&g, "SM8650", None, unseen.clone(), 0.003);
    assert_within(&g, "SM8750", Some((Precision::W8A16, seen)), unseen.clone(), 0.003);
    assert_within(&g, "QCS6490", Some((Precision::W8A8, unseen.clone())), unseen, 0.02);
    assert_agrees(&embeddings(DType::Int32), "SM8850", None);
}

#[test]
fn the_sine_of_any_int32_is_right() {
    let counts = [
        i32::MIN.into(),
        -16_581_375,
        -65_026,
        0,
        254,
        65_024,
        16_777_217,
        1_700_000_001,
        i32::MAX.into(),
    ];
    let mut g = Seeded::new(0);
    let t = g.typed_input("t", DType::Int64, &[9]);
    let (steps, frequency) = (g.cast(&t, DType::Float32), 0.731);
    let angles = g.with("Mul", &steps, frequency);
    let y = g.op("Sin", [&angles]);
    g.output("y", &y);
    let folder = Folder::with_binary(&g);
    folder.write_npz("t.npz", &[("t", integers(&[9], &counts))]);
    // ONNX Runtime is no reference here, since float32 cannot hold these angles either.
    for (sine, count) in folder.run("t.npz")[0][0].1.to_f64().into_iter().zip(counts) {
        assert!(
            (sine - (count as f64 * f64::from(frequency)).sin()).abs() < 0.0015,
            "{count}: {sine}"
        );
    }
}

#[test]
fn rows_of_a_table_of_angles_are_right() {
    let mut g = Seeded::new(0);
    let (positions, table) = (
        g.typed_input("positions", DType::Int64, &[1, 5]),
        g.random_between(&[50, 8], 0.0, 4000.0),
    );
    let angles = g.op("Gather", [&table, &positions]);
    let y = sines_and_cosines(&mut g, &angles);
    g.output("y", &y);
    assert_within(
        &g,
        "SM8650",
        None,
        named(&[("positions", integers(&[1, 5], &[0, 7, 49, -1, 20]))]),
        0.002,
    );
}

#[test]
fn a_float_timestep_needs_data_and_is_right_where_fp16_holds_it() {
    let g = embeddings(DType::Float32);
    let sample = named(&[("t", Tensor::from_f32(&[4, 1], [981.0, 500.5, -0.3125, 2047.0]))]);
    assert_within(&g, "SM8650", None, sample, 0.003);

    let folder = Folder::with_model(&g);
    folder.write_npz(
        "between.npz",
        &[("t", Tensor::from_f32(&[4, 1], [981.26, 1.0, 2.0, 3.0]))],
    );
    folder
        .hexlift("compile model.onnx --soc SM8650 --json")
        .fails(1, NEEDS_DATA);
    assert_eq!(
        folder
            .hexlift("compile model.onnx --soc SM8650 --input between.npz")
            .status,
        Some(1)
    );
}

#[test]
fn a_timestep_in_float16_needs_no_data() {
    let g = embeddings(DType::Float16);
    let steps = Tensor::from_reals(DType::Float16, &[4, 1], [981.5, 0.0, -3.0, 8192.0]);
    assert_within(&g, "SM8650", None, named(&[("t", steps)]), 0.003);
    assert_agrees(&g, "SM8650", None);
}

#[test]
fn a_clipped_timestep_is_right() {
    let mut g = Seeded::new(0);
    let (t, low, row) = (
        g.typed_input("t", DType::Int64, &[3, 1]),
        g.scalar(1.0),
        frequencies(&mut g, &[16]),
    );
    let steps = g.cast(&t, DType::Float32);
    let held = g.op("Clip", [&steps, &low]);
    let angles = g.op("Mul", [&held, &row]);
    let y = sines_and_cosines(&mut g, &angles);
    g.output("y", &y);
    assert_within(
        &g,
        "SM8650",
        None,
        named(&[("t", integers(&[3, 1], &[-7, 0, 9001]))]),
        0.002,
    );
}

#[test]
fn hashes_are_exact() {
    let mut g = Seeded::new(0);
    let (a, b) = (
        g.typed_input("a", DType::Int64, &[2, 4]),
        g.typed_input("b", DType::Int64, &[2, 4]),
    );
    let (product, wide) = (
        with_integer(&mut g, "Mul", &a, 1_000_003),
        with_integer(&mut g, "Mul", &b, 2_654_435_761),
    );
    let (bigram, both, mixed) = (
        g.op("Sub", [&product, &b]),
        g.op("Mul", [&a, &b]),
        g.op("BitwiseXor", [&product, &wide]),
    );
    let (primes, moduli) = (
        g.ints(&[31, 7919, 104_729, 1_299_709]),
        g.ints(&[97, 1000, 65_537, 1_000_003]),
    );
    let terms = g.op("Mul", [&a, &primes]);
    let (sum, turned) = (g.with_lists("ReduceSum", &terms, &[&[1]]), g.transpose(&wide, &[1, 0]));
    let modulus = g.ints(&[1000]);
    let hashes = [
        g.op("Mod", [&product, &modulus]),
        g.node("Mod", [&product, &modulus]).attr("fmod", 1).finish(),
        g.op("Mod", [&bigram, &moduli]),
        with_integer(&mut g, "Mod", &both, 200_000_033),
        with_integer(&mut g, "Mod", &mixed, 1 << 19),
        with_integer(&mut g, "Mod", &sum, 50_021),
        with_integer(&mut g, "BitwiseAnd", &turned, 0xffff),
    ];
    for (index, hash) in hashes.iter().enumerate() {
        g.output(&format!("y{index}"), hash);
    }
    let a = integers(
        &[2, 4],
        &[
            0,
            29_999,
            -3001,
            2_147_483_647,
            -2_000_000_011,
            16_777_217,
            999,
            123_456_789,
        ],
    );
    let b = integers(
        &[2, 4],
        &[5, -77_777, 3000, 2_147_483_647, 1_999_999_999, 1, 0, -987_654_321],
    );
    assert_within(&g, "SM8650", None, named(&[("a", a), ("b", b)]), 0.0);
    assert_agrees(&g, "SM8450", None);
}

/// Adds some nodes, and returns the result.
type Build = fn(&mut Seeded) -> String;

fn model(build: Build) -> Seeded {
    let mut g = Seeded::new(0);
    let y = build(&mut g);
    g.output("y", &y);
    g
}

/// The operators of the nodes that are found from the graph alone, and of the branches that need a sample.
fn blamed(build: Build) -> Vec<String> {
    let findings = Hazards::of(&import(&model(build))).findings();
    findings
        .iter()
        .map(|it| it.node.as_ref().unwrap().split('_').next().unwrap().to_owned())
        .collect()
}

fn ids(g: &mut Seeded) -> String {
    g.live_as(DType::Int64, &[1, 8])
}

fn layer(g: &mut Seeded, x: &str, inputs: usize) -> String {
    let weights = g.random(&[inputs, 8]);
    g.op("MatMul", [x, &weights])
}

/// What a layer with a bias and an activation makes of a new input.
fn features(g: &mut Seeded) -> String {
    let (x, bias) = (g.live(&[4, 8]), g.random(&[8]));
    let product = layer(g, &x, 8);
    let sum = g.op("Add", [&product, &bias]);
    g.op("Relu", [&sum])
}

fn power(g: &mut Seeded) -> String {
    let x = g.live(&[4, 8]);
    g.op("Mul", [&x, &x])
}

fn scaler(g: &mut Seeded, mean: [f32; 3], deviation: [f32; 3]) -> String {
    let (x, mean, deviation) = (g.live(&[16, 3]), floats(g, &[3], &mean), floats(g, &[3], &deviation));
    let centred = g.op("Sub", [&x, &mean]);
    let standard = g.op("Div", [&centred, &deviation]);
    layer(g, &standard, 3)
}

fn unit_length(g: &mut Seeded, x: &str) -> String {
    let length = g.with_lists("ReduceL2", x, &[&[1]]);
    let held = g.with("Max", &length, 1e-12);
    g.op("Div", [x, &held])
}

struct Case {
    name: &'static str,
    /// The operator of the one node that is named, if any is.
    blames: Option<&'static str>,
    build: Build,
}

macro_rules! cases {
    ($($name:ident, $blames:expr, $build:expr;)*) => {
        [$(Case { name: stringify!($name), blames: $blames, build: $build }),*]
    };
}

#[track_caller]
fn assert_blames(cases: &[Case]) {
    for case in cases {
        assert_eq!(blamed(case.build), Vec::from_iter(case.blames), "{}", case.name);
    }
}

#[test]
fn integers_that_may_not_fit_are_found() {
    assert_blames(&cases! {
        cast, Some("Cast"), |g| {
            let x = ids(g);
            g.cast(&x, DType::Float32)
        };
        clamped_cast, None, |g| {
            let x = ids(g);
            let (low, high) = (g.ints(&[0]), g.ints(&[500]));
            let raised = g.op("Max", [&x, &low]);
            let held = g.op("Min", [&raised, &high]);
            g.cast(&held, DType::Float32)
        };
        samples_of_16_bits, None, |g| {
            let x = g.live_as(DType::Int16, &[8]);
            let x = g.cast(&x, DType::Float32);
            g.with("Div", &x, 32_768.0)
        };
        square_of_16_bits, Some("Mul"), |g| {
            let x = g.live_as(DType::Int16, &[8]);
            let x = g.cast(&x, DType::Float32);
            g.op("Mul", [&x, &x])
        };
        token_compared_as_float, Some("Equal"), |g| {
            let (x, table) = (ids(g), g.random(&[30_000]));
            let (rows, float) = (g.op("Gather", [&table, &x]), g.cast(&x, DType::Float32));
            let (is_end, zero) = (g.with("Equal", &float, 29_999.0), g.scalar(0.0));
            g.op("Where", [&is_end, &zero, &rows])
        };
        product, Some("Mul"), |g| {
            let x = ids(g);
            let product = with_integer(g, "Mul", &x, 1_000_003);
            with_integer(g, "Div", &product, 1000)
        };
        sum, Some("ReduceSum"), |g| {
            let x = ids(g);
            g.with_lists("ReduceSum", &x, &[&[1]])
        };
        hash_that_wraps_around_int64, Some("Mul"), |g| {
            let x = ids(g);
            let square = g.op("Mul", [&x, &x]);
            let cube = g.op("Mul", [&square, &x]);
            with_integer(g, "Mod", &cube, 1000)
        };
        offset_and_difference, None, |g| {
            let (a, b) = (ids(g), ids(g));
            let gap = g.op("Sub", [&a, &b]);
            with_integer(g, "Add", &gap, 1)
        };
        index_into_a_grid, None, |g| {
            let (row, column, table) = (ids(g), ids(g), g.random(&[400]));
            let start = with_integer(g, "Mul", &row, 20);
            let index = g.op("Add", [&start, &column]);
            g.op("Gather", [&table, &index])
        };
        ids_that_arrive_as_floats, Some("Cast"), |g| {
            let (x, table) = (g.live(&[1]), g.random(&[3000]));
            let index = g.cast(&x, DType::Int32);
            g.op("Gather", [&table, &index])
        };
        seconds_of_the_hour, Some("Mod"), |g| {
            let (x, hour) = (g.live(&[8]), g.scalar(3600.0));
            g.node("Mod", [&x, &hour]).attr("fmod", 1).finish()
        };
        scaled_float_timestep, Some("Sin"), |g| {
            let (x, row) = (g.live(&[2, 1]), frequencies(g, &[16]));
            let steps = g.with("Mul", &x, 1000.0);
            let angles = g.op("Mul", [&steps, &row]);
            sines_and_cosines(g, &angles)
        };
        rounded_float_timestep, Some("Sin"), |g| {
            let (x, row) = (g.live(&[2, 1]), frequencies(g, &[16]));
            let steps = g.op("Floor", [&x]);
            let angles = g.op("Mul", [&steps, &row]);
            sines_and_cosines(g, &angles)
        };
        fourier_features, None, |g| {
            let x = g.live(&[4, 2]);
            let angles = layer(g, &x, 2);
            sines_and_cosines(g, &angles)
        };
    });
}

#[test]
fn large_means_are_found() {
    assert_blames(&cases! {
        narrow_features, Some("Sub"), |g| scaler(g, [37.77, 0.0, 20.0], [0.03, 1.0, 2.0]);
        wide_features, None, |g| scaler(g, [1425.0, 0.01, 3.9], [1132.0, 0.002, 1.9]);
        batch_norm, Some("BatchNormalization"), |g| {
            let (x, ones, mean) = (g.live(&[4, 2]), floats(g, &[2], &[1.0, 1.0]), floats(g, &[2], &[0.0, 1013.0]));
            g.op("BatchNormalization", [&x, &ones, &ones, &mean, &ones])
        };
        folded_into_a_layer, Some("Gemm"), |g| {
            let (x, weights, bias) = (g.live(&[4, 1]), floats(g, &[1, 1], &[0.5]), floats(g, &[1], &[-1010.0]));
            let sums = g.op("Gemm", [&x, &weights, &bias]);
            g.op("Tanh", [&sums])
        };
        deviation_in_the_weights, Some("Sub"), |g| {
            let (x, weights) = (g.live(&[4, 1]), floats(g, &[1, 2], &[50.0, -20.0]));
            let centred = g.with("Sub", &x, 7.4);
            g.op("MatMul", [&centred, &weights])
        };
        levels_of_an_image, None, |g| {
            let (x, mean) = (g.live(&[1, 3, 8, 8]), floats(g, &[3, 1, 1], &[104.0, 117.0, 123.0]));
            let (centred, kernel) = (g.op("Sub", [&x, &mean]), g.random(&[4, 3, 1, 1]));
            g.op("Conv", [&centred, &kernel])
        };
        mask_by_another_name, None, |g| {
            let (keep, scores, one) = (g.live(&[4, 8]), features(g), g.scalar(1.0));
            let padding = g.op("Sub", [&one, &keep]);
            let mask = g.with("Mul", &padding, -10_000.0);
            let masked = g.op("Add", [&scores, &mask]);
            g.op("Softmax", [&masked])
        };
    });
}

#[test]
fn floors_below_fp16_are_found() {
    assert_blames(&cases! {
        log_spectrum, Some("Log"), |g| {
            let (power, floor) = (power(g), g.scalar(1e-10));
            let bands = layer(g, &power, 8);
            let held = g.op("Clip", [&bands, &floor]);
            g.op("Log", [&held])
        };
        log_spectrum_with_a_high_floor, None, |g| {
            let power = power(g);
            let lifted = g.with("Add", &power, 0.01);
            g.op("Log", [&lifted])
        };
        log_spectrum_with_no_floor, Some("Log"), |g| {
            let power = power(g);
            g.op("Log", [&power])
        };
        log_magnitude, Some("Log"), |g| {
            let (real, imaginary) = (power(g), power(g));
            let power = g.op("Add", [&real, &imaginary]);
            let magnitude = g.op("Sqrt", [&power]);
            let lifted = g.with("Add", &magnitude, 1e-4);
            g.op("Log", [&lifted])
        };
        log_probability, Some("Log"), |g| {
            let scores = features(g);
            let shares = g.op("Softmax", [&scores]);
            let lifted = g.with("Add", &shares, 1e-9);
            g.op("Log", [&lifted])
        };
        compressed_spectrum, Some("Pow"), |g| {
            let power = power(g);
            let lifted = g.with("Add", &power, 1e-12);
            g.with("Pow", &lifted, 0.15)
        };
        inverse_root, Some("Pow"), |g| {
            let power = power(g);
            let lifted = g.with("Add", &power, 1e-8);
            g.with("Pow", &lifted, -0.5)
        };
        unit_length_of_an_input, Some("Div"), |g| {
            let x = g.live(&[4, 8]);
            unit_length(g, &x)
        };
        unit_length_of_an_embedding, None, |g| {
            let x = features(g);
            unit_length(g, &x)
        };
        mean_of_the_kept_tokens, None, |g| {
            let (mask, x) = (g.typed_input("attention_mask", DType::Int64, &[4, 8]), features(g));
            let flags = g.cast(&mask, DType::Float32);
            let kept = g.op("Mul", [&x, &flags]);
            let (sum, count) = (g.with_lists("ReduceSum", &kept, &[&[1]]), g.with_lists("ReduceSum", &flags, &[&[1]]));
            let held = g.with("Max", &count, 1e-9);
            g.op("Div", [&sum, &held])
        };
    });
}

#[test]
fn a_hazard_is_refused_by_compile_and_verify_until_there_is_data() {
    let folder = Folder::with_model(&model(|g| scaler(g, [100.0; 3], [2.0; 3])));
    let finding = folder
        .hexlift("compile model.onnx --soc SM8650 --json")
        .fails(1, NEEDS_DATA);
    assert_eq!(finding["node"], "Sub_0");
    folder
        .hexlift("compile model.onnx --soc SM8650 --allow-cpu -o npu.onnx --json")
        .fails(1, NEEDS_DATA);
    assert_eq!(folder.list(""), ["model.onnx"]);

    folder.write_npz(
        "x.npz",
        &[(
            "x0",
            Tensor::from_f32(&[16, 3], (0..48).map(|at| 28.0 + 3.0 * at as f32)),
        )],
    );
    folder.hexlift("compile model.onnx --soc SM8650 --input x.npz").ok();
    folder
        .hexlift("verify model.bin --against model.onnx --json")
        .fails(1, NEEDS_DATA);
}

#[test]
fn only_integers_that_nothing_limits_are_drawn_from_a_wide_range() {
    let mut g = Seeded::new(0);
    let [step, length, id] = [0; 3].map(|_| ids(&mut g));
    let table = g.random(&[50]);
    for (index, x) in [&step, &length, &id].into_iter().enumerate() {
        let held = with_integer(&mut g, "Min", x, 1000);
        let y = g.cast(&held, DType::Float32);
        g.output(&format!("y{index}"), &y);
    }
    let (is_within, rows) = (with_integer(&mut g, "Less", &length, 8), g.op("Gather", [&table, &id]));
    g.output("is_within", &is_within);
    g.output("rows", &rows);
    assert_eq!(
        import(&g).input_roles(),
        [InputRole::Count, InputRole::Data, InputRole::Index { count: 50 }]
    );
}

/// A subgraph that applies one operator to values from outside.
fn branch(op: &str, inputs: &[&str], name: &str) -> proto::Graph {
    let mut branch = GraphBuilder::new(21);
    branch.node(op, inputs).named(name).finish_as(&[name]);
    branch
        .graph
        .outputs
        .push(GraphBuilder::value_info(name, DType::Float32, &[4, 8]));
    branch.graph
}

fn choose(g: &mut Seeded, condition: &str, then: proto::Graph, otherwise: proto::Graph) -> String {
    g.node("If", [condition])
        .attr("then_branch", then)
        .attr("else_branch", otherwise)
        .finish()
}

#[test]
fn generated_samples_take_both_branches() {
    let g = model(|g| {
        let (x, flag) = (g.live(&[4, 8]), g.live_as(DType::Bool, &[]));
        let chosen = choose(g, &flag, branch("Tanh", &[&x], "then"), branch("Neg", &[&x], "else"));
        // A branch that only copies needs no sample.
        let is_large = g.with("Greater", &chosen, 20.0);
        let smooth = g.op("Softplus", [&chosen]);
        g.op("Where", [&is_large, &chosen, &smooth])
    });
    let report = Folder::with_model(&g)
        .hexlift("compile model.onnx --soc SM8650 --json")
        .ok()
        .json();
    assert_eq!(report["verification"]["samples"], 2);
}

#[test]
fn a_branch_that_no_sample_takes_needs_data() {
    let g = model(|g| {
        let x = g.live(&[4, 8]);
        let largest = g.node("ReduceMax", [&x]).attr("keepdims", 0).finish();
        let is_loud = g.with("Greater", &largest, 300.0);
        choose(
            g,
            &is_loud,
            branch("Mul", &[&x, &x], "then"),
            branch("Neg", &[&x], "else"),
        )
    });
    let finding = Folder::with_model(&g)
        .hexlift("compile model.onnx --soc SM8650 --json")
        .fails(1, NEEDS_DATA);
    assert!(
        finding["message"]
            .as_str()
            .unwrap()
            .contains("(If): no sample takes the branch where its condition is true")
    );
}

#[test]
fn a_branch_inside_one_that_is_not_taken_does_not_count() {
    let g = model(|g| {
        let (x, outer, inner) = (g.live(&[4]), g.live_as(DType::Bool, &[]), g.live_as(DType::Bool, &[]));
        let square = g.op("Mul", [&x, &x]);
        let chosen = g.op("Where", [&inner, &square, &x]);
        g.op("Where", [&outer, &chosen, &x])
    });
    let mut hazards = Hazards::of(&import(&g));
    for (outer, inner, is_missing) in [(0.0, 1.0, true), (1.0, 0.0, true), (1.0, 1.0, false)] {
        let flags = [outer, inner].map(|flag| Tensor::scalar(DType::Bool, flag));
        hazards.add_sample(&[&[Tensor::from_f32(&[4], [1.0; 4])], &flags[..]].concat());
        assert_eq!(hazards.needs_another_sample(), is_missing);
    }
}

#[test]
fn a_random_model_is_told_so() {
    for op in ["RandomNormalLike", "RandomUniformLike", "Bernoulli"] {
        let mut g = Seeded::new(0);
        let (x, flag) = (g.live(&[4, 8]), g.live_as(DType::Bool, &[]));
        let chosen = choose(&mut g, &flag, branch(op, &[&x], "noise"), branch("Neg", &[&x], "else"));
        let y = g.op("Add", [&x, &chosen]);
        g.output("y", &y);
        let folder = Folder::with_model(&g);
        for flags in ["", "--no-verify", "--allow-cpu -o npu.onnx"] {
            let outcome = folder.hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"));
            assert_eq!(outcome.fails(1, "model-random")["node"], "noise");
        }
    }
}

#[test]
fn the_cpu_may_draw_with_a_seed_or_without_verification() {
    let noisy = |seed: Option<f32>| {
        let mut g = Seeded::new(0);
        let x = features(&mut g);
        let node = g.node("RandomNormalLike", [&x]);
        let noise = if let Some(seed) = seed {
            node.attr("seed", seed).finish()
        } else {
            node.finish()
        };
        let y = g.op("Add", [&x, &noise]);
        g.output("y", &y);
        Folder::with_model(&g)
    };
    let compile = "compile model.onnx --soc SM8650 --allow-cpu -o npu.onnx";
    noisy(Some(1.0)).hexlift(compile).ok();
    let folder = noisy(None);
    folder.hexlift(&format!("{compile} --no-verify")).ok();
    folder
        .hexlift("verify npu.onnx --against model.onnx --json")
        .fails(1, "model-random");
}
