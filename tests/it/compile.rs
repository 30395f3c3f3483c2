//! `compile` and `inspect` on good models.

use hexlift::{DType, Soc};
use hexlift_artifact::FileDigest;
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::{
    models::{classifier, mixed_inputs, mixed_types},
    support::{Folder, assert_agrees, named},
};

#[test]
fn a_compile_says_what_it_did() {
    let outcome = Folder::with_model(&classifier())
        .hexlift("compile model.onnx --soc 8gen3")
        .ok();
    insta::with_settings!({filters => [(r"\d\.\d\d% of", "[error] of")]}, { assert_snapshot!(outcome) });
}

#[test]
fn json_has_the_keys_that_scripts_rely_on() {
    let folder = Folder::with_model(&classifier());
    let report = folder
        .hexlift("compile model.onnx --soc sm8650-ab --json --no-cache -o out.bin")
        .ok()
        .json();
    let output = &report["outputs"][0];
    let expected = [
        json!("out.bin"),
        json!("SM8650"),
        json!(folder.read("out.bin").len()),
        Value::Null,
    ];
    assert_eq!(
        ["path", "soc", "bytes", "estimated_us"].map(|key| output[key].clone()),
        expected
    );
    assert_eq!(
        (&report["verification"]["passed"], &report["findings"]),
        (&json!(true), &json!([]))
    );

    let report = folder
        .hexlift("compile model.onnx --soc QCS9100 --json --no-verify")
        .ok()
        .json();
    assert!(report["outputs"][0]["estimated_us"].as_u64().unwrap() > 0);
    assert_eq!(report.get("verification"), Some(&Value::Null));
    folder.hexlift("compile model.onnx --json").fails(2, "usage");
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let [first, second] = [(); 2].map(|()| Folder::with_binary(&classifier()));
    for name in ["model.bin", "model.bin.manifest.json"] {
        assert!(first.read(name) == second.read(name), "{name}");
    }
}

#[test]
fn the_manifest_says_where_the_artifact_came_from() {
    let folder = Folder::with_binary(&classifier());
    let manifest: Value = serde_json::from_slice(&folder.read("model.bin.manifest.json")).unwrap();
    let sha256 = |name| FileDigest::of_file(&folder.path(name)).unwrap().sha256;
    assert_eq!(manifest["artifact"]["sha256"], sha256("model.bin"));
    assert_eq!(manifest["graphs"][0]["source"]["sha256"], sha256("model.onnx"));
    assert_eq!(manifest["graphs"][0]["outputs"][0]["name"], "scores");
    assert_eq!(
        (&manifest["sdk"]["version"], &manifest["target"]["soc"]),
        (&json!("2.51.0"), &json!("SM8650"))
    );
}

#[test]
fn an_artifact_keeps_its_models_interface_with_or_without_a_manifest() {
    let folder = Folder::with_binary(&mixed_types());
    folder.write_npz("input.npz", &mixed_inputs());
    assert_agrees(&mixed_types(), "SM8650", Some(named(&mixed_inputs())));
    let outputs = folder.run("input.npz").remove(0);
    let types: Vec<_> = outputs
        .iter()
        .map(|(name, tensor)| format!("{name}: {}", tensor.ty()))
        .collect();
    let expected = [
        "y_moved: int64[1, 4]",
        "final_output_0: float32[1, 4, 3]",
        "dropped: bool[1, 4, 1]",
        "a_total: float32[]",
    ];
    assert_eq!(types, expected);
    assert_eq!(outputs[0].1.to_i64(), [103, -191, 70_000, 3]);

    folder.remove("model.bin.manifest.json");
    assert_eq!(folder.run("input.npz")[0][..3], outputs[..3]);
    folder
        .hexlift("verify model.bin --against model.onnx --input input.npz")
        .ok();
}

#[test]
fn unused_inputs_and_repeated_outputs_stay() {
    let mut g = GraphBuilder::new(20);
    let (_, x) = (
        g.typed_input("unused", DType::Int64, &[2]),
        g.typed_input("x", DType::Float16, &[2, 1, 2, 1, 2, 3]),
    );
    let (y, constant) = (g.op("Tanh", [&x]), g.random(&[3]));
    for (name, value) in [("y", &y), ("again", &y), ("echo", &x), ("constant", &constant)] {
        g.output(name, value);
    }
    assert_agrees(&g, "SM8650", None);
}

#[test]
fn inspect_shows_the_sdk_the_chip_and_the_tensors() {
    let folder = Folder::with_binary(&classifier());
    folder.remove("model.bin.manifest.json");
    assert_snapshot!(folder.hexlift("inspect model.bin -q").ok());
    let report = folder.hexlift("inspect model.bin --json").ok().json();
    let context = &report["contexts"][0];
    assert_eq!(
        ["sdk_version", "soc", "htp_arch"].map(|key| context[key].clone()),
        [json!("2.51.0"), json!("SM8650"), json!(75)]
    );
    assert_eq!(context["graphs"][0]["inputs"][0]["shape"], json!([1, 3, 8, 8]));
}

#[test]
fn each_chip_with_fp16_gets_its_architecture_and_its_whole_vtcm() {
    let folder = Folder::with_model(&classifier());
    for soc in Soc::all().iter().filter(|soc| soc.fp16) {
        folder
            .hexlift(&format!("compile model.onnx --no-verify --soc {}", soc.part))
            .ok();
        let context = crate::support::session()
            .inspect(&folder.path("model.bin"))
            .unwrap()
            .contexts
            .remove(0);
        assert_eq!(
            (context.soc.as_ref(), context.htp_arch),
            (Some(&soc.part), Some(soc.htp_arch))
        );
        let graph = &context.graphs[0];
        assert_eq!(graph.optimization_level, Some(3));
        assert!(
            soc.vtcm_mb.is_none_or(|size| graph.vtcm_bytes == Some(size << 20)),
            "{soc}: {graph:?}"
        );
    }
}

#[test]
fn a_failure_in_finalize_names_its_node() {
    let mut g = GraphBuilder::new(20);
    // A prime length cannot be folded.
    let (small, wide) = (g.input("small", &[1, 8]), g.input("wide", &[1, 3_000_017]));
    let (fine, too_wide) = (g.op("Tanh", [&small]), g.op("Tanh", [&wide]));
    g.output("fine", &fine);
    g.output("too_wide", &too_wide);
    let outcome = Folder::with_model(&g).hexlift("compile model.onnx --soc SM8650 --no-verify --json");
    assert_eq!(outcome.fails(1, "op-exceeds-tcm")["node"], "Tanh_1");
}

#[test]
fn verify_replays_the_recipe_in_the_manifest() {
    let mut g = GraphBuilder::new(20);
    let (x, weights) = (g.input("x", &[1, 3, 16, 16]), g.random(&[4, 3, 9, 9]));
    let y = g
        .node("Conv", [&x, &weights])
        .named("wide")
        .attr("pads", [4; 4])
        .finish();
    g.output("y", &y);
    let folder = crate::models::with_data(&g);
    let flags = "--soc SM8650 --precision w8a16 --calibration data --no-verify --disable-rule nine-by-nine";
    folder.hexlift(&format!("compile model.onnx {flags}")).ok();
    let manifest: Value = serde_json::from_slice(&folder.read("model.bin.manifest.json")).unwrap();
    let recipe = &manifest["recipe"];
    assert_eq!(
        (&recipe["disabled"], &recipe["quantize"]["precision"]),
        (&json!(["nine-by-nine"]), &json!("w8a16"))
    );
    // Only a debug build that lacks the workaround too has the fault.
    let verified = folder.hexlift("verify model.bin --against model.onnx --input data/0.npz --layers --json");
    assert_eq!(verified.fails(1, "compiler-fault")["node"], "wide");
}

#[test]
fn a_pass_can_be_dumped_and_a_rule_switched_off() {
    let folder = Folder::with_model(&classifier());
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc SM8650 --no-verify --json {flags}"));
    let dumped = compile("--dump-after simplify").ok();
    assert!(
        dumped.stderr.contains("`model` after simplify:\n") && dumped.stderr.contains("Conv"),
        "{dumped}"
    );
    assert!(dumped.json()["rewrites"]["sink-transpose"].is_u64(), "{dumped}");
    assert_eq!(
        compile("--disable-rule sink-transpose").ok().json()["rewrites"].get("sink-transpose"),
        None
    );
    for flag in ["--dump-after", "--disable-rule"] {
        compile(&format!("{flag} nothing")).fails(2, "usage");
    }
}
