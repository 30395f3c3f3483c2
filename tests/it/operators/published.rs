//! What published models are made of: dynamic quantization, weights in blocks, caches and `nan_to_num`.

use hexlift::{DType, Precision, Tensor};
use hexlift_compiler::Noise;
use hexlift_onnx::GraphBuilder;

use crate::{
    models::{Seeded, ramp},
    support::{Folder, assert_agrees, assert_quantizes, named},
};

const MICROSOFT: &str = "com.microsoft";

/// Scattered integers from `low` on, of which there are `count` different ones.
fn scattered(dtype: DType, shape: &[usize], low: i64, count: i64) -> Tensor {
    let values = (0..shape.iter().product::<usize>() as i64).map(|at| low + (at * at * 7 + at / 3) % 1009 % count);
    Tensor::from_integers(dtype, shape, values)
}

/// The outputs of a model in fp16, which has to pass verification.
fn outputs(model: &GraphBuilder, sample: &[(&str, Tensor)]) -> Vec<Tensor> {
    let folder = Folder::with_model(model);
    folder.write_npz("x.npz", sample);
    folder.hexlift("compile model.onnx --soc SM8650 --input x.npz").ok();
    folder
        .run("x.npz")
        .remove(0)
        .into_iter()
        .map(|(_, tensor)| tensor)
        .collect()
}

/// A convolution, and three products with one matrix: as quantizers write them, or in floats.
fn layers(is_quantized: bool) -> GraphBuilder {
    let mut g = GraphBuilder::new(11);
    let x = g.input("x", &[1, 4, 8, 8]);
    let [kernel, matrix] = [
        scattered(DType::Uint8, &[4, 4, 3, 3], 0, 256),
        scattered(DType::Int8, &[8, 8], -127, 255),
    ];
    let scales = ramp(&[8], 0.001, 0.004);
    let results = if is_quantized {
        let zero_point = g.constant(Tensor::scalar(DType::Uint8, 120.0));
        let [kernel, matrix, scales] = [kernel, matrix, scales].map(|tensor| g.constant(tensor));
        g.node("DynamicQuantizeLinear", [&x]).finish_as(&["q", "scale", "zero"]);
        let kernel_scale = g.scalar(0.002);
        let sums = g.op("ConvInteger", ["q", &kernel, "zero", &zero_point]);
        let (sums, both) = (
            g.node("Cast", [&sums]).attr("to", 1).finish(),
            g.op("Mul", ["scale", &kernel_scale]),
        );
        let convolved = g.op("Mul", [&sums, &both]);
        let moved = g.node("Transpose", ["q"]).attr("perm", [0, 1, 3, 2]).finish();
        let sums = g.op("MatMulInteger", [&moved, &matrix, "zero"]);
        let sums = g.node("Cast", [&sums]).attr("to", 1).finish();
        let half_way = g.op("Mul", [&scales, &sums]);
        [
            convolved,
            g.op("Mul", [&half_way, "scale"]),
            g.node("DynamicQuantizeMatMul", [&x, &matrix, &scales])
                .in_domain(MICROSOFT)
                .finish(),
            g.node("MatMulIntegerToFloat", ["q", &matrix, "scale", &scales, "zero"])
                .in_domain(MICROSOFT)
                .finish(),
        ]
    } else {
        let kernel = g.constant(kernel.cast(DType::Float32).map(|value| (value - 120.0) * 0.002));
        let [matrix, scales] = [matrix.cast(DType::Float32), scales].map(|tensor| g.constant(tensor));
        let matrix = g.op("Mul", [&matrix, &scales]);
        let moved = g.node("Transpose", [&x]).attr("perm", [0, 1, 3, 2]).finish();
        let product = g.op("MatMul", [&x, &matrix]);
        [
            g.op("Conv", [&x, &kernel]),
            g.op("MatMul", [&moved, &matrix]),
            product.clone(),
            product,
        ]
    };
    for (index, result) in results.iter().enumerate() {
        g.output(&format!("y{index}"), result);
    }
    g
}

#[test]
fn dynamically_quantized_layers_become_the_float_layers_that_they_were() {
    let sample = [("x", ramp(&[1, 4, 8, 8], -2.0, 3.0).map(|x| (9.0 * x).sin()))];
    for (folded, float) in outputs(&layers(true), &sample)
        .iter()
        .zip(&outputs(&layers(false), &sample))
    {
        let mut noise = Noise::default();
        noise.add(folded, float);
        assert!(noise.db() > 55.0, "{}", noise.db());
    }
    assert_quantizes(&layers(true), "QCS6490", Precision::W8A16, &named(&sample), 40.0);
    let compiled = Folder::with_model(&layers(true)).hexlift("compile model.onnx --soc SM8650 --json");
    assert_eq!(compiled.ok().codes(), ["note encodings-changed"]);
}

#[test]
fn dynamic_quantization_that_feeds_no_layer_is_refused() {
    let mut g = layers(true);
    g.output("integers", "q");
    let outcome = Folder::with_model(&g).hexlift("compile model.onnx --soc SM8650 --json");
    let message = outcome.fails(1, "op-unsupported")["message"].to_string();
    assert!(message.contains("DynamicQuantizeLinear"), "{message}");
}

#[test]
fn weights_of_four_bits_stay_at_four_bits() {
    const WIDTH: usize = 512;
    let mut g = GraphBuilder::new(21);
    let ids = g.typed_input("ids", DType::Int64, &[1, 4]);
    let packed = g.constant(scattered(DType::Uint8, &[WIDTH, WIDTH / 2], 0, 256));
    let scales = g.random_between(&[WIDTH, WIDTH / 32], -0.05, 0.05);
    let lookup = g
        .node("GatherBlockQuantized", [&packed, &ids, &scales])
        .in_domain(MICROSOFT);
    let rows = lookup.attr("block_size", 32).finish();
    let packed = g.constant(scattered(DType::Uint8, &[WIDTH, WIDTH / 32, 16], 0, 255));
    let layer = g.node("MatMulNBits", [&rows, &packed, &scales]).in_domain(MICROSOFT);
    let y = layer
        .attr("K", WIDTH as i64)
        .attr("N", WIDTH as i64)
        .attr("bits", 4)
        .attr("block_size", 32)
        .finish();
    g.output("y", &y);

    let folder = Folder::with_model(&g);
    folder.write_npz(
        "x.npz",
        &[("ids", Tensor::from_integers(DType::Int64, &[1, 4], [0, 511, 7, -3]))],
    );
    let build = |flags: &str| {
        let outcome = folder
            .hexlift(&format!("compile model.onnx --disable-rule repair --json {flags}"))
            .ok();
        (
            outcome.snr_db(),
            folder.read("model.bin").len() as f64 / (WIDTH * WIDTH) as f64,
        )
    };
    // The sizes are in bytes for each weight of one matrix.
    for (flags, least_db, least_saved) in [
        ("--soc SM8450 --input x.npz", 55.0, 2.6),
        ("--soc QCS6490 --precision w4a16 --calibration x.npz", 22.0, 0.4),
    ] {
        let ((db, narrow), (_, wide)) = (
            build(flags),
            build(&format!("{flags} --disable-rule keep-narrow-weights")),
        );
        assert!(
            db > least_db && wide - narrow > least_saved,
            "{flags}: {db} dB, {narrow} against {wide}"
        );
    }
}

#[test]
fn group_query_attention_fills_its_cache_as_onnx_runtime_does() {
    // New positions, those of the cache, the total, each sample's last position, and the window.
    let calls: [(usize, usize, usize, &[i64], i64); 4] = [
        (4, 0, 4, &[3, 1], -1),
        (1, 7, 8, &[7, 3], -1),
        (3, 12, 8, &[6], 3),
        (4, 12, 4, &[3], 2),
    ];
    for (new, past, total, last, window) in calls {
        let (mut g, batch) = (Seeded::new(0), last.len());
        let packed = g.live(&[batch, new, 8 * 32]);
        let [keys, values] = [(); 2].map(|()| g.live(&[batch, 2, past, 32]));
        let lengths = g.typed_input("lengths", DType::Int32, &[batch]);
        let total = g.constant(Tensor::scalar(DType::Int32, total as f64));
        let [cos, sin] = [(); 2].map(|()| g.random(&[16, 8]));
        g.node(
            "GroupQueryAttention",
            [&packed, "", "", &keys, &values, &lengths, &total, &cos, &sin],
        )
        .in_domain(MICROSOFT)
        .attr("num_heads", 4)
        .attr("kv_num_heads", 2)
        .attr("do_rotary", 1)
        .attr("local_window_size", window)
        .finish_as(&["y", "keys", "values"]);
        for name in ["y", "keys", "values"] {
            g.output(&format!("{name}_out"), name);
        }
        let mut sample = g.sample();
        sample.last_mut().unwrap().1 = Tensor::from_integers(DType::Int32, &[batch], last.iter().copied());
        assert_agrees(&g, "SM8750", Some(sample.clone()));
        assert_quantizes(&g, "QCS6490", Precision::W8A16, &sample, 20.0);
    }
}

/// As PyTorch exports it, with 7 for NaN.
fn nan_to_num(g: &mut Seeded, x: &str, largest: f32) -> String {
    let (is_nan, is_infinite) = (g.op("IsNaN", [x]), g.op("IsInf", [x]));
    let [seven, zero] = [7.0, 0.0].map(|number| g.scalar(number));
    let mut y = g.op("Where", [&is_nan, &seven, x]);
    for (comparison, number) in [("Less", -largest), ("Greater", largest)] {
        let has_sign = g.op(comparison, [x, &zero]);
        let (is_hit, number) = (g.op("And", [&has_sign, &is_infinite]), g.scalar(number));
        y = g.op("Where", [&is_hit, &number, &y]);
    }
    y
}

#[test]
fn nan_and_infinity_are_found_by_their_causes() {
    let mut g = Seeded::new(0);
    let (a, b) = (g.input("a", &[1, 6]), g.input("b", &[1, 6]));
    let (product, magnitude, weights) = (g.op("Mul", [&a, &b]), g.op("Abs", [&b]), g.random(&[6, 6]));
    let tested = [
        (g.op("Div", [&a, &b]), 5.0),
        (g.op("Log", [&a]), 5.0),
        (g.op("Sqrt", [&a]), 5.0),
        (g.op("Div", [&product, &magnitude]), f32::MAX),
        (g.op("MatMul", [&a, &weights]), f32::MAX),
    ];
    for (x, largest) in tested {
        let y = nan_to_num(&mut g, &x, largest);
        g.output(&format!("y_{x}"), &y);
    }
    let sample = named(&[
        ("a", Tensor::from_f32(&[1, 6], [0.0, 2.0, -1.0, 3.0, 0.0, -2.0])),
        ("b", Tensor::from_f32(&[1, 6], [0.0, 0.0, 0.0, 2.0, 1.0, -1.0])),
    ]);
    assert_agrees(&g, "SM8850", Some(sample.clone()));
    assert_quantizes(&g, "QCS6490", Precision::W8A16, &sample, 40.0);
}

#[test]
fn a_test_for_nan_whose_cause_is_out_of_sight_is_refused() {
    for is_input in [true, false] {
        let mut g = Seeded::new(0);
        let mut x = g.live(&[2, 2]);
        if !is_input {
            let logarithm = g.op("Log", [&x]);
            x = g.op("MatMul", [&logarithm, &x]);
        }
        let y = nan_to_num(&mut g, &x, 5.0);
        g.output("y", &y);
        let outcome = Folder::with_model(&g).hexlift("compile model.onnx --soc SM8650 --json");
        outcome.fails(1, "op-unsupported");
    }
}
