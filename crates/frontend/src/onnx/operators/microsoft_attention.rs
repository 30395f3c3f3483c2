//! ONNX Runtime's fused attention.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, KeyPadding, Qkv},
};
use hexlift_tensor::DType;

use super::{
    Family,
    Import::{Many, One},
    attention::rotary_params,
};
use crate::onnx::node::{Node, sizes};

pub(super) const OPERATORS: Family = &[
    ("Attention", Many(attention)),
    ("MultiHeadAttention", Many(multi_head_attention)),
    ("RotaryEmbedding", One(rotary)),
];

/// This operator also holds the projections, side by side in one matrix.
fn attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    for name in ["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"] {
        node.unset(name)?;
    }
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let heads = node.count("num_heads")?;
    let [_, total] = g.dims(weights)?;
    let widths = node
        .ints("qkv_hidden_sizes")?
        .map_or(Ok(vec![total / 3; 3]), |widths| sizes("size", &widths, 1))?;
    ensure!(
        widths.len() == 3 && widths.iter().sum::<usize>() == total,
        "{widths:?} does not split {total} columns"
    );
    let mut project = |part: usize| {
        let start = widths[..part].iter().sum();
        let weights = g.narrow(weights, 1, start, widths[part])?;
        let product = g.matmul(x, weights)?;
        biased_heads(g, product, node.optional(2), start, heads)
    };
    let mut operands = Qkv {
        queries: project(0)?,
        keys: project(1)?,
        values: project(2)?,
    };
    let params = attention_params(g, node, operands, node.optional(3))?;
    if let Some(past) = node.optional(4) {
        let past_keys = g.at(past, 0, 0)?;
        let past_values = g.at(past, 0, 1)?;
        operands.keys = nn::append_to_cache(g, Some(past_keys), operands.keys)?;
        operands.values = nn::append_to_cache(g, Some(past_values), operands.values)?;
    }
    let output = nn::padded_attention(g, operands, &params)?;
    let mut outputs = vec![nn::merge_heads(g, output)?];
    if node.wants_output(1) {
        outputs.push(g.stack(&[operands.keys, operands.values], 0)?);
    }
    Ok(outputs)
}

fn multi_head_attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let heads = node.count("num_heads")?;
    let mut start = 0;
    // An operand is given by itself, already in heads, or packed with the others as `[batch, positions, heads, part, features]`.
    let mut operand = |part: usize| {
        let index = (0..=part)
            .rev()
            .find(|&index| node.optional(index).is_some())
            .unwrap_or(0);
        let mut x = node.input(index)?;
        match g.shape(x)[..] {
            [_, _, _, _] => return Ok(x),
            [batch, positions, heads, _, features] => {
                let own = g.at(x, 3, part - index)?;
                x = g.reshape(own, &[batch, positions, heads * features])?;
            }
            _ => ensure!(index == part, "its input {part} is missing"),
        }
        let [.., width] = g.dims::<3>(x)?;
        start += width;
        biased_heads(g, x, node.optional(3), start - width, heads)
    };
    let mut operands = Qkv {
        queries: operand(0)?,
        keys: operand(1)?,
        values: operand(2)?,
    };
    let params = attention_params(g, node, operands, node.optional(4))?;
    operands.keys = nn::append_to_cache(g, node.optional(6), operands.keys)?;
    operands.values = nn::append_to_cache(g, node.optional(7), operands.values)?;
    let output = nn::padded_attention(g, operands, &params)?;
    Ok(vec![nn::merge_heads(g, output)?, operands.keys, operands.values])
}

/// Adds to a projection its part of a bias that serves all three projections, and splits it into heads.
fn biased_heads(g: &mut Graph, x: Value, bias: Option<Value>, start: usize, heads: usize) -> Result<Value> {
    let [.., width] = g.dims::<3>(x)?;
    let own_part = |bias: Value| {
        g.dims::<1>(bias)?;
        g.narrow(bias, 0, start, width)
    };
    let bias = bias.map(own_part).transpose()?;
    let x = g.add_optional(x, bias)?;
    nn::split_heads(g, x, heads)
}

/// `new` holds the operands without the past.
fn attention_params(g: &Graph, node: &Node, new: Qkv, mask: Option<Value>) -> Result<nn::PaddedAttentionParams> {
    let is_causal = node.flag("unidirectional", false)?;
    let queries = g.ty(new.queries).shape[2];
    let fits = !is_causal || queries <= 1 || queries == g.ty(new.keys).shape[2];
    ensure!(
        fits,
        "hexlift knows it as unidirectional only with a new key for each query"
    );
    Ok(nn::PaddedAttentionParams {
        scale: node.optional_float("scale")?.filter(|&scale| scale != 0.0),
        bias: node.optional(5),
        padding: mask.map(|mask| {
            if g.rank(mask) >= 2 {
                KeyPadding::Flags(mask)
            } else {
                KeyPadding::Bounds(mask)
            }
        }),
        penalty: node.float("mask_filter_value", -10_000.0)?,
        is_causal,
    })
}

fn rotary(g: &mut Graph, node: &Node) -> Result<Value> {
    node.unset("is_packed_batching")?;
    ensure!(
        node.float("scale", 1.0)? == 1.0,
        "hexlift knows it only with a scale of 1"
    );
    let params = rotary_params(node)?;
    let x = node.input(0)?;
    ensure!(g.rank(x) >= 3, "the input {} has no positions", g.ty(x));
    let cos = node.input(2)?;
    if let Some(features) = params.rotated_features {
        let cache = &g.ty(cos).shape;
        ensure!(
            cache.last() == Some(&(features / 2)),
            "its cache {cache:?} does not fit {features} features"
        );
    }
    let mut positions = g.cast(node.input(1)?, DType::Int64)?;
    // A single position stands for the first of a run.
    if g.rank(positions) < 2 {
        let run = g.counting(DType::Int64, g.ty(x).shape[g.rank(x) - 2], 1, 2)?;
        positions = g.add(positions, run)?;
    }
    nn::rotary_embedding(
        g,
        x,
        nn::RotaryTables {
            cos,
            sin: node.input(3)?,
            positions: Some(positions),
        },
        &params,
    )
}
