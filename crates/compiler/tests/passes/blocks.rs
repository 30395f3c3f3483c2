//! Typical blocks of real models. Their plans are snapshots here, and the root crate's tests run them on the emulator.

use std::f32::consts::SQRT_2;

use hexlift_tensor::DType;

use crate::models::Seeded;

pub fn residual() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 8, 6, 6]);
    let kernel = g.random(&[8, 8, 3, 3]);
    let padded = g.with_lists("Pad", &x, &[&[0, 0, 1, 1, 0, 0, 1, 1]]);
    let features = g.op("Conv", [&padded, &kernel]);
    let statistic = g.random_between(&[8], 0.5, 1.0);
    let normalized = g.op(
        "BatchNormalization",
        [&features, &statistic, &statistic, &statistic, &statistic],
    );
    let sum = g.op("Add", [&normalized, &x]);
    let active = g.op("Relu", [&sum]);
    let pooled = g.op("GlobalAveragePool", [&active]);
    let flat = g.op("Flatten", [&pooled]);
    let weights = g.random(&[3, 8]);
    let bias = g.random(&[3]);
    let y = g.node("Gemm", [&flat, &weights, &bias]).attr("transB", 1).finish();
    g.output("y", &y);
    g
}

pub fn feed_forward() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 4, 16]);
    let mean = g.with_lists("ReduceMean", &x, &[&[-1]]);
    let centred = g.op("Sub", [&x, &mean]);
    let squares = g.with("Pow", &centred, 2.0);
    let variance = g.with_lists("ReduceMean", &squares, &[&[-1]]);
    let variance = g.with("Add", &variance, 1e-5);
    let deviation = g.op("Sqrt", [&variance]);
    let standard = g.op("Div", [&centred, &deviation]);
    let gain = g.random(&[16]);
    let normalized = g.op("Mul", [&standard, &gain]);
    let weights = g.random(&[16, 32]);
    let bias = g.random(&[32]);
    let product = g.op("MatMul", [&normalized, &weights]);
    let hidden = g.op("Add", [&product, &bias]);
    let scaled = g.with("Div", &hidden, SQRT_2);
    let erf = g.op("Erf", [&scaled]);
    let gate = g.with("Add", &erf, 1.0);
    let gated = g.op("Mul", [&hidden, &gate]);
    let y = g.with("Mul", &gated, 0.5);
    g.output("y", &y);
    g
}

pub fn masked_attention() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 2, 4, 8]);
    let mask = g.typed_input("attention_mask", DType::Int64, &[1, 1, 1, 4]);
    let keep = g.cast(&mask, DType::Bool);
    let zero = g.scalar(0.0);
    let lowest = g.scalar(f32::NEG_INFINITY);
    let term = g.op("Where", [&keep, &zero, &lowest]);
    let keys = g.transpose(&x, &[0, 1, 3, 2]);
    let scores = g.op("MatMul", [&x, &keys]);
    let masked = g.op("Add", [&scores, &term]);
    let probabilities = g.op("Softmax", [&masked]);
    let is_nan = g.op("IsNaN", [&probabilities]);
    let checked = g.op("Where", [&is_nan, &zero, &probabilities]);
    let y = g.op("MatMul", [&checked, &x]);
    g.output("y", &y);
    g
}

pub fn dilated_conv() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 256, 8, 16]);
    let kernel = g.random(&[4, 256, 3, 3]);
    let y = g
        .node("Conv", [&x, &kernel])
        .attr("dilations", [12, 12])
        .attr("pads", [12; 4])
        .finish();
    g.output("y", &y);
    g
}
