//! The operators of a model that is already quantized. Each is read as its float twin between roundings.

use hexlift_diag::Code;
use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, Op, Quantize},
};
use hexlift_onnx::{dtype_from_code, four_bit_holder};
use hexlift_tensor::{DType, Encoding, QuantParams, Range, Tensor, spread};

use super::{
    Family,
    Import::{self, One},
    import_as,
};
use crate::onnx::node::{Node, resolve_axis, size};

const QUANTIZE: (&str, Import) = ("QuantizeLinear", Import::Steps(quantize_linear));
const DEQUANTIZE: (&str, Import) = ("DequantizeLinear", Import::Steps(dequantize_linear));

pub(super) const OPERATORS: Family =
    &[DEQUANTIZE, ("QLinearConv", One(conv)), ("QLinearMatMul", One(matmul)), QUANTIZE];

/// What ONNX Runtime's quantizer writes besides.
pub(super) const MICROSOFT: Family = &[
    DEQUANTIZE,
    ("QGemm", One(gemm)),
    ("QLinearAdd", One(|g, n| wrapped(g, n, "Add", &[0, 3], 6))),
    ("QLinearAveragePool", One(|g, n| pool(g, n, "AveragePool"))),
    ("QLinearConcat", One(|g, n| wrapped(g, n, "Concat", &Vec::from_iter((2..n.input_count()).step_by(3)), 0))),
    ("QLinearGlobalAveragePool", One(|g, n| pool(g, n, "GlobalAveragePool"))),
    ("QLinearLeakyRelu", One(|g, n| wrapped(g, n, "LeakyRelu", &[0], 3))),
    ("QLinearMul", One(|g, n| wrapped(g, n, "Mul", &[0, 3], 6))),
    ("QLinearSigmoid", One(|g, n| wrapped(g, n, "Sigmoid", &[0], 3))),
    ("QLinearSoftmax", One(softmax)),
    ("QLinearWhere", One(select)),
    QUANTIZE,
];

/// A scale and a zero point, as two inputs of a node give them.
struct Parameters {
    scale: Value,
    scales: Tensor,
    zero_points: Tensor,
    axis: i64,
    block_size: Option<usize>,
}

impl Parameters {
    fn read(g: &Graph, node: &Node, index: usize, axis: i64) -> Result<Self> {
        let (scale, scales) = (node.input(index)?, node.constant(g, index)?);
        ensure!(scales.dtype().is_float() && scales.ty().elements() > 0, "its scale is {}", scales.ty());
        if let Some(scale) = scales.floats().iter().find(|it| !(it.is_finite() && **it > 0.0)) {
            let reason =
                format!("its scale `{}` holds {scale}, which is not a positive number", node.input_name(index));
            let advice =
                "Quantize the model again. A scale of zero comes from a tensor that was constant in calibration.";
            return Err(NodeError::new(Code::EncodingsUnreadable, reason, advice));
        }
        let zero_points = node.optional_constant(g, index + 1)?.unwrap_or_else(|| Tensor::scalar(DType::Uint8, 0.0));
        ensure!(zero_points.ty().elements() > 0, "its zero point is empty");
        Ok(Self { scale, scales, zero_points, axis, block_size: None })
    }

    fn of_linear(g: &Graph, node: &Node) -> Result<Self> {
        let block_size = Some(size("block size", node.int("block_size")?.unwrap_or(0), 0)?).filter(|&size| size > 0);
        Ok(Self { block_size, ..Self::read(g, node, 1, node.int("axis")?.unwrap_or(1))? })
    }

    fn spread(&self, numbers: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let axis = if numbers.ty().elements() == 1 { 0 } else { resolve_axis(self.axis, shape.len())? };
        let misfit = || NodeError::invalid(format!("its scale or zero point {} does not fit {shape:?}", numbers.ty()));
        spread(numbers, shape, axis, self.block_size).ok_or_else(misfit)
    }

    fn grid(&self, g: &Graph, shape: &[usize], dtype: DType, bits: u8) -> Result<QuantParams> {
        let lowest = lowest_step(dtype, bits);
        let zero_points = self.zero_points.cast(DType::Float32).map(|point| point - lowest);
        // In LPBQ the scales are themselves dequantized, from small integers.
        let base_scales = g.quant_params(self.scale).map(|it| self.spread(&it.scales, shape)).transpose()?;
        Ok(QuantParams {
            signed: false,
            bits,
            scales: self.spread(&self.scales, shape)?,
            zero_points: self.spread(&zero_points, shape)?,
            base_scales,
        })
    }

    fn fixed(&self, dtype: DType, bits: u8) -> Result<Encoding> {
        let [scales, zero_points] = [&self.scales, &self.zero_points].map(Range::of_tensor);
        if scales.low != scales.high || zero_points.low != zero_points.high {
            let reason = "it has several scales for a tensor that is not constant, and the NPU takes one";
            return Err(NodeError::unsupported(reason, "Quantize activations per tensor."));
        }
        let zero_point = (f64::from(zero_points.low) - lowest_step(dtype, bits)) as i32;
        ensure!(
            bits <= 16 && (0..1 << bits).contains(&zero_point),
            "it is not defined for {dtype} with that zero point"
        );
        Ok(Encoding::new(bits, scales.low, zero_point))
    }
}

fn lowest_step(dtype: DType, bits: u8) -> f64 {
    if dtype.integer_range().is_some_and(|range| *range.start() < 0) { -f64::from(bits - 1).exp2() } else { 0.0 }
}

fn bits_of(dtype: DType, has_four_bits: bool) -> u8 {
    if has_four_bits { 4 } else { 8 * dtype.size() as u8 }
}

fn output_dtype(node: &Node) -> Result<Option<(DType, bool)>> {
    let Some(code) = node.int("output_dtype")?.filter(|&code| code != 0).map(|code| code as i32) else {
        return Ok(None);
    };
    let dtype = four_bit_holder(code).map_or_else(|| dtype_from_code(code), Ok);
    let dtype =
        dtype.map_err(|name| NodeError::unsupported(format!("the NPU has no {name}"), "Quantize to integers."))?;
    Ok(Some((dtype, four_bit_holder(code).is_some())))
}

fn quantize_linear(g: &mut Graph, node: &Node, has_four_bits: bool) -> Result<(Value, bool)> {
    // The first is only for 8-bit floats, and the division that the second sets is exact to within a step either way.
    node.ignore("saturate");
    node.ignore("precision");
    let parameters = Parameters::of_linear(g, node)?;
    let (dtype, has_four_bits) = output_dtype(node)?.unwrap_or((parameters.zero_points.dtype(), has_four_bits));
    Ok((quantize(g, node.input(0)?, &parameters, dtype, bits_of(dtype, has_four_bits))?, has_four_bits))
}

fn dequantize_linear(g: &mut Graph, node: &Node, has_four_bits: bool) -> Result<(Value, bool)> {
    let (x, parameters) = (node.input(0)?, Parameters::of_linear(g, node)?);
    let reals = dequantize(g, x, &parameters, bits_of(g.dtype(x), has_four_bits))?;
    Ok((output_dtype(node)?.map_or(Ok(reals), |(dtype, _)| g.cast(reals, dtype))?, false))
}

fn quantize(g: &mut Graph, x: Value, parameters: &Parameters, dtype: DType, bits: u8) -> Result<Value> {
    ensure!(dtype.is_integer() && bits <= 16, "it cannot quantize to {dtype}");
    if let Some(constant) = &g.tensor(x).cloned() {
        g.workload.add_constant(constant.ty().elements())?;
        let grid = parameters.grid(g, constant.shape(), dtype, bits)?;
        let [reals, scales, zeros] = [&grid.fake_quant(constant), &grid.scales, &grid.zero_points].map(Tensor::to_f64);
        let steps = (0..reals.len()).map(|i| (reals[i] / scales[i]).round() + zeros[i] + lowest_step(dtype, bits));
        return Ok(g.constant(Tensor::from_reals(dtype, constant.shape(), steps)));
    }
    // The rounding belongs to the layer that it follows, which is the one to name if it goes wrong.
    let fixed = parameters.fixed(dtype, bits)?;
    let rounded = g.on_behalf_of(x, |g| g.fake_quant(x, fixed))?;
    g.apply(Quantize(fixed, dtype), &[rounded])
}

fn dequantize(g: &mut Graph, x: Value, parameters: &Parameters, bits: u8) -> Result<Value> {
    let (dtype, float) = (g.dtype(x), parameters.scales.dtype());
    ensure!(dtype.is_integer(), "it cannot dequantize {dtype}");
    if let Some(steps) = g.tensor(x).cloned() {
        g.workload.add_constant(steps.ty().elements())?;
        let shape = steps.shape();
        let (scales, zeros) =
            (parameters.spread(&parameters.scales, shape)?, parameters.spread(&parameters.zero_points, shape)?);
        let (steps, scales, zeros) = (steps.floats(), scales.floats(), zeros.floats());
        let reals =
            steps.iter().zip(scales.iter().zip(zeros.iter())).map(|(step, (scale, zero))| (step - zero) * scale);
        let grid = (bits <= 16).then(|| parameters.grid(g, shape, dtype, bits)).transpose()?;
        return Ok(g.constant_with_params(Tensor::from_vec(shape, reals.collect()).cast(float), grid));
    }
    let (fixed, operands) = (parameters.fixed(dtype, bits)?, g.operands(x).to_vec());
    // Integers that were only rearranged since they were made are the same as the floats rearranged.
    let rearranged = match g.op(x).cloned() {
        Some(Op::Quantize(Quantize(made, _))) if made == fixed => return g.cast(operands[0], float),
        Some(op) if op.only_selects() => Some((op, 1)),
        Some(op @ Op::Concat(_)) => Some((op, operands.len())),
        _ => None,
    };
    if let Some((op, count)) = rearranged {
        let reals =
            operands[..count].iter().map(|&it| dequantize(g, it, parameters, bits)).collect::<Result<Vec<_>>>()?;
        let result = g.apply(op, &[&reals, &operands[count..]].concat())?;
        return g.fake_quant(result, fixed);
    }
    let counts = g.cast(x, DType::Float32)?;
    let counts = g.fake_quant(counts, Encoding::new(bits, 1.0, -lowest_step(dtype, bits) as i32))?;
    let centred = g.with_scalar(Binary::Sub, counts, parameters.zero_points.to_f64()[0])?;
    let whole = g.fake_quant(centred, Encoding::new(bits, 1.0, fixed.zero_point))?;
    let reals = g.scale(whole, fixed.scale.into())?;
    g.fake_quant(reals, fixed).and_then(|rounded| g.cast(rounded, float))
}

/// The floats for the input at `index`, which its scale and zero point follow.
fn operand(g: &mut Graph, node: &Node, index: usize, axis: i64) -> Result<Value> {
    let x = node.input(index)?;
    dequantize(g, x, &Parameters::read(g, node, index + 1, axis)?, bits_of(g.dtype(x), false))
}

/// The integers for `y`, by the scale at `index`. With no zero point they have the type of the input `like`.
fn result(g: &mut Graph, node: &Node, y: Value, index: usize, like: usize) -> Result<Value> {
    let dtype = g.dtype(node.optional(index + 1).map_or_else(|| node.input(like), Ok)?);
    quantize(g, y, &Parameters::read(g, node, index, 0)?, dtype, bits_of(dtype, false))
}

fn wrapped(g: &mut Graph, node: &Node, op_type: &str, inputs: &[usize], output: usize) -> Result<Value> {
    let reals = inputs.iter().map(|&index| operand(g, node, index, -1)).collect::<Result<Vec<_>>>()?;
    let y = import_as(op_type, g, &node.with_inputs(reals))?;
    result(g, node, y, output, inputs[0])
}

/// An int32 bias, whose scale is that of the two factors together.
fn bias(g: &mut Graph, node: &Node, index: usize) -> Result<Option<Value>> {
    let Some(steps) = node.optional(index) else { return Ok(None) };
    let (a, b) = (node.input(1)?, node.input(4)?);
    let (scale, counts) = (g.mul(a, b)?, g.cast(steps, g.dtype(a))?);
    g.mul(counts, scale).map(Some)
}

fn conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let operands = [operand(g, node, 0, 1)?, operand(g, node, 3, 0)?].into_iter().chain(bias(g, node, 8)?);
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
    let (operands, alpha) = ([operand(g, node, 0, 0)?, operand(g, node, 3, columns)?], node.float("alpha", 1.0)?);
    let bias = bias(g, node, 6)?.map(|bias| g.scale(bias, alpha.into())).transpose()?;
    let y = import_as("Gemm", g, &node.with_inputs(operands.into_iter().chain(bias)))?;
    if node.optional(7).is_some() { result(g, node, y, 7, 0) } else { Ok(y) }
}

fn pool(g: &mut Graph, node: &Node, op_type: &str) -> Result<Value> {
    if node.flag("channels_last", false)? {
        return Err(NodeError::unsupported(
            "it was made channels-last for a CPU",
            "Compile the model as the quantizer wrote it.",
        ));
    }
    wrapped(g, node, op_type, &[0], 3)
}

fn softmax(g: &mut Graph, node: &Node) -> Result<Value> {
    let mut inner = node.with_inputs([operand(g, node, 0, 1)?]);
    inner.opset = node.int("opset")?.unwrap_or(node.opset);
    let y = import_as("Softmax", g, &inner)?;
    result(g, node, y, 3, 0)
}

fn select(g: &mut Graph, node: &Node) -> Result<Value> {
    let (then, otherwise) = (operand(g, node, 1, 1)?, operand(g, node, 4, 1)?);
    let y = g.select(node.input(0)?, then, otherwise)?;
    result(g, node, y, 7, 1)
}
