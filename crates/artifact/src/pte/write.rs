//! Writes a program in which each method is one call of one graph of a context binary.

use std::io::{self, Write};

use hexlift_flatbuffer::{
    Field::{self, Bytes, Table, Tables, Text, U8, U32, U32s, U64, U64s},
    finish,
};
use hexlift_target::{PteLayout, Soc};

use super::{BACKEND_ID, HEADER_MAGIC, SPEC_KEY, payload, slots::*, spec};
use crate::{GraphRecord, Port};

type Fields = Vec<(u16, Field)>;

/// Segments begin on a page, so that a runtime can map them.
const SEGMENT_ALIGNMENT: usize = 4096;
const TENSOR_ALIGNMENT: u64 = 64;
const HEADER_BYTES: u32 = 32;
const PAYLOAD_SEGMENT: u32 = 1;

/// What goes into a `.pte`.
#[derive(Clone, Copy, Debug)]
pub struct Program<'a> {
    /// The context binary. Its tensors must have the names that [`input_name`] and [`output_name`] give.
    pub binary: &'a [u8],
    /// Its graphs, with their tensors in the binary's order. Each becomes the method of the same name.
    pub graphs: &'a [GraphRecord],
    /// The chip that it was compiled for.
    pub soc: &'a Soc,
    /// Whether its graphs share their weights.
    pub shares_weights: bool,
    /// Whether any of it computes in fp16.
    pub uses_fp16: bool,
    /// The form to write, from [`PteLayout::V0_7`] on.
    pub layout: PteLayout,
}

/// The name that an input must have in the binary. The runtime sorts the inputs by the number in it.
pub fn input_name(position: usize, name: &str) -> String {
    format!("input_{position}_{}", without_state_mark(name))
}

/// The name that an output must have in the binary. The runtime drops any other.
pub fn output_name(name: &str) -> String {
    format!("output_{}", without_state_mark(name))
}

/// The runtime gives a tensor with this in its name a buffer of its own, and no argument.
fn without_state_mark(name: &str) -> String {
    name.replace("mutbuf_", "mutbuf-")
}

/// Writes a `.pte` file.
pub fn write(file: &mut impl Write, program: Program) -> io::Result<()> {
    let payload_header = payload::header(program.binary, program.layout);
    let payload_bytes = (payload_header.len() + program.binary.len()) as u64;
    let names = program.graphs.iter().map(|graph| graph.name.clone()).collect();
    let spec = spec::write(
        program.soc,
        names,
        program.shares_weights,
        program.uses_fp16,
        program.layout,
    );
    let segments = [0, payload_bytes].map(|size| vec![(segment::OFFSET, U64(0)), (segment::SIZE, U64(size))]);
    let root = [
        (
            program::METHODS,
            Tables(program.graphs.iter().map(|graph| method(graph, &spec)).collect()),
        ),
        (program::SEGMENTS, Tables(segments.into())),
        // The runtime wants a segment for constants even though there are none.
        (
            program::CONSTANTS,
            Table(vec![(constants::SEGMENT, U32(0)), (constants::OFFSETS, U64s(vec![0]))]),
        ),
    ];
    file.write_all(&with_header(&root, payload_bytes))?;
    file.write_all(&payload_header)?;
    file.write_all(program.binary)
}

/// Everything before the segments.
pub(super) fn with_header(root: &[(u16, Field)], segment_bytes: u64) -> Vec<u8> {
    let mut bytes = finish(root, Some("ET12"));
    let size = bytes.len() + HEADER_BYTES as usize;
    let base = size.next_multiple_of(SEGMENT_ALIGNMENT);
    let sizes = [size as u64, base as u64, segment_bytes].map(u64::to_le_bytes);
    bytes.splice(
        8..8,
        [HEADER_MAGIC, &HEADER_BYTES.to_le_bytes(), sizes.as_flattened()].concat(),
    );
    // Every other offset is relative, and does not span the header.
    let root = bytes
        .first_chunk_mut()
        .expect("a FlatBuffer begins with its root's offset");
    *root = (u32::from_le_bytes(*root) + HEADER_BYTES).to_le_bytes();
    bytes.resize(base, 0);
    bytes
}

fn method(graph: &GraphRecord, spec: &[u8]) -> Fields {
    let mut values = Vec::new();
    // These are indices into `values`: of what the method declares, and of what the delegate gets.
    let mut declared = Vec::new();
    let mut arguments = Vec::new();
    let mut arena = 0;
    for port in graph.inputs.iter().chain(&graph.outputs) {
        declared.push(values.len() as u32);
        values.push(value(port, &port.shape, arena));
        // The runtime passes a tensor's shape on to QNN, so the delegate gets its own view of the same memory.
        if port.shape_in_binary() != port.shape {
            values.push(value(port, &port.shape_in_binary(), arena));
        }
        arguments.push(values.len() as u32 - 1);
        arena += ((port.ty().elements() * port.dtype.size()) as u64).next_multiple_of(TENSOR_ALIGNMENT);
    }
    let outputs = declared.split_off(graph.inputs.len());
    let call = vec![(call::CALLEE, U32(0)), (call::ARGUMENTS, U32s(arguments))];
    let chain = vec![
        (chain::INPUTS, U32s(Vec::new())),
        (chain::OUTPUTS, U32s(Vec::new())),
        (chain::INSTRUCTIONS, Tables(vec![tagged(DELEGATE_CALL, call)])),
    ];
    let payload = vec![
        (reference::LOCATION, U8(IN_SEGMENT)),
        (reference::INDEX, U32(PAYLOAD_SEGMENT)),
    ];
    vec![
        (method::NAME, Text(graph.name.clone())),
        (method::VALUES, Tables(values)),
        (method::INPUTS, U32s(declared)),
        (method::OUTPUTS, U32s(outputs)),
        (method::CHAINS, Tables(vec![chain])),
        (method::OPERATORS, Tables(Vec::new())),
        (method::DELEGATES, Tables(vec![qnn_delegate(payload, spec)])),
        // Arena 0 is reserved.
        (method::ARENA_SIZES, U64s(vec![0, arena])),
    ]
}

pub(super) fn qnn_delegate(payload: Fields, spec: &[u8]) -> Fields {
    let setting = vec![
        (setting::KEY, Text(SPEC_KEY.into())),
        (setting::VALUE, Bytes(spec.to_vec())),
    ];
    vec![
        (delegate::ID, Text(BACKEND_ID.into())),
        (delegate::PAYLOAD, Table(payload)),
        (delegate::SPECS, Tables(vec![setting])),
    ]
}

pub(super) fn tagged(tag: u8, fields: Fields) -> Fields {
    vec![(variant::TAG, U8(tag)), (variant::VALUE, Table(fields))]
}

fn value(port: &Port, shape: &[usize], offset: u64) -> Fields {
    let (dtype, _) = *DTYPES
        .iter()
        .find(|(_, dtype)| *dtype == port.dtype)
        .expect("ExecuTorch has every type");
    let allocation = vec![
        (allocation::ARENA, U32(1)),
        (allocation::OFFSET_LOW, U32(offset as u32)),
        (allocation::OFFSET_HIGH, U32((offset >> 32) as u32)),
    ];
    let tensor = vec![
        (tensor::DTYPE, U8(dtype)),
        (tensor::SIZES, U32s(shape.iter().map(|&size| size as u32).collect())),
        (tensor::AXIS_ORDER, Bytes((0..shape.len() as u8).collect())),
        (tensor::ALLOCATION, Table(allocation)),
        (tensor::EXTRA, Table(vec![(extra::NAME, Text(port.name.clone()))])),
    ];
    tagged(TENSOR_VALUE, tensor)
}
