//! The exact forms, by flag and as the fallback after a failed verification.

use serde_json::{Value, json};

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

/// A detector in small: three residual layers with SiLU, and the node `Sigmoid_14`, whose scores are all low.
fn detector() -> Seeded {
    let mut g = Seeded::new(0);
    let mut features = g.live(&[64, 64]);
    for _ in 0..3 {
        let weights = g.random(&[64, 64]);
        let products = g.op("MatMul", [&features, &weights]);
        let sums = g.op("Add", [&features, &products]);
        let gate = g.op("Sigmoid", [&sums]);
        features = g.op("Mul", [&sums, &gate]);
    }
    let bounded = g.op("Tanh", [&features]);
    let shift = g.scalar(4.5);
    let logits = g.op("Sub", [&bounded, &shift]);
    let scores = g.op("Sigmoid", [&logits]);
    g.output("scores", &scores);
    g
}

fn manifest(folder: &Folder) -> Value {
    serde_json::from_slice(&folder.read("model.bin.manifest.json")).unwrap()
}

fn write_choices(folder: &Folder, exact_layers: &Value) {
    let choices = json!({"hexlift_choices_version": 1, "exact_layers": exact_layers});
    folder.write("layers.json", choices.to_string());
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
            [&fast, &exact].map(|report| report["verification"]["outputs"][output]["snr_db"].as_f64().unwrap());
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
        .find(|layer| layer["op_type"] == "Sigmoid");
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
        folder.list(""),
        [
            "model.bin",
            "model.bin.choices.json",
            "model.bin.manifest.json",
            "model.onnx"
        ]
    );

    let repeated = compile("--choices model.bin.choices.json").ok();
    assert_eq!(repeated.json()["outputs"], with_fallback.json()["outputs"]);
    assert_eq!(repeated.json()["exact"], json!(["gelu"]));
    assert!(repeated.codes().is_empty(), "{repeated}");
}

#[test]
fn only_the_layer_that_needs_a_form_gets_it() {
    let folder = Folder::with_model(&detector());
    let compile = |flags: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc QCS9100 --tolerance 1.2 --json {flags}"
        ))
    };
    let time = |report: &Value| report["outputs"][0]["estimated_us"].as_u64().unwrap();
    let searched = compile("").ok();
    let report = searched.json();
    assert_eq!(report["exact"], json!(["sigmoid"]), "{searched}");
    assert_eq!(report["rewrites"]["exact-sigmoid"], 1);
    assert_eq!(searched.stderr.matches("Verifying with").count(), 1, "{searched}");
    let note = report["findings"][0]["message"].to_string();
    assert!(note.contains("sigmoid in 1 of 4 layers (`Sigmoid_14`)"), "{note}");
    assert_eq!(
        manifest(&folder)["recipe"]["choices"]["exact_layers"],
        json!({"sigmoid": ["Sigmoid_14"]})
    );

    // The debug build is made from the manifest, and has the form in the same layer.
    let replayed = folder
        .hexlift("verify model.bin --against model.onnx --layers --json")
        .ok()
        .json();
    let layers = replayed["verification"]["layers"].as_array().unwrap();
    let scores = layers.iter().find(|layer| layer["node"] == "Sigmoid_14").unwrap();
    assert!(scores["own_snr_db"].as_f64().unwrap() > 39.0, "{replayed}");

    // The search adds to the layers of a file, and the flag replaces them with all.
    write_choices(&folder, &json!({"sigmoid": ["Sigmoid_2"]}));
    assert_eq!(
        compile("--choices layers.json").ok().json()["rewrites"]["exact-sigmoid"],
        2
    );
    let everywhere = compile("--choices layers.json --exact sigmoid").ok().json();
    assert_eq!(everywhere["rewrites"]["exact-sigmoid"], 4);
    assert!(time(&report) < time(&everywhere), "{report} {everywhere}");

    for wrong in [json!({"sigmoid": ["Mul_3"]}), json!({"gelu": ["Sigmoid_2"]})] {
        write_choices(&folder, &wrong);
        compile("--choices layers.json --no-verify").fails(2, "choices-unreadable");
    }
}

#[test]
fn silu_after_a_convolution_takes_the_cheaper_form() {
    let mut g = Seeded::new(0);
    let image = g.live(&[1, 32, 32, 32]);
    let weights = g.random(&[32, 32, 1, 1]);
    let sums = g.op("Conv", [&image, &weights]);
    let gate = g.op("Sigmoid", [&sums]);
    let silu = g.op("Mul", [&gate, &sums]);
    // The table's error is large beside the dip.
    let top = g.scalar(0.0);
    let dip = g.op("Min", [&silu, &top]);
    g.output("dip", &dip);
    let folder = Folder::with_model(&g);
    let compile = |flags: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc QCS9100 --tolerance 1.5 --json {flags}"
        ))
    };
    compile("--exact none").fails(1, "verification-failed");
    let searched = compile("").ok().json();
    assert_eq!(searched["exact"], json!(["silu"]));
    assert_eq!(
        manifest(&folder)["recipe"]["choices"]["exact_layers"],
        json!({"silu": ["Sigmoid_1"]})
    );

    let [silu, sigmoid, both] = ["silu", "sigmoid", "silu,sigmoid"]
        .map(|forms| compile(&format!("--exact {forms}")).ok().json()["outputs"][0].clone());
    assert_eq!(silu["sha256"], searched["outputs"][0]["sha256"]);
    assert_eq!(both["sha256"], sigmoid["sha256"]);
    assert!(silu["estimated_us"].as_u64().unwrap() < sigmoid["estimated_us"].as_u64().unwrap());
    assert_eq!(silu["uncosted_ops"], 0);
}

#[test]
fn a_softmax_keeps_its_name_in_an_attention_that_is_split() {
    let mut g = Seeded::new(0);
    let [queries, keys, values] = [[1, 2, 16, 8], [1, 2, 8, 16], [1, 2, 16, 8]].map(|shape| g.live(&shape));
    let scores = g.op("MatMul", [&queries, &keys]);
    let weights = g.op("Softmax", [&scores]);
    let mixed = g.op("MatMul", [&weights, &values]);
    g.output("y", &mixed);
    let folder = Folder::with_model(&g);
    let choices = json!({
        "hexlift_choices_version": 1,
        "rewrites": {"split-heads": true},
        "exact_layers": {"softmax": ["Softmax_1"]},
    });
    folder.write("layers.json", choices.to_string());
    let report = folder
        .hexlift("compile model.onnx --soc SM8650 --choices layers.json --json")
        .ok()
        .json();
    assert_eq!(report["rewrites"]["exact-softmax"], 1);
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
