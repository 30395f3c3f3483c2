//! ONNX's own attention and its position encoding.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Binary, Gather, Margin, PadMode, Real, Unary},
};
use hexlift_tensor::DType;

use super::{
    Family,
    Import::{Many, One},
    heads::{self, after_past, merge_heads, split_heads},
    indexing::from_start,
};
use crate::onnx::node::{Node, size};

pub(super) const OPERATORS: Family = &[
    ("Attention", Many(attention)),
    ("RotaryEmbedding", One(|g, n| rotary_embedding(g, n, [n.input(1)?, n.input(2)?], n.optional(3)))),
];

fn attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // The NPU chooses the precision inside a Softmax itself.
    node.ignore("softmax_precision");
    let is_merged = g.rank(node.input(0)?) == 3;
    let mut by_heads = |index: usize, count: &str| match is_merged {
        true => split_heads(g, node.input(index)?, node.count(count)?),
        false => node.int(count).and(node.input(index)),
    };
    let (queries, keys, values) =
        (by_heads(0, "q_num_heads")?, by_heads(1, "kv_num_heads")?, by_heads(2, "kv_num_heads")?);
    let (keys, values) = (after_past(g, node.optional(4), keys)?, after_past(g, node.optional(5), values)?);

    let product = heads::scores(g, queries, keys, node.optional_float("scale")?)?;
    let capped = match f64::from(node.float("softcap", 0.0)?) {
        ..=0.0 => product,
        cap => g.scale(product, cap.recip()).and_then(|x| g.unary(Unary::Tanh, x)).and_then(|x| g.scale(x, cap))?,
    };
    let scores = with_masks(g, node, capped)?;
    let shares = heads::shares(g, scores)?;
    let mixed = heads::grouped_product(g, shares, values)?;

    let stage = size("qk_matmul_output_mode", node.int("qk_matmul_output_mode")?.unwrap_or(0), 0)?;
    ensure!(stage < 4, "its qk_matmul_output_mode is {stage}");
    let shown = [product, capped, scores, shares][stage];
    Ok(vec![if is_merged { merge_heads(g, mixed)? } else { mixed }, keys, values, shown])
}

fn with_masks(g: &mut Graph, node: &Node, scores: Value) -> Result<Value> {
    let ([_, _, queries, keys], mut conditions, mut bias) = (g.dims(scores)?, Vec::new(), None);
    if let Some(mask) = node.optional(3) {
        let (mask, is_flags) = (g.unsqueeze_to(mask, 4)?, g.dtype(mask) == DType::Bool);
        // A mask that is too short hides the remaining keys.
        let rest = Margin { axis: 3, before: 0, after: keys.saturating_sub(g.ty(mask).shape[3]) };
        let mask = g.pad(mask, [rest], PadMode::Constant(Real(if is_flags { 0.0 } else { f32::NEG_INFINITY })))?;
        if is_flags { conditions.push(mask) } else { bias = Some(g.cast(mask, g.dtype(scores))?) }
    }
    let mut offset = g.indices(&[], [node.optional(4).map_or(0, |past| g.ty(past).shape[2])]);
    if let Some(lengths) = node.optional(6) {
        ensure!(node.optional(4).is_none(), "it has both a past and nonpad_kv_seqlen");
        let (lengths, positions) = (heads::per_sample(g, lengths)?, g.counting(DType::Int64, keys, 3, 4)?);
        conditions.push(g.binary(Binary::Less, positions, lengths)?);
        offset = g.plus(lengths, -(queries as f64))?;
    }
    let window = |name: &str| Ok(node.int(name)?.filter(|&size| size >= 0).map(|size| size.min(keys as i64) as f64));
    let limits = [
        (Binary::LessOrEqual, node.flag("is_causal", false)?.then_some(0.0)),
        (Binary::LessOrEqual, window("right_window_size")?),
        (Binary::GreaterOrEqual, window("left_window_size")?.map(|size| -size)),
    ];
    for (comparison, limit) in limits.into_iter().filter_map(|(comparison, limit)| Some((comparison, limit?))) {
        let distances = heads::key_distances(g, scores, offset)?;
        conditions.push(g.with_scalar(comparison, distances, limit)?);
    }
    let scores = heads::biased(g, scores, bias)?;
    heads::masked(g, scores, &conditions, f64::NEG_INFINITY)
}

/// Without `positions`, the caches already have a row for each position of each sample.
pub(super) fn rotary_embedding(
    g: &mut Graph,
    node: &Node,
    mut caches: [Value; 2],
    positions: Option<Value>,
) -> Result<Value> {
    let (x, turned) = (node.input(0)?, size("size", node.int("rotary_embedding_dim")?.unwrap_or(0), 0)?);
    let heads = size("number of heads", node.int("num_heads")?.unwrap_or(0), 0)?;
    for cache in &mut caches {
        if let Some(positions) = positions {
            let rows = from_start(g, positions, g.dims::<2>(*cache)?[0])?;
            *cache = g.apply(Gather { axis: 0 }, &[*cache, rows])?;
        }
        let [.., half] = g.dims::<3>(*cache)?;
        *cache = g.narrow(*cache, 2, 0, if turned > 0 { turned / 2 } else { half })?;
    }
    let (is_merged, cached) = (g.rank(x) == 3, 2 * g.ty(caches[0]).shape[2]);
    let split = match heads {
        _ if !is_merged => x,
        0 => split_heads(g, x, (g.ty(x).shape[2] / cached.max(1)).max(1))?,
        heads => split_heads(g, x, heads)?,
    };
    let [.., features] = g.dims::<4>(split)?;
    ensure!(turned > 0 || cached == features, "its caches are for {cached} features, and a head has {features}");
    let rotated = heads::rotate(g, split, caches, node.flag("interleaved", false)?)?;
    if is_merged { merge_heads(g, rotated) } else { Ok(rotated) }
}
