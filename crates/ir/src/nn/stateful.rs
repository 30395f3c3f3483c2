//! The layers of hybrid language models that carry a state of fixed size from call to call.

use super::{
    activation::{Activation, activate},
    heads::{Qkv, grouped_product, merge_heads, scale_queries, split_heads},
};
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Conv, Unary, Window, WindowAxis},
    value::Value,
};

/// The results of a layer that carries a state.
#[derive(Clone, Copy, Debug)]
pub struct StatefulOutputs {
    /// The layer's result.
    pub output: Value,
    /// The state for the next call.
    pub state: Value,
}

/// The operands and options of [`causal_conv`].
#[derive(Clone, Copy, Debug)]
pub struct CausalConvParams {
    /// `[channels, 1, kernel]`.
    pub weights: Value,
    /// `[channels]`.
    pub bias: Option<Value>,
    /// The distance between taps.
    pub dilation: usize,
    /// `[batch, channels, receptive field - 1]`: the positions before the first. The default is zeros.
    pub state: Option<Value>,
    /// What is applied to the result.
    pub activation: Option<Activation>,
}

/// A depthwise convolution of `x[batch, channels, positions]` that sees no later position.
pub fn causal_conv(g: &mut Graph, x: Value, params: &CausalConvParams) -> Result<StatefulOutputs> {
    let [batch, channels, length] = g.dims(x)?;
    let [_, _, kernel] = g.dims(params.weights)?;
    ensure!(kernel > 0 && params.dilation > 0, "its kernel is empty");
    let axis = WindowAxis {
        kernel,
        dilation: params.dilation,
        ..WindowAxis::POINT
    };
    let history = axis.receptive_field() - 1;
    let past = g.or_zeros(params.state, g.dtype(x), &[batch, channels, history])?;
    ensure!(
        g.shape(past) == [batch, channels, history],
        "its past state is {}",
        g.ty(past)
    );
    let whole = g.concat(&[past, x], 2)?;
    let weights = g.swap_axes(params.weights, 0, 2)?;
    let bias = g.or_zeros(params.bias, g.dtype(x), &[channels])?;
    let conv = Conv {
        window: Window(vec![axis]),
        groups: channels,
    };
    let mut output = g.with_axis_last(whole, 1, |g, image| g.apply(conv, &[image, weights, bias]))?;
    if let Some(function) = params.activation {
        output = activate(g, output, function)?;
    }
    Ok(StatefulOutputs {
        output,
        state: g.narrow(whole, 2, length, history)?,
    })
}

/// The options of [`linear_attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearAttentionParams {
    /// The factor of the queries. The default is one over the root of the features of a key.
    pub scale: Option<f32>,
    /// For a gated layer, `[batch, positions, heads × (key features or 1)]`: the logarithm of the state's decay.
    pub log_decay: Option<Value>,
    /// For the delta rule, `[batch, positions, heads or 1]`: the rate at which the state's error is corrected.
    pub update_rate: Option<Value>,
    /// `[batch, heads, key features, value features]`. The default is zeros.
    pub state: Option<Value>,
}

/// Linear attention, unrolled over the positions. The output is `[batch, positions, heads × features]`.
pub fn linear_attention(g: &mut Graph, operands: Qkv, params: &LinearAttentionParams) -> Result<StatefulOutputs> {
    let Qkv { queries, keys, values } = operands;
    let [batch, heads, steps, depth] = g.dims(keys)?;
    let [.., width] = g.dims::<4>(values)?;
    g.dims::<4>(queries)?;
    g.workload.check_steps(steps)?;
    let queries = scale_queries(g, queries, params.scale, depth)?;
    let mut decay = None;
    if let Some(logarithms) = params.log_decay {
        let logarithms = split_heads(g, logarithms, heads)?;
        decay = Some(g.unary(Unary::Exp, logarithms)?);
    }
    let mut rate = None;
    if let Some(rates) = params.update_rate {
        rate = Some(split_heads(g, rates, g.dims::<3>(rates)?[2].max(1))?);
    }

    let shape = [batch, heads, depth, width];
    let past = g.or_zeros(params.state, g.dtype(keys), &shape)?;
    let mut state = g.cast(past, g.dtype(keys))?;
    let mut results = Vec::new();
    for step in 0..steps {
        let before = g.workload.totals;
        let query = g.narrow(queries, 2, step, 1)?;
        let key = g.narrow(keys, 2, step, 1)?;
        let mut value = g.narrow(values, 2, step, 1)?;
        if let Some(decay) = decay {
            let row = g.narrow(decay, 2, step, 1)?;
            let column = g.swap_axes(row, 2, 3)?;
            state = g.mul(state, column)?;
        }
        if let Some(rate) = rate {
            let predicted = g.matmul(key, state)?;
            let rate = g.narrow(rate, 2, step, 1)?;
            let error = g.sub(value, predicted)?;
            value = g.mul(error, rate)?;
        }
        let column = g.swap_axes(key, 2, 3)?;
        let update = g.mul(column, value)?;
        state = g.add(state, update)?;
        ensure!(g.shape(state) == shape, "its state is {}, not {shape:?}", g.ty(state));
        results.push(grouped_product(g, query, state)?);
        g.workload.end_step(before, step, steps - step - 1)?;
    }
    let results = g.concat(&results, 2)?;
    Ok(StatefulOutputs {
        output: merge_heads(g, results)?,
        state: g.cast(state, g.dtype(past))?,
    })
}
