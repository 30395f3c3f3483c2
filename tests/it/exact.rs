//! The exact forms, by flag and as the fallback after a failed verification.

use serde_json::json;

use crate::{models::Seeded, support::Folder};

/// Each function by itself, and with `amplified` the shallow dip of Gelu, where its error is large.
fn model(amplified: bool) -> Seeded {
    let mut g = Seeded::new(0);
    let (x, weights) = (g.live(&[32, 64]), g.random(&[64, 64]));
    let sums = g.op("MatMul", [&x, &weights]);
    for (name, op) in [("gelu", "Gelu"), ("sigmoid", "Sigmoid"), ("softmax", "Softmax")] {
        let y = g.op(op, [&sums]);
        g.output(name, &y);
    }
    let y = g.node("Gelu", [&sums]).attr("approximate", "tanh").finish();
    g.output("gelu_tanh", &y);
    if amplified {
        let (y, top) = (g.op("Gelu", [&x]), g.scalar(0.0));
        let dip = g.op("Min", [&y, &top]);
        g.output("dip", &dip);
    }
    g
}

#[test]
fn each_exact_form_is_closer() {
    let folder = Folder::with_model(&model(false));
    let [fast, exact] = ["none", "ALL"].map(|forms| {
        folder
            .hexlift(&format!("compile model.onnx --soc SM8650 --exact {forms} --json"))
            .ok()
            .json()
    });
    assert_eq!(
        (&fast["exact"], &exact["exact"]),
        (&json!([]), &json!(["sigmoid", "gelu", "softmax"]))
    );
    for output in 0..4 {
        let [before, after] =
            [&fast, &exact].map(|it| it["verification"]["outputs"][output]["snr_db"].as_f64().unwrap());
        assert!(after > before + 3.0, "output {output}: {before} dB, then {after}");
    }
    // The debug build has to be built with the same forms.
    let layers = folder
        .hexlift("verify model.bin --against model.onnx --layers --json")
        .ok()
        .json();
    let sigmoid = layers["verification"]["layers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["op_type"] == "Sigmoid");
    assert!(sigmoid.unwrap()["own_snr_db"].as_f64().unwrap() > 60.0, "{layers}");
}

#[test]
fn a_failed_verification_takes_only_the_form_that_it_needs() {
    let folder = Folder::with_model(&model(true));
    let compile = |flags: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc SM8650 --tolerance 0.5 --json {flags}"
        ))
    };
    compile("--exact none").fails(1, "verification-failed");
    let with_fallback = compile("").ok();
    assert_eq!(
        (with_fallback.json()["exact"].clone(), with_fallback.codes()),
        (json!(["gelu"]), vec!["note exact-forms-used".to_owned()])
    );
    assert_eq!(with_fallback.stderr.matches("Running the model on the CPU").count(), 1);
    assert!(
        with_fallback.json()["findings"][0]["message"]
            .to_string()
            .contains("µs"),
        "{with_fallback}"
    );
    assert_eq!(
        compile("--exact gelu").ok().json()["outputs"],
        with_fallback.json()["outputs"]
    );
    assert_eq!(folder.list(""), ["model.bin", "model.bin.manifest.json", "model.onnx"]);
}

#[test]
fn forms_that_do_not_apply_are_a_usage_error() {
    let folder = crate::models::with_data(&model(false));
    for flags in ["--exact relu", "--exact gelu --precision w8a16 --calibration data"] {
        folder
            .hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"))
            .fails(2, "usage");
    }
}
