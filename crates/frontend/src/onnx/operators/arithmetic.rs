//! Elementwise arithmetic, comparison, logic and conversion.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value,
    ops::{Binary, Unary},
};
use hexlift_tensor::{DType, Tensor};

use super::{Family, Import::One};
use crate::onnx::node::{Node, required};

pub(super) const OPERATORS: Family = &[
    ("Abs", One(|g, n| g.unary(Unary::Abs, n.input(0)?))),
    ("Add", One(|g, n| binary(g, n, Binary::Add))),
    ("And", One(|g, n| binary(g, n, Binary::And))),
    ("Atan", One(|g, n| g.unary(Unary::Atan, n.input(0)?))),
    ("BitShift", One(shift)),
    ("BitwiseAnd", One(|g, n| binary(g, n, Binary::BitAnd))),
    ("BitwiseNot", One(bitwise_not)),
    ("BitwiseOr", One(|g, n| binary(g, n, Binary::BitOr))),
    ("BitwiseXor", One(|g, n| binary(g, n, Binary::BitXor))),
    ("Cast", One(|g, n| convert(g, n, required("to", n.dtype("to")?)?))),
    ("CastLike", One(|g, n| convert(g, n, g.dtype(n.input(1)?)))),
    ("Ceil", One(|g, n| g.unary(Unary::Ceil, n.input(0)?))),
    ("Cos", One(|g, n| g.unary(Unary::Cos, n.input(0)?))),
    ("Div", One(|g, n| binary(g, n, Binary::Div))),
    ("Equal", One(|g, n| binary(g, n, Binary::Equal))),
    ("Erf", One(|g, n| g.unary(Unary::Erf, n.input(0)?))),
    ("Exp", One(|g, n| g.unary(Unary::Exp, n.input(0)?))),
    ("Floor", One(|g, n| g.unary(Unary::Floor, n.input(0)?))),
    ("Greater", One(|g, n| binary(g, n, Binary::Greater))),
    ("GreaterOrEqual", One(|g, n| binary(g, n, Binary::GreaterOrEqual))),
    ("IsInf", One(is_infinite)),
    ("IsNaN", One(|g, n| g.unary(Unary::IsNan, n.input(0)?))),
    ("Less", One(|g, n| binary(g, n, Binary::Less))),
    ("LessOrEqual", One(|g, n| binary(g, n, Binary::LessOrEqual))),
    ("Log", One(|g, n| g.unary(Unary::Log, n.input(0)?))),
    ("Max", One(|g, n| variadic(g, n, Binary::Max))),
    ("Mean", One(mean)),
    ("Min", One(|g, n| variadic(g, n, Binary::Min))),
    ("Mod", One(|g, n| binary(g, n, if n.flag("fmod", false)? { Binary::Rem } else { Binary::Mod }))),
    ("Mul", One(|g, n| binary(g, n, Binary::Mul))),
    ("Neg", One(|g, n| g.unary(Unary::Neg, n.input(0)?))),
    ("Not", One(|g, n| g.unary(Unary::Not, n.input(0)?))),
    ("Or", One(|g, n| binary(g, n, Binary::Or))),
    ("Pow", One(pow)),
    ("Reciprocal", One(reciprocal)),
    ("Round", One(|g, n| g.unary(Unary::Round, n.input(0)?))),
    ("Sign", One(|g, n| g.unary(Unary::Sign, n.input(0)?))),
    ("Sin", One(|g, n| g.unary(Unary::Sin, n.input(0)?))),
    ("Sqrt", One(|g, n| g.unary(Unary::Sqrt, n.input(0)?))),
    ("Sub", One(|g, n| binary(g, n, Binary::Sub))),
    ("Sum", One(|g, n| variadic(g, n, Binary::Add))),
    ("Where", One(|g, n| g.select(n.input(0)?, n.input(1)?, n.input(2)?))),
    ("Xor", One(|g, n| binary(g, n, Binary::NotEqual))),
];

fn binary(g: &mut Graph, node: &Node, op: Binary) -> Result<Value> {
    g.binary(op, node.input(0)?, node.input(1)?)
}

fn variadic(g: &mut Graph, node: &Node, op: Binary) -> Result<Value> {
    g.combine(op, &node.all_inputs()?)
}

fn shift(g: &mut Graph, node: &Node) -> Result<Value> {
    required("direction", node.string("direction")?)?;
    binary(g, node, node.choice("direction", &[("LEFT", Binary::ShiftLeft), ("RIGHT", Binary::ShiftRight)])?)
}

fn bitwise_not(g: &mut Graph, node: &Node) -> Result<Value> {
    let all_ones = g.constant(Tensor::from_integers(g.dtype(node.input(0)?), &[], [-1]));
    g.binary(Binary::Sub, all_ones, node.input(0)?)
}

fn is_infinite(g: &mut Graph, node: &Node) -> Result<Value> {
    let (negative, positive) = (node.flag("detect_negative", true)?, node.flag("detect_positive", true)?);
    let reason = "the NPU cannot tell an infinity from a large number";
    let x = g.tensor(node.input(0)?).ok_or_else(|| NodeError::unsupported(reason, MOVE_OUT))?;
    let flags = x.map(|x| (x.is_infinite() && if x < 0.0 { negative } else { positive }).into());
    Ok(g.constant(flags.cast(DType::Bool)))
}

fn mean(g: &mut Graph, node: &Node) -> Result<Value> {
    let sum = variadic(g, node, Binary::Add)?;
    g.with_scalar(Binary::Div, sum, node.all_inputs()?.len() as f64)
}

fn reciprocal(g: &mut Graph, node: &Node) -> Result<Value> {
    let one = g.scalar(node.input(0)?, 1.0);
    g.binary(Binary::Div, one, node.input(0)?)
}

/// The exponent may have another type than the base.
fn pow(g: &mut Graph, node: &Node) -> Result<Value> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    let dtype = g.dtype(base);
    let is_whole = g.dtype(exponent).is_integer()
        || g.tensor(exponent).is_some_and(|it| it.without_repeats().to_f64().iter().all(|x| x.fract() == 0.0));
    if dtype.is_integer() && !is_whole && g.tensor(base).and(g.tensor(exponent)).is_none() {
        return Err(NodeError::unsupported(
            "in fp16 a fractional power of an integer can be cut to the wrong one",
            "Cast it to float first.",
        ));
    }
    let common = if dtype.is_integer() && !is_whole { DType::Float64 } else { dtype };
    let (base, exponent) = (g.cast(base, common)?, g.cast(exponent, common)?);
    let power = g.binary(Binary::Pow, base, exponent)?;
    g.cast(power, dtype)
}

fn convert(g: &mut Graph, node: &Node, dtype: DType) -> Result<Value> {
    // These apply only to the 8-bit floats, which never get here.
    node.ignore("saturate");
    node.ignore("round_mode");
    g.cast(node.input(0)?, dtype)
}
