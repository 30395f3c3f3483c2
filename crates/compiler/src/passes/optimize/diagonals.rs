//! Gathers by relative position, as in DeBERTa's and Shaw's attention.
//!
//! The NPU takes hundreds of times as long to gather single elements as to copy them.

use hexlift_ir::{
    Graph, Value,
    ops::{Gather, Linear, MatMul, Op},
};

use crate::rewrite::{Choice, Context, Miss::NoMatch, Outcome, patterns::unreshaped, require};

/// The column that each diagonal takes, from the lowest diagonal to the highest. `None` unless every result comes from
/// its own row, and its column depends only on its diagonal.
fn column_of_diagonals(positions: &[i64], rows: usize, columns: usize, width: usize) -> Option<Vec<usize>> {
    let mut taken = vec![None; rows + columns - 1];
    for (at, &position) in positions.iter().enumerate() {
        let line = at / columns;
        let column = usize::try_from(position).ok()?.checked_sub(line * width)?;
        let diagonal = at % columns + rows - 1 - line % rows;
        if column >= width || *taken[diagonal].get_or_insert(column) != column {
            return None;
        }
    }
    taken.into_iter().collect()
}

/// These columns of a table. A product with constant weights computes just those.
fn with_columns(g: &mut Graph, table: Value, columns: &[usize]) -> Outcome {
    let last = g.rank(table) - 1;
    let is_free = |constant: Value| g.tensor(constant).is_some() && g.quant_params(constant).is_none();
    match (g.op(table), g.operands(table)) {
        (Some(Op::MatMul(_)), &[x, weights]) if is_free(weights) => {
            let weights = g.take(weights, g.rank(weights) - 1, columns)?;
            Ok(g.on_behalf_of(table, |g| g.apply(MatMul, &[x, weights]))?)
        }
        (Some(Op::Linear(_)), &[x, weights, bias]) if is_free(weights) && is_free(bias) => {
            let operands = [x, g.take(weights, 1, columns)?, g.take(bias, 0, columns)?];
            Ok(g.on_behalf_of(table, |g| g.apply(Linear, &operands))?)
        }
        _ => Ok(g.take(table, last, columns)?),
    }
}

/// Each row gets a column for every diagonal. Read in rows that are one shorter, those are shifted into place.
pub(crate) fn gather_diagonals(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(Op::Gather(Gather { axis: 0 })), &[flat, positions]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let table = unreshaped(g, flat).ok_or(NoMatch)?;
    let shape = g.shape(value);
    let (&[.., rows, columns], &[.., width]) = (&shape[..], &g.shape(table)[..]) else {
        return Err(NoMatch);
    };
    let lines = g.ty(value).elements() / columns;
    require(g.rank(flat) == 1 && g.dtype(value).is_float() && g.ty(table).elements() == lines * width)?;
    // With fewer columns than rows, most of the diagonals would be computed in vain.
    require((2..=2 * columns).contains(&rows))?;
    let positions = g.tensor(positions).ok_or(NoMatch)?.to_i64();
    let taken = column_of_diagonals(&positions, rows, columns, width).ok_or(NoMatch)?;
    require(cx.choose(g, Choice::GatherDiagonals, cx.can_add_activations()))?;

    // With a spare column at each end, the elements before the first result are a whole line of `rows`.
    let spare = [0];
    let taken = [&spare, &taken[..], &spare].concat();
    let batch = lines / rows;
    let length = taken.len();
    let by_diagonal = with_columns(g, table, &taken)?;
    let in_columns = g.reshape(by_diagonal, &[1, batch, length, rows])?;
    let from_main_diagonal = g.narrow(in_columns, 2, 1, length - 1)?;
    let shifted = g.reshape(from_main_diagonal, &[batch, rows, length - 1])?;
    let kept = g.narrow(shifted, 2, 0, columns)?;
    Ok(g.reshape(kept, &shape)?)
}
