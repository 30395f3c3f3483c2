//! Single operators with shapes, broadcasts and attributes that networks rarely have.

use hexlift::{DType, Tensor};

use crate::models::{Seeded, signed};

/// One more operator after `x`. Each keeps values near 1, and is smooth enough that fp16's errors stay small.
pub fn step(g: &mut Seeded, x: &str) -> String {
    let shape = g.shape_of(x);
    let (rank, last) = (shape.len(), shape[shape.len() - 1]);
    let axis = g.size(0..=rank - 1);
    let is_small = shape.iter().product::<usize>() < 2000;
    let is_image = matches!(rank, 3 | 4) && shape[2..].iter().all(|&size| size >= 3);
    let spatial = rank.saturating_sub(2);
    match g.size(0..=27) {
        0 | 1 => {
            let (small, op) = (g.broadcastable(&shape), g.pick(&["Add", "Sub", "Mul", "Max", "Min"]));
            let small = &small[g.size(0..=rank)..];
            let other = if g.coin() {
                g.live(small)
            } else {
                g.random_between(small, 0.5, 1.5)
            };
            g.either(op, x, &other)
        }
        2 | 3 => {
            let perm = g.permutation(rank);
            g.transpose(x, &perm)
        }
        4 => {
            let mut shape = shape;
            match (2..shape[axis]).find(|factor| shape[axis].is_multiple_of(*factor)) {
                _ if axis > 0 && (rank > 4 || g.coin()) => shape[axis - 1] *= shape.remove(axis),
                Some(factor) => drop(shape.splice(axis..=axis, [factor, shape[axis] / factor])),
                None => shape.insert(axis, 1),
            }
            g.reshape(x, &shape)
        }
        5 => {
            let (start, end, step) = g.pick(&[(0, 99, 2), (-1, -99, -1), (-2, 99, 1), (0, 3, 1)]);
            g.with_lists("Slice", x, &[&[start], &[end], &[axis as i64], &[step]])
        }
        6 if is_small => {
            let other = g.op("Sigmoid", [x]);
            g.node("Concat", [x, &other]).attr("axis", axis as i64).finish()
        }
        7 if is_small => {
            let mut pads = vec![0; 2 * rank];
            (pads[axis], pads[rank + axis]) = (g.size(0..=2), g.size(0..=2));
            let (mode, pads, fill) = (
                g.pick(&["constant", "edge"]),
                g.ints(&signed(&pads)),
                g.pick(&[0.0, 0.5]),
            );
            let fill = g.scalar(fill);
            g.node("Pad", [x, &pads, &fill]).attr("mode", mode).finish()
        }
        8 => {
            let op = g.pick(&["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]);
            let mut reduced = g.with_lists(op, x, &[&[axis as i64]]);
            if op == "ReduceSum" {
                reduced = g.with("Div", &reduced, shape[axis] as f32);
            }
            if g.coin() { g.op("Sub", [x, &reduced]) } else { reduced }
        }
        9 => {
            let columns = g.size(1..=9);
            let other = if g.coin() {
                g.random(&[last, columns])
            } else {
                g.live(&[last, columns])
            };
            let product = g.op("MatMul", [x, &other]);
            g.with("Div", &product, (last as f32).sqrt())
        }
        10 => g.node("Softmax", [x]).attr("axis", axis as i64).finish(),
        11 | 12 if is_image => {
            let (groups, kernel) = (if g.coin() { 1 } else { shape[1] }, g.size(1..=3));
            let (outputs, stride) = (groups * g.size(1..=3), g.size(1..=2));
            let pads: Vec<_> = (0..2 * spatial).map(|_| g.size(0..=kernel - 1)).collect();
            let weights = g.random(&[vec![outputs, shape[1] / groups], vec![kernel; spatial]].concat());
            let conv = g
                .node("Conv", [x, &weights])
                .attr("group", groups as i64)
                .attr("pads", signed(&pads));
            conv.attr("strides", signed(&vec![stride; spatial])).finish()
        }
        13 if is_image => {
            let (op, kernel, stride) = (g.pick(&["MaxPool", "AveragePool"]), g.size(2..=3), g.size(1..=2));
            let pads: Vec<_> = (0..2 * spatial).map(|_| g.size(0..=1)).collect();
            let pool = g
                .node(op, [x])
                .attr("kernel_shape", signed(&vec![kernel; spatial]))
                .attr("pads", signed(&pads));
            pool.attr("strides", signed(&vec![stride; spatial])).finish()
        }
        14 if is_image && is_small => {
            let (mode, scale) = (g.pick(&["nearest", "linear"]), g.pick(&[2.0, 1.5, 0.5]));
            let scales = g.constant(Tensor::from_f32(&[rank], [vec![1.0; 2], vec![scale; spatial]].concat()));
            g.node("Resize", [x, "", &scales]).attr("mode", mode).finish()
        }
        15 => {
            let (first, second) = (g.broadcastable(&shape), g.broadcastable(&shape));
            let (flags, other) = (g.live_as(DType::Bool, &first), g.live(&second));
            g.op("Where", [&flags, x, &other])
        }
        16 => {
            let indices: Vec<_> = (0..g.size(1..=4)).map(|_| g.size(0..=shape[axis] - 1)).collect();
            let indices = g.ints(&signed(&indices));
            g.node("Gather", [x, &indices]).attr("axis", axis as i64).finish()
        }
        17..=25 => rarer_step(g, x, &shape, axis).unwrap_or_else(|| g.op("Gelu", [x])),
        _ => {
            let op = g.pick(&[
                "Tanh",
                "Sigmoid",
                "Abs",
                "Neg",
                "LeakyRelu",
                "Softsign",
                "HardSigmoid",
                "Elu",
                "Sin",
                "Mish",
            ]);
            g.op(op, [x])
        }
    }
}

/// An operator that is made of several, unless the one that was drawn does not fit this shape.
fn rarer_step(g: &mut Seeded, x: &str, shape: &[usize], axis: usize) -> Option<String> {
    let (rank, last, size) = (shape.len(), shape[shape.len() - 1], shape[axis]);
    let is_small = shape.iter().product::<usize>() < 2000;
    let positions = |g: &mut Seeded, shape: &[usize]| {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_| g.size(0..=2 * size - 1) as i64 - size as i64));
        g.constant(Tensor::from_integers(DType::Int64, shape, values))
    };
    Some(match g.size(0..=11) {
        0 => {
            let (along, flags) = (
                g.constant(Tensor::scalar(DType::Int64, axis as f64)),
                [g.coin(), g.coin()].map(i64::from),
            );
            let sums = g
                .node("CumSum", [x, &along])
                .attr("exclusive", flags[0])
                .attr("reverse", flags[1])
                .finish();
            g.with("Div", &sums, size as f32)
        }
        1 => {
            let indices = positions(g, shape);
            g.node("GatherElements", [x, &indices])
                .attr("axis", axis as i64)
                .finish()
        }
        2 if is_small => {
            let (indices, updates, reduction) = (positions(g, shape), g.live(shape), g.pick(&["add", "max", "min"]));
            g.node("ScatterElements", [x, &indices, &updates])
                .attr("axis", axis as i64)
                .attr("reduction", reduction)
                .finish()
        }
        3 => {
            // Without the noise a row can be constant, and its rounding would be all that is normalized.
            let (noise, gain) = (g.live(shape), g.random_between(&shape[axis..], 0.5, 1.5));
            let noisy = g.op("Add", [x, &noise]);
            g.node("LayerNormalization", [&noisy, &gain])
                .attr("axis", axis as i64)
                .attr("epsilon", 0.5)
                .finish()
        }
        4 if rank >= 2 => {
            let (width, equation) = (
                g.size(1..=6),
                g.pick(&["...ij,kj->...ki", "...ij,kj->...ik", "...ij,kj->...k"]),
            );
            let other = g.live(&[width, last]);
            let product = g.node("Einsum", [x, &other]).attr("equation", equation).finish();
            g.with("Div", &product, (last as f32).sqrt())
        }
        5 if rank >= 2 => {
            let (offset, is_upper) = (g.size(0..=2) as f64 - 1.0, g.coin());
            // Beside the diagonal of a single row or column there may be nothing left.
            let offset = if shape[rank - 2..].contains(&1) { 0.0 } else { offset };
            let offset = g.constant(Tensor::scalar(DType::Int64, offset));
            g.node("Trilu", [x, &offset])
                .attr("upper", i64::from(is_upper))
                .finish()
        }
        6 if rank == 3 && shape[0] <= 9 => {
            let ((op, gates), hidden) = (g.pick(&[("LSTM", 4), ("GRU", 3), ("RNN", 1)]), g.size(1..=6));
            let (direction, ways) = g.pick(&[("forward", 1), ("reverse", 1), ("bidirectional", 2)]);
            let [weights, recurrence] = [last, hidden].map(|width| g.random(&[ways, gates * hidden, width]));
            g.node(op, [x, &weights, &recurrence])
                .attr("hidden_size", hidden as i64)
                .attr("direction", direction)
                .finish()
        }
        7 if matches!(rank, 3..=5) && is_small => {
            let (kernel, stride, outputs) = (g.size(1..=3), g.size(1..=2), g.size(1..=3));
            let weights = g.random(&[vec![shape[1], outputs], vec![kernel; rank - 2]].concat());
            g.node("ConvTranspose", [x, &weights])
                .attr("strides", signed(&vec![stride; rank - 2]))
                .finish()
        }
        8 if rank == 4 => {
            let (places, padding) = (
                [shape[0], g.size(1..=4), g.size(1..=4), 2],
                g.pick(&["zeros", "border", "reflection"]),
            );
            let grid = g.random_between(&places, -1.2, 1.2);
            g.node("GridSample", [x, &grid]).attr("padding_mode", padding).finish()
        }
        9 if is_small => {
            let repeats = Vec::from_iter((0..rank).map(|at| if at == axis { 3 } else { 1 }));
            g.with_lists("Tile", x, &[&repeats])
        }
        10 => {
            let count = g.size(1..=size.min(9)) as i64;
            let count = g.ints(&[count]);
            let values = format!("top_{x}");
            g.node("TopK", [x, &count])
                .attr("axis", axis as i64)
                .finish_as(&[&values, &format!("places_{x}")]);
            values
        }
        11 => {
            let op = g.pick(&["ReduceL2", "ReduceLogSumExp"]);
            g.with_lists(op, x, &[&[axis as i64]])
        }
        _ => return None,
    })
}
