//! Float32 elements as a slice, without a copy where the bytes allow it.

use std::ops::Deref;

use bytes::Bytes;

use crate::{DType, Tensor, TensorType};

/// A tensor's elements in row-major order, aligned for `f32`.
pub struct Floats(Bytes);

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        bytemuck::try_cast_slice(&self.0).unwrap_or_default()
    }
}

struct Owner(Vec<f32>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// A float32 tensor that takes over the vector. It panics unless there is one value for each element.
    pub fn from_vec(shape: &[usize], values: Vec<f32>) -> Self {
        Self::from_bytes(TensorType::new(DType::Float32, shape), Bytes::from_owner(Owner(values)))
            .expect("there is one value for each element")
    }

    /// The elements as `f32`.
    pub fn floats(&self) -> Floats {
        let bytes = self.cast(DType::Float32).to_bytes();
        if bytes.as_ptr().cast::<f32>().is_aligned() {
            return Floats(bytes);
        }
        Floats(Bytes::from_owner(Owner(
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|&element| f32::from_le_bytes(element))
                .collect(),
        )))
    }

    /// The same float32 elements, laid out so that [`Self::floats`] copies nothing.
    pub fn packed(&self) -> Self {
        Self::from_bytes(TensorType::new(DType::Float32, self.shape()), self.floats().0).expect("the size is kept")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_read_at_any_alignment_and_shared_when_aligned() {
        let tensor = Tensor::from_vec(&[2], vec![1.5, -2.0]);
        assert_eq!(tensor.floats().as_ptr().cast(), tensor.to_bytes().as_ptr());
        let shifted = Bytes::from([&[0], &tensor.to_bytes()[..]].concat()).slice(1..);
        assert_eq!(
            *Tensor::from_bytes(tensor.ty().clone(), shifted).unwrap().floats(),
            [1.5, -2.0]
        );
    }
}
