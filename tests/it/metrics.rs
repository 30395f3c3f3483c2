//! `--metric` and `--labels`.

use hexlift::{CompileOptions, DType, Data, MetricFunction, Soc, TaskMetric, Tensor};
use hexlift_onnx::GraphBuilder;
use serde_json::{Value, json};

use crate::{
    models::Seeded,
    support::{Folder, named, session},
};

const CLASSES: usize = 12;

fn metric(report: &Value) -> &Value {
    &report["verification"]["metrics"][0]
}

/// The top class is that of the largest input. A level that is added and taken away again fills an inner tensor's range.
fn classifier(level: f32) -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", &[1, CLASSES]);
    let identity = (0..CLASSES * CLASSES).map(|at| f32::from(at % (CLASSES + 1) == 0));
    let weights = g.constant(Tensor::from_f32(&[CLASSES, CLASSES], identity));
    let bias = g.constant(Tensor::from_f32(&[CLASSES], [-level; CLASSES]));
    let level = g.scalar(level);
    let raised = g.op("Add", [&x, &level]);
    let inner = g.op("LeakyRelu", [&raised]);
    let logits = g.op("Gemm", [&inner, &weights, &bias]);
    g.output("logits", &logits);
    g
}

/// Sample `index` is of the class `index % CLASSES`.
fn sample(index: usize) -> Tensor {
    let input = |class: usize| {
        if class == index % CLASSES {
            2.0
        } else {
            0.2 * ((index + 7 * class) as f32).sin()
        }
    };
    Tensor::from_f32(&[1, CLASSES], (0..CLASSES).map(input))
}

fn with_samples(model: &GraphBuilder, count: usize) -> Folder {
    let folder = Folder::with_model(model);
    for index in 0..count {
        folder.write_npz(&format!("data/{index:03}.npz"), &[("x", sample(index))]);
    }
    folder
}

/// Every fourth is wrong.
fn labels(count: usize) -> String {
    (0..count)
        .map(|index| format!("{}\n", (index + usize::from(index % 4 == 0)) % CLASSES))
        .collect()
}

#[test]
fn a_named_metric_decides_in_place_of_decibels() {
    // Eight bits leave a step of over 1, which keeps the top class and nothing else.
    let folder = with_samples(&classifier(350.0), 200);
    folder.write("labels.txt", labels(200));
    let compile = |flags: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc SM8650 --precision w8a8 --calibration data {flags}"
        ))
    };
    let unasked = compile("--json");
    assert!(
        unasked.fails(1, "verification-failed")["fix"]
            .to_string()
            .contains("--metric top1"),
        "{unasked}"
    );
    let plain = metric(&unasked.json()).clone();
    assert_eq!(
        (&plain["name"], &plain["limit"], &plain["samples"]),
        (&json!("top1"), &Value::Null, &json!(16))
    );

    let held_out = compile("--metric top1 --labels labels.txt --report page.html --json").ok();
    assert_eq!(held_out.codes(), ["warning metric-uncertain"]);
    let report = held_out.json();
    let score = metric(&report);
    for (key, value) in [
        ("name", json!("top1")),
        ("output", json!("logits")),
        ("value", json!(1.0)),
        ("limit", json!(0.97)),
        ("samples", json!(40)),
        ("passed", json!(true)),
        ("scored_on", json!("simulation")),
        ("accuracy", json!({"before": 0.75, "after": 0.75})),
    ] {
        assert_eq!(score[key], value, "{key}");
    }
    assert_eq!(score["confirmation"]["samples"], 16);
    assert_eq!(report["verification"]["outputs"][0]["decides"], false);
    assert_eq!(report["verification"]["plan"][0]["passed"], true);
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    assert!(
        page.contains("40 samples in the CPU simulation; 95% interval"),
        "{page}"
    );

    let verify = |flags: &str| folder.hexlift(&format!("verify model.bin --against model.onnx --input data {flags}"));
    insta::assert_snapshot!(verify("--metric top1 --labels labels.txt -q").ok());
    verify("--metric top1 --min-snr 40 --json").fails(1, "verification-failed");
    verify("--metric psnr=90 --json").fails(1, "verification-failed");

    // With no plan to simulate, the emulator runs them all.
    folder.remove("model.bin.manifest.json");
    let foreign = verify("--metric top1 --json").ok().json();
    assert_eq!(
        (&metric(&foreign)["scored_on"], &metric(&foreign)["samples"]),
        (&json!("emulator"), &json!(200))
    );
}

#[test]
fn bad_input_leaves_the_earlier_output() {
    let folder = with_samples(&classifier(0.0), 12);
    folder.hexlift("compile model.onnx --soc SM8650 --no-verify").ok();
    folder.write("short.txt", labels(11));
    folder.write("labels.txt", labels(12));
    folder.write("names.txt", "cat\n".repeat(12));
    folder.write_npz(
        "large.npz",
        &[("y", Tensor::from_integers(DType::Int32, &[12], 1..=12))],
    );
    let before = (folder.list(""), folder.read("model.bin"));
    for (flags, code, words) in [
        (
            "--input data --metric boxes",
            "metric-mismatch",
            "does not fit `logits` [1, 12]",
        ),
        ("--input data --metric y:top1", "metric-mismatch", "no output"),
        ("--input data --metric top1=97", "usage", "from 0 to 1"),
        (
            "--input data --metric top1 --labels short.txt",
            "labels-mismatch",
            "11 label(s), for 12 sample(s)",
        ),
        ("--input data --labels names.txt", "labels-mismatch", "line 1 has `cat`"),
        (
            "--input data --labels large.npz",
            "labels-mismatch",
            "the model has 12 classes",
        ),
        (
            "--input data --metric cosine --labels labels.txt",
            "labels-mismatch",
            "no metric compares",
        ),
        ("--labels labels.txt", "labels-mismatch", "generated"),
        ("--input data/000.npz --metric top1", "too-few-samples", "at least 10"),
        ("--metric top1", "too-few-samples", "at least 10"),
        (
            "--precision w8a8 --calibration data --metric top1",
            "too-few-samples",
            "6 sample(s)",
        ),
    ] {
        let finding = folder
            .hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"))
            .fails(2, code);
        assert!(
            finding["message"].as_str().unwrap().contains(words),
            "{flags}: {finding}"
        );
        assert!((folder.list(""), folder.read("model.bin")) == before, "{flags}");
    }
}

/// 32 boxes in a row, whose scores are a layer of the input times `gain`. NonMaxSuppression keeps the confident ones.
fn detector(gain: f32) -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.input("x", &[1, CLASSES]);
    let [weights, shifts] = [32, 128].map(|width| g.random(&[CLASSES, width]));
    let logits = g.op("MatMul", [&x, &weights]);
    let probabilities = g.op("Sigmoid", [&logits]);
    let scores = g.with("Mul", &probabilities, gain);
    let corners = (0..32).flat_map(|at| [0.0, 0.0, 40.0, 40.0].map(|corner| corner + 50.0 * at as f32));
    let anchors = g.constant(Tensor::from_f32(&[1, 128], corners));
    let offsets = g.op("MatMul", [&x, &shifts]);
    let boxes = g.op("Add", [&offsets, &anchors]);

    let [all_boxes, all_scores] = [g.reshape(&boxes, &[1, 32, 4]), g.reshape(&scores, &[1, 1, 32])];
    let [most, overlap, least] = [g.ints(&[20]), g.scalar(0.5), g.scalar(0.25)];
    let selected = g.op("NonMaxSuppression", [&all_boxes, &all_scores, &most, &overlap, &least]);
    let column = g.constant(Tensor::scalar(DType::Int64, 2.0));
    let rows = g.node("Gather", [&selected, &column]).attr("axis", 1).finish();
    for (name, all, shape) in [("boxes", &boxes, &[32, 4][..]), ("scores", &scores, &[32])] {
        let table = g.reshape(all, shape);
        let kept = g.op("Gather", [&table, &rows]);
        g.output(name, &kept);
    }
    g
}

#[test]
fn detections_after_nms_on_the_cpu_pass_unless_their_scores_are_spoiled() {
    let folder = with_samples(&detector(1.0), 24);
    folder.write("spoiled.onnx", detector(0.6).to_bytes());
    let flags = "--precision w8a16 --calibration data --input data --allow-cpu -o npu.onnx --metric boxes";
    let report = folder
        .hexlift(&format!("compile model.onnx --soc SM8650 {flags} --json"))
        .ok()
        .json();
    let score = metric(&report);
    assert_eq!(
        (&score["scored_on"], &score["outputs"]),
        (&json!("simulation"), &json!(["boxes", "scores"]))
    );
    assert!(score["value"].as_f64().unwrap() > 0.98, "{score}");
    assert!(score["confirmation"]["value"].as_f64().unwrap() > 0.98, "{score}");

    let verify = |model| {
        folder.hexlift(&format!(
            "verify npu.onnx --against {model} --input data --metric boxes --json"
        ))
    };
    let verified = verify("model.onnx").ok().json();
    assert_eq!(metric(&verified)["value"], score["value"]);
    assert_eq!(metric(&verified)["scored_on"], "simulation");
    assert_eq!(verified["verification"]["plan"], report["verification"]["plan"]);
    let spoiled = verify("spoiled.onnx");
    spoiled.fails(1, "verification-failed");
    assert!(metric(&spoiled.json())["value"].as_f64().unwrap() < 0.1, "{spoiled}");
}

/// Eight tokens attend to each other, and then pass through Gelu. The states of the last two lie in its shallow dip,
/// where its error is large, and are magnified.
fn encoder() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.input("x", &[1, 8, 64]);
    let mask = g.typed_input("attention_mask", DType::Int64, &[1, 8]);
    let keys = g.node("Transpose", [&x]).attr("perm", [0, 2, 1]).finish();
    let products = g.op("MatMul", [&x, &keys]);
    let flags = g.cast(&mask, DType::Float32);
    let hidden = g.with("Sub", &flags, 1.0);
    let bias = g.with("Mul", &hidden, 10_000.0);
    let small = g.with("Mul", &products, 0.01);
    let scores = g.op("Add", [&small, &bias]);
    let weights = g.op("Softmax", [&scores]);
    let mixed = g.op("MatMul", [&weights, &x]);
    let slight = g.with("Mul", &mixed, 0.01);
    let sums = g.op("Add", [&x, &slight]);
    let activations = g.op("Gelu", [&sums]);
    let states = g.node("LpNormalization", [&activations]).finish();
    g.output("states", &states);
    g
}

#[test]
fn an_error_at_a_padded_position_takes_no_exact_form() {
    let folder = Folder::with_model(&encoder());
    let feature = |at: usize| {
        if at < 6 * 64 {
            2.0 * (at as f32).sin()
        } else {
            -2.6 + 0.4 * (at as f32).sin()
        }
    };
    let compile = |tokens: usize, flags: &str| {
        let mask = Tensor::from_integers(DType::Int64, &[1, 8], (0..8).map(|at| i64::from(at < tokens)));
        let x = Tensor::from_f32(&[1, 8, 64], (0..512).map(feature));
        folder.write_npz("x.npz", &[("x", x), ("attention_mask", mask)]);
        let outcome = folder.hexlift(&format!("compile model.onnx --soc SM8650 --input x.npz --json {flags}"));
        outcome.ok().json()["exact"].clone()
    };
    assert_eq!(compile(8, ""), json!(["gelu"]));
    assert_eq!(compile(6, ""), json!([]));
    assert_eq!(compile(8, "--metric cosine=0.9"), json!([]));
    assert_eq!(compile(8, "--metric cosine=0.9999"), json!(["gelu"]));
    assert_eq!(compile(6, "--metric cosine=0.9999"), json!([]));
}

#[test]
fn a_function_can_be_the_metric() {
    let folder = Folder::with_model(&classifier(0.0));
    let function = MetricFunction::new("top", |sample| Ok(sample.actual[0].1.largest_magnitude().into()));
    for (limit, passes) in [(1.9, true), (2.1, false)] {
        let mut options = CompileOptions::new(folder.path("model.onnx"), Soc::find("SM8650").unwrap());
        options.output = Some(folder.path("model.bin"));
        options.data = vec![Data::Samples(
            (0..20).map(|index| named(&[("x", sample(index))])).collect(),
        )];
        options.metrics = vec![TaskMetric::custom(function.clone(), limit)];
        let compiled = session().compile(&options).unwrap();
        assert_eq!(compiled.passed(), passes);
        let check = &compiled.verification.unwrap().metrics[0];
        assert_eq!((check.name.as_str(), check.samples, check.value), ("top", 20, 2.0));
    }
}
