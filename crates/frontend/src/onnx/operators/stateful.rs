//! The layers of hybrid language models that carry a state of fixed size from call to call.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Conv, Unary, Window, WindowAxis},
};

use super::{
    Family,
    Import::Many,
    heads::{grouped_product, merge_heads, split_heads},
    recurrent::check_steps,
};
use crate::onnx::node::{Node, size};

pub(super) const OPERATORS: Family =
    &[("CausalConvWithState", Many(causal_conv)), ("LinearAttention", Many(linear_attention))];

fn causal_conv(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let (x, weights, dilation) =
        (node.input(0)?, node.input(1)?, size("dilation", node.int("dilation")?.unwrap_or(1), 1)?);
    let ([batch, channels, length], [_, _, kernel], dtype) = (g.dims(x)?, g.dims(weights)?, g.dtype(x));
    ensure!(kernel > 0, "its kernel is empty");
    let axis = WindowAxis { kernel, dilation, ..WindowAxis::POINT };
    let past =
        node.optional(3).map_or_else(|| g.filled(dtype, &[batch, channels, axis.receptive_field() - 1], 0.0), Ok)?;
    ensure!(g.shape(past) == [batch, channels, axis.receptive_field() - 1], "its past state is {}", g.ty(past));
    let (whole, weights) = (g.concat(&[past, x], 2)?, g.swap_axes(weights, 0, 2)?);
    let bias = node.optional(2).map_or_else(|| g.filled(dtype, &[channels], 0.0), Ok)?;
    let conv = Conv { window: Window(vec![axis]), groups: channels };
    let mut y = g.with_axis_last(whole, 1, |g, image| g.apply(conv, &[image, weights, bias]))?;
    if node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        y = g.swish(y, 1.0)?;
    }
    Ok(vec![y, g.narrow(whole, 2, length, axis.receptive_field() - 1)?])
}

/// Unrolled over the positions. The state is a matrix of `[key features, value features]` for each head.
fn linear_attention(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // It only tunes a parallel implementation.
    node.ignore("chunk_size");
    let rules =
        [("gated_delta", [true, true]), ("linear", [false, false]), ("gated", [true, false]), ("delta", [false, true])];
    let ([decays, corrects], heads) = (node.choice("update_rule", &rules)?, node.count("kv_num_heads")?);
    let queries = split_heads(g, node.input(0)?, node.count("q_num_heads")?)?;
    let (keys, values) = (split_heads(g, node.input(1)?, heads)?, split_heads(g, node.input(2)?, heads)?);
    let ([batch, _, steps, depth], [.., width]) = (g.dims(keys)?, g.dims::<4>(values)?);
    check_steps(g, steps)?;
    let scale = Some(node.float("scale", 0.0)?).filter(|&scale| scale != 0.0);
    let queries = g.scale(queries, scale.map_or((depth as f64).sqrt().recip(), f64::from))?;
    let decay =
        decays.then(|| split_heads(g, node.input(4)?, heads).and_then(|it| g.unary(Unary::Exp, it))).transpose()?;
    let rate = corrects.then(|| split_heads(g, node.input(5)?, g.dims::<3>(node.input(5)?)?[2].max(1))).transpose()?;

    let shape = [batch, heads, depth, width];
    let past = node.optional(3).map_or_else(|| g.filled(g.dtype(keys), &shape, 0.0), Ok)?;
    let (mut state, mut results) = (g.cast(past, g.dtype(keys))?, Vec::new());
    for step in 0..steps {
        let before = g.workload.totals;
        let (query, key) = (g.narrow(queries, 2, step, 1)?, g.narrow(keys, 2, step, 1)?);
        let mut value = g.narrow(values, 2, step, 1)?;
        if let Some(decay) = decay {
            let column = g.narrow(decay, 2, step, 1).and_then(|row| g.swap_axes(row, 2, 3))?;
            state = g.mul(state, column)?;
        }
        if let Some(rate) = rate {
            let (known, rate) = (g.matmul(key, state)?, g.narrow(rate, 2, step, 1)?);
            value = g.sub(value, known).and_then(|news| g.mul(news, rate))?;
        }
        let update = g.swap_axes(key, 2, 3).and_then(|column| g.mul(column, value))?;
        state = g.add(state, update)?;
        ensure!(g.shape(state) == shape, "its state is {}, not {shape:?}", g.ty(state));
        results.push(grouped_product(g, query, state)?);
        g.workload.end_step(before, step, steps - step - 1)?;
    }
    let results = g.concat(&results, 2)?;
    Ok(vec![merge_heads(g, results)?, g.cast(state, g.dtype(past))?])
}
