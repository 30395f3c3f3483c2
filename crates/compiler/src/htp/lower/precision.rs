//! The types in which the NPU computes, and what they cannot stand in for.

use hexlift_diag::Code;
use hexlift_ir::{NodeError, Result, ops::Op};
use hexlift_tensor::{DType, FP16_MAX, Tensor, TensorType};

use crate::htp::{limits::can_wrap, plan::Role};

/// Every float is stored as fp16, and every integer as int32.
pub(super) fn npu_dtype(dtype: DType) -> DType {
    match dtype {
        DType::Bool => DType::Bool,
        _ if dtype.is_float() => DType::Float16,
        _ => DType::Int32,
    }
}

fn out_of_fp16_range(number: f32) -> NodeError {
    let advice =
        "Rescale this part of the model. If it is a mask, let it lead only into a Softmax, or use a value like -10000.";
    NodeError::new(
        Code::WrongOutputFp16Overflow,
        format!("its constant {number:e} has no fp16 form (the range is ±65504)"),
        advice,
    )
}

/// Refuses a constant whose value would change on the NPU by more than rounding.
pub(super) fn check_constant(tensor: &Tensor) -> Result<()> {
    if tensor.ty().elements() == 0 {
        return Err(NodeError::unsupported(
            "the NPU has no empty tensors",
            "Remove the empty tensor from the model.",
        ));
    }
    let numbers = || tensor.without_repeats().to_f64().into_iter();
    if tensor.dtype().is_float() {
        let fits = |number: f64| number.abs() <= FP16_MAX;
        if !fits(tensor.largest_magnitude().into()) {
            return Err(out_of_fp16_range(
                numbers().find(|&number| !fits(number)).unwrap_or(f64::NAN) as f32,
            ));
        }
    } else if let Some(number) = numbers().find(|&number| f64::from(number as i32) != number) {
        let reason = format!("its constant {number} does not fit the NPU's 32-bit integers");
        return Err(NodeError::unsupported(reason, "Use a smaller value in the model."));
    }
    Ok(())
}

/// Refuses the wrapping that no rewrite has decomposed.
pub(super) fn check_wrapping(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Result<()> {
    if can_wrap(op, inputs[0].dtype, output.dtype) {
        let reason = format!(
            "its result would wrap around in {}, and the NPU computes integers in 32 bits",
            output.dtype
        );
        return Err(NodeError::unsupported(
            reason,
            "Cast to int32 or float first, in the model.",
        ));
    }
    Ok(())
}

/// Refuses an element type that cannot be an input or output of the graph.
pub(super) fn check_port(ty: &TensorType, role: Role) -> Result<()> {
    match ty.dtype {
        DType::Uint16 if role == Role::Input => Err(NodeError::unsupported(
            "the NPU cannot take uint16",
            "Export it as int32.",
        )),
        _ if ty.elements() == 0 => Err(NodeError::unsupported(
            "the NPU has no empty tensors",
            "Remove it from the model.",
        )),
        DType::Int8
        | DType::Int16
        | DType::Uint16
        | DType::Uint32
        | DType::Bool
        | DType::Uint8
        | DType::Int32
        | DType::Int64
        | DType::Float16
        | DType::Float32 => Ok(()),
        other => Err(NodeError::unsupported(
            format!("the NPU cannot take or return {other}"),
            "Export it as float32 or int32.",
        )),
    }
}
