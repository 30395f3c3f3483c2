//! The tensor itself, and the rearrangements that copy nothing.

use std::{cmp::Reverse, fmt};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{DType, TensorType, for_each_index, row_major_strides};

/// An immutable array of little-endian elements. Cloning shares the bytes, which need not be aligned.
#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    /// Strides count elements, as `offset` does. They are zero along a broadcast axis, and negative along a reversed one.
    strides: Vec<isize>,
    offset: usize,
    data: Bytes,
}

/// The identity of a view. While two tensors exist, their keys are equal only if they are the same view of the same memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ViewKey {
    ty: TensorType,
    strides: Vec<isize>,
    address: usize,
}

impl Tensor {
    /// Wraps row-major bytes, if there are exactly as many as the type needs.
    pub fn from_bytes(ty: TensorType, data: impl Into<Bytes>) -> Option<Self> {
        let data = data.into();
        (ty.bytes() == Some(data.len())).then(|| Self {
            strides: dense_strides(&ty.shape),
            ty,
            offset: 0,
            data,
        })
    }

    /// The element type and shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// Identifies the view without reading its elements.
    pub fn view_key(&self) -> ViewKey {
        let address = self.data.as_ptr() as usize + self.offset * self.dtype().size();
        ViewKey {
            ty: self.ty.clone(),
            strides: self.strides.clone(),
            address,
        }
    }

    /// Reorders the axes: axis `i` of the result is axis `perm[i]` of this tensor.
    pub fn permute(&self, perm: &[usize]) -> Self {
        let mut view = self.clone();
        view.ty.shape = perm.iter().map(|&axis| self.ty.shape[axis]).collect();
        view.strides = perm.iter().map(|&axis| self.strides[axis]).collect();
        view
    }

    /// Takes `len` positions of one axis, from `start` in steps of `step`. They must all exist.
    pub fn slice(&self, axis: usize, start: usize, step: isize, len: usize) -> Self {
        let mut view = self.clone();
        if len > 0 {
            view.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        view.strides[axis] *= step;
        view.ty.shape[axis] = len;
        view
    }

    /// Repeats the tensor to fill `shape`, which it must be broadcastable to.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let fits = self
            .shape()
            .iter()
            .rev()
            .zip(shape.iter().rev())
            .all(|(&own, &size)| own == 1 || own == size);
        assert!(fits, "{} does not broadcast to {shape:?}", self.ty);
        let mut view = self.clone();
        let kept = self
            .shape()
            .iter()
            .zip(&self.strides)
            .map(|(&size, &stride)| if size == 1 { 0 } else { stride });
        view.strides = std::iter::repeat_n(0, shape.len() - self.ty.rank())
            .chain(kept)
            .collect();
        view.ty.shape = shape.to_vec();
        view
    }

    /// The tensor with each broadcast axis cut back to size 1.
    pub fn without_repeats(&self) -> Self {
        let repeated = (0..self.ty.rank()).filter(|&axis| self.strides[axis] == 0 && self.shape()[axis] > 1);
        repeated.fold(self.clone(), |view, axis| view.slice(axis, 0, 1, 1))
    }

    /// The same elements in another shape. Copies only if strides cannot express it.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        let copy = || Self::from_bytes(TensorType::new(self.dtype(), shape), self.to_bytes());
        self.reshape_in_place(shape)
            .or_else(copy)
            .expect("a reshape keeps the number of elements")
    }

    /// The same elements in another shape, if that takes no copy.
    pub fn reshape_in_place(&self, shape: &[usize]) -> Option<Self> {
        let mut runs = self.runs();
        let mut strides = vec![1; shape.len()];
        for (axis, &size) in shape.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
            let run = runs.last_mut().filter(|run| size != 0 && run.size % size == 0)?;
            strides[axis] = run.stride;
            *run = Run {
                size: run.size / size,
                stride: run.stride * size as isize,
            };
            runs.pop_if(|run| run.size == 1);
        }
        runs.is_empty().then(|| Self {
            ty: TensorType::new(self.dtype(), shape),
            strides,
            ..self.clone()
        })
    }

    /// The axes, with unit axes dropped and neighbours merged where memory allows.
    fn runs(&self) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (&size, &stride) in self.shape().iter().zip(&self.strides).filter(|&(&size, _)| size != 1) {
            match runs.last_mut() {
                Some(run) if run.stride == stride * size as isize => {
                    *run = Run {
                        size: run.size * size,
                        stride,
                    }
                }
                _ => runs.push(Run { size, stride }),
            }
        }
        runs
    }

    /// Applies `convert`, which works element by element, in the order of memory. A transposed view stays a view.
    pub(crate) fn in_memory_order(&self, convert: impl FnOnce(&Self) -> Self) -> Self {
        let unique = self.without_repeats();
        let mut order: Vec<usize> = (0..self.ty.rank()).collect();
        order.sort_by_key(|&axis| Reverse(unique.strides[axis].abs()));
        let mut back: Vec<usize> = (0..order.len()).collect();
        back.sort_by_key(|&position| order[position]);
        convert(&unique.permute(&order)).permute(&back).broadcast(self.shape())
    }

    /// The elements as row-major bytes. Shares them if they already lie that way.
    pub fn to_bytes(&self) -> Bytes {
        let size = self.dtype().size();
        let count = self.ty.elements();
        match self.runs().as_slice() {
            _ if count == 0 => Bytes::new(),
            [] | [Run { stride: 1, .. }] => self.data.slice(self.offset * size..(self.offset + count) * size),
            runs => Bytes::from(match size {
                1 => self.pack::<1>(runs),
                2 => self.pack::<2>(runs),
                4 => self.pack::<4>(runs),
                _ => self.pack::<8>(runs),
            }),
        }
    }

    /// Copies a strip of columns at a time, in the source's order, so that a transposition stays within the cache.
    fn pack<const SIZE: usize>(&self, runs: &[Run]) -> Vec<u8> {
        const STRIP: usize = 32;
        let (source, _) = self.data.as_chunks::<SIZE>();
        let mut packed = vec![0; self.ty.elements() * SIZE];
        let (target, _) = packed.as_chunks_mut::<SIZE>();

        let (columns, rows) = runs.split_last().expect("a single element is never packed");
        let sizes: Vec<usize> = runs.iter().map(|run| run.size).collect();
        let mut rows: Vec<(&Run, usize)> = rows.iter().zip(row_major_strides(&sizes)).collect();
        rows.sort_by_key(|(run, _)| Reverse(run.stride.abs()));
        let row_sizes: Vec<usize> = rows.iter().map(|(run, _)| run.size).collect();

        let strip = if columns.stride.abs() <= 1 { columns.size } else { STRIP };
        for first in (0..columns.size).step_by(strip) {
            let width = strip.min(columns.size - first);
            for_each_index(&row_sizes, |index| {
                let mut from = self.offset as isize + first as isize * columns.stride;
                let mut to = first;
                for (&position, (run, target_stride)) in index.iter().zip(&rows) {
                    from += position as isize * run.stride;
                    to += position * target_stride;
                }
                let row = &mut target[to..to + width];
                match columns.stride {
                    0 => row.fill(source[from as usize]),
                    1 => row.copy_from_slice(&source[from as usize..][..width]),
                    stride => {
                        for element in row {
                            *element = source[from as usize];
                            from += stride;
                        }
                    }
                }
            });
        }
        packed
    }
}

/// Neighbouring axes that one stride can walk.
#[derive(Clone, Copy)]
struct Run {
    size: usize,
    stride: isize,
}

fn dense_strides(shape: &[usize]) -> Vec<isize> {
    row_major_strides(shape)
        .into_iter()
        .map(|stride| stride as isize)
        .collect()
}

/// Tensors are equal if their types and the bits of their elements are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.to_bytes() == other.to_bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ty)?;
        match self.ty.elements() {
            9.. => Ok(()),
            _ if self.dtype().is_float() => write!(f, "={:?}", self.to_f32()),
            _ => write!(f, "={:?}", self.to_i64()),
        }
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.ty, self.to_bytes()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (ty, data) = <(TensorType, Bytes)>::deserialize(deserializer)?;
        Self::from_bytes(ty, data).ok_or_else(|| D::Error::custom("the data does not fit the tensor's type"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn counting(shape: &[usize]) -> Tensor {
        Tensor::from_integers(DType::Int32, shape, 0..shape.iter().product::<usize>() as i64)
    }

    #[test]
    fn views_share_their_bytes() {
        let tensor = counting(&[4, 6]);
        let view = tensor
            .permute(&[1, 0])
            .reshape(&[2, 3, 1, 4])
            .slice(3, 3, -2, 2)
            .broadcast(&[2, 2, 3, 5, 2]);
        assert_eq!(view.data.as_ptr(), tensor.data.as_ptr());
        assert_eq!(
            view.without_repeats().to_i64(),
            [18, 6, 19, 7, 20, 8, 21, 9, 22, 10, 23, 11]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_permuted_view_reads_casts_and_reshapes_like_indexing(
            shape in [1..4usize, 0..40usize, 1..4usize, 1..40usize],
            perm in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        ) {
            let view = counting(&shape).permute(&perm);
            let strides = row_major_strides(&shape);
            let mut expected = Vec::new();
            for_each_index(view.shape(), |index| {
                expected.push(index.iter().zip(&perm).map(|(i, &axis)| i * strides[axis]).sum::<usize>() as i64);
            });
            let [a, b, c, d] = view.shape().try_into().unwrap();
            prop_assert_eq!(&view.to_i64(), &expected);
            prop_assert_eq!(&view.cast(DType::Float64).to_i64(), &expected);
            prop_assert_eq!(&view.reshape(&[a * b, 1, c * d]).to_i64(), &expected);
        }
    }
}
