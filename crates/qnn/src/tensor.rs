//! Describing tensors to the library, and reading its descriptions.

use std::{ffi::CString, ptr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, abi};

const UNDEFINED: u32 = 0x7fff_ffff;
const PER_TENSOR: u32 = 0;
const PER_CHANNEL: u32 = 1;
const PER_TENSOR_WITH_WIDTH: u32 = 2;
const PER_CHANNEL_WITH_WIDTH: u32 = 3;

/// QNN's code for an element type: a family in the high byte, and the width in bits as two decimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataType(pub u32);

#[expect(missing_docs, reason = "the names say it all")]
impl DataType {
    pub const INT8: Self = Self(0x008);
    pub const INT16: Self = Self(0x016);
    pub const INT32: Self = Self(0x032);
    pub const INT64: Self = Self(0x064);
    pub const UINT8: Self = Self(0x108);
    pub const UINT16: Self = Self(0x116);
    pub const UINT32: Self = Self(0x132);
    pub const UINT64: Self = Self(0x164);
    pub const FLOAT16: Self = Self(0x216);
    pub const BFLOAT16: Self = Self(0x226);
    pub const FLOAT32: Self = Self(0x232);
    pub const FLOAT64: Self = Self(0x264);
    pub const FIXED8: Self = Self(0x308);
    pub const FIXED16: Self = Self(0x316);
    pub const FIXED32: Self = Self(0x332);
    pub const UFIXED8: Self = Self(0x408);
    pub const UFIXED16: Self = Self(0x416);
    pub const UFIXED32: Self = Self(0x432);
    pub const BOOL: Self = Self(0x508);

    /// Whether its integers stand for real numbers.
    pub fn is_fixed_point(self) -> bool {
        matches!(self.0 >> 8, 3 | 4)
    }

    fn size(self) -> Option<usize> {
        let width = if self == Self::BFLOAT16 { 0x16 } else { self.0 & 0xff };
        [0x08, 0x16, 0x32, 0x64].iter().position(|&known| known == width).map(|index| 1 << index)
    }
}

/// A per-tensor encoding: real = (stored + offset) * scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantization {
    /// The real size of one step.
    pub scale: f32,
    /// The zero point, negated.
    pub offset: i32,
}

/// An encoding with a scale for each position of one axis, and no offset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelScales {
    /// The axis.
    pub axis: u32,
    /// The real size of one step, at each position.
    pub scales: Vec<f32>,
    /// How many bits of each element are used, if not all.
    pub narrowed_to: Option<u32>,
}

/// What a tensor is to its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum TensorRole {
    Input = 0,
    Output = 1,
    Internal = 3,
    Constant = 4,
}

/// A tensor's name, type and shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Unique within the context.
    pub name: String,
    /// The type of the elements.
    pub data_type: DataType,
    /// The size of each axis.
    pub shape: Vec<u32>,
    /// The encoding of a fixed-point tensor, if it has one for all its elements.
    pub quantization: Option<Quantization>,
    /// The encoding of a constant that has a scale for each channel.
    pub channel_scales: Option<ChannelScales>,
    id: u32,
}

impl TensorInfo {
    /// Describes a tensor that is not quantized.
    pub fn new(name: String, data_type: DataType, shape: Vec<u32>) -> Self {
        Self { name, data_type, shape, quantization: None, channel_scales: None, id: 0 }
    }

    /// The size of the tensor's buffer.
    pub fn bytes(&self) -> Result<usize> {
        let size = self.data_type.size().map(|size| size as u32);
        let bytes = size.and_then(|size| self.shape.iter().try_fold(size, |bytes, &dim| bytes.checked_mul(dim)));
        let unfit = || Error::Argument(format!("`{}` has an unknown type or is over 4 GiB", self.name));
        bytes.map(|bytes| bytes as usize).ok_or_else(unfit)
    }

    /// # Safety
    /// `raw` must have been filled in by the library.
    pub(crate) unsafe fn from_raw(raw: &abi::Tensor) -> Self {
        let quantization = match raw.quantization {
            _ if !DataType(raw.data_type).is_fixed_point() => None,
            abi::Quantization { encoding: PER_TENSOR, payload: [scale, offset, ..], .. }
            | abi::Quantization { encoding: PER_TENSOR_WITH_WIDTH, payload: [_, scale, offset, ..], .. } => {
                Some(Quantization { scale: f32::from_bits(scale), offset: offset.cast_signed() })
            }
            _ => None,
        };
        let quantization = quantization.filter(|it| it.scale != 0.0);
        // SAFETY: the library's pointers are null or valid.
        let (name, shape) = unsafe { (abi::string(raw.name), abi::slice(raw.dims, raw.rank).to_vec()) };
        Self { name, data_type: DataType(raw.data_type), shape, quantization, channel_scales: None, id: raw.id }
    }
}

/// Owns everything that a C tensor points to.
pub(crate) struct Descriptor {
    name: CString,
    info: TensorInfo,
    /// Each channel's scale, as bits, and offset.
    pairs: Vec<[u32; 2]>,
    pub role: TensorRole,
    pub data: Option<Vec<u8>>,
}

impl Descriptor {
    pub fn new(info: &TensorInfo, role: TensorRole, data: Option<Vec<u8>>) -> Result<Self> {
        // The library reads past the end of a short buffer.
        let needed = info.bytes()?;
        if let Some(data) = data.as_ref().filter(|data| data.len() != needed) {
            return Err(Error::Argument(format!("`{}` needs {needed} bytes, not {}", info.name, data.len())));
        }
        let channels = info.channel_scales.as_ref();
        if channels.is_some_and(|it| info.shape.get(it.axis as usize) != Some(&(it.scales.len() as u32))) {
            return Err(Error::Argument(format!("`{}` needs one scale for each channel", info.name)));
        }
        let pairs = channels.iter().flat_map(|it| &it.scales).map(|scale| [scale.to_bits(), 0]).collect();
        Ok(Self { name: CString::new(info.name.as_str())?, info: info.clone(), pairs, role, data })
    }

    pub fn set_id(&mut self, id: u32) {
        self.info.id = id;
    }

    fn raw_quantization(&self) -> abi::Quantization {
        let halves = |address: usize| [address as u32, (address as u64 >> 32) as u32];
        let (encoding, payload) = match (&self.info.channel_scales, self.info.quantization) {
            (Some(ChannelScales { axis, scales, narrowed_to: Some(bits) }), _) => {
                // The null pointer after the scales means that every offset is zero.
                let [low, high] = halves(scales.as_ptr().expose_provenance());
                (PER_CHANNEL_WITH_WIDTH, [*bits, *axis, scales.len() as u32, 0, low, high, 0, 0])
            }
            (Some(ChannelScales { axis, .. }), _) => {
                let [low, high] = halves(self.pairs.as_ptr().expose_provenance());
                (PER_CHANNEL, [*axis, self.pairs.len() as u32, low, high, 0, 0, 0, 0])
            }
            (None, Some(it)) => (PER_TENSOR, [it.scale.to_bits(), it.offset.cast_unsigned(), 0, 0, 0, 0, 0, 0]),
            (None, None) => return abi::Quantization { defined: UNDEFINED, encoding: UNDEFINED, payload: [0; 8] },
        };
        abi::Quantization { defined: 1, encoding, payload }
    }

    /// Valid while this descriptor lives and keeps its data.
    pub fn raw(&mut self) -> abi::Tensor {
        abi::Tensor {
            version: 1,
            _padding: 0,
            id: self.info.id,
            name: self.name.as_ptr(),
            role: self.role as u32,
            format: 0,
            data_type: self.info.data_type.0,
            quantization: self.raw_quantization(),
            rank: self.info.shape.len() as u32,
            dims: self.info.shape.as_ptr(),
            memory_type: 0,
            data: self.data.as_mut().map_or(ptr::null_mut(), |data| data.as_mut_ptr().cast()),
            data_size: self.data.as_ref().map_or(0, |data| data.len() as u32),
            _version_2: [0; 3],
        }
    }
}
