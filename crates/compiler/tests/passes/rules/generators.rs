//! For each rule, random graphs that it applies to.

use std::f32::consts::SQRT_2;

use hexlift_tensor::{DType, Tensor};

use super::parts::{conv, huge_residual, image, integers, linear, masked_scores, positive, rows};
use crate::models::signed;

properties! {
    broadcast_late: |g| {
        let shape = [g.shape(1..=3), vec![4]].concat();
        let small = [g.broadcastable(&shape[..shape.len() - 1]), vec![1]].concat();
        let x = g.live(&small);
        let y = g.live(&shape);
        let op = g.pick(&["Add", "Mul", "Max"]);
        let repeated = g.with_lists("Expand", &x, &[&signed(&shape)]);
        g.either(op, &repeated, &y)
    };
    column_pool: |g| {
        let (x, _) = image(g, 2);
        let stride = g.pick(&[2, 3]);
        g.node("MaxPool", [&x]).attr("kernel_shape", [3, 1]).attr("strides", [2, stride]).finish()
    };
    decompose_bitwise: |g| {
        let dtype = g.pick(&[DType::Int32, DType::Uint8]);
        let op = g.pick(&["BitwiseAnd", "BitwiseOr", "BitwiseXor"]);
        let [a, b] = [(); 2].map(|()| integers(g, dtype, &[2, 5], 1 << 30));
        g.op(op, [&a, &b])
    };
    decompose_function | coarse_softplus: |g| {
        let shape = [g.shape(0..=2), vec![9]].concat();
        let op = g.pick(&["Erf", "Softplus", "Neg", "Sign"]);
        let x = g.live_as(if matches!(op, "Neg" | "Sign") { DType::Int32 } else { DType::Float32 }, &shape);
        g.op(op, [&x])
    };
    decompose_integer_power: |g| {
        let x = integers(g, DType::Int64, &[3, 4], 20);
        let exponents = g.ints(&[0, 2, 5, 7]);
        g.op("Pow", [&x, &exponents])
    };
    decompose_product: |g| {
        let (x, _) = rows(g);
        let x = positive(g, &x);
        let axis = g.pick(&[0, -1]);
        g.with_lists("ReduceProd", &x, &[&[axis]])
    };
    decompose_remainder: |g| {
        let x = integers(g, DType::Int64, &[3, 4], 100_000);
        let divisors = g.ints(&[3, -7, 16, -2]);
        let truncates = g.coin();
        g.node("Mod", [&x, &divisors]).attr("fmod", i64::from(truncates)).finish()
    };
    drop_cast_detour: |g| {
        let shape = g.shape(1..=4);
        let (from, through) = g.pick(&[(DType::Bool, DType::Int64), (DType::Float32, DType::Float64)]);
        let x = g.live_as(from, &shape);
        let middle = g.cast(&x, through);
        g.cast(&middle, DType::Float32)
    };
    drop_neutral_operand: |g| {
        let shape = g.shape(1..=4);
        let (op, number) = g.pick(&[("Add", 0.0), ("Sub", 0.0), ("Mul", 1.0), ("Div", 1.0), ("Pow", 1.0)]);
        let small = g.broadcastable(&shape);
        let x = g.live(&small);
        let neutral = g.constant(Tensor::scalar(DType::Float32, number).broadcast(&shape));
        g.op(op, [&x, &neutral])
    };
    drop_softmax_nan_check: |g| {
        let mask = g.pick(&[f32::MIN, f32::NEG_INFINITY]);
        let fill = g.pick(&[0.0, 0.0, 0.25]);
        let scores = masked_scores(g, mask);
        let probabilities = g.op("Softmax", [&scores]);
        let is_nan = g.op("IsNaN", [&probabilities]);
        let fill = g.scalar(fill);
        g.op("Where", [&is_nan, &fill, &probabilities])
    };
    expand_power: |g| {
        let exponent = g.pick(&[0.5, -0.5, -1.0, 2.0, -2.0, 3.0, 4.0]);
        let (x, _) = rows(g);
        let base = if exponent < 1.0 { positive(g, &x) } else { x };
        g.with("Pow", &base, exponent)
    };
    flatten_gather: |g| {
        let mut shape = g.shape(3..=4);
        let picked = if g.coin() { Vec::new() } else { g.shape(3..=3) };
        let axis = g.size(0..=shape.len() - 1);
        shape[axis] += 1;
        let data = g.live(&shape);
        let indices = g.live_as(DType::Int64, &picked);
        g.node("Gather", [&data, &indices]).attr("axis", axis as i64).finish()
    };
    fold_pad: |g| {
        let (x, channels) = image(g, 2);
        let kind = g.size(0..=2);
        let pads = [0, 0, g.size(1..=2), g.size(0..=2), 0, 0, g.size(0..=2), g.size(0..=2)];
        let pads = g.ints(&signed(&pads));
        let fill = g.scalar(if kind == 2 { f32::MIN } else { 0.0 });
        let padded = g.op("Pad", [&x, &pads, &fill]);
        match kind {
            0 => conv(g, &padded, channels, 2).0,
            _ => g.node(["AveragePool", "MaxPool"][kind - 1], [&padded]).attr("kernel_shape", [3, 3]).finish(),
        }
    };
    fold_scale_and_bias: |g| {
        let axes = g.size(1..=2);
        let (x, channels) = image(g, axes);
        let (y, outputs) = conv(g, &x, channels, axes);
        let [bias, mean] = [(); 2].map(|()| g.random(&[outputs]));
        // A channel scaled to nearly nothing would drown in its bias, and rightly fail.
        let sign = g.pick(&[-1.0, 1.0]);
        let scale = g.random_between(&[outputs], sign - 0.8, sign + 0.8);
        let variance = g.random_between(&[outputs], 0.5, 2.0);
        g.op("BatchNormalization", [&y, &scale, &bias, &mean, &variance])
    };
    framed_concat: |g| {
        let before = g.pick(&[32, 64]);
        let size = g.size(40..=61);
        let after = g.size(3..=24);
        let x = g.live(&[1, 2, 2, size]);
        let other = g.live(&[1, 2, 2, before + size + after]);
        let padded = g.with_lists("Pad", &x, &[&signed(&[0, 0, 0, before, 0, 0, 0, after])]);
        g.op("Add", [&padded, &other])
    };
    function_domain: |g| {
        let (x, _) = rows(g);
        let (op, scale) = g.pick(&[("Exp", -60.0), ("Atan", 25_000.0), ("Log", 0.01)]);
        let x = if op == "Exp" { g.op("Relu", [&x]) } else { positive(g, &x) };
        let x = g.with("Mul", &x, scale);
        g.op(op, [&x])
    };
    fuse_activation: |g| {
        let (x, _) = rows(g);
        let (gate, factor) = match g.size(0..=2) {
            0 => {
                let scaled = g.with("Div", &x, SQRT_2);
                let erf = g.op("Erf", [&scaled]);
                (g.with("Add", &erf, 1.0), 0.5)
            }
            1 => {
                let cube = g.with("Pow", &x, 3.0);
                let small = g.with("Mul", &cube, 0.044715);
                let sum = g.either("Add", &x, &small);
                let scaled = g.with("Mul", &sum, 0.797_884_6);
                let tanh = g.op("Tanh", [&scaled]);
                (g.with("Add", &tanh, 1.0), 0.5)
            }
            _ => (g.node("HardSigmoid", [&x]).attr("alpha", 1.0 / 6.0).finish(), g.pick(&[1.0, 3.0])),
        };
        let [first, second] = if g.coin() { [&x, &gate] } else { [&gate, &x] };
        let scaled = g.with("Mul", first, factor);
        g.either("Mul", &scaled, second)
    };
    fuse_group_norm: |g| {
        let groups = g.size(2..=3);
        let shape = [g.size(1..=2), groups * g.size(2..=3), g.size(3..=5), g.size(3..=5)];
        let x = g.live(&shape);
        let rows = g.with_lists("Reshape", &x, &[&[0, groups as i64, -1]]);
        let [ones, zeros] = [1.0, 0.0].map(|number| g.constant(Tensor::from_f32(&[groups], vec![number; groups])));
        let normalized = g.op("InstanceNormalization", [&rows, &ones, &zeros]);
        g.reshape(&normalized, &shape)
    };
    fuse_norm: |g| {
        let (mut x, _) = rows(g);
        let axes: &[i64] = if g.coin() { &[-1] } else { &[-2, -1] };
        if g.coin() {
            let mean = g.with_lists("ReduceMean", &x, &[axes]);
            x = g.op("Sub", [&x, &mean]);
        }
        let squares = if g.coin() { g.with("Pow", &x, 2.0) } else { g.op("Mul", [&x, &x]) };
        let variance = g.with_lists("ReduceMean", &squares, &[axes]);
        let variance = g.with("Add", &variance, 1e-3);
        let deviation = g.op("Sqrt", [&variance]);
        let reciprocal = g.op("Reciprocal", [&deviation]);
        if g.coin() { g.op("Div", [&x, &deviation]) } else { g.either("Mul", &x, &reciprocal) }
    };
    fuse_softmax: |g| {
        let (mut x, shape) = rows(g);
        let axis = [g.size(0..=shape.len() - 1) as i64];
        if g.coin() {
            let largest = g.with_lists("ReduceMax", &x, &[&axis]);
            x = g.op("Sub", [&x, &largest]);
        }
        let powers = g.op("Exp", [&x]);
        let sum = g.with_lists("ReduceSum", &powers, &[&axis]);
        g.op("Div", [&powers, &sum])
    };
    fused_tanh: |g| {
        let (x, shape) = rows(g);
        let weights = g.random_between(&[shape[shape.len() - 1]; 2], -0.01, 0.01);
        let mut sum = g.op("MatMul", [&x, &weights]);
        let small = g.with("Mul", &x, 0.01);
        if g.coin() {
            sum = g.op("Add", [&sum, &small]);
        }
        g.op("Tanh", [&sum])
    };
    gather_to_slice: |g| {
        let (x, _) = rows(g);
        let start = g.size(0..=1);
        let step = g.size(1..=2);
        let indices = g.ints(&signed(&[start, start + step, start + 2 * step]));
        g.node("Gather", [&x, &indices]).attr("axis", -1).finish()
    };
    separate_dilated_convs: |g| {
        let axes = g.size(1..=2);
        let dilation = g.size(2..=3);
        let mut x = g.live(&[vec![1, 6], vec![12; axes]].concat());
        for _ in 0..2 {
            let weights = g.random(&[vec![6, 6], vec![3; axes]].concat());
            let before = g.pick(&[1, dilation + 1]);
            let pads = signed(&[vec![before; axes], vec![2 * dilation - before; axes]].concat());
            x = g.node("Conv", [&x, &weights]).attr("pads", pads).attr("dilations", signed(&vec![dilation; axes])).finish();
        }
        x
    };
    integer_lookup: |g| {
        let (dtype, shape, axis, places) = g.pick(&[
            (DType::Int32, &[32, 8][..], 0, &[33][..]),
            (DType::Int32, &[33, 8, 2], 1, &[1, 32]),
            (DType::Int32, &[8, 100], 1, &[18, 15, 15]),
            (DType::Float32, &[16], 0, &[40, 18, 32]),
        ]);
        let count = places.iter().product::<usize>();
        let list = Vec::from_iter((0..count).map(|at| at * 7 % shape[axis]));
        let table = g.live_as(dtype, shape);
        let list = g.ints(&signed(&list));
        let indices = g.reshape(&list, places);
        g.node("Gather", [&table, &indices]).attr("axis", axis as i64).finish()
    };
    integer_sum: |g| {
        let x = integers(g, DType::Int32, &[3, 7], 1 << 27);
        let axis = g.constant(Tensor::scalar(DType::Int64, 1.0));
        if g.coin() { g.op("CumSum", [&x, &axis]) } else { g.with_lists("ReduceSum", &x, &[&[1]]) }
    };
    invert_constant: |g| {
        let (x, shape) = rows(g);
        let op = g.pick(&["Sub", "Div"]);
        let small = g.broadcastable(&shape);
        let constant = g.random_between(&small, 0.5, 4.0);
        g.op(op, [&x, &constant])
    };
    hidden_seam: |g| {
        let kernel = g.pick(&[2, 3, 5]);
        let width = g.pick(&[1, 16]);
        let [above, below] = [g.pick(&[kernel, kernel + 1, 16]), g.pick(&[kernel, 16])].map(|rows| {
            let x = g.live(&[1, 32, rows, width]);
            let weights = g.random(&[32, 32, 1, 1]);
            g.op("Conv", [&x, &weights])
        });
        let joined = g.node("Concat", [&above, &below]).attr("axis", 2).finish();
        let x = if g.coin() { g.op("Relu", [&joined]) } else { joined };
        let op = g.pick(&["Conv", "Conv", "ConvTranspose"]);
        let weights = g.random(&[32, 32, kernel, kernel.min(width)]);
        g.op(op, [&x, &weights])
    };
    large_angle: |g| {
        let (x, _) = rows(g);
        let op = g.pick(&["Sin", "Cos"]);
        let largest = g.pick(&[1.0, 16.0, 128.0]);
        let angle = g.with("Mul", &x, largest);
        g.op(op, [&angle])
    };
    large_divisor: |g| {
        let (x, shape) = rows(g);
        let y = g.live(&shape);
        let scale = g.pick(&[1.0, 20_000.0]);
        let divisor = positive(g, &y);
        let x = g.with("Mul", &x, scale);
        let divisor = g.with("Mul", &divisor, scale);
        g.op("Div", [&x, &divisor])
    };
    lift_to_image: |g| {
        let (x, channels) = image(g, 1);
        let weights = g.random(&[channels, 3, 3]);
        let vector = g.random(&[channels]);
        match g.size(0..=3) {
            0 => conv(g, &x, channels, 1).0,
            1 => g.node("ConvTranspose", [&x, &weights]).attr("strides", [2]).finish(),
            2 => g.node("MaxPool", [&x]).attr("kernel_shape", [2]).attr("strides", [2]).finish(),
            _ => g.op("InstanceNormalization", [&x, &vector, &vector]),
        }
    };
    long_running_sum: |g| {
        let length = g.size(17..=3000);
        let x = g.live(&[2, length]);
        let axis = g.constant(Tensor::scalar(DType::Int64, 1.0));
        let terms = positive(g, &x);
        g.op("CumSum", [&terms, &axis])
    };
    lost_batch: |g| {
        let flat = g.live(&[96]);
        let heads = g.size(1..=2);
        let x = g.reshape(&flat, &[2, 2, 3, 8]);
        let other = g.live(&[1, heads, 8, 3]);
        g.op("MatMul", [&x, &other])
    };
    make_mask_safe: |g| {
        let mask = g.pick(&[f32::MIN, -1e20]);
        let scores = masked_scores(g, mask);
        let user = g.pick(&["Softmax", "Softmax", "Sigmoid", "Exp", "Relu"]);
        g.op(user, [&scores])
    };
    matmul_to_linear: |g| {
        let (x, shape) = rows(g);
        let outputs = g.size(1..=9);
        let weights = g.random(&[shape[shape.len() - 1], outputs]);
        let bias = g.random(&[outputs]);
        let product = g.op("MatMul", [&x, &weights]);
        g.either("Add", &product, &bias)
    };
    mean_without_stride: |g| {
        let kernel = [g.size(1..=2), g.size(3..=5)];
        let shape = [g.size(1..=2), g.pick(&[3, 32]), g.size(2..=6), g.size(12..=20)];
        let strides = signed(&[g.size(1..=2), g.size(3..=4)]);
        let padding = g.size(0..=1) as i64;
        let x = g.live(&shape);
        let pool = g.node("AveragePool", [&x]).attr("kernel_shape", signed(&kernel)).attr("strides", strides);
        pool.attr("pads", [0, padding, 0, padding]).finish()
    };
    merge_axes: |g| {
        let shape: Vec<_> = (0..g.size(5..=7)).map(|_| g.size(2..=3)).collect();
        let x = g.live(&shape);
        let axis = g.size(0..=shape.len() - 1) as i64;
        match g.size(0..=2) {
            0 => g.op("Tanh", [&x]),
            1 => g.with_lists("ReduceSum", &x, &[&[axis]]),
            _ => g.node("Concat", [&x, &x]).attr("axis", axis).finish(),
        }
    };
    merge_batch_axes: |g| {
        let batch: Vec<_> = (0..g.size(3..=4)).map(|_| g.size(2..=3)).collect();
        let other = g.broadcastable(&batch);
        let inner = g.size(2..=5);
        let (op, last) = g.pick(&[("MatMul", [inner, 4]), ("Max", [1, inner]), ("PRelu", [3, 1])]);
        let a = g.live(&[batch, vec![3, inner]].concat());
        let b = g.live(&[&other[..], &last].concat());
        g.op(op, [&a, &b])
    };
    merge_bounds: |g| {
        let (mut x, _) = rows(g);
        for _ in 0..g.size(1..=3) {
            let op = g.pick(&["Min", "Max"]);
            let bound = g.number(-1.5..=1.5);
            x = g.with(op, &x, bound);
        }
        x
    };
    merge_constants: |g| {
        let (x, shape) = rows(g);
        let op = g.pick(&["Add", "Mul"]);
        let number = g.number(0.5..=3.0);
        let vector = g.random_between(&shape[shape.len() - 1..], 0.5, 2.0);
        let first = g.with(op, &x, number);
        g.either(op, &first, &vector)
    };
    native_pad: |g| {
        let (mode, dtype) = g.pick(&[("reflect", DType::Float32), ("edge", DType::Float32), ("constant", DType::Int32), ("constant", DType::Uint8)]);
        let mut shape: Vec<_> = (0..g.size(1..=4)).map(|_| g.size(3..=5)).collect();
        let mut pads: Vec<_> = (0..2 * shape.len()).map(|_| g.size(0..=2)).collect();
        // A narrower border of floats would go to `pad-by-lines`.
        let wide = g.size(0..=shape.len() - 1);
        (shape[wide], pads[wide]) = (g.size(10..=11), 9);
        let x = g.live_as(dtype, &shape);
        let pads = g.ints(&signed(&pads));
        g.node("Pad", [&x, &pads]).attr("mode", mode).finish()
    };
    negative_to_bool: |g| {
        let shape = g.shape(1..=4);
        let dtype = g.pick(&[DType::Float32, DType::Int32, DType::Int64]);
        let x = g.live_as(dtype, &shape);
        g.cast(&x, DType::Bool)
    };
    normalize_shrunk: huge_residual;
    output_padding | decompose_dilated_conv_transpose: |g| {
        let axes = g.size(1..=3);
        let stride = g.size(2..=3);
        let kernel = g.size(1..=3);
        let (x, channels) = image(g, axes);
        let dilation = if axes < 3 { g.size(1..=2) } else { 1 };
        let weights = g.random(&[vec![channels, 1], vec![kernel; axes]].concat());
        let groups = g.pick(&[1, channels]);
        let pads: Vec<_> = (0..2 * axes).map(|_| g.size(0..=2)).collect();
        let conv = g.node("ConvTranspose", [&x, &weights]).attr("group", groups as i64).attr("pads", signed(&pads));
        let conv = conv.attr("strides", signed(&vec![stride; axes])).attr("dilations", signed(&vec![dilation; axes]));
        conv.attr("output_padding", signed(&vec![stride - 1; axes])).finish()
    };
    padded_average: |g| {
        let (x, _) = image(g, 2);
        let stride = g.size(1..=2) as i64;
        let counts_padding = g.coin();
        let rounds_up = g.coin();
        let pads = [1, g.size(0..=1), g.size(0..=1), g.size(0..=1)];
        let pool = g.node("AveragePool", [&x]).attr("kernel_shape", [3, 3]).attr("strides", [stride, stride]);
        let pool = pool.attr("pads", signed(&pads)).attr("count_include_pad", i64::from(counts_padding));
        pool.attr("ceil_mode", i64::from(rounds_up)).finish()
    };
    pool_as_gathers: |g| {
        let (x, _) = image(g, 2);
        let stride = g.size(1..=2) as i64;
        let pad = g.size(0..=1) as i64;
        let pool = g.node("MaxPool", [&x]).attr("kernel_shape", [2, 3]).attr("dilations", [2, 2]);
        pool.attr("strides", [stride, 1]).attr("pads", [pad; 4]).finish()
    };
    power_underflow: |g| {
        let (x, shape) = rows(g);
        let y = g.live(&shape);
        let scale = g.pick(&[1.0, 100.0]);
        let x = g.with("Mul", &x, 0.25);
        let y = g.with("Mul", &y, scale);
        let base = g.op("Relu", [&x]);
        let exponent = g.op("Relu", [&y]);
        g.op("Pow", [&base, &exponent])
    };
    put_larger_first: |g| {
        let shape = [g.shape(1..=3), vec![g.size(2..=40)]].concat();
        let small = g.broadcastable(&shape);
        let small = g.live(&small);
        let large = g.live(&shape);
        let op = g.pick(&["Add", "Mul"]);
        g.op(op, [&small, &large])
    };
    rescale_length: |g| {
        let (x, _) = rows(g);
        let scale = g.pick(&[0.001, 1.0, 1000.0]);
        // An error is measured against how much the lengths differ.
        let mut column = g.shape_of(&x);
        *column.last_mut().unwrap() = 1;
        let sizes = g.random_between(&column, 0.2 * scale, scale);
        let x = g.op("Mul", [&x, &sizes]);
        let axes = g.ints(&[-1]);
        let keeps = g.coin();
        if g.coin() {
            let squares = g.op("Mul", [&x, &x]);
            let mean = g.op("ReduceMean", [&squares, &axes]);
            let variance = g.with("Add", &mean, if scale < 1.0 { 1e-7 } else { 1e-5 });
            return g.op("Sqrt", [&variance]);
        }
        g.node("ReduceL2", [&x, &axes]).attr("keepdims", i64::from(keeps)).finish()
    };
    reshaped_linear: |g| {
        if g.coin() {
            let batch = g.size(2..=4);
            let rows = g.size(1..=4);
            let size = g.pick(&[4, 32]);
            let heads = if rows == 1 { g.live(&[batch, batch, 1, size]) } else { g.live(&[batch, batch, batch, size]) };
            let joined = g.reshape(&heads, &[batch, if rows == 1 { 1 } else { batch }, batch * size]);
            return linear(g, &joined, batch * size, 5);
        }
        let batch = g.size(1..=3);
        let rows = g.size(2..=6);
        let columns = g.size(1..=4);
        let width = g.size(2..=4);
        let x = g.live(&[batch, rows, columns]);
        let weights = g.random(&[rows * columns, rows * width]);
        let flat = g.op("Flatten", [&x]);
        let product = g.op("MatMul", [&flat, &weights]);
        g.reshape(&product, &[batch, rows, width])
    };
    reshaped_sigmoid: |g| {
        let shape = g.shape(5..=5);
        let x = g.live(&shape);
        g.op("Sigmoid", [&x])
    };
    reshaped_sum: |g| {
        let rows = g.size(2..=5);
        let columns = g.size(2..=9);
        let x = g.live(&[rows, columns, 1]);
        let constant = g.random(&[columns]);
        let middle = g.reshape(&x, &[1, 1, rows, columns]);
        let sum = if g.coin() { g.with("Add", &middle, 0.5) } else { g.op("Add", [&middle, &constant]) };
        g.reshape(&sum, &[1, rows, 1, columns])
    };
    rounding_cast: |g| {
        let (x, _) = rows(g);
        let dtype = g.pick(&[DType::Int32, DType::Int64]);
        g.cast(&x, dtype)
    };
    separate_pool: |g| {
        let (x, _) = image(g, 3);
        let op = g.pick(&["MaxPool", "AveragePool"]);
        let stride = g.size(1..=2) as i64;
        g.node(op, [&x]).attr("kernel_shape", [2, 3, 3]).attr("strides", [stride; 3]).attr("pads", [0, 1, 1, 1, 1, 0]).finish()
    };
    shifting_division: |g| {
        let x = integers(g, DType::Int32, &[3, 8], 1000);
        let divisor = g.pick(&[2.0, -4.0, 64.0]);
        let divisor = g.constant(Tensor::scalar(DType::Int32, divisor));
        g.op("Div", [&x, &divisor])
    };
    shrink_residual: huge_residual;
    simplify_transpose: |g| {
        let shape: Vec<_> = (0..g.size(5..=8)).map(|_| g.pick(&[1, 2, 2, 3])).collect();
        let x = g.live(&shape);
        let perm = g.permutation(shape.len());
        g.transpose(&x, &perm)
    };
    sink_reshape: |g| {
        let rows = g.size(1..=4);
        let columns = g.size(2..=4);
        let x = g.live(&[rows, 5]);
        let weights = g.random(&[5, 2 * columns]);
        let product = g.op("MatMul", [&x, &weights]);
        let heads = g.reshape(&product, &[rows, 2, columns]);
        let bias = g.random(&[2, columns]);
        if g.coin() { g.op("Relu", [&heads]) } else { g.either("Add", &heads, &bias) }
    };
    sink_transpose: |g| {
        let shape = g.shape(3..=4);
        let x = g.live(&shape);
        let perm = g.permutation(shape.len());
        let axis = g.size(0..=shape.len() - 1) as i64;
        let moved = g.transpose(&x, &perm);
        let shape = g.shape_of(&moved);
        let small = g.broadcastable(&shape);
        let other = g.live(&small);
        match g.size(0..=4) {
            0 => g.op("Sub", [&other, &moved]),
            1 => g.with_lists("ReduceMax", &moved, &[&[axis]]),
            2 => g.with_lists("Slice", &moved, &[&[-1], &[-9], &[axis], &[-2]]),
            3 => g.node("Concat", [&moved, &moved]).attr("axis", axis).finish(),
            _ => g.node("ArgMax", [&moved]).attr("axis", axis).finish(),
        }
    };
    sink_transpose_past_reshape: |g| {
        let (x, channels) = image(g, 2);
        let (y, outputs) = conv(g, &x, channels, 2);
        let tokens = g.with_lists("Reshape", &y, &[&[0, outputs as i64, -1]]);
        if g.coin() { g.transpose(&tokens, &[0, 2, 1]) } else { tokens }
    };
    stack_conv: |g| {
        let (x, channels) = image(g, 3);
        let dilation = g.size(1..=2) as i64;
        let weights = g.random(&[channels, 1, 2, 3, 2]);
        g.node("Conv", [&x, &weights]).attr("group", channels as i64).attr("dilations", [dilation; 3]).attr("pads", [1; 6]).finish()
    };
    stride_afterwards: |g| {
        let (x, channels) = image(g, 2);
        let stride = g.size(2..=3) as i64;
        let weights = g.random(&[channels, 1, 2, 3]);
        let conv = g.node("Conv", [&x, &weights]).attr("group", channels as i64).attr("dilations", [2, 2]);
        conv.attr("strides", [stride; 2]).attr("pads", [1; 4]).finish()
    };
    thin_conv: |g| {
        let batch = g.size(1..=2);
        let channels = g.pick(&[3, 32, 34]);
        let length = 8 * g.size(1..=8);
        let sides = g.pick(&[[1, length], [length, 1]]);
        let kernel = [g.size(2..=5), g.size(1..=4)];
        let x = g.live(&[batch, sides[0], sides[1], channels]);
        let weights = g.random(&[channels, channels, kernel[0], kernel[1]]);
        let image = g.transpose(&x, &[0, 3, 1, 2]);
        let before = kernel.map(|taps| g.size(0..=taps - 1));
        let pads = signed(&[before[0], before[1], kernel[0] - 1 - before[0], kernel[1] - 1 - before[1]]);
        let sums = g.node("Conv", [&image, &weights]).attr("pads", pads).finish();
        let mut pixels = g.transpose(&sums, &[0, 2, 3, 1]);
        let rows = g.size(1..=2);
        match g.size(0..=7) {
            0 => pixels = g.op("Add", [&pixels, &x]),
            1 => pixels = linear(g, &pixels, channels, channels),
            _ => {}
        }
        let rows = g.reshape(&pixels, &[batch * rows, length / rows, channels]);
        if g.coin() { linear(g, &rows, channels, 4) } else { rows }
    };
    wide_log_softmax: |g| {
        let (x, shape) = rows(g);
        let scale = g.pick(&[1.0, 64.0]);
        let x = g.with("Mul", &x, scale);
        let axis = g.pick(&[-1, shape.len() as i64 - 1, 0]);
        g.node("LogSoftmax", [&x]).attr("axis", axis).finish()
    };
    wide_padding | padded_max_pool: |g| {
        let (x, channels) = image(g, 2);
        let kernel = g.size(1..=3);
        let weights = g.random(&[4, channels, kernel, kernel]);
        let pads = [(); 4].map(|()| g.size(0..=4));
        match g.coin() {
            true => g.node("Conv", [&x, &weights]).attr("pads", signed(&pads)).finish(),
            false => {
                let size = g.pick(&[2, 4]);
                g.node("MaxPool", [&x]).attr("kernel_shape", [size; 2]).attr("strides", [2, 2]).attr("pads", [1; 4]).finish()
            }
        }
    };
    widen_bool: |g| {
        let shape = [g.shape(0..=2), vec![5]].concat();
        let a = g.live_as(DType::Bool, &shape);
        let b = g.live_as(DType::Bool, &shape);
        let indices = g.ints(&[4, 0, 3]);
        match g.size(0..=2) {
            0 => g.op("Xor", [&a, &b]),
            1 => g.with_lists("Slice", &a, &[&[1], &[4], &[-1]]),
            _ => g.node("Gather", [&a, &indices]).attr("axis", -1).finish(),
        }
    };
    work_on_last_axis: |g| {
        let shape: Vec<_> = (0..g.size(2..=4)).map(|_| g.size(2..=5)).collect();
        let x = g.live(&shape);
        let axis = g.size(0..=shape.len() - 2);
        g.node("Softmax", [&x]).attr("axis", axis as i64).finish()
    };
    wrap_around: |g| {
        let dtype = g.pick(&[DType::Uint8, DType::Int8, DType::Int16]);
        let op = g.pick(&["Add", "Sub", "Mul"]);
        let [a, b] = [(); 2].map(|()| integers(g, dtype, &[2, 5], 100_000));
        let result = g.op(op, [&a, &b]);
        g.cast(&result, DType::Int32)
    };
}
