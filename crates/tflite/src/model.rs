//! A model as its file describes it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use bytes::Bytes;
use hexlift_tensor::{DType, Encoding, Tensor, TensorType};

/// A `.tflite` file.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// There is at least one. Without signatures, an app calls the first.
    pub subgraphs: Vec<Subgraph>,
    /// What an app can call by name.
    pub signatures: Vec<Signature>,
    /// Named bytes for other tools.
    pub metadata: Vec<(String, Bytes)>,
}

/// A subgraph, with the names that an app uses for it and for its inputs and outputs.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// Its name. A model without signatures has one whose key is empty.
    pub key: String,
    /// The position of its subgraph.
    pub subgraph: usize,
    /// The name and the tensor of each input, in the subgraph's order.
    pub inputs: Vec<(String, usize)>,
    /// The same for each output.
    pub outputs: Vec<(String, usize)>,
}

/// Operators, and the tensors that they refer to by position.
#[derive(Clone, Debug, Default)]
pub struct Subgraph {
    /// It may be empty.
    pub name: String,
    /// Its inputs, constants and results.
    pub tensors: Vec<TensorInfo>,
    /// What the caller passes.
    pub inputs: Vec<usize>,
    /// What the caller gets.
    pub outputs: Vec<usize>,
    /// In the order in which they run.
    pub operators: Vec<Operator>,
}

/// One step of a subgraph.
#[derive(Clone, Debug, Default)]
pub struct Operator {
    /// A builtin operator's name, such as `CONV_2D`, or a custom one's.
    pub name: Arc<str>,
    /// Whether it is not builtin.
    pub is_custom: bool,
    /// An optional one may be left out.
    pub inputs: Vec<Option<usize>>,
    /// Its results.
    pub outputs: Vec<usize>,
    /// The options that the file states, by their names in LiteRT.
    pub options: Vec<(&'static str, OptionValue)>,
    /// The slot of an option that this crate has no name for.
    pub unknown_option: Option<u16>,
    /// A custom operator's options, in a format of its own.
    pub custom_options: Bytes,
}

/// An option of a builtin operator.
#[derive(Clone, Debug, PartialEq)]
pub enum OptionValue {
    /// An integer, a flag or the number of a choice.
    Int(i64),
    /// A float.
    Float(f32),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A string.
    Text(String),
}

/// What a subgraph says of a tensor.
#[derive(Clone, Debug, Default)]
pub struct TensorInfo {
    /// It may be empty, or another tensor's too.
    pub name: String,
    /// The type of its elements.
    pub element: ElementType,
    /// Its sizes, unless the app resizes an input.
    pub shape: Vec<usize>,
    /// The axes that the app may resize.
    pub open_axes: Vec<usize>,
    /// A constant's elements as they are stored. Any other tensor has none.
    pub data: Bytes,
    /// What its integers stand for.
    pub quantization: Option<Quantization>,
    /// Where the elements belong, if zeros are left out.
    pub sparsity: Option<Sparsity>,
    /// Whether an operator keeps its state in it, from one call to the next.
    pub is_variable: bool,
    /// What it has that this crate does not read, such as "its elements in another file".
    pub unread: Option<&'static str>,
}

/// `real = (integer - zero_point) * scale`.
#[derive(Clone, Debug)]
pub enum Quantization {
    /// For the whole tensor, or for each channel.
    Linear {
        /// One or more floats.
        scales: Tensor,
        /// 64-bit integers. There may be none.
        zero_points: Tensor,
        /// The axis of the channels.
        axis: usize,
    },
    /// For each block along the last axis.
    Blocks(Blocks),
}

/// The parameters of block quantization, which are tensors of the same subgraph.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// The position of the scales.
    pub scales: usize,
    /// The position of the zero points, unless they are 0.
    pub zero_points: Option<usize>,
    /// The length of a block.
    pub size: usize,
}

/// A tree with a level for each axis, and then one for each axis within a block. Its leaves are the stored elements.
#[derive(Clone, Debug)]
pub struct Sparsity {
    /// The axis of each level. Those within a block are numbered after the tensor's own.
    pub order: Vec<usize>,
    /// The axes that are divided into blocks.
    pub blocked_axes: Vec<usize>,
    /// From the root on.
    pub levels: Vec<Level>,
}

/// Which children the nodes at one depth of a [`Sparsity`] have.
#[derive(Clone, Debug)]
pub enum Level {
    /// All, of which there are this many.
    Dense(usize),
    /// Some, as in the CSR format.
    Compressed {
        /// Where each node's children begin among the indices, and where the last one's end.
        segments: Tensor,
        /// The position of each child along the axis.
        indices: Tensor,
    },
}

/// The type of a tensor's elements, by its number in the format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ElementType(pub u8);

/// By their numbers, each with the type that holds it here, or else its name.
const ELEMENT_TYPES: [Result<DType, &str>; 23] = [
    Ok(DType::Float32),
    Ok(DType::Float16),
    Ok(DType::Int32),
    Ok(DType::Uint8),
    Ok(DType::Int64),
    Err("string"),
    Ok(DType::Bool),
    Ok(DType::Int16),
    Err("complex64"),
    Ok(DType::Int8),
    Ok(DType::Float64),
    Err("complex128"),
    Ok(DType::Uint64),
    Err("resource"),
    Err("variant"),
    Ok(DType::Uint32),
    Ok(DType::Uint16),
    Err("int4"),
    Ok(DType::Bfloat16),
    Err("int2"),
    Err("uint4"),
    Err("float8_e4m3fn"),
    Err("float8_e5m2"),
];

impl ElementType {
    /// Signed integers of four bits, two in a byte.
    pub const INT4: Self = Self(17);
    /// Pairs of float32.
    pub const COMPLEX64: Self = Self(8);

    /// The same type, if hexlift has it.
    pub fn dtype(self) -> Option<DType> {
        ELEMENT_TYPES.get(usize::from(self.0))?.ok()
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        let number = ELEMENT_TYPES.iter().position(|known| *known == Ok(dtype));
        Self(number.expect("the format has every type") as u8)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ELEMENT_TYPES.get(usize::from(self.0)) {
            Some(Ok(dtype)) => dtype.fmt(f),
            Some(Err(name)) => f.write_str(name),
            None => write!(f, "number {}", self.0),
        }
    }
}

impl Model {
    /// Its signatures or, if it has none, the first subgraph under its tensors' own names.
    pub fn entry_points(&self) -> Vec<Signature> {
        if !self.signatures.is_empty() {
            return self.signatures.clone();
        }
        let main = &self.subgraphs[0];
        let named = |ports: &[usize]| Vec::from_iter(ports.iter().map(|&port| (main.port_name(port), port)));
        vec![Signature {
            inputs: named(&main.inputs),
            outputs: named(&main.outputs),
            ..Signature::default()
        }]
    }

    /// Whether any of it was compiled for an NPU.
    pub fn is_compiled(&self) -> bool {
        self.subgraphs
            .iter()
            .flat_map(|subgraph| &subgraph.operators)
            .any(Operator::is_dispatch)
    }

    /// How many operators of each name it has, in all its subgraphs.
    pub fn operator_counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for operator in self.subgraphs.iter().flat_map(|subgraph| &subgraph.operators) {
            *counts.entry(operator.name.to_string()).or_default() += 1;
        }
        counts
    }
}

impl Operator {
    /// Whether it is a compiled partition.
    pub fn is_dispatch(&self) -> bool {
        self.is_custom && *self.name == *crate::DISPATCH
    }
}

impl Subgraph {
    /// What an input or output is called if no signature names it.
    pub(crate) fn port_name(&self, tensor: usize) -> String {
        match &self.tensors[tensor].name {
            name if name.is_empty() => format!("tensor_{tensor}"),
            name => name.clone(),
        }
    }
}

impl TensorInfo {
    /// A tensor that is not constant, and is quantized if it has an encoding.
    pub fn new(name: &str, ty: &TensorType, encoding: Option<Encoding>) -> Self {
        Self {
            name: name.to_owned(),
            element: ty.dtype.into(),
            shape: ty.shape.clone(),
            quantization: encoding.map(|encoding| Quantization::Linear {
                scales: Tensor::from_f32(&[1], [encoding.scale]),
                zero_points: Tensor::from_integers(DType::Int64, &[1], [encoding.zero_point.into()]),
                axis: 0,
            }),
            ..Self::default()
        }
    }

    /// Its type as it is stored, if hexlift has that and its size is a number.
    pub fn ty(&self) -> Option<TensorType> {
        Some(TensorType::new(self.element.dtype()?, self.shape.clone())).filter(|ty| ty.bytes().is_some())
    }

    /// Its one scale and zero point, if it has integers of at most 16 bits that stand for real numbers.
    pub fn encoding(&self) -> Option<Encoding> {
        let dtype = self.element.dtype().filter(|it| it.is_integer() && it.size() <= 2)?;
        let Some(Quantization::Linear {
            scales, zero_points, ..
        }) = &self.quantization
        else {
            return None;
        };
        if scales.shape() != [1] || zero_points.ty().elements() > 1 {
            return None;
        }
        let zero_point = zero_points.to_i64().first().copied().unwrap_or(0);
        Some(Encoding::of_type(
            dtype,
            scales.to_f32()[0],
            zero_point.try_into().ok()?,
        ))
    }
}
