//! The layers of hybrid language models that carry a state of fixed size from call to call.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, Activation},
};

use super::{Family, Import::Many};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("CausalConvWithState", Many(causal_conv)),
    ("LinearAttention", Many(linear_attention)),
];

fn causal_conv(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let silu = Some(Activation::Swish(1.0));
    let params = nn::CausalConvParams {
        weights: node.input(1)?,
        bias: node.optional(2),
        dilation: node.size("dilation", 1, 1)?,
        state: node.optional(3),
        activation: node.choice("activation", &[("none", None), ("silu", silu), ("swish", silu)])?,
    };
    let results = nn::causal_conv(g, node.input(0)?, &params)?;
    Ok(vec![results.output, results.state])
}

#[derive(Clone, Copy)]
struct UpdateRule {
    is_gated: bool,
    is_delta: bool,
}

fn linear_attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // It only tunes a parallel implementation.
    node.ignore("chunk_size");
    let rules = [
        (
            "gated_delta",
            UpdateRule {
                is_gated: true,
                is_delta: true,
            },
        ),
        (
            "linear",
            UpdateRule {
                is_gated: false,
                is_delta: false,
            },
        ),
        (
            "gated",
            UpdateRule {
                is_gated: true,
                is_delta: false,
            },
        ),
        (
            "delta",
            UpdateRule {
                is_gated: false,
                is_delta: true,
            },
        ),
    ];
    let rule = node.choice("update_rule", &rules)?;
    let params = nn::LinearAttentionParams {
        scale: node.optional_float("scale")?.filter(|&scale| scale != 0.0),
        log_decay: if rule.is_gated { Some(node.input(4)?) } else { None },
        update_rate: if rule.is_delta { Some(node.input(5)?) } else { None },
        state: node.optional(3),
    };
    let heads = node.count("kv_num_heads")?;
    let operands = nn::Qkv {
        queries: nn::split_heads(g, node.input(0)?, node.count("q_num_heads")?)?,
        keys: nn::split_heads(g, node.input(1)?, heads)?,
        values: nn::split_heads(g, node.input(2)?, heads)?,
    };
    let results = nn::linear_attention(g, operands, &params)?;
    Ok(vec![results.output, results.state])
}
