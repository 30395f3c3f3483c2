//! `--allow-cpu`.

use hexlift::{DType, Tensor};
use serde_json::Value;

use crate::{
    models::{Seeded, ramp, with_data},
    support::Folder,
};

/// Two branches that each need the CPU, between layers that do not. `found` has a shape that depends on the data.
pub fn model() -> Seeded {
    let mut g = Seeded::new(0);
    let (x, weights) = (g.input("x", &[3, 4, 4]), g.random(&[4, 4]));
    let (product, shape) = (g.op("MatMul", [&x, &weights]), g.op("Shape", [&x]));
    let is_positive = g.with("Greater", &x, 0.0);
    let found = g.node("NonZero", [&is_positive]).named("search").finish();
    let places = g.cast(&found, DType::Float32);
    let mean = g.node("ReduceMean", [&places]).attr("keepdims", 0).finish();
    let determinants = g.node("Det", [&product]).named("volume").finish();
    let column = g.reshape(&determinants, &[3, 1, 1]);
    let spread = g.op("Expand", [&column, &shape]);
    let sum = g.op("Sum", [&spread, &mean, &product]);
    g.output("y", &sum);
    g.output("found", &found);
    g
}

fn cpu_operators(report: &Value) -> Vec<&str> {
    report["cpu_nodes"].as_array().unwrap().iter().map(|node| node["op_type"].as_str().unwrap()).collect()
}

#[test]
fn only_the_flag_leaves_nodes_to_the_cpu() {
    let folder = with_data(&model());
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"));
    compile("-o npu.onnx").fails(1, "dynamic-shape");
    compile("-o npu.pte --allow-cpu").fails(2, "usage");
    assert_eq!(folder.list(""), ["data", "model.onnx"]);

    let report = compile("-o npu.onnx --allow-cpu --input data").ok().json();
    assert_eq!(cpu_operators(&report), ["NonZero", "Cast", "ReduceMean", "Det", "Identity"]);
    assert_eq!(report["outputs"][0]["graphs"].as_array().unwrap().len(), 2);
    assert_eq!(report["verification"]["outputs"].as_array().unwrap().len(), 2);
    folder.hexlift("run npu.onnx --input data/0.npz -o out.npz").ok();
    folder.write_npz("data/all.npz", &[("x", ramp(&[3, 4, 4], 1.0, 2.0))]);
    folder.hexlift("run npu.onnx --input data -o out.npz --json").fails(2, "usage");
    folder.hexlift("verify npu.onnx --against model.onnx --layers --json").fails(2, "usage");
}

#[test]
fn a_model_that_compiles_whole_is_not_split() {
    let folder = Folder::with_model(&crate::models::classifier());
    let [plain, allowed] = ["", "--allow-cpu"]
        .map(|flag| folder.hexlift(&format!("compile model.onnx --soc SM8650 -o npu.onnx --json {flag}")).ok().json());
    assert_eq!(plain, allowed);
}

#[test]
fn what_only_lowering_refuses_moves_too() {
    let mut g = Seeded::new(0);
    let (x, weights) = (g.input("x", &[2, 8]), g.random(&[8, 8]));
    let y = g.op("MatMul", [&x, &weights]);
    let (is_nan, wide) = (g.op("IsNaN", [&y]), g.cast(&y, DType::Float64));
    g.output("is_nan", &is_nan);
    g.output("wide", &wide);
    let report =
        Folder::with_model(&g).hexlift("compile model.onnx --soc SM8650 -o npu.onnx --allow-cpu --json").ok().json();
    assert_eq!(cpu_operators(&report), ["IsNaN", "Cast", "Identity", "Identity"]);
}

#[test]
fn what_is_tested_for_nan_is_computed_on_the_cpu() {
    let mut g = Seeded::new(0);
    let (x, weights, fill) = (g.input("x", &[2, 8]), g.random(&[8, 8]), g.scalar(7.0));
    let sums = g.op("MatMul", [&x, &weights]);
    let positive = g.op("Relu", [&sums]);
    let ratio = g.op("Div", [&positive, &positive]);
    let is_nan = g.op("IsNaN", [&ratio]);
    let y = g.op("Where", [&is_nan, &fill, &ratio]);
    g.output("y", &y);
    let report = with_data(&g)
        .hexlift("compile model.onnx --soc SM8650 -o npu.onnx --allow-cpu --input data --json")
        .ok()
        .json();
    assert_eq!(cpu_operators(&report), ["Div", "IsNaN"]);
}

#[test]
fn what_the_cpu_hands_over_must_fit_fp16() {
    let mut g = Seeded::new(0);
    let x = g.input("x", &[4, 4]);
    let determinant = g.op("Det", [&x]);
    let y = g.with("Mul", &determinant, 0.001);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    folder.hexlift("compile model.onnx --soc SM8650 -o npu.onnx --allow-cpu --no-verify").ok();
    folder.write_npz(
        "x.npz",
        &[("x", Tensor::from_f32(&[4, 4], (0..16).map(|at| if at % 5 == 0 { 30.0 } else { 0.0 })))],
    );
    folder.hexlift("run npu.onnx --input x.npz -o out.npz --json").fails(1, "wrong-output-fp16-overflow");
}

#[test]
fn partitions_are_calibrated_on_what_reaches_them() {
    let flags =
        "--soc QCS6490 -o npu.onnx --allow-cpu --precision w8a16 --calibration data --min-snr 35 --no-embed --json";
    let folder = with_data(&model());
    let report = folder.hexlift(&format!("compile model.onnx {flags}")).ok().json();
    assert_eq!(
        (&report["outputs"][0]["precision"], &report["outputs"][0]["binary"]),
        (&"w8a16".into(), &"npu_qnn.bin".into())
    );
    folder.hexlift(&format!("compile model.onnx {flags} --quantized-io")).fails(2, "usage");
}

#[test]
fn an_output_of_another_shape_fails_verification() {
    let folder = Folder::with_model(&model());
    // In fp16 these are zero.
    folder.write_npz("tiny.npz", &[("x", ramp(&[3, 4, 4], 1e-9, 1e-3))]);
    let outcome = folder.hexlift("compile model.onnx --soc SM8650 -o npu.onnx --allow-cpu --input tiny.npz --json");
    assert!(outcome.status == Some(1) && outcome.stdout.contains("another shape"), "{outcome}");
}
