//! The model's names for values, which are kept through every rewrite.
//!
//! Transposes and reshapes come and go, so a name sits on the value behind them, with the way back to its tensor.

use std::sync::Arc;

use hexlift_tensor::Tensor;

use super::{Graph, Value};
use crate::ops::{Binary, Op};

/// A tensor of the source model that can be read off a value.
#[derive(Clone)]
pub struct Label {
    /// The tensor's name in the model.
    pub name: String,
    /// The operators that lead from the value to the model's tensor, the last first.
    view: Vec<ViewStep>,
}

#[derive(Clone)]
struct ViewStep {
    op: Op,
    /// The second operand of a multiplication.
    factors: Option<Tensor>,
}

impl Label {
    /// Whether the value has to be multiplied by something to be the model's tensor, and so has another range.
    pub fn is_rescaled(&self) -> bool {
        self.view.iter().any(|step| step.factors.is_some())
    }

    /// The model's tensor, given the contents of the labelled value.
    pub fn view_of(&self, contents: &Tensor) -> Tensor {
        self.view
            .iter()
            .rev()
            .fold(contents.clone(), |x, ViewStep { op, factors }| {
                let operands: Vec<_> = [&x].into_iter().chain(factors).collect();
                let ty = op.infer(&operands.iter().map(|operand| operand.ty()).collect::<Vec<_>>());
                ty.and_then(|ty| op.evaluate(&operands, &ty))
                    .expect("it was a valid node")
            })
    }
}

impl Graph {
    /// Notes that `value` is the tensor with this name in the model. Only floats that are not constant keep a label.
    pub fn label(&mut self, value: Value, name: &str) {
        self.attach(
            value,
            Arc::new(Label {
                name: name.to_owned(),
                view: Vec::new(),
            }),
        );
    }

    /// The model's tensors that can be read off `value`.
    pub fn labels(&self, value: Value) -> &[Arc<Label>] {
        &self.nodes[value.index()].labels
    }

    /// The model's name for a tensor with the same elements as `value`, in any order.
    pub fn model_name(&self, value: Value) -> Option<&str> {
        self.labels(value)
            .iter()
            .find(|label| !label.is_rescaled())
            .map(|label| label.name.as_str())
    }

    pub(super) fn attach(&mut self, mut value: Value, mut label: Arc<Label>) {
        while let Some(op @ (Op::Reshape(_) | Op::Transpose(_))) = self.op(value) {
            Arc::make_mut(&mut label).view.push(ViewStep {
                op: op.clone(),
                factors: None,
            });
            value = self.operands(value)[0];
        }
        if self.tensor(value).is_none() && self.dtype(value).is_float() {
            self.nodes[value.index()].labels.push(label);
        }
    }

    /// Moves the names of a slice to its source, where they outlast the slice. What it leaves out must only repeat
    /// what it keeps, so that both have one range.
    pub fn move_labels_to_source(&mut self, slice: Value) {
        let Some(op @ Op::Slice(_)) = self.op(slice).cloned() else {
            return;
        };
        for mut label in std::mem::take(&mut self.nodes[slice.index()].labels) {
            Arc::make_mut(&mut label).view.push(ViewStep {
                op: op.clone(),
                factors: None,
            });
            self.attach(self.operands(slice)[0], label);
        }
    }

    /// Notes that a value now has to be multiplied by `factors` to be what its names say.
    pub fn rescale_labels(&mut self, value: Value, factors: &Tensor) {
        for label in &mut self.nodes[value.index()].labels {
            Arc::make_mut(label).view.push(ViewStep {
                op: Binary::Mul.into(),
                factors: Some(factors.clone()),
            });
        }
    }
}
