//! Shorthands for adding common operators, with NumPy's conveniences.

use hexlift_tensor::{DType, Encoding, Tensor, TensorType};

use super::{Graph, Value};
use crate::{
    ensure,
    error::Result,
    ops::{
        Binary, Broadcast, Cast, Concat, FakeQuant, Gather, Margin, Norm, Normalize, Pad, PadMode, Real, Reduce,
        Reduction, Reshape, Select, Slice, Span, Transpose, Unary, inverse,
    },
    size::check_size,
};

impl Graph {
    /// A scalar of the same element type as `like`.
    pub fn scalar(&mut self, like: Value, number: f64) -> Value {
        self.constant(Tensor::scalar(self.dtype(like), number))
    }

    /// A constant that holds one number everywhere, and takes no memory for that.
    pub fn filled(&mut self, dtype: DType, shape: &[usize], number: f64) -> Result<Value> {
        check_size(&TensorType::new(dtype, shape))?;
        Ok(self.constant(Tensor::scalar(dtype, number).broadcast(shape)))
    }

    /// The value if there is one, and else zeros of this type and shape.
    pub fn or_zeros(&mut self, value: Option<Value>, dtype: DType, shape: &[usize]) -> Result<Value> {
        value.map_or_else(|| self.filled(dtype, shape, 0.0), Ok)
    }

    /// A constant of 64-bit integers.
    pub fn indices(&mut self, shape: &[usize], positions: impl IntoIterator<Item = usize>) -> Value {
        self.constant(Tensor::from_integers(
            DType::Int64,
            shape,
            positions.into_iter().map(|position| position as i64),
        ))
    }

    /// Applies a function to each element.
    pub fn unary(&mut self, op: Unary, x: Value) -> Result<Value> {
        self.apply(op, &[x])
    }

    /// `a op b`, with broadcasting.
    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result<Value> {
        let operands = self.same_rank([a, b])?;
        self.apply(op, &operands)
    }

    /// `x op number`.
    pub fn with_scalar(&mut self, op: Binary, x: Value, number: f64) -> Result<Value> {
        let scalar = self.scalar(x, number);
        self.binary(op, x, scalar)
    }

    /// `a + b`, with broadcasting.
    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Add, a, b)
    }

    /// `a * b`, with broadcasting.
    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(Binary::Mul, a, b)
    }

    /// `x * factor`. A factor of 1 adds no node.
    pub fn scale(&mut self, x: Value, factor: f64) -> Result<Value> {
        if factor == 1.0 {
            Ok(x)
        } else {
            self.with_scalar(Binary::Mul, x, factor)
        }
    }

    /// `then` where the condition holds and `otherwise` elsewhere, with broadcasting.
    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Result<Value> {
        let operands = self.same_rank([condition, then, otherwise])?;
        self.apply(Select, &operands)
    }

    /// Converts each element to another type.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.apply(Cast(dtype), &[x])
    }

    /// Quantizes and dequantizes `x`. The NPU has 8 and 16 bits, so a narrower encoding becomes a clip and a wider one.
    pub fn fake_quant(&mut self, mut x: Value, mut encoding: Encoding) -> Result<Value> {
        if !encoding.bits.is_multiple_of(8) {
            x = self.unary(Unary::clip(encoding.range().low, encoding.range().high), x)?;
            encoding.bits = encoding.bits.next_multiple_of(8);
        }
        self.apply(FakeQuant(encoding), &[x])
    }

    /// The same elements, in row-major order, in another shape.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        self.apply(Reshape(shape.to_vec()), &[x])
    }

    /// Drops these axes, which must have size 1.
    pub fn squeeze(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let kept = self
            .shape(x)
            .into_iter()
            .enumerate()
            .filter(|(axis, _)| !axes.contains(axis));
        self.reshape(x, &kept.map(|(_, size)| size).collect::<Vec<_>>())
    }

    /// Prepends unit axes up to `rank`.
    pub(crate) fn unsqueeze_to(&mut self, x: Value, rank: usize) -> Result<Value> {
        if self.rank(x) == rank && self.op(x).is_some() {
            return Ok(x);
        }
        let shape = self.shape(x);
        ensure!(
            shape.len() <= rank,
            "the shape {shape:?} does not broadcast to rank {rank}"
        );
        self.reshape(x, &[vec![1; rank - shape.len()], shape].concat())
    }

    /// Prepends unit axes to each value, up to the highest rank among them.
    pub(crate) fn same_rank<const N: usize>(&mut self, mut values: [Value; N]) -> Result<[Value; N]> {
        let rank = values.iter().map(|&value| self.rank(value)).max().unwrap_or(0);
        for value in &mut values {
            *value = self.unsqueeze_to(*value, rank)?;
        }
        Ok(values)
    }

    /// Lays a vector along one axis of a tensor of this rank, for broadcasting.
    pub fn along_axis(&mut self, vector: Value, axis: usize, rank: usize) -> Result<Value> {
        let mut shape = vec![1; rank];
        shape[axis] = self.ty(vector).elements();
        self.reshape(vector, &shape)
    }

    /// Repeats `x` to fill `shape`.
    pub fn broadcast(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        let x = self.unsqueeze_to(x, shape.len())?;
        let current = self.shape(x);
        let grown = shape
            .iter()
            .copied()
            .enumerate()
            .filter(|&(axis, size)| current[axis] != size);
        self.apply(Broadcast(grown.collect()), &[x])
    }

    /// Axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Value, perm: &[usize]) -> Result<Value> {
        self.apply(Transpose(perm.to_vec()), &[x])
    }

    /// Moves one axis to the end, applies `build`, and moves it back.
    pub fn with_axis_last(
        &mut self,
        x: Value,
        axis: usize,
        build: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        ensure!(axis < self.rank(x), "the input {} has too few axes", self.ty(x));
        let perm: Vec<usize> = (0..self.rank(x)).filter(|&other| other != axis).chain([axis]).collect();
        let moved = self.transpose(x, &perm)?;
        let result = build(self, moved)?;
        self.transpose(result, &inverse(&perm))
    }

    /// Merges the axes from `axis` on into one, applies `build`, and restores the shape.
    pub fn with_trailing_axes_merged(
        &mut self,
        x: Value,
        axis: usize,
        build: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let shape = self.shape(x);
        let rows = self.reshape(x, &[&shape[..axis], &[shape[axis..].iter().product()]].concat())?;
        let result = build(self, rows)?;
        self.reshape(result, &shape)
    }

    /// A normalization with a scale of one and no bias. A rewrite folds in the constant ones that follow it.
    pub fn normalize(&mut self, norm: Norm, x: Value, axis: usize, epsilon: f32) -> Result<Value> {
        let mut shape = vec![1; self.rank(x)];
        shape[axis] = self.ty(x).shape[axis];
        let ones = self.filled(self.dtype(x), &shape, 1.0)?;
        let zeros = self.filled(self.dtype(x), &shape, 0.0)?;
        self.apply(
            Normalize {
                norm,
                axis,
                epsilon: Real(epsilon),
            },
            &[x, ones, zeros],
        )
    }

    /// `len` consecutive positions of one axis.
    pub fn narrow(&mut self, x: Value, axis: usize, start: usize, len: usize) -> Result<Value> {
        self.apply(
            Slice {
                spans: vec![Span {
                    axis,
                    start,
                    step: 1,
                    len,
                }],
            },
            &[x],
        )
    }

    /// Joins along an axis. Empty parts are left out.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let filled: Vec<Value> = parts
            .iter()
            .copied()
            .filter(|&part| self.ty(part).elements() > 0)
            .collect();
        self.apply(Concat { axis }, if filled.is_empty() { parts } else { &filled })
    }

    /// Pads the axes that the margins name.
    pub fn pad(&mut self, x: Value, margins: impl IntoIterator<Item = Margin>, mode: PadMode) -> Result<Value> {
        let margins = margins
            .into_iter()
            .filter(|margin| margin.before + margin.after > 0)
            .collect();
        self.apply(Pad { margins, mode }, &[x])
    }

    /// Picks these positions of one axis.
    pub fn take(&mut self, x: Value, axis: usize, positions: &[usize]) -> Result<Value> {
        let indices = self.indices(&[positions.len()], positions.iter().copied());
        self.apply(Gather { axis }, &[x, indices])
    }

    /// `x` less its largest element along these axes, and that element. Then `exp` cannot overflow.
    pub fn subtract_max(&mut self, x: Value, axes: &[usize]) -> Result<(Value, Value)> {
        let largest = self.reduce(Reduction::Max, x, axes)?;
        Ok((self.binary(Binary::Sub, x, largest)?, largest))
    }

    /// `log(sum(exp(x)))` along these axes. It can overflow unless [`Self::subtract_max`] comes first.
    pub fn log_sum_exp(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let powers = self.unary(Unary::Exp, x)?;
        let sum = self.reduce(Reduction::Sum, powers, axes)?;
        self.unary(Unary::Log, sum)
    }

    /// Combines the elements along these axes, which stay with size 1.
    pub fn reduce(&mut self, kind: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        self.apply(
            Reduce {
                kind,
                axes: axes.to_vec(),
            },
            &[x],
        )
    }
}
