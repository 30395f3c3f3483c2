//! The attention of one layer, a head at a time.
//!
//! The cache has 8 bits and one scale for a layer. To make the most of those, the values of each head are rotated, and
//! each pair of key channels that RoPE turns together is scaled to the same length, which the queries undo.

use hexlift_compiler::{Flow, InputRole, Network, Parameters, Scale, in_parallel};
use hexlift_diag::Result;
use hexlift_tensor::Tensor;

use super::{
    Decoder, Positions, Tuning, floats, normalized,
    rotation::Rotation,
    weights::{self, Linear, normalize},
};
use crate::{Config, Shape};

/// Other text reaches this much further than the calibration text.
const HEADROOM: f32 = 1.15;

pub(super) struct Attention {
    layer: usize,
    /// For a model that normalizes its heads, the gains of all queries and of all keys.
    head_gains: Option<[Vec<f32>; 2]>,
    /// Of the keys and of the values, if it is tuned.
    cache_scales: Option<[Scale; 2]>,
}

fn scope(layer: usize) -> String {
    format!("model.layers.{layer}.self_attn")
}

fn gains(layer: usize) -> String {
    format!("model.layers.{layer}.input_layernorm.weight")
}

/// Of the weights for keys and values. If heads share those, they are few and their errors count several times.
pub(super) fn cached_bits(config: &Config, bits: u8) -> u8 {
    if config.kv_heads < config.heads { 8 } else { bits }
}

pub(super) fn tensors(config: &Config, layer: usize) -> Vec<(String, Vec<usize>)> {
    let (scope, queries, keys) = (scope(layer), config.heads * config.head_size, config.kv_heads * config.head_size);
    let mut all = weights::tensors(format!("{scope}.o_proj"), config.hidden, queries, config.has_output_bias);
    for (name, width) in [("q", queries), ("k", keys), ("v", keys)] {
        all.extend(weights::tensors(format!("{scope}.{name}_proj"), width, config.hidden, config.has_qkv_bias));
    }
    let norms = ["q", "k"].map(|name| (format!("{scope}.{name}_norm.weight"), vec![config.head_size]));
    all.into_iter()
        .chain(norms.into_iter().filter(|_| config.normalizes_heads))
        .chain([(gains(layer), vec![config.hidden])])
        .collect()
}

impl Attention {
    pub fn load(decoder: &Decoder, layer: usize, tuning: Option<Tuning>, parameters: &mut Parameters) -> Result<Self> {
        let (config, scope) = (&decoder.config, scope(layer));
        let (size, group) = (config.head_size, config.heads / config.kv_heads);
        let reader =
            |name| decoder.reading(decoder.linear(&format!("{scope}.{name}_proj"))?, &gains(layer), tuning.is_some());
        let (mut queries, mut keys, mut values) = (reader("q")?, reader("k")?, reader("v")?);
        let mut output = decoder.linear(&format!("{scope}.o_proj"))?;
        let read_gains =
            |name, heads| decoder.checkpoint.floats(&format!("{scope}.{name}_norm.weight")).map(|it| it.repeat(heads));
        let mut head_gains = None;
        if config.normalizes_heads {
            head_gains = Some([read_gains("q", config.heads)?, read_gains("k", config.kv_heads)?]);
        }

        let (mut lengths, mut cache_scales) = (vec![1.0; config.kv_heads * size], None);
        if let Some(tuning) = tuning {
            let within_heads = Rotation::new(size);
            values.rotate_outputs(&within_heads);
            output.rotate_inputs(&within_heads);
            output.rotate_outputs(&decoder.rotation);
            let largest_value;
            (lengths, largest_value) =
                survey(decoder, tuning.samples, &keys, head_gains.as_ref().map(|it| &*it[1]), &values);
            cache_scales = Some([1.0, largest_value].map(|largest| Scale::symmetric(HEADROOM * largest, 8)));
        }
        let of_queries = lengths.chunks(size).flat_map(|head| head.repeat(group)).map(|it| it / (size as f32).sqrt());
        let factors: [Vec<f32>; 2] = [of_queries.collect(), lengths.iter().map(|it| it.recip()).collect()];
        match &mut head_gains {
            Some(gains) => gains.iter_mut().flatten().zip(factors.iter().flatten()).for_each(|(gain, it)| *gain *= it),
            None => [&mut queries, &mut keys].into_iter().zip(&factors).for_each(|(layer, it)| layer.scale_outputs(it)),
        }
        let bits = tuning.map_or(8, |it| it.bits);
        let shared = cached_bits(config, bits);
        for (name, linear, bits) in
            [("q", queries, bits), ("k", keys, shared), ("v", values, shared), ("o", output, bits)]
        {
            linear.store(parameters, &format!("{scope}.{name}_proj"), bits);
        }
        Ok(Self { layer, head_gains, cache_scales })
    }

    pub fn is_tuned(&self) -> bool {
        self.cache_scales.is_some()
    }

    pub fn build(
        &self,
        net: &mut Network,
        config: &Config,
        shape: Shape,
        positions: Positions,
        x: Flow,
    ) -> Result<Flow> {
        let (Self { layer, .. }, scope) = (self, scope(self.layer));
        let Config { heads, kv_heads, head_size: size, .. } = *config;
        let [key_scale, value_scale] = [0, 1].map(|index| self.cache_scales.map(|scales| scales[index]));
        let past_keys =
            net.input(&format!("past_key_{layer}_in"), floats([kv_heads, 1, size, shape.past()]), InputRole::Data)?;
        let past_values =
            net.input(&format!("past_value_{layer}_in"), floats([kv_heads, 1, shape.past(), size]), InputRole::Data)?;
        net.scope(&scope);
        let (past_keys, past_values) = (net.round(past_keys, key_scale)?, net.round(past_values, value_scale)?);
        let normal = normalized(net, config, x)?;
        let mut project = |name| net.layer(&format!("{scope}.{name}_proj"), normal);
        let (queries, keys, values) = (project("q")?, project("k")?, project("v")?);
        let values = net.round(values, value_scale)?;
        let turned = |net: &mut Network, all: Flow, kind: usize, head: usize| {
            let mut x = net.narrow(all, 3, head * size, size)?;
            if let Some(gains) = &self.head_gains {
                x = net.rms_norm(x, &gains[kind][head * size..][..size], config.epsilon)?;
            }
            rope(net, x, size / 2, positions)
        };

        let (mut new_keys, mut new_values, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for kv_head in 0..kv_heads {
            let key = turned(net, keys, 1, kv_head)?;
            let key = net.round(key, key_scale)?;
            let (key, value) = (net.transpose(key, &[0, 1, 3, 2])?, net.narrow(values, 3, kv_head * size, size)?);
            let (past_key, past_value) =
                (net.narrow(past_keys, 0, kv_head, 1)?, net.narrow(past_values, 0, kv_head, 1)?);
            let (all_keys, all_values) =
                (join(net, &[past_key, key], 3, key_scale)?, join(net, &[past_value, value], 2, value_scale)?);
            for head in (kv_head * heads / kv_heads..).take(heads / kv_heads) {
                let query = turned(net, queries, 0, head)?;
                let scores = net.matmul(query, all_keys)?;
                let scores = net.add(scores, positions.mask)?;
                let shares = net.softmax(scores)?;
                results.push(net.matmul(shares, all_values)?);
            }
            new_keys.push(key);
            new_values.push(value);
        }
        let (new_keys, new_values) = (join(net, &new_keys, 0, key_scale)?, join(net, &new_values, 0, value_scale)?);
        net.output(&format!("past_key_{layer}_out"), new_keys);
        net.output(&format!("past_value_{layer}_out"), new_values);
        let result = net.concat(&results, 3)?;
        let result = net.layer(&format!("{scope}.o_proj"), result)?;
        net.add(x, result)
    }
}

fn join(net: &mut Network, parts: &[Flow], axis: usize, scale: Option<Scale>) -> Result<Flow> {
    let joined = net.concat(parts, axis)?;
    net.round(joined, scale)
}

fn rope(net: &mut Network, x: Flow, half: usize, Positions { cos, sin, .. }: Positions) -> Result<Flow> {
    let (a, b) = (net.narrow(x, 3, 0, half)?, net.narrow(x, 3, half, half)?);
    let (a_cos, b_sin, a_sin, b_cos) = (net.mul(a, cos)?, net.mul(b, sin)?, net.mul(a, sin)?, net.mul(b, cos)?);
    let halves = [net.sub(a_cos, b_sin)?, net.add(a_sin, b_cos)?];
    net.concat(&halves, 3)
}

/// For each key channel the greatest length of its pair, which no position changes, and the largest value.
fn survey(
    decoder: &Decoder,
    samples: &[Tensor],
    keys: &Linear,
    key_gains: Option<&[f32]>,
    values: &Linear,
) -> (Vec<f32>, f32) {
    let size = decoder.config.head_size;
    let of_window = |window: &Tensor| {
        let (rows, mut lengths) = (decoder.normalized_rows(window, usize::MAX), vec![0.0_f32; keys.bias.len()]);
        for mut key in keys.apply(&rows).rows().into_iter().map(|row| row.to_vec()) {
            if let Some(gains) = key_gains {
                key.chunks_mut(size).for_each(|head| normalize(head, decoder.config.epsilon));
                key.iter_mut().zip(gains).for_each(|(x, gain)| *x *= gain);
            }
            for (lengths, head) in lengths.chunks_mut(size).zip(key.chunks(size)) {
                let pairs = head.iter().zip(head[size / 2..].iter().chain(head));
                lengths.iter_mut().zip(pairs).for_each(|(length, (a, b))| *length = length.max((a * a + b * b).sqrt()));
            }
        }
        (lengths, values.apply(&rows).fold(0.0_f32, |largest, x| largest.max(x.abs())))
    };
    let greater =
        |(a, x): (Vec<f32>, f32), (b, y): (Vec<f32>, f32)| (a.iter().zip(b).map(|(a, b)| a.max(b)).collect(), x.max(y));
    let (lengths, largest_value) =
        in_parallel(samples, of_window).into_iter().reduce(greater).expect("there is a window");
    // A dead pair must not be blown up.
    let least = (lengths.iter().copied().fold(0.0, f32::max) / 256.0).max(1e-12);
    (lengths.into_iter().map(|length| length.max(least)).collect(), largest_value)
}
