//! `--pin`, and the advice that leads to it.

use hexlift::{DType, Data, RunOptions, Tensor};
use serde_json::Value;

use crate::{
    models::Seeded,
    support::{Folder, named, session},
};

const FLAGS: &str = "-o npu.onnx --allow-cpu --json";

/// Frames of 4 channels, as many as the input `count` says, in `[1, 4, frames]`.
fn frames(g: &mut Seeded) -> String {
    let (x, count) = (g.input("x", &[1, 4, 1]), g.typed_input("count", DType::Int64, &[1]));
    g.node("ReduceMax", [&count]).attr("keepdims", 0).finish_as(&["length"]);
    let [zero, one] = [0, 1].map(|number| g.constant(Tensor::from_integers(DType::Int64, &[], [number])));
    g.node("Range", [&zero, "length", &one]).finish_as(&["places"]);
    let times = g.cast("places", DType::Float32);
    let times = g.with("Mul", &times, 0.1);
    g.op("Add", [&x, &times])
}

fn convolve(g: &mut Seeded, x: &str, stride: i64) -> String {
    let (weights, bias) = (g.random(&[4, 4, 3]), g.random(&[4]));
    g.node("Conv", [x, &weights, &bias])
        .attr("pads", [1, 1])
        .attr("strides", [stride])
        .finish()
}

/// A small vocoder. Each layer's bias would leak from the padding into the last frames.
fn vocoder() -> Seeded {
    let mut g = Seeded::new(0);
    let frames = frames(&mut g);
    let noise = g.op("RandomNormalLike", [&frames]);
    let noisy = g.op("Add", [&frames, &noise]);
    let hidden = convolve(&mut g, &noisy, 1);
    let weights = g.random(&[4, 4, 4]);
    let wide = g
        .node("ConvTranspose", [&hidden, &weights])
        .attr("pads", [1, 1])
        .attr("strides", [2])
        .finish();
    let y = convolve(&mut g, &wide, 1);
    g.output("y", &y);
    g
}

fn sample(count: i64) -> [(&'static str, Tensor); 2] {
    [
        ("x", Tensor::from_f32(&[1, 4, 1], [0.5, -1.0, 0.25, 1.0])),
        ("count", Tensor::from_integers(DType::Int64, &[1], [count])),
    ]
}

fn with_counts(model: &Seeded, counts: &[i64]) -> Folder {
    let folder = Folder::with_model(model);
    for &count in counts {
        folder.write_npz(&format!("data/{count:02}.npz"), &sample(count));
    }
    folder
}

fn share(report: &Value) -> f64 {
    report["npu_share"].as_f64().unwrap()
}

#[test]
fn the_advised_pin_moves_the_work_and_keeps_the_true_length() {
    let folder = with_counts(&vocoder(), &[5, 11, 16]);
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx {FLAGS} {flags}"));
    let pinned = "--random-inputs --pin length=16";
    compile("--soc SM8650 --random-inputs").fails(1, "dynamic-shape");
    for flags in [
        "--soc QCS6490 --precision w8a16 --calibration data --min-snr 35",
        "--soc SM8650 --input data",
    ] {
        let report = compile(&format!("{pinned} {flags}")).ok().json();
        assert_eq!((share(&report), &report["crossings"]["calls"]), (1.0, &1.into()));
        folder
            .hexlift("verify npu.onnx --against model.onnx --input data --layers")
            .ok();
    }
    let run = |count| {
        session().run(&RunOptions::new(
            folder.path("npu.onnx"),
            Data::Samples(vec![named(&sample(count))]),
        ))
    };
    assert_eq!(run(7).unwrap().samples[0][0].1.shape(), [1, 4, 14]);

    folder.write_npz("long.npz", &sample(17));
    for command in [
        "run npu.onnx -o out.npz --json",
        "verify npu.onnx --against model.onnx --json",
        &format!("compile model.onnx {FLAGS} --soc SM8650 {pinned}"),
    ] {
        let finding = folder
            .hexlift(&format!("{command} --input long.npz"))
            .fails(2, "input-mismatch");
        assert!(
            finding["message"]
                .to_string()
                .contains("is 17, and it is pinned at a maximum of 16"),
            "{finding}"
        );
    }
    assert!(!folder.path("out.npz").exists());
}

#[test]
fn a_model_that_is_mostly_on_the_cpu_is_told_what_to_pin() {
    let mut g = vocoder();
    let first = convolve(&mut g, "x", 1);
    g.output("first", &first);
    let folder = with_counts(&g, &[10]);
    let outcome = folder
        .hexlift(&format!(
            "compile model.onnx {FLAGS} --soc SM8650 --input data --no-verify"
        ))
        .ok();
    let report = outcome.json();
    assert_eq!(outcome.codes(), ["warning mostly-on-cpu"]);
    assert!(
        report["findings"][0]["fix"].to_string().contains("--pin length=N"),
        "{outcome}"
    );
    // A frame costs 48 in the first layer, 64 in the second and twice 48 in the third.
    assert_eq!(share(&report), 48.0 / (48.0 + 10.0 * 208.0));
}

/// One output for each way in which padding could reach a result.
fn along_the_length() -> Seeded {
    let mut g = Seeded::new(0);
    let frames = frames(&mut g);
    let x = convolve(&mut g, &frames, 1);
    let (last_axis, zero, back) = (g.ints(&[2]), g.ints(&[0]), g.ints(&[-1]));
    let strided = convolve(&mut g, &x, 2);
    let (scale, bias) = (g.random(&[4]), g.random(&[4]));
    let rows = g.node("Transpose", [&x]).attr("perm", [0, 2, 1]).finish();
    let (reflected, far) = (g.ints(&[0, 0, 1, 0, 0, 2]), g.ints(&[i64::MIN]));
    let count = g.op("Shape", [&x]);
    let count = g.op("Gather", [&count, &last_axis]);
    let count = g.cast(&count, DType::Float32);
    let (fifth, end) = (g.ints(&[4]), g.ints(&[i64::MAX]));
    let results = [
        ("late", g.op("Slice", [&x, &fifth, &end, &last_axis])),
        ("strided", convolve(&mut g, &strided, 1)),
        ("sum", g.op("ReduceSum", [&x, &last_axis])),
        ("mean", g.op("ReduceMean", [&x, &last_axis])),
        ("least", g.op("ReduceMin", [&x, &last_axis])),
        ("softmax", g.op("Softmax", [&x])),
        ("normalized", g.op("InstanceNormalization", [&x, &scale, &bias])),
        ("gram", g.op("MatMul", [&x, &rows])),
        ("last", g.node("Gather", [&x, &back]).attr("axis", 2).finish()),
        ("first", g.node("Gather", [&x, &zero]).attr("axis", 2).finish()),
        ("reversed", g.op("Slice", [&x, &back, &far, &last_axis, &back])),
        (
            "reflected",
            g.node("Pad", [&x, &reflected]).attr("mode", "reflect").finish(),
        ),
        ("joined", g.node("Concat", [&x, &frames]).attr("axis", 2).finish()),
        ("by_channel", g.op("Reshape", [&x, &back])),
        ("by_frame", g.op("Reshape", [&rows, &back])),
        ("divided", g.op("Div", [&x, &count])),
    ];
    for (name, result) in results {
        // What follows has to find it padded again.
        let doubled = g.with("Mul", &result, 2.0);
        g.output(name, &doubled);
    }
    g
}

#[test]
fn padding_reaches_no_result() {
    let folder = with_counts(&along_the_length(), &[3, 6, 9, 12]);
    for pin in ["length=12", "places=13"] {
        let report = folder
            .hexlift(&format!(
                "compile model.onnx {FLAGS} --soc SM8650 --input data --pin {pin}"
            ))
            .ok()
            .json();
        assert_eq!(share(&report), 1.0);
        let mut nodes = report["cpu_nodes"].as_array().unwrap().iter();
        assert!(nodes.all(|node| node["length_to_pin"].is_null()), "{report}");
        let on_cpu = super::cpu_operators(&report);
        assert!(on_cpu.contains(&"ReduceMin"), "{on_cpu:?}");
        for masked in ["ReduceSum", "ReduceMean", "Softmax", "InstanceNormalization"] {
            assert!(!on_cpu.contains(&masked), "{on_cpu:?}");
        }
    }
}

#[test]
fn only_a_length_can_be_pinned() {
    let folder = Folder::with_model(&vocoder());
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc SM8650 --no-verify {flags}"));
    compile("--json --pin length=16").fails(2, "usage");
    for pin in ["x=16", "length=2"] {
        compile(&format!("{FLAGS} --pin {pin}")).fails(2, "usage");
    }
    let finding = compile(&format!("{FLAGS} --pin lenght=16")).fails(2, "tensor-unknown");
    assert!(
        finding["fix"].to_string().contains("Did you mean `length`?"),
        "{finding}"
    );
}

#[test]
fn rounded_durations_are_summed_and_compared_on_the_cpu() {
    let mut g = Seeded::new(0);
    let (durations, features) = (g.input("durations", &[3, 1]), g.input("features", &[16, 3]));
    let [zero, one] = [0.0, 1.0].map(|number| g.scalar(number));
    let whole = g.op("Ceil", [&durations]);
    let total = g.node("ReduceSum", [&whole]).attr("keepdims", 0).finish();
    g.node("Cast", [&total]).attr("to", 7).finish_as(&["length"]);
    let limit = g.cast("length", DType::Float32);
    let frames = g.op("Range", [&zero, &limit, &one]);
    let axis = g.constant(Tensor::from_integers(DType::Int64, &[], [0]));
    let ends = g.op("CumSum", [&whole, &axis]);
    let is_before = g.op("Less", [&frames, &ends]);
    let path = g.cast(&is_before, DType::Float32);
    let y = g.op("MatMul", [&features, &path]);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    let durations = Tensor::from_f32(&[3, 1], [2.0001, 4.5, 2.9999]);
    folder.write_npz(
        "x.npz",
        &[
            ("durations", durations),
            ("features", crate::models::ramp(&[16, 3], -1.0, 1.0)),
        ],
    );
    let flags = "--soc SM8650 --pin length=16 --precision w8a16 --calibration x.npz --min-snr 35";
    let report = folder
        .hexlift(&format!("compile model.onnx {FLAGS} {flags}"))
        .ok()
        .json();
    let on_cpu = super::cpu_operators(&report);
    assert!(
        on_cpu.contains(&"Ceil") && on_cpu.contains(&"CumSum") && share(&report) == 1.0,
        "{on_cpu:?}"
    );
}

#[test]
fn padding_makes_no_infinity_on_the_cpu_and_a_pattern_takes_no_mask_there() {
    let mut g = Seeded::new(0);
    let frames = frames(&mut g);
    let powers = g.op("Exp", [&frames]);
    // This runs at the true length, and is padded with zeros.
    let (back, far, last_axis) = (g.ints(&[-1]), g.ints(&[i64::MIN]), g.ints(&[2]));
    let reversed = g.op("Slice", [&powers, &back, &far, &last_axis, &back]);
    let quotient = g.node("Div", [&powers, &reversed]).named("length/quotient").finish();
    let logarithm = g.node("Log", [&reversed]).named("length/logarithm").finish();
    let sum = g.op("Add", [&quotient, &logarithm]);
    let hidden = convolve(&mut g, &sum, 1);
    let y = convolve(&mut g, &hidden, 1);
    g.output("y", &y);
    let flags = "--soc SM8650 --input data --pin length=12 --keep-on-cpu length/*";
    let compiled = with_counts(&g, &[5, 9]).hexlift(&format!("compile model.onnx {FLAGS} {flags}"));
    let report = compiled.ok().json();
    let nodes = report["cpu_nodes"].as_array().unwrap().iter();
    let kept = nodes.filter(|node| node["reason"] == "--keep-on-cpu names it");
    assert_eq!((kept.count(), share(&report)), (2, 1.0));
}
