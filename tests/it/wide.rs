//! Tensors that are too long along one axis for the NPU to take as they are.

use hexlift::{DType, Tensor};

use crate::{
    models::{Seeded, optimized},
    support::{assert_agrees, named},
};

#[track_caller]
fn check(rewrite: &str, build: impl Fn(&mut Seeded) -> String) {
    let mut g = Seeded::new(0);
    let y = build(&mut g);
    g.output("y", &y);
    assert!(optimized(&g).rewrites().contains_key(rewrite));
    let sample = g.sample();
    assert_agrees(&g, "SM8650", Some(sample));
}

#[test]
fn a_strided_convolution_of_long_audio() {
    check("long-window", |g| {
        let x = g.live(&[1, 1, 70_001]);
        let weights = g.random(&[4, 1, 10]);
        g.node("Conv", [&x, &weights])
            .attr("strides", [5])
            .attr("pads", [3, 6])
            .finish()
    });
}

#[test]
fn layers_with_many_features() {
    for [inputs, outputs] in [[65_536, 4], [4, 70_000]] {
        check("split-wide-linear", |g| {
            let x = g.live(&[2, inputs]);
            let weights = g.random(&[inputs, outputs]);
            let bias = g.random(&[outputs]);
            g.op("Gemm", [&x, &weights, &bias])
        });
    }
}

#[test]
fn softmax_and_norms_of_long_rows() {
    for (op, shape) in [
        ("Softmax", &[2, 150_000][..]),
        ("LayerNormalization", &[2, 150_000]),
        ("InstanceNormalization", &[1, 2, 40_000]),
    ] {
        check("decompose-wide-norm", |g| {
            let x = g.live(shape);
            let vector = g.random(&shape[1..2]);
            let x = g.with("Mul", &x, 4.0);
            g.op(
                op,
                if op == "Softmax" {
                    vec![&x]
                } else {
                    vec![&x, &vector, &vector]
                },
            )
        });
    }
}

#[test]
fn the_first_of_many_equal_maxima() {
    check("long-argmax", |g| {
        let x = g.live(&[3, 100_000]);
        g.node("ArgMax", [&x]).attr("axis", 1).finish()
    });
}

#[test]
fn a_row_wider_than_the_on_chip_memory() {
    check("fold-wide-row", |g| {
        let x = g.live(&[1, 2_200_000]);
        let largest = g.with_lists("ReduceMax", &x, &[&[1]]);
        g.op("Sub", [&x, &largest])
    });
}

#[test]
fn narrow_integers_cross_with_every_value() {
    let mut g = Seeded::new(0);
    let mut inputs = Vec::new();
    for (name, dtype, step) in [("bytes", DType::Int8, 1), ("words", DType::Int16, 257)] {
        let x = g.typed_input(name, dtype, &[256]);
        let lowest = *dtype.integer_range().unwrap().start();
        inputs.push((
            name,
            Tensor::from_integers(dtype, &[256], (0..256).map(|at| lowest + at * step)),
        ));
        for to in [dtype, DType::Int32, DType::Uint16] {
            let y = g.cast(&x, to);
            g.output(&format!("{name}_{to}"), &y);
        }
    }
    assert_agrees(&g, "SM8650", Some(named(&inputs)));
}
