//! Pieces of graphs that several generators use.

use hexlift_tensor::{DType, Tensor};

use crate::models::{Seeded, signed};

/// An input whose last axis is long enough to be normalized, and its shape.
pub fn rows(g: &mut Seeded) -> (String, Vec<usize>) {
    let shape = [g.shape(1..=3), vec![g.size(6..=12)]].concat();
    (g.live(&shape), shape)
}

/// An input with this many spatial axes, and its number of channels.
pub fn image(g: &mut Seeded, axes: usize) -> (String, usize) {
    let shape = [
        vec![g.size(1..=2), g.size(2..=6)],
        (0..axes).map(|_| g.size(5..=9)).collect(),
    ]
    .concat();
    (g.live(&shape), shape[1])
}

/// A convolution, and its number of output channels.
pub fn conv(g: &mut Seeded, x: &str, channels: usize, axes: usize) -> (String, usize) {
    let outputs = g.size(2..=6);
    let kernel = g.size(1..=3);
    let stride = g.size(1..=2);
    let weights = g.random(&[vec![outputs, channels], vec![kernel; axes]].concat());
    let pads: Vec<_> = (0..2 * axes).map(|_| g.size(0..=kernel / 2)).collect();
    let node = g
        .node("Conv", [x, &weights])
        .attr("strides", signed(&vec![stride; axes]))
        .attr("pads", signed(&pads));
    (node.finish(), outputs)
}

pub fn positive(g: &mut Seeded, x: &str) -> String {
    let magnitude = g.op("Abs", [x]);
    g.with("Add", &magnitude, 0.5)
}

/// Integers of this type that reach about this far from zero.
pub fn integers(g: &mut Seeded, dtype: DType, shape: &[usize], largest: i64) -> String {
    let x = g.live_as(DType::Int32, shape);
    let wide = DType::Int32;
    let factors = Vec::from_iter((0..shape.iter().product()).map(|_| g.size(1..=largest as usize / 2) as i64));
    let factors = g.constant(Tensor::from_integers(wide, shape, factors));
    let product = g.op("Mul", [&x, &factors]);
    g.cast(&product, dtype)
}

/// Two blocks of a transformer whose running sum leaves fp16's range.
pub fn huge_residual(g: &mut Seeded) -> String {
    let (mut sum, shape) = rows(g);
    let width = shape[shape.len() - 1];
    let mut normalized = sum.clone();
    for _ in 0..2 {
        let weights = g.random_between(&[width, width], -30_000.0, 30_000.0);
        let gain = g.random_between(&[width], 0.5, 1.5);
        let term = g.op("MatMul", [&normalized, &weights]);
        sum = g.either("Add", &sum, &term);
        normalized = g.op("LayerNormalization", [&sum, &gain]);
    }
    normalized
}

/// Attention scores, masked in one of the ways that exporters write. Short rows are often wholly masked.
pub fn masked_scores(g: &mut Seeded, mask: f32) -> String {
    let queries = g.size(2..=5);
    let keys = g.size(2..=3);
    let scores = g.live(&[1, 2, queries, keys]);
    let keep = g.live_as(DType::Bool, &[1, 1, queries, keys]);
    let zero = g.scalar(0.0);
    let masked = g.scalar(mask);
    let term = match g.size(0..=2) {
        0 => return g.op("Where", [&keep, &scores, &masked]),
        1 if mask.is_finite() => {
            let flags = g.cast(&keep, DType::Float32);
            let one = g.scalar(1.0);
            let padding = g.op("Sub", [&one, &flags]);
            g.either("Mul", &padding, &masked)
        }
        _ => g.op("Where", [&keep, &zero, &masked]),
    };
    g.either("Add", &scores, &term)
}

/// Attention with projections and heads, as exporters write it. `on_scores` comes before the Softmax.
pub fn attention(g: &mut Seeded, on_scores: fn(&mut Seeded, &str, [usize; 2]) -> String) -> String {
    let batch = g.size(1..=2);
    let length = g.size(3..=9);
    let heads = g.size(2..=3);
    let size = g.pick(&[4, 8, 32]);
    let x = g.live(&[batch, length, 6]);
    let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|perm| {
        let projected = linear(g, &x, 6, heads * size);
        let split = g.reshape(&projected, &[batch, length, heads, size]);
        g.transpose(&split, &perm)
    });
    let scores = g.op("MatMul", [&queries, &keys]);
    let scores = on_scores(g, &scores, [batch, length]);
    let probabilities = g.op("Softmax", [&scores]);
    let mixed = g.op("MatMul", [&probabilities, &values]);
    let joined = g.transpose(&mixed, &[0, 2, 1, 3]);
    g.reshape(&joined, &[batch, length, heads * size])
}

/// Scales the scores, masks them with the lowest float, or both. Some rows are wholly masked.
pub fn scaled_or_masked(g: &mut Seeded, scores: &str, [batch, length]: [usize; 2]) -> String {
    let kind = g.size(0..=2);
    let scores = if kind == 0 {
        scores.to_owned()
    } else {
        g.with("Mul", scores, 0.25)
    };
    if kind == 1 {
        return scores;
    }
    let shape = [batch, 1, g.pick(&[1, length]), g.pick(&[length, length, 1])];
    let keep = g.live_as(DType::Bool, &shape);
    let zero = g.scalar(0.0);
    let masked = g.scalar(f32::MIN);
    let mask = g.op("Where", [&keep, &zero, &masked]);
    g.op("Add", [&scores, &mask])
}

pub fn linear(g: &mut Seeded, x: &str, inputs: usize, outputs: usize) -> String {
    let weights = g.random_between(&[inputs, outputs], -0.5, 0.5);
    let bias = g.random(&[outputs]);
    let product = g.op("MatMul", [x, &weights]);
    g.op("Add", [&product, &bias])
}
