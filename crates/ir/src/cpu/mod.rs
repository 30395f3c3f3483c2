//! Runs a graph quickly in float32, for calibration and for simulating quantization.
//!
//! Only the operators that take real time have a kernel here. Tests hold each to [`Operation::evaluate`].
//!
//! [`Operation::evaluate`]: crate::ops::Operation::evaluate

mod elementwise;
mod layers;
mod winograd;

use hexlift_diag::{Error, ErrorKind, Result};
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use crate::{
    graph::{Graph, Source},
    ops::Op,
    value::Value,
    workload,
};

pub use self::layers::matrix;

impl Graph {
    /// Runs the graph quickly in float32, with the roundings that the model itself prescribes.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_inputs(inputs)?;
        self.run_with(inputs, |value, mut operands| {
            for (&source, tensor) in self.operands(value).iter().zip(&mut operands) {
                if let Some(params) = self.quant_params(source) {
                    *tensor = params.fake_quant(tensor).cast(tensor.dtype());
                }
            }
            self.compute(value, &operands)
        })
    }

    /// Calls `step` for each input and operator, with the tensors of the operands or the input itself, and takes what
    /// it returns as the value. A tensor is dropped after its last user.
    pub fn run_with(
        &self,
        inputs: &[Tensor],
        mut step: impl FnMut(Value, Vec<Tensor>) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut tensors = vec![None; self.size()];
        let mut inputs = inputs.iter();
        let read = |tensors: &mut Vec<Option<(Tensor, u32)>>, value: &Value| {
            let (tensor, users) = tensors[value.index()]
                .take()
                .expect("it was computed, and has a user left");
            tensors[value.index()] = (users > 1).then(|| (tensor.clone(), users - 1));
            tensor
        };
        for (value, users) in self.live() {
            let tensor = match self.source(value) {
                Source::Input => step(value, Vec::from_iter(inputs.next().cloned()))?,
                Source::Constant(tensor) => tensor.clone(),
                Source::Op(_, operands) => step(
                    value,
                    operands.iter().map(|operand| read(&mut tensors, operand)).collect(),
                )?,
            };
            tensors[value.index()] = Some((tensor, users));
        }
        Ok(self
            .outputs()
            .iter()
            .map(|(_, value)| read(&mut tensors, value))
            .collect())
    }

    /// One step of [`Self::run_with`], as the graph has it.
    pub fn compute(&self, value: Value, operands: &[Tensor]) -> Result<Tensor> {
        let (Some(op), ty) = (self.op(value), self.ty(value)) else {
            return Ok(operands[0].clone());
        };
        let fast = match op {
            _ if !ty.dtype.is_float() => None,
            Op::Binary(binary) => elementwise::binary(*binary, operands, &ty.shape),
            Op::Unary(unary) => elementwise::unary(*unary, &operands[0]),
            Op::Softmax(softmax) => elementwise::softmax(*softmax, &operands[0]),
            Op::Normalize(normalize) => elementwise::normalize(*normalize, operands),
            Op::Conv(conv) => Some(layers::conv(conv, operands, &ty.shape)),
            Op::ConvTranspose(conv) => Some(layers::conv_transpose(conv, operands, &ty.shape)),
            Op::Linear(_) => Some(layers::linear(operands, &ty.shape)),
            Op::MatMul(_) => Some(layers::matmul(operands, &ty.shape)),
            Op::Pool(pool) => Some(layers::pool(pool, &operands[0], &ty.shape)),
            _ => None,
        };
        if let Some(values) = fast {
            return Ok(Tensor::from_vec(&ty.shape, values).cast(ty.dtype));
        }
        op.evaluate(&operands.iter().collect::<Vec<_>>(), ty)
            .map_err(|error| Error::new(ErrorKind::BadInput, [error.about(self.origin(value))]))
    }

    /// Lays out the weights for the kernels once, which each run would otherwise do.
    pub fn pack_weights(&mut self) {
        let layers = self
            .live()
            .into_iter()
            .filter(|&(value, _)| self.op(value).is_some_and(Op::has_weights));
        let mut weights: Vec<Value> = layers.map(|(layer, _)| self.operands(layer)[1]).collect();
        weights.sort_unstable();
        weights.dedup();
        let pack = |&value: &Value| self.tensor(value).map(|tensor| tensor.packed().cast(tensor.dtype()));
        let packed: Vec<_> = weights.par_iter().map(pack).collect();
        for (value, tensor) in weights.into_iter().zip(packed) {
            if let Some(tensor) = tensor {
                self.replace_constant(value, tensor);
            }
        }
    }

    /// The multiplications of one run.
    pub fn multiplications(&self) -> u64 {
        self.live()
            .into_iter()
            .filter_map(|(value, _)| self.operations(value))
            .sum()
    }

    /// The multiplications of an operator, where one that has none counts one for each element.
    pub fn operations(&self, value: Value) -> Option<u64> {
        let operands = Vec::from_iter(self.operands(value).iter().map(|&operand| self.ty(operand)));
        let result = self.ty(value);
        Some(workload::multiplications(self.op(value)?, &operands, result).unwrap_or(result.elements() as u64))
    }
}
