//! Operators that combine the elements along axes.

use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Operation, map_lines};
use crate::{
    ensure,
    error::{MOVE_OUT, NodeError, Result},
};

/// How a [`Reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The largest.
    Max,
    /// The mean.
    Mean,
    /// The smallest.
    Min,
    /// The product.
    Prod,
    /// The sum.
    Sum,
}

/// Combines the elements along some axes, which stay with size 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    /// How they are combined.
    pub kind: Reduction,
    /// The axes that are reduced.
    pub axes: Vec<usize>,
}

fn reduced(x: &TensorType, axes: &[usize]) -> Result<TensorType> {
    if axes.iter().any(|&axis| x.shape[axis] == 0) {
        return Err(NodeError::unsupported(
            format!("it reduces the empty tensor {x}"),
            MOVE_OUT,
        ));
    }
    let mut output = x.clone();
    for &axis in axes {
        output.shape[axis] = 1;
    }
    Ok(output)
}

impl Operation for Reduce {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        reduced(inputs[0], &self.axes)
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let kept = (0..output.rank()).filter(|axis| !self.axes.contains(axis));
        let x = inputs[0].permute(&kept.chain(self.axes.iter().copied()).collect::<Vec<_>>());
        let combine = |group: &[f64]| match self.kind {
            Reduction::Max => group.iter().copied().fold(f64::NEG_INFINITY, f64::max),
            Reduction::Mean => group.iter().sum::<f64>() / group.len() as f64,
            Reduction::Min => group.iter().copied().fold(f64::INFINITY, f64::min),
            Reduction::Prod => group.iter().product(),
            Reduction::Sum => group.iter().sum(),
        };
        let group_size = x.ty().elements() / output.elements();
        Ok(Tensor::from_reals(
            output.dtype,
            &output.shape,
            x.to_f64().chunks(group_size).map(combine),
        ))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(self.axes.iter_mut().collect())
    }
}

/// The first position of the largest or the smallest element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArgMinMax {
    /// It finds the largest element, and not the smallest.
    pub largest: bool,
    /// The axis that is searched, which stays with size 1.
    pub axis: usize,
}

impl Operation for ArgMinMax {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        Ok(TensorType::new(DType::Int64, reduced(inputs[0], &[self.axis])?.shape))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let beats = |a: f64, b: f64| if self.largest { a > b } else { a < b };
        Ok(map_lines(inputs[0], self.axis, output, |line| {
            vec![(0..line.len()).fold(0, |best, next| if beats(line[next], line[best]) { next } else { best }) as f64]
        }))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(vec![&mut self.axis])
    }
}

/// The largest elements of each row of a matrix, in falling order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TopK {
    /// How many elements of each row are kept.
    pub count: usize,
}

impl Operation for TopK {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        Ok(TensorType::new(inputs[0].dtype, [inputs[0].shape[0], self.count]))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        Ok(map_lines(inputs[0], 1, output, |line| {
            let mut sorted = line.to_vec();
            sorted.sort_by(|a, b| b.total_cmp(a));
            sorted[..self.count].to_vec()
        }))
    }
}

/// Each element plus all those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CumSum {
    /// The axis that the sum runs along.
    pub axis: usize,
}

impl Operation for CumSum {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure!(inputs[0].dtype != DType::Bool, "it is not defined for bool");
        Ok(inputs[0].clone())
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let running = |sum: &mut f64, x: &f64| {
            *sum += x;
            Some(*sum)
        };
        Ok(map_lines(inputs[0], self.axis, output, |line| {
            line.iter().scan(0.0, running).collect()
        }))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(vec![&mut self.axis])
    }
}
