//! The types of an ONNX model's inputs.

use std::collections::HashSet;

use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::{dtype_from_code, proto};
use hexlift_tensor::TensorType;

use crate::shapes::{DeclaredInput, Dim, InputShapes, fix_shapes};

impl DeclaredInput {
    pub(crate) fn of(input: &proto::ValueInfo) -> Self {
        let dim = |dim: &proto::Dim| {
            dim.fixed()
                .map_or_else(|| Dim::Open(dim.name().map(str::to_owned)), Dim::Fixed)
        };
        Self::new(&input.name, input.dims().map(|dims| dims.iter().map(dim).collect()))
    }
}

/// The inputs that are not weights, each with its type.
pub(super) fn fix_input_types<'a>(graph: &'a proto::Graph, given: &InputShapes) -> Result<Vec<(&'a str, TensorType)>> {
    let inputs = graph.fed_inputs();
    let mut names = HashSet::new();
    if let Some(input) = inputs.iter().find(|input| !names.insert(&input.name)) {
        return Err(super::malformed(format!("it has two inputs called `{}`", input.name)));
    }
    let mut dtypes = Vec::new();
    for input in &inputs {
        let dtype = input
            .tensor_type()
            .map_or(Err("sequence, map or optional".to_owned()), |ty| {
                dtype_from_code(ty.data_type)
            });
        let dtype = dtype.map_err(|name| {
            let message = format!("input `{}` has the type {name}, which the NPU cannot take", input.name);
            Error::refused(
                Code::OpUnsupported,
                message,
                "Export the model with plain numeric tensors as inputs.",
            )
        })?;
        dtypes.push(dtype);
    }
    let shapes = fix_shapes(&Vec::from_iter(inputs.iter().copied().map(DeclaredInput::of)), given)?;
    let types = dtypes
        .into_iter()
        .zip(shapes)
        .map(|(dtype, shape)| TensorType::new(dtype, shape));
    Ok(inputs.iter().map(|input| input.name.as_str()).zip(types).collect())
}
