//! For each choice, random graphs that allow it. It is forced, as `--tune` may do on any shape and in fixed point too.

use super::parts::{attention, linear, scaled_or_masked};
use crate::models::{Seeded, signed};

/// A strided convolution of an image with few channels, whose sides are whole strides.
fn stem(g: &mut Seeded) -> String {
    let stride = g.size(2..=4);
    let channels = g.size(1..=4);
    let kernel = [0; 2].map(|_| g.size(stride + 1..=8));
    let shape = [g.size(1..=2), channels, stride * g.size(4..=9), stride * g.size(4..=9)];
    let pads = [0, 1, 0, 1].map(|axis| g.size(0..=kernel[axis] / 2));
    let x = g.live(&shape);
    let weights = g.random(&[5, channels, kernel[0], kernel[1]]);
    let bias = g.random(&[5]);
    g.node("Conv", [&x, &weights, &bias])
        .attr("strides", signed(&[stride; 2]))
        .attr("pads", signed(&pads))
        .finish()
}

/// Two convolutions of a sequence that keep its length but for their strides, with a residual sum.
fn sequence(g: &mut Seeded) -> String {
    let channels = g.pick(&[2, 6, 34]);
    let stride = g.size(1..=3);
    let places = g.pick(&[48, 60, 70, 99]);
    let shape = [g.size(1..=2), channels, places * stride];
    let x = g.live(&shape);
    let mut conv = |x: &str, stride: usize| {
        let kernel = g.size(1..=5);
        let dilation = g.pick(&[1, 1, 2]);
        let groups = g.pick(&[1, 1, 2, channels]);
        let padding = ((kernel - 1) * dilation + 1_usize).saturating_sub(stride);
        let before = g.size(0..=padding);
        let weights = g.random(&[channels, channels / groups, kernel]);
        let bias = g.random(&[channels]);
        let node = g
            .node("Conv", [x, &weights, &bias])
            .attr("group", groups as i64)
            .attr("strides", [stride as i64]);
        node.attr("dilations", [dilation as i64])
            .attr("pads", signed(&[before, padding - before]))
            .finish()
    };
    let first = conv(&x, stride);
    let second = conv(&first, 1);
    g.op("Add", [&first, &second])
}

choices! {
    fold_column_stride, FoldColumnStride: |g| {
        let stride = g.size(2..=3);
        let channels = g.size(1..=4);
        let kernel = g.size(2..=7);
        let shape = [1, channels, g.size(8..=12), stride * g.size(4..=9)];
        let pads = [0; 4].map(|_| g.size(0..=kernel / 2));
        let x = g.live(&shape);
        let weights = g.random(&[5, channels, kernel, kernel]);
        g.node("Conv", [&x, &weights]).attr("strides", signed(&[1, stride])).attr("pads", signed(&pads)).finish()
    };
    fold_sequence, FoldSequence: sequence;
    split_dilated_conv, SplitDilatedConv: |g| {
        let axes = g.size(1..=2);
        let dilation = g.size(11..=14);
        let stride = g.size(1..=2);
        let sizes: Vec<_> = (0..axes).map(|_| g.size(10..=18)).collect();
        let pads: Vec<_> = (0..2 * axes).map(|_| g.size(dilation - 1..=dilation + 1)).collect();
        let x = g.live(&[vec![1, 256], sizes].concat());
        let weights = g.random(&[vec![3, 256], vec![3; axes]].concat());
        let bias = g.random(&[3]);
        let conv = g.node("Conv", [&x, &weights, &bias]).attr("dilations", signed(&vec![dilation; axes]));
        conv.attr("strides", signed(&vec![stride; axes])).attr("pads", signed(&pads)).finish()
    };
    fold_stride, FoldStride: |g| {
        let channels = g.size(1..=3);
        let kernel = g.size(3..=30);
        let stride = g.size(2..=12);
        let shape = [g.size(1..=2), channels, g.size(40..=60)];
        let pads = [g.size(0..=9), g.size(0..=9)];
        let x = g.live(&shape);
        let weights = g.random(&[4, channels, kernel]);
        g.node("Conv", [&x, &weights]).attr("strides", [stride as i64]).attr("pads", signed(&pads)).finish()
    };
    fold_upsampling, FoldUpsampling: |g| {
        let shape = [g.size(1..=2), g.pick(&[3, 32]), g.size(3..=9), g.size(3..=9)];
        let kernel = [g.size(1..=5), g.size(1..=5)];
        let x = g.live(&shape);
        let sizes = g.ints(&signed(&[shape[0], shape[1], 2 * shape[2], 2 * shape[3]]));
        let enlarged = g.op("Resize", [&x, "", "", &sizes]);
        let outputs = g.pick(&[2, 40]);
        let pads = [0, 1, 0, 1].map(|axis| g.size(0..=kernel[axis] - 1));
        let weights = g.random(&[outputs, shape[1], kernel[0], kernel[1]]);
        let bias = g.random(&[outputs]);
        g.node("Conv", [&enlarged, &weights, &bias]).attr("pads", signed(&pads)).finish()
    };
    hoist_slice, HoistSlice: |g| {
        let mixed = attention(g, scaled_or_masked);
        let [_, length, width] = g.shape_of(&mixed)[..] else { unreachable!() };
        let inner = linear(g, &mixed, width, width);
        let gain = g.random_between(&[width], 0.5, 1.5);
        let sum = g.op("Add", [&inner, &mixed]);
        let normalized = g.op("LayerNormalization", [&sum, &gain]);
        let start = g.size(0..=length - 1) as i64;
        let step = g.pick(&[3, -3]);
        g.with_lists("Slice", &normalized, &[&[start], &[step * 99], &[1], &[step]])
    };
    pool_mean, PoolMean: |g| {
        let shape = [g.size(1..=2), 2, g.pick(&[2, 7, 13, 128]), g.pick(&[2, 7, 30, 112])];
        let x = g.live(&shape);
        let outputs = g.pick(&[1, 5, 33]);
        let weights = g.random(&[outputs, 2, 1, 1]);
        let bias = g.random_between(&[outputs], 1.0, 300.0);
        let image = g.op("Conv", [&x, &weights, &bias]);
        g.op("GlobalAveragePool", [&image])
    };
    pad_by_lines, PadByLines: |g| {
        let shape = [g.size(1..=2), g.pick(&[3, 32]), g.size(5..=18), g.size(5..=18)];
        let mode = g.pick(&["reflect", "edge"]);
        let pads = [0, 0, g.size(1..=4), g.size(0..=4), 0, 0, g.size(0..=4), g.size(1..=4)];
        let x = g.live(&shape);
        let pads = g.ints(&signed(&pads));
        let weights = g.random(&[shape[1], shape[1], 1, 1]);
        let x = if g.coin() { g.op("Conv", [&x, &weights]) } else { x };
        let padded = g.node("Pad", [&x, &pads]).attr("mode", mode).finish();
        let kernel = g.random(&[4, shape[1], 3, 3]);
        if g.coin() { g.op("Conv", [&padded, &kernel]) } else { padded }
    };
    resize_by_products, ResizeByProducts: |g| {
        let shape = [g.size(1..=2), g.size(1..=5), g.size(2..=9), g.size(2..=9)];
        let scale = g.size(2..=5);
        let x = g.live(&shape);
        let sizes = g.ints(&signed(&[shape[0], shape[1], scale * shape[2], scale * shape[3]]));
        let (mode, corners) = g.pick(&[("linear", "half_pixel"), ("linear", "align_corners"), ("nearest", "asymmetric")]);
        let node = g.node("Resize", [&x, "", "", &sizes]).attr("mode", mode).attr("nearest_mode", "floor");
        node.attr("coordinate_transformation_mode", corners).finish()
    };
    shuffle_by_conv, ShuffleByConv: |g| {
        let [batch, groups, each, height, width] = [1..=2, 2..=4, 2..=20, 1..=6, 1..=6].map(|range| g.size(range));
        let x = g.live(&[batch, groups * each, height, width]);
        let split = g.reshape(&x, &[batch, groups, each, height, width]);
        let moved = g.transpose(&split, &[0, 2, 1, 3, 4]);
        g.reshape(&moved, &[batch, groups * each, height, width])
    };
    space_to_depth, SpaceToDepth: stem;
    split_heads, SplitHeads: |g| attention(g, scaled_or_masked);
    split_projection, SplitProjection: |g| {
        let rows = g.size(1..=9);
        let parts = [g.size(2..=3), g.size(2..=3), g.pick(&[2, 32])];
        let x = g.live(&[2, rows, 5]);
        let packed = linear(g, &x, 5, parts.iter().product());
        let split = g.reshape(&packed, &[&[2, rows], &parts[..]].concat());
        let axis = g.size(2..=4) as i64;
        let [a, b] = [0, 1].map(|at| g.with_lists("Slice", &split, &[&[at], &[at + 1], &[axis]]));
        g.op("Sub", [&a, &b])
    };
    stand_sequence, StandSequence: sequence;
    ungroup_conv, UngroupConv: |g| {
        let [groups, each, outputs, kernel, stride] = [2..=4, 2..=8, 1..=8, 1..=3, 1..=2].map(|range| g.size(range));
        let x = g.live(&[1, groups * each, 7, 8]);
        let weights = g.random(&[groups * outputs, each, kernel, kernel]);
        g.node("Conv", [&x, &weights]).attr("group", groups as i64).attr("strides", signed(&[stride; 2])).finish()
    };
}
