//! Faults in the operators that only move elements.

use super::{
    Erratum, knob,
    editor::{Editor, TensorId},
};
use crate::{lower::Call, plan::PlanNode, refusal::Result};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "narrow-lookup",
        fault: "In fixed point, a Gather of rows of 4, 8 or 16 elements loses the table's last row",
        remedy: "rows with a spare element",
        workaround: widen_rows,
    },
    Erratum {
        name: "requantized-slices",
        fault: "A Concat that changes the encoding of joined slices is wrong",
        remedy: "a copy before it",
        workaround: convert_before_concat,
    },
];

fn widen_rows(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (axis, &[table, indices]) = (node.axis()?, &node.inputs[..]) else { return None };
    let (shape, mut result) = (e.shape(table), e.shape(node.outputs[0]));
    let (last, width) = (shape.len() - 1, shape[shape.len() - 1]);
    if !node.is(&["Gather"]) || e.bits(table).is_none() || axis == last || ![4, 8, 16].contains(&width) {
        return None;
    }
    let mut build = || {
        if knob("GA") == 1 {
            let spare = e.narrow(table, axis, 0, 1);
            let longer = e.concat(&[table, spare], axis)?;
            return Ok(e.again(node, &[longer, indices], &result));
        }
        let spare = e.narrow(table, last, 0, 1);
        let widened = e.concat(&[table, spare], last)?;
        let last = result.len() - 1;
        result[last] += 1;
        let rows = e.again(node, &[widened, indices], &result);
        Ok(e.narrow(rows, last, 0, width))
    };
    Some(build())
}

fn convert_before_concat(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let result = node.outputs[0];
    let differs = |e: &Editor, part: TensorId| e.tensor(part).quantization != e.tensor(result).quantization && e.tensor(part).data.is_none();
    if !node.is(&["Concat"]) || !node.inputs.iter().any(|&part| differs(e, part)) {
        return None;
    }
    let mut parts = node.inputs.clone();
    for part in &mut parts {
        if differs(e, *part) {
            *part = if knob("CC") == 1 { e.barrier(*part) } else { e.call(Call::new("Convert"), &[*part], result, &e.shape(*part)) };
        }
    }
    Some(Ok(e.again(node, &parts, &e.shape(result))))
}
