//! `compile` for each format, with several models and several chips.

mod sizes;
mod state;

use hexlift::DType;
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::{
    models::{classifier, product},
    support::Folder,
};

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

/// The same large weights, for any number of rows.
fn layer(rows: &str) -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let (x, weights) = (
        g.typed_input("x", DType::Float32, &[rows, "512"]),
        g.random(&[512, 512]),
    );
    let y = g.op("MatMul", [&x, &weights]);
    g.output("y", &y);
    g
}

#[test]
fn each_executorch_release_gets_its_layout() {
    let folder = Folder::with_model(&classifier());
    for (release, layout, warns) in [("1.0.1", "0.7-1.0", true), ("1.1", "1.1", true), ("1.6", "1.2+", false)] {
        let report = folder.hexlift(&format!(
            "compile model.onnx --soc SM8650 -o m.PTE --executorch {release} --json"
        ));
        let codes = column(&report.ok().json()["findings"], "code");
        assert_eq!(
            codes,
            if warns {
                json!(["context-newer-than-runtime"])
            } else {
                json!([])
            }
        );
        let report = folder.hexlift("inspect m.PTE --json").ok().json();
        assert_eq!(
            json!([report["executorch"], report["methods"][0]["name"]]),
            json!([layout, "forward"])
        );
    }
}

#[test]
fn several_chips_give_the_artifacts_that_each_would_alone() {
    let folder = Folder::with_model(&classifier());
    let report = folder
        .hexlift("compile model.onnx --soc SM8550,8gen3,SM8750,SM8650 -o m.pte --json")
        .ok()
        .json();
    assert_eq!(
        column(&report["outputs"], "path"),
        json!(["m_SM8550.pte", "m_SM8650.pte", "m_SM8750.pte"])
    );
    assert_eq!(
        column(&report["verification"]["outputs"], "soc"),
        json!(["SM8550", "SM8650", "SM8750"])
    );
    folder
        .hexlift("compile model.onnx --soc SM8750 -o alone.pte --no-verify")
        .ok();
    assert!(folder.read("alone.pte") == folder.read("m_SM8750.pte"));
}

#[test]
fn shared_weights_are_stored_once_and_verified_without_sharing() {
    let folder = Folder::new();
    folder.write("prompt.onnx", layer("rows").to_bytes());
    folder.write("token.onnx", layer("1").to_bytes());
    let compile = |flags: &str| {
        folder
            .hexlift(&format!(
                "compile prompt.onnx token.onnx --dim rows=8 --soc SM8650 {flags}"
            ))
            .ok()
    };
    assert_eq!(
        compile("-o apart.bin --json").json()["verification"]["unshared_twin"],
        false
    );
    let text = compile("-o shared.pte --share-weights -q").stdout;
    insta::with_settings!({filters => [(r"\d\.\d\d% of", "[error] of"), (r"\d+ kB", "[size]")]}, { assert_snapshot!(text) });
    assert!(folder.read("shared.pte").len() + 400_000 < folder.read("apart.bin").len());
    assert_eq!(folder.list("").len(), 6, "no other build is left behind");

    folder
        .hexlift("verify shared.pte --graph token --against token.onnx --json")
        .fails(1, "emulator-unsupported");
    folder
        .hexlift("verify apart.bin --against token.onnx --json")
        .fails(2, "graph-unknown");
    folder
        .hexlift("verify apart.bin --graph prompt --against prompt.onnx")
        .ok();
}

#[test]
fn a_refusal_names_its_model_and_nothing_is_written() {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", &[4]);
    let y = g.op("Unique", [&x]);
    g.output("y", &y);
    let folder = Folder::with_model(&product(0.5));
    folder.write("bad.onnx", g.to_bytes());
    let finding = folder
        .hexlift("compile model.onnx bad.onnx --soc SM8650,SM8750 --json")
        .fails(1, "op-unsupported");
    assert!(finding["message"].to_string().contains("`bad.onnx`"), "{finding}");
    assert_eq!(folder.list(""), ["bad.onnx", "model.onnx"]);
}

#[test]
fn a_binary_beside_its_model_is_covered_by_the_manifest() {
    let folder = Folder::with_model(&product(0.5));
    let report = folder
        .hexlift("compile model.onnx --soc SM8650 -o npu.onnx --no-embed --json")
        .ok()
        .json();
    assert_eq!(report["outputs"][0]["binary"], "npu_qnn.bin");
    let mut binary = folder.read("npu_qnn.bin");
    *binary.last_mut().unwrap() ^= 1;
    folder.write("npu_qnn.bin", binary);
    folder
        .hexlift("verify npu.onnx --against model.onnx --json")
        .fails(1, "artifact-damaged");
}

#[test]
fn flags_that_do_not_fit_are_refused_and_no_model_is_overwritten() {
    let folder = Folder::with_model(&product(0.5));
    folder.write("m_SM8650.onnx", product(0.25).to_bytes());
    let reports = [
        "model.onnx --soc SM8650 -o ./model.onnx",
        "m_SM8650.onnx --soc SM8550,SM8650 -o m.onnx",
        "model.onnx --soc SM8650 -o model.dlc",
        "model.onnx --soc SM8650 --executorch 1.2",
        "model.onnx --soc SM8650 -o m.pte --executorch 0.7",
        "model.onnx --soc SM8650 -o m.pte --no-embed",
        "model.onnx --soc SM8650 --share-weights",
        "model.onnx --soc SM8650 --input a.npz --input b.npz",
        "model.onnx m_SM8650.onnx --soc SM8650 --dim nothing=1",
    ];
    assert_snapshot!(
        reports
            .map(|arguments| folder.hexlift(&format!("compile {arguments}")).to_string())
            .join("\n")
    );
    assert_eq!(folder.list(""), ["m_SM8650.onnx", "model.onnx"]);
}
