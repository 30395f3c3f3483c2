//! Faults in convolutions, pools and fully connected layers.

use std::collections::HashSet;

use hexlift_tensor::Tensor;

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::{ops::Span, plan::PlanNode, refusal::Result};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "narrow-depthwise",
        fault: "In 8 bits, a depthwise convolution of up to four channels with a stride gives a constant for some kernels",
        remedy: "a dense convolution",
        workaround: make_dense,
    },
    Erratum {
        name: "single-feature",
        fault: "In fixed point, a fully connected layer of one number never finishes compiling",
        remedy: "a second feature with zero weights",
        workaround: add_feature,
    },
    Erratum {
        name: "nine-by-nine",
        fault: "In fixed point, a 9×9 convolution of three channels is wrong",
        remedy: "a tenth column of zero weights",
        workaround: widen_nine_by_nine,
    },
    Erratum {
        name: "long-reach",
        fault: "In fp16, a convolution of one row or column is wrong if its padding is over an eighth of the length",
        remedy: "one more position, which is cut off",
        workaround: lengthen_line,
    },
    Erratum {
        name: "long-batches",
        fault: "In fp16, a fully connected layer of several matrices with over 1,024 rows each mixes up the rows",
        remedy: "one matrix of all the rows",
        workaround: stack_matrices,
    },
    Erratum {
        name: "wide-max-pool",
        fault: "In fp16, a max pool of 7 or 8 columns with a stride reads beyond some windows",
        remedy: "a pool without that stride, and a slice",
        workaround: stride_by_slice,
    },
    Erratum {
        name: "hidden-seam",
        fault: "A window reads wrong rows near the seam of a Concat of rows, even with other joins in between",
        remedy: "a copy before the window",
        workaround: copy_joined_rows,
    },
];

pub(super) const CONVOLUTIONS: [&str; 2] = ["Conv2d", "DepthWiseConv2d"];

/// Weights of this shape that are all zero, in the encoding of some others.
fn zeros_like(e: &mut Editor, weights: TensorId, shape: &[usize]) -> TensorId {
    let tensor = e.tensor(weights);
    let zero = tensor.quantization.as_ref().map_or(0, |it| it.zero_point);
    e.constant_like(weights, Tensor::scalar(tensor.ty.dtype, zero.into()).broadcast(shape))
}

fn make_dense(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (window, &[x, weights, bias]) = (node.window(e)?, &node.inputs[..]) else { return None };
    let channels = *e.shape(x).last()?;
    let is_strided = window.0.iter().any(|axis| axis.stride > 1);
    if !node.is(&["DepthWiseConv2d"]) || e.bits(x) != Some(8) || channels > 4 || !is_strided {
        return None;
    }
    let mut build = || {
        let (own, zero) = (e.data(weights)?, e.tensor(weights).quantization.as_ref().map_or(0, |it| it.zero_point));
        let (steps, shape) = (own.to_i64(), [window.kernel(), vec![channels; 2]].concat());
        let diagonal = (0..steps.len() * channels).map(|at| {
            let (tap, input, output) = (at / channels / channels, at / channels % channels, at % channels);
            if input == output { steps[tap * channels + output] } else { zero.into() }
        });
        let dense = e.constant_like(weights, Tensor::from_integers(own.dtype(), &shape, diagonal));
        let conv = PlanNode { op_type: "Conv2d".to_owned(), ..node.clone() };
        Ok(e.again(&conv, &[x, dense, bias], &e.shape(node.outputs[0])))
    };
    Some(build())
}

fn add_feature(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let &[x, weights, bias] = &node.inputs[..] else { return None };
    if !node.is(&["FullyConnected"]) || e.bits(x).is_none() || e.tensor(x).ty.elements() > 1 {
        return None;
    }
    let mut build = || {
        let (x, zeros) = (e.reshape(x, &[1, 1]), zeros_like(e, weights, &e.shape(weights)));
        let operands = [e.concat(&[x, x], 1)?, e.concat(&[weights, zeros], 1)?, bias];
        Ok(e.again(node, &operands, &e.shape(node.outputs[0])))
    };
    Some(build())
}

fn widen_nine_by_nine(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (mut window, &[x, weights, bias]) = (node.window(e)?, &node.inputs[..]) else { return None };
    if !node.is(&CONVOLUTIONS) || window.kernel() != [9, 9] || e.shape(x)[3] != 3 || e.bits(x).is_none() {
        return None;
    }
    window.0[1].kernel += 1;
    window.0[1].after += window.0[1].dilation;
    let mut build = || {
        let mut column = e.data(weights)?.shape().to_vec();
        column[1] = 1;
        let zeros = zeros_like(e, weights, &column);
        let widened = e.concat(&[weights, zeros], 1)?;
        Ok(e.again(&node.with_window(&window), &[x, widened, bias], &e.shape(node.outputs[0])))
    };
    Some(build())
}

/// The compiler folds a line into eight, and lets each borrow only from its neighbours. It does that only if the result
/// is as long as the operand.
fn lengthen_line(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const FOLDED_LINES: usize = 8;
    let (mut window, image, mut result) = (node.window(e)?, e.shape(node.inputs[0]), e.shape(node.outputs[0]));
    if !node.is(&CONVOLUTIONS) || e.bits(node.inputs[0]).is_some() || image != [&result[..3], &image[3..]].concat() {
        return None;
    }
    let axis = [1, 2].into_iter().find(|&axis| image[3 - axis] == 1 && image[axis] > 1)?;
    let sliding = &mut window.0[axis - 1];
    if FOLDED_LINES * sliding.before.max(sliding.after) <= image[axis] {
        return None;
    }
    sliding.after += sliding.stride;
    result[axis] += 1;
    let longer = e.again(&node.with_window(&window), &node.inputs, &result);
    Some(Ok(e.narrow(longer, axis, 0, image[axis])))
}

fn stack_matrices(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const MOST_ROWS: usize = 1024;
    let (x, shape) = (node.inputs[0], e.shape(node.inputs[0]));
    let [matrices @ .., rows, depth] = &shape[..] else { return None };
    let count: usize = matrices.iter().product();
    let is_long = *rows > MOST_ROWS || matrices.iter().any(|&size| size > MOST_ROWS);
    if !node.is(&["FullyConnected"]) || e.bits(x).is_some() || count == 1 || !is_long {
        return None;
    }
    let matrix = e.reshape(x, &[count * rows, *depth]);
    Some(Ok(e.again_on(node, matrix)))
}

fn stride_by_slice(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (mut window, x, result) = (node.window(e)?, node.inputs[0], e.shape(node.outputs[0]));
    let columns = window.0.last_mut()?;
    if !node.is(&["PoolMax2d"]) || e.bits(x).is_some() || !(7..=8).contains(&columns.kernel) || columns.stride == 1 || result[2] == 1 {
        return None;
    }
    let stride = std::mem::replace(&mut columns.stride, 1);
    let dense = [result[0], result[1], columns.places(e.shape(x)[2])?, result[3]];
    let pooled = e.again(&node.with_window(&window), &[x], &dense);
    Some(Ok(e.slice(pooled, Span { axis: 2, start: 0, step: stride as isize, len: result[2] })))
}

/// Whether a tensor is joined along this axis, behind operators that Qualcomm's compiler sees through.
fn has_seam(e: &Editor, tensor: TensorId, axis: usize) -> bool {
    let (mut waiting, mut seen) = (vec![(tensor, axis)], HashSet::new());
    while let Some((tensor, axis)) = waiting.pop() {
        let Some(node) = e.producer(tensor).filter(|_| seen.insert(tensor)) else { continue };
        match node.op_type.as_str() {
            "Concat" if node.axis() == Some(axis) => return true,
            "Concat" | "Convert" | "Relu" | "StridedSlice" => waiting.extend(node.inputs.iter().map(|&it| (it, axis))),
            "Transpose" => waiting.extend(node.integers("perm").map(|perm| (node.inputs[0], perm[axis] as usize))),
            _ => {}
        }
    }
    false
}

fn copy_joined_rows(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (window, x) = (node.window(e)?, node.inputs[0]);
    if window.0.len() != 2 || window.0[0].kernel == 1 || !has_seam(e, x, 1) {
        return None;
    }
    let copy = e.barrier(x);
    Some(Ok(e.again_on(node, copy)))
}
