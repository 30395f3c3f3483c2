//! Gives a node operands of other shapes, for which Qualcomm's compiler picks other kernels.

use std::ops::Range;

use hexlift_ir::ops::inverse;

use super::{
    fusion::pinned,
    windows::{CONVOLUTIONS, slide_in_halves, sliding_window},
};
use crate::{
    htp::{
        call::Call,
        editor::{Editor, TensorId},
        plan::PlanNode,
    },
    rewrite::{Miss::NoMatch, Outcome, require},
};

pub(super) fn is_elementwise(node: &PlanNode) -> bool {
    const CONVERSIONS: [&str; 4] = ["Cast", "Convert", "Dequantize", "Quantize"];
    const ACTIVATIONS: [&str; 8] = [
        "Elu",
        "Gelu",
        "HardSwish",
        "Prelu",
        "Relu",
        "ReluMinMax",
        "Sigmoid",
        "Tanh",
    ];
    node.op_type.starts_with("ElementWise") || node.is(&CONVERSIONS) || node.is(&ACTIVATIONS)
}

/// The axes of its first operand that a node works along, if it treats all others alike and these are as good as
/// neighbours.
fn worked_axes(e: &Editor, node: &PlanNode) -> Option<Range<usize>> {
    if node.is(&["Concat"]) {
        return None;
    }
    let axes = node.integers("axes").or_else(|| node.integers("axis"))?;
    let shape = e.shape(node.inputs[0]);
    let worked = *axes.first()? as usize..*axes.last()? as usize + 1;
    let is_covered = |axis: usize| shape[axis] == 1 || axes.contains(&(axis as i64));
    worked.clone().all(is_covered).then_some(worked)
}

/// The same node, working along one other axis.
fn along(node: &PlanNode, axis: usize) -> PlanNode {
    let call = Call::new("").uints("axes", [axis]);
    node.with_params(if node.is(&["Gather"]) {
        call.int("axis", axis as i32)
    } else {
        call.uint("axis", axis)
    })
}

/// A shape as the products of the axes before, among and after some.
#[derive(Clone, Copy)]
struct Lines {
    outer: usize,
    length: usize,
    inner: usize,
}

impl Lines {
    fn of(shape: &[usize], axes: Range<usize>) -> Self {
        Self {
            outer: shape[..axes.start].iter().product(),
            inner: shape[axes.end..].iter().product(),
            length: shape[axes].iter().product(),
        }
    }

    /// Softmax and the norms exist only for the last axis, so no unit axis is put after it.
    fn shape(self) -> Vec<usize> {
        let mut shape = vec![self.outer, self.length];
        if self.inner > 1 {
            shape.push(self.inner);
        }
        shape
    }
}

/// Runs a node along the middle axis of `x`, which has the shape of `lines`.
fn apply_to_lines(e: &mut Editor, node: &PlanNode, x: TensorId, lines: Lines, length: usize) -> TensorId {
    let mut operands = node.inputs.clone();
    operands[0] = x;
    if node.is(&["Gather"]) {
        operands[1] = e.reshape(operands[1], &[length]);
    }
    e.again(&along(node, 1), &operands, &Lines { length, ..lines }.shape())
}

pub(super) fn merge_axes(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let x = node.inputs[0];
    let shape = e.shape(x);
    let result = e.shape(node.outputs[0]);
    let elements = result.iter().product::<usize>();
    if node.is(&["Reshape"]) {
        require(shape.len() > 1 && result.len() > 1)?;
        let flat = e.reshape(x, &[elements]);
        return Ok(e.again_on(node, flat));
    }
    if node.is(&["FullyConnected"]) {
        require(shape.len() > 2)?;
        let matrix = e.reshape(x, &[result[0], shape[shape.len() - 1]]);
        return Ok(e.again_on(node, matrix));
    }
    let merged = if is_elementwise(node) {
        apply_to_matrices(e, node)?
    } else {
        let lines = Lines::of(&shape, worked_axes(e, node).ok_or(NoMatch)?);
        require(lines.shape() != shape)?;
        let x = e.reshape(x, &lines.shape());
        apply_to_lines(e, node, x, lines, elements / (lines.outer * lines.inner))
    };
    let merged = pinned(e, merged);
    Ok(e.reshape(merged, &result))
}

/// Runs an elementwise node on matrices, if no operand is broadcast along only some of the leading axes.
fn apply_to_matrices(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let result = e.shape(node.outputs[0]);
    require(result.len() > 2)?;
    let matrix = |shape: &[usize]| {
        let (&columns, leading) = shape.split_last().expect("a tensor of a plan has an axis");
        [leading.iter().product::<usize>(), columns]
    };
    let [rows, columns] = matrix(&result);
    let mut operands = node.inputs.clone();
    for operand in &mut operands {
        let shape = matrix(&e.shape(*operand));
        require(shape[0] == 1 || shape[0] == rows)?;
        *operand = e.reshape(*operand, &shape);
    }
    Ok(e.again(node, &operands, &[rows, columns]))
}

pub(super) fn add_spare_element(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    if node.is(&CONVOLUTIONS) {
        let window = sliding_window(e, node)?;
        return Ok(e.with_zero_column(node, window)?);
    }
    if node.is(&["FullyConnected"]) {
        return Ok(e.with_zero_feature(node)?);
    }
    require(node.is(&["Gather"]))?;
    let lines = Lines::of(&e.shape(node.inputs[0]), worked_axes(e, node).ok_or(NoMatch)?);
    let mut table = e.reshape(node.inputs[0], &lines.shape());
    for axis in 1..lines.shape().len() {
        let spare = e.narrow(table, axis, 0, 1);
        table = e.concat(&[table, spare], axis)?;
    }
    let count = e.tensor(node.inputs[1]).ty.elements();
    let inner = e.shape(table).get(2).copied().unwrap_or(1);
    let mut picked = apply_to_lines(e, node, table, Lines { inner, ..lines }, count);
    if inner > lines.inner {
        picked = e.narrow(picked, 2, 0, lines.inner);
    }
    Ok(e.reshape(picked, &e.shape(node.outputs[0])))
}

pub(super) fn compute_in_pieces(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    /// An axis of up to this size is taken position by position, and a longer one in halves.
    const MOST_PIECES: usize = 8;
    let mut shape = e.shape(node.outputs[0]);
    let broadcasts = is_elementwise(node) || node.is(&["MatMul"]);
    let free_axes = if is_elementwise(node) {
        shape.len()
    } else if node.is(&["MatMul"]) {
        shape.len() - 2
    } else if node.window(e).is_some() {
        1
    } else {
        worked_axes(e, node).ok_or(NoMatch)?.start
    };
    let Some(axis) = (0..free_axes).find(|&axis| shape[axis] > 1) else {
        return slide_in_halves(e, node);
    };
    let size = shape[axis];
    let step = if size <= MOST_PIECES { 1 } else { size.div_ceil(2) };
    let split_operands = if broadcasts { node.inputs.len() } else { 1 };

    let mut pieces = Vec::new();
    for start in (0..size).step_by(step) {
        shape[axis] = step.min(size - start);
        let mut operands = node.inputs.clone();
        for operand in &mut operands[..split_operands] {
            let own = e.shape(*operand);
            require(!broadcasts || own.len() == shape.len())?;
            if own[axis] == size {
                *operand = e.narrow(*operand, axis, start, shape[axis]);
            }
        }
        pieces.push(e.again(node, &operands, &shape));
    }
    Ok(e.concat(&pieces, axis)?)
}

/// A window gets the image with rows and columns swapped. Another node gets its axis as the last.
pub(super) fn swap_axes(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut operands = node.inputs.clone();
    let result = e.shape(node.outputs[0]);
    let mut perm = Vec::from_iter(0..result.len());
    let moved = if let Ok(mut window) = sliding_window(e, node) {
        perm.swap(1, 2);
        window.0.swap(0, 1);
        if node.is(&CONVOLUTIONS) {
            let weights = e.data(operands[1])?.permute(&[1, 0, 2, 3]);
            operands[1] = e.constant_like(operands[1], weights);
        }
        node.with_window(&window)
    } else {
        let worked = worked_axes(e, node).ok_or(NoMatch)?;
        let last = result.len() - 1;
        require(operands.len() == 1 && worked.len() == 1 && worked.start != last)?;
        perm.swap(worked.start, last);
        along(node, last)
    };
    let swapped = e.transpose(operands[0], &perm);
    operands[0] = pinned(e, swapped);
    let shape = Vec::from_iter(perm.iter().map(|&axis| result[axis]));
    let computed = e.again(&moved, &operands, &shape);
    Ok(e.transpose(computed, &inverse(&perm)))
}
