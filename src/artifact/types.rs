//! QNN's element types and encodings, as hexlift's.

use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::{DataType, TensorInfo};

use crate::{DType, TensorType};

/// The fixed-point types come last, so that an element type alone means the plain one.
const TYPES: [(DataType, DType); 19] = [
    (DataType::BOOL, DType::Bool),
    (DataType::INT8, DType::Int8),
    (DataType::INT16, DType::Int16),
    (DataType::INT32, DType::Int32),
    (DataType::INT64, DType::Int64),
    (DataType::UINT8, DType::Uint8),
    (DataType::UINT16, DType::Uint16),
    (DataType::UINT32, DType::Uint32),
    (DataType::UINT64, DType::Uint64),
    (DataType::FLOAT16, DType::Float16),
    (DataType::BFLOAT16, DType::Bfloat16),
    (DataType::FLOAT32, DType::Float32),
    (DataType::FLOAT64, DType::Float64),
    (DataType::FIXED8, DType::Int8),
    (DataType::FIXED16, DType::Int16),
    (DataType::FIXED32, DType::Int32),
    (DataType::UFIXED8, DType::Uint8),
    (DataType::UFIXED16, DType::Uint16),
    (DataType::UFIXED32, DType::Uint32),
];

pub(crate) fn to_qnn_type(dtype: DType) -> DataType {
    TYPES.iter().find(|&&(_, ours)| ours == dtype).expect("plans use only QNN's types").0
}

pub(crate) fn to_fixed_point_type(dtype: DType) -> DataType {
    TYPES.iter().rfind(|&&(_, ours)| ours == dtype).expect("plans use only QNN's types").0
}

/// The type in which a binary holds a tensor.
pub(crate) fn stored_type(tensor: &TensorInfo) -> Result<TensorType> {
    let Some(&(_, dtype)) = TYPES.iter().find(|&&(theirs, _)| theirs == tensor.data_type) else {
        let message =
            format!("`{}` has QNN's type {:#x}, which hexlift does not know", tensor.name, tensor.data_type.0);
        return Err(Error::refused(Code::ContextUnreadable, message, "Upgrade hexlift."));
    };
    Ok(TensorType::new(dtype, tensor.shape.iter().map(|&size| size as usize).collect::<Vec<_>>()))
}
