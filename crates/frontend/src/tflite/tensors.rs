//! What a file says of a tensor, applied to a value: its type, its elements and its quantization.

use hexlift_diag::Code;
use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value, check_size, ensure,
    nn::{self, BlockWeights, LinearQuantization, QuantizedType},
};
use hexlift_tensor::{DType, Tensor, TensorType};
use hexlift_tflite::{Blocks, ElementType, Quantization, Subgraph, TensorInfo};

/// Whether it has integers that stand for real numbers. LiteRT ignores the scale of a float.
pub(super) fn is_quantized(info: &TensorInfo) -> bool {
    info.quantization.is_some()
        && (info.element == ElementType::INT4 || info.element.dtype().is_some_and(DType::is_integer))
}

fn stored_type(info: &TensorInfo) -> Result<QuantizedType> {
    let unsupported = |what: String| NodeError::unsupported(format!("`{}` has {what}", info.name), MOVE_OUT);
    match (info.unread, info.element.dtype()) {
        (Some(what), _) => Err(unsupported(format!("{what}, which hexlift does not read"))),
        (None, Some(dtype)) => Ok(dtype.into()),
        (None, None) if info.element == ElementType::INT4 && !info.data.is_empty() => Ok(QuantizedType {
            dtype: DType::Int8,
            bits: 4,
        }),
        (None, None) => Err(unsupported(format!("the type {}, which the NPU lacks", info.element))),
    }
}

/// The element type of the value that stands for it.
pub(super) fn value_type(info: &TensorInfo) -> Result<DType> {
    let stored = stored_type(info)?.dtype;
    Ok(if is_quantized(info) { DType::Float32 } else { stored })
}

fn linear(info: &TensorInfo) -> Result<LinearQuantization> {
    let Some(Quantization::Linear {
        scales,
        zero_points,
        axis,
    }) = &info.quantization
    else {
        return Err(NodeError::invalid(format!(
            "`{}` is not constant, and has blocks",
            info.name
        )));
    };
    let is_constant = !info.data.is_empty();
    let is_valid = |scale: &f32| scale.is_finite() && (*scale > 0.0 || is_constant && *scale == 0.0);
    if let Some(scale) = scales.floats().iter().find(|scale| !is_valid(scale)) {
        let reason = format!("`{}` has the scale {scale}, which is not a positive number", info.name);
        return Err(NodeError::new(
            Code::EncodingsUnreadable,
            reason,
            "Quantize the model again.",
        ));
    }
    let range = stored_type(info)?.dtype.integer_range();
    let fits = |point: &i64| range.as_ref().is_some_and(|range| range.contains(point));
    ensure!(
        zero_points.to_i64().iter().all(fits),
        "`{}` has a zero point outside its type",
        info.name
    );
    Ok(LinearQuantization {
        // A channel of zeros may have no scale, and fits any.
        scales: scales.map(|scale| scale.max(f32::MIN_POSITIVE.into())),
        zero_points: match zero_points.ty().elements() {
            0 => Tensor::scalar(DType::Int64, 0.0),
            _ => zero_points.clone(),
        },
        base_scales: None,
        // Old converters gave a bias the axis of its layer's weights.
        axis: Some(if info.shape.len() == 1 { 0 } else { *axis }),
        block_size: None,
    })
}

/// A constant's elements as they are stored, but dense.
pub(super) fn contents(g: &mut Graph, info: &TensorInfo) -> Result<Tensor> {
    let ty = TensorType::new(stored_type(info)?.dtype, info.shape.clone());
    check_size(&ty)?;
    if info.sparsity.is_some() || info.element == ElementType::INT4 {
        g.workload.add_constant(ty.elements())?;
    }
    info.contents()
        .map_err(|why| NodeError::invalid(format!("`{}` {why}", info.name)))
}

/// The value of a constant with these [`contents`].
pub(super) fn constant(g: &mut Graph, subgraph: &Subgraph, info: &TensorInfo, contents: Tensor) -> Result<Value> {
    match &info.quantization {
        _ if !is_quantized(info) => Ok(g.constant(contents)),
        Some(Quantization::Blocks(blocks)) => in_blocks(g, subgraph, info, blocks, contents),
        _ => {
            let integers = g.constant(contents);
            from_integers(g, info, integers)
        }
    }
}

fn in_blocks(g: &mut Graph, subgraph: &Subgraph, info: &TensorInfo, blocks: &Blocks, values: Tensor) -> Result<Value> {
    let mut shape = info.shape.clone();
    let fits = blocks.size > 0 && shape.last().is_some_and(|size| size.is_multiple_of(blocks.size));
    ensure!(fits, "blocks of {} do not fit `{}`", blocks.size, info.name);
    let axis = shape.len() - 1;
    shape[axis] /= blocks.size;
    g.workload.add_constant(values.ty().elements())?;
    let mut per_block = |tensor: usize| {
        let numbers = contents(g, &subgraph.tensors[tensor])?;
        let fits = numbers.ty().elements() == shape.iter().product::<usize>();
        ensure!(fits, "`{}` does not have a scale for each block", info.name);
        Ok(numbers.cast(DType::Float32).reshape(&shape))
    };
    let zero_points = blocks.zero_points.map(&mut per_block).transpose()?;
    let weights = BlockWeights {
        values,
        ty: stored_type(info)?,
        axis,
        block_size: blocks.size,
        scales: per_block(blocks.scales)?,
        zero_points: zero_points.unwrap_or_else(|| Tensor::scalar(DType::Float32, 0.0)),
    };
    weights.dequantize(g, DType::Float32)
}

/// The integers that a quantized tensor holds for these floats.
pub(super) fn to_integers(g: &mut Graph, info: &TensorInfo, reals: Value) -> Result<Value> {
    nn::quantize(g, reals, &linear(info)?, stored_type(info)?)
}

/// The floats that a quantized tensor's integers stand for.
pub(super) fn from_integers(g: &mut Graph, info: &TensorInfo, integers: Value) -> Result<Value> {
    nn::dequantize(g, integers, &linear(info)?, stored_type(info)?.bits)
}

/// What a tensor holds once `value` is written to it.
pub(super) fn written(g: &mut Graph, info: &TensorInfo, value: Value) -> Result<Value> {
    ensure!(
        g.dtype(value) == value_type(info)?,
        "its result is {}, and `{}` is declared as {}",
        g.dtype(value),
        info.name,
        info.element
    );
    if !is_quantized(info) {
        return Ok(value);
    }
    let integers = to_integers(g, info, value)?;
    from_integers(g, info, integers)
}
