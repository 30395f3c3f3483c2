//! Faults in the operators that only move elements.

use std::collections::HashSet;

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::{lower::Call, plan::PlanNode, refusal::Result};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "narrow-lookup",
        fault: "In fixed point, a Gather of many rows of 8, 16 or 32 bytes loses the table's last row, or all tables but the first",
        remedy: "rows with a spare element",
        workaround: widen_rows,
    },
    Erratum {
        name: "requantized-slices",
        fault: "A Concat that changes the encoding of a slice with strides is wrong",
        remedy: "a Convert before it",
        workaround: convert_before_concat,
    },
    Erratum {
        name: "joined-lookups",
        fault: "In 16 bits, a Concat of reshaped Gathers is wrong",
        remedy: "a copy of each before it",
        workaround: copy_lookups,
    },
];

fn widen_rows(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const FAULTY_ROW_BYTES: [usize; 3] = [8, 16, 32];
    /// The fault was seen from twice this many on.
    const FEWEST_INDICES: usize = 16;
    let (axis, &[table, indices]) = (node.axis()?, &node.inputs[..]) else { return None };
    let (shape, count, size) = (e.shape(table), e.tensor(indices).ty.elements(), e.tensor(table).ty.dtype.size());
    let (outer, width) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
    let is_faulty = |width: usize| FAULTY_ROW_BYTES.contains(&(width * size));
    let is_narrow = axis + 1 < shape.len() && (is_faulty(width) || is_faulty(shape[shape.len() - 1]));
    if !node.is(&["Gather"]) || e.bits(table).is_none() || !is_narrow || count < FEWEST_INDICES {
        return None;
    }
    let mut build = || {
        let (rows, indices) = (e.reshape(table, &[outer, shape[axis], width]), e.reshape(indices, &[count]));
        let along_rows = node.with_params(Call::new("Gather").int("axis", 1));
        let picked = if is_faulty(width) {
            let spare = e.narrow(rows, 2, 0, 1);
            let widened = e.concat(&[rows, spare], 2)?;
            let picked = e.again(&along_rows, &[widened, indices], &[outer, count, width + 1]);
            e.narrow(picked, 2, 0, width)
        } else {
            e.again(&along_rows, &[rows, indices], &[outer, count, width])
        };
        Ok(e.reshape(picked, &e.shape(node.outputs[0])))
    };
    Some(build())
}

fn copy_lookups(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let is_at_risk = |e: &Editor, part: TensorId| {
        let source = e.source_behind(part, &["Reshape"]);
        source != part && e.bits(part) == Some(16) && e.producer(source).is_some_and(|it| it.is(&["Gather"]))
    };
    if !node.is(&["Concat"]) {
        return None;
    }
    e.again_with(node, is_at_risk, Editor::barrier).map(Ok)
}

/// Whether some of a tensor's elements come through a slice with strides, by movements alone.
fn has_strided_source(e: &Editor, tensor: TensorId) -> bool {
    let (mut waiting, mut seen) = (vec![tensor], HashSet::new());
    while let Some(tensor) = waiting.pop() {
        let Some(node) = e.producer(tensor).filter(|_| seen.insert(tensor)) else { continue };
        if node.integers("ranges").is_some_and(|ranges| ranges.chunks(3).any(|range| range[2] != 1)) {
            return true;
        }
        if node.is(&["Concat", "Reshape", "StridedSlice", "Transpose"]) {
            waiting.extend(&node.inputs);
        }
    }
    false
}

fn convert_before_concat(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let result = node.outputs[0];
    let is_at_risk = |e: &Editor, part: TensorId| {
        e.tensor(part).quantization != e.tensor(result).quantization && has_strided_source(e, part)
    };
    if !node.is(&["Concat"]) {
        return None;
    }
    e.again_with(node, is_at_risk, |e, part| e.call(Call::new("Convert"), &[part], result, &e.shape(part))).map(Ok)
}
