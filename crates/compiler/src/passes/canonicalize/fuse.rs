//! Puts operators back together from the pieces that exporters break them into.
//!
//! Besides being faster, the whole operators keep their squares, cubes and sums out of fp16.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, GroupNorm, Norm, Op, Reduce, Reduction, Softmax, Transpose, Unary},
    pattern::{Product, close, either_order},
};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

/// A multiple of `x * gate(x)`, for the gates of Gelu and HardSwish.
pub(crate) fn fuse_activation(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Product { coefficient, factors } = g.as_product(value);
    let (x, activation, gate_limit) = either_order(factors.try_into().or(Err(NoMatch))?)
        .into_iter()
        .find_map(|[x, gate]| {
            let (activation, limit) = gelu_gate(g, x, gate).or_else(|| hard_swish_gate(g, x, gate))?;
            Some((x, activation, limit))
        })
        .ok_or(NoMatch)?;
    let fused = g.unary(activation, x)?;
    let factor = coefficient * gate_limit;
    Ok(g.scale(fused, if close(factor, 1.0) { 1.0 } else { factor })?)
}

/// The activation, and what its gate tends to for large `x`.
type Gate = Option<(Unary, f64)>;

/// `1 + erf(x / √2)`, or `1 + tanh(√(2/π) (x + 0.044715 x³))`.
fn gelu_gate(g: &Graph, x: Value, gate: Value) -> Gate {
    let sigmoid = g.as_plus(gate, 1.0)?;
    if let Some(argument) = g.as_unary(sigmoid, Unary::Erf) {
        return g
            .as_product(argument)
            .is(FRAC_1_SQRT_2, &[x])
            .then_some((Unary::Gelu, 2.0));
    }
    let argument = g.as_product(g.as_unary(sigmoid, Unary::Tanh)?);
    let is_cubic = match argument.factors[..] {
        [sum] => either_order(g.as_binary(sum, Binary::Add)?)
            .iter()
            .any(|&[a, b]| a == x && g.as_product(b).is(Unary::GELU_CUBIC, &[x; 3])),
        [a, sum] if a == x => g.as_product(g.as_plus(sum, 1.0)?).is(Unary::GELU_CUBIC, &[x; 2]),
        _ => false,
    };
    (is_cubic && close(argument.coefficient, FRAC_2_PI.sqrt())).then_some((Unary::GeluTanh, 2.0))
}

/// `clip(x / 6 + 0.5, 0, 1)`, or `clip(x + 3, 0, 6)`.
fn hard_swish_gate(g: &Graph, x: Value, gate: Value) -> Gate {
    if let Some(line) = g.as_unary(gate, Unary::clip(0.0, 6.0)) {
        return (g.as_plus(line, 3.0)? == x).then_some((Unary::HardSwish, 6.0));
    }
    let scaled = g.as_plus(g.as_unary(gate, Unary::clip(0.0, 1.0))?, 0.5)?;
    g.as_product(scaled)
        .is(1.0 / 6.0, &[x])
        .then_some((Unary::HardSwish, 1.0))
}

/// The operand and the axes, if `value` is this kind of reduction.
fn as_reduction(g: &Graph, value: Value, wanted: Reduction) -> Option<(Value, Vec<usize>)> {
    let Op::Reduce(Reduce { kind, axes }) = g.op(value)? else {
        return None;
    };
    (*kind == wanted).then(|| (g.operands(value)[0], axes.clone()))
}

/// `x`, if `value` is `x - reduction(x)` over these axes.
fn as_shifted(g: &Graph, value: Value, kind: Reduction, axes: &[usize]) -> Option<Value> {
    let [x, shift] = g.as_binary(value, Binary::Sub)?;
    (as_reduction(g, shift, kind)? == (x, axes.to_vec())).then_some(x)
}

/// `d / √(mean(d²) + ε)` is an RMS norm, and a layer norm if `d` is `x - mean(x)`.
pub(crate) fn fuse_norm(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let times_reciprocal = |[d, reciprocal]: [Value; 2]| {
        let [one, root] = g.as_binary(reciprocal, Binary::Div)?;
        (g.uniform(one)? == 1.0).then_some([d, root])
    };
    let quotient = g.as_binary(value, Binary::Div);
    let [d, root] = quotient
        .or_else(|| {
            either_order(g.as_binary(value, Binary::Mul)?)
                .into_iter()
                .find_map(times_reciprocal)
        })
        .ok_or(NoMatch)?;
    let radicand = g.as_unary(root, Unary::Sqrt).ok_or(NoMatch)?;
    let (variance, epsilon) = g.as_with_scalar(radicand, Binary::Add).ok_or(NoMatch)?;
    let (squares, mut axes) = as_reduction(g, variance, Reduction::Mean).ok_or(NoMatch)?;
    if g.as_binary(squares, Binary::Mul).ok_or(NoMatch)? != [d, d] || epsilon < 0.0 {
        return Err(NoMatch);
    }
    let (norm, x) = as_shifted(g, d, Reduction::Mean, &axes).map_or((Norm::Rms, d), |x| (Norm::Layer, x));
    axes.sort_unstable();
    let normalize = |g: &mut Graph, rows| g.normalize(norm, rows, axes[0], epsilon as f32);
    match axes.len() {
        1 => Ok(normalize(g, x)?),
        count if axes[0] + count == g.rank(x) => Ok(g.with_trailing_axes_merged(x, axes[0], normalize)?),
        _ => Err(NoMatch),
    }
}

/// `exp(x) / sum(exp(x))`, with or without the largest element taken out; and the logarithm of a Softmax.
pub(crate) fn fuse_softmax(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    if let Some(inner) = g.as_unary(value, Unary::Log) {
        let (Some(&Op::Softmax(Softmax { axis, log: false })), &[x]) = (g.op(inner), g.operands(inner)) else {
            return Err(NoMatch);
        };
        return Ok(g.apply(Softmax { axis, log: true }, &[x])?);
    }
    let [powers, sum] = g.as_binary(value, Binary::Div).ok_or(NoMatch)?;
    let exponents = g.as_unary(powers, Unary::Exp).ok_or(NoMatch)?;
    let (summed, axes) = as_reduction(g, sum, Reduction::Sum).ok_or(NoMatch)?;
    let x = as_shifted(g, exponents, Reduction::Max, &axes).unwrap_or(exponents);
    require(summed == powers && axes.len() == 1)?;
    Ok(g.apply(
        Softmax {
            axis: axes[0],
            log: false,
        },
        &[x],
    )?)
}

/// PyTorch writes a group norm as an instance norm of the image reshaped to `[batch, groups, rest]`.
pub(crate) fn fuse_group_norm(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let operand_if = |value: Value, is_wanted: fn(&Op) -> bool| is_wanted(g.op(value)?).then(|| g.operands(value)[0]);
    let is_reshape = |op: &Op| matches!(op, Op::Reshape(_));
    let is_transpose = |op: &Op| *op == Transpose(vec![0, 2, 1]).into();
    let norm = operand_if(value, is_reshape)
        .and_then(|moved| operand_if(moved, is_transpose))
        .ok_or(NoMatch)?;
    let (Some(&Op::GroupNorm(GroupNorm { groups, epsilon })), &[rows, ones, zeros]) = (g.op(norm), g.operands(norm))
    else {
        return Err(NoMatch);
    };
    let x = operand_if(rows, is_transpose)
        .and_then(|grouped| operand_if(grouped, is_reshape))
        .ok_or(NoMatch)?;
    let shape = g.shape(x);
    let is_plain = g.uniform(ones) == Some(1.0) && g.uniform(zeros) == Some(0.0) && g.ty(ones).elements() == groups;
    if !is_plain || shape != g.shape(value) || shape.len() < 3 || shape[0] != g.ty(rows).shape[0] {
        return Err(NoMatch);
    }
    let ones = g.filled(g.dtype(x), &shape[1..2], 1.0)?;
    let zeros = g.filled(g.dtype(x), &shape[1..2], 0.0)?;
    Ok(g.with_axis_last(x, 1, |g, image| {
        g.apply(GroupNorm { groups, epsilon }, &[image, ones, zeros])
    })?)
}
