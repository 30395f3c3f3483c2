//! An input or output as the app sees it, and the conversion to and from what the graph holds.

use bytes::Bytes;
use hexlift_diag::{Error, Result};
use hexlift_tensor::{DType, Encoding, Tensor, TensorType};

/// An input or output of a method.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// What the app calls it.
    pub name: String,
    /// Other names under which its data may be given.
    pub aliases: Vec<String>,
    /// The type that the app sees, which is float32 for a quantized tensor.
    pub ty: TensorType,
    /// The element type in the binary.
    pub stored: DType,
    /// The scale and zero point, if the binary holds it quantized.
    pub encoding: Option<Encoding>,
    /// The values that are not clipped, if it is quantized here or inside the graph.
    pub range: Option<[f32; 2]>,
    /// Whether it is an output whose shape depends on the data, so that `ty` says nothing.
    pub is_dynamic: bool,
}

impl TensorSpec {
    /// Describes a tensor that is not quantized.
    pub fn new(name: String, ty: TensorType) -> Self {
        Self { name, aliases: Vec::new(), stored: ty.dtype, ty, encoding: None, range: None, is_dynamic: false }
    }

    /// The position among `names` of its name, or else of an alias.
    pub fn position_in(&self, names: &[impl AsRef<str>]) -> Option<usize> {
        let mut own_names = [&self.name].into_iter().chain(&self.aliases);
        own_names.find_map(|own| names.iter().position(|name| name.as_ref() == own))
    }

    /// Whether data of this type is taken to be quantized already.
    pub fn takes_as_quantized(&self, dtype: DType) -> bool {
        self.encoding.is_some() && dtype == self.stored
    }

    /// The bytes that the graph reads for a tensor.
    pub fn encode(&self, tensor: &Tensor) -> Bytes {
        match self.encoding {
            Some(encoding) if tensor.dtype() != self.stored => encoding.quantize(tensor, self.stored).to_bytes(),
            _ => tensor.cast(self.stored).to_bytes(),
        }
    }

    /// The tensor for the bytes that the graph wrote.
    pub fn decode(&self, buffer: Bytes) -> Result<Tensor> {
        let stored = Tensor::from_bytes(TensorType::new(self.stored, self.ty.shape.clone()), buffer)
            .ok_or_else(|| Error::internal("an output has the wrong size"))?;
        Ok(self.dequantized(stored))
    }

    /// The real values of a tensor that is quantized as this one is. Any other tensor is returned as it is.
    pub fn dequantized(&self, tensor: Tensor) -> Tensor {
        match self.encoding {
            Some(encoding) if tensor.dtype() == self.stored => encoding.dequantize(&tensor),
            _ => tensor,
        }
    }
}
