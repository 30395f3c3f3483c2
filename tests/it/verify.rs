//! Verification must fail whenever the artifact is not the model.

use hexlift::{DType, Tensor};
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;

use crate::{
    models::{classifier, mixed_types, product},
    support::{Folder, assert_agrees},
};

#[test]
fn a_damaged_binary_fails() {
    let folder = Folder::with_binary(&product(0.333));
    let verify = || folder.hexlift("verify model.bin --against model.onnx --json");
    verify().ok();

    // Flip the sign of half the weights. The emulator runs such a binary without complaint.
    let (mut binary, weights) = (
        folder.read("model.bin"),
        half::f16::from_f32(0.333).to_le_bytes().repeat(512),
    );
    let start = binary
        .windows(weights.len())
        .position(|window| window == weights)
        .unwrap();
    binary[start + 1..][..weights.len()]
        .iter_mut()
        .step_by(2)
        .for_each(|byte| *byte ^= 0x80);
    folder.write("model.bin", &binary);
    verify().fails(1, "artifact-damaged");

    folder.remove("model.bin.manifest.json");
    verify().fails(1, "verification-failed");
    assert_eq!(verify().json()["verification"]["passed"], false);

    folder.write("model.bin", &binary[..binary.len() / 2]);
    verify().fails(2, "context-unreadable");
}

#[test]
fn another_model_fails() {
    let folder = Folder::with_binary(&product(0.5));
    folder.write("close.onnx", product(0.55).to_bytes());
    folder.write("other.onnx", classifier().to_bytes());
    folder.write_npz("ones.npz", &[("x", Tensor::from_f32(&[1, 32], [1.0; 32]))]);
    let reports = [
        "close.onnx --input ones.npz",
        "close.onnx --input ones.npz --tolerance 10%",
        "other.onnx",
    ]
    .map(|rest| {
        folder
            .hexlift(&format!("verify model.bin -q --against {rest}"))
            .to_string()
    });
    assert_snapshot!(reports.join("\n"));
}

#[test]
fn a_compile_that_overflows_fp16_exits_with_1() {
    let folder = Folder::with_model(&product(1000.0));
    folder.write_npz("large.npz", &[("x", Tensor::from_f32(&[1, 32], [1000.0; 32]))]);
    let outcome = folder.hexlift("compile model.onnx --soc SM8650 --input large.npz --json");
    outcome.fails(1, "wrong-output-fp16-overflow");
    let ran = folder.hexlift("run model.failed.bin --input large.npz -o out.npz --json");
    assert_eq!(ran.json()["findings"][0]["code"], "wrong-output-fp16-overflow");
}

#[test]
fn generated_inputs_are_valid_for_the_model() {
    assert_agrees(&mixed_types(), "SM8650", None);

    let mut g = GraphBuilder::new(20);
    let (ids, mask) = (
        g.typed_input("ids", DType::Int64, &[64]),
        g.typed_input("mask", DType::Int64, &[64]),
    );
    let (lengths, table, offset) = (g.input("lengths", &[64]), g.random(&[5]), g.ints(&[2]));
    let positions = g.op("Add", [&ids, &offset]);
    let (rows, flags) = (
        g.op("Gather", [&table, &positions]),
        g.node("Cast", [&mask]).attr("to", 1).finish(),
    );
    let (kept, roots) = (g.op("Mul", [&rows, &flags]), g.op("Sqrt", [&lengths]));
    let y = g.op("Div", [&kept, &roots]);
    g.output("y", &y);
    assert_agrees(&g, "SM8650", None);
}
