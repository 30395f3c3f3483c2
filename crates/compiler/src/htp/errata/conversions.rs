//! Faults where a tensor changes its encoding or its type.

use hexlift_ir::Result;
use hexlift_tensor::{DType, Encoding, Range};

use super::{
    Erratum,
    editor::{Editor, TensorId},
};
use crate::htp::{
    call::Call,
    plan::{PlanNode, Role},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "maximum-of-bytes",
        fault: "In 8 bits, the Maximum or Minimum of two images is wrong for some shapes",
        remedy: "the same in 16 bits",
        workaround: compare_in_16_bits,
    },
    Erratum {
        name: "requantizing-concat",
        fault: "A Concat does not convert a part in another encoding that comes from a slice",
        remedy: "a Convert before it",
        workaround: convert_before_concat,
    },
    Erratum {
        name: "folded-convert",
        fault: "A Convert to a narrower range is folded into what reads it, which then loses precision and no longer clips",
        remedy: "a copy after it",
        workaround: hold_convert,
    },
    Erratum {
        name: "dropped-saturation",
        fault: "A Quantize and the next conversion become one, which no longer clips to the range between",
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

fn compare_in_16_bits(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let (&[a, b], narrow) = (&node.inputs[..], e.encoding(node.outputs[0])?) else { return None };
    if !node.is(&["ElementWiseMaximum", "ElementWiseMinimum"]) || narrow.bits > 8 || e.tensor(b).ty.elements() == 1 {
        return None;
    }
    let wide = narrow.with_bits(16);
    let operands = [a, b].map(|operand| match e.tensor(operand).data.clone() {
        Some(steps) => {
            let model = e.encoded(steps.shape(), wide);
            e.constant_like(model, steps.cast(wide.dtype()).map(|step| 256.0 * step))
        }
        None => e.convert(operand, wide),
    });
    let shape = e.shape(node.outputs[0]);
    let widened = PlanNode { outputs: vec![e.encoded(&shape, wide)], ..node.clone() };
    let result = e.again(&widened, &operands, &shape);
    Some(Ok(e.convert(result, narrow)))
}

/// Whether one encoding holds numbers that lie more than a step outside another.
fn reaches_beyond(wide: Encoding, narrow: Encoding) -> bool {
    let (step, kept) = (wide.scale.max(narrow.scale), narrow.range());
    !Range::new(kept.low - step, kept.high + step).contains(wide.range())
}

/// A Relu or a Clip is lowered to a Convert where an encoding ends at its bounds, so the result depends on the clipping.
fn hold_convert(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    let x = *node.inputs.first().filter(|_| node.is(&["Convert"]))?;
    let (from, to) = (e.encoding(x)?, e.encoding(node.outputs[0])?);
    // A flag or a count that was just cast uses little of its range.
    let is_cast = e.producer(x).is_some_and(|it| it.is(&["Cast"]));
    if !reaches_beyond(from, to) || is_cast || e.tensor(node.outputs[0]).role == Role::Output {
        return None;
    }
    // Two such copies of a small input, as in a PRelu, crash the compiler unless they are flat.
    const MOST_FLATTENED: usize = 8192;
    let (shape, elements) = (e.shape(x), e.tensor(x).ty.elements());
    let is_input = e.producer(x).is_some_and(|it| it.is(&["Quantize"]));
    let held_shape =
        if is_input && to.bits == 16 && elements <= MOST_FLATTENED { vec![elements] } else { shape.clone() };
    let source = e.reshape(x, &held_shape);
    let converted = e.again(node, &[source], &held_shape);
    let copy = e.barrier(converted);
    Some(Ok(e.reshape(copy, &shape)))
}

/// A Relu or a Clip of an input costs nothing where the input's encoding ends at its bounds.
fn keep_saturation(e: &mut Editor, node: &PlanNode) -> Option<Result<TensorId>> {
    const MOVEMENTS: [&str; 5] = ["Gather", "Reshape", "StridedSlice", "Tile", "Transpose"];
    let x = *node.inputs.first().filter(|_| node.is(&["Convert", "Dequantize"]))?;
    e.producer(e.source_behind(x, &MOVEMENTS)).filter(|it| it.is(&["Quantize"]))?;
    let between = e.encoding(x)?;
    let is_lost = e.encoding(node.outputs[0]).is_none_or(|last| reaches_beyond(last, between));
    is_lost.then(|| Ok(e.again_after_barrier(node)))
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
