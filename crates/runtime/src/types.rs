//! QNN's tensor types, as hexlift's.

use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::TensorInfo;
use hexlift_tensor::TensorType;

/// The type in which a binary holds a tensor.
pub fn stored_type(tensor: &TensorInfo) -> Result<TensorType> {
    let Some(dtype) = tensor.data_type.dtype() else {
        let message =
            format!("`{}` has QNN's type {:#x}, which hexlift does not know", tensor.name, tensor.data_type.0);
        return Err(Error::refused(Code::ContextUnreadable, message, "Upgrade hexlift."));
    };
    Ok(TensorType::new(dtype, tensor.shape.iter().map(|&size| size as usize).collect::<Vec<_>>()))
}
