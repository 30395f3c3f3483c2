//! Follows an axis of a tensor through the operators that use it.

use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_tensor::row_major_strides;

/// An axis, told in a way that a reshape does not change: element `i` is at position `i / stride % size` along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    pub stride: usize,
    pub size: usize,
}

impl Axis {
    pub fn of(shape: &[usize], index: usize) -> Self {
        Self {
            stride: shape[index + 1..].iter().product(),
            size: shape[index],
        }
    }

    /// Which axis of the shape it is, unless a reshape has merged or split it.
    pub fn index_in(self, shape: &[usize]) -> Option<usize> {
        (0..shape.len()).find(|&index| Self::of(shape, index) == self)
    }

    /// What becomes of this axis of an operand in the result. `None` if the operator sums it away or reorders it.
    pub fn through(self, g: &Graph, result: Value, operand: usize) -> Option<Self> {
        let op = g.op(result)?;
        if matches!(op, Op::Reshape(_)) {
            return Some(self);
        }
        let before = g.shape(g.operands(result)[operand]);
        let after = g.shape(result);
        let strides = row_major_strides(&before);
        let holds =
            |&index: &usize| strides[index] <= self.stride && self.stride * self.size <= strides[index] * before[index];
        let from = (0..before.len()).find(holds)?;
        let is_last = from + 1 == before.len();
        let to = match (op, operand) {
            (Op::Transpose(transpose), _) => transpose.0.iter().position(|&axis| axis == from)?,
            (Op::Gather(gather), 1) => gather.axis + from,
            (Op::Gather(gather), _) if from == gather.axis => return None,
            (Op::Gather(gather), _) if from > gather.axis => from + after.len() - before.len(),
            (Op::Gather(_), _) => from,
            (Op::MatMul(_), 1) if from + 2 == before.len() => return None,
            (Op::MatMul(_) | Op::TopK(_), 0) if is_last => return None,
            (Op::Slice(slice), _) if slice.spans.iter().any(|span| span.axis == from) => return None,
            _ if op.has_weights() && (is_last || operand > 0) => return None,
            _ if before.len() == after.len() => from,
            _ => return None,
        };
        (after[to] == before[from]).then(|| Self {
            stride: self.stride / strides[from].max(1) * Self::of(&after, to).stride,
            size: self.size,
        })
    }
}
