//! The attention of one layer: its weights, and their transformed form.
//!
//! The KV cache has 8 bits and one encoding for a layer. To make the most of those, the values of each head are rotated,
//! and each pair of key channels that RoPE turns together is scaled to the same norm, which the queries undo.

use hexlift_diag::Result;
use hexlift_ir::Value;
use hexlift_tensor::{Encoding, Range, Tensor};
use rayon::prelude::*;

use super::{
    Decoder, Transform,
    graph::DecoderGraph,
    heads::{CacheEncodings, HeadNorms, Heads, Projected},
    parameters::Parameters,
    positions::Positions,
    residual::{PostNorm, after_post_norm},
    rms_norm,
    rotation::Rotation,
    stream::Update,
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

    pub fn build(&self, g: &mut DecoderGraph, config: &Config, positions: &mut Positions, x: Value) -> Result<Update> {
        let scope = scope(self.layer);
        let heads = Heads::new(g, config, positions, self.layer, self.cache)?;
        g.begin_block(&scope, "attention");
        let normalized = rms_norm(&mut g.ir, x, None, config)?;
        let projected = Projected {
            queries: g.layer(&format!("{scope}.q_proj"), normalized)?,
            keys: g.layer(&format!("{scope}.k_proj"), normalized)?,
            values: g.layer(&format!("{scope}.v_proj"), normalized)?,
        };
        let result = heads.attend(g, &projected, self.head_norms.as_ref())?;
        let result = g.layer(&format!("{scope}.o_proj"), result)?;
        let results = Update {
            terms: vec![result],
            massive: None,
        };
        after_post_norm(g, config, results, self.post_norm.as_ref())
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    values
        .iter_mut()
        .zip(factors)
        .for_each(|(value, factor)| *value *= factor);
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
