//! What the rules of several passes look for.

use hexlift_ir::{
    Graph, Value,
    ops::{Op, Transpose},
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

/// Whether a transpose leaves every element where it is, because it only moves unit axes.
pub(crate) fn moves_nothing(shape: &[usize], perm: &[usize]) -> bool {
    perm.iter().filter(|&&axis| shape[axis] > 1).is_sorted()
}
