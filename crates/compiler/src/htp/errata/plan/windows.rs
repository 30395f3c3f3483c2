//! Faults in pools, and in how any window reads an image that was cut or joined.

use std::collections::HashSet;

use hexlift_ir::ops::{Span, Window, WindowAxis};

use crate::{
    htp::{
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround, graph::windows::separate_concat_from_window},
        plan::PlanNode,
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "staged-pool",
        fault: "A pool that the compiler splits into smaller ones clips their results, misplaces them or crashes: in fixed point one whose stride is its even size, and in fp16 a 9×9 average",
        remedy: "a pool of the rows and one of the columns",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(pool_axes_apart),
    },
    Erratum {
        name: "wide-max-pool",
        fault: "In fp16, a max pool of 7 or 8 columns with a stride reads beyond some windows",
        remedy: "a pool without that stride, and a slice",
        affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(stride_by_slice),
    },
    HIDDEN_SEAM,
    Erratum {
        name: "cropped-columns",
        fault: "A window in fixed point, or a depthwise convolution in fp16, reads wrong rows of a slice that begins inside a row",
        remedy: "a copy before the window",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(copy_cropped_columns),
    },
];

pub(crate) const HIDDEN_SEAM: Erratum = Erratum {
    name: "hidden-seam",
    fault: "A window reads wrong rows, or crashes, near the seam of a Concat of rows, even with other joins in between",
    remedy: "a copy before the window",
    affects: Affected::seen(QAIRT_2_51, &[68]),
    workaround: Workaround::Both(separate_concat_from_window, copy_joined_rows),
};

fn pool_axes_apart(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let mut x = node.inputs[0];
    let shape = e.shape(node.outputs[0]);
    let (&[rows, columns], is_mean) = (&window.0[..], node.is(&["PoolAvg2d"])) else {
        return Err(NoMatch);
    };
    let is_staged = match e.bits(x) {
        Some(_) => [rows, columns]
            .iter()
            .all(|axis| axis.kernel == axis.stride && axis.kernel >= 4 && axis.kernel.is_multiple_of(2)),
        None => is_mean && window.kernel() == [9, 9],
    };
    if !(is_mean || node.is(&["PoolMax2d"])) || !is_staged {
        return Err(NoMatch);
    }
    // A mean of rows that was rounded to 8 bits would be coarser than the result.
    let encoding = e.encoding(node.outputs[0]);
    let mut last = node.clone();
    if let Some((from, to)) = e
        .encoding(x)
        .zip(encoding)
        .filter(|(from, _)| is_mean && from.bits == 8)
    {
        x = e.convert(x, from.with_bits(16));
        last.outputs = vec![e.encoded(&shape, to.with_bits(16))];
    }
    let first = PlanNode {
        outputs: vec![x],
        ..node.with_window(&Window(vec![rows, WindowAxis::POINT]))
    };
    let strips = e.again(&first, &[x], &[shape[0], shape[1], e.shape(x)[2], shape[3]]);
    let pooled = e.again_on(&last.with_window(&Window(vec![WindowAxis::POINT, columns])), strips);
    Ok(match encoding {
        Some(encoding) if e.encoding(pooled) != Some(encoding) => e.convert(pooled, encoding),
        _ => pooled,
    })
}

fn stride_by_slice(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let mut window = node.window(e).ok_or(NoMatch)?;
    let x = node.inputs[0];
    let result = e.shape(node.outputs[0]);
    let columns = window.0.last_mut().ok_or(NoMatch)?;
    if !node.is(&["PoolMax2d"])
        || e.bits(x).is_some()
        || !(7..=8).contains(&columns.kernel)
        || columns.stride == 1
        || result[2] == 1
    {
        return Err(NoMatch);
    }
    let stride = std::mem::replace(&mut columns.stride, 1);
    let dense = [
        result[0],
        result[1],
        columns.places(e.shape(x)[2]).ok_or(NoMatch)?,
        result[3],
    ];
    let pooled = e.again(&node.with_window(&window), &[x], &dense);
    Ok(e.slice(
        pooled,
        Span {
            axis: 2,
            start: 0,
            step: stride as isize,
            len: result[2],
        },
    ))
}

/// Whether a node that affects this axis lies behind a tensor, with only such operators between as Qualcomm's compiler
/// sees through. `affects` gets each node with the axis in its own order.
fn is_behind(e: &Editor, tensor: TensorId, axis: usize, affects: impl Fn(&PlanNode, usize) -> bool) -> bool {
    let mut waiting = vec![(tensor, axis)];
    let mut seen = HashSet::new();
    while let Some((tensor, axis)) = waiting.pop() {
        let Some(node) = e.producer(tensor) else { continue };
        if !seen.insert(tensor) {
            continue;
        }
        if affects(node, axis) {
            return true;
        }
        match node.op_type.as_str() {
            "Concat" | "Convert" | "Relu" | "StridedSlice" => {
                waiting.extend(node.inputs.iter().map(|&input| (input, axis)))
            }
            "Transpose" => waiting.extend(node.integers("perm").map(|perm| (node.inputs[0], perm[axis] as usize))),
            _ => {}
        }
    }
    false
}

fn copy_joined_rows(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let x = node.inputs[0];
    let joins = |node: &PlanNode, axis| node.is(&["Concat"]) && node.axis() == Some(axis);
    let is_at_risk = window.0.len() == 2 && window.0[0].kernel > 1 && is_behind(e, x, 1, joins);
    require(is_at_risk)?;
    Ok(e.again_after_barrier(node))
}

fn copy_cropped_columns(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let x = node.inputs[0];
    let crops = |node: &PlanNode, axis: usize| node.integers("ranges").is_some_and(|ranges| ranges[3 * axis] > 0);
    let is_prone = e.bits(x).is_some() || node.is(&["DepthWiseConv2d"]);
    let is_at_risk = window.0.len() == 2 && window.kernel() != [1, 1] && is_prone && is_behind(e, x, 2, crops);
    require(is_at_risk)?;
    Ok(e.again_after_barrier(node))
}
