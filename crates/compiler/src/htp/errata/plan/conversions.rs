//! Faults where a tensor changes its encoding or its type.

use hexlift_tensor::{DType, Encoding, Range};

use crate::{
    htp::{
        call::Call,
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround},
        plan::{PlanNode, Role},
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "maximum-of-bytes",
        fault: "In 8 bits, the Maximum or Minimum of two images is wrong for some shapes",
        remedy: "the same in 16 bits",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(compare_in_16_bits),
    },
    Erratum {
        name: "requantizing-concat",
        fault: "A Concat does not convert a part in another encoding that comes from a slice",
        remedy: "a Convert before it",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(convert_before_concat),
    },
    Erratum {
        name: "folded-convert",
        fault: "A Convert to a narrower range is folded into what reads it, which then loses precision and no longer clips",
        remedy: "a copy after it",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(pin_convert),
    },
    Erratum {
        name: "dropped-saturation",
        fault: "A Quantize and the next conversion become one, which no longer clips to the range between",
        remedy: "a copy between them",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(keep_saturation),
    },
    Erratum {
        name: "byte-volume",
        fault: "A Cast of five axes of 8-bit integers does not compile",
        remedy: "a Cast of four",
        affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(cast_four_axes),
    },
];

fn convert_before_concat(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let result = node.outputs[0];
    let differs = |e: &Editor, part: TensorId| {
        e.tensor(part).data.is_none() && e.tensor(part).quantization != e.tensor(result).quantization
    };
    if !node.is(&["Concat"]) {
        return Err(NoMatch);
    }
    e.again_with(node, differs, |e, part| {
        e.call(Call::new("Convert"), &[part], result, &e.shape(part))
    })
    .ok_or(NoMatch)
}

fn compare_in_16_bits(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let (&[a, b], narrow) = (&node.inputs[..], e.encoding(node.outputs[0]).ok_or(NoMatch)?) else {
        return Err(NoMatch);
    };
    if !node.is(&["ElementWiseMaximum", "ElementWiseMinimum"]) || narrow.bits > 8 || e.tensor(b).ty.elements() == 1 {
        return Err(NoMatch);
    }
    let wide = narrow.with_bits(16);
    let operands = [a, b].map(|operand| match e.tensor(operand).data.clone() {
        Some(values) => {
            let model = e.encoded(values.shape(), wide);
            e.constant_like(model, values.cast(wide.dtype()).map(|value| 256.0 * value))
        }
        None => e.convert(operand, wide),
    });
    let shape = e.shape(node.outputs[0]);
    let widened = PlanNode {
        outputs: vec![e.encoded(&shape, wide)],
        ..node.clone()
    };
    let result = e.again(&widened, &operands, &shape);
    Ok(e.convert(result, narrow))
}

/// Whether one encoding holds numbers that lie more than one LSB outside another.
fn reaches_beyond(wide: Encoding, narrow: Encoding) -> bool {
    let lsb = wide.scale.max(narrow.scale);
    let kept = narrow.range();
    !Range::new(kept.low - lsb, kept.high + lsb).contains(wide.range())
}

/// A Relu or a Clip is lowered to a Convert where an encoding ends at its bounds, so the result depends on the clipping.
fn pin_convert(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    require(node.is(&["Convert"]))?;
    let x = node.inputs[0];
    let from = e.encoding(x).ok_or(NoMatch)?;
    let to = e.encoding(node.outputs[0]).ok_or(NoMatch)?;
    // A flag or a count that was just cast uses little of its range.
    let is_cast = e.producer(x).is_some_and(|producer| producer.is(&["Cast"]));
    if !reaches_beyond(from, to) || is_cast || e.tensor(node.outputs[0]).role == Role::Output {
        return Err(NoMatch);
    }
    // Two such copies of a small input, as in a PRelu, crash the compiler unless they are flat.
    const MOST_FLATTENED: usize = 8192;
    let shape = e.shape(x);
    let elements = e.tensor(x).ty.elements();
    let is_input = e.producer(x).is_some_and(|producer| producer.is(&["Quantize"]));
    let copy_shape = if is_input && to.bits == 16 && elements <= MOST_FLATTENED {
        vec![elements]
    } else {
        shape.clone()
    };
    let source = e.reshape(x, &copy_shape);
    let converted = e.again(node, &[source], &copy_shape);
    let copy = e.barrier(converted);
    Ok(e.reshape(copy, &shape))
}

/// A Relu or a Clip of an input costs nothing where the input's encoding ends at its bounds.
fn keep_saturation(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    const MOVEMENTS: [&str; 5] = ["Gather", "Reshape", "StridedSlice", "Tile", "Transpose"];
    require(node.is(&["Convert", "Dequantize"]))?;
    let x = node.inputs[0];
    require(
        e.producer(e.source_behind(x, &MOVEMENTS))
            .is_some_and(|producer| producer.is(&["Quantize"])),
    )?;
    let between = e.encoding(x).ok_or(NoMatch)?;
    let is_lost = e
        .encoding(node.outputs[0])
        .is_none_or(|last| reaches_beyond(last, between));
    require(is_lost)?;
    Ok(e.again_after_barrier(node))
}

fn cast_four_axes(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let x = *node.inputs.first().ok_or(NoMatch)?;
    let shape = e.shape(node.outputs[0]);
    let is_byte = matches!(e.tensor(x).ty.dtype, DType::Int8 | DType::Uint8);
    if !node.is(&["Cast"]) || !is_byte || shape.len() < 5 || e.producer(x).is_some() {
        return Err(NoMatch);
    }
    let merged = [&[shape[0] * shape[1]], &shape[2..]].concat();
    let bytes = e.reshape(x, &merged);
    let cast = e.again(node, &[bytes], &merged);
    let copy = e.barrier(cast);
    Ok(e.reshape(copy, &shape))
}
