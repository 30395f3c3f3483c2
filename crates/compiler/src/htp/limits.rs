//! What the HTP can hold and compute.

use hexlift_ir::ops::{Binary, Op, Reduction};
use hexlift_tensor::DType;

pub(crate) const MAX_RANK: usize = 5;
/// The NPU is slow above this rank, and its image operators want exactly this one.
pub(crate) const PREFERRED_RANK: usize = 4;
/// The NPU works on this many channels at once, however few there are.
pub(crate) const CHANNEL_BLOCK: usize = 32;

/// Whether a result can leave the range of its integer type, which int32 would not show.
pub(crate) fn can_wrap(op: &Op, input: DType, output: DType) -> bool {
    let Some(range) = output.integer_range() else {
        return false;
    };
    if *range.start() <= i32::MIN.into() || output == DType::Bool {
        return false;
    }
    match op {
        Op::Cast(_) => input
            .integer_range()
            .is_some_and(|from| from.start() < range.start() || from.end() > range.end()),
        Op::Binary(binary) => matches!(
            binary,
            Binary::Add | Binary::Mul | Binary::Pow | Binary::PRelu | Binary::Sub
        ),
        Op::Reduce(reduce) => !matches!(reduce.kind, Reduction::Max | Reduction::Min),
        Op::CumSum(_) | Op::MatMul(_) | Op::Unary(_) => true,
        _ => false,
    }
}
