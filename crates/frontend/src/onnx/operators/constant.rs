//! Operators that are computed at compile time.

use hexlift_ir::{Graph, NodeError, Result, Value, check_size, ensure, nn};
use hexlift_tensor::{DType, Tensor};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, required, sizes};

pub(super) const OPERATORS: Family = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Dropout", Many(dropout)),
    ("EyeLike", One(eye_like)),
    ("Range", One(range)),
    ("Shape", One(shape)),
    ("Size", One(|g, n| Ok(g.indices(&[], [g.ty(n.input(0)?).elements()])))),
];

fn constant(g: &mut Graph, node: &Node) -> Result<Value> {
    let tensor = (node.tensor("value")?)
        .or(node
            .optional_float("value_float")?
            .map(|value| Tensor::from_f32(&[], [value])))
        .or(node
            .floats("value_floats")?
            .map(|values| Tensor::from_f32(&[values.len()], values)))
        .or(node
            .int("value_int")?
            .map(|value| Tensor::from_integers(DType::Int64, &[], [value])))
        .or(node
            .ints("value_ints")?
            .map(|values| Tensor::from_integers(DType::Int64, &[values.len()], values)));
    node.check_all_read()?;
    let tensor = required("value", tensor)?;
    check_size(tensor.ty())?;
    Ok(g.constant(tensor))
}

fn constant_of_shape(g: &mut Graph, node: &Node) -> Result<Value> {
    let value = node.tensor("value")?.unwrap_or_else(|| Tensor::from_f32(&[], [0.0]));
    ensure!(
        value.ty().elements() == 1,
        "its value is {}, not one number",
        value.ty()
    );
    let element = g.constant(value.reshape(&[]));
    g.broadcast(element, &sizes("size", &node.list(g, 0)?, 0)?)
}

fn dropout(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    if node.optional_number(g, 2)?.is_some_and(|training| training != 0.0) {
        return Err(NodeError::unsupported(
            "it is in training mode",
            "Call model.eval() before exporting.",
        ));
    }
    // Outside training the ratio and the seed have no effect.
    node.optional(1);
    node.ignore("ratio");
    node.ignore("seed");
    let x = node.input(0)?;
    Ok(vec![
        x,
        g.filled(if node.opset < 10 { g.dtype(x) } else { DType::Bool }, &g.shape(x), 1.0)?,
    ])
}

fn eye_like(g: &mut Graph, node: &Node) -> Result<Value> {
    let [rows, columns] = g.dims(node.input(0)?)?;
    let diagonal = node.int("k")?.unwrap_or(0);
    let is_on_diagonal = |index: usize| (index % columns) as i64 - (index / columns) as i64 == diagonal;
    g.table(
        node.dtype("dtype")?.unwrap_or(g.dtype(node.input(0)?)),
        &[rows, columns],
        |index| is_on_diagonal(index).into(),
    )
}

fn range(g: &mut Graph, node: &Node) -> Result<Value> {
    // It sets the precision for 16-bit floats, and this computes in 64 bits anyway.
    node.ignore("stash_type");
    let start = node.number(g, 0)?;
    let limit = node.number(g, 1)?;
    let step = node.number(g, 2)?;
    nn::range(g, g.dtype(node.input(0)?), start, limit, step)
}

fn shape(g: &mut Graph, node: &Node) -> Result<Value> {
    let shape = g.shape(node.input(0)?);
    let rank = shape.len() as i64;
    let resolve = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = resolve(node.int("start")?.unwrap_or(0));
    let end = resolve(node.int("end")?.unwrap_or(rank));
    let kept = &shape[start..end.max(start)];
    Ok(g.indices(&[kept.len()], kept.iter().copied()))
}
