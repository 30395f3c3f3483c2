//! The outcome of quantization: the encoding of each activation, and the form in which each operator gets its operands.
//!
//! Lowering and simulation both follow it, and so cannot drift apart. The empty scheme is fp16.

use std::{collections::HashMap, sync::Arc};

use hexlift_diag::Result;
use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_tensor::{Encoding, QuantizedTensor, Tensor};

use crate::precision::Precision;

#[derive(Clone, Default)]
pub(crate) struct Scheme {
    /// The activations that are not listed are fp16.
    pub encodings: HashMap<Value, Encoding>,
    /// The operators that compute in fixed point.
    pub kernels: HashMap<Value, Kernel>,
    pub quantized_io: bool,
}

#[derive(Clone)]
pub(crate) struct Kernel {
    pub operands: Vec<Operand>,
    /// The encoding in which the operator writes. The result is requantized if its value has another.
    pub result: Option<Encoding>,
}

#[derive(Clone)]
pub(crate) enum Operand {
    /// An integer or a bool.
    Plain,
    Activation(Encoding),
    Constant(Arc<QuantizedTensor>),
}

impl Scheme {
    /// The weights of a layer that computes in fixed point.
    pub fn weights(&self, g: &Graph, layer: Value) -> Option<&Arc<QuantizedTensor>> {
        match self.kernels.get(&layer)?.operands.get(1)? {
            Operand::Constant(weights) if g.op(layer)?.has_weights() => Some(weights),
            _ => None,
        }
    }

    /// The precision in which a value is computed. Weights that came in blocks count by their own bits, however they
    /// are stored, and an operator without weights counts as if they had 8.
    pub fn precision(&self, g: &Graph, value: Value) -> Precision {
        let mut weight_bits = None;
        let mut written = self.encodings.get(&value).copied();
        if g.op(value).is_some_and(Op::has_weights) {
            let imported = g.quant_params(g.operands(value)[1]).map(|params| params.bits);
            let stored = self.weights(g, value).map(|weights| weights.bits());
            weight_bits = imported.into_iter().chain(stored).min();
            written = self.kernels.get(&value).and_then(|kernel| kernel.result).or(written);
        }
        if weight_bits.is_none() && written.is_none() {
            return Precision::Fp16;
        }
        Precision::with_bits(weight_bits.unwrap_or(8), written.map_or(16, |encoding| encoding.bits))
    }

    /// Runs a graph with [`Self::simulate`].
    pub fn run(&self, g: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        g.run_with(inputs, |value, operands| self.simulate(g, value, operands))
    }

    /// One step of [`Graph::run_with`], with the roundings that the NPU makes. Those of fp16 are left out.
    pub fn simulate(&self, g: &Graph, value: Value, mut operands: Vec<Tensor>) -> Result<Tensor> {
        let kernel = self.kernels.get(&value);
        for (index, (&source, tensor)) in g.operands(value).iter().zip(&mut operands).enumerate() {
            *tensor = match (kernel.map(|kernel| &kernel.operands[index]), g.quant_params(source)) {
                (Some(Operand::Activation(read)), _) if self.encodings.get(&source) != Some(read) => {
                    read.fake_quant(tensor)
                }
                (Some(Operand::Constant(constant)), _) => constant.dequantized().cast(tensor.dtype()),
                (None, Some(params)) => params.fake_quant(tensor).cast(tensor.dtype()),
                _ => continue,
            };
        }
        let mut result = g.compute(value, &operands)?;
        if g.op(value).is_some_and(Op::only_moves_data) && g.tensor(g.operands(value)[0]).is_none() {
            return Ok(result);
        }
        let encoding = self.encodings.get(&value).copied();
        if let Some(written) = kernel.and_then(|kernel| kernel.result)
            && Some(written) != encoding
        {
            result = written.fake_quant(&result);
        }
        if let Some(encoding) = encoding {
            result = encoding.fake_quant(&result);
        }
        Ok(result)
    }
}
