//! Rotary position embedding (RoPE).

use super::{
    heads::{merge_heads, split_heads},
    indexing::{IndexMode, embedding},
};
use crate::{ensure, error::Result, graph::Graph, ops::Unary, value::Value};

/// The cosines and sines of the angles, with one column for each pair of features.
#[derive(Clone, Copy, Debug)]
pub struct RotaryTables {
    /// `[batch, positions, pairs]`, or `[rows, pairs]` if there are `positions`.
    pub cos: Value,
    /// The sines, in the same shape.
    pub sin: Value,
    /// `[batch, positions]`: the row of the tables for each position.
    pub positions: Option<Value>,
}

/// The options of [`rotary_embedding`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RotaryParams {
    /// How many of a head's first features are rotated. The default is all.
    pub rotated_features: Option<usize>,
    /// The heads of an input that has them merged. By default the width of the tables decides.
    pub heads: Option<usize>,
    /// Neighbouring features make a pair, as in GPT-J. Otherwise the two halves do, as in Llama.
    pub is_interleaved: bool,
    /// How positions outside the tables are treated.
    pub index_mode: IndexMode,
}

/// Rotates `x`, which is `[batch, heads, positions, features]` or `[batch, positions, heads × features]`.
pub fn rotary_embedding(g: &mut Graph, x: Value, tables: RotaryTables, params: &RotaryParams) -> Result<Value> {
    let mut look_up = |mut table: Value| {
        if let Some(positions) = tables.positions {
            table = embedding(g, table, positions, params.index_mode)?;
        }
        let [.., pairs] = g.dims::<3>(table)?;
        g.narrow(
            table,
            2,
            0,
            params.rotated_features.map_or(pairs, |features| features / 2),
        )
    };
    let cos = look_up(tables.cos)?;
    let sin = look_up(tables.sin)?;
    let is_merged = g.rank(x) == 3;
    let covered = 2 * g.ty(cos).shape[2];
    let mut split = x;
    if is_merged {
        let heads = params.heads.unwrap_or((g.ty(x).shape[2] / covered.max(1)).max(1));
        split = split_heads(g, x, heads)?;
    }
    let [.., features] = g.dims::<4>(split)?;
    let fits = params.rotated_features.is_some() || covered == features;
    ensure!(fits, "its caches are for {covered} features, and a head has {features}");
    let rotated = rotate(g, split, cos, sin, params.is_interleaved)?;
    if is_merged {
        merge_heads(g, rotated)
    } else {
        Ok(rotated)
    }
}

/// Rotates the first features of each head. `cos` and `sin` are `[batch, positions, pairs]`.
fn rotate(g: &mut Graph, x: Value, cos: Value, sin: Value, is_interleaved: bool) -> Result<Value> {
    let [.., features] = g.dims::<4>(x)?;
    let [.., pairs] = g.dims::<3>(cos)?;
    ensure!(
        2 * pairs <= features && g.ty(cos) == g.ty(sin),
        "its caches do not fit {}",
        g.ty(x)
    );
    let mut cos = g.unsqueeze(cos, 1)?;
    let mut sin = g.unsqueeze(sin, 1)?;
    let rotated = g.narrow(x, 3, 0, 2 * pairs)?;
    let kept = g.narrow(x, 3, 2 * pairs, features - 2 * pairs)?;
    // With each feature's partner beside it, the rotation is two products and a sum.
    let partners = if is_interleaved {
        cos = g.repeat_each(cos, 3, 2)?;
        sin = g.repeat_each(sin, 3, 2)?;
        let signs = g.table(
            g.dtype(sin),
            &[2 * pairs],
            |feature| if feature % 2 == 0 { -1.0 } else { 1.0 },
        )?;
        sin = g.mul(sin, signs)?;
        g.take(rotated, 3, &Vec::from_iter((0..2 * pairs).map(|feature| feature ^ 1)))?
    } else {
        let negated = g.unary(Unary::Neg, sin)?;
        let halves = [g.narrow(x, 3, pairs, pairs)?, g.narrow(x, 3, 0, pairs)?];
        cos = g.concat(&[cos, cos], 3)?;
        sin = g.concat(&[negated, sin], 3)?;
        g.concat(&halves, 3)?
    };
    let straight = g.mul(rotated, cos)?;
    let crossed = g.mul(partners, sin)?;
    let sum = g.add(straight, crossed)?;
    ensure!(g.ty(sum) == g.ty(rotated), "its caches do not fit {}", g.ty(x));
    g.concat(&[sum, kept], 3)
}
