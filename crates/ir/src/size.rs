//! The bounds on any one tensor, which hold in every graph.

use hexlift_diag::Code;
use hexlift_tensor::TensorType;

use crate::error::{NodeError, Result};

/// Far above what fits in one NPU graph, and low enough that no size arithmetic overflows.
const MAX_ELEMENTS: usize = 1 << 30;
/// Folding computes in 64 bits, so this is a few gigabytes.
const MAX_FOLDED_ELEMENTS: usize = 1 << 28;
const MAX_RANK: usize = 16;

/// Refuses a type with too many axes or elements. Call it before multiplying sizes that a file gave.
pub fn check_size(ty: &TensorType) -> Result<()> {
    if ty.rank() > MAX_RANK {
        let reason = format!("a tensor has {} axes, and the limit is {MAX_RANK}", ty.rank());
        return Err(NodeError::new(
            Code::TensorTooLarge,
            reason,
            "Merge some axes in the model.",
        ));
    }
    let bound = ty
        .shape
        .iter()
        .fold(1_usize, |product, &size| product.saturating_mul(size.max(1)));
    if bound > MAX_ELEMENTS {
        Err(too_large(ty, "a tensor", MAX_ELEMENTS))
    } else {
        Ok(())
    }
}

/// Refuses a constant that is too large to compute element by element.
pub(crate) fn check_computed_size(ty: &TensorType) -> Result<()> {
    check_size(ty)?;
    if ty.elements() > MAX_FOLDED_ELEMENTS {
        return Err(too_large(ty, "a computed constant", MAX_FOLDED_ELEMENTS));
    }
    Ok(())
}

fn too_large(ty: &TensorType, what: &str, limit: usize) -> NodeError {
    let reason = format!("{what} of type {ty} is over the limit of {limit} elements");
    NodeError::new(Code::TensorTooLarge, reason, "Use smaller inputs, or split the model.")
}
