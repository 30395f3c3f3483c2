//! Operators that rearrange elements.

use hexlift_tensor::{Tensor, TensorType};

use super::{Operation, ensure_same_dtype};
use crate::{ensure, error::Result, size::check_size};

/// Gives the elements this shape, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reshape(pub Vec<usize>);

impl Operation for Reshape {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let output = TensorType::new(inputs[0].dtype, self.0.clone());
        check_size(&output)?;
        ensure!(
            output.elements() == inputs[0].elements(),
            "{} cannot take the shape {:?}",
            inputs[0],
            self.0
        );
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(inputs[0].reshape(&self.0))
    }
}

/// Axis `i` of the result is axis `self.0[i]` of the operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transpose(pub Vec<usize>);

/// The permutation that undoes `perm`.
pub fn inverse(perm: &[usize]) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..perm.len()).collect();
    positions.sort_by_key(|&position| perm[position]);
    positions
}

impl Operation for Transpose {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let x = inputs[0];
        let is_permutation = self.0.len() == x.rank() && (0..x.rank()).all(|axis| self.0.contains(&axis));
        ensure!(is_permutation, "{:?} is not an order of the axes of {x}", self.0);
        Ok(TensorType::new(
            x.dtype,
            self.0.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>(),
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(inputs[0].permute(&self.0))
    }
}

/// `len` positions of an axis, from `start` in steps of `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The axis that is sliced.
    pub axis: usize,
    /// The first position.
    pub start: usize,
    /// The distance between positions, which may be negative.
    pub step: isize,
    /// The number of positions.
    pub len: usize,
}

impl Span {
    /// The last position. It is meaningless for an empty span.
    pub fn last(self) -> isize {
        self.start as isize + self.step * (self.len as isize - 1)
    }
}

/// A strided slice of some axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    /// One for each axis that is not kept whole.
    pub spans: Vec<Span>,
}

impl Operation for Slice {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let mut output = inputs[0].clone();
        for span in &self.spans {
            let positions = 0..inputs[0].shape[span.axis] as isize;
            let inside = positions.contains(&(span.start as isize)) && positions.contains(&span.last());
            ensure!(
                span.len == 0 || inside,
                "it reaches outside axis {} of {}",
                span.axis,
                inputs[0]
            );
            output.shape[span.axis] = span.len;
        }
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], _: &TensorType) -> Result<Tensor> {
        Ok(self.spans.iter().fold(inputs[0].clone(), |x, span| {
            x.slice(span.axis, span.start, span.step, span.len)
        }))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(self.spans.iter_mut().map(|span| &mut span.axis).collect())
    }
}

/// Joins any number of operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Concat {
    /// The only axis along which they may differ.
    pub axis: usize,
}

impl Operation for Concat {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_same_dtype(inputs)?;
        let mut output = inputs[0].clone();
        for part in &inputs[1..] {
            let agree = |axis: usize| axis == self.axis || part.shape[axis] == output.shape[axis];
            let fits = part.rank() == output.rank() && (0..part.rank()).all(agree);
            ensure!(
                fits,
                "{} and {part} cannot be joined along axis {}",
                inputs[0],
                self.axis
            );
            output.shape[self.axis] += part.shape[self.axis];
        }
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let rows: usize = output.shape[..self.axis].iter().product();
        let parts: Vec<_> = inputs.iter().map(|part| part.to_bytes()).collect();
        let mut bytes = Vec::new();
        for row in 0..rows {
            for part in &parts {
                let length = part.len() / rows;
                bytes.extend_from_slice(&part[row * length..][..length]);
            }
        }
        Ok(Tensor::from_bytes(output.clone(), bytes).expect("the parts add up to the result"))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(vec![&mut self.axis])
    }
}

/// Broadcasts unit axes. Each pair is an axis and its new size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Broadcast(pub Vec<(usize, usize)>);

impl Operation for Broadcast {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let mut output = inputs[0].clone();
        for &(axis, size) in &self.0 {
            ensure!(
                output.shape[axis] == 1,
                "axis {axis} of {} does not broadcast to size {size}",
                inputs[0]
            );
            output.shape[axis] = size;
        }
        Ok(output)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        Ok(inputs[0].broadcast(&output.shape))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(self.0.iter_mut().map(|(axis, _)| axis).collect())
    }
}
