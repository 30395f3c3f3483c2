//! Matrix products and determinants.

use crate::{
    ensure,
    error::{MOVE_OUT, NodeError, Result},
    graph::Graph,
    ops::Op,
    value::Value,
};

/// NumPy's `matmul`: a vector is a row on the left and a column on the right, and that axis is dropped again.
pub fn matmul(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    ensure!(g.rank(a) > 0 && g.rank(b) > 0, "it cannot multiply a scalar");
    let columns = if g.rank(b) == 1 { g.along_axis(b, 0, 2)? } else { b };
    let product = g.matmul(a, columns)?;
    let mut vector_axes = Vec::new();
    if g.rank(a) == 1 {
        vector_axes.push(g.rank(product) - 2);
    }
    if g.rank(b) == 1 {
        vector_axes.push(g.rank(product) - 1);
    }
    g.squeeze(product, &vector_axes)
}

/// `alpha` times the [`matmul`] of `a` and `b`.
pub fn scaled_matmul(g: &mut Graph, a: Value, b: Value, alpha: f32) -> Result<Value> {
    let is_quantized = g.quant_params(a).is_some() || matches!(g.op(g.selected_from(a)), Some(Op::FakeQuant(_)));
    // A small factor comes before a product of two activations, which could overflow fp16 otherwise.
    if alpha.abs() < 1.0 && g.tensor(b).is_none() && !is_quantized {
        let scaled = g.scale(a, alpha.into())?;
        return matmul(g, scaled, b);
    }
    let product = matmul(g, a, b)?;
    g.scale(product, alpha.into())
}

/// The options of [`gemm`].
#[derive(Clone, Copy, Debug)]
pub struct GemmParams {
    /// The first matrix is transposed.
    pub transposes_a: bool,
    /// The second matrix is transposed, as the weights of a fully connected layer usually are.
    pub transposes_b: bool,
    /// The factor of the product.
    pub alpha: f32,
    /// The factor of the bias.
    pub beta: f32,
}

/// `alpha * a * b + beta * bias`, for two matrices and a bias that broadcasts to their product.
pub fn gemm(g: &mut Graph, a: Value, b: Value, bias: Option<Value>, params: &GemmParams) -> Result<Value> {
    let order = |is_transposed: bool| if is_transposed { [1, 0] } else { [0, 1] };
    let a = g.transpose(a, &order(params.transposes_a))?;
    let b = g.transpose(b, &order(params.transposes_b))?;
    let product = scaled_matmul(g, a, b, params.alpha)?;
    let Some(bias) = bias else { return Ok(product) };
    let bias = g.scale(bias, params.beta.into())?;
    let sum = g.add(product, bias)?;
    ensure!(
        g.ty(sum) == g.ty(product),
        "its bias does not broadcast to {}",
        g.ty(product)
    );
    Ok(sum)
}

/// The determinant of each matrix in the last two axes, of up to 3 by 3.
pub fn determinant(g: &mut Graph, x: Value) -> Result<Value> {
    let shape = g.shape(x);
    let [ref batch @ .., rows @ 1..=3, columns] = shape[..] else {
        return Err(NodeError::unsupported(
            "only matrices up to 3 by 3 are supported",
            MOVE_OUT,
        ));
    };
    ensure!(rows == columns, "its matrices are not square");
    let elements = g.reshape(x, &[batch.iter().product(), rows * rows])?;
    let result = minor(g, elements, rows, &Vec::from_iter(0..rows))?;
    g.reshape(result, batch)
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
        sum = Some(sum.map_or(Ok(term), |sum| {
            if place % 2 == 0 {
                g.add(sum, term)
            } else {
                g.sub(sum, term)
            }
        })?);
    }
    Ok(sum.expect("there is a column"))
}
