//! The fault in dilated convolutions whose weights have 16 bits.

use hexlift_ir::ops::{Span, WindowAxis};

use crate::{
    htp::{
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround},
        plan::PlanNode,
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[Erratum {
    name: "dilated-wide-weights",
    fault: "A dilated convolution with 16-bit weights is no more exact than one with 7-bit weights",
    remedy: "a convolution without dilation, of a batch of the image's interleaved grids",
    affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
    workaround: Workaround::Plan(convolve_grids),
}];

fn convolve_grids(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    require(node.is(&["Conv2d"]) && e.bits(node.inputs[1]) == Some(16))?;
    let is_dilated = |axis: &usize| window.0[axis - 1].dilation > 1;
    let dilated: Vec<usize> = [1, 2].into_iter().filter(is_dilated).collect();
    require(!dilated.is_empty())?;

    let mut grids = node.inputs[0];
    let mut dense = window.clone();
    for &axis in &dilated {
        let sliding = window.0[axis - 1];
        grids = fill_last_grids(e, grids, axis, sliding.dilation)?;
        grids = split_into_grids(e, grids, axis, sliding.dilation);
        dense.0[axis - 1] = WindowAxis {
            kernel: sliding.kernel,
            before: sliding.before.div_ceil(sliding.dilation),
            after: sliding.after.div_ceil(sliding.dilation),
            ..WindowAxis::POINT
        };
    }
    let result = e.shape(node.outputs[0]);
    let shape = dense.output_shape(&e.shape(grids), result[3])?;
    let operands = [&[grids], &node.inputs[1..]].concat();
    let mut sums = e.again(&node.with_window(&dense), &operands, &shape);
    for &axis in dilated.iter().rev() {
        let sliding = window.0[axis - 1];
        sums = interleave_grids(e, sums, axis, sliding.dilation);
        if e.shape(sums)[axis] != result[axis] {
            let places = Span {
                axis,
                // The padding was rounded up to whole grids.
                start: sliding.before.next_multiple_of(sliding.dilation) - sliding.before,
                step: sliding.stride as isize,
                len: result[axis],
            };
            sums = e.slice(sums, places);
        }
    }
    Ok(sums)
}

/// Adds zeros until the axis is a multiple of the dilation.
fn fill_last_grids(e: &mut Editor, x: TensorId, axis: usize, dilation: usize) -> Outcome<TensorId> {
    let mut shape = e.shape(x);
    shape[axis] = shape[axis].next_multiple_of(dilation) - shape[axis];
    if shape[axis] == 0 {
        return Ok(x);
    }
    let zeros = e.zeros_like(x, &shape);
    Ok(e.concat(&[x, zeros], axis)?)
}

/// Makes a sample of every `count`th position of an axis, for each of the `count` offsets.
fn split_into_grids(e: &mut Editor, x: TensorId, axis: usize, count: usize) -> TensorId {
    let mut shape = e.shape(x);
    shape[axis] /= count;
    let (outer, inner) = around(&shape, axis);
    let by_offset = e.reshape(x, &[shape[0], outer, count, inner]);
    let grids = e.transpose(by_offset, &[0, 2, 1, 3]);
    shape[0] *= count;
    e.reshape(grids, &shape)
}

/// Undoes [`split_into_grids`].
fn interleave_grids(e: &mut Editor, x: TensorId, axis: usize, count: usize) -> TensorId {
    let mut shape = e.shape(x);
    shape[0] /= count;
    let (outer, inner) = around(&shape, axis);
    let grids = e.reshape(x, &[shape[0], count, outer, inner]);
    let by_offset = e.transpose(grids, &[0, 2, 1, 3]);
    shape[axis] *= count;
    e.reshape(by_offset, &shape)
}

/// How many positions a sample has up to and including an axis, and how many elements each of them has.
fn around(shape: &[usize], axis: usize) -> (usize, usize) {
    (shape[1..=axis].iter().product(), shape[axis + 1..].iter().product())
}
