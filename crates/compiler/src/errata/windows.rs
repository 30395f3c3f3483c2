//! Faults in convolutions and pools.

use hexlift_tensor::Tensor;

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::{plan::PlanNode, refusal::Result};

pub(super) const ERRATA: &[Erratum] = &[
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
];

pub(super) const CONVOLUTIONS: [&str; 2] = ["Conv2d", "DepthWiseConv2d"];

fn widen_nine_by_nine(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (mut window, &[x, weights, bias]) = (node.window(e)?, &node.inputs[..]) else { return None };
    if !node.is(&CONVOLUTIONS) || window.kernel() != [9, 9] || e.shape(x)[3] != 3 || e.bits(x).is_none() {
        return None;
    }
    window.0[1].kernel += 1;
    window.0[1].after += window.0[1].dilation;
    let mut build = || {
        let column = e.data(weights)?.slice(1, 0, 1, 1);
        let zero = e.tensor(weights).quantization.as_ref().map_or(0, |it| it.zero_point);
        let zeros = e.constant_like(weights, Tensor::scalar(column.dtype(), zero.into()).broadcast(column.shape()));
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
    if FOLDED_LINES * sliding.before.max(sliding.after) <= image[axis] || image[axis] < super::knob("LR") {
        return None;
    }
    sliding.after += sliding.stride;
    result[axis] += 1;
    let longer = e.again(&node.with_window(&window), &node.inputs, &result);
    Some(Ok(e.narrow(longer, axis, 0, image[axis])))
}
