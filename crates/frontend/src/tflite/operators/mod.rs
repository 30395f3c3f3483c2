//! The LiteRT operators that hexlift reads, one file for each family. A reader applies the format's defaults, and
//! calls a builder of [`hexlift_ir::nn`].

mod activation;
mod arithmetic;
mod image;
mod indexing;
mod layers;
mod recurrent;
mod reduction;
mod shape;
mod signal;
mod slicing;

use hexlift_diag::Hint;
use hexlift_ir::{Graph, NodeError, Result, Value, encodings::ChannelAxes};
use hexlift_tflite::Operator;

use super::{control, import::Importer, node::Node};

/// A reader, which adds the core operators for one of LiteRT's.
#[derive(Clone, Copy)]
pub(super) enum Import {
    One(fn(&mut Graph, &Node) -> Result<Value>),
    /// Its result has only elements of its first input, which may be complex.
    Moves(fn(&mut Graph, &Node) -> Result<Value>),
    Many(fn(&mut Graph, &Node) -> Result<Vec<Value>>),
    /// It gives the real and the imaginary part of one result.
    Complex(fn(&mut Graph, &Node) -> Result<[Value; 2]>),
    Control(fn(&mut Importer, &Node) -> Result<Vec<Value>>),
}

pub(super) type Family = &'static [(&'static str, Import)];

const BUILTIN: &[Family] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    control::OPERATORS,
    image::OPERATORS,
    indexing::OPERATORS,
    layers::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    slicing::OPERATORS,
];

const CUSTOM: &[Family] = &[layers::CUSTOM];

/// The names of the operators that hexlift reads, sorted. The builtin ones are in capitals.
pub fn supported_operators() -> Vec<&'static str> {
    let all = BUILTIN.iter().chain(CUSTOM).copied().flatten();
    let mut names = Vec::from_iter(all.map(|&(name, _)| name));
    names.sort_unstable();
    names
}

pub(super) fn find(operator: &Operator) -> Result<Import> {
    let families = if operator.is_custom { CUSTOM } else { BUILTIN };
    let mut all = families.iter().copied().flatten();
    let found = all.find(|(name, _)| *name == &*operator.name);
    found.map(|&(_, import)| import).ok_or_else(|| {
        let kind = if operator.is_custom {
            "custom operator"
        } else {
            "operator"
        };
        let advice = match &*operator.name {
            name if name.starts_with("Flex") => {
                "It is TensorFlow's own. Convert the model with builtin operators only.".into()
            }
            "ASSIGN_VARIABLE" | "READ_VARIABLE" | "VAR_HANDLE" => {
                "Convert the model with its state as inputs and outputs.".into()
            }
            _ => String::from(Hint::StopBefore),
        };
        NodeError::unsupported(format!("hexlift does not support this {kind}"), advice)
    })
}

/// Where a layer's weights, which are its second input, have their channels. Any other operator has none.
pub(super) fn channel_axes(operator: &Operator) -> Option<ChannelAxes> {
    let (outputs, inputs) = match &*operator.name {
        "CONV_2D" | "TRANSPOSE_CONV" => (0, 3),
        "DEPTHWISE_CONV_2D" => (3, 0),
        "FULLY_CONNECTED" => (0, 1),
        "BATCH_MATMUL" => (1, 0),
        _ => return None,
    };
    Some(ChannelAxes { outputs, inputs })
}
