//! The steps that all kinds of attention share. Tensors are `[batch, heads, positions, features]`.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Binary, Softmax, Unary},
};
use hexlift_tensor::DType;

/// From `[batch, positions, heads × features]`.
pub(super) fn split_heads(g: &mut Graph, x: Value, heads: usize) -> Result<Value> {
    let [batch, positions, width] = g.dims(x)?;
    let split = g.reshape(x, &[batch, positions, heads, width / heads])?;
    g.swap_axes(split, 1, 2)
}

pub(super) fn merge_heads(g: &mut Graph, x: Value) -> Result<Value> {
    let ([batch, heads, positions, features], swapped) = (g.dims(x)?, g.swap_axes(x, 1, 2)?);
    g.reshape(swapped, &[batch, positions, heads * features])
}

pub(super) fn after_past(g: &mut Graph, past: Option<Value>, x: Value) -> Result<Value> {
    g.dims::<4>(x)?;
    past.map_or(Ok(x), |past| g.concat(&[past, x], 2))
}

/// A product in which a group of `a`'s heads shares each of `b`'s. The group becomes rows, so nothing is repeated.
pub(super) fn grouped_product(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    let ([batch, heads, rows, inner], [_, groups, _, columns]) = (g.dims(a)?, g.dims(b)?);
    ensure!(groups > 0 && heads.is_multiple_of(groups), "{heads} heads do not make {groups} groups");
    let stacked = g.reshape(a, &[batch, groups, heads / groups * rows, inner])?;
    let product = g.matmul(stacked, b)?;
    g.reshape(product, &[batch, heads, rows, columns])
}

/// The queries are scaled before the product, which could overflow fp16 otherwise.
pub(super) fn scores(g: &mut Graph, queries: Value, keys: Value, scale: Option<f32>) -> Result<Value> {
    let [.., features] = g.dims::<4>(queries)?;
    let queries = g.scale(queries, scale.map_or((features as f64).sqrt().recip(), f64::from))?;
    let keys = g.swap_axes(keys, 2, 3)?;
    grouped_product(g, queries, keys)
}

/// How far each key lies after each query, when the first query is at `offset`: `[.., queries, keys]`.
pub(super) fn key_distances(g: &mut Graph, scores: Value, offset: Value) -> Result<Value> {
    let [_, _, queries, keys] = g.dims(scores)?;
    let (queries, keys) = (g.counting(DType::Int64, queries, 2, 4)?, g.counting(DType::Int64, keys, 3, 4)?);
    g.sub(keys, queries).and_then(|distances| g.sub(distances, offset))
}

/// One integer for each sample of a batch, shaped to broadcast against scores.
pub(super) fn per_sample(g: &mut Graph, integers: Value) -> Result<Value> {
    g.cast(integers, DType::Int64).and_then(|integers| g.along_axis(integers, 0, 4))
}

/// Adds `penalty` to the scores that not all of the conditions allow.
pub(super) fn masked(g: &mut Graph, scores: Value, conditions: &[Value], penalty: f64) -> Result<Value> {
    if conditions.is_empty() {
        return Ok(scores);
    }
    let (is_allowed, zero) = (g.combine(Binary::And, conditions)?, g.scalar(scores, 0.0));
    let mask = g.keep_where(is_allowed, zero, penalty)?;
    biased(g, scores, Some(mask))
}

pub(super) fn biased(g: &mut Graph, scores: Value, bias: Option<Value>) -> Result<Value> {
    let sum = g.add_optional(scores, bias)?;
    ensure!(g.ty(sum) == g.ty(scores), "its mask does not broadcast to the scores {}", g.ty(scores));
    Ok(sum)
}

/// Softmax, with zeros for a row that is minus infinity throughout. A rewrite makes the guard cheap, or drops it.
pub(super) fn shares(g: &mut Graph, scores: Value) -> Result<Value> {
    let shares = g.apply(Softmax { axis: 3, log: false }, &[scores])?;
    let (is_nan, zero) = (g.unary(Unary::IsNan, shares)?, g.scalar(shares, 0.0));
    g.select(is_nan, zero, shares)
}

/// Turns the first features of each head by the angles of `[cos, sin]`, each `[batch, positions, turned / 2]`.
pub(super) fn rotate(g: &mut Graph, x: Value, angles: [Value; 2], is_interleaved: bool) -> Result<Value> {
    let ([.., features], [.., half]) = (g.dims::<4>(x)?, g.dims::<3>(angles[0])?);
    ensure!(2 * half <= features && g.ty(angles[0]) == g.ty(angles[1]), "its caches do not fit {}", g.ty(x));
    let (cos, sin) = (g.unsqueeze(angles[0], 1)?, g.unsqueeze(angles[1], 1)?);
    let (turned, kept) = (g.narrow(x, 3, 0, 2 * half)?, g.narrow(x, 3, 2 * half, features - 2 * half)?);
    // With each feature's partner beside it, the turn is two products and a sum.
    let (cos, sin, partners) = if is_interleaved {
        let (cos, sin) = (g.repeat_each(cos, 3, 2)?, g.repeat_each(sin, 3, 2)?);
        let signs = g.table(g.dtype(sin), &[2 * half], |feature| if feature % 2 == 0 { -1.0 } else { 1.0 })?;
        (cos, g.mul(sin, signs)?, g.take(turned, 3, &Vec::from_iter((0..2 * half).map(|feature| feature ^ 1)))?)
    } else {
        let (negated, halves) = (g.unary(Unary::Neg, sin)?, [g.narrow(x, 3, half, half)?, g.narrow(x, 3, 0, half)?]);
        (g.concat(&[cos, cos], 3)?, g.concat(&[negated, sin], 3)?, g.concat(&halves, 3)?)
    };
    let (straight, crossed) = (g.mul(turned, cos)?, g.mul(partners, sin)?);
    let sum = g.add(straight, crossed)?;
    ensure!(g.ty(sum) == g.ty(turned), "its caches do not fit {}", g.ty(x));
    g.concat(&[sum, kept], 3)
}
