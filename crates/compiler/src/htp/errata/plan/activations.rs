//! Faults in activation functions, most of which Qualcomm's compiler fuses with the layer before them.

use hexlift_tensor::Range;

use crate::{
    htp::{
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround},
        plan::PlanNode,
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "fused-clip",
        fault: "In fixed point, a Clip after a layer is dropped, so that only the ends of the encoding bound it",
        remedy: "a Maximum and a Minimum",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(clip_by_max_and_min),
    },
    Erratum {
        name: "fused-silu",
        fault: "In 16 bits, x·Sigmoid(x) after a convolution or a norm is wrong for many shapes",
        remedy: "a product of the Sigmoid with 1",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(unfuse_silu),
    },
    Erratum {
        name: "product-with-tanh",
        fault: "In 16 bits, a product with a Tanh after a convolution of a sequence is wrong, as in Mish",
        remedy: "a copy of the Tanh",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(unfuse_tanh),
    },
    Erratum {
        name: "tanh-of-sixteen",
        fault: "In 16 bits, a Tanh after a layer is wrong if they have one row of exactly 16 positions",
        remedy: "a copy before it",
        affects: Affected::seen(QAIRT_2_51, &[68, 75]),
        workaround: Workaround::Plan(part_tanh_from_layer),
    },
    Erratum {
        name: "table-of-volume",
        fault: "In fixed point, an activation between reshapes from and to five axes does not compile",
        remedy: "a copy before it",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(pin_reshape),
    },
    Erratum {
        name: "slopes-after-strides",
        fault: "In 16 bits, a PRelu after a convolution with both a dilation and a stride does not compile",
        remedy: "a copy between them",
        affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
        workaround: Workaround::Plan(unfuse_prelu),
    },
];

/// What the compiler moves other operators across.
const MOVEMENTS: [&str; 3] = ["Convert", "Reshape", "Transpose"];

fn clip_by_max_and_min(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let bounds = Range::new(
        node.float("min_value").ok_or(NoMatch)?,
        node.float("max_value").ok_or(NoMatch)?,
    );
    let mut x = node.inputs[0];
    let encoding = e.encoding(node.outputs[0]).ok_or(NoMatch)?;
    if e.encoding(x) != Some(encoding) {
        x = e.convert(x, encoding);
    }
    Ok(e.clamp(x, bounds))
}

fn unfuse_silu(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let &[a, b] = &node.inputs[..] else { return Err(NoMatch) };
    if !node.is(&["ElementWiseMultiply"]) || e.bits(a) != Some(16) {
        return Err(NoMatch);
    }
    let source = |tensor: TensorId| e.source_behind(tensor, &MOVEMENTS);
    let is_gate = |gate: TensorId, x: TensorId| {
        e.producer(source(gate))
            .is_some_and(|producer| producer.is(&["Sigmoid"]) && source(producer.inputs[0]) == source(x))
    };
    let (x, gate) = [(a, b), (b, a)]
        .into_iter()
        .find(|&(x, gate)| is_gate(gate, x))
        .ok_or(NoMatch)?;
    // In Qualcomm's simulation, a barrier costs nearly four times as much.
    let copy = e.times_one(gate);
    Ok(e.again(node, &[x, copy], &e.shape(node.outputs[0])))
}

fn unfuse_tanh(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    if !node.is(&["ElementWiseMultiply"]) {
        return Err(NoMatch);
    }
    let is_tanh = |e: &Editor, factor: TensorId| {
        e.bits(factor) == Some(16)
            && e.producer(e.source_behind(factor, &MOVEMENTS))
                .is_some_and(|producer| producer.is(&["Tanh"]))
    };
    e.again_with(node, is_tanh, Editor::barrier).ok_or(NoMatch)
}

fn part_tanh_from_layer(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    require(node.is(&["Tanh"]) && e.bits(node.inputs[0]) == Some(16))?;
    let x = node.inputs[0];
    let source = e.source_behind(x, &MOVEMENTS);
    let is_one_row = |tensor: TensorId| matches!(e.shape(tensor)[..], [16, _] | [_, 16, _] | [_, 1, 16, _]);
    // The compiler also fuses a layer with a sum or a Relu after it, so only an input is known to be safe.
    let is_computed = e.producer(source).is_some_and(|producer| !producer.is(&["Quantize"]));
    require(is_computed && (is_one_row(x) || is_one_row(source)))?;
    Ok(e.again_after_barrier(node))
}

fn pin_reshape(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let x = *node.inputs.first().ok_or(NoMatch)?;
    let reshape = e
        .producer(x)
        .filter(|producer| producer.is(&["Reshape"]))
        .ok_or(NoMatch)?;
    if !node.is(&["Prelu"]) || e.bits(x).is_none() || e.shape(reshape.inputs[0]).len() < 5 {
        return Err(NoMatch);
    }
    Ok(e.again_after_barrier(node))
}

fn unfuse_prelu(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    require(node.is(&["Prelu"]))?;
    let x = node.inputs[0];
    let window = e
        .producer(e.source_behind(x, &MOVEMENTS))
        .ok_or(NoMatch)?
        .window(e)
        .ok_or(NoMatch)?;
    let is_dilated = window.0.iter().any(|axis| axis.dilation > 1);
    let is_strided = window.0.iter().any(|axis| axis.stride > 1);
    require(e.bits(x) == Some(16) && is_dilated && is_strided)?;
    Ok(e.again_after_barrier(node))
}
