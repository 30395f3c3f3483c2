//! The steps that all kinds of attention share. Tensors are `[batch, heads, positions, features]`.

use crate::{ensure, error::Result, graph::Graph, value::Value};

/// The three operands of attention, each `[batch, heads, positions, features]`.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    /// The queries. Their heads are a multiple of those of the keys, as in grouped-query attention.
    pub queries: Value,
    /// The keys.
    pub keys: Value,
    /// The values, one for each key.
    pub values: Value,
}

/// From `[batch, positions, heads × features]` to `[batch, heads, positions, features]`.
pub fn split_heads(g: &mut Graph, x: Value, heads: usize) -> Result<Value> {
    let [batch, positions, width] = g.dims(x)?;
    ensure!(heads > 0, "it has no heads");
    let split = g.reshape(x, &[batch, positions, heads, width / heads])?;
    g.swap_axes(split, 1, 2)
}

/// The inverse of [`split_heads`].
pub fn merge_heads(g: &mut Graph, x: Value) -> Result<Value> {
    let [batch, heads, positions, features] = g.dims(x)?;
    let swapped = g.swap_axes(x, 1, 2)?;
    g.reshape(swapped, &[batch, positions, heads * features])
}

/// Appends new keys or values to those of a KV cache, if there is one.
pub fn append_to_cache(g: &mut Graph, cache: Option<Value>, x: Value) -> Result<Value> {
    g.dims::<4>(x)?;
    cache.map_or(Ok(x), |cache| g.concat(&[cache, x], 2))
}

/// A product in which a group of `a`'s heads shares each of `b`'s. The group becomes rows, so nothing is repeated.
pub(super) fn grouped_product(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    let [batch, heads, rows, inner] = g.dims(a)?;
    let [_, groups, _, columns] = g.dims(b)?;
    ensure!(
        groups > 0 && heads.is_multiple_of(groups),
        "{heads} heads do not make {groups} groups"
    );
    let stacked = g.reshape(a, &[batch, groups, heads / groups * rows, inner])?;
    let product = g.matmul(stacked, b)?;
    g.reshape(product, &[batch, heads, rows, columns])
}

/// Multiplies the queries by `scale`, or by default by one over the root of `features`.
pub(super) fn scale_queries(g: &mut Graph, queries: Value, scale: Option<f32>, features: usize) -> Result<Value> {
    g.scale(queries, scale.map_or((features as f64).sqrt().recip(), f64::from))
}
