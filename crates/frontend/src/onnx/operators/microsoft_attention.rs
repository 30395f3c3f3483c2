//! ONNX Runtime's fused attention.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Binary, Reduction, Softmax},
};
use hexlift_tensor::{DType, FP16_MAX};

use super::{
    Family,
    Import::{Many, One},
    attention::rotary_embedding,
    heads::{self, after_past, merge_heads, split_heads},
};
use crate::onnx::node::{Node, sizes};

pub(super) const OPERATORS: Family = &[
    ("Attention", Many(attention)),
    ("MultiHeadAttention", Many(multi_head_attention)),
    ("RotaryEmbedding", One(rotary)),
];

/// It also holds the projections, side by side in one matrix.
fn attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    ["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"].into_iter().try_for_each(|it| node.unset(it))?;
    let (x, weights, heads) = (node.input(0)?, node.input(1)?, node.count("num_heads")?);
    let [_, total] = g.dims(weights)?;
    let widths = node.ints("qkv_hidden_sizes")?.map_or(Ok(vec![total / 3; 3]), |widths| sizes("size", &widths, 1))?;
    ensure!(widths.len() == 3 && widths.iter().sum::<usize>() == total, "{widths:?} does not split {total} columns");
    let mut project = |part: usize| {
        let start = widths[..part].iter().sum();
        let product = g.narrow(weights, 1, start, widths[part]).and_then(|weights| g.matmul(x, weights))?;
        biased_heads(g, product, node.optional(2), start, heads)
    };
    let (queries, mut keys, mut values) = (project(0)?, project(1)?, project(2)?);
    let new_keys = g.ty(keys).shape[2];
    if let Some(past) = node.optional(4) {
        let (past_keys, past_values) = (g.at(past, 0, 0)?, g.at(past, 0, 1)?);
        (keys, values) = (after_past(g, Some(past_keys), keys)?, after_past(g, Some(past_values), values)?);
    }
    let y = attend(g, node, [queries, keys, values], new_keys, [node.optional(3), node.optional(5)])?;
    Ok(if node.wants_output(1) { vec![y, g.stack(&[keys, values], 0)?] } else { vec![y] })
}

fn multi_head_attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let (heads, mut start) = (node.count("num_heads")?, 0);
    // Each is given by itself, already in heads, or packed with the others as `[batch, positions, heads, part, features]`.
    let mut operand = |part: usize| {
        let index = (0..=part).rev().find(|&index| node.optional(index).is_some()).unwrap_or(0);
        let mut x = node.input(index)?;
        match g.shape(x)[..] {
            [_, _, _, _] => return Ok(x),
            [batch, positions, heads, _, features] => {
                x = g.at(x, 3, part - index).and_then(|x| g.reshape(x, &[batch, positions, heads * features]))?;
            }
            _ => ensure!(index == part, "its input {part} is missing"),
        }
        let [.., width] = g.dims::<3>(x)?;
        start += width;
        biased_heads(g, x, node.optional(3), start - width, heads)
    };
    let (queries, keys, values) = (operand(0)?, operand(1)?, operand(2)?);
    let new_keys = g.ty(keys).shape[2];
    let (keys, values) = (after_past(g, node.optional(6), keys)?, after_past(g, node.optional(7), values)?);
    Ok(vec![attend(g, node, [queries, keys, values], new_keys, [node.optional(4), node.optional(5)])?, keys, values])
}

/// Adds its part of a bias that serves all three projections, and splits it into heads.
fn biased_heads(g: &mut Graph, x: Value, bias: Option<Value>, start: usize, heads: usize) -> Result<Value> {
    let [.., width] = g.dims::<3>(x)?;
    let bias = bias.map(|bias| g.dims::<1>(bias).and_then(|_| g.narrow(bias, 0, start, width))).transpose()?;
    g.add_optional(x, bias).and_then(|x| split_heads(g, x, heads))
}

fn attend(
    g: &mut Graph,
    node: &Node,
    [queries, keys, values]: [Value; 3],
    new_keys: usize,
    [padding, bias]: [Option<Value>; 2],
) -> Result<Value> {
    let scores = heads::scores(g, queries, keys, node.optional_float("scale")?.filter(|&scale| scale != 0.0))?;
    let (scores, penalty) = (heads::biased(g, scores, bias)?, node.float("mask_filter_value", -10_000.0)?);
    let mut conditions = padding.map(|padding| not_padding(g, padding, scores)).transpose()?.unwrap_or_default();
    let mut is_past = Vec::new();
    if node.flag("unidirectional", false)? && g.ty(scores).shape[2] > 1 {
        ensure!(
            g.ty(scores).shape[2] == new_keys,
            "hexlift knows it as unidirectional only with a new key for each query"
        );
        let offset = g.indices(&[], [g.ty(scores).shape[3] - new_keys]);
        let distances = heads::key_distances(g, scores, offset)?;
        is_past.push(g.with_scalar(Binary::LessOrEqual, distances, 0.0)?);
    }
    if !conditions.is_empty() && f64::from(penalty) > -FP16_MAX {
        // A penalty on a whole row changes no share, and in fp16 it would swallow the scores.
        let (is_real, is_seen) =
            (g.combine(Binary::And, &conditions)?, g.combine(Binary::And, &[&conditions[..], &is_past].concat())?);
        let most = g.cast(is_seen, g.dtype(scores)).and_then(|seen| g.reduce(Reduction::Max, seen, &[3]))?;
        let sees_none = g.with_scalar(Binary::Less, most, 0.5)?;
        conditions = vec![g.binary(Binary::Or, is_real, sees_none)?];
    }
    let scores = heads::masked(g, scores, &conditions, penalty.into())?;
    let scores = heads::masked(g, scores, &is_past, f32::MIN.into())?;
    let shares = g.apply(Softmax { axis: 3, log: false }, &[scores])?;
    heads::grouped_product(g, shares, values).and_then(|mixed| merge_heads(g, mixed))
}

/// Padding is given as flags for the keys, or as each sample's end, which may be followed by each one's start.
fn not_padding(g: &mut Graph, padding: Value, scores: Value) -> Result<Vec<Value>> {
    let ([batch, _, _, keys], shape) = (g.dims(scores)?, g.shape(padding));
    if let [_, ref queries @ .., width] = shape[..] {
        ensure!(queries.len() < 2 && [1, keys].contains(&width), "its mask {shape:?} does not fit {keys} keys");
        let flags = g.reshape(padding, &[shape[0], 1, queries.iter().product(), width])?;
        return Ok(vec![g.with_scalar(Binary::Greater, flags, 0.0)?]);
    }
    ensure!(
        batch > 0 && (shape == [batch] || shape == [2 * batch]),
        "its mask {shape:?} does not fit a batch of {batch}"
    );
    let positions = g.counting(DType::Int64, keys, 3, 4)?;
    let side = |(start, comparison): (usize, Binary)| {
        let bounds = g.narrow(padding, 0, start, batch).and_then(|bounds| heads::per_sample(g, bounds))?;
        g.binary(comparison, positions, bounds)
    };
    (0..shape[0]).step_by(batch).zip([Binary::Less, Binary::GreaterOrEqual]).map(side).collect()
}

/// One position stands for the first of a run.
fn rotary(g: &mut Graph, node: &Node) -> Result<Value> {
    node.unset("is_packed_batching")?;
    ensure!(node.float("scale", 1.0)? == 1.0, "hexlift knows it only with a scale of 1");
    let (x, mut positions) = (node.input(0)?, g.cast(node.input(1)?, DType::Int64)?);
    ensure!(g.rank(x) >= 3, "the input {} has no positions", g.ty(x));
    let (turned, cache) = (node.int("rotary_embedding_dim")?.unwrap_or(0), g.shape(node.input(2)?));
    ensure!(
        turned == 0 || cache.last() == Some(&(turned as usize / 2)),
        "its cache {cache:?} does not fit {turned} features"
    );
    if g.rank(positions) < 2 {
        positions =
            g.counting(DType::Int64, g.ty(x).shape[g.rank(x) - 2], 1, 2).and_then(|run| g.add(positions, run))?;
    }
    rotary_embedding(g, node, [node.input(2)?, node.input(3)?], Some(positions))
}
