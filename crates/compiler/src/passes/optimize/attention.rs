//! Attention, as exporters write it: heads are split off the last axis, moved before the rows, and moved back.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, MatMul, Op, Span},
    pattern::either_order,
};
use hexlift_tensor::DType;

use super::slices::Hoist;
use crate::rewrite::{
    Choice, Context,
    Miss::NoMatch,
    Outcome,
    patterns::{as_transpose, dims},
    require,
};

/// Between `[batch, rows, heads, size]` and `[batch, heads, rows, size]`, in either direction.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

fn as_swapped(g: &Graph, value: Value) -> Option<Value> {
    as_transpose(g, value)
        .filter(|(_, perm)| *perm == SWAP_HEADS)
        .map(|(x, _)| x)
}

/// A factor for each row of the scores goes onto the queries, before their heads are split. There a constant one is
/// folded into the weights, and a computed one costs a fraction.
pub(crate) fn scale_queries(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// A smaller factor could take the queries out of fp16's precision.
    const SMALLEST: f64 = 1.0 / 64.0;
    let terms = g.as_binary(value, Binary::Mul).ok_or(NoMatch)?;
    let [scores, factor] = either_order(terms)
        .into_iter()
        .find(|[term, _]| g.op(*term) == Some(&MatMul.into()))
        .ok_or(NoMatch)?;
    let (&[swapped, keys], [factor_batch, 1, factor_rows, 1]) = (g.operands(scores), dims(g, factor)?) else {
        return Err(NoMatch);
    };
    let is_flag = matches!(g.op(factor), Some(Op::Cast(_))) && g.dtype(g.operands(factor)[0]) == DType::Bool;
    let is_moderate = is_flag
        || g.uniform(factor)
            .is_some_and(|number| (SMALLEST..=1.0).contains(&number));
    let queries = as_swapped(g, swapped).ok_or(NoMatch)?;
    require(is_moderate && g.has_one_user(scores))?;
    let [batch, rows, heads, size] = dims(g, queries)?;
    require(batch >= factor_batch && rows >= factor_rows)?;
    require(cx.choose(g, Choice::ScaleQueries, cx.can_add_activations()))?;
    let mut factor = g.reshape(factor, &[factor_batch, factor_rows, 1])?;
    // The NPU multiplies by a vector of channels faster than by one number.
    if is_flag && factor_rows == 1 {
        factor = g.broadcast(factor, &[factor_batch, 1, heads * size])?;
    }
    let whole = g.reshape(queries, &[batch, rows, heads * size])?;
    let split = g
        .mul(whole, factor)
        .and_then(|scaled| g.reshape(scaled, &[batch, rows, heads, size]))?;
    let queries = g.transpose(split, &SWAP_HEADS)?;
    Ok(g.apply(MatMul, &[queries, keys])?)
}

/// In 8 bits the NPU takes a faster kernel for the sum and the Softmax after it if each head has its own mask.
pub(crate) fn mask_each_head(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let pays = cx.fixed_point_bits() == Some(8);
    with_mask_repeated(g, value, 1, |g, is_large| {
        cx.choose(g, Choice::MaskEachHead, pays && is_large)
    })
}

/// In fixed point the NPU adds a matrix to each head's scores several times faster than a row.
pub(crate) fn mask_each_query(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let pays = cx.fixed_point_bits().is_some();
    with_mask_repeated(g, value, 2, |g, is_large| {
        cx.choose(g, Choice::MaskEachQuery, pays && is_large)
    })
}

/// Repeats a mask of the keys along an axis of the scores that it is added to. All layers share the result.
fn with_mask_repeated(g: &mut Graph, sum: Value, axis: usize, choose: impl Fn(&Graph, bool) -> bool) -> Outcome {
    /// With fewer, repeating the mask costs what the sums gain.
    const FEWEST_SCORES: usize = 1 << 15;
    let terms = g.as_binary(sum, Binary::Add).ok_or(NoMatch)?;
    let [scores, mask] = either_order(terms)
        .into_iter()
        .find(|[term, _]| g.op(*term) == Some(&MatMul.into()))
        .ok_or(NoMatch)?;
    let ([_, heads, queries, keys], [_, 1, 1, masked_keys]) = (dims(g, scores)?, dims(g, mask)?) else {
        return Err(NoMatch);
    };
    require(heads > 1 && queries > 1 && masked_keys == keys && g.tensor(mask).is_none())?;
    require(choose(g, heads * queries * keys >= FEWEST_SCORES))?;
    let mut shape = g.shape(mask);
    shape[axis] = g.ty(scores).shape[axis];
    let repeated = g.broadcast(mask, &shape)?;
    Ok(g.add(scores, repeated)?)
}

/// Each head gets its own projections, so that nothing is transposed but its keys.
pub(crate) fn split_heads(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_HEADS: usize = 32;
    /// With fewer, the gain is a few percent at best, and the many nodes take longer to compile.
    const LONG_ROWS: usize = 192;
    /// With more in one head, some chips spill several times as much as they do for all heads together.
    const MOST_SCORES: usize = 1 << 20;
    let mixed = as_swapped(g, value)
        .filter(|&product| g.op(product) == Some(&MatMul.into()) && g.has_one_user(product))
        .ok_or(NoMatch)?;
    let [batch, heads, rows, _] = dims(g, mixed)?;
    let probabilities = g.operands(mixed)[0];
    let is_softmax = |operand: &Value| matches!(g.op(*operand), Some(Op::Softmax(_)));
    if !(2..=MOST_HEADS).contains(&heads)
        || !(is_softmax(&probabilities) || g.operands(probabilities).iter().any(is_softmax))
    {
        return Err(NoMatch);
    }
    let mut parts = Vec::new();
    let mut slices_nothing = true;
    for head in 0..heads {
        let mut hoist = Hoist::default();
        parts.push(hoist.part_of(
            g,
            mixed,
            Span {
                axis: 1,
                start: head,
                step: 1,
                len: 1,
            },
        )?);
        slices_nothing &= hoist.runtime_slices == 0;
    }
    let pays = slices_nothing && batch * rows >= LONG_ROWS && g.ty(probabilities).elements() / heads <= MOST_SCORES;
    // In fixed point it makes a vision transformer a quarter slower.
    require(cx.choose(g, Choice::SplitHeads, pays && cx.in_fp16()))?;
    let joined = g.concat(&parts, 3)?;
    Ok(g.reshape(joined, &g.shape(value))?)
}
