//! Writes a model.

use hexlift_flatbuffer::{Field, finish};
use hexlift_tensor::Tensor;

use crate::{
    IDENTIFIER, Level, Model, Operator, OptionValue, Quantization, Signature, Sparsity, Subgraph, TensorInfo, VERSION,
    builtins::{self, Kind},
    slots,
};

pub(crate) type Fields = Vec<(u16, Field)>;

/// What the subgraphs refer to by position.
struct Shared<'a> {
    buffers: Vec<Fields>,
    /// Each operator's name, and whether it is custom.
    codes: Vec<(&'a str, bool)>,
}

impl Model {
    /// The contents of a file, with the constants inside the FlatBuffer.
    ///
    /// # Panics
    /// If a builtin operator, or one of its options, has a name that the format lacks.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut shared = Shared {
            buffers: vec![Vec::new()],
            codes: Vec::new(),
        };
        let subgraphs = self.subgraphs.iter().map(|it| shared.subgraph(it)).collect();
        let metadata = self.metadata.iter();
        let metadata = metadata.map(|(name, data)| entry(name, shared.buffer(data))).collect();
        let signatures = self.signatures.iter().map(signature).collect();
        let root = [
            (slots::model::VERSION, Field::U32(VERSION)),
            (
                slots::model::OPERATOR_CODES,
                Field::Tables(shared.codes.iter().map(code).collect()),
            ),
            (slots::model::SUBGRAPHS, Field::Tables(subgraphs)),
            (slots::model::BUFFERS, Field::Tables(shared.buffers)),
            (slots::model::METADATA, Field::Tables(metadata)),
            (slots::model::SIGNATURES, Field::Tables(signatures)),
        ];
        finish(&root, Some(IDENTIFIER))
    }
}

fn list(numbers: &[usize]) -> Field {
    Field::U32s(numbers.iter().map(|&number| number as u32).collect())
}

/// What is left out is -1.
fn optional(index: Option<usize>) -> u32 {
    index.map_or(u32::MAX, |index| index as u32)
}

fn entry(name: &str, index: usize) -> Fields {
    vec![
        (slots::entry::NAME, Field::Text(name.to_owned())),
        (slots::entry::INDEX, Field::U32(index as u32)),
    ]
}

fn code(&(name, is_custom): &(&str, bool)) -> Fields {
    let number = builtins::code_of(if is_custom { "CUSTOM" } else { name }).expect("the operator is builtin");
    let mut fields = vec![
        (slots::code::NARROW, Field::U8(number.min(127) as u8)),
        (slots::code::WIDE, Field::U32(number as u32)),
        // LiteRT has no first version of this one operator.
        (
            slots::code::VERSION,
            Field::U32(if name == "BROADCAST_TO" { 2 } else { 1 }),
        ),
    ];
    fields.extend(is_custom.then(|| (slots::code::CUSTOM_NAME, Field::Text(name.to_owned()))));
    fields
}

fn signature(signature: &Signature) -> Fields {
    let entries = |ports: &[(String, usize)]| Field::Tables(ports.iter().map(|(name, at)| entry(name, *at)).collect());
    vec![
        (slots::signature::INPUTS, entries(&signature.inputs)),
        (slots::signature::OUTPUTS, entries(&signature.outputs)),
        (slots::signature::KEY, Field::Text(signature.key.clone())),
        (slots::signature::SUBGRAPH, Field::U32(signature.subgraph as u32)),
    ]
}

impl<'a> Shared<'a> {
    fn buffer(&mut self, data: &[u8]) -> usize {
        if data.is_empty() {
            return 0;
        }
        self.buffers.push(buffer(data));
        self.buffers.len() - 1
    }

    fn subgraph(&mut self, subgraph: &'a Subgraph) -> Fields {
        let tensors = subgraph.tensors.iter();
        let tensors = tensors.map(|info| tensor(info, self.buffer(&info.data))).collect();
        let operators = subgraph.operators.iter().map(|it| self.operator(it)).collect();
        vec![
            (slots::subgraph::TENSORS, Field::Tables(tensors)),
            (slots::subgraph::INPUTS, list(&subgraph.inputs)),
            (slots::subgraph::OUTPUTS, list(&subgraph.outputs)),
            (slots::subgraph::OPERATORS, Field::Tables(operators)),
            (slots::subgraph::NAME, Field::Text(subgraph.name.clone())),
        ]
    }

    fn operator(&mut self, operator: &'a Operator) -> Fields {
        let code = (&*operator.name, operator.is_custom);
        let position = self.codes.iter().position(|known| *known == code).unwrap_or_else(|| {
            self.codes.push(code);
            self.codes.len() - 1
        });
        let inputs = operator.inputs.iter().copied().map(optional).collect();
        let mut fields = vec![
            (slots::operator::CODE, Field::U32(position as u32)),
            (slots::operator::INPUTS, Field::U32s(inputs)),
            (slots::operator::OUTPUTS, list(&operator.outputs)),
        ];
        if operator.is_custom {
            let options = Field::Bytes(operator.custom_options.to_vec());
            fields.push((slots::operator::CUSTOM_OPTIONS, options));
        } else if let Some(layout) = builtins::layout_of(&operator.name) {
            let mut options = Vec::from_iter(operator.options.iter().map(|it| option(it, layout.fields)));
            let attributes = layout.fields.iter().position(|&(_, kind)| kind == Kind::Attributes);
            options.extend(attributes.map(|slot| (slot as u16, Field::Bytes(Vec::new()))));
            options.extend(operator.unknown_option.map(|slot| (slot, Field::U8(1))));
            fields.extend([
                (layout.union, Field::U8(layout.tag)),
                (layout.union + 1, Field::Table(options)),
            ]);
        }
        fields
    }
}

fn option((name, value): &(&str, OptionValue), fields: &[(&str, Kind)]) -> (u16, Field) {
    let slot = fields.iter().position(|(known, _)| known == name);
    let slot = slot.expect("the operator has the option");
    let field = match value {
        OptionValue::Int(number) if fields[slot].1 == Kind::Byte => Field::U8(*number as u8),
        OptionValue::Int(number) => Field::U32(*number as u32),
        OptionValue::Float(number) => Field::U32(number.to_bits()),
        OptionValue::Ints(numbers) => Field::U32s(numbers.iter().map(|&number| number as u32).collect()),
        OptionValue::Text(text) => Field::Text(text.clone()),
    };
    (slot as u16, field)
}

pub(crate) fn buffer(data: &[u8]) -> Fields {
    vec![(slots::buffer::DATA, Field::Bytes(data.to_vec()))]
}

pub(crate) fn tensor(info: &TensorInfo, buffer: usize) -> Fields {
    let mut fields = vec![
        (slots::tensor::SHAPE, list(&info.shape)),
        (slots::tensor::TYPE, Field::U8(info.element.0)),
        (slots::tensor::BUFFER, Field::U32(buffer as u32)),
        (slots::tensor::NAME, Field::Text(info.name.clone())),
        (slots::tensor::IS_VARIABLE, Field::U8(info.is_variable.into())),
        (slots::tensor::HAS_RANK, Field::U8(1)),
    ];
    if !info.open_axes.is_empty() {
        let size = |(axis, &size): (usize, &usize)| optional(Some(size).filter(|_| !info.open_axes.contains(&axis)));
        let declared = info.shape.iter().enumerate().map(size).collect();
        fields.push((slots::tensor::DECLARED_SHAPE, Field::U32s(declared)));
    }
    fields.extend(
        info.quantization
            .iter()
            .map(|it| (slots::tensor::QUANTIZATION, quantization(it))),
    );
    fields.extend(info.sparsity.iter().map(|it| (slots::tensor::SPARSITY, sparsity(it))));
    fields
}

fn quantization(quantization: &Quantization) -> Field {
    use slots::quantization::{AXIS, BLOCKWISE, DETAILS, SCALES, ZERO_POINTS};
    Field::Table(match quantization {
        Quantization::Linear {
            scales,
            zero_points,
            axis,
        } => {
            let scales = scales.to_f32().into_iter().map(f32::to_bits).collect();
            let zero_points = zero_points.to_i64().into_iter().map(|point| point as u64).collect();
            vec![
                (SCALES, Field::U32s(scales)),
                (ZERO_POINTS, Field::U64s(zero_points)),
                (AXIS, Field::U32(*axis as u32)),
            ]
        }
        Quantization::Blocks(blocks) => {
            let details = vec![
                (slots::blocks::SCALES, Field::U32(blocks.scales as u32)),
                (slots::blocks::ZERO_POINTS, Field::U32(optional(blocks.zero_points))),
                (slots::blocks::SIZE, Field::U32(blocks.size as u32)),
            ];
            vec![(DETAILS, Field::U8(BLOCKWISE)), (DETAILS + 1, Field::Table(details))]
        }
    })
}

fn sparsity(sparsity: &Sparsity) -> Field {
    // They are always written in 32 bits, which is the union's first choice.
    let positions = |slot: u16, numbers: &Tensor| {
        let numbers = Field::U32s(numbers.to_i64().into_iter().map(|number| number as u32).collect());
        [(slot, Field::U8(1)), (slot + 1, Field::Table(vec![(0, numbers)]))]
    };
    let level = |level: &Level| match level {
        Level::Dense(size) => vec![(slots::level::SIZE, Field::U32(*size as u32))],
        Level::Compressed { segments, indices } => [(slots::level::IS_COMPRESSED, Field::U8(1))]
            .into_iter()
            .chain(positions(slots::level::SEGMENTS, segments))
            .chain(positions(slots::level::INDICES, indices))
            .collect(),
    };
    Field::Table(vec![
        (slots::sparsity::ORDER, list(&sparsity.order)),
        (slots::sparsity::BLOCKED_AXES, list(&sparsity.blocked_axes)),
        (
            slots::sparsity::LEVELS,
            Field::Tables(sparsity.levels.iter().map(level).collect()),
        ),
    ])
}
