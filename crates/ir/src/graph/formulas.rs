//! Shorthands for the steps that decompositions are made of.

use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Graph, Value};
use crate::{
    ensure,
    error::Result,
    ops::{Binary, Gather, MatMul, Slice, Span, Unary},
    size::{check_computed_size, check_size},
};

impl Graph {
    /// `a - b`, with broadcasting.
    pub fn sub(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Sub, a, b)
    }

    /// `a / b`, with broadcasting.
    pub fn div(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Div, a, b)
    }

    /// `x + number`. A number of 0 adds no node.
    pub fn plus(&mut self, x: Value, number: f64) -> Result<Value> {
        if number == 0.0 {
            Ok(x)
        } else {
            self.with_scalar(Binary::Add, x, number)
        }
    }

    /// `x * slope + offset`.
    pub fn affine(&mut self, x: Value, slope: f64, offset: f64) -> Result<Value> {
        let scaled = self.scale(x, slope)?;
        self.plus(scaled, offset)
    }

    /// `x + other`, or `x` if there is no other.
    pub fn add_optional(&mut self, x: Value, other: Option<Value>) -> Result<Value> {
        other.map_or(Ok(x), |other| self.add(x, other))
    }

    /// `terms[0] op terms[1] op ...`, of at least one term.
    pub fn combine(&mut self, op: Binary, terms: &[Value]) -> Result<Value> {
        terms[1..]
            .iter()
            .try_fold(terms[0], |result, &next| self.binary(op, result, next))
    }

    /// Holds floats or integers between two bounds.
    pub fn clamp(&mut self, x: Value, low: f64, high: f64) -> Result<Value> {
        let raised = self.with_scalar(Binary::Max, x, low)?;
        self.with_scalar(Binary::Min, raised, high)
    }

    /// `x` where the condition holds, and else a number.
    pub fn keep_where(&mut self, condition: Value, x: Value, otherwise: f64) -> Result<Value> {
        let otherwise = self.scalar(x, otherwise);
        self.select(condition, x, otherwise)
    }

    /// `x * sigmoid(slope * x)`.
    pub fn swish(&mut self, x: Value, slope: f64) -> Result<Value> {
        let scaled = self.scale(x, slope)?;
        let gate = self.unary(Unary::Sigmoid, scaled)?;
        self.mul(x, gate)
    }

    /// The matrix product of the last two axes. The others broadcast.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        ensure!(
            self.rank(a).max(self.rank(b)) >= 2,
            "{} cannot be multiplied by {}",
            self.ty(a),
            self.ty(b)
        );
        let operands = self.same_rank([a, b])?;
        self.apply(MatMul, &operands)
    }

    /// Exchanges two axes.
    pub fn swap_axes(&mut self, x: Value, a: usize, b: usize) -> Result<Value> {
        let mut perm: Vec<usize> = (0..self.rank(x)).collect();
        ensure!(a.max(b) < perm.len(), "{} has too few axes", self.ty(x));
        perm.swap(a, b);
        self.transpose(x, &perm)
    }

    /// The shape of `x`, which must have this rank.
    pub fn dims<const RANK: usize>(&self, x: Value) -> Result<[usize; RANK]> {
        ensure!(self.rank(x) == RANK, "{} does not have {RANK} axes", self.ty(x));
        Ok(std::array::from_fn(|axis| self.ty(x).shape[axis]))
    }

    /// A constant whose elements are a function of their row-major position.
    pub fn table(&mut self, dtype: DType, shape: &[usize], element: impl Fn(usize) -> f64) -> Result<Value> {
        let ty = TensorType::new(dtype, shape);
        self.workload.add_constant(ty.elements())?;
        check_computed_size(&ty)?;
        Ok(self.constant(Tensor::from_reals(dtype, shape, (0..ty.elements()).map(element))))
    }

    /// 0, 1, 2 and so on, along one axis of a tensor of this rank.
    pub fn counting(&mut self, dtype: DType, len: usize, axis: usize, rank: usize) -> Result<Value> {
        let counts = self.table(dtype, &[len], |position| position as f64)?;
        self.along_axis(counts, axis, rank)
    }

    /// Inserts a unit axis at this position.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        ensure!(axis <= shape.len(), "{} has too few axes", self.ty(x));
        shape.insert(axis, 1);
        self.reshape(x, &shape)
    }

    /// One position of an axis, without that axis.
    pub fn at(&mut self, x: Value, axis: usize, position: usize) -> Result<Value> {
        ensure!(axis < self.rank(x), "{} has too few axes", self.ty(x));
        let part = self.narrow(x, axis, position, 1)?;
        self.squeeze(part, &[axis])
    }

    /// Joins along a new axis.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        ensure!(!parts.is_empty(), "it has nothing to join");
        let parts = parts
            .iter()
            .map(|&part| self.unsqueeze(part, axis))
            .collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// Reverses the order of one axis.
    pub fn reverse(&mut self, x: Value, axis: usize) -> Result<Value> {
        let len = self.ty(x).shape[axis];
        self.apply(
            Slice {
                spans: vec![Span {
                    axis,
                    start: len.saturating_sub(1),
                    step: -1,
                    len,
                }],
            },
            &[x],
        )
    }

    /// Repeats each position of an axis in place.
    pub(crate) fn repeat_each(&mut self, x: Value, axis: usize, count: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        let column = self.unsqueeze(x, axis + 1)?;
        let repeated = self.broadcast(column, &[&shape[..=axis], &[count], &shape[axis + 1..]].concat())?;
        shape[axis] *= count;
        self.reshape(repeated, &shape)
    }

    /// A tree reduction: combines one half of an axis with the other, until one element is left.
    pub fn tree_reduce(&mut self, op: Binary, mut x: Value, axes: &[usize]) -> Result<Value> {
        for &axis in axes {
            while let size @ 2.. = self.ty(x).shape[axis] {
                let [low, high, odd] = [(0, size / 2), (size / 2, size / 2), (size - 1, size % 2)]
                    .map(|(start, len)| self.narrow(x, axis, start, len));
                let joined = self.binary(op, low?, high?)?;
                x = self.concat(&[joined, odd?], axis)?;
            }
        }
        Ok(x)
    }

    /// A parallel prefix scan: combines each element with all those before it, at distances that double.
    pub fn scan(&mut self, op: Binary, mut x: Value, axis: usize) -> Result<Value> {
        let size = self.ty(x).shape[axis];
        for distance in (0..usize::BITS)
            .map(|step| 1 << step)
            .take_while(|&distance| distance < size)
        {
            let done = self.narrow(x, axis, 0, distance)?;
            let rest = self.narrow(x, axis, distance, size - distance)?;
            let earlier = self.narrow(x, axis, 0, size - distance)?;
            let joined = self.binary(op, rest, earlier)?;
            x = self.concat(&[done, joined], axis)?;
        }
        Ok(x)
    }

    /// The elements of `data` that `indices`, of the same rank and not negative, name along one axis.
    pub fn take_along_axis(&mut self, data: Value, indices: Value, axis: usize) -> Result<Value> {
        let positions = self.flat_positions(&self.shape(data), indices, axis)?;
        let flat = self.reshape(data, &[self.ty(data).elements()])?;
        self.apply(Gather { axis: 0 }, &[flat, positions])
    }

    /// Where the elements that [`Self::take_along_axis`] names lie in the flattened data.
    pub(crate) fn flat_positions(&mut self, shape: &[usize], indices: Value, axis: usize) -> Result<Value> {
        let picked = self.shape(indices);
        let fits = |other: usize| other == axis || picked[other] <= shape[other];
        let all_fit = shape.len() == picked.len() && (0..shape.len()).all(fits);
        ensure!(
            all_fit,
            "indices of shape {picked:?} do not fit data of shape {shape:?}"
        );
        check_size(&TensorType::new(DType::Int64, shape))?;
        let strides = hexlift_tensor::row_major_strides(shape);
        let mut line_starts = self.indices(&[], [0]);
        for other in (0..shape.len()).filter(|&other| other != axis) {
            let counts = self.counting(DType::Int64, picked[other], other, shape.len())?;
            let offsets = self.scale(counts, strides[other] as f64)?;
            line_starts = self.add(line_starts, offsets)?;
        }
        let along_line = self.scale(indices, strides[axis] as f64)?;
        self.add(along_line, line_starts)
    }
}
