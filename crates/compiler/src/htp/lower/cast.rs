//! Casts between fixed point and integers.
//!
//! The NPU's Cast takes a quantized value for an integer in one direction, and drops the zero point in the other. So it only ever
//! sees a scale of one and no zero point.

use hexlift_diag::Hint;
use hexlift_ir::{NodeError, Result};
use hexlift_tensor::{DType, Encoding, QuantizedTensor, Range, Tensor};

use super::{Call, Lowering};
use crate::htp::plan::Role;

/// How far the integers of a range have to be raised to begin at zero, and the bits that they then take.
fn as_counts(encoding: Encoding) -> (i32, u32) {
    let Range { low, high } = encoding.range();
    (
        -low.round() as i32,
        u64::BITS - ((high.round() - low.round()) as u64).leading_zeros(),
    )
}

fn too_wide(encoding: Encoding, bits: u32) -> NodeError {
    let Range { low, high } = encoding.range();
    NodeError::unsupported(
        format!("it casts numbers from {low} to {high}, and in fixed point the NPU casts only {bits} bits"),
        Hint::KeepLayerInFp16,
    )
}

impl Lowering<'_> {
    pub(super) fn cast_to_fixed(&mut self, tensor: usize, stored_as: Encoding) -> Result<usize> {
        let is_bool = self.plan.tensors[tensor].ty.dtype == DType::Bool;
        let (raise, bits) = if is_bool { (0, 1) } else { as_counts(stored_as) };
        if bits > 16 {
            return Err(too_wide(stored_as, 16));
        }
        let raised = self.plus_integer(tensor, raise);
        let bits = if bits > 8 || raise > 0 { 16 } else { 8 };
        let mut counts = self.followed_by("Cast", vec![raised], Some(Encoding::new(bits, 1.0, 0)));
        if raise > 0 {
            let back =
                QuantizedTensor::per_tensor(&Tensor::from_f32(&[1], [-raise as f32]), Encoding::new(16, 1.0, raise));
            let call = Call::new("ElementWiseAdd");
            let encoding = stored_as.with_bits(16);
            let back = self.stored(&back, 0, &call);
            counts = self.followed_by(call.op_type, vec![counts, back], Some(encoding));
        }
        Ok(self.converted(counts, Some(stored_as)))
    }

    /// Casts numbers that are whole already.
    pub(super) fn cast_from_fixed(&mut self, tensor: usize, stored_as: Encoding) -> Result<usize> {
        let (raise, bits) = as_counts(stored_as);
        if bits > 8 {
            return Err(too_wide(stored_as, 8));
        }
        let bytes = self.converted(tensor, Some(Encoding::new(8, 1.0, raise)));
        let counts = self.followed_by("Cast", vec![bytes], None);
        Ok(self.plus_integer(counts, -raise))
    }

    fn plus_integer(&mut self, tensor: usize, number: i32) -> usize {
        if number == 0 {
            return tensor;
        }
        let constant = Tensor::from_integers(DType::Int32, &[1], [number.into()]);
        let addend = self.tensor(None, constant.ty().clone(), Role::Constant);
        self.plan.tensors[addend].data = Some(constant);
        self.followed_by("ElementWiseAdd", vec![tensor, addend], None)
    }

    /// The result of an elementwise operator: in fixed point, or else int32.
    fn followed_by(&mut self, op_type: &'static str, inputs: Vec<usize>, encoding: Option<Encoding>) -> usize {
        let result = self.internal(DType::Int32, &self.plan.tensors[inputs[0]].ty.shape.clone(), encoding);
        self.node(Call::new(op_type), inputs, result);
        result
    }
}
