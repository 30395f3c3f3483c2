//! Takes the padding or the stride out of a convolution or a pool, or gives it a smaller image.

use hexlift_ir::ops::{Span, Window, WindowAxis};

use super::fusion::pinned;
use crate::{
    htp::{
        editor::{Editor, TensorId},
        plan::PlanNode,
    },
    rewrite::{Miss::NoMatch, Outcome, require},
};

pub(super) const CONVOLUTIONS: [&str; 2] = ["Conv2d", "DepthWiseConv2d"];

/// The window of a node that slides one over an image.
pub(super) fn sliding_window(e: &Editor, node: &PlanNode) -> Outcome<Window> {
    require(node.is(&CONVOLUTIONS) || node.is(&["PoolAvg2d", "PoolMax2d"]))?;
    node.window(e).ok_or(NoMatch)
}

pub(super) fn pad_first(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut window = sliding_window(e, node)?;
    let mut x = node.inputs[0];
    for (axis, sliding) in (1..).zip(&mut window.0) {
        for (is_leading, margin) in [(true, &mut sliding.before), (false, &mut sliding.after)] {
            let mut shape = e.shape(x);
            shape[axis] = std::mem::take(margin);
            if shape[axis] == 0 {
                continue;
            }
            let fill = if node.is(&["PoolMax2d"]) {
                e.lowest_like(x, &shape)
            } else {
                e.zeros_like(x, &shape)
            };
            x = e.concat(&if is_leading { [fill, x] } else { [x, fill] }, axis)?;
        }
    }
    require(x != node.inputs[0])?;
    let padded = pinned(e, x);
    Ok(e.again_on(&node.with_window(&window), padded))
}

pub(super) fn stride_afterwards(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut window = sliding_window(e, node)?;
    let result = e.shape(node.outputs[0]);
    let mut spans = Vec::new();
    for (axis, sliding) in (1..).zip(&mut window.0) {
        let stride = std::mem::replace(&mut sliding.stride, 1);
        if stride > 1 {
            spans.push(Span {
                axis,
                start: 0,
                step: stride as isize,
                len: result[axis],
            });
        }
    }
    require(!spans.is_empty())?;
    let shape = window.output_shape(&e.shape(node.inputs[0]), result[3])?;
    let dense = e.again(&node.with_window(&window), &node.inputs, &shape);
    let dense = pinned(e, dense);
    Ok(spans.into_iter().fold(dense, |x, span| e.slice(x, span)))
}

/// Computes the two halves of the result's longer side apart.
pub(super) fn slide_in_halves(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut window = sliding_window(e, node)?;
    let x = node.inputs[0];
    let mut shape = e.shape(node.outputs[0]);
    let axis = if shape[1] >= shape[2] { 1 } else { 2 };
    let places = shape[axis];
    let size = e.shape(x)[axis];
    let sliding = window.0[axis - 1];
    require(places > 1)?;

    let mut halves = Vec::new();
    for half in [0..places / 2, places / 2..places] {
        // Both count in the padded axis.
        let from = half.start * sliding.stride;
        let to = (half.end - 1) * sliding.stride + sliding.receptive_field();
        let start = from.saturating_sub(sliding.before);
        let end = to.saturating_sub(sliding.before).min(size);
        require(start < end)?;
        window.0[axis - 1] = WindowAxis {
            before: sliding.before.saturating_sub(from),
            after: to.saturating_sub(sliding.before + size),
            ..sliding
        };
        shape[axis] = half.len();
        let part = e.narrow(x, axis, start, end - start);
        let operands = [&[part], &node.inputs[1..]].concat();
        halves.push(e.again(&node.with_window(&window), &operands, &shape));
    }
    Ok(e.concat(&halves, axis)?)
}
