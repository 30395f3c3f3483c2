//! Faults where a tensor changes its encoding or its type.

use hexlift_tensor::DType;

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::{encoding::{Fixed, Range}, lower::Call, plan::PlanNode, refusal::Result};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "requantizing-concat",
        fault: "A Concat does not convert a part in another encoding that comes from a slice",
        remedy: "a Convert before it",
        workaround: convert_before_concat,
    },
    Erratum {
        name: "dropped-saturation",
        fault: "Two conversions with only movements between them become one, which no longer clips to the range between",
        remedy: "a copy between them",
        workaround: keep_saturation,
    },
    Erratum {
        name: "byte-volume",
        fault: "A Cast of five axes of 8-bit integers does not compile",
        remedy: "a Cast of four",
        workaround: cast_four_axes,
    },
];

fn convert_before_concat(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let result = node.outputs[0];
    let differs = |e: &Editor, part: TensorId| {
        e.tensor(part).data.is_none() && e.tensor(part).quantization != e.tensor(result).quantization
    };
    if !node.is(&["Concat"]) {
        return None;
    }
    e.again_with(node, differs, |e, part| e.call(Call::new("Convert"), &[part], result, &e.shape(part))).map(Ok)
}

/// The numbers that a tensor can hold.
fn range(e: &Editor, tensor: TensorId) -> Range {
    e.encoding(tensor).map_or(Range::ALL, Fixed::range)
}

/// A Relu or a Clip costs nothing where an encoding ends at its bounds, so the model's result can depend on this.
fn keep_saturation(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const MOVEMENTS: [&str; 5] = ["Gather", "Reshape", "StridedSlice", "Tile", "Transpose"];
    let x = *node.inputs.first().filter(|_| node.is(&["Convert", "Dequantize"]))?;
    let first = e.producer(e.source_behind(x, &MOVEMENTS)).filter(|it| it.is(&["Convert", "Quantize"]))?;
    let steps = [x, node.outputs[0]].into_iter().filter_map(|it| e.encoding(it)).map(Fixed::scale);
    let (between, step) = (range(e, x), steps.fold(0.0, f32::max));
    let reached = range(e, first.inputs[0]).within(range(e, node.outputs[0]));
    if Range::new(between.low - step, between.high + step).contains(reached) {
        return None;
    }
    Some(Ok(e.again_after_barrier(node)))
}

fn cast_four_axes(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (x, shape) = (*node.inputs.first()?, e.shape(node.outputs[0]));
    let is_byte = matches!(e.tensor(x).ty.dtype, DType::Int8 | DType::Uint8);
    if !node.is(&["Cast"]) || !is_byte || shape.len() < 5 || e.producer(x).is_some() {
        return None;
    }
    let merged = [&[shape[0] * shape[1]], &shape[2..]].concat();
    let bytes = e.reshape(x, &merged);
    let cast = e.again(node, &[bytes], &merged);
    let copy = e.barrier(cast);
    Some(Ok(e.reshape(copy, &shape)))
}
