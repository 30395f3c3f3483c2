//! Models that several tests use.

#[path = "../../crates/compiler/tests/passes/models.rs"]
mod seeded;

use hexlift::{DType, Tensor};
use hexlift_onnx::GraphBuilder;

pub use self::seeded::*;
use crate::support::Folder;

/// `image[1, 3, 8, 8]` to `scores[1, 5]`.
pub fn classifier() -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let (image, kernel, bias) = (
        g.input("image", &[1, 3, 8, 8]),
        g.random(&[16, 3, 3, 3]),
        g.random(&[16]),
    );
    let x = g
        .node("Conv", [&image, &kernel, &bias])
        .attr("pads", [1, 1, 1, 1])
        .finish();
    let x = g.op("Relu", [&x]);
    let x = g.op("Flatten", [&x]);
    let weights = g.random_between(&[1024, 5], -0.05, 0.05);
    let scores = g.op("MatMul", [&x, &weights]);
    g.output("scores", &scores);
    g
}

/// `image[1, 3, 12, 12]` through the layers `conv0` to `conv3`, whose activations are `act0` to `act3`, to `scores[1, 10]`.
pub fn tower() -> GraphBuilder {
    let mut g = GraphBuilder::new(21);
    let mut x = g.input("image", &[1, 3, 12, 12]);
    for (layer, inputs) in [3, 8, 8, 8].into_iter().enumerate() {
        let (kernel, bias) = (g.random_between(&[8, inputs, 3, 3], -0.25, 0.25), g.random(&[8]));
        let sums = g
            .node("Conv", [&x, &kernel, &bias])
            .named(&format!("conv{layer}"))
            .attr("pads", [1, 1, 1, 1])
            .finish();
        x = format!("act{layer}");
        g.node("Relu", [&sums]).finish_as(&[&x]);
    }
    let (x, weights) = (g.op("Flatten", [&x]), g.random_between(&[1152, 10], -0.05, 0.05));
    let scores = g.node("MatMul", [&x, &weights]).named("head").finish();
    g.output("scores", &scores);
    g
}

/// A folder with `model.onnx`, and eight samples for it in `data`.
pub fn with_data(model: &GraphBuilder) -> Folder {
    let (folder, mut dice) = (Folder::with_model(model), Seeded::new(0));
    dice.graph = model.graph.clone();
    for index in 0..8 {
        let sample = dice.sample();
        folder.write_npz(
            &format!("data/{index}.npz"),
            &Vec::from_iter(sample.iter().map(|(name, it)| (name.as_str(), it.clone()))),
        );
    }
    folder
}

/// `y = x @ weights`, with every weight the same.
pub fn product(weight: f32) -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let (x, weights) = (
        g.input("x", &[1, 32]),
        g.constant(Tensor::from_f32(&[32, 32], [weight; 1024])),
    );
    let y = g.op("MatMul", [&x, &weights]);
    g.output("y", &y);
    g
}

pub fn mixed_inputs() -> Vec<(&'static str, Tensor)> {
    vec![
        ("z_ids", Tensor::from_integers(DType::Int64, &[1, 4], [3, 9, 0, -1])),
        ("a/x:0", ramp(&[1, 4, 3], -1.0, 2.0)),
        ("gain", Tensor::from_f32(&[], [1.5])),
        ("keep", Tensor::from_integers(DType::Bool, &[1, 4, 1], [1, 0, 0, 1])),
        (
            "b_offset",
            Tensor::from_integers(DType::Int32, &[1, 4], [100, -200, 70_000, 4]),
        ),
    ]
}

/// Evenly spaced floats, from `first` to `last`.
pub fn ramp(shape: &[usize], first: f32, last: f32) -> Tensor {
    let count: usize = shape.iter().product();
    Tensor::from_f32(
        shape,
        (0..count).map(|i| first + (last - first) * i as f32 / (count - 1).max(1) as f32),
    )
}
