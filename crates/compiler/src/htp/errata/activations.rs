//! Faults in activation functions, most of which Qualcomm's compiler fuses with the layer before them.

use hexlift_ir::Result;
use hexlift_tensor::Range;

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::htp::plan::PlanNode;

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "fused-clip",
        fault: "In fixed point, a Clip after a layer is dropped, so that only the ends of the encoding bound it",
        remedy: "a Maximum and a Minimum",
        workaround: bound_apart,
    },
    Erratum {
        name: "fused-silu",
        fault: "In 16 bits, x·Sigmoid(x) after a convolution or a norm is wrong for many shapes",
        remedy: "a product of the Sigmoid with 1",
        workaround: part_silu,
    },
    Erratum {
        name: "product-with-tanh",
        fault: "In 16 bits, a product with a Tanh after a convolution of a sequence is wrong, as in Mish",
        remedy: "a copy of the Tanh",
        workaround: part_tanh,
    },
    Erratum {
        name: "table-of-volume",
        fault: "In fixed point, an activation between reshapes from and to five axes does not compile",
        remedy: "a copy before it",
        workaround: hold_reshape,
    },
    Erratum {
        name: "slopes-after-strides",
        fault: "In 16 bits, a PRelu after a convolution with both a dilation and a stride does not compile",
        remedy: "a copy between them",
        workaround: part_slopes,
    },
];

/// What the compiler moves other operators across.
const MOVEMENTS: [&str; 3] = ["Convert", "Reshape", "Transpose"];

fn bound_apart(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (bounds, mut x) = (Range::new(node.float("min_value")?, node.float("max_value")?), node.inputs[0]);
    let encoding = e.encoding(node.outputs[0])?;
    if e.encoding(x) != Some(encoding) {
        x = e.convert(x, encoding);
    }
    Some(Ok(e.clamp(x, bounds)))
}

fn part_silu(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let &[a, b] = &node.inputs[..] else { return None };
    if !node.is(&["ElementWiseMultiply"]) || e.bits(a) != Some(16) {
        return None;
    }
    let source = |tensor: TensorId| e.source_behind(tensor, &MOVEMENTS);
    let is_gate = |gate: TensorId, x: TensorId| {
        e.producer(source(gate)).is_some_and(|it| it.is(&["Sigmoid"]) && source(it.inputs[0]) == source(x))
    };
    let (x, gate) = [(a, b), (b, a)].into_iter().find(|&(x, gate)| is_gate(gate, x))?;
    // In Qualcomm's simulation, a barrier costs nearly four times as much.
    let copy = e.times_one(gate);
    Some(Ok(e.again(node, &[x, copy], &e.shape(node.outputs[0]))))
}

fn part_tanh(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    if !node.is(&["ElementWiseMultiply"]) {
        return None;
    }
    let is_tanh = |e: &Editor, factor: TensorId| {
        e.bits(factor) == Some(16) && e.producer(e.source_behind(factor, &MOVEMENTS)).is_some_and(|it| it.is(&["Tanh"]))
    };
    e.again_with(node, is_tanh, Editor::barrier).map(Ok)
}

fn hold_reshape(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let x = *node.inputs.first()?;
    let reshape = e.producer(x).filter(|it| it.is(&["Reshape"]))?;
    if !node.is(&["Prelu"]) || e.bits(x).is_none() || e.shape(reshape.inputs[0]).len() < 5 {
        return None;
    }
    Some(Ok(e.again_after_barrier(node)))
}

fn part_slopes(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let x = *node.inputs.first().filter(|_| node.is(&["Prelu"]))?;
    let window = e.producer(e.source_behind(x, &MOVEMENTS))?.window(e)?;
    let (is_dilated, is_strided) = (window.0.iter().any(|it| it.dilation > 1), window.0.iter().any(|it| it.stride > 1));
    (e.bits(x) == Some(16) && is_dilated && is_strided).then(|| Ok(e.again_after_barrier(node)))
}
