//! The attention of one layer, a head at a time.
//!
//! The KV cache has 8 bits and one encoding for a layer. To make the most of those, the values of each head are rotated,
//! and each pair of key channels that RoPE turns together is scaled to the same norm, which the queries undo.

use hexlift_diag::Result;
use hexlift_ir::{Graph, InputRole, Value, ops::Softmax};
use hexlift_tensor::{Encoding, Range, Tensor};
use rayon::prelude::*;

use super::{
    Decoder, Transform, capped, floats,
    graph::DecoderGraph,
    parameters::Parameters,
    positions::{Angles, Positions},
    residual::{PostNorm, add_to_stream},
    rms_norm,
    rotation::Rotation,
    weights::{self, Linear, normalize},
};
use crate::{Config, Rope};

/// Other text reaches this much further than the calibration text.
const HEADROOM: f32 = 1.15;

pub(super) struct Attention {
    layer: usize,
    head_norms: Option<HeadNorms>,
    /// Only the transformed form has them.
    cache: Option<CacheEncodings>,
    post_norm: Option<PostNorm>,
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

fn post_norm_weights(layer: usize) -> String {
    format!("model.layers.{layer}.post_attention_layernorm.weight")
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
    let projections = match config.layout.qkv {
        Some(fused) => vec![(format!("model.layers.{layer}.{fused}"), query_width + 2 * key_width)],
        None => [("q", query_width), ("k", key_width), ("v", key_width)]
            .map(|(name, width)| (format!("{scope}.{name}_proj"), width))
            .into(),
    };
    for (name, width) in projections {
        all.extend(weights::tensors(name, width, config.hidden, config.has_qkv_bias));
    }
    if config.has_post_norms {
        all.push((post_norm_weights(layer), vec![config.hidden]));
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
        let (query_width, key_width) = (config.heads * size, config.kv_heads * size);
        let projection = |name, first, width| {
            let linear = match config.layout.qkv {
                Some(fused) => decoder.linear_rows(&format!("model.layers.{layer}.{fused}"), first, width)?,
                None => decoder.linear(&format!("{scope}.{name}_proj"))?,
            };
            decoder.fold_norm(linear, &norm_weights(layer), transform.is_some())
        };
        let mut queries = projection("q", 0, query_width)?;
        let mut keys = projection("k", query_width, key_width)?;
        let mut values = projection("v", query_width + key_width, key_width)?;
        let mut output = decoder.linear(&format!("{scope}.o_proj"))?;
        let post_norm = decoder.fold_exit(&mut output, &post_norm_weights(layer), transform.is_some(), parameters)?;
        let mut head_norms = None;
        if config.normalizes_heads {
            let weights = |name| decoder.norm_weights(&format!("{scope}.{name}_norm.weight"));
            head_norms = Some(HeadNorms {
                queries: weights("q")?.repeat(config.heads),
                keys: weights("k")?.repeat(config.kv_heads),
            });
        }

        let rope = config.rope_of(layer).map(|(_, rope)| rope);
        let mut key_norms = vec![1.0; config.kv_heads * size];
        let mut cache = None;
        if let Some(transform) = transform {
            let within_heads = Rotation::new(size);
            values.rotate_outputs(&within_heads);
            output.rotate_inputs(&within_heads);
            let writer = CacheWriter {
                decoder,
                keys: &keys,
                values: &values,
                norms: head_norms.as_ref(),
                rope,
            };
            let statistics = CacheStatistics::of(transform.samples, &writer);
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
        let score_factor = |channel: usize| {
            let turning = rope.filter(|rope| rope.partner(channel).is_some());
            config.multipliers.scores / config.score_cap.unwrap_or(1.0)
                * turning.map_or(1.0, |rope| rope.magnitude.powi(2))
        };
        let query_factors = Vec::from_iter(
            of_query_heads
                .enumerate()
                .map(|(at, norm)| norm * score_factor(at % size)),
        );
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
            post_norm,
        })
    }

    pub fn build(&self, g: &mut DecoderGraph, config: &Config, positions: &mut Positions, x: Value) -> Result<Value> {
        let layer = self.layer;
        let scope = scope(layer);
        let Config {
            heads,
            kv_heads,
            head_size: size,
            ..
        } = *config;
        let shape = positions.shape;
        let mask = positions.mask(g, layer, self.cache.is_some())?;
        let angles = positions.angles(g, layer, self.cache.is_some())?;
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
            angles.map_or(Ok(x), |angles| rope(g, x, angles))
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
                let scores = capped(&mut g.ir, scores, config.score_cap)?;
                let scores = g.ir.add(scores, mask)?;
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
        add_to_stream(g, config, x, &[result], self.post_norm.as_ref())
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

/// What makes a layer's keys and values.
struct CacheWriter<'a> {
    decoder: &'a Decoder,
    keys: &'a Linear,
    values: &'a Linear,
    norms: Option<&'a HeadNorms>,
    rope: Option<&'a Rope>,
}

impl CacheStatistics {
    fn of(samples: &[Tensor], writer: &CacheWriter) -> Self {
        let of_window = |window: &Tensor| Self::of_window(window, writer);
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

    fn of_window(window: &Tensor, writer: &CacheWriter) -> Self {
        let CacheWriter {
            decoder,
            keys,
            values,
            norms,
            rope,
        } = *writer;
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
                let partner = rope.and_then(|rope| rope.partner(channel % size));
                let partner = partner.map_or(0.0, |partner| key[head_start + partner]);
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
