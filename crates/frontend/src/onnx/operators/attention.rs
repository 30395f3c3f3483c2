//! ONNX's own attention and its position encoding.

use hexlift_ir::{Graph, Result, Value, ensure, nn};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("Attention", Many(attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
];

fn attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // The NPU chooses the precision inside a Softmax itself.
    node.ignore("softmax_precision");
    let window = |name: &str| {
        node.int(name)
            .map(|size| size.and_then(|size| usize::try_from(size).ok()))
    };
    let params = nn::AttentionParams {
        scale: node.optional_float("scale")?,
        softcap: node.optional_float("softcap")?.filter(|&cap| cap > 0.0),
        mask: node.optional(3),
        past_keys: node.optional(4),
        past_values: node.optional(5),
        key_lengths: node.optional(6),
        is_causal: node.flag("is_causal", false)?,
        left_window: window("left_window_size")?,
        right_window: window("right_window_size")?,
    };
    let stage = node.size("qk_matmul_output_mode", 0, 0)?;
    ensure!(stage < 4, "its qk_matmul_output_mode is {stage}");

    let is_merged = g.rank(node.input(0)?) == 3;
    let mut by_heads = |index: usize, heads: &str| {
        if is_merged {
            return nn::split_heads(g, node.input(index)?, node.count(heads)?);
        }
        // The shape already gives the number of heads.
        node.ignore(heads);
        node.input(index)
    };
    let operands = nn::Qkv {
        queries: by_heads(0, "q_num_heads")?,
        keys: by_heads(1, "kv_num_heads")?,
        values: by_heads(2, "kv_num_heads")?,
    };
    let results = nn::attention(g, operands, &params)?;
    let output = if is_merged {
        nn::merge_heads(g, results.output)?
    } else {
        results.output
    };
    let stages = [
        results.scores,
        results.capped_scores,
        results.masked_scores,
        results.probabilities,
    ];
    Ok(vec![output, results.keys, results.values, stages[stage]])
}

fn rotary_embedding(g: &mut Graph, node: &Node) -> Result<Value> {
    let tables = nn::RotaryTables {
        cos: node.input(1)?,
        sin: node.input(2)?,
        positions: node.optional(3),
    };
    nn::rotary_embedding(g, node.input(0)?, tables, &rotary_params(node)?)
}

pub(super) fn rotary_params(node: &Node) -> Result<nn::RotaryParams> {
    Ok(nn::RotaryParams {
        rotated_features: node.size_unless_zero("rotary_embedding_dim")?,
        heads: node.size_unless_zero("num_heads")?,
        is_interleaved: node.flag("interleaved", false)?,
        index_mode: node.index_mode,
    })
}
