//! Snapshots of what typical blocks are lowered to. Review a change with `cargo insta review`.

use std::f32::consts::SQRT_2;

use hexlift::DType;
use insta::assert_snapshot;

use crate::{
    models::{Seeded, mixed_types, optimized},
    support::assert_agrees,
};

/// The plan of a model that is known to be right.
fn plan(mut g: Seeded, result: &str) -> String {
    g.output("y", result);
    assert_agrees(&g, "SM8650", None);
    optimized(&g).in_fp16().lower().to_string()
}

#[test]
fn a_residual_block_stays_channels_last_with_its_batch_norm_and_pad_folded() {
    let mut g = Seeded::new(0);
    let (x, kernel) = (g.live(&[1, 8, 6, 6]), g.random(&[8, 8, 3, 3]));
    let padded = g.with_lists("Pad", &x, &[&[0, 0, 1, 1, 0, 0, 1, 1]]);
    let (features, statistic) = (g.op("Conv", [&padded, &kernel]), g.random_between(&[8], 0.5, 1.0));
    let normalized = g.op("BatchNormalization", [&features, &statistic, &statistic, &statistic, &statistic]);
    let sum = g.op("Add", [&normalized, &x]);
    let active = g.op("Relu", [&sum]);
    let pooled = g.op("GlobalAveragePool", [&active]);
    let (flat, weights, bias) = (g.op("Flatten", [&pooled]), g.random(&[3, 8]), g.random(&[3]));
    let y = g.node("Gemm", [&flat, &weights, &bias]).attr("transB", 1).finish();
    assert_snapshot!(plan(g, &y));
}

#[test]
fn a_feed_forward_block_is_put_back_together() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 4, 16]);
    let mean = g.with_lists("ReduceMean", &x, &[&[-1]]);
    let centred = g.op("Sub", [&x, &mean]);
    let squares = g.with("Pow", &centred, 2.0);
    let variance = g.with_lists("ReduceMean", &squares, &[&[-1]]);
    let variance = g.with("Add", &variance, 1e-5);
    let deviation = g.op("Sqrt", [&variance]);
    let (standard, gain) = (g.op("Div", [&centred, &deviation]), g.random(&[16]));
    let (normalized, weights, bias) = (g.op("Mul", [&standard, &gain]), g.random(&[16, 32]), g.random(&[32]));
    let product = g.op("MatMul", [&normalized, &weights]);
    let hidden = g.op("Add", [&product, &bias]);
    let scaled = g.with("Div", &hidden, SQRT_2);
    let erf = g.op("Erf", [&scaled]);
    let gate = g.with("Add", &erf, 1.0);
    let gated = g.op("Mul", [&hidden, &gate]);
    let y = g.with("Mul", &gated, 0.5);
    assert_snapshot!(plan(g, &y));
}

#[test]
fn attention_loses_its_guard_and_its_infinities() {
    let mut g = Seeded::new(0);
    let (x, mask) = (g.live(&[1, 2, 4, 8]), g.typed_input("attention_mask", DType::Int64, &[1, 1, 1, 4]));
    let (keep, zero, lowest) = (g.cast(&mask, DType::Bool), g.scalar(0.0), g.scalar(f32::NEG_INFINITY));
    let (term, keys) = (g.op("Where", [&keep, &zero, &lowest]), g.transpose(&x, &[0, 1, 3, 2]));
    let scores = g.op("MatMul", [&x, &keys]);
    let masked = g.op("Add", [&scores, &term]);
    let shares = g.op("Softmax", [&masked]);
    let is_nan = g.op("IsNaN", [&shares]);
    let guarded = g.op("Where", [&is_nan, &zero, &shares]);
    let y = g.op("MatMul", [&guarded, &x]);
    assert_snapshot!(plan(g, &y));
}

#[test]
fn a_widely_dilated_convolution_keeps_only_the_taps_that_see_the_image() {
    let mut g = Seeded::new(0);
    let (x, kernel) = (g.live(&[1, 256, 8, 16]), g.random(&[4, 256, 3, 3]));
    let y = g.node("Conv", [&x, &kernel]).attr("dilations", [12, 12]).attr("pads", [12; 4]).finish();
    assert_snapshot!(plan(g, &y));
}

#[test]
fn integers_are_narrowed_inside_and_scalars_get_an_axis() {
    assert_snapshot!(optimized(&mixed_types()).in_fp16().lower());
}
