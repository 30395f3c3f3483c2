//! Faults in normalizations and reductions.

use hexlift_ir::Result;
use hexlift_tensor::Encoding;

use crate::{
    htp::{
        call::Call,
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround},
        limits::CHANNEL_BLOCK,
        plan::PlanNode,
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "narrow-rms-norm",
        fault: "In fp16 and in 8 bits, RMSNorm over 32 values or fewer gives zeros or noise for some rows",
        remedy: "each row repeated until it is longer",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(repeat_rows),
    },
    Erratum {
        name: "norm-of-joined-channels",
        fault: "In fixed point, a group or instance norm of a Concat or of a grouped convolution is wrong",
        remedy: "a copy before it",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(copy_channels),
    },
    Erratum {
        name: "fine-softmax",
        fault: "A Softmax of scores with a scale below 2⁻¹⁷ is wrong",
        remedy: "a Convert to a scale of 2⁻¹⁶",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(coarsen_scores),
    },
    Erratum {
        name: "reduced-unit-axis",
        fault: "In fixed point, a maximum over several axes, of which the last has one element, gives the lowest number",
        remedy: "the reduction without such axes",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(skip_unit_axes),
    },
];

/// A row that is repeated has the same mean square.
fn repeat_rows(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut shape = e.shape(node.outputs[0]);
    let last = shape.len() - 1;
    let width = shape[shape.len() - 1];
    if !node.is(&["RmsNorm"]) || e.bits(node.inputs[0]) == Some(16) || width > CHANNEL_BLOCK {
        return Err(NoMatch);
    }
    let copies = CHANNEL_BLOCK / width + 1;
    shape[last] *= copies;
    let repeated = |&operand: &TensorId| e.concat(&vec![operand; copies], e.shape(operand).len() - 1);
    let operands = node.inputs.iter().map(repeated).collect::<Result<Vec<_>>>()?;
    let normalized = e.again(node, &operands, &shape);
    Ok(e.narrow(normalized, last, 0, width))
}

/// The compiler moves activations and reshapes across a Concat, so only what mixes or sums channels hides one.
fn copy_channels(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let x = node.inputs[0];
    if !node.is(&["GroupNorm", "InstanceNorm"]) || e.bits(x).is_none() {
        return Err(NoMatch);
    }
    let source = e.producer(e.source_behind(x, &["Relu", "Reshape"])).ok_or(NoMatch)?;
    let is_dense = source.is(&["Conv2d", "TransposeConv2d"]) && source.integers("group") == Some(vec![1]);
    if is_dense || source.is(&["DepthWiseConv2d", "ElementWiseAdd"]) {
        return Err(NoMatch);
    }
    Ok(e.again_after_barrier(node))
}

/// A difference of one such LSB changes a probability by less than one of its own.
fn coarsen_scores(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    const FINEST_SCALE: f32 = 1.0 / 65536.0;
    require(node.is(&["Softmax"]))?;
    let x = node.inputs[0];
    let fine = e
        .encoding(x)
        .filter(|encoding| encoding.scale < FINEST_SCALE)
        .ok_or(NoMatch)?;
    let zero_point = (-fine.range().low / FINEST_SCALE).round() as i32;
    let scores = e.convert(x, Encoding::new(fine.bits, FINEST_SCALE, zero_point));
    Ok(e.again_on(node, scores))
}

fn skip_unit_axes(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let axes = node.integers("axes").ok_or(NoMatch)?;
    let x = node.inputs[0];
    let shape = e.shape(x);
    let longer: Vec<usize> = axes
        .iter()
        .map(|&axis| axis as usize)
        .filter(|&axis| shape[axis] > 1)
        .collect();
    if !node.is(&["ReduceMax", "ReduceMin"]) || e.bits(x).is_none() || longer.len() == axes.len() {
        return Err(NoMatch);
    }
    Ok(e.again_on(&node.with_params(Call::new("ReduceMax").uints("axes", longer)), x))
}
