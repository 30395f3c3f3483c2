//! Shapes, and walking over their indices.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::DType;

/// An element type with a fixed shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// A type from its parts.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            dtype,
            shape: shape.into(),
        }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in bytes, unless it overflows. An empty axis does not excuse the others: strides multiply them.
    pub fn bytes(&self) -> Option<usize> {
        let bound = self
            .shape
            .iter()
            .try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)))?;
        isize::try_from(bound).ok().map(|_| self.elements() * self.dtype.size())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The stride, in elements, along each axis of a densely packed array.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
}

/// Calls `visit` with each index of `shape`, last axis fastest.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for (position, &size) in index.iter_mut().zip(shape).rev() {
            *position += 1;
            if *position < size {
                break;
            }
            *position = 0;
        }
    }
}

/// Splits a long axis in two, if its size has a factor from 16 to 4,096.
pub fn folded_row(size: usize) -> Option<[usize; 2]> {
    (16..=4096)
        .rev()
        .find(|&width| size.is_multiple_of(width))
        .map(|width| [size / width, width])
}

/// The shape in which an input or output crosses to the NPU, which takes ranks 1 to 5 and reads whole rows.
pub fn port_shape(shape: &[usize]) -> Vec<usize> {
    const WIDEST_ROW: usize = 1 << 20;
    let mut shape = shape.to_vec();
    if let Some(row) = shape
        .last()
        .filter(|&&size| size > WIDEST_ROW)
        .and_then(|&size| folded_row(size))
    {
        shape.splice(shape.len() - 1.., row);
    }
    let (merged, kept) = shape.split_at(shape.len().saturating_sub(4).max(1).min(shape.len()));
    [&[merged.iter().product()], kept].concat()
}

/// As [`port_shape`], for a tensor of this type. The NPU has no kernel that reads or writes five axes of int64.
pub fn typed_port_shape(ty: &TensorType) -> Vec<usize> {
    match port_shape(&ty.shape)[..] {
        [first, second, ref rest @ ..] if rest.len() == 3 && ty.dtype == DType::Int64 => {
            [&[first * second], rest].concat()
        }
        ref shape => shape.to_vec(),
    }
}
