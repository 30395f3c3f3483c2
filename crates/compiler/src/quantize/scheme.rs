//! The outcome of quantization: how each tensor is held, and in what form each operator gets its operands.
//!
//! Lowering and simulation both follow it, and so cannot drift apart. The empty scheme is fp16.

use std::{collections::HashMap, sync::Arc};

use hexlift_diag::Result;
use hexlift_tensor::Tensor;

use super::{Precision, Stored};
use crate::{
    encoding::Fixed,
    graph::{Graph, Value},
};

#[derive(Clone, Default)]
pub(crate) struct Scheme {
    pub held: HashMap<Value, Fixed>,
    /// For the operators that compute in fixed point.
    pub kernels: HashMap<Value, Kernel>,
    pub quantized_io: bool,
}

#[derive(Clone)]
pub(crate) struct Kernel {
    pub operands: Vec<Operand>,
    /// What the operator writes. It is converted if the value is held otherwise.
    pub result: Option<Fixed>,
}

#[derive(Clone)]
pub(crate) enum Operand {
    /// An integer or a bool.
    Plain,
    Live(Fixed),
    Constant(Arc<Stored>),
}

impl Scheme {
    /// How exactly a value is computed. Weights that came in blocks count by their own bits, however they are stored,
    /// and what has no weights counts as if they had 8.
    pub fn precision(&self, g: &Graph, value: Value) -> Precision {
        let (kernel, has_weights) = (self.kernels.get(&value), g.op(value).is_some_and(|op| op.has_weights()));
        let given = has_weights.then(|| g.grid(g.operands(value)[1])).flatten().map(|grid| grid.bits);
        let stored = match kernel.filter(|_| has_weights).map(|kernel| &kernel.operands[1]) {
            Some(Operand::Constant(stored)) => Some(stored.bits),
            _ => None,
        };
        let written = kernel.and_then(|it| it.result).filter(|_| has_weights).or(self.held.get(&value).copied());
        match (given.into_iter().chain(stored).min(), written) {
            (None, None) => Precision::Fp16,
            (weights, written) => Precision::with_bits(weights.unwrap_or(8), written.map_or(16, |it| it.bits)),
        }
    }

    /// One step of [`Graph::run_with`], with the roundings that the NPU makes. Those of fp16 are left out.
    pub fn simulate(&self, g: &Graph, value: Value, mut operands: Vec<Tensor>) -> Result<Tensor> {
        let kernel = self.kernels.get(&value);
        for (index, (&source, tensor)) in g.operands(value).iter().zip(&mut operands).enumerate() {
            *tensor = match (kernel.map(|it| &it.operands[index]), g.grid(source)) {
                (Some(Operand::Live(fixed)), _) if self.held.get(&source) != Some(fixed) => fixed.round(tensor),
                (Some(Operand::Constant(stored)), _) => stored.reals().cast(tensor.dtype()),
                (None, Some(grid)) => grid.round(tensor).cast(tensor.dtype()),
                _ => continue,
            };
        }
        let (result, held) = (g.compute(value, &operands)?, self.held.get(&value).copied());
        if g.op(value).is_some_and(|op| op.only_moves_data()) && g.tensor(g.operands(value)[0]).is_none() {
            return Ok(result);
        }
        let written = kernel.and_then(|it| it.result).filter(|&written| Some(written) != held);
        Ok(written.into_iter().chain(held).fold(result, |result, fixed| fixed.round(&result)))
    }
}
