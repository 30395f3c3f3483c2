//! Fixed-point tensors, and the conversions between encodings.

use hexlift_tensor::DType;

use super::{Call, Lowering};
use crate::{
    encoding::Fixed,
    graph::Value,
    plan::{Quantization, Role},
    quantize::Stored,
};

impl Lowering<'_> {
    pub(super) fn held(&self, value: Value) -> Option<Fixed> {
        self.scheme.held.get(&value).copied()
    }

    /// Makes a new tensor a fixed-point one.
    pub(super) fn encode(&mut self, index: usize, fixed: Option<Fixed>) {
        let Some(fixed) = fixed else { return };
        let tensor = &mut self.plan.tensors[index];
        tensor.ty.dtype = fixed.dtype();
        tensor.quantization = Some(Quantization::of(fixed));
        self.encodings.insert(index, fixed);
    }

    /// The tensor in this encoding or, with none, not quantized.
    pub(super) fn converted(&mut self, tensor: usize, to: Option<Fixed>) -> usize {
        let op_type = match (self.encodings.get(&tensor).copied(), to) {
            (from, to) if from == to => return tensor,
            (Some(_), Some(_)) => "Convert",
            (Some(_), None) => "Dequantize",
            (None, _) => "Quantize",
        };
        if let Some(&copy) = self.conversions.get(&(tensor, to)) {
            return copy;
        }
        let copy = self.internal(DType::Float16, &self.plan.tensors[tensor].ty.shape.clone(), to);
        self.node(Call::new(op_type), vec![tensor], copy);
        self.conversions.insert((tensor, to), copy);
        copy
    }

    pub(super) fn stored(&mut self, stored: &Stored, position: usize, call: &Call) -> usize {
        let steps = call.arranged(position, &stored.steps);
        let index = self.tensor(None, steps.ty().clone(), Role::Constant);
        let tensor = &mut self.plan.tensors[index];
        let axis = if call.has_channels_first { 0 } else { tensor.ty.rank() - 1 };
        let (axis, scales) = ((stored.scales.len() > 1 || stored.bits < 8).then_some(axis), stored.scales.clone());
        tensor.quantization = Some(Quantization { bits: stored.bits, scales, zero_point: stored.zero_point, axis });
        tensor.data = Some(steps);
        index
    }
}
