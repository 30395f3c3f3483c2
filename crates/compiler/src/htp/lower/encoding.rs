//! Fixed-point tensors, and the conversions between encodings.

use hexlift_ir::Value;
use hexlift_tensor::{BlockScales, DType, Encoding, QuantizedTensor};

use super::{Call, Lowering};
use crate::htp::plan::{Lpbq, Role};

impl Lowering<'_> {
    pub(super) fn encoding_of(&self, value: Value) -> Option<Encoding> {
        self.scheme.encodings.get(&value).copied()
    }

    /// Makes a new tensor a fixed-point one.
    pub(super) fn encode(&mut self, index: usize, encoding: Option<Encoding>) {
        let Some(encoding) = encoding else { return };
        let tensor = &mut self.plan.tensors[index];
        tensor.ty.dtype = encoding.dtype();
        tensor.quantization = Some(encoding.into());
        self.encodings.insert(index, encoding);
    }

    /// The tensor in this encoding or, with none, not quantized.
    pub(super) fn converted(&mut self, tensor: usize, to: Option<Encoding>) -> usize {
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

    pub(super) fn stored(&mut self, stored: &QuantizedTensor, position: usize, call: &Call) -> usize {
        // Every kernel takes LPBQ multiplied out. It is narrowed again where the NPU has a kernel for that.
        if let (Some(BlockScales::Multiples(multiples)), Some(wide)) = (stored.blocks(), stored.multiplied_out()) {
            let index = self.stored(&wide, position, call);
            self.plan.tensors[index].lpbq = Some(Lpbq {
                values: call.arranged(position, stored.values()),
                multiples: multiples.clone(),
            });
            return index;
        }
        let values = call.arranged(position, stored.values());
        let index = self.tensor(None, values.ty().clone(), Role::Constant);
        let tensor = &mut self.plan.tensors[index];
        let params = stored.params();
        tensor.quantization = Some(if call.has_channels_first {
            params.with_channels_first(tensor.ty.rank())
        } else {
            params.clone()
        });
        tensor.data = Some(values);
        index
    }
}
