//! `--tune` and `--choices`.

use hexlift_onnx::GraphBuilder;

use crate::{models::with_data, support::Folder};

/// Many narrow groups, which are faster as one dense convolution and read hardly more weights as that.
fn grouped() -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let (x, kernel) = (g.input("x", &[1, 48, 112, 112]), g.random(&[48, 8, 3, 3]));
    let y = g.node("Conv", [&x, &kernel]).attr("group", 6).attr("strides", [2, 2]).attr("pads", [1, 1, 1, 1]).finish();
    g.output("y", &y);
    g
}

#[test]
fn the_winner_is_verified_and_its_choices_repeat_the_build() {
    let folder = Folder::with_model(&grouped());
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc QCS9100 --json {flags}")).ok().json();
    let (plain, tuned) = (compile("--no-verify"), compile("--tune -o tuned.bin"));
    let time = |result: &serde_json::Value| result["outputs"][0]["estimated_us"].as_u64().unwrap();
    assert!(time(&tuned) < time(&plain), "{tuned:#}");
    assert_eq!([&tuned["tuning"]["baseline_us"], &tuned["tuning"]["best_us"]], [time(&plain), time(&tuned)]);
    assert_eq!((&tuned["verification"]["passed"], &tuned["findings"]), (&true.into(), &serde_json::json!([])));

    compile("--no-verify --choices tuned.bin.choices.json -o again.bin");
    assert!(folder.read("again.bin") == folder.read("tuned.bin"));
    folder.hexlift("verify tuned.bin --against model.onnx --layers").ok();
}

#[test]
fn it_says_who_stood_in_and_what_the_budget_left() {
    let folder = Folder::with_model(&grouped());
    let tuned = folder.hexlift("compile model.onnx --soc SM8650 --tune --tune-budget 0 --no-verify").ok();
    assert!(
        tuned.stderr.contains("QCS9100 stood in for SM8650") && tuned.stderr.contains("2 change(s) untried"),
        "{tuned}"
    );
    assert!(tuned.stdout.contains("simulated on QCS9100: the defaults"), "{tuned}");
}

#[test]
fn a_request_that_cannot_work_is_refused_before_the_search() {
    let refused = Folder::with_model(&grouped()).hexlift("compile model.onnx --soc QCS6490 --tune --json");
    refused.fails(1, "fp16-unsupported");
    assert!(!refused.stderr.contains("Tuning"), "{refused}");
}

#[test]
fn an_sdk_that_simulates_nothing_cannot_tune() {
    Folder::with_model(&grouped())
        .hexlift("compile model.onnx --soc SM8650 --tune --sdk 2.47 --json")
        .fails(1, "tuning");
}

#[test]
fn saved_encodings_carry_their_choices() {
    let folder = with_data(&grouped());
    let choices = |on| format!(r#"{{"hexlift_choices_version": 1, "rewrites": {{"ungroup-conv": {on}}}}}"#);
    folder.write("on.json", choices(true));
    folder.write("off.json", choices(false));
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc QCS6490 --no-verify --json {flags}"));
    assert_eq!(
        compile("--precision w8a8 --calibration data --choices on.json").ok().json()["rewrites"]["ungroup-conv"],
        1
    );
    compile("--encodings model.bin.encodings -o again.bin").ok();
    assert!(folder.read("again.bin") == folder.read("model.bin"));
    compile("--encodings model.bin.encodings --choices off.json").fails(2, "usage");
    let tuned = compile("--encodings model.bin.encodings --tune -o again.bin").ok().json();
    assert_eq!(tuned["tuning"]["trials"].as_array().unwrap().len(), 1, "{tuned:#}");
    compile("--choices model.bin.encodings").fails(2, "choices-unreadable");
}
