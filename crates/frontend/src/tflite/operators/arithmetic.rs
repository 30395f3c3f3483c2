//! Elementwise arithmetic, comparison, logic and conversion.

use hexlift_ir::{
    Graph, Result, Value, nn,
    ops::{Binary, Unary},
};
use hexlift_tensor::DType;

use super::{Family, Import::One, activation::fused};
use crate::tflite::{node::Node, tensors};

pub(super) const OPERATORS: Family = &[
    ("ABS", One(|g, n| g.unary(Unary::Abs, n.input(0)?))),
    ("ADD", One(|g, n| with_activation(g, n, Binary::Add))),
    ("ADD_N", One(|g, n| g.combine(Binary::Add, &n.all_inputs()?))),
    ("CAST", One(cast)),
    ("CEIL", One(|g, n| g.unary(Unary::Ceil, n.input(0)?))),
    ("COS", One(|g, n| g.unary(Unary::Cos, n.input(0)?))),
    // Constants are made dense as they are read, and every tensor is rounded as it is written.
    ("DENSIFY", One(|_, n| n.input(0))),
    ("DEQUANTIZE", One(|g, n| g.cast(n.input(0)?, DType::Float32))),
    ("QUANTIZE", One(|_, n| n.input(0))),
    ("DIV", One(|g, n| with_activation(g, n, Binary::Div))),
    ("EQUAL", One(|g, n| binary(g, n, Binary::Equal))),
    ("EXP", One(|g, n| g.unary(Unary::Exp, n.input(0)?))),
    ("FLOOR", One(|g, n| g.unary(Unary::Floor, n.input(0)?))),
    ("FLOOR_DIV", One(|g, n| nn::floor_divide(g, n.input(0)?, n.input(1)?))),
    ("FLOOR_MOD", One(|g, n| binary(g, n, Binary::Mod))),
    ("GREATER", One(|g, n| binary(g, n, Binary::Greater))),
    ("GREATER_EQUAL", One(|g, n| binary(g, n, Binary::GreaterOrEqual))),
    ("LESS", One(|g, n| binary(g, n, Binary::Less))),
    ("LESS_EQUAL", One(|g, n| binary(g, n, Binary::LessOrEqual))),
    ("LOG", One(|g, n| g.unary(Unary::Log, n.input(0)?))),
    ("LOGICAL_AND", One(|g, n| binary(g, n, Binary::And))),
    ("LOGICAL_NOT", One(|g, n| g.unary(Unary::Not, n.input(0)?))),
    ("LOGICAL_OR", One(|g, n| binary(g, n, Binary::Or))),
    ("MAXIMUM", One(|g, n| binary(g, n, Binary::Max))),
    ("MINIMUM", One(|g, n| binary(g, n, Binary::Min))),
    ("MUL", One(|g, n| with_activation(g, n, Binary::Mul))),
    ("NEG", One(|g, n| g.unary(Unary::Neg, n.input(0)?))),
    ("NOT_EQUAL", One(|g, n| binary(g, n, Binary::NotEqual))),
    ("POW", One(|g, n| nn::pow(g, n.input(0)?, n.input(1)?))),
    ("ROUND", One(|g, n| g.unary(Unary::Round, n.input(0)?))),
    ("RSQRT", One(reciprocal_root)),
    ("SELECT", One(select_rows)),
    (
        "SELECT_V2",
        One(|g, n| nn::select_with_tests(g, n.input(0)?, n.input(1)?, n.input(2)?)),
    ),
    ("SIGN", One(|g, n| g.unary(Unary::Sign, n.input(0)?))),
    ("SIN", One(|g, n| g.unary(Unary::Sin, n.input(0)?))),
    ("SQRT", One(|g, n| g.unary(Unary::Sqrt, n.input(0)?))),
    ("SQUARE", One(|g, n| g.mul(n.input(0)?, n.input(0)?))),
    ("SQUARED_DIFFERENCE", One(squared_difference)),
    ("SUB", One(|g, n| with_activation(g, n, Binary::Sub))),
];

fn binary(g: &mut Graph, node: &Node, op: Binary) -> Result<Value> {
    g.binary(op, node.input(0)?, node.input(1)?)
}

fn with_activation(g: &mut Graph, node: &Node, op: Binary) -> Result<Value> {
    // It picks one of two kernels for the same sum.
    node.ignore("pot_scale_int16");
    let result = binary(g, node, op)?;
    fused(g, node, result)
}

/// It converts the integers of a quantized tensor, and not what they stand for.
fn cast(g: &mut Graph, node: &Node) -> Result<Value> {
    let (from, to) = (node.input_info(0)?, node.output_info(0)?);
    let mut x = node.input(0)?;
    if tensors::is_quantized(from) {
        x = tensors::to_integers(g, from, x)?;
    }
    match to.element.dtype().filter(|_| tensors::is_quantized(to)) {
        Some(stored) => {
            let integers = g.cast(x, stored)?;
            tensors::from_integers(g, to, integers)
        }
        None => g.cast(x, tensors::value_type(to)?),
    }
}

fn reciprocal_root(g: &mut Graph, node: &Node) -> Result<Value> {
    let root = g.unary(Unary::Sqrt, node.input(0)?)?;
    nn::reciprocal(g, root)
}

/// A vector of conditions goes along the first axis, and not the last.
fn select_rows(g: &mut Graph, node: &Node) -> Result<Value> {
    let (mut condition, then) = (node.input(0)?, node.input(1)?);
    if g.rank(condition) == 1 && g.rank(then) > 1 {
        condition = g.along_axis(condition, 0, g.rank(then))?;
    }
    nn::select_with_tests(g, condition, then, node.input(2)?)
}

fn squared_difference(g: &mut Graph, node: &Node) -> Result<Value> {
    let difference = binary(g, node, Binary::Sub)?;
    g.mul(difference, difference)
}
