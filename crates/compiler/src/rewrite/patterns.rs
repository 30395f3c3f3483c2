//! What the rules of several passes look for.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Transpose, Unary},
};

use crate::rewrite::{Miss::NoMatch, Outcome};

/// The sizes of a value, if it has this many axes.
pub(crate) fn dims<const RANK: usize>(g: &Graph, value: Value) -> Outcome<[usize; RANK]> {
    g.ty(value).shape[..].try_into().or(Err(NoMatch))
}

pub(crate) fn unreshaped(g: &Graph, value: Value) -> Option<Value> {
    matches!(g.op(value)?, Op::Reshape(_)).then(|| g.operands(value)[0])
}

pub(crate) fn as_transpose(g: &Graph, value: Value) -> Option<(Value, Vec<usize>)> {
    let Op::Transpose(Transpose(perm)) = g.op(value)? else {
        return None;
    };
    Some((g.operands(value)[0], perm.clone()))
}

/// Whether a value is a layer's or a norm's result, at most moved or through an activation function. A product with
/// zeros and ones is safe for those, unlike for a mask, which it would turn into NaN, or a count, which it would round.
pub(crate) fn comes_from_layer(g: &Graph, value: Value) -> bool {
    const MODERATE: f64 = 256.0;
    let mut source = g.selected_from(value);
    if let Some(Op::Unary(Unary::Clip(..) | Unary::Gelu | Unary::HardSwish | Unary::Sigmoid | Unary::Tanh)) =
        g.op(source)
    {
        source = g.selected_from(g.operands(source)[0]);
    }
    let is_layer = |x: Value| {
        g.op(x)
            .is_some_and(|op| op.has_weights() || matches!(op, Op::MatMul(_) | Op::Normalize(_)))
    };
    // Before folding, a layer's bias and scale are operators of their own.
    while let (Some(Op::Binary(Binary::Add | Binary::Mul)), &[x, constant]) = (g.op(source), g.operands(source))
        && g.tensor(constant)
            .is_some_and(|tensor| f64::from(tensor.largest_magnitude()) < MODERATE)
    {
        source = g.selected_from(x);
    }
    is_layer(source)
}

/// Whether a transpose leaves every element where it is, because it only moves unit axes.
pub(crate) fn moves_nothing(shape: &[usize], perm: &[usize]) -> bool {
    perm.iter().filter(|&&axis| shape[axis] > 1).is_sorted()
}
