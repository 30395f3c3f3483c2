//! Padding.

use hexlift_tensor::{Tensor, TensorType};

use super::{Concat, Operation, Real};
use crate::{ensure, error::Result};

/// The padding of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Margin {
    /// The axis that is padded.
    pub axis: usize,
    /// The positions that are added at its start.
    pub before: usize,
    /// The positions that are added at its end.
    pub after: usize,
}

/// What padding holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PadMode {
    /// This number.
    Constant(Real),
    /// Mirrored about the first and last element, which are not repeated.
    Reflect,
    /// The nearest element.
    Edge,
}

impl PadMode {
    /// Padding with zeros.
    pub const ZEROS: Self = Self::Constant(Real(0.0));
}

/// Lengthens some axes at their ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pad {
    /// One for each axis that is padded.
    pub margins: Vec<Margin>,
    /// What the new positions hold.
    pub mode: PadMode,
}

impl Operation for Pad {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let mut output = inputs[0].clone();
        for &Margin { axis, before, after } in &self.margins {
            let size = &mut output.shape[axis];
            let fits = match self.mode {
                PadMode::Constant(_) => true,
                PadMode::Reflect => before.max(after) < *size,
                PadMode::Edge => *size > 0,
            };
            ensure!(fits, "axis {axis} of {} is too short for its padding", inputs[0]);
            *size = size.saturating_add(before).saturating_add(after);
        }
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        self.margins
            .iter()
            .try_fold(inputs[0].clone(), |x, &Margin { axis, before, after }| {
                let size = x.shape()[axis];
                let fill = |number: Real, len: usize| {
                    let mut shape = x.shape().to_vec();
                    shape[axis] = len;
                    Tensor::scalar(x.dtype(), number.0.into()).broadcast(&shape)
                };
                let (head, tail) = match self.mode {
                    PadMode::Constant(number) => (fill(number, before), fill(number, after)),
                    PadMode::Reflect => (
                        x.slice(axis, before, -1, before),
                        x.slice(axis, size.saturating_sub(2), -1, after),
                    ),
                    PadMode::Edge => (x.slice(axis, 0, 0, before), x.slice(axis, size - 1, 0, after)),
                };
                let concat = Concat { axis };
                concat.evaluate(&[&head, &x, &tail], &concat.infer(&[head.ty(), x.ty(), tail.ty()])?)
            })
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(self.margins.iter_mut().map(|margin| &mut margin.axis).collect())
    }
}
