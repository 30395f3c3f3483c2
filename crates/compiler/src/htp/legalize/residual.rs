//! Keeps a transformer's running sum within fp16. That of T5 reaches 100,000, and only norms read it.
//!
//! From the first layer with large weights on, the sum is stored at a fraction of its size. Each sum is written as
//! `small * SHRINK`, and the product is left behind when the next sum and the norms have taken `small` itself.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Normalize, Op, Real},
};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

const SHRINK: f64 = 32.0;

/// Most trained layers stay below 2. Weights this large lose nothing by shrinking.
const LARGE_WEIGHT: f32 = 16.0;

fn as_shrunk(g: &Graph, value: Value) -> Option<Value> {
    let (small, factor) = g.as_with_scalar(value, Binary::Mul)?;
    (factor == SHRINK && g.as_binary(small, Binary::Add).is_some()).then_some(small)
}

/// The layer that a term comes from, if the factor can go into its weights and bias.
fn as_layer(g: &Graph, term: Value) -> Option<Value> {
    let layer = if matches!(g.op(term)?, Op::Reshape(_)) {
        g.operands(term)[0]
    } else {
        term
    };
    let is_layer =
        matches!(g.op(layer)?, Op::Linear(_) | Op::Normalize(_)) && g.quant_params(g.operands(layer)[1]).is_none();
    (is_layer && g.has_one_user(layer) && g.has_one_user(term)).then_some(layer)
}

fn shrunk(g: &mut Graph, term: Value) -> Result<Value> {
    let Some(layer) = as_layer(g, term) else {
        return as_shrunk(g, term).map_or_else(|| g.scale(term, SHRINK.recip()), Ok);
    };
    let op = g.op(layer).expect("it is a layer").clone();
    let mut operands = g.operands(layer).to_vec();
    for constant in &mut operands[1..] {
        *constant = g.scale(*constant, SHRINK.recip())?;
    }
    g.apply(op, &operands)
        .and_then(|small| g.reshape(small, &g.shape(term)))
}

pub(crate) fn shrink_residual(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let terms = g.as_binary(value, Binary::Add).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    let weights = |term: Value| g.tensor(g.operands(as_layer(g, term)?)[1]);
    let is_large = |term: Value| weights(term).is_some_and(|tensor| tensor.largest_magnitude() >= LARGE_WEIGHT);
    if !terms
        .into_iter()
        .any(|term| as_shrunk(g, term).is_some() || is_large(term))
    {
        return Err(NoMatch);
    }
    let a = shrunk(g, terms[0])?;
    let b = shrunk(g, terms[1])?;
    let small = g.add(a, b)?;
    Ok(g.scale(small, SHRINK)?)
}

pub(crate) fn normalize_shrunk(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Normalize(norm)), &[x, scale, bias]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let small = as_shrunk(g, x).ok_or(NoMatch)?;
    let epsilon = Real(norm.epsilon.0 / (SHRINK * SHRINK) as f32);
    Ok(g.apply(Normalize { epsilon, ..norm }, &[small, scale, bias])?)
}
