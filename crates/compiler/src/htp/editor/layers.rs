//! Gives a layer more weights, which are zero, so that Qualcomm's compiler picks another kernel for it.

use hexlift_ir::{Result, ops::Window};
use hexlift_tensor::{QuantParams, Tensor};

use super::{Editor, TensorId};
use crate::htp::plan::PlanNode;

impl Editor<'_> {
    /// A constant of this shape that is all zero, in the encoding of another tensor.
    pub fn zeros_like(&mut self, model: TensorId, shape: &[usize]) -> TensorId {
        let tensor = self.tensor(model);
        let params = tensor.quantization.as_ref();
        let zero = params.and_then(QuantParams::zero_point).unwrap_or(0);
        self.constant_like(model, Tensor::scalar(tensor.ty.dtype, zero.into()).broadcast(shape))
    }

    /// The same convolution with a wider kernel.
    pub fn with_zero_column(&mut self, node: &PlanNode, mut window: Window) -> Result<TensorId> {
        let weights = node.inputs[1];
        let columns = &mut window.0[1];
        if columns.kernel == 1 {
            columns.dilation = 1;
        }
        columns.kernel += 1;
        columns.after += columns.dilation;
        let mut column = self.data(weights)?.shape().to_vec();
        column[1] = 1;
        let zeros = self.zeros_like(weights, &column);
        let operands = [node.inputs[0], self.concat(&[weights, zeros], 1)?, node.inputs[2]];
        Ok(self.again(&node.with_window(&window), &operands, &self.shape(node.outputs[0])))
    }

    /// The same fully connected layer with its first feature repeated at the end.
    pub fn with_zero_feature(&mut self, node: &PlanNode) -> Result<TensorId> {
        let weights = node.inputs[1];
        let result = self.shape(node.outputs[0]);
        let depth = self.shape(weights)[1];
        let rows = self.reshape(node.inputs[0], &[result[0], depth]);
        let spare = if depth == 1 { rows } else { self.narrow(rows, 1, 0, 1) };
        let zeros = self.zeros_like(weights, &[result[1], 1]);
        let operands = [
            self.concat(&[rows, spare], 1)?,
            self.concat(&[weights, zeros], 1)?,
            node.inputs[2],
        ];
        Ok(self.again(node, &operands, &result))
    }
}
