//! Activation functions, alone and fused into another operator.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, Activation},
    ops::{Real, Unary},
};

use super::{Family, Import::One};
use crate::tflite::node::{Node, resolve_axis};

pub(super) const OPERATORS: Family = &[
    ("ELU", One(|g, n| g.unary(Unary::Elu(Real(1.0)), n.input(0)?))),
    (
        "GELU",
        One(|g, n| g.unary(n.choice("approximate", &[Unary::Gelu, Unary::GeluTanh])?, n.input(0)?)),
    ),
    ("HARD_SWISH", One(|g, n| g.unary(Unary::HardSwish, n.input(0)?))),
    (
        "LEAKY_RELU",
        One(|g, n| nn::activate(g, n.input(0)?, Activation::LeakyRelu(n.float("alpha")?))),
    ),
    ("LOGISTIC", One(|g, n| g.unary(Unary::Sigmoid, n.input(0)?))),
    (
        "LOG_SOFTMAX",
        One(|g, n| along_last_axis(g, n.input(0)?, nn::log_softmax)),
    ),
    ("PRELU", One(|g, n| nn::prelu(g, n.input(0)?, n.input(1)?))),
    ("RELU", One(|g, n| clip(g, n.input(0)?, RELU))),
    ("RELU6", One(|g, n| clip(g, n.input(0)?, [0.0, 6.0]))),
    ("RELU_0_TO_1", One(|g, n| clip(g, n.input(0)?, [0.0, 1.0]))),
    ("RELU_N1_TO_1", One(|g, n| clip(g, n.input(0)?, [-1.0, 1.0]))),
    ("SOFTMAX", One(softmax)),
    ("TANH", One(|g, n| g.unary(Unary::Tanh, n.input(0)?))),
];

const RELU: [f32; 2] = [0.0, f32::INFINITY];

fn clip(g: &mut Graph, x: Value, bounds @ [low, high]: [f32; 2]) -> Result<Value> {
    if bounds == RELU {
        nn::activate(g, x, Activation::Relu)
    } else if g.dtype(x).is_float() {
        g.unary(Unary::clip(low, high), x)
    } else {
        g.clamp(x, low.into(), high.into())
    }
}

/// Applies the function that the node has fused to its result. The format has two more, which LiteRT does not apply.
pub(super) fn fused(g: &mut Graph, node: &Node, result: Value) -> Result<Value> {
    let choices = [None, Some(RELU), Some([-1.0, 1.0]), Some([0.0, 6.0])];
    match node.choice("fused_activation_function", &choices)? {
        Some(bounds) => clip(g, result, bounds),
        None => Ok(result),
    }
}

pub(super) fn along_last_axis(
    g: &mut Graph,
    x: Value,
    build: fn(&mut Graph, Value, usize) -> Result<Value>,
) -> Result<Value> {
    build(g, x, resolve_axis(-1, g.rank(x))?)
}

fn softmax(g: &mut Graph, node: &Node) -> Result<Value> {
    let scaled = g.scale(node.input(0)?, node.float("beta")?.into())?;
    along_last_axis(g, scaled, nn::softmax)
}
