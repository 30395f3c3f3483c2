//! The heads of an attention, from its projections to the input of its output layer.
//!
//! The NPU works on tiles of 8 rows and 8 columns of channels, so a sequence that is laid out as one row fills an eighth of
//! each. Norms and RoPE therefore take all heads at once, as `[1, tokens, heads, size]`. The products take the queries that
//! share a head of keys as one image (see [`Positions::query_grid`]), which also reads that head's cache only once.

use hexlift_diag::Result;
use hexlift_ir::{Graph, InputRole, Value, ops::Softmax};
use hexlift_tensor::{Encoding, Tensor};

use super::{
    capped, floats,
    graph::DecoderGraph,
    positions::{Angles, Positions},
    rms_norm,
};
use crate::Config;

#[derive(Clone, Copy)]
pub(super) struct CacheEncodings {
    pub keys: Encoding,
    pub values: Encoding,
}

/// The norm weights of all heads, in a model that normalizes its queries and keys.
pub(super) struct HeadNorms {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
}

/// The results of the three projections, each as `[1, 1, tokens, channels]`.
pub(super) struct Projected {
    pub queries: Value,
    pub keys: Value,
    pub values: Value,
}

/// What the heads of one layer read from outside their block.
pub(super) struct Heads<'a> {
    config: &'a Config,
    layer: usize,
    grid: [usize; 2],
    mask: Value,
    angles: Option<Angles>,
    past_keys: Value,
    past_values: Value,
    key_encoding: Option<Encoding>,
    value_encoding: Option<Encoding>,
}

impl<'a> Heads<'a> {
    /// Adds the inputs, which has to come before the layer's block begins. Only the transformed form has a `cache`.
    pub fn new(
        g: &mut DecoderGraph,
        config: &'a Config,
        positions: &mut Positions,
        layer: usize,
        cache: Option<CacheEncodings>,
    ) -> Result<Self> {
        let mask = positions.mask(g, layer, cache.is_some())?;
        let angles = positions.angles(g, layer, cache.is_some())?;
        let key_encoding = cache.map(|cache| cache.keys);
        let value_encoding = cache.map(|cache| cache.values);
        let mut past = |kind, [rows, columns]: [usize; 2], encoding| {
            let ty = floats([config.kv_heads, 1, rows, columns]);
            let input = g.input(&format!("past_{kind}_{layer}_in"), ty, InputRole::Data)?;
            g.encode(input, encoding)
        };
        let (size, length) = (config.head_size, positions.shape.past());
        Ok(Self {
            config,
            layer,
            grid: positions.query_grid(),
            mask,
            angles,
            past_keys: past("key", [size, length], key_encoding)?,
            past_values: past("value", [length, size], value_encoding)?,
            key_encoding,
            value_encoding,
        })
    }

    /// Outputs the new keys and values, and returns the results of all heads as `[1, 1, tokens, channels]`.
    pub fn attend(&self, g: &mut DecoderGraph, projected: &Projected, norms: Option<&HeadNorms>) -> Result<Value> {
        let Config {
            heads,
            kv_heads,
            head_size: size,
            ..
        } = *self.config;
        let tokens = g.ir.ty(projected.queries).shape[2];
        let queries = self.positioned(&mut g.ir, projected.queries, norms.map(|norms| &norms.queries[..]))?;
        let queries = rearranged(&mut g.ir, queries, tokens, [0, 2, 1, 3], [1, heads, tokens, size])?;

        let keys = self.positioned(&mut g.ir, projected.keys, norms.map(|norms| &norms.keys[..]))?;
        let keys = g.encode(keys, self.key_encoding)?;
        let keys = rearranged(&mut g.ir, keys, tokens, [0, 2, 3, 1], [kv_heads, 1, size, tokens])?;
        g.output(&format!("past_key_{}_out", self.layer), keys);

        let values = g.encode(projected.values, self.value_encoding)?;
        let values = g.ir.reshape(values, &[1, tokens, kv_heads, size])?;
        let values = rearranged(&mut g.ir, values, tokens, [0, 2, 1, 3], [kv_heads, 1, tokens, size])?;
        g.output(&format!("past_value_{}_out", self.layer), values);

        let group = heads / kv_heads;
        let [rows, columns] = self.grid;
        let mut results = Vec::new();
        for kv_head in 0..kv_heads {
            let keys = joined(g, [self.past_keys, keys], kv_head, 3, self.key_encoding)?;
            let values = joined(g, [self.past_values, values], kv_head, 2, self.value_encoding)?;
            let queries = g.ir.narrow(queries, 1, kv_head * group, group)?;
            let queries = g.ir.reshape(queries, &[1, rows, columns, size])?;
            let scores = g.ir.matmul(queries, keys)?;
            let scores = capped(&mut g.ir, scores, self.config.score_cap)?;
            let scores = g.ir.add(scores, self.mask)?;
            let probabilities = g.ir.apply(Softmax { axis: 3, log: false }, &[scores])?;
            let result = g.ir.matmul(probabilities, values)?;
            results.push(g.ir.reshape(result, &[1, group, tokens, size])?);
        }
        let results = g.ir.concat(&results, 1)?;
        Ok(rearranged(
            &mut g.ir,
            results,
            tokens,
            [0, 2, 1, 3],
            [1, 1, tokens, heads * size],
        )?)
    }

    /// Queries or keys as `[1, tokens, heads, size]`, with their norm and their position.
    fn positioned(&self, g: &mut Graph, projected: Value, norm_weights: Option<&[f32]>) -> hexlift_ir::Result<Value> {
        let [_, _, tokens, channels] = g.dims(projected)?;
        let size = self.config.head_size;
        let mut x = g.reshape(projected, &[1, tokens, channels / size, size])?;
        if let Some(weights) = norm_weights {
            // They differ between the heads, which those of the NPU's norm cannot.
            let weights = g.constant(Tensor::from_vec(&[1, 1, channels / size, size], weights.to_vec()));
            x = rms_norm(g, x, None, self.config)?;
            x = g.mul(x, weights)?;
        }
        self.angles.map_or(Ok(x), |angles| rope(g, x, angles))
    }
}

/// A transpose and then a reshape. With one token, none of those here changes the order of the elements.
fn rearranged(
    g: &mut Graph,
    x: Value,
    tokens: usize,
    axes: [usize; 4],
    shape: [usize; 4],
) -> hexlift_ir::Result<Value> {
    let x = if tokens == 1 { x } else { g.transpose(x, &axes)? };
    g.reshape(x, &shape)
}

/// One head of the cache, followed along `axis` by that head of the new tokens.
fn joined(
    g: &mut DecoderGraph,
    [past, new]: [Value; 2],
    head: usize,
    axis: usize,
    encoding: Option<Encoding>,
) -> Result<Value> {
    let pieces = [g.ir.narrow(past, 0, head, 1)?, g.ir.narrow(new, 0, head, 1)?];
    let all = g.ir.concat(&pieces, axis)?;
    g.encode(all, encoding)
}

fn rope(g: &mut Graph, x: Value, Angles { cos, sin }: Angles) -> hexlift_ir::Result<Value> {
    let (size, half) = (g.ty(x).shape[3], g.ty(cos).shape[3]);
    let a = g.narrow(x, 3, 0, half)?;
    let b = g.narrow(x, 3, half, half)?;
    let a_cos = g.mul(a, cos)?;
    let b_sin = g.mul(b, sin)?;
    let a_sin = g.mul(a, sin)?;
    let b_cos = g.mul(b, cos)?;
    let mut pieces = vec![g.sub(a_cos, b_sin)?, g.add(a_sin, b_cos)?];
    if 2 * half < size {
        pieces.push(g.narrow(x, 3, 2 * half, size - 2 * half)?);
    }
    g.concat(&pieces, 3)
}
