//! Keeps Qualcomm's compiler from joining a node with those before it.

use hexlift_tensor::DType;

use crate::{
    htp::{
        editor::{Editor, TensorId},
        plan::{PlanNode, Role},
    },
    rewrite::{Miss::NoMatch, Outcome},
};

/// Whether a tensor is computed, and has a type of which the NPU takes a Maximum.
fn can_copy(e: &Editor, tensor: TensorId) -> bool {
    let described = e.tensor(tensor);
    let is_number = described.quantization.is_some() || matches!(described.ty.dtype, DType::Float16 | DType::Int32);
    is_number && described.role != Role::Constant
}

/// A copy that holds a tensor's shape and layout in place, or the tensor itself if it can have none.
pub(super) fn pinned(e: &mut Editor, tensor: TensorId) -> TensorId {
    if can_copy(e, tensor) { e.barrier(tensor) } else { tensor }
}

pub(super) fn copy_operands(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    e.again_with(node, can_copy, Editor::barrier).ok_or(NoMatch)
}

/// A product is faster than a copy, but the compiler sees through it more often.
pub(super) fn multiply_by_one(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let is_wide = |e: &Editor, operand| can_copy(e, operand) && e.bits(operand) == Some(16);
    e.again_with(node, is_wide, Editor::times_one).ok_or(NoMatch)
}
