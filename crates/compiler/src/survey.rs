//! Where the work of an optimized program lies, and what in the model keeps it from being faster.

use std::collections::{BTreeMap, HashMap};

use hexlift_tensor::ImageForm;
use serde::Serialize;

use crate::{
    Program,
    graph::{Graph, Value},
    lower::CHANNEL_BLOCK,
    ops::{Binary, Conv, Op, Unary},
};

/// The work that one node of the model became.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Work {
    /// The node's name.
    pub node: String,
    /// Its ONNX operator.
    pub op_type: String,
    /// The multiplications of a layer or a matrix product; for any other step, the elements that it writes.
    pub operations: u64,
    /// The elements of its weights.
    pub weights: u64,
}

/// Something in a model that a rewrite nearly removed, or that suits the NPU badly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// What was found.
    pub found: &'static str,
    /// What to do about it.
    pub fix: &'static str,
    /// The nodes that have it.
    pub nodes: Vec<String>,
}

/// What was found, what to do, and whether a value has it.
type Lint = (&'static str, &'static str, fn(&Graph, Value) -> Option<bool>);

/// A smaller tensor costs a few microseconds whatever is done to it.
const LARGE: usize = 1 << 16;

const LINTS: &[Lint] = &[
    (
        "An image is transposed to channels-last as it comes in.",
        "If the app has it channels-last, say so with --image-input nhwc or nhwc-uint8.",
        |g, value| Some(is_transpose(g, value) && is_image_input(g, g.operands(value)[0])),
    ),
    (
        "A scale or a bias was nearly folded into the layer before it, but something else reads that layer too.",
        "Let the other reader take the scaled result, if the model allows it.",
        |g, value| {
            let (Op::Binary(Binary::Add | Binary::Mul), &[layer, constant]) = (g.op(value)?, g.operands(value)) else {
                return None;
            };
            let is_per_channel = Some(&g.tensor(constant)?.ty().elements()) == g.ty(layer).shape.last();
            Some(is_per_channel && g.op(layer)?.has_weights() && !g.has_one_reader(layer))
        },
    ),
    (
        "A bounded activation, such as ReLU6, follows a convolution, and takes a pass of its own in fp16.",
        "Quantize the model, where the bound is free, or train it with ReLU.",
        |g, value| {
            let Op::Unary(Unary::Clip(low, high)) = g.op(value)? else { return None };
            let follows_conv = matches!(g.op(g.operands(value)[0])?, Op::Conv(_));
            Some(follows_conv && low.0 == 0.0 && high.0.is_finite() && !g.steering.is_quantized)
        },
    ),
    (
        "A layer's outputs leave a quarter or more of the NPU's blocks of 32 channels empty.",
        "Widths that are multiples of 32 give more channels in the same time.",
        |g, value| {
            let outputs = *g.op(value).filter(|op| op.has_weights()).and(g.ty(value).shape.last())?;
            Some(4 * outputs <= 3 * outputs.next_multiple_of(CHANNEL_BLOCK) && g.ty(value).elements() >= LARGE)
        },
    ),
    (
        "A convolution has groups that are narrower than 32 channels, and is not depthwise.",
        "Use groups of 32 channels, or let --tune try it as a dense one.",
        |g, value| {
            let Op::Conv(Conv { groups: 2.., .. }) = g.op(value)? else { return None };
            Some((2..CHANNEL_BLOCK).contains(g.shape(g.operands(value)[1]).iter().nth_back(1)?))
        },
    ),
    (
        "A large tensor is still transposed with five axes, which is among the slowest things that the NPU does.",
        "Rearrange at most four axes at a time, and leave the last in its place.",
        |g, value| Some(is_transpose(g, value) && g.rank(value) > 4 && g.ty(value).elements() >= LARGE),
    ),
    (
        "An Erf is not part of a Gelu that hexlift recognizes, and is spelled out in several steps.",
        "If it is a Gelu, export with opset 20 or later, which has the operator.",
        |g, value| Some(g.origin(value).op_type == "Erf" && g.op(value).is_some()),
    ),
];

fn is_transpose(g: &Graph, value: Value) -> bool {
    matches!(g.op(value), Some(Op::Transpose(_)))
}

fn is_image_input(g: &Graph, value: Value) -> bool {
    let ty = g.ty(value);
    let is_channels_first = ImageForm::suits(ty) && !ImageForm::default().fitted_to(ty).model_channels_last;
    g.inputs().iter().any(|(_, input)| *input == value) && is_channels_first
}

impl Program {
    /// The work of each of the model's nodes, the heaviest first.
    pub fn work(&self) -> Vec<Work> {
        let (g, mut by_node) = (&self.graph, HashMap::<&str, Work>::new());
        for (value, _) in g.live() {
            let Some(op) = g.op(value).filter(|op| !matches!(op, Op::Reshape(_))) else { continue };
            let origin = g.origin(value);
            let new = || Work { node: origin.name.clone(), op_type: origin.op_type.clone(), ..Work::default() };
            let work = by_node.entry(&origin.name).or_insert_with(new);
            work.operations += g.operations(value).unwrap_or(0);
            work.weights += if op.has_weights() { g.ty(g.operands(value)[1]).elements() as u64 } else { 0 };
        }
        let mut all: Vec<Work> = by_node.into_values().collect();
        all.sort_by(|a, b| (b.operations, &a.node).cmp(&(a.operations, &b.node)));
        all
    }

    /// What the model could do to be faster. Ask after optimizing.
    pub fn advice(&self) -> Vec<Advice> {
        let (g, live) = (&self.graph, self.graph.live());
        let advice = |&(found, fix, applies): &Lint| {
            let values = live.iter().map(|&(value, _)| value).filter(|&value| applies(g, value) == Some(true));
            let first: BTreeMap<_, _> = values.rev().map(|value| (&g.origin(value).name, value)).collect();
            let mut nodes = Vec::from_iter(first);
            nodes.sort_by_key(|&(_, value)| value);
            (!nodes.is_empty()).then(|| Advice {
                found,
                fix,
                nodes: nodes.into_iter().map(|it| it.0.clone()).collect(),
            })
        };
        LINTS.iter().filter_map(advice).collect()
    }
}
