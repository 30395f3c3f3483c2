//! Computes a node in a wider number format, between conversions that keep the encodings around it.

use hexlift_tensor::{DType, FP16_MAX, QuantParams, Tensor, TensorType};

use super::shapes::is_elementwise;
use crate::{
    htp::{
        call::Call,
        editor::{Editor, TensorId},
        plan::PlanNode,
    },
    rewrite::{Miss::NoMatch, Outcome, require},
};

/// These only convert or relabel, so there is nothing to compute in another format.
const CONVERSIONS: [&str; 5] = ["Cast", "Convert", "Dequantize", "Quantize", "Reshape"];

/// In fp16 these are right for all values only with what the passes put around them, which an edit of the plan lacks.
const GUARDED_IN_FP16: [&str; 9] = [
    "CumulativeSum",
    "ElementWiseAtan",
    "ElementWiseCos",
    "ElementWiseDivide",
    "ElementWiseExp",
    "ElementWiseLog",
    "ElementWisePower",
    "ElementWiseSin",
    "Tanh",
];

pub(super) fn compute_in_16_bits(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    require(!node.is(&CONVERSIONS))?;
    // The weights of a layer or a norm keep their 8 bits beside activations of 16.
    let has_weights = !is_elementwise(node) && !node.is(&["Concat", "Gather"]);
    // So does the second operand of a MatMul, which in 16 bits would have to be symmetric.
    let count = if node.is(&["MatMul"]) { 1 } else { node.inputs.len() };
    let mut operands = node.inputs.clone();
    for operand in &mut operands[..count] {
        let Some(narrow) = e.encoding(*operand).filter(|encoding| encoding.bits == 8) else {
            continue;
        };
        let wide = narrow.with_bits(16);
        *operand = match e.tensor(*operand).data.clone() {
            Some(_) if has_weights => continue,
            Some(values) => {
                let model = e.encoded(values.shape(), wide);
                e.constant_like(model, values.cast(wide.dtype()).map(|value| 256.0 * value))
            }
            None => e.convert(*operand, wide),
        };
    }
    require(operands != node.inputs)?;

    let shape = e.shape(node.outputs[0]);
    let Some(narrow) = e.encoding(node.outputs[0]).filter(|encoding| encoding.bits == 8) else {
        return Ok(e.again(node, &operands, &shape));
    };
    let mut widened = node.clone();
    widened.outputs[0] = e.encoded(&shape, narrow.with_bits(16));
    let result = e.again(&widened, &operands, &shape);
    Ok(e.convert(result, narrow))
}

fn dequantized(values: &Tensor, params: &QuantParams) -> Tensor {
    let scales = params.scales.broadcast(values.shape()).to_f64();
    let zero_points = params.zero_points.broadcast(values.shape()).to_f64();
    let mut reals = values.to_f64();
    for (at, real) in reals.iter_mut().enumerate() {
        *real = (*real - zero_points[at]) * scales[at];
    }
    Tensor::from_reals(DType::Float32, values.shape(), reals)
}

pub(super) fn compute_in_fp16(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    require(!node.is(&CONVERSIONS) && !node.is(&GUARDED_IN_FP16))?;
    let fits = |magnitude: f32| require(f64::from(magnitude) <= FP16_MAX);
    let mut operands = node.inputs.clone();
    for operand in &mut operands {
        let tensor = e.tensor(*operand).clone();
        let Some(params) = &tensor.quantization else { continue };
        let model = e.add_tensor(TensorType::new(DType::Float16, tensor.ty.shape.clone()));
        *operand = if let Some(values) = &tensor.data {
            let reals = dequantized(values, params);
            fits(reals.largest_magnitude())?;
            e.constant_like(model, reals)
        } else {
            fits(params.encoding().ok_or(NoMatch)?.range().magnitude())?;
            e.call(Call::new("Dequantize"), &[*operand], model, &tensor.ty.shape)
        };
    }
    require(operands != node.inputs)?;

    let output = node.outputs[0];
    let shape = e.shape(output);
    let Some(encoding) = e.encoding(output) else {
        return Ok(e.again(node, &operands, &shape));
    };
    fits(encoding.range().magnitude())?;
    let mut in_floats = node.clone();
    in_floats.outputs[0] = e.add_tensor(TensorType::new(DType::Float16, shape.clone()));
    let result = e.again(&in_floats, &operands, &shape);
    Ok(e.call(Call::new("Quantize"), &[result], output, &shape))
}
