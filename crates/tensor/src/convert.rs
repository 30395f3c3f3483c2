//! Getting numbers into and out of tensors, and between element types.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{DType, Tensor, TensorType};

/// Encodes `$values` as `$dtype`, converting each with `as`.
macro_rules! encode {
    ($dtype:expr, $values:expr) => {
        match $dtype {
            DType::Bool => pack($values.map(|x| [u8::from(x as f64 != 0.0)])),
            DType::Int8 | DType::Uint8 => pack($values.map(|x| [x as i64 as u8])),
            DType::Int16 | DType::Uint16 => pack($values.map(|x| (x as i64 as u16).to_le_bytes())),
            DType::Int32 | DType::Uint32 => pack($values.map(|x| (x as i64 as u32).to_le_bytes())),
            DType::Int64 | DType::Uint64 => pack($values.map(|x| (x as i64).to_le_bytes())),
            DType::Float16 => pack($values.map(|x| f16::from_f64(x as f64).to_le_bytes())),
            DType::Bfloat16 => pack($values.map(|x| bf16::from_f64(x as f64).to_le_bytes())),
            DType::Float32 => pack($values.map(|x| (x as f32).to_le_bytes())),
            DType::Float64 => pack($values.map(|x| (x as f64).to_le_bytes())),
        }
    };
}

/// Decodes `$tensor` into a vector of `$target`, converting each element with `as`.
macro_rules! decode {
    ($tensor:expr, $target:ty) => {
        match $tensor.dtype() {
            DType::Bool => unpack($tensor, |[byte]| u8::from(byte != 0) as $target),
            DType::Int8 => unpack($tensor, |bytes| i8::from_le_bytes(bytes) as $target),
            DType::Int16 => unpack($tensor, |bytes| i16::from_le_bytes(bytes) as $target),
            DType::Int32 => unpack($tensor, |bytes| i32::from_le_bytes(bytes) as $target),
            DType::Int64 => unpack($tensor, |bytes| i64::from_le_bytes(bytes) as $target),
            DType::Uint8 => unpack($tensor, |bytes| u8::from_le_bytes(bytes) as $target),
            DType::Uint16 => unpack($tensor, |bytes| u16::from_le_bytes(bytes) as $target),
            DType::Uint32 => unpack($tensor, |bytes| u32::from_le_bytes(bytes) as $target),
            DType::Uint64 => unpack($tensor, |bytes| u64::from_le_bytes(bytes) as $target),
            DType::Float16 => unpack($tensor, |bytes| f16::from_le_bytes(bytes).to_f32() as $target),
            DType::Bfloat16 => unpack($tensor, |bytes| bf16::from_le_bytes(bytes).to_f32() as $target),
            DType::Float32 => unpack($tensor, |bytes| f32::from_le_bytes(bytes) as $target),
            DType::Float64 => unpack($tensor, |bytes| f64::from_le_bytes(bytes) as $target),
        }
    };
}

fn pack<const SIZE: usize>(elements: impl Iterator<Item = [u8; SIZE]>) -> Vec<u8> {
    elements.collect::<Vec<_>>().into_flattened()
}

fn unpack<const SIZE: usize, T>(tensor: &Tensor, read: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
    tensor
        .to_bytes()
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| read(bytes))
        .collect()
}

fn filled(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Tensor {
    Tensor::from_bytes(TensorType::new(dtype, shape), bytes).expect("there is one value for each element")
}

impl Tensor {
    /// A float32 tensor. Like the other constructors, it panics unless there is one value for each element.
    pub fn from_f32(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        filled(DType::Float32, shape, pack(values.into_iter().map(f32::to_le_bytes)))
    }

    /// A tensor of any type from real numbers. For an integer type they are truncated.
    pub fn from_reals(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        filled(dtype, shape, encode!(dtype, values.into_iter()))
    }

    /// A tensor of any type from integers. For a narrower integer type they wrap.
    pub fn from_integers(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        filled(dtype, shape, encode!(dtype, values.into_iter()))
    }

    /// A tensor of rank 0.
    pub fn scalar(dtype: DType, value: f64) -> Self {
        Self::from_reals(dtype, &[], [value])
    }

    /// The elements in row-major order, as `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        decode!(self, f32)
    }

    /// The elements in row-major order, as `f64`.
    pub fn to_f64(&self) -> Vec<f64> {
        decode!(self, f64)
    }

    /// The elements in row-major order, as `i64`. Floats are truncated.
    pub fn to_i64(&self) -> Vec<i64> {
        decode!(self, i64)
    }

    /// Converts the elements as ONNX's `Cast` does.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        self.in_memory_order(|tensor| match (tensor.dtype(), dtype) {
            (DType::Float32, DType::Float16) => filled(dtype, tensor.shape(), f32_to_f16(&tensor.to_bytes())),
            (DType::Float16, DType::Float32) => Self::from_vec(tensor.shape(), f16_to_f32(&tensor.to_bytes())),
            (_, DType::Float32) => Self::from_vec(tensor.shape(), tensor.to_f32()),
            (from, _) if from.is_float() => Self::from_reals(dtype, tensor.shape(), tensor.to_f64()),
            _ => Self::from_integers(dtype, tensor.shape(), tensor.to_i64()),
        })
    }

    /// Applies `function` to each element, keeping the type.
    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        self.in_memory_order(|tensor| {
            Self::from_reals(
                tensor.dtype(),
                tensor.shape(),
                tensor.to_f64().into_iter().map(function),
            )
        })
    }

    /// The largest absolute value: 0 if there are no elements, NaN if one of them is NaN.
    pub fn largest_magnitude(&self) -> f32 {
        const MAGNITUDE_BITS: i32 = i32::MAX;
        let mut largest = 0;
        // Without their signs, floats order as their bits do, and comparing integers vectorizes.
        self.cast(DType::Float32).in_memory_order(|tensor| {
            let bytes = tensor.to_bytes();
            let magnitudes = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| i32::from_le_bytes(bytes) & MAGNITUDE_BITS);
            largest = magnitudes.fold(0, i32::max);
            tensor.clone()
        });
        f32::from_bits(largest as u32)
    }
}

/// Every weight passes through here, so it goes in blocks that `half` converts with the CPU's vector instructions.
fn f32_to_f16(bytes: &[u8]) -> Vec<u8> {
    const BLOCK: usize = 1024;
    let mut converted: Vec<[u8; 2]> = Vec::with_capacity(bytes.len() / 4);
    let mut singles = [0.0; BLOCK];
    let mut halves = [f16::ZERO; BLOCK];
    for block in bytes.as_chunks::<4>().0.chunks(BLOCK) {
        singles
            .iter_mut()
            .zip(block)
            .for_each(|(single, &bytes)| *single = f32::from_le_bytes(bytes));
        halves[..block.len()].convert_from_f32_slice(&singles[..block.len()]);
        converted.extend(halves[..block.len()].iter().map(|half| half.to_le_bytes()));
    }
    converted.into_flattened()
}

fn f16_to_f32(bytes: &[u8]) -> Vec<f32> {
    let halves: Vec<f16> = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f16::from_le_bytes(bytes))
        .collect();
    halves.to_f32_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn casts_truncate_wrap_and_round_as_onnx_does() {
        let floats = Tensor::from_f32(&[4], [-1.9, 0.0, 0.4, 2049.0]);
        assert_eq!(floats.cast(DType::Int64).to_i64(), [-1, 0, 0, 2049]);
        assert_eq!(floats.cast(DType::Bool).to_i64(), [1, 0, 1, 1]);
        assert_eq!(floats.cast(DType::Float16).to_f32()[3], 2048.0);
        let integers = Tensor::from_integers(DType::Int64, &[2], [200, i64::MAX]);
        assert_eq!(integers.cast(DType::Int8).to_i64(), [-56, -1]);
        assert_eq!(integers.cast(DType::Uint64).to_i64(), [200, i64::MAX]);
    }

    #[test]
    fn the_largest_magnitude_ignores_signs_and_shows_nan() {
        assert_eq!(Tensor::from_f32(&[3], [1.0, -7.0, 2.0]).largest_magnitude(), 7.0);
        assert!(
            Tensor::from_f32(&[2], [f32::NAN, f32::INFINITY])
                .largest_magnitude()
                .is_nan()
        );
    }
}
