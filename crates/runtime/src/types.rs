//! QNN's tensor types, as hexlift's.

use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::TensorInfo;
use hexlift_tensor::TensorType;

use crate::error::inconsistent;

/// The type in which a binary holds a tensor.
pub fn stored_type(tensor: &TensorInfo) -> Result<TensorType> {
    let Some(dtype) = tensor.data_type.dtype() else {
        let message = format!(
            "`{}` has QNN's type {:#x}, which hexlift does not know",
            tensor.name, tensor.data_type.0
        );
        return Err(Error::refused(Code::ContextUnreadable, message, "Upgrade hexlift."));
    };
    Ok(TensorType::new(
        dtype,
        tensor.shape.iter().map(|&size| size as usize).collect::<Vec<_>>(),
    ))
}

/// Fails unless data of the declared type can be handed to QNN for this tensor.
///
/// Frameworks hand their memory over as it is, so another type gives wrong numbers and no error.
pub fn check_type(declared: Option<&TensorType>, tensor: &TensorInfo) -> Result<()> {
    let stored = stored_type(tensor)?;
    let Some(declared) = declared else { return Ok(()) };
    let are_both_integers = !declared.dtype.is_float() && !stored.dtype.is_float();
    let is_same_element =
        declared.dtype == stored.dtype || (are_both_integers && declared.dtype.size() == stored.dtype.size());
    if is_same_element && declared.elements() == stored.elements() {
        return Ok(());
    }
    Err(inconsistent(format!(
        "it passes {declared} for `{}`, which is {stored}",
        tensor.name
    )))
}
