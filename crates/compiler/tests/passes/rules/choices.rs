//! For each choice, random graphs that allow it. It is forced, as `--tune` may do on any shape and in fixed point too.

use hexlift_tensor::{DType, Tensor};

use super::parts::{attention, conv, image, linear, rows, scaled_or_masked};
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

/// Hides some of the keys from all queries.
fn with_masked_keys(g: &mut Seeded, scores: &str, [batch, length]: [usize; 2]) -> String {
    let shape = [g.pick(&[1, batch]), 1, 1, length];
    let keep = g.live_as(DType::Bool, &shape);
    let zero = g.scalar(0.0);
    let masked = g.scalar(f32::MIN);
    let mask = g.op("Where", [&keep, &zero, &masked]);
    g.either("Add", scores, &mask)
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

fn pointwise(g: &mut Seeded, x: &str, inputs: usize, outputs: usize) -> String {
    let weights = g.random(&[outputs, inputs, 1, 1]);
    g.op("Conv", [x, &weights])
}

choices! {
    fold_across_sum, FoldAcrossSum: |g| {
        let (x, shape) = rows(g);
        let width = shape[shape.len() - 1];
        let layer = linear(g, &x, width, width);
        let scale = g.random(&[width]);
        let bias = g.random(&[width]);
        let sum = g.either("Add", &layer, &x);
        let scaled = g.either("Mul", &sum, &scale);
        g.either("Add", &scaled, &bias)
    };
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
    fold_gather, FoldGather: |g| {
        let (x, channels) = image(g, 2);
        let order = signed(&g.permutation(channels));
        let order = g.ints(&order);
        let computed = pointwise(g, &x, channels, channels);
        let gathered = g.node("Gather", [&computed, &order]).attr("axis", 1).finish();
        conv(g, &gathered, channels, 2).0
    };
    fold_sequence, FoldSequence: sequence;
    stay_folded, StayFolded: |g| {
        let shape = [g.size(1..=2), g.pick(&[2, 6]), g.pick(&[256, 320])];
        let x = g.live(&shape);
        let weights = g.random(&[shape[1], shape[1], 3]);
        let sums = g.node("Conv", [&x, &weights]).attr("pads", [1_i64, 1]).finish();
        let is_real = g.live_as(DType::Bool, &[shape[0], 1, shape[2]]);
        let zero = g.scalar(0.0);
        let masked = g.op("Where", [&is_real, &sums, &zero]);
        let other = g.live(&[1, shape[1], 1]);
        let sum = g.either("Add", &masked, &other);
        g.node("Conv", [&sum, &weights]).attr("pads", [1_i64, 1]).finish()
    };
    upsample_by_channels, UpsampleByChannels: |g| {
        let stride = g.size(2..=8);
        let kernel = g.size(stride..=2 * stride + 1);
        let shape = [g.size(1..=2), g.pick(&[3, 8]), g.size(5..=70)];
        let pads = [0; 2].map(|_| g.size(0..=stride / 2));
        let extra = g.size(0..=pads[1].min(stride - 1));
        let x = g.live(&shape);
        let weights = g.random(&[shape[1], 5, kernel]);
        let bias = g.random(&[5]);
        let node = g.node("ConvTranspose", [&x, &weights, &bias]).attr("strides", [stride as i64]);
        node.attr("pads", signed(&pads)).attr("output_padding", [extra as i64]).finish()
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
    fuse_depth_to_space, FuseDepthToSpace: |g| {
        let size = g.size(2..=3);
        let shape = [g.size(1..=2), size * size * g.pick(&[1, 3, 32]), g.size(1..=9), g.size(1..=9)];
        let x = g.live(&shape);
        let mode = g.pick(&["DCR", "CRD"]);
        g.node("DepthToSpace", [&x]).attr("blocksize", size as i64).attr("mode", mode).finish()
    };
    fuse_space_to_depth, FuseSpaceToDepth: |g| {
        let [batch, channels, rows, columns] = [g.size(1..=2), g.pick(&[1, 3, 32]), g.size(2..=5), g.size(2..=5)];
        let kind = g.size(0..=2);
        if kind == 0 {
            let size = g.size(2..=3);
            let x = g.live(&[batch, channels, rows * size, columns * size]);
            let split = g.reshape(&x, &[batch, channels, rows, size, columns, size]);
            let moved = g.transpose(&split, &[0, 1, 3, 5, 2, 4]);
            return g.reshape(&moved, &[batch, channels * size * size, rows, columns]);
        }
        let (shape, axes, channel_axis) = match kind {
            1 => ([batch, channels, 2 * rows, 2 * columns], [2, 3], 1),
            _ => ([batch, 2 * rows, 2 * columns, channels], [1, 2], 3),
        };
        let x = g.live(&shape);
        let corners = g.permutation(4).into_iter().map(|corner| signed(&[corner / 2, corner % 2]));
        let parts = Vec::from_iter(corners.map(|start| g.with_lists("Slice", &x, &[&start, &[99, 99], &axes, &[2, 2]])));
        g.node("Concat", [&parts[0], &parts[1], &parts[2], &parts[3]]).attr("axis", channel_axis).finish()
    };
    gather_columns, GatherColumns: |g| {
        let shape = [g.size(1..=2), g.size(1..=9), g.size(8..=20), g.pick(&[3, 32, 40])];
        let x = g.live(&shape);
        let step = g.pick(&[-2, -1, 2, 3]);
        let start = g.size(0..=1) as i64 + if step < 0 { 6 } else { 0 };
        g.with_lists("Slice", &x, &[&[start, 1], &[99 * step, 99], &[2, 3], &[step, 1]])
    };
    gather_diagonals, GatherDiagonals: |g| {
        let [heads, rows, columns, width] = [1..=3, 2..=9, 5..=9, 3..=12].map(|range| g.size(range));
        let table = if g.coin() {
            g.live(&[heads, rows, width])
        } else {
            let queries = g.live(&[heads, rows, 4]);
            let shape = [g.pick(&[1, heads]), 4, width];
            let weights = g.random(&shape);
            g.op("MatMul", [&queries, &weights])
        };
        let sign = g.pick(&[1, -1]);
        let bucket = |at: usize| {
            let distance = (at % columns) as i64 - (at / columns % rows) as i64;
            (sign * distance + width as i64 / 2).clamp(0, width as i64 - 1)
        };
        let buckets = (0..heads * rows * columns).map(bucket);
        let indices = g.constant(Tensor::from_integers(DType::Int64, &[heads, rows, columns], buckets));
        g.node("GatherElements", [&table, &indices]).attr("axis", 2).finish()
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
    join_by_product, JoinByProduct: |g| {
        let [batch, rows, pairs] = [1..=2, 2..=70, 2..=20].map(|range| g.size(range));
        let input = g.live(&[batch, rows, 4]);
        let x = linear(g, &input, 4, 2 * pairs);
        let [even, odd] = [0, 1].map(|start| g.with_lists("Slice", &x, &[&[start], &[99], &[2], &[2]]));
        let negated = g.op("Neg", [&odd]);
        let [first, second] = [negated, even].map(|part| g.reshape(&part, &[batch, rows, pairs, 1]));
        let axis = g.pick(&[2, 3]);
        let joined = g.node("Concat", [&first, &second]).attr("axis", axis).finish();
        g.reshape(&joined, &[batch, rows, 2 * pairs])
    };
    mask_each_head, MaskEachHead: |g| attention(g, with_masked_keys);
    mask_each_query, MaskEachQuery: |g| attention(g, with_masked_keys);
    merge_branches, MergeBranches: |g| {
        let channels = g.pick(&[4, 32]);
        let groups = g.pick(&[1, 2, channels]);
        let stride = g.size(1..=2);
        let shape = [g.size(1..=2), channels, g.size(5..=9), g.size(5..=9)];
        let x = g.live(&shape);
        let [wide, narrow] = [g.pick(&[3, 5]), g.pick(&[1, 3])].map(|kernel| {
            let weights = g.random_between(&[channels, channels / groups, kernel, kernel], -0.3, 0.3);
            let bias = g.random(&[channels]);
            let node = g.node("Conv", [&x, &weights, &bias]).attr("group", groups as i64);
            node.attr("strides", signed(&[stride; 2])).attr("pads", signed(&[kernel / 2; 4])).finish()
        });
        let op = g.pick(&["Add", "Sub"]);
        let both = g.either(op, &wide, &narrow);
        if stride > 1 {
            return both;
        }
        let [scale, bias, mean] = [0; 3].map(|_| g.random(&[channels]));
        let variance = g.random_between(&[channels], 0.5, 1.5);
        let identity = if g.coin() { g.op("BatchNormalization", [&x, &scale, &bias, &mean, &variance]) } else { x };
        g.either(op, &both, &identity)
    };
    merge_separable, MergeSeparable: |g| {
        let [channels, added, kernel, stride] = [g.pick(&[3, 24]), g.pick(&[0, 4]), g.pick(&[3, 5]), g.size(1..=2)];
        let shape = [g.size(1..=2), channels, g.size(5..=9), g.size(5..=9)];
        let x = g.live(&shape);
        let [taps, bias] = [&[channels, 1, kernel, kernel][..], &[channels]].map(|shape| g.random(shape));
        let depthwise = g.node("Conv", [&x, &taps, &bias]).attr("group", channels as i64);
        let depthwise = depthwise.attr("strides", signed(&[stride; 2])).attr("pads", signed(&[kernel / 2; 4])).finish();
        let outputs = channels + added;
        let [weights, bias] = [&[outputs, channels, 1, 1][..], &[outputs]].map(|shape| g.random(shape));
        let separable = g.op("Conv", [&depthwise, &weights, &bias]);
        if stride > 1 {
            return separable;
        }
        let pads = g.ints(&signed(&[0, 0, 0, 0, 0, added, 0, 0]));
        let widened = g.op("Pad", [&x, &pads]);
        g.either("Add", &separable, &widened)
    };
    merge_transposes, MergeTransposes: |g| {
        let [batch, rows, columns, size] = [1..=2, 2..=4, 2..=4, 2..=3].map(|range| g.size(range));
        let channels = g.pick(&[24, 32, 40]);
        let x = g.live(&[batch, rows * size, columns * size, channels]);
        let image = g.transpose(&x, &[0, 3, 1, 2]);
        let lines = g.reshape(&image, &[batch * channels * rows, size, columns, size]);
        let patches = g.transpose(&lines, &[0, 2, 1, 3]);
        let patches = g.reshape(&patches, &[batch, channels, rows * columns, size * size]);
        let perm = g.pick(&[[0, 3, 2, 1], [0, 2, 3, 1], [3, 0, 2, 1]]);
        g.transpose(&patches, &perm)
    };
    order_depth_by_pixel, OrderDepthByPixel: |g| {
        let (x, inputs) = image(g, 2);
        let size = g.size(2..=4);
        let channels = g.pick(&[1, 3, 16]);
        let weights = g.random(&[channels * size * size, inputs, 1, 1]);
        let bias = g.random(&[channels * size * size]);
        let deep = g.op("Conv", [&x, &weights, &bias]);
        g.node("DepthToSpace", [&deep]).attr("blocksize", size as i64).attr("mode", "CRD").finish()
    };
    pack_mask, PackMask: |g| {
        let shape = [g.size(1..=2), g.size(3..=9), g.pick(&[32, 96]), g.size(1..=2)];
        let x = g.live(&shape);
        g.op("Sigmoid", [&x])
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
    pad_rows, PadRows: |g| {
        let [batch, length, heads, size] = [g.pick(&[1, 3]), g.pick(&[5, 7, 13, 50]), g.size(2..=3), g.pick(&[4, 32])];
        let width = heads * size;
        let x = g.live(&[batch, length, width]);
        let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|perm| {
            let projected = linear(g, &x, width, width);
            let split = g.reshape(&projected, &[batch, length, heads, size]);
            g.transpose(&split, &perm)
        });
        let product = g.op("MatMul", [&queries, &keys]);
        let scaled = g.with("Mul", &product, 1.0 / width as f32);
        let bias = g.random(&[length, length]);
        let scores = g.either("Add", &scaled, &bias);
        let probabilities = g.op("Softmax", [&scores]);
        let mixed = g.op("MatMul", [&probabilities, &values]);
        let joined = g.transpose(&mixed, &[0, 2, 1, 3]);
        let joined = g.reshape(&joined, &[batch, length, width]);
        let projected = linear(g, &joined, width, width);
        let sum = g.either("Add", &projected, &x);
        // Along the rows, the padding would change the result.
        let axis = g.pick(&[1, 2]);
        g.node("Softmax", [&sum]).attr("axis", axis).finish()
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
    resize_by_products, ResizeByProducts: |g| {
        let shape = [g.size(1..=2), g.size(1..=5), g.size(2..=9), g.size(2..=9)];
        let scale = g.size(2..=5);
        let x = g.live(&shape);
        let sizes = g.ints(&signed(&[shape[0], shape[1], scale * shape[2], scale * shape[3]]));
        let (mode, corners) = g.pick(&[("linear", "half_pixel"), ("linear", "align_corners"), ("nearest", "asymmetric")]);
        let node = g.node("Resize", [&x, "", "", &sizes]).attr("mode", mode).attr("nearest_mode", "floor");
        node.attr("coordinate_transformation_mode", corners).finish()
    };
    scale_by_conv, ScaleByConv: |g| {
        let shape = [g.size(1..=2), g.size(1..=16), g.size(2..=16), g.pick(&[3, 32, 40, 96])];
        let x = g.live(&shape);
        let [scale, bias] = [0; 2].map(|_| g.random(&shape[3..]));
        let scaled = g.either("Mul", &x, &scale);
        let shifted = g.either("Add", &scaled, &bias);
        if g.coin() { g.op("Relu", [&shifted]) } else { shifted }
    };
    scale_queries, ScaleQueries: |g| attention(g, scaled_or_masked);
    select_by_product, SelectByProduct: |g| {
        let shape = [g.size(1..=2), g.size(1..=70), 4];
        let width = g.size(4..=40);
        let input = g.live(&shape);
        let product = linear(g, &input, 4, width);
        let x = g.op("Tanh", [&product]);
        if g.coin() {
            return g.with_lists("Slice", &x, &[&[-1], &[-99], &[2], &[-2]]);
        }
        let picked = signed(&[1, 0, 0, g.size(0..=width - 1), g.size(0..=width - 1)]);
        let picked = g.ints(&picked);
        g.node("Gather", [&x, &picked]).attr("axis", 2).finish()
    };
    shuffle_by_conv, ShuffleByConv: |g| {
        let [batch, groups, each, height, width] = [1..=2, 2..=4, 2..=20, 1..=6, 1..=6].map(|range| g.size(range));
        let x = g.live(&[batch, groups * each, height, width]);
        let split = g.reshape(&x, &[batch, groups, each, height, width]);
        let moved = g.transpose(&split, &[0, 2, 1, 3, 4]);
        g.reshape(&moved, &[batch, groups * each, height, width])
    };
    sink_past_gather, SinkPastGather: |g| {
        let (x, channels) = image(g, 2);
        let outputs = g.pick(&[5, 32]);
        let computed = pointwise(g, &x, channels, outputs);
        let picked = signed(&[1, 0, 0, g.size(0..=4), g.size(0..=4), 3]);
        let picked = g.ints(&picked);
        let axis = g.size(1..=3) as i64;
        g.node("Gather", [&computed, &picked]).attr("axis", axis).finish()
    };
    space_to_depth, SpaceToDepth: stem;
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
    spread_by_conv, SpreadByConv: |g| {
        let size = g.size(2..=4);
        let channels = g.pick(&[1, 3]);
        let shape = [1, 2, g.size(1..=9), g.pick(&[4, 6, 16, 40])];
        let x = g.live(&shape);
        let deep = pointwise(g, &x, 2, channels * size * size);
        let deep = if g.coin() { g.op("Tanh", [&deep]) } else { deep };
        let mode = g.pick(&["DCR", "CRD"]);
        g.node("DepthToSpace", [&deep]).attr("blocksize", size as i64).attr("mode", mode).finish()
    };
    stand_sequence, StandSequence: sequence;
    stride_both_axes, StrideBothAxes: |g| {
        let channels = g.pick(&[1, 5, 33]);
        let kernel = g.size(2..=9);
        let shape = [1, channels, 2 * g.size(520..=530) + 1];
        let pads = [g.size(0..=kernel / 2), g.size(0..=kernel / 2)];
        let x = g.live(&shape);
        let weights = g.random(&[4, channels, kernel]);
        g.node("Conv", [&x, &weights]).attr("strides", [2]).attr("pads", signed(&pads)).finish()
    };
    sum_by_product, SumByProduct: |g| {
        let shape = [g.size(1..=2), g.size(2..=40), g.size(2..=40)];
        let x = g.live(&shape);
        let axis = g.size(1..=2) as f64;
        let axis = g.constant(Tensor::scalar(DType::Int64, axis));
        let [exclusive, reverse] = [0; 2].map(|_| i64::from(g.coin()));
        g.node("CumSum", [&x, &axis]).attr("exclusive", exclusive).attr("reverse", reverse).finish()
    };
    transpose_in_steps, TransposeInSteps: |g| {
        let shape = [2..=3, 2..=9, 2..=4, 2..=9, 2..=40].map(|range| g.size(range));
        let x = g.live(&shape);
        let perm = g.pick(&[[1, 3, 0, 2, 4], [2, 0, 3, 1, 4], [0, 2, 4, 1, 3], [4, 3, 2, 1, 0]]);
        g.transpose(&x, &perm)
    };
    ungroup_conv, UngroupConv: |g| {
        let [groups, each, outputs, kernel, stride] = [2..=4, 2..=8, 1..=8, 1..=3, 1..=2].map(|range| g.size(range));
        let x = g.live(&[1, groups * each, 7, 8]);
        let weights = g.random(&[groups * outputs, each, kernel, kernel]);
        g.node("Conv", [&x, &weights]).attr("group", groups as i64).attr("strides", signed(&[stride; 2])).finish()
    };
}
