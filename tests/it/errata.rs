//! The regions around Qualcomm's faults, and what a user is told of one that has no workaround.

use hexlift::{DType, Precision, Tensor};

use crate::{
    models::{Seeded, optimized, signed, with_data},
    support::{Folder, Outcome, assert_agrees, assert_quantizes},
};

/// V68, V69, V73, V75, V79 and V81.
const CHIPS: [&str; 6] = ["QCS6490", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850"];

/// Makes each case an output of one model, which has to be right on every architecture in both widths.
fn assert_right_in_fixed_point<T>(cases: impl IntoIterator<Item = T>, build: impl Fn(&mut Seeded, T) -> String) {
    let mut g = Seeded::with_opset(0, 24);
    for (index, case) in cases.into_iter().enumerate() {
        let result = build(&mut g, case);
        g.output(&format!("y{index}"), &result);
    }
    let sample = g.sample();
    for soc in CHIPS {
        assert_quantizes(&g, soc, Precision::W8A16, &sample, 35.0);
        assert_quantizes(&g, soc, Precision::W8A8, &sample, 22.0);
    }
}

fn conv(g: &mut Seeded, x: &str, kernel: &[usize], groups: usize, stride: usize) -> String {
    let weights = g.random(kernel);
    let axes = kernel.len() - 2;
    let pads = Vec::from_iter(kernel[2..].iter().map(|size| size / 2)).repeat(2);
    let conv = g
        .node("Conv", [x, &weights])
        .attr("group", groups as i64)
        .attr("pads", signed(&pads));
    conv.attr("strides", signed(&vec![stride; axes])).finish()
}

fn silu_after_conv(g: &mut Seeded, [height, width, channels]: [usize; 3]) -> String {
    let x = g.live(&[1, 3, height, width]);
    let sums = conv(g, &x, &[channels, 3, 1, 1], 1, 1);
    let gate = g.op("Sigmoid", [&sums]);
    g.either("Mul", &sums, &gate)
}

#[test]
fn silu_is_right_for_any_size() {
    assert_right_in_fixed_point([[33, 7, 16], [9, 20, 40], [8, 20, 40], [20, 20, 16]], silu_after_conv);
}

#[test]
fn a_prelu_of_a_small_input_compiles() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 3, 11, 95]);
    let slopes = g.random_between(&[3, 1, 1], 0.0, 0.4);
    let y = g.op("PRelu", [&x, &slopes]);
    g.output("y", &y);
    let sample = g.sample();
    assert_quantizes(&g, "SM8850", Precision::W8A16, &sample, 40.0);
}

#[test]
fn a_clip_holds_whatever_is_before_and_after_it() {
    let cases = [[0.0, 1.0], [0.2, 1.0], [-1.0, -0.1]]
        .into_iter()
        .flat_map(|bounds| [0, 1, 2].map(|before| (bounds, before)));
    assert_right_in_fixed_point(cases, |g, (bounds, before)| {
        let [x, other] = [0; 2].map(|_| g.live(&[1, 3, 8, 8]));
        let source = match before {
            0 => x,
            1 => conv(g, &x, &[3, 3, 3, 3], 1, 1),
            _ => g.op("Add", [&x, &other]),
        };
        let [low, high] = bounds.map(|bound| g.scalar(bound));
        let clipped = g.op("Clip", [&source, &low, &high]);
        let mixed = conv(g, &clipped, &[2, 3, 1, 1], 1, 1);
        g.node("Concat", [&clipped, &other, &mixed]).attr("axis", 1).finish()
    });
}

#[test]
fn narrow_convolutions_are_right() {
    // The channels, the kernel's side, the groups and the stride.
    let cases = [
        [3, 9, 1, 1],
        [3, 9, 3, 1],
        [3, 9, 3, 2],
        [2, 1, 2, 2],
        [4, 1, 4, 2],
        [4, 13, 4, 2],
    ];
    assert_right_in_fixed_point(cases, |g, [channels, side, groups, stride]| {
        let x = g.live(&[2, channels, 14, 20]);
        conv(g, &x, &[channels, channels / groups, side, side], groups, stride)
    });
}

#[test]
fn dilated_convolutions_keep_all_sixteen_bits_of_their_weights() {
    let mut g = Seeded::new(0);
    let cases = [
        ([2, 2], [1, 1], [2, 2, 2, 2]),
        ([1, 2], [2, 2], [1, 1, 1, 1]),
        ([4, 3], [1, 2], [3, 0, 6, 4]),
    ];
    for (index, (dilations, strides, pads)) in cases.into_iter().enumerate() {
        let x = g.live(&[1, 32, 16, 17]);
        let weights = g.random(&[32, 32, 3, 3]);
        let conv = g.node("Conv", [&x, &weights]).attr("dilations", signed(&dilations));
        let y = conv
            .attr("strides", signed(&strides))
            .attr("pads", signed(&pads))
            .finish();
        g.output(&format!("y{index}"), &y);
    }
    let sample = g.sample();
    assert_quantizes(&g, "SM8650", Precision::W16A16, &sample, 55.0);
}

#[test]
fn lookups_reach_the_last_row_of_every_table() {
    let narrow = [1, 3]
        .into_iter()
        .flat_map(|tables| [4, 8, 16, 32].map(|width| [tables, 12, width]));
    assert_right_in_fixed_point(narrow.chain([[2, 65, 1], [3, 11, 8]]), |g, shape| {
        let tables = g.live(&shape);
        let rows = Vec::from_iter((0..700).map(|at| at % shape[1]));
        let indices = g.ints(&signed(&rows));
        g.node("Gather", [&tables, &indices]).attr("axis", 1).finish()
    });
}

#[test]
fn a_window_may_reach_far_along_a_sequence() {
    let mut g = Seeded::new(0);
    for (index, [length, size, dilation]) in [[256, 7, 12], [64, 11, 4], [256, 81, 1], [1000, 11, 27]]
        .iter()
        .enumerate()
    {
        let x = g.live(&[1, 8, *length]);
        let weights = g.random(&[8, 8, *size]);
        let conv = g.node("Conv", [&x, &weights]).attr("dilations", [*dilation as i64]);
        let y = conv.attr("pads", signed(&[size / 2 * dilation; 2])).finish();
        g.output(&format!("y{index}"), &y);
    }
    CHIPS[1..].iter().for_each(|soc| assert_agrees(&g, soc, None));
}

#[test]
fn a_depthwise_convolution_reads_cropped_columns_in_fp16() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 8, 10, 12]);
    let image = conv(&mut g, &x, &[8, 8, 1, 1], 1, 1);
    let cropped = g.with_lists("Slice", &image, &[&[5], &[12], &[3]]);
    let filters = g.random(&[8, 1, 3, 3]);
    let y = g.node("Conv", [&cropped, &filters]).attr("group", 8).finish();
    g.output("y", &y);
    assert_agrees(&g, "SM8650", None);
}

#[test]
fn a_volume_is_reduced_along_any_axes() {
    let mut g = Seeded::new(0);
    let cases: [&[i64]; 4] = [&[2, 3, 4], &[1, 3], &[0, 2, 4], &[2]];
    for (index, (op, axes)) in ["ReduceMax", "ReduceMin", "ReduceMean", "ReduceMax"]
        .iter()
        .zip(cases)
        .enumerate()
    {
        let x = g.live(&[2, 3, 4, 5, 6]);
        let y = g.with_lists(op, &x, &[axes]);
        g.output(&format!("y{index}"), &y);
    }
    assert_agrees(&g, "SM8650", None);
}

#[test]
fn a_scalar_after_per_channel_weights_keeps_each_channels_scale() {
    for (op, number) in [("Mul", 0.125), ("Div", 8.0)] {
        let mut g = Seeded::new(0);
        let x = g.live(&[1, 2]);
        let values = g.constant(Tensor::from_integers(DType::Int8, &[2, 2], [100, 100, 0, 0]));
        let scales = g.constant(Tensor::from_f32(&[2], [0.001, 0.1]));
        let weights = g.node("DequantizeLinear", [&values, &scales]).attr("axis", 1).finish();
        let product = g.op("MatMul", [&x, &weights]);
        let y = g.with(op, &product, number);
        g.output("y", &y);
        let result = optimized(&g)
            .in_fp16()
            .simulate(&[Tensor::from_f32(&[1, 2], [1.0, 1.0])])
            .unwrap()[0]
            .to_f32();
        assert!(
            (result[0] - 0.0125).abs() < 1e-6 && (result[1] - 1.25).abs() < 1e-6,
            "{op}: {result:?}"
        );
    }
}

/// Compiles without a workaround, which must fail as the compiler's fault, and returns what `--layers` then says.
fn layers_without(erratum: &str, g: &Seeded, flags: &str) -> serde_json::Value {
    let folder = with_data(g);
    let hexlift = |arguments: &str| -> Outcome {
        folder.execute(
            folder
                .command(&format!("{arguments} --json"))
                .env("HEXLIFT_NO_WORKAROUNDS", erratum),
        )
    };
    // Not even a tolerance that lets anything through hides the fault.
    let compiled = hexlift(&format!(
        "compile model.onnx --soc SM8650 --tolerance 10000% --disable-rule repair {flags}"
    ));
    compiled.fails(1, "compiler-fault");
    assert!(!compiled.stdout.contains("more bits"), "{compiled}");
    assert_eq!(compiled.json()["verification"]["plan"][0]["passed"], false);
    hexlift("verify model.failed.bin --against model.onnx --input data --layers").fails(1, "compiler-fault")
}

#[test]
fn a_miscompiled_layer_is_named() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 3, 16, 16]);
    let first = conv(&mut g, &x, &[3, 3, 3, 3], 1, 1);
    let second = conv(&mut g, &first, &[8, 3, 9, 9], 1, 1);
    let y = conv(&mut g, &second, &[4, 8, 1, 1], 1, 1);
    g.output("y", &y);
    for flags in [
        "--precision w8a16 --calibration data",
        "--precision w8a8 --calibration data --quantized-io",
    ] {
        assert_eq!(layers_without("nine-by-nine", &g, flags)["node"], "Conv_1");
    }
}

#[test]
fn a_fault_that_vanishes_when_looked_at_is_called_that_and_still_located() {
    let mut g = Seeded::new(0);
    let gated = silu_after_conv(&mut g, [33, 7, 16]);
    let y = conv(&mut g, &gated, &[4, 16, 1, 1], 1, 1);
    g.output("y", &y);
    let finding = layers_without("fused-silu", &g, "--precision w8a16 --calibration data");
    assert!(
        finding["message"].as_str().unwrap().contains("made the fault vanish"),
        "{finding}"
    );
    assert!(
        ["Conv_0", "Sigmoid_1", "Mul_2"].contains(&finding["node"].as_str().unwrap()),
        "{finding}"
    );
}

#[test]
fn a_miscompile_in_fp16_is_named_too() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 8, 256]);
    let weights = g.random(&[8, 8, 7]);
    let y = g
        .node("Conv", [&x, &weights])
        .named("wide")
        .attr("dilations", [12])
        .attr("pads", [36, 36])
        .finish();
    g.output("y", &y);
    assert_eq!(layers_without("long-reach", &g, "")["node"], "wide");
}

#[test]
fn an_unknown_erratum_is_a_usage_error() {
    let folder = Folder::new();
    folder
        .execute(
            folder
                .command("sdk list --json")
                .env("HEXLIFT_NO_WORKAROUNDS", "nothing"),
        )
        .fails(2, "usage");
}
