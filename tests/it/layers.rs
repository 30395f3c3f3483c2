//! `verify --layers`.

use hexlift_onnx::GraphBuilder;
use serde_json::Value;

use crate::{
    models::{tower, with_data},
    support::Folder,
};

const VERIFY: &str = "verify model.bin --against model.onnx --layers --input data --json";

fn layers(folder: &Folder) -> Vec<Value> {
    let outcome = folder.hexlift(VERIFY);
    outcome.json()["verification"]["layers"]
        .as_array()
        .unwrap_or_else(|| panic!("{outcome}"))
        .clone()
}

#[test]
fn a_sound_model_shows_its_layers_under_their_names_with_no_drift() {
    let folder = with_data(&tower());
    for (flags, least) in [("", 55.0), ("--precision w8a8 --calibration data --equalize", 25.0)] {
        folder.hexlift(&format!("compile model.onnx --soc SM8650 {flags}")).ok();
        let layers = layers(&folder);
        let names: Vec<_> = layers
            .iter()
            .map(|it| format!("{} {}", it["node"].as_str().unwrap(), it["name"].as_str().unwrap()))
            .collect();
        assert_eq!(
            names,
            [
                "image image",
                "conv0 act0",
                "conv1 act1",
                "conv2 act2",
                "conv3 act3",
                "head head_out"
            ]
        );
        assert!(
            layers
                .iter()
                .all(|it| it["drift"].is_null() && it["snr_db"].as_f64().unwrap() > least),
            "{layers:?}"
        );
    }
    // The encodings of the last build lie beside this one, and are not its own.
    folder.hexlift("compile model.onnx --soc SM8650").ok();
    assert_eq!(layers(&folder)[1]["precision"], "fp16");
    folder.remove("model.bin.manifest.json");
    folder.hexlift(VERIFY).fails(2, "usage");
}

#[test]
fn a_sequence_that_is_padded_to_whole_tiles_keeps_its_names() {
    let mut g = GraphBuilder::new(21);
    let mut x = g.input("x", &[1, 50, 192]);
    for layer in 0..3 {
        let weights = g.random_between(&[192, 192], -0.1, 0.1);
        let product = g.op("MatMul", [&x, &weights]);
        x = format!("act{layer}");
        g.node("Relu", [&product]).finish_as(&[&x]);
    }
    g.output("y", &x);
    let folder = with_data(&g);
    let flags = "--precision w8a8 --calibration data --layer-precision act1=w8a16 --json";
    let outcome = folder.hexlift(&format!("compile model.onnx --soc SM8650 {flags}")).ok();
    assert!(
        String::from_utf8(folder.read("model.bin.encodings"))
            .unwrap()
            .contains("pad-rows"),
        "{outcome}"
    );
    let layers = layers(&folder);
    let names: Vec<_> = layers.iter().map(|it| it["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["x", "act0", "act1", "act2"]);
    assert!(
        layers.iter().all(|it| it["snr_db"].as_f64().unwrap() > 25.0),
        "{layers:?}"
    );
}

#[test]
fn a_planted_encoding_is_named_with_its_cause() {
    let folder = with_data(&tower());
    folder
        .hexlift("compile model.onnx --soc QCS6490 --precision w8a8 --calibration data")
        .ok();
    let sound: Value = serde_json::from_slice(&folder.read("model.bin.encodings")).unwrap();
    let faults = [
        ("act1", 0.05, "conv1", "clipping"),
        ("act2", 200.0, "conv2", "coarse_scale"),
        ("conv2_out", 150.0, "conv2", "coarse_weights"),
    ];
    for (name, factor, node, cause) in faults {
        let mut planted = sound.clone();
        let entries = if cause == "coarse_weights" {
            &mut planted["lock"]["weights"]
        } else {
            &mut planted["tensors"]
        };
        let entry = entries
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .find(|entry| entry["name"] == name)
            .unwrap();
        entry["encoding"]["scales"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|it| *it = (it.as_f64().unwrap() * factor).into());
        folder.write("planted.json", planted.to_string());

        let compile = folder
            .hexlift("compile model.onnx --soc QCS6490 --encodings planted.json --input data --min-snr 20 --json");
        assert!(
            compile.fails(1, "verification-failed")["fix"]
                .as_str()
                .unwrap()
                .contains("verify model.failed.bin --against model.onnx --layers")
        );
        let verify = folder.hexlift(&format!(
            "{} --min-snr 20",
            VERIFY.replace("model.bin", "model.failed.bin")
        ));
        assert_eq!(verify.fails(1, "layer-drift")["node"], node);
        let layers = verify.json()["verification"]["layers"].as_array().unwrap().clone();
        let drifting: Vec<_> = layers.iter().filter(|it| !it["drift"].is_null()).collect();
        assert_eq!(
            (&drifting[0]["node"], &drifting[0]["drift"]),
            (&node.into(), &cause.into()),
            "{name}"
        );
        // The next layer inherits the error, and adds little.
        let next = &layers[layers.iter().position(|it| it["node"] == node).unwrap() + 1];
        assert!(
            next["snr_db"].as_f64().unwrap() < 20.0 && next["own_snr_db"].as_f64().unwrap() > 25.0,
            "{name}: {next}"
        );
    }
    folder.write("model.bin.encodings", folder.read("model.failed.bin.encodings"));
    folder.hexlift(VERIFY).fails(1, "encodings-mismatch");
}

#[test]
fn an_overflow_in_fp16_is_traced_to_its_layer() {
    let mut g = GraphBuilder::new(21);
    let (x, gain) = (g.input("x", &[4, 16]), g.scalar(400.0));
    let large = g.op("Mul", [&x, &gain]);
    let squares = g.node("Mul", [&large, &large]).named("square").finish();
    let y = g.op("Sqrt", [&squares]);
    g.output("y", &y);
    let folder = with_data(&g);
    folder.hexlift("compile model.onnx --soc SM8650 --no-verify").ok();
    let finding = folder.hexlift(VERIFY).fails(1, "layer-drift");
    assert!(
        finding["node"] == "square" && finding["message"].as_str().unwrap().contains("fp16 overflow"),
        "{finding}"
    );
}

#[test]
fn what_the_npu_only_approximates_is_a_lowering_that_disagrees() {
    let mut g = GraphBuilder::new(21);
    let x = g.input("x", &[4, 64]);
    let y = g.node("Gelu", [&x]).named("gelu").finish();
    g.output("y", &y);
    let folder = with_data(&g);
    folder.hexlift("compile model.onnx --soc SM8650").ok();
    let outcome = folder.hexlift(&format!("{VERIFY} --min-layer-snr 70")).ok();
    assert_eq!(outcome.codes(), ["warning layer-drift"]);
    assert_eq!(outcome.json()["verification"]["layers"][1]["drift"], "lowering");
}
