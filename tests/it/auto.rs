//! `--precision auto`.

use hexlift::Tensor;
use hexlift_onnx::GraphBuilder;
use serde_json::Value;

use crate::{
    models::{Seeded, tower},
    support::Folder,
};

const AUTO: &str = "compile model.onnx --precision Auto --calibration data --json";

/// A folder with `model.onnx`, and with samples for it in `data` and others in `test`.
fn with_samples(model: &GraphBuilder, count: usize) -> Folder {
    let folder = Folder::with_model(model);
    let mut dice = Seeded::new(0);
    dice.graph = model.graph.clone();
    for index in 0..count {
        for set in ["data", "test"] {
            let sample = dice.sample();
            let tensors = sample.iter().map(|(name, tensor)| (name.as_str(), tensor.clone()));
            folder.write_npz(&format!("{set}/{index}.npz"), &Vec::from_iter(tensors));
        }
    }
    folder
}

/// A norm with two channels forty times the others, which the layer after it scales down, and a residual sum.
fn with_outliers() -> GraphBuilder {
    const WIDTH: usize = 64;
    let size = |channel: usize| if channel % 32 == 5 { 40.0 } else { 1.0 };
    let mut g = GraphBuilder::new(21);
    let x = g.input("x", &[1, 16, WIDTH]);
    let scale = g.constant(Tensor::from_f32(&[WIDTH], (0..WIDTH).map(size)));
    let normed = g.node("LayerNormalization", [&x, &scale]).named("norm").finish();
    let weights = (0..WIDTH * WIDTH).map(|at| (at as f32 * 12.9898).sin() / size(at / WIDTH) / 8.0);
    let weights = g.constant(Tensor::from_f32(&[WIDTH, WIDTH], weights));
    let projected = g.op("MatMul", [&normed, &weights]);
    let small = g.scalar(0.01);
    let residual = g.op("Mul", [&normed, &small]);
    let y = g.op("Add", [&projected, &residual]);
    g.output("y", &y);
    g
}

/// Two layers with a Relu between them, where two channels are forty times the others.
fn with_uneven_channels() -> GraphBuilder {
    const WIDTH: usize = 64;
    let size = |channel: usize| if channel % 32 == 5 { 40.0 } else { 1.0 };
    let noise = |at: usize| ((at as f32 * 12.9898).sin() * 43758.547).fract() / 8.0;
    let mut g = GraphBuilder::new(21);
    let x = g.input("x", &[1, 16, WIDTH]);
    let grow = (0..WIDTH * WIDTH).map(|at| noise(at) * size(at % WIDTH));
    let grow = g.constant(Tensor::from_f32(&[WIDTH, WIDTH], grow));
    let shrink = (0..WIDTH * WIDTH).map(|at| noise(at + 1) / size(at / WIDTH));
    let shrink = g.constant(Tensor::from_f32(&[WIDTH, WIDTH], shrink));
    let hidden = g.op("MatMul", [&x, &grow]);
    let hidden = g.op("Relu", [&hidden]);
    let y = g.op("MatMul", [&hidden, &shrink]);
    g.output("y", &y);
    g
}

fn builds(json: &Value) -> &[Value] {
    json["precision_search"]["builds"].as_array().unwrap()
}

fn chosen(json: &Value) -> &Value {
    let chosen: Vec<_> = builds(json)
        .iter()
        .filter(|build| build["rejected"].is_null())
        .collect();
    assert_eq!(chosen.len(), 1, "{json}");
    chosen[0]
}

#[test]
fn the_fastest_build_that_passes_serves_both_chips_and_its_encodings_repeat_it() {
    let folder = with_samples(&tower(), 40);
    let command = format!("{AUTO} --soc SM8650,QCS6490 --metric cosine=0.9995 --report page.html");
    let json = folder.hexlift(&command).ok().json();
    assert_eq!(json["precision_search"]["calibration_samples"], 10);
    assert_eq!(json["verification"]["metrics"][0]["samples"], 30);
    let time = |build: &Value| build["estimated_us"].as_u64().unwrap();
    let mut faster = builds(&json).iter().filter(|build| time(build) < time(chosen(&json)));
    assert!(
        faster.all(|build| build["rejected"].as_str().unwrap().contains("limit")),
        "{json}"
    );
    assert!(
        String::from_utf8(folder.read("page.html"))
            .unwrap()
            .contains("Time against accuracy")
    );

    for output in json["outputs"].as_array().unwrap() {
        let [path, soc, encodings] =
            [&output["path"], &output["soc"], &output["encodings"][0]].map(|text| text.as_str().unwrap());
        let again = format!("compile model.onnx --soc {soc} --encodings {encodings} -o again.bin --no-verify");
        folder.hexlift(&again).ok();
        assert!(folder.read("again.bin") == folder.read(path), "{soc}");
        folder
            .hexlift(&format!(
                "verify {path} --against model.onnx --input test --metric cosine=0.9995"
            ))
            .ok();
    }
}

#[test]
fn a_loose_limit_gets_fewer_bits_and_a_strict_one_more_than_w8a16_has() {
    let folder = with_samples(&tower(), 24);
    let precision = |metric: &str| {
        let json = folder
            .hexlift(&format!("{AUTO} --soc SM8650 --metric {metric}"))
            .ok()
            .json();
        json["outputs"][0]["precision"].as_str().unwrap().to_owned()
    };
    let loose = precision("cosine=0.9");
    assert!(loose.contains("a8") && !loose.contains("w16"), "{loose}");
    let strict = precision("cosine=0.999997");
    assert!(strict.contains("w16a16") || strict.contains("fp16"), "{strict}");
}

#[test]
fn a_layer_keeps_the_precision_that_it_was_given() {
    let folder = with_samples(&tower(), 24);
    // Only fp16 for all layers would reach this limit.
    let flags = "--soc SM8650 --metric cosine=0.999997 --layer-precision conv1=w8a8";
    let outcome = folder.hexlift(&format!("{AUTO} {flags}"));
    let finding = outcome.fails(1, "verification-failed");
    assert!(finding.to_string().contains("out of reach"), "{finding}");
}

#[test]
fn a_model_that_needs_the_cpu_takes_a_precision_for_a_layer_of_one_partition() {
    let mut g = Seeded::new(0);
    let (x, weights) = (g.input("x", &[16, 4, 4]), g.random(&[4, 4]));
    let product = g.node("MatMul", [&x, &weights]).named("before").finish();
    let determinants = g.op("Det", [&product]);
    let (row, weights) = (g.reshape(&determinants, &[1, 16]), g.random(&[16, 16]));
    let y = g.op("MatMul", [&row, &weights]);
    g.output("y", &y);
    let flags = "--soc SM8650 --metric cosine=0.9 --allow-cpu -o npu.onnx --layer-precision before=w8a16";
    let json = with_samples(&g, 24).hexlift(&format!("{AUTO} {flags}")).ok().json();
    assert_eq!(json["outputs"][0]["graphs"].as_array().unwrap().len(), 2);
    let precision = json["outputs"][0]["precision"].as_str().unwrap();
    assert!(precision.contains("w8a8") && precision.contains("w8a16"), "{json}");
}

#[test]
fn smoothing_reaches_what_8_bit_weights_alone_miss_and_is_repeated() {
    let folder = with_samples(&with_outliers(), 24);
    let json = folder
        .hexlift(&format!("{AUTO} --soc QCS6490 --metric cosine=0.9996"))
        .ok()
        .json();
    assert!(
        chosen(&json)["precision"].as_str().unwrap().ends_with("smoothed"),
        "{json}"
    );
    let again = "compile model.onnx --soc QCS6490 --encodings model.bin.encodings -o again.bin --input test --json";
    assert!(folder.hexlift(again).ok().snr_db() > 35.0);
    assert!(folder.read("again.bin") == folder.read("model.bin"));

    folder.write("model.onnx", tower().to_bytes());
    folder
        .hexlift("compile model.onnx --soc QCS6490 --encodings model.bin.encodings --json")
        .fails(2, "encodings-mismatch");
}

#[test]
fn an_equalized_build_is_made_as_it_was_weighed_and_is_repeated() {
    let folder = with_samples(&with_uneven_channels(), 24);
    let command = format!("{AUTO} --soc QCS6490 --metric cosine=0.9999 --rounding gptq");
    let json = folder.hexlift(&command).ok().json();
    assert!(
        chosen(&json)["precision"].as_str().unwrap().ends_with("equalized"),
        "{json}"
    );
    let again = "compile model.onnx --soc QCS6490 --encodings model.bin.encodings -o again.bin --no-verify";
    folder.hexlift(again).ok();
    assert!(folder.read("again.bin") == folder.read("model.bin"));
}

#[test]
fn bad_input_gets_a_message_and_leaves_the_earlier_output() {
    let folder = with_samples(&tower(), 12);
    folder.hexlift("compile model.onnx --soc SM8650 --no-verify").ok();
    let earlier = folder.read("model.bin");
    for (flags, status, code, words) in [
        ("--metric cosine=0.9999999", 1, "verification-failed", "out of reach"),
        ("--metric top1", 2, "too-few-samples", "too few"),
        ("--metric boxes", 2, "metric-mismatch", "boxes"),
        ("--target-snr 20", 2, "usage", "--target-snr"),
        ("--quantized-io", 2, "usage", "--encodings"),
    ] {
        let outcome = folder.hexlift(&format!("{AUTO} --soc QCS6490 {flags}"));
        let finding = outcome.fails(status, code);
        assert!(finding.to_string().contains(words), "{finding}");
    }
    folder
        .hexlift("compile model.onnx --soc SM8650 --precision auto --json")
        .fails(2, "calibration-missing");
    folder
        .hexlift("compile model.onnx --soc SM8650 --auto-budget 1m --json")
        .fails(2, "usage");
    assert!(folder.read("model.bin") == earlier);
}

#[test]
fn a_spent_budget_still_gives_a_build_that_passes() {
    let folder = with_samples(&tower(), 24);
    let outcome = folder
        .hexlift(&format!("{AUTO} --soc SM8650 --metric cosine --auto-budget 0.001"))
        .ok();
    assert!(outcome.codes().contains(&"note tuning".to_owned()), "{outcome}");
    assert_eq!(outcome.json()["outputs"][0]["precision"], "w8a16");
}
