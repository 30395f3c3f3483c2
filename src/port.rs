//! An input or output, as the user gives or gets it.

use bytes::Bytes;
use hexlift_diag::{Error, Result};
use hexlift_tensor::FP16_MAX;

use crate::{DType, Encoding, Tensor, TensorType};

#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub name: String,
    /// Other names under which its data may be given.
    pub aliases: Vec<String>,
    /// It is float32 for a quantized tensor.
    pub ty: TensorType,
    /// The type in the binary.
    pub stored: DType,
    pub encoding: Option<Encoding>,
    /// The values that it keeps, if it is quantized here or inside the graph.
    pub range: Option<[f32; 2]>,
    /// It is an output whose shape depends on the data, so that `ty` says nothing.
    pub is_open: bool,
}

impl From<hexlift_ir::Port> for Port {
    fn from(hexlift_ir::Port { name, ty }: hexlift_ir::Port) -> Self {
        Self { name, aliases: Vec::new(), stored: ty.dtype, ty, encoding: None, range: None, is_open: false }
    }
}

impl Port {
    /// The position among `names` of its name, or else of an alias.
    pub fn position_in(&self, names: &[impl AsRef<str>]) -> Option<usize> {
        [&self.name].into_iter().chain(&self.aliases).find_map(|own| names.iter().position(|it| it.as_ref() == own))
    }

    /// Whether data of this type is already quantized.
    pub fn takes_as_steps(&self, dtype: DType) -> bool {
        self.encoding.is_some() && dtype == self.stored
    }

    /// The bytes that the graph reads.
    pub fn encode(&self, tensor: &Tensor) -> Bytes {
        match self.encoding.filter(|_| !self.takes_as_steps(tensor.dtype())) {
            Some(encoding) => encoding.quantize(tensor, self.stored).to_bytes(),
            None => tensor.cast(self.stored).to_bytes(),
        }
    }

    /// The tensor for the bytes that the graph wrote.
    pub fn decode(&self, buffer: Bytes) -> Result<Tensor> {
        let stored = Tensor::from_bytes(TensorType::new(self.stored, self.ty.shape.clone()), buffer)
            .ok_or_else(|| Error::internal("an output has the wrong size"))?;
        Ok(self.as_reals(stored))
    }

    /// The numbers that a tensor stands for, if it holds this port's steps.
    pub fn as_reals(&self, tensor: Tensor) -> Tensor {
        self.encoding
            .filter(|_| self.takes_as_steps(tensor.dtype()))
            .map_or(tensor.clone(), |it| it.dequantize(&tensor))
    }
}

/// The values that a graph in fp16 would silently turn into others.
pub(crate) fn values_beyond_npu(tensor: &Tensor) -> impl Iterator<Item = f64> {
    /// At and below this, a value is taken for a mask, which keeps its meaning when it is made smaller.
    const MASK: f64 = -1e9;
    let is_float = tensor.dtype().is_float();
    let fits = move |x: f64| if is_float { x.abs() <= FP16_MAX || x <= MASK } else { f64::from(x as i32) == x };
    tensor.to_f64().into_iter().filter(move |&x| !fits(x))
}

pub(crate) fn npu_limit(tensor: &Tensor) -> &'static str {
    if tensor.dtype().is_float() {
        "the NPU computes in fp16, up to ±65504"
    } else {
        "the NPU computes in 32-bit integers"
    }
}
