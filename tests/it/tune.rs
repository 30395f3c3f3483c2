//! `--tune` and `--choices`.

use hexlift_onnx::GraphBuilder;

use crate::{models::with_data, support::Folder};

/// Many narrow groups, which are faster as one dense convolution and read hardly more weights as that.
fn grouped() -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let (x, kernel) = (g.input("x", &[1, 48, 112, 112]), g.random(&[48, 8, 3, 3]));
    let y = g
        .node("Conv", [&x, &kernel])
        .attr("group", 6)
        .attr("strides", [2, 2])
        .attr("pads", [1, 1, 1, 1])
        .finish();
    g.output("y", &y);
    g
}

#[test]
fn the_winner_is_verified_and_its_choices_repeat_the_build() {
    let folder = Folder::with_model(&grouped());
    let compile = |flags: &str| {
        folder
            .hexlift(&format!("compile model.onnx --soc QCS9100 --json {flags}"))
            .ok()
            .json()
    };
    let (plain, tuned) = (compile("--no-verify"), compile("--tune -o tuned.bin"));
    let time = |result: &serde_json::Value| result["outputs"][0]["estimated_us"].as_u64().unwrap();
    assert!(time(&tuned) < time(&plain), "{tuned:#}");
    assert_eq!(
        [&tuned["tuning"]["baseline_us"], &tuned["tuning"]["best_us"]],
        [time(&plain), time(&tuned)]
    );
    assert_eq!(
        (&tuned["verification"]["passed"], &tuned["findings"]),
        (&true.into(), &serde_json::json!([]))
    );

    compile("--no-verify --choices tuned.bin.choices.json -o again.bin");
    assert!(folder.read("again.bin") == folder.read("tuned.bin"));
    folder.hexlift("verify tuned.bin --against model.onnx --layers").ok();
}

#[test]
fn it_says_which_chip_was_timed_and_what_the_budget_left() {
    let folder = Folder::with_model(&grouped());
    let tuned = folder
        .hexlift("compile model.onnx --soc SM8650 --tune --tune-budget 0 --no-verify")
        .ok();
    assert!(
        tuned.stderr.contains("times on QCS9100, not on SM8650") && tuned.stderr.contains("2 change(s) untried"),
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
        compile("--precision w8a8 --calibration data --choices on.json")
            .ok()
            .json()["rewrites"]["ungroup-conv"],
        1
    );
    compile("--encodings model.bin.encodings -o again.bin").ok();
    assert!(folder.read("again.bin") == folder.read("model.bin"));
    // This choice changes no activation, so the saved ranges serve both ways.
    let other_way = compile("--encodings model.bin.encodings --choices off.json -o again.bin").ok();
    assert_eq!(
        (other_way.json()["rewrites"].get("ungroup-conv"), other_way.codes()),
        (None, vec![])
    );
    let tuned = compile("--encodings model.bin.encodings --tune -o again.bin")
        .ok()
        .json();
    let trials = tuned["tuning"]["trials"].as_array().unwrap();
    assert!(
        trials
            .iter()
            .any(|trial| trial["change"] == "ungroup-conv off" && trial["microseconds"].is_u64()),
        "{tuned:#}"
    );
    compile("--choices model.bin.encodings").fails(2, "choices-unreadable");
}

#[test]
fn a_quantized_model_is_calibrated_again_only_for_a_winner_that_differs() {
    let folder = with_data(&grouped());
    let compile = |flags: &str| {
        let quantized = "--soc QCS9100 --precision w8a8 --calibration data/0.npz --no-verify --json";
        folder.hexlift(&format!("compile model.onnx {quantized} {flags}")).ok()
    };
    let calibrations = |outcome: &crate::support::Outcome| outcome.stderr.matches("Calibrating on").count();
    assert_eq!(calibrations(&compile("--tune --tune-budget 0")), 1);

    let outcome = compile("--tune -o tuned.bin");
    let tuned = outcome.json();
    let tuning = &tuned["tuning"];
    let changed_the_graph = !tuning["choices"]["rewrites"].as_object().unwrap().is_empty();
    assert_eq!(calibrations(&outcome), 1 + usize::from(changed_the_graph), "{outcome}");
    // The estimates have the times of the builds that they stand for.
    assert_eq!(tuning["baseline_us"], compile("").json()["outputs"][0]["estimated_us"]);
    assert_eq!(tuning["best_us"], tuned["outputs"][0]["estimated_us"]);
    for trial in tuning["trials"].as_array().unwrap() {
        let [whole, compiler] = ["seconds", "compiler_seconds"].map(|key| trial[key].as_f64().unwrap());
        assert!(0.0 < compiler && compiler <= whole, "{trial}");
    }
    compile("--choices tuned.bin.choices.json -o again.bin");
    assert!(folder.read("again.bin") == folder.read("tuned.bin"));
}

#[test]
fn a_choice_that_saved_encodings_have_no_range_for_is_skipped() {
    let mut g = GraphBuilder::new(20);
    let (x, kernel) = (g.input("x", &[1, 8, 16, 16]), g.random(&[8, 8, 3, 3]));
    let y = g
        .node("Conv", [&x, &kernel])
        .attr("dilations", [3, 3])
        .attr("pads", [3; 4])
        .finish();
    g.output("y", &y);
    let folder = with_data(&g);
    folder.write(
        "split.json",
        r#"{"hexlift_choices_version": 1, "rewrites": {"split-dilated-conv": true}}"#,
    );
    let compile = |flags: &str| {
        folder
            .hexlift(&format!("compile model.onnx --soc QCS9100 --json {flags}"))
            .ok()
    };
    compile("--precision w8a8 --calibration data");

    let saved = "--encodings model.bin.encodings -o again.bin";
    assert_eq!(
        compile(&format!("{saved} --choices split.json")).codes(),
        ["warning calibration-missing"]
    );
    assert!(folder.read("again.bin") == folder.read("model.bin"));
    let tuned = compile(&format!("{saved} --tune")).json();
    let trials = tuned["tuning"]["trials"].as_array().unwrap();
    let skipped = trials
        .iter()
        .find(|trial| trial["change"] == "split-dilated-conv on")
        .unwrap();
    assert!(
        skipped["microseconds"].is_null() && tuned["findings"].to_string().contains("was skipped"),
        "{tuned:#}"
    );
    let with_data = compile(&format!("{saved} --choices split.json --calibration data"));
    assert_eq!(
        (&with_data.json()["rewrites"]["split-dilated-conv"], with_data.codes()),
        (&1.into(), vec![])
    );
}
