//! Reads a file that may be damaged.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use hexlift_flatbuffer::{Buffer, Malformed, Table};
use hexlift_tensor::{DType, Tensor, TensorType};

use crate::{
    Blocks, ElementType, Level, Model, Operator, OptionValue, Quantization, Signature, Sparsity, Subgraph, TensorInfo,
    VERSION,
    builtins::{self, Kind, Layout},
    slots,
};

type Result<T> = std::result::Result<T, Malformed>;

/// It is copied for each use, so it must not be able to fill the memory.
const LONGEST_NAME: usize = 1 << 16;
const MOST_SIGNATURES: usize = 256;
const LONGEST_OPERATOR_NAME: usize = 256;
/// The number that stands for an operand that is left out.
const ABSENT: u32 = u32::MAX;

/// An entry of the model's list of the operators that it uses.
struct Code {
    name: Arc<str>,
    is_custom: bool,
    layout: Option<&'static Layout>,
}

struct Reader<'a> {
    file: &'a Bytes,
    buffers: Vec<Bytes>,
    codes: Vec<Code>,
}

impl Model {
    /// Reads the structure of a file.
    pub fn decode(file: &Bytes) -> Result<Self> {
        let flat = Buffer::new(file);
        let root = flat.root()?;
        if root.u32(slots::model::VERSION)? != VERSION {
            return Err(Malformed("its format is not of version 3"));
        }
        let data = |buffer: Table| bytes(file, buffer, slots::buffer::DATA, slots::buffer::LARGE_DATA);
        let reader = Reader {
            file,
            buffers: each(root, slots::model::BUFFERS, data)?,
            codes: each(root, slots::model::OPERATOR_CODES, code)?,
        };
        let subgraphs = each(root, slots::model::SUBGRAPHS, |table| reader.subgraph(table))?;
        if subgraphs.is_empty() {
            return Err(Malformed("it has no graph"));
        }
        let signatures = each(root, slots::model::SIGNATURES, |table| signature(table, &subgraphs))?;
        // Each is listed with all the operators of its graph.
        if signatures.len() > MOST_SIGNATURES {
            return Err(Malformed("it has over 256 signatures"));
        }
        let metadata = |entry: Table| {
            let buffer = reader.buffer(entry.u32(slots::entry::INDEX)?)?;
            Ok((entry.text(slots::entry::NAME)?, buffer))
        };
        Ok(Self {
            signatures,
            metadata: each(root, slots::model::METADATA, metadata)?,
            subgraphs,
        })
    }
}

fn each<T>(table: Table, slot: u16, read: impl Fn(Table) -> Result<T>) -> Result<Vec<T>> {
    table.tables(slot)?.into_iter().map(read).collect()
}

/// Bytes that are in a vector, or that a pair of numbers finds after the FlatBuffer.
fn bytes(file: &Bytes, table: Table, inline: u16, offset_and_size: u16) -> Result<Bytes> {
    let (offset, size) = (table.u64(offset_and_size)?, table.u64(offset_and_size + 1)?);
    // An offset of 1 is a placeholder.
    if offset <= 1 {
        return Ok(file.slice_ref(table.bytes(inline)?));
    }
    let part = file.get(offset as usize..).and_then(|rest| rest.get(..size as usize));
    Ok(file.slice_ref(part.ok_or(Malformed("some of its weights lie past its end"))?))
}

fn index(number: u32, count: usize) -> Result<usize> {
    Some(number as usize).filter(|&index| index < count).ok_or(Malformed(
        "it refers to a tensor, an operator or a graph that it does not have",
    ))
}

fn indices(table: Table, slot: u16, count: usize) -> Result<Vec<usize>> {
    let numbers = table.u32s(slot)?.into_iter();
    numbers.map(|number| index(number, count)).collect()
}

fn sizes(table: Table, slot: u16) -> Result<Vec<usize>> {
    indices(table, slot, 1 << 31).map_err(|_| Malformed("a list of sizes is negative, or outside it"))
}

fn name(table: Table, slot: u16, longest: usize) -> Result<String> {
    Some(table.text(slot)?)
        .filter(|name| name.len() <= longest)
        .ok_or(Malformed("a name in it is too long"))
}

fn code(table: Table) -> Result<Code> {
    let narrow = table.u8(slots::code::NARROW)?;
    let number = table.u32(slots::code::WIDE)?.max(narrow.into()) as usize;
    let is_custom = number == builtins::CUSTOM;
    let name = match builtins::name_of(number) {
        _ if is_custom => name(table, slots::code::CUSTOM_NAME, LONGEST_OPERATOR_NAME)?,
        Some(name) => name.to_owned(),
        None => format!("BUILTIN_{number}"),
    };
    Ok(Code {
        layout: builtins::layout_of(&name).filter(|_| !is_custom),
        name: name.into(),
        is_custom,
    })
}

fn signature(table: Table, subgraphs: &[Subgraph]) -> Result<Signature> {
    const MISFIT: Malformed = Malformed("a signature does not have the inputs and outputs of its graph");
    let position = index(table.u32(slots::signature::SUBGRAPH)?, subgraphs.len())?;
    let subgraph = &subgraphs[position];
    let ports = |slot: u16, tensors: &[usize]| {
        let entries = table.tables(slot)?;
        if entries.len() != tensors.len() {
            return Err(MISFIT);
        }
        // A tensor that is an output twice has two names.
        let mut names = HashMap::<usize, Vec<String>>::new();
        for entry in entries.into_iter().rev() {
            let of_tensor = names.entry(entry.u32(slots::entry::INDEX)? as usize).or_default();
            of_tensor.push(name(entry, slots::entry::NAME, LONGEST_NAME)?);
        }
        let named = |&tensor: &usize| {
            let name = names.get_mut(&tensor).and_then(Vec::pop).ok_or(MISFIT)?;
            Ok((
                if name.is_empty() {
                    subgraph.port_name(tensor)
                } else {
                    name
                },
                tensor,
            ))
        };
        tensors.iter().map(named).collect()
    };
    Ok(Signature {
        key: name(table, slots::signature::KEY, LONGEST_NAME)?,
        subgraph: position,
        inputs: ports(slots::signature::INPUTS, &subgraph.inputs)?,
        outputs: ports(slots::signature::OUTPUTS, &subgraph.outputs)?,
    })
}

impl Reader<'_> {
    /// Buffer 0 is always empty, and a file need not have it.
    fn buffer(&self, number: u32) -> Result<Bytes> {
        match self.buffers.get(number as usize) {
            Some(buffer) => Ok(buffer.clone()),
            None if number == 0 => Ok(Bytes::new()),
            None => Err(Malformed("it refers to a buffer that it does not have")),
        }
    }

    /// A vector of numbers, which stays in the file.
    fn numbers(&self, table: Table, slot: u16, dtype: DType) -> Result<Tensor> {
        let (_, bytes) = table.vector(slot, dtype.size())?;
        let ty = TensorType::new(dtype, [bytes.len() / dtype.size()]);
        Ok(Tensor::from_bytes(ty, self.file.slice_ref(bytes)).expect("the shape follows from the bytes"))
    }

    fn subgraph(&self, table: Table) -> Result<Subgraph> {
        const MOST_PORTS: usize = 10_000;
        let count = table.vector(slots::subgraph::TENSORS, 4)?.1.len() / 4;
        let subgraph = Subgraph {
            name: table.text(slots::subgraph::NAME)?,
            tensors: each(table, slots::subgraph::TENSORS, |it| self.tensor(it, count))?,
            inputs: indices(table, slots::subgraph::INPUTS, count)?,
            outputs: indices(table, slots::subgraph::OUTPUTS, count)?,
            operators: each(table, slots::subgraph::OPERATORS, |it| self.operator(it, count))?,
        };
        if subgraph.inputs.len() + subgraph.outputs.len() > MOST_PORTS {
            return Err(Malformed("a graph has over 10,000 inputs and outputs"));
        }
        Ok(subgraph)
    }

    fn tensor(&self, table: Table, tensors: usize) -> Result<TensorInfo> {
        const MOST_AXES: usize = 64;
        let shape = sizes(table, slots::tensor::SHAPE)?;
        if shape.len() > MOST_AXES {
            return Err(Malformed("a tensor has over 64 axes"));
        }
        let declared = table.u32s(slots::tensor::DECLARED_SHAPE)?;
        let is_open = |axis: &usize| declared.get(*axis).is_some_and(|&size| (size as i32) < 0);
        let sparsity = table.optional_table(slots::tensor::SPARSITY)?;
        let mut tensor = TensorInfo {
            name: name(table, slots::tensor::NAME, LONGEST_NAME)?,
            element: ElementType(table.u8(slots::tensor::TYPE)?),
            open_axes: (0..shape.len()).filter(is_open).collect(),
            shape,
            data: self.buffer(table.u32(slots::tensor::BUFFER)?)?,
            quantization: None,
            sparsity: sparsity.map(|table| self.sparsity(table)).transpose()?,
            is_variable: table.u8(slots::tensor::IS_VARIABLE)? != 0,
            unread: (table.u32(slots::tensor::EXTERNAL_BUFFER)? != 0).then_some("its elements in another file"),
        };
        if let Some(table) = table.optional_table(slots::tensor::QUANTIZATION)? {
            match table.u8(slots::quantization::DETAILS)? {
                0 => tensor.quantization = self.linear(table)?,
                slots::quantization::BLOCKWISE => tensor.quantization = Some(blocks(table, tensors)?),
                _ => tensor.unread = Some("a quantization that is not by tensor, channel or block"),
            }
        }
        Ok(tensor)
    }

    fn linear(&self, table: Table) -> Result<Option<Quantization>> {
        let scales = self.numbers(table, slots::quantization::SCALES, DType::Float32)?;
        // Old converters wrote a scale of zero for none.
        if scales.ty().elements() <= 1 && scales.largest_magnitude() == 0.0 {
            return Ok(None);
        }
        Ok(Some(Quantization::Linear {
            scales,
            zero_points: self.numbers(table, slots::quantization::ZERO_POINTS, DType::Int64)?,
            axis: table.u32(slots::quantization::AXIS)? as usize,
        }))
    }

    fn sparsity(&self, table: Table) -> Result<Sparsity> {
        let positions = |level: Table, slot: u16| {
            let dtype = match level.u8(slot)? {
                1 => DType::Int32,
                2 => DType::Uint16,
                3 => DType::Uint8,
                _ => return Err(Malformed("a sparse tensor has no indices")),
            };
            self.numbers(level.table(slot + 1)?, 0, dtype)
        };
        let level = |level: Table| {
            Ok(match level.u8(slots::level::IS_COMPRESSED)? {
                0 => Level::Dense(level.u32(slots::level::SIZE)? as usize),
                _ => Level::Compressed {
                    segments: positions(level, slots::level::SEGMENTS)?,
                    indices: positions(level, slots::level::INDICES)?,
                },
            })
        };
        Ok(Sparsity {
            order: sizes(table, slots::sparsity::ORDER)?,
            blocked_axes: sizes(table, slots::sparsity::BLOCKED_AXES)?,
            levels: each(table, slots::sparsity::LEVELS, level)?,
        })
    }

    fn operator(&self, table: Table, tensors: usize) -> Result<Operator> {
        use slots::operator::{CODE, CUSTOM_OPTIONS, INPUTS, LARGE_CUSTOM_OPTIONS, LATER_OPTIONS, OPTIONS, OUTPUTS};
        let code = &self.codes[index(table.u32(CODE)?, self.codes.len())?];
        let operand = |number: u32| (number != ABSENT).then(|| index(number, tensors)).transpose();
        let mut operator = Operator {
            name: code.name.clone(),
            is_custom: code.is_custom,
            inputs: table.u32s(INPUTS)?.into_iter().map(operand).collect::<Result<_>>()?,
            outputs: indices(table, OUTPUTS, tensors)?,
            custom_options: bytes(self.file, table, CUSTOM_OPTIONS, LARGE_CUSTOM_OPTIONS)?,
            ..Operator::default()
        };
        for union in [OPTIONS, LATER_OPTIONS] {
            let tag = table.u8(union)?;
            if let Some(options) = table.optional_table(union + 1)?.filter(|_| tag != 0) {
                let layout = code.layout.filter(|layout| (layout.union, layout.tag) == (union, tag));
                read_options(options, layout.map_or(&[], |layout| layout.fields), &mut operator)?;
            }
        }
        Ok(operator)
    }
}

fn blocks(quantization: Table, tensors: usize) -> Result<Quantization> {
    let table = quantization.table(slots::quantization::DETAILS + 1)?;
    let zero_points = Some(table.u32(slots::blocks::ZERO_POINTS)?).filter(|&number| number != ABSENT);
    Ok(Quantization::Blocks(Blocks {
        scales: index(table.u32(slots::blocks::SCALES)?, tensors)?,
        zero_points: zero_points.map(|number| index(number, tensors)).transpose()?,
        size: table.u32(slots::blocks::SIZE)? as usize,
    }))
}

fn read_options(table: Table, fields: &[(&'static str, Kind)], operator: &mut Operator) -> Result<()> {
    let signed = |bits: u32| i64::from(bits as i32);
    for slot in 0..table.slot_count()? {
        if table.field(slot)?.is_none() {
            continue;
        }
        let Some(&(name, kind)) = fields.get(usize::from(slot)) else {
            operator.unknown_option = Some(slot);
            break;
        };
        let value = match kind {
            Kind::Byte => OptionValue::Int(table.u8(slot)?.into()),
            Kind::Int => OptionValue::Int(signed(table.u32(slot)?)),
            Kind::Float => OptionValue::Float(f32::from_bits(table.u32(slot)?)),
            Kind::Ints => OptionValue::Ints(table.u32s(slot)?.into_iter().map(signed).collect()),
            Kind::Text => OptionValue::Text(table.text(slot)?),
            Kind::Ignored | Kind::Attributes => continue,
        };
        operator.options.push((name, value));
    }
    Ok(())
}
