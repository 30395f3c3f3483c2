//! Scaled dot-product attention and its masks. Scores are `[batch, heads, queries, keys]`.

use hexlift_tensor::{DType, FP16_MAX};

use super::{
    activation::softmax,
    heads::{Qkv, append_to_cache, grouped_product, scale_queries},
};
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Binary, Margin, PadMode, Real, Reduction, Unary},
    value::Value,
};

/// The options of [`attention`]. The default attends to every key.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionParams {
    /// The factor of the scores. The default is one over the root of the features of a head.
    pub scale: Option<f32>,
    /// The scores become `cap * tanh(scores / cap)` before they are masked.
    pub softcap: Option<f32>,
    /// Booleans that are true where a key is seen, or floats that are added to the scores. Keys past its end are hidden.
    pub mask: Option<Value>,
    /// The KV cache's keys, which come before the new ones.
    pub past_keys: Option<Value>,
    /// The KV cache's values.
    pub past_values: Option<Value>,
    /// For each sample, how many keys are not padding. The queries are the last of those positions.
    pub key_lengths: Option<Value>,
    /// A query sees no later key.
    pub is_causal: bool,
    /// A query sees at most this many keys before its own position.
    pub left_window: Option<usize>,
    /// A query sees at most this many keys after its own position.
    pub right_window: Option<usize>,
}

/// The result of [`attention`], and the stages on the way. Those that nothing reads cost nothing.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOutputs {
    /// `[batch, heads, queries, features]`.
    pub output: Value,
    /// The past keys, followed by the new ones.
    pub keys: Value,
    /// The past values, followed by the new ones.
    pub values: Value,
    /// The scaled products of queries and keys.
    pub scores: Value,
    /// The scores after the softcap.
    pub capped_scores: Value,
    /// The scores after the softcap and the masks.
    pub masked_scores: Value,
    /// The attention probabilities.
    pub probabilities: Value,
}

/// Attention whose masks hide keys completely. A query that sees no key gives zeros.
pub fn attention(g: &mut Graph, operands: Qkv, params: &AttentionParams) -> Result<AttentionOutputs> {
    let keys = append_to_cache(g, params.past_keys, operands.keys)?;
    let values = append_to_cache(g, params.past_values, operands.values)?;
    let scores = scores(g, operands.queries, keys, params.scale)?;
    let mut capped_scores = scores;
    if let Some(cap) = params.softcap.map(f64::from) {
        let scaled = g.scale(scores, cap.recip())?;
        let squashed = g.unary(Unary::Tanh, scaled)?;
        capped_scores = g.scale(squashed, cap)?;
    }
    let masked_scores = apply_masks(g, capped_scores, params)?;
    let probabilities = softmax_or_zeros(g, masked_scores)?;
    let output = grouped_product(g, probabilities, values)?;
    Ok(AttentionOutputs {
        output,
        keys,
        values,
        scores,
        capped_scores,
        masked_scores,
        probabilities,
    })
}

fn apply_masks(g: &mut Graph, scores: Value, params: &AttentionParams) -> Result<Value> {
    let [_, _, queries, keys] = g.dims(scores)?;
    let mut conditions = Vec::new();
    let mut bias = None;
    if let Some(mask) = params.mask {
        let mask = g.unsqueeze_to(mask, 4)?;
        let rest = Margin {
            axis: 3,
            before: 0,
            after: keys.saturating_sub(g.ty(mask).shape[3]),
        };
        if g.dtype(mask) == DType::Bool {
            conditions.push(g.pad(mask, [rest], PadMode::ZEROS)?);
        } else {
            let mask = g.pad(mask, [rest], PadMode::Constant(Real(f32::NEG_INFINITY)))?;
            bias = Some(g.cast(mask, g.dtype(scores))?);
        }
    }
    let past_length = params
        .past_keys
        .map(|past| g.dims::<4>(past))
        .transpose()?
        .map_or(0, |shape| shape[2]);
    let mut first_query = g.indices(&[], [past_length]);
    if let Some(lengths) = params.key_lengths {
        ensure!(
            params.past_keys.is_none(),
            "it has both past keys and the lengths of padded ones"
        );
        let lengths = per_sample(g, lengths)?;
        let positions = g.counting(DType::Int64, keys, 3, 4)?;
        conditions.push(g.binary(Binary::Less, positions, lengths)?);
        first_query = g.plus(lengths, -(queries as f64))?;
    }
    if params.is_causal {
        conditions.push(compare_distances(g, scores, first_query, Binary::LessOrEqual, 0.0)?);
    }
    if let Some(size) = params.right_window {
        conditions.push(compare_distances(
            g,
            scores,
            first_query,
            Binary::LessOrEqual,
            size.min(keys) as f64,
        )?);
    }
    if let Some(size) = params.left_window {
        conditions.push(compare_distances(
            g,
            scores,
            first_query,
            Binary::GreaterOrEqual,
            -(size.min(keys) as f64),
        )?);
    }
    let scores = add_bias(g, scores, bias)?;
    penalize(g, scores, &conditions, f64::NEG_INFINITY)
}

/// Which keys of each sample are padding.
#[derive(Clone, Copy, Debug)]
pub enum KeyPadding {
    /// `[batch, keys]` or `[batch, queries, keys]`: positive where a key is real.
    Flags(Value),
    /// `[batch]`: where each sample's real keys end. With `[2 × batch]`, where they start follows.
    Bounds(Value),
}

/// The options of [`padded_attention`].
#[derive(Clone, Copy, Debug)]
pub struct PaddedAttentionParams {
    /// The factor of the scores. The default is one over the root of the features of a head.
    pub scale: Option<f32>,
    /// Floats that are added to the scores.
    pub bias: Option<Value>,
    /// The keys that are padding.
    pub padding: Option<KeyPadding>,
    /// What is added to the scores of those keys, such as -10,000.
    pub penalty: f32,
    /// A query sees no later key. The queries are the last positions.
    pub is_causal: bool,
}

/// Attention as in BERT, where padding gets a finite penalty. A query that sees only padding attends to it.
pub fn padded_attention(g: &mut Graph, operands: Qkv, params: &PaddedAttentionParams) -> Result<Value> {
    let scores = scores(g, operands.queries, operands.keys, params.scale)?;
    let scores = add_bias(g, scores, params.bias)?;
    let [_, _, queries, keys] = g.dims(scores)?;
    let mut conditions = match params.padding {
        Some(padding) => real_keys(g, padding, scores)?,
        None => Vec::new(),
    };
    let mut causal = Vec::new();
    if params.is_causal && queries > 1 {
        ensure!(keys >= queries, "it is causal, and has fewer keys than queries");
        let first_query = g.indices(&[], [keys - queries]);
        causal.push(compare_distances(g, scores, first_query, Binary::LessOrEqual, 0.0)?);
    }
    if !conditions.is_empty() && f64::from(params.penalty) > -FP16_MAX {
        // A penalty on a whole row changes no probability, and in fp16 it would swallow the scores.
        let is_real = g.combine(Binary::And, &conditions)?;
        let is_seen = g.combine(Binary::And, &[&conditions[..], &causal].concat())?;
        let seen = g.cast(is_seen, g.dtype(scores))?;
        let any_seen = g.reduce(Reduction::Max, seen, &[3])?;
        let sees_none = g.with_scalar(Binary::Less, any_seen, 0.5)?;
        conditions = vec![g.binary(Binary::Or, is_real, sees_none)?];
    }
    let scores = penalize(g, scores, &conditions, params.penalty.into())?;
    let scores = penalize(g, scores, &causal, f32::MIN.into())?;
    let probabilities = softmax(g, scores, 3)?;
    grouped_product(g, probabilities, operands.values)
}

/// The conditions that all hold where a key is not padding.
fn real_keys(g: &mut Graph, padding: KeyPadding, scores: Value) -> Result<Vec<Value>> {
    let [batch, _, _, keys] = g.dims(scores)?;
    match padding {
        KeyPadding::Flags(flags) => {
            let shape = g.shape(flags);
            let fits = matches!(shape[..], [_, width] | [_, _, width] if width == 1 || width == keys);
            ensure!(fits, "its mask {shape:?} does not fit {keys} keys");
            let last = shape.len() - 1;
            let flags = g.reshape(flags, &[shape[0], 1, shape[1..last].iter().product(), shape[last]])?;
            Ok(vec![g.with_scalar(Binary::Greater, flags, 0.0)?])
        }
        KeyPadding::Bounds(bounds) => {
            let shape = g.shape(bounds);
            let has_starts = shape == [2 * batch];
            let fits = batch > 0 && (shape == [batch] || has_starts);
            ensure!(fits, "its mask {shape:?} does not fit a batch of {batch}");
            let positions = g.counting(DType::Int64, keys, 3, 4)?;
            let mut compare = |comparison: Binary, first: usize| {
                let side = g.narrow(bounds, 0, first, batch)?;
                let side = per_sample(g, side)?;
                g.binary(comparison, positions, side)
            };
            let mut conditions = vec![compare(Binary::Less, 0)?];
            if has_starts {
                conditions.push(compare(Binary::GreaterOrEqual, batch)?);
            }
            Ok(conditions)
        }
    }
}

/// The queries are scaled before the product, which could overflow fp16 otherwise.
fn scores(g: &mut Graph, queries: Value, keys: Value, scale: Option<f32>) -> Result<Value> {
    let [.., features] = g.dims::<4>(queries)?;
    let queries = scale_queries(g, queries, scale, features)?;
    let keys = g.swap_axes(keys, 2, 3)?;
    grouped_product(g, queries, keys)
}

/// Compares how far each key lies after each query with `limit`. `first_query` is the position of the first query.
fn compare_distances(
    g: &mut Graph,
    scores: Value,
    first_query: Value,
    comparison: Binary,
    limit: f64,
) -> Result<Value> {
    let [_, _, queries, keys] = g.dims(scores)?;
    let queries = g.counting(DType::Int64, queries, 2, 4)?;
    let keys = g.counting(DType::Int64, keys, 3, 4)?;
    let offsets = g.sub(keys, queries)?;
    let distances = g.sub(offsets, first_query)?;
    g.with_scalar(comparison, distances, limit)
}

/// One integer for each sample of a batch, shaped to broadcast against scores.
fn per_sample(g: &mut Graph, integers: Value) -> Result<Value> {
    let integers = g.cast(integers, DType::Int64)?;
    g.along_axis(integers, 0, 4)
}

/// Adds `penalty` to the scores that not all of the conditions allow.
fn penalize(g: &mut Graph, scores: Value, conditions: &[Value], penalty: f64) -> Result<Value> {
    if conditions.is_empty() {
        return Ok(scores);
    }
    let is_allowed = g.combine(Binary::And, conditions)?;
    let zero = g.scalar(scores, 0.0);
    let mask = g.keep_where(is_allowed, zero, penalty)?;
    add_bias(g, scores, Some(mask))
}

fn add_bias(g: &mut Graph, scores: Value, bias: Option<Value>) -> Result<Value> {
    let sum = g.add_optional(scores, bias)?;
    ensure!(
        g.ty(sum) == g.ty(scores),
        "its mask does not broadcast to the scores {}",
        g.ty(scores)
    );
    Ok(sum)
}

/// Softmax, with zeros for a row that is minus infinity throughout. A rewrite makes the NaN check cheap, or drops it.
fn softmax_or_zeros(g: &mut Graph, scores: Value) -> Result<Value> {
    let probabilities = softmax(g, scores, 3)?;
    let is_nan = g.unary(Unary::IsNan, probabilities)?;
    let zero = g.scalar(probabilities, 0.0);
    g.select(is_nan, zero, probabilities)
}
