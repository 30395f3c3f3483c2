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
        fault: "A convolution of one row is wrong if its window reaches over more than an eighth of the row",
        remedy: "the row stood up as a column",
        workaround: stand_up_long_reach,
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

/// The compiler folds a row into eight, and lets each borrow only from its neighbours.
fn stand_up_long_reach(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const FOLDED_ROWS: usize = 8;
    let (mut window, &[x, weights, bias]) = (node.window(e)?, &node.inputs[..]) else { return None };
    let (&[batch, 1, width, channels], &[_, columns]) = (&e.shape(x)[..], &window.0[..]) else { return None };
    let borrowed = columns.before.max(columns.reach().saturating_sub(columns.before + 1));
    let result = e.shape(node.outputs[0]);
    if !node.is(&CONVOLUTIONS) || window.0[0].kernel > 1 || result[1] > 1 || FOLDED_ROWS * borrowed <= width || borrowed < super::knob("LR") {
        return None;
    }
    window.0.swap(0, 1);
    let mut kernel = e.shape(weights);
    kernel.swap(0, 1);
    let (column, weights) = (e.reshape(x, &[batch, width, 1, channels]), e.reshape(weights, &kernel));
    let sums = e.again(&node.with_window(&window), &[column, weights, bias], &[batch, result[2], 1, result[3]]);
    Some(Ok(e.reshape(sums, &result)))
}
