//! Converting between ONNX's tensors and ours.

use hexlift_tensor::{DType, Tensor, TensorType};

use crate::proto;

const CODES: [(i32, DType); 13] = [
    (1, DType::Float32),
    (2, DType::Uint8),
    (3, DType::Int8),
    (4, DType::Uint16),
    (5, DType::Int16),
    (6, DType::Int32),
    (7, DType::Int64),
    (9, DType::Bool),
    (10, DType::Float16),
    (11, DType::Float64),
    (12, DType::Uint32),
    (13, DType::Uint64),
    (16, DType::Bfloat16),
];

const UINT4: i32 = 21;
const INT4: i32 = 22;

/// The 8-bit type that holds the elements of this ONNX type, if that is a 4-bit integer.
pub fn four_bit_holder(code: i32) -> Option<DType> {
    [(UINT4, DType::Uint8), (INT4, DType::Int8)]
        .into_iter()
        .find(|&(known, _)| known == code)
        .map(|(_, dtype)| dtype)
}

/// The element type that has this number in ONNX. The error names a type that hexlift does not have.
pub fn dtype_from_code(code: i32) -> Result<DType, String> {
    CODES
        .iter()
        .find(|&&(known, _)| known == code)
        .map(|&(_, dtype)| dtype)
        .ok_or_else(|| match code {
            8 => "string".to_owned(),
            14 | 15 => "complex".to_owned(),
            17..=20 => "float8".to_owned(),
            UINT4 | INT4 => "4-bit integer".to_owned(),
            _ => format!("ONNX type {code}"),
        })
}

/// ONNX's number for an element type.
pub fn dtype_to_code(dtype: DType) -> i32 {
    CODES
        .iter()
        .find(|&&(_, known)| known == dtype)
        .expect("ONNX has every type that we have")
        .0
}

/// The bytes that a tensor's elements take in a file.
pub(crate) fn stored_bytes(tensor: &proto::Tensor) -> Option<usize> {
    let bytes = declared_type(tensor).ok()?.bytes()?;
    Some(if four_bit_holder(tensor.data_type).is_some() {
        bytes.div_ceil(2)
    } else {
        bytes
    })
}

fn declared_type(tensor: &proto::Tensor) -> Result<TensorType, String> {
    let dtype = four_bit_holder(tensor.data_type).map_or_else(|| dtype_from_code(tensor.data_type), Ok);
    let dtype = dtype.map_err(|name| format!("has elements of type {name}"))?;
    let shape: Result<Vec<usize>, _> = tensor.dims.iter().map(|&size| usize::try_from(size)).collect();
    Ok(TensorType::new(
        dtype,
        shape.map_err(|_| format!("has the shape {:?}", tensor.dims))?,
    ))
}

impl proto::Graph {
    /// The bytes of its initializers and of its nodes' tensors, with those of its subgraphs.
    pub fn weight_bytes(&self) -> u64 {
        let mut bytes: u64 = self.initializers.iter().map(proto::Tensor::payload_bytes).sum();
        for attribute in self.nodes.iter().flat_map(|node| &node.attributes) {
            bytes += attribute.tensor.as_ref().map_or(0, |tensor| tensor.payload_bytes());
            bytes += attribute.graph.as_ref().map_or(0, |graph| graph.weight_bytes());
        }
        bytes
    }
}

impl proto::ValueInfo {
    /// A value whose type is left to be inferred.
    pub fn untyped(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ty: None,
        }
    }

    /// A tensor of this element type, with as much of its shape as is known.
    pub fn tensor(name: &str, dtype: DType, shape: Option<Vec<Option<usize>>>) -> Self {
        let dim = |size: Option<usize>| proto::Dim {
            size: size.map(|size| size as i64),
            symbol: None,
        };
        let shape = shape.map(|sizes| proto::Shape {
            dims: sizes.into_iter().map(dim).collect(),
        });
        let tensor = Some(proto::TensorType {
            data_type: dtype_to_code(dtype),
            shape,
        });
        Self {
            name: name.to_owned(),
            ty: Some(proto::Type {
                tensor,
                ..Default::default()
            }),
        }
    }

    /// A tensor of this type.
    pub fn fixed(name: &str, ty: &TensorType) -> Self {
        Self::tensor(name, ty.dtype, Some(ty.shape.iter().copied().map(Some).collect()))
    }

    /// Its type, if it declares a tensor of fixed shape with elements that hexlift has.
    pub fn fixed_type(&self) -> Option<TensorType> {
        let shape: Option<Vec<_>> = self.dims()?.iter().map(proto::Dim::fixed).collect();
        Some(TensorType::new(
            dtype_from_code(self.tensor_type()?.data_type).ok()?,
            shape?,
        ))
        .filter(|ty| ty.bytes().is_some())
    }
}

impl proto::Tensor {
    /// The tensor's elements, with a byte for each 4-bit one. The error completes a sentence that begins with the tensor's name.
    pub fn decode_elements(&self) -> Result<Tensor, String> {
        let ty = declared_type(self)?;
        let mut bytes = self
            .raw_data
            .clone()
            .unwrap_or_else(|| self.typed_field(ty.dtype).into());
        let found = bytes.len();
        if four_bit_holder(self.data_type).is_some() {
            let widen = |high: u8| {
                if self.data_type == INT4 {
                    (high.cast_signed() >> 4).cast_unsigned()
                } else {
                    high >> 4
                }
            };
            let count = if stored_bytes(self) == Some(found) {
                ty.elements()
            } else {
                usize::MAX
            };
            bytes = bytes
                .iter()
                .flat_map(|&pair| [widen(pair << 4), widen(pair)])
                .take(count)
                .collect();
        }
        Tensor::from_bytes(ty.clone(), bytes).ok_or_else(|| format!("is declared as {ty} but holds {found} bytes"))
    }

    /// The size of the data that is present, whatever shape the tensor declares.
    fn payload_bytes(&self) -> u64 {
        let narrow = self.float_data.len() + self.int32_data.len();
        let wide = self.double_data.len() + self.int64_data.len() + self.uint64_data.len();
        (self.raw_data.as_ref().map_or(0, |bytes| bytes.len()) + 4 * narrow + 8 * wide) as u64
    }

    fn typed_field(&self, dtype: DType) -> Vec<u8> {
        // Narrow types, 16-bit floats among them, are stored as their bits in a wider integer.
        let size = dtype.size();
        match dtype {
            DType::Float32 => self.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::Float64 => self.double_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::Int64 => self.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::Uint32 | DType::Uint64 => self
                .uint64_data
                .iter()
                .flat_map(|x| x.to_le_bytes().into_iter().take(size))
                .collect(),
            _ => self
                .int32_data
                .iter()
                .flat_map(|x| x.to_le_bytes().into_iter().take(size))
                .collect(),
        }
    }

    /// An ONNX tensor with these elements.
    pub fn from_elements(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.to_owned(),
            dims: tensor.shape().iter().map(|&size| size as i64).collect(),
            data_type: dtype_to_code(tensor.dtype()),
            raw_data: Some(tensor.to_bytes()),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_fields_hold_the_bits_of_narrow_types() {
        let stored = |dtype, int32_data| proto::Tensor {
            dims: vec![2],
            data_type: dtype_to_code(dtype),
            int32_data,
            ..Default::default()
        };
        assert_eq!(
            stored(DType::Float16, vec![0x3c00, 0xc000])
                .decode_elements()
                .unwrap()
                .to_f32(),
            [1.0, -2.0]
        );
        assert_eq!(
            stored(DType::Int8, vec![-3, 4]).decode_elements().unwrap().to_i64(),
            [-3, 4]
        );
        let nibbles = |data_type| {
            proto::Tensor {
                data_type,
                ..stored(DType::Int8, vec![0x7e])
            }
            .decode_elements()
        };
        assert_eq!(
            [INT4, UINT4].map(|code| nibbles(code).unwrap().to_i64()),
            [[-2, 7], [14, 7]]
        );
        assert_eq!(
            stored(DType::Int32, vec![1]).decode_elements().unwrap_err(),
            "is declared as int32[2] but holds 4 bytes"
        );
    }
}
