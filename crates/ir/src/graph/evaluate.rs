//! Runs a whole graph on the CPU.

use std::collections::HashMap;

use hexlift_diag::{Error, ErrorKind, Result};
use hexlift_tensor::Tensor;

use super::{Graph, Source, Value};

impl Graph {
    /// Runs the graph in its own precision, with the evaluator that folds constants. It is written to be plainly
    /// right, not fast.
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_inputs(inputs)?;
        let mut tensors: HashMap<Value, Tensor> = self
            .inputs
            .iter()
            .map(|(_, value)| *value)
            .zip(inputs.to_vec())
            .collect();
        for (value, _) in self.live() {
            let tensor = match self.source(value) {
                Source::Input => continue,
                Source::Constant(tensor) => tensor.clone(),
                Source::Op(op, operands) => {
                    let operands: Vec<_> = operands.iter().map(|operand| &tensors[operand]).collect();
                    op.evaluate(&operands, self.ty(value))
                        .map_err(|error| Error::new(ErrorKind::Refused, [error.about(self.origin(value))]))?
                }
            };
            tensors.insert(value, tensor);
        }
        Ok(self.outputs.iter().map(|(_, value)| tensors[value].clone()).collect())
    }
}
