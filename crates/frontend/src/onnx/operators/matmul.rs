//! Matrix products.

use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Result, Value, ensure,
    ops::{MatMul, Op},
};

use super::{Family, Import::One};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[("Gemm", One(gemm)), ("MatMul", One(matmul)), ("Det", One(determinant))];

fn matmul(g: &mut Graph, node: &Node) -> Result<Value> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    let (a_rank, b_rank) = (g.rank(a), g.rank(b));
    ensure!(a_rank > 0 && b_rank > 0, "it cannot multiply a scalar");
    // A vector is a row on the left and a column on the right, and that axis is dropped again.
    let b = if b_rank == 1 { g.along_axis(b, 0, 2)? } else { b };
    let product = g.matmul(a, b)?;
    let mut shape = g.shape(product);
    let (columns, rows) = (shape.pop().filter(|_| b_rank > 1), shape.pop().filter(|_| a_rank > 1));
    shape.extend(rows.into_iter().chain(columns));
    g.reshape(product, &shape)
}

/// A small `alpha` comes before a product of two live tensors, which could overflow fp16 otherwise.
pub(super) fn with_alpha(
    g: &mut Graph,
    node: &Node,
    [a, b]: [Value; 2],
    product: impl FnOnce(&mut Graph, [Value; 2]) -> Result<Value>,
) -> Result<Value> {
    let alpha = f64::from(node.float("alpha", 1.0)?);
    let is_plain =
        |x: Value| g.quant_params(x).is_none() && !matches!(g.op(g.selected_from(x)), Some(Op::FakeQuant(_)));
    if alpha.abs() < 1.0 && g.tensor(b).is_none() && is_plain(a) {
        return g.scale(a, alpha).and_then(|a| product(g, [a, b]));
    }
    product(g, [a, b]).and_then(|product| g.scale(product, alpha))
}

fn gemm(g: &mut Graph, node: &Node) -> Result<Value> {
    let mut matrix = |index: usize, transposed: &str| {
        g.transpose(node.input(index)?, if node.flag(transposed, false)? { &[1, 0] } else { &[0, 1] })
    };
    let (a, b) = (matrix(0, "transA")?, matrix(1, "transB")?);
    let (product, beta) = (with_alpha(g, node, [a, b], |g, both| g.apply(MatMul, &both))?, node.float("beta", 1.0)?);
    let Some(bias) = node.optional(2) else { return Ok(product) };
    let bias = g.scale(bias, beta.into())?;
    let sum = g.add(product, bias)?;
    ensure!(g.ty(sum) == g.ty(product), "its bias does not broadcast to {}", g.ty(product));
    Ok(sum)
}

fn determinant(g: &mut Graph, node: &Node) -> Result<Value> {
    let shape = g.shape(node.input(0)?);
    let [ref batch @ .., rows @ 1..=3, columns] = shape[..] else {
        return Err(NodeError::unsupported("only matrices up to 3 by 3 are supported", MOVE_OUT));
    };
    ensure!(rows == columns, "its matrices are not square");
    let elements = g.reshape(node.input(0)?, &[batch.iter().product(), rows * rows])?;
    minor(g, elements, rows, &Vec::from_iter(0..rows)).and_then(|result| g.reshape(result, batch))
}

/// The determinant of these columns of as many last rows, expanded along the first of them.
fn minor(g: &mut Graph, elements: Value, size: usize, columns: &[usize]) -> Result<Value> {
    let mut sum = None;
    for (place, &column) in columns.iter().enumerate() {
        let mut term = g.at(elements, 1, (size - columns.len()) * size + column)?;
        if columns.len() > 1 {
            let rest = minor(g, elements, size, &[&columns[..place], &columns[place + 1..]].concat())?;
            term = g.mul(term, rest)?;
        }
        sum = Some(sum.map_or(Ok(term), |sum| if place % 2 == 0 { g.add(sum, term) } else { g.sub(sum, term) })?);
    }
    Ok(sum.expect("there is a column"))
}
