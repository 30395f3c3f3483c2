//! Activation functions.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, Activation},
    ops::{Real, Unary},
};

use super::{Family, Import::One};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    (
        "Celu",
        One(|g, n| activate(g, n, Activation::Celu(n.float("alpha", 1.0)?))),
    ),
    ("Clip", One(clip)),
    (
        "Elu",
        One(|g, n| g.unary(Unary::Elu(Real(n.float("alpha", 1.0)?)), n.input(0)?)),
    ),
    ("Gelu", One(gelu)),
    ("Hardmax", One(|g, n| along_rows(g, n, nn::hardmax))),
    ("HardSigmoid", One(hard_sigmoid)),
    ("HardSwish", One(|g, n| g.unary(Unary::HardSwish, n.input(0)?))),
    (
        "LeakyRelu",
        One(|g, n| activate(g, n, Activation::LeakyRelu(n.float("alpha", 0.01)?))),
    ),
    ("LogSoftmax", One(|g, n| along_rows(g, n, nn::log_softmax))),
    ("Mish", One(|g, n| activate(g, n, Activation::Mish))),
    ("PRelu", One(|g, n| nn::prelu(g, n.input(0)?, n.input(1)?))),
    ("Relu", One(|g, n| activate(g, n, Activation::Relu))),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|g, n| g.unary(Unary::Sigmoid, n.input(0)?))),
    ("Softmax", One(|g, n| along_rows(g, n, nn::softmax))),
    ("Softplus", One(|g, n| g.unary(Unary::Softplus, n.input(0)?))),
    ("Softsign", One(|g, n| activate(g, n, Activation::Softsign))),
    ("SwiGLU", One(swiglu)),
    ("Swish", One(swish)),
    ("Tanh", One(|g, n| g.unary(Unary::Tanh, n.input(0)?))),
    (
        "ThresholdedRelu",
        One(|g, n| activate(g, n, Activation::ThresholdedRelu(n.float("alpha", 1.0)?))),
    ),
];

fn activate(g: &mut Graph, node: &Node, function: Activation) -> Result<Value> {
    nn::activate(g, node.input(0)?, function)
}

fn clip(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    if node.opset >= 11 {
        return nn::clip(g, x, node.optional(1), node.optional(2));
    }
    let low = node.optional_float("min")?.map(|low| g.scalar(x, low.into()));
    let high = node.optional_float("max")?.map(|high| g.scalar(x, high.into()));
    nn::clip(g, x, low, high)
}

fn gelu(g: &mut Graph, node: &Node) -> Result<Value> {
    let function = node.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])?;
    g.unary(function, node.input(0)?)
}

fn hard_sigmoid(g: &mut Graph, node: &Node) -> Result<Value> {
    activate(
        g,
        node,
        Activation::HardSigmoid {
            slope: node.float("alpha", 0.2)?,
            offset: node.float("beta", 0.5)?,
        },
    )
}

fn selu(g: &mut Graph, node: &Node) -> Result<Value> {
    activate(
        g,
        node,
        Activation::Selu {
            alpha: node.float("alpha", 1.673_263_2)?,
            gamma: node.float("gamma", 1.050_701)?,
        },
    )
}

fn shrink(g: &mut Graph, node: &Node) -> Result<Value> {
    activate(
        g,
        node,
        Activation::Shrink {
            threshold: node.float("lambd", 0.5)?,
            bias: node.float("bias", 0.0)?,
        },
    )
}

fn swish(g: &mut Graph, node: &Node) -> Result<Value> {
    activate(g, node, Activation::Swish(node.float("alpha", 1.0)?))
}

fn swiglu(g: &mut Graph, node: &Node) -> Result<Value> {
    let gate = swish(g, node)?;
    g.mul(gate, node.input(1)?)
}

fn along_rows(
    g: &mut Graph,
    node: &Node,
    build: impl FnOnce(&mut Graph, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    if node.opset >= 13 {
        let axis = node.axis(-1, g.rank(x))?;
        return build(g, x, axis);
    }
    // Until opset 13 a row was all the axes from `axis` on together.
    let axis = node.axis(1, g.rank(x))?;
    g.with_trailing_axes_merged(x, axis, |g, rows| build(g, rows, axis))
}
