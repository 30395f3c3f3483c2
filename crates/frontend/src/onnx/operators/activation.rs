//! Activation functions.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{ArgMinMax, Binary, Real, Softmax, Unary},
};
use hexlift_tensor::DType;

use super::{Family, Import::One};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("Celu", One(celu)),
    ("Clip", One(clip)),
    ("Elu", One(|g, n| g.unary(Unary::Elu(Real(n.float("alpha", 1.0)?)), n.input(0)?))),
    (
        "Gelu",
        One(|g, n| g.unary(n.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])?, n.input(0)?)),
    ),
    ("Hardmax", One(|g, n| along_rows(g, n, hardmax))),
    ("HardSigmoid", One(hard_sigmoid)),
    ("HardSwish", One(|g, n| g.unary(Unary::HardSwish, n.input(0)?))),
    ("LeakyRelu", One(|g, n| g.with_scalar(Binary::PRelu, n.input(0)?, n.float("alpha", 0.01)?.into()))),
    ("LogSoftmax", One(|g, n| softmax(g, n, true))),
    ("Mish", One(mish)),
    ("PRelu", One(prelu)),
    ("Relu", One(relu)),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|g, n| g.unary(Unary::Sigmoid, n.input(0)?))),
    ("Softmax", One(|g, n| softmax(g, n, false))),
    ("Softplus", One(|g, n| g.unary(Unary::Softplus, n.input(0)?))),
    ("Softsign", One(softsign)),
    ("SwiGLU", One(|g, n| swish(g, n).and_then(|gate| g.mul(gate, n.input(1)?)))),
    ("Swish", One(swish)),
    ("Tanh", One(|g, n| g.unary(Unary::Tanh, n.input(0)?))),
    ("ThresholdedRelu", One(thresholded_relu)),
];

fn relu(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    if g.dtype(x).is_float() { g.unary(Unary::RELU, x) } else { g.with_scalar(Binary::Max, x, 0.0) }
}

/// Constant bounds are made one operator again by a rewrite.
fn clip(g: &mut Graph, node: &Node) -> Result<Value> {
    [(1, "min", Binary::Max), (2, "max", Binary::Min)].into_iter().try_fold(node.input(0)?, |x, (index, name, op)| {
        let bound = if node.opset < 11 {
            node.optional_float(name)?.map(|it| g.scalar(x, it.into()))
        } else {
            node.optional(index)
        };
        bound.map_or(Ok(x), |bound| g.binary(op, x, bound))
    })
}

fn prelu(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let y = g.binary(Binary::PRelu, x, node.input(1)?)?;
    ensure!(g.ty(y) == g.ty(x), "the slope does not broadcast to {}", g.ty(x));
    Ok(y)
}

fn hard_sigmoid(g: &mut Graph, node: &Node) -> Result<Value> {
    let line = g.line(node.input(0)?, node.float("alpha", 0.2)?.into(), node.float("beta", 0.5)?.into())?;
    g.unary(Unary::clip(0.0, 1.0), line)
}

fn celu(g: &mut Graph, node: &Node) -> Result<Value> {
    let alpha = f64::from(node.float("alpha", 1.0)?);
    ensure!(alpha > 0.0, "its alpha is not positive");
    let scaled = g.scale(node.input(0)?, alpha.recip())?;
    let elu = g.unary(Unary::Elu(Real(1.0)), scaled)?;
    g.scale(elu, alpha)
}

fn selu(g: &mut Graph, node: &Node) -> Result<Value> {
    let elu = g.unary(Unary::Elu(Real(node.float("alpha", 1.673_263_2)?)), node.input(0)?)?;
    g.scale(elu, node.float("gamma", 1.050_701)?.into())
}

fn mish(g: &mut Graph, node: &Node) -> Result<Value> {
    let softplus = g.unary(Unary::Softplus, node.input(0)?)?;
    let gate = g.unary(Unary::Tanh, softplus)?;
    g.mul(node.input(0)?, gate)
}

fn softsign(g: &mut Graph, node: &Node) -> Result<Value> {
    let magnitude = g.unary(Unary::Abs, node.input(0)?)?;
    let divisor = g.with_scalar(Binary::Add, magnitude, 1.0)?;
    g.binary(Binary::Div, node.input(0)?, divisor)
}

fn swish(g: &mut Graph, node: &Node) -> Result<Value> {
    g.swish(node.input(0)?, node.float("alpha", 1.0)?.into())
}

fn thresholded_relu(g: &mut Graph, node: &Node) -> Result<Value> {
    let passes = g.with_scalar(Binary::Greater, node.input(0)?, node.float("alpha", 1.0)?.into())?;
    g.keep_where(passes, node.input(0)?, 0.0)
}

fn shrink(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, bias, threshold) = (node.input(0)?, f64::from(node.float("bias", 0.0)?), node.float("lambd", 0.5)?);
    ensure!(g.dtype(x).is_float() && threshold >= 0.0, "it needs floats, and a lambd that is not negative");
    let passes = g.unary(Unary::Abs, x).and_then(|size| g.with_scalar(Binary::Greater, size, threshold.into()))?;
    let shift = g.unary(Unary::Sign, x).and_then(|sign| g.scale(sign, -bias))?;
    g.add(x, shift).and_then(|shrunk| g.keep_where(passes, shrunk, 0.0))
}

fn softmax(g: &mut Graph, node: &Node, log: bool) -> Result<Value> {
    along_rows(g, node, |g, x, axis| g.apply(Softmax { axis, log }, &[x]))
}

fn hardmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let first = g.apply(ArgMinMax { largest: true, axis }, &[x])?;
    let positions = g.counting(DType::Int64, g.ty(x).shape[axis], axis, g.rank(x))?;
    g.binary(Binary::Equal, first, positions).and_then(|is_first| g.cast(is_first, g.dtype(x)))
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
