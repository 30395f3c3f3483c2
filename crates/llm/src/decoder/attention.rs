//! The attention of one layer, a head at a time.
//!
//! The KV cache has 8 bits and one encoding for a layer. To make the most of those, the values of each head are rotated,
//! and each pair of key channels that RoPE turns together is scaled to the same norm, which the queries undo.

use hexlift_diag::Result;
use hexlift_ir::{Graph, InputRole, Value, ops::Softmax};
use hexlift_tensor::{Encoding, Range, Tensor};
use rayon::prelude::*;

use super::{
    Decoder, Positions, Transform, floats,
    graph::DecoderGraph,
    parameters::Parameters,
    rms_norm,
    rotation::Rotation,
    weights::{self, Linear, normalize},
};
use crate::{Config, Shape};

/// Other text reaches this much further than the calibration text.
const HEADROOM: f32 = 1.15;

pub(super) struct Attention {
    layer: usize,
    head_norms: Option<HeadNorms>,
    /// Only the transformed form has them.
    cache: Option<CacheEncodings>,
}

/// The norm weights of all heads, in a model that normalizes its queries and keys.
struct HeadNorms {
    queries: Vec<f32>,
    keys: Vec<f32>,
}

#[derive(Clone, Copy)]
struct CacheEncodings {
    keys: Encoding,
    values: Encoding,
}

/// What the calibration text puts into the KV cache.
struct CacheStatistics {
    /// For each key channel, the greatest norm of its RoPE pair, which no position changes.
    key_norms: Vec<f32>,
    largest_value: f32,
}

fn scope(layer: usize) -> String {
    format!("model.layers.{layer}.self_attn")
}

fn norm_weights(layer: usize) -> String {
    format!("model.layers.{layer}.input_layernorm.weight")
}

/// The width of the key and value projections. If heads share those, they are few and their errors count several times.
pub(super) fn kv_projection_bits(config: &Config, bits: u8) -> u8 {
    if config.kv_heads < config.heads { 8 } else { bits }
}

pub(super) fn tensors(config: &Config, layer: usize) -> Vec<(String, Vec<usize>)> {
    let scope = scope(layer);
    let query_width = config.heads * config.head_size;
    let key_width = config.kv_heads * config.head_size;
    let mut all = weights::tensors(
        format!("{scope}.o_proj"),
        config.hidden,
        query_width,
        config.has_output_bias,
    );
    for (name, width) in [("q", query_width), ("k", key_width), ("v", key_width)] {
        all.extend(weights::tensors(
            format!("{scope}.{name}_proj"),
            width,
            config.hidden,
            config.has_qkv_bias,
        ));
    }
    if config.normalizes_heads {
        all.push((format!("{scope}.q_norm.weight"), vec![config.head_size]));
        all.push((format!("{scope}.k_norm.weight"), vec![config.head_size]));
    }
    all.push((norm_weights(layer), vec![config.hidden]));
    all
}

impl Attention {
    pub fn load(
        decoder: &Decoder,
        layer: usize,
        transform: Option<Transform>,
        parameters: &mut Parameters,
    ) -> Result<Self> {
        let config = &decoder.config;
        let scope = scope(layer);
        let size = config.head_size;
        let projection = |name| {
            let linear = decoder.linear(&format!("{scope}.{name}_proj"))?;
            decoder.fold_norm(linear, &norm_weights(layer), transform.is_some())
        };
        let mut queries = projection("q")?;
        let mut keys = projection("k")?;
        let mut values = projection("v")?;
        let mut output = decoder.linear(&format!("{scope}.o_proj"))?;
        let mut head_norms = None;
        if config.normalizes_heads {
            head_norms = Some(HeadNorms {
                queries: decoder
                    .checkpoint
                    .floats(&format!("{scope}.q_norm.weight"))?
                    .repeat(config.heads),
                keys: decoder
                    .checkpoint
                    .floats(&format!("{scope}.k_norm.weight"))?
                    .repeat(config.kv_heads),
            });
        }

        let mut key_norms = vec![1.0; config.kv_heads * size];
        let mut cache = None;
        if let Some(transform) = transform {
            let within_heads = Rotation::new(size);
            values.rotate_outputs(&within_heads);
            output.rotate_inputs(&within_heads);
            output.rotate_outputs(&decoder.rotation);
            let statistics = CacheStatistics::of(decoder, transform.samples, &keys, head_norms.as_ref(), &values);
            let encoding = |largest: f32| Encoding::symmetric(Range::new(-HEADROOM * largest, HEADROOM * largest), 8);
            cache = Some(CacheEncodings {
                keys: encoding(1.0),
                values: encoding(statistics.largest_value),
            });
            key_norms = statistics.key_norms;
        }
        let of_query_heads = key_norms
            .chunks(size)
            .flat_map(|head| head.repeat(config.heads / config.kv_heads));
        let query_factors: Vec<f32> = of_query_heads.map(|norm| norm / (size as f32).sqrt()).collect();
        let key_factors: Vec<f32> = key_norms.iter().map(|norm| norm.recip()).collect();
        if let Some(norms) = &mut head_norms {
            multiply(&mut norms.queries, &query_factors);
            multiply(&mut norms.keys, &key_factors);
        } else {
            queries.scale_outputs(&query_factors);
            keys.scale_outputs(&key_factors);
        }

        let bits = transform.map_or(8, |transform| transform.bits);
        let kv_bits = kv_projection_bits(config, bits);
        queries.store(parameters, &format!("{scope}.q_proj"), bits);
        keys.store(parameters, &format!("{scope}.k_proj"), kv_bits);
        values.store(parameters, &format!("{scope}.v_proj"), kv_bits);
        output.store(parameters, &format!("{scope}.o_proj"), bits);
        Ok(Self {
            layer,
            head_norms,
            cache,
        })
    }

    pub fn is_transformed(&self) -> bool {
        self.cache.is_some()
    }

    pub fn build(
        &self,
        g: &mut DecoderGraph,
        config: &Config,
        shape: Shape,
        positions: Positions,
        x: Value,
    ) -> Result<Value> {
        let layer = self.layer;
        let scope = scope(layer);
        let Config {
            heads,
            kv_heads,
            head_size: size,
            ..
        } = *config;
        let key_encoding = self.cache.map(|cache| cache.keys);
        let value_encoding = self.cache.map(|cache| cache.values);
        let past_keys = g.input(
            &format!("past_key_{layer}_in"),
            floats([kv_heads, 1, size, shape.past()]),
            InputRole::Data,
        )?;
        let past_values = g.input(
            &format!("past_value_{layer}_in"),
            floats([kv_heads, 1, shape.past(), size]),
            InputRole::Data,
        )?;
        g.begin_block(&scope, "attention");
        let past_keys = g.encode(past_keys, key_encoding)?;
        let past_values = g.encode(past_values, value_encoding)?;
        let normalized = rms_norm(&mut g.ir, x, None, config)?;
        let queries = g.layer(&format!("{scope}.q_proj"), normalized)?;
        let keys = g.layer(&format!("{scope}.k_proj"), normalized)?;
        let values = g.layer(&format!("{scope}.v_proj"), normalized)?;
        let values = g.encode(values, value_encoding)?;

        // One head of the queries or the keys, with its norm and its position.
        let embedded_head = |g: &mut Graph, all: Value, norm_weights: Option<&[f32]>, head: usize| {
            let mut x = g.narrow(all, 3, head * size, size)?;
            if let Some(weights) = norm_weights {
                x = rms_norm(g, x, Some(&weights[head * size..][..size]), config)?;
            }
            rope(g, x, size / 2, positions)
        };
        let query_norms = self.head_norms.as_ref().map(|norms| &norms.queries[..]);
        let key_norms = self.head_norms.as_ref().map(|norms| &norms.keys[..]);

        let mut new_keys = Vec::new();
        let mut new_values = Vec::new();
        let mut results = Vec::new();
        for kv_head in 0..kv_heads {
            let key = embedded_head(&mut g.ir, keys, key_norms, kv_head)?;
            let key = g.encode(key, key_encoding)?;
            let key = g.ir.transpose(key, &[0, 1, 3, 2])?;
            let value = g.ir.narrow(values, 3, kv_head * size, size)?;
            let past_key = g.ir.narrow(past_keys, 0, kv_head, 1)?;
            let past_value = g.ir.narrow(past_values, 0, kv_head, 1)?;
            let all_keys = concat(g, &[past_key, key], 3, key_encoding)?;
            let all_values = concat(g, &[past_value, value], 2, value_encoding)?;
            for head in (kv_head * heads / kv_heads..).take(heads / kv_heads) {
                let query = embedded_head(&mut g.ir, queries, query_norms, head)?;
                let scores = g.ir.matmul(query, all_keys)?;
                let scores = g.ir.add(scores, positions.mask)?;
                let probabilities = g.ir.apply(Softmax { axis: 3, log: false }, &[scores])?;
                results.push(g.ir.matmul(probabilities, all_values)?);
            }
            new_keys.push(key);
            new_values.push(value);
        }
        let new_keys = concat(g, &new_keys, 0, key_encoding)?;
        let new_values = concat(g, &new_values, 0, value_encoding)?;
        g.output(&format!("past_key_{layer}_out"), new_keys);
        g.output(&format!("past_value_{layer}_out"), new_values);
        let result = g.ir.concat(&results, 3)?;
        let result = g.layer(&format!("{scope}.o_proj"), result)?;
        Ok(g.ir.add(x, result)?)
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    values
        .iter_mut()
        .zip(factors)
        .for_each(|(value, factor)| *value *= factor);
}

fn concat(g: &mut DecoderGraph, parts: &[Value], axis: usize, encoding: Option<Encoding>) -> Result<Value> {
    let joined = g.ir.concat(parts, axis)?;
    g.encode(joined, encoding)
}

fn rope(g: &mut Graph, x: Value, half: usize, Positions { cos, sin, .. }: Positions) -> hexlift_ir::Result<Value> {
    let a = g.narrow(x, 3, 0, half)?;
    let b = g.narrow(x, 3, half, half)?;
    let a_cos = g.mul(a, cos)?;
    let b_sin = g.mul(b, sin)?;
    let a_sin = g.mul(a, sin)?;
    let b_cos = g.mul(b, cos)?;
    let halves = [g.sub(a_cos, b_sin)?, g.add(a_sin, b_cos)?];
    g.concat(&halves, 3)
}

impl CacheStatistics {
    fn of(decoder: &Decoder, samples: &[Tensor], keys: &Linear, norms: Option<&HeadNorms>, values: &Linear) -> Self {
        let of_window = |window: &Tensor| Self::of_window(decoder, window, keys, norms, values);
        let mut all = samples
            .par_iter()
            .map(of_window)
            .reduce_with(Self::merge)
            .expect("there is a window");
        // A dead pair must not be blown up.
        let least = (all.key_norms.iter().copied().fold(0.0, f32::max) / 256.0).max(1e-12);
        all.key_norms.iter_mut().for_each(|norm| *norm = norm.max(least));
        all
    }

    fn of_window(
        decoder: &Decoder,
        window: &Tensor,
        keys: &Linear,
        norms: Option<&HeadNorms>,
        values: &Linear,
    ) -> Self {
        let size = decoder.config.head_size;
        let tokens = decoder.normalized_tokens(window, usize::MAX);
        let mut key_norms = vec![0.0_f32; keys.bias.len()];
        for key in keys.apply(&tokens).rows() {
            let mut key = key.to_vec();
            if let Some(norms) = norms {
                key.chunks_mut(size)
                    .for_each(|head| normalize(head, decoder.config.epsilon));
                multiply(&mut key, &norms.keys);
            }
            for (channel, greatest) in key_norms.iter_mut().enumerate() {
                let head_start = channel / size * size;
                let own = key[channel];
                let partner = key[head_start + (channel + size / 2) % size];
                *greatest = greatest.max((own * own + partner * partner).sqrt());
            }
        }
        let largest_value = values.apply(&tokens).fold(0.0_f32, |largest, x| largest.max(x.abs()));
        Self {
            key_norms,
            largest_value,
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.key_norms
            .iter_mut()
            .zip(other.key_norms)
            .for_each(|(own, other)| *own = own.max(other));
        self.largest_value = self.largest_value.max(other.largest_value);
        self
    }
}
