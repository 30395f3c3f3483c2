//! The operators of a model that is already quantized. Each is read as its float form between a dequantization and a
//! quantization.

use hexlift_diag::Code;
use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    nn::{self, LinearQuantization, QuantizedType},
};
use hexlift_onnx::{dtype_from_code, four_bit_holder};
use hexlift_tensor::{DType, Tensor};

use super::{
    Family,
    Import::{self, One},
    import_as,
};
use crate::onnx::{
    Binding,
    node::{Node, resolve_axis},
};

const QUANTIZE: (&str, Import) = ("QuantizeLinear", Import::Quantized(quantize_linear));
const DEQUANTIZE: (&str, Import) = ("DequantizeLinear", Import::Quantized(dequantize_linear));

pub(super) const OPERATORS: Family = &[
    DEQUANTIZE,
    ("QLinearConv", One(conv)),
    ("QLinearMatMul", One(matmul)),
    QUANTIZE,
];

/// What ONNX Runtime's quantizer writes besides.
pub(super) const MICROSOFT: Family = &[
    DEQUANTIZE,
    ("QGemm", One(gemm)),
    ("QLinearAdd", One(|g, n| in_floats(g, n, "Add", &[0, 3], 6))),
    ("QLinearAveragePool", One(|g, n| pool(g, n, "AveragePool"))),
    (
        "QLinearConcat",
        One(|g, n| in_floats(g, n, "Concat", &Vec::from_iter((2..n.input_count()).step_by(3)), 0)),
    ),
    ("QLinearGlobalAveragePool", One(|g, n| pool(g, n, "GlobalAveragePool"))),
    ("QLinearLeakyRelu", One(|g, n| in_floats(g, n, "LeakyRelu", &[0], 3))),
    ("QLinearMul", One(|g, n| in_floats(g, n, "Mul", &[0, 3], 6))),
    ("QLinearSigmoid", One(|g, n| in_floats(g, n, "Sigmoid", &[0], 3))),
    ("QLinearSoftmax", One(softmax)),
    ("QLinearWhere", One(select)),
    QUANTIZE,
];

/// Reads the scale at `index` and the zero point after it, for the tensor `x`.
fn quantization(g: &Graph, node: &Node, x: Value, index: usize, axis: i64) -> Result<LinearQuantization> {
    let scales = node.constant(g, index)?;
    ensure!(
        scales.dtype().is_float() && scales.ty().elements() > 0,
        "its scale is {}",
        scales.ty()
    );
    if let Some(scale) = scales
        .floats()
        .iter()
        .find(|scale| !(scale.is_finite() && **scale > 0.0))
    {
        let reason = format!(
            "its scale `{}` holds {scale}, which is not a positive number",
            node.input_name(index)
        );
        let advice = "Quantize the model again. A scale of zero comes from a tensor that was constant in calibration.";
        return Err(NodeError::new(Code::EncodingsUnreadable, reason, advice));
    }
    let zero_points = node
        .optional_constant(g, index + 1)?
        .unwrap_or_else(|| Tensor::scalar(DType::Uint8, 0.0));
    ensure!(zero_points.ty().elements() > 0, "its zero point is empty");
    Ok(LinearQuantization {
        scales,
        zero_points,
        // In LPBQ the scales are themselves dequantized, from small integers.
        base_scales: g.quant_params(node.input(index)?).map(|params| params.scales.clone()),
        // A single scale comes with the default axis, which its tensor need not have.
        axis: resolve_axis(axis, g.rank(x)).ok(),
        block_size: None,
    })
}

/// The parameters of a QuantizeLinear or a DequantizeLinear.
fn linear_quantization(g: &Graph, node: &Node) -> Result<LinearQuantization> {
    let block_size = node.size_unless_zero("block_size")?;
    let axis = node.int("axis")?.unwrap_or(1);
    Ok(LinearQuantization {
        block_size,
        ..quantization(g, node, node.input(0)?, 1, axis)?
    })
}

fn quantized_type(dtype: DType, has_four_bits: bool) -> QuantizedType {
    if has_four_bits {
        QuantizedType { dtype, bits: 4 }
    } else {
        dtype.into()
    }
}

fn output_type(node: &Node) -> Result<Option<QuantizedType>> {
    let Some(code) = node
        .int("output_dtype")?
        .filter(|&code| code != 0)
        .map(|code| code as i32)
    else {
        return Ok(None);
    };
    let dtype = four_bit_holder(code).map_or_else(|| dtype_from_code(code), Ok);
    let dtype =
        dtype.map_err(|name| NodeError::unsupported(format!("the NPU has no {name}"), "Quantize to integers."))?;
    Ok(Some(quantized_type(dtype, four_bit_holder(code).is_some())))
}

fn quantize_linear(g: &mut Graph, node: &Node, has_four_bits: bool) -> Result<Binding> {
    // The first is only for 8-bit floats, and the division that the second sets is exact to within an LSB either way.
    node.ignore("saturate");
    node.ignore("precision");
    let quantization = linear_quantization(g, node)?;
    let ty = output_type(node)?.unwrap_or(quantized_type(quantization.zero_points.dtype(), has_four_bits));
    let quantized = nn::quantize(g, node.input(0)?, &quantization, ty)?;
    Ok(if ty.bits == 4 {
        Binding::FourBit(quantized)
    } else {
        Binding::Value(quantized)
    })
}

fn dequantize_linear(g: &mut Graph, node: &Node, has_four_bits: bool) -> Result<Binding> {
    let x = node.input(0)?;
    let quantization = linear_quantization(g, node)?;
    let output_type = output_type(node)?;
    let mut reals = nn::dequantize(g, x, &quantization, quantized_type(g.dtype(x), has_four_bits).bits)?;
    if let Some(ty) = output_type {
        reals = g.cast(reals, ty.dtype)?;
    }
    Ok(Binding::Value(reals))
}

/// The floats for the input at `index`, which its scale and zero point follow.
fn operand(g: &mut Graph, node: &Node, index: usize, axis: i64) -> Result<Value> {
    let x = node.input(index)?;
    let quantization = quantization(g, node, x, index + 1, axis)?;
    nn::dequantize(g, x, &quantization, QuantizedType::from(g.dtype(x)).bits)
}

/// The integers for `y`, by the scale at `index`. With no zero point they have the type of the input `like`.
fn result(g: &mut Graph, node: &Node, y: Value, index: usize, like: usize) -> Result<Value> {
    let dtype = g.dtype(node.optional(index + 1).map_or_else(|| node.input(like), Ok)?);
    let quantization = quantization(g, node, y, index, 0)?;
    nn::quantize(g, y, &quantization, dtype.into())
}

/// Imports the standard operator `op_type` on the dequantized `inputs`. Its result's scale is input `output`.
fn in_floats(g: &mut Graph, node: &Node, op_type: &str, inputs: &[usize], output: usize) -> Result<Value> {
    let reals = inputs
        .iter()
        .map(|&index| operand(g, node, index, -1))
        .collect::<Result<Vec<_>>>()?;
    let y = import_as(op_type, g, &node.with_inputs(reals))?;
    result(g, node, y, output, inputs[0])
}

/// An int32 bias, whose scale is that of the two factors together.
fn bias(g: &mut Graph, node: &Node, index: usize) -> Result<Option<Value>> {
    let Some(quantized) = node.optional(index) else {
        return Ok(None);
    };
    let a = node.input(1)?;
    let b = node.input(4)?;
    let scale = g.mul(a, b)?;
    let integers = g.cast(quantized, g.dtype(a))?;
    g.mul(integers, scale).map(Some)
}

fn conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let operands = [operand(g, node, 0, 1)?, operand(g, node, 3, 0)?]
        .into_iter()
        .chain(bias(g, node, 8)?);
    let y = import_as("Conv", g, &node.with_inputs(operands))?;
    result(g, node, y, 6, 0)
}

fn matmul(g: &mut Graph, node: &Node) -> Result<Value> {
    let operands = [operand(g, node, 0, -2)?, operand(g, node, 3, -1)?];
    let y = import_as("MatMul", g, &node.with_inputs(operands))?;
    result(g, node, y, 6, 0)
}

fn gemm(g: &mut Graph, node: &Node) -> Result<Value> {
    let columns = if node.flag("transB", false)? { 0 } else { 1 };
    let operands = [operand(g, node, 0, 0)?, operand(g, node, 3, columns)?];
    let alpha = node.float("alpha", 1.0)?;
    let bias = bias(g, node, 6)?.map(|bias| g.scale(bias, alpha.into())).transpose()?;
    let y = import_as("Gemm", g, &node.with_inputs(operands.into_iter().chain(bias)))?;
    if node.optional(7).is_some() {
        result(g, node, y, 7, 0)
    } else {
        Ok(y)
    }
}

fn pool(g: &mut Graph, node: &Node, op_type: &str) -> Result<Value> {
    if node.flag("channels_last", false)? {
        return Err(NodeError::unsupported(
            "it was made channels-last for a CPU",
            "Compile the model as the quantizer wrote it.",
        ));
    }
    in_floats(g, node, op_type, &[0], 3)
}

fn softmax(g: &mut Graph, node: &Node) -> Result<Value> {
    let mut inner = node.with_inputs([operand(g, node, 0, 1)?]);
    inner.opset = node.int("opset")?.unwrap_or(node.opset);
    let y = import_as("Softmax", g, &inner)?;
    result(g, node, y, 3, 0)
}

fn select(g: &mut Graph, node: &Node) -> Result<Value> {
    let then = operand(g, node, 1, 1)?;
    let otherwise = operand(g, node, 4, 1)?;
    let y = g.select(node.input(0)?, then, otherwise)?;
    result(g, node, y, 7, 1)
}
