//! Matrix products.

use hexlift_ir::{Graph, Result, Value, nn};

use super::{Family, Import::One};
use crate::onnx::node::{Node, required};

pub(super) const OPERATORS: Family = &[
    ("Det", One(|g, n| nn::determinant(g, n.input(0)?))),
    (
        "Einsum",
        One(|g, n| nn::einsum(g, &required("equation", n.string("equation")?)?, &n.all_inputs()?)),
    ),
    ("Gemm", One(gemm)),
    ("MatMul", One(|g, n| nn::matmul(g, n.input(0)?, n.input(1)?))),
];

fn gemm(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = nn::GemmParams {
        transposes_a: node.flag("transA", false)?,
        transposes_b: node.flag("transB", false)?,
        alpha: node.float("alpha", 1.0)?,
        beta: node.float("beta", 1.0)?,
    };
    nn::gemm(g, node.input(0)?, node.input(1)?, node.optional(2), &params)
}
