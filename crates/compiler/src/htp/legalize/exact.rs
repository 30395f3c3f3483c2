//! High-precision decompositions of the functions that the NPU only approximates in fp16. Each is made only in
//! the layers that the options name.

use std::f64::consts::FRAC_2_PI;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Op, Reduction, Softmax, Unary},
};
use hexlift_tensor::FP16_MAX;

use crate::rewrite::{Context, ExactForm, Miss::NoMatch, Outcome, require};

/// `sigmoid(2 half)`, by way of Tanh, which the NPU computes to fp16's last bit.
pub(crate) fn gate(g: &mut Graph, half: Value) -> Result<Value> {
    g.unary(Unary::Tanh, half).and_then(|tanh| g.affine(tanh, 0.5, 0.5))
}

/// A Clip that changes no result keeps the compiler from taking SiLU from a layer's coarse table. The product has to
/// read the Clip too, or it is no longer one operator with its Sigmoid.
fn separate_silu(g: &mut Graph, value: Value) -> Result<Value> {
    /// Below this SiLU is 0 in fp16.
    const VANISHED: f32 = -32.0;
    let &[left, right] = g.operands(value) else {
        unreachable!("it is a product");
    };
    let (x, gate) = if g.as_unary(right, Unary::Sigmoid) == Some(left) {
        (left, right)
    } else {
        (right, left)
    };
    let clipped = g.unary(Unary::clip(VANISHED, FP16_MAX as f32), x)?;
    let gate = g.on_behalf_of(gate, |g| g.unary(Unary::Sigmoid, clipped))?;
    g.mul(clipped, gate)
}

/// Makes both forms of a Sigmoid. One that was decomposed is no longer part of a SiLU when its product is reached.
pub(crate) fn exact_sigmoid(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    if let Some((ExactForm::Silu, node)) = ExactForm::at(g, value) {
        require(cx.options.is_exact(ExactForm::Silu, node))?;
        return Ok(separate_silu(g, value)?);
    }
    require(cx.options.is_exact(ExactForm::Sigmoid, &g.origin(value).name))?;
    let x = g.as_unary(value, Unary::Sigmoid).ok_or(NoMatch)?;
    let half = g.scale(x, 0.5)?;
    Ok(gate(g, half)?)
}

pub(crate) fn exact_gelu(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// Beyond this the gate is 0 or 1 in fp16.
    const SATURATED: f32 = 5.0;
    require(cx.options.is_exact(ExactForm::Gelu, &g.origin(value).name))?;
    let (Some(&Op::Unary(function)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    // The coefficients of x, x³ and x⁵. Those for the erf form are a fit, within 0.00003 of Gelu.
    let [linear, cubic, quintic] = match function {
        Unary::Gelu => [0.797_507_884, 0.037_005_646, -0.000_351_516_789],
        Unary::GeluTanh => [FRAC_2_PI.sqrt(), FRAC_2_PI.sqrt() * Unary::GELU_CUBIC, 0.0],
        _ => return Err(NoMatch),
    };
    let clipped = g.unary(Unary::clip(-SATURATED, SATURATED), x)?;
    let square = g.mul(clipped, clipped)?;
    let growth = if quintic == 0.0 {
        g.scalar(x, cubic)
    } else {
        g.affine(square, quintic, cubic)?
    };
    let slope = g.mul(square, growth).and_then(|terms| g.plus(terms, linear))?;
    let gated = g.mul(clipped, slope).and_then(|half| gate(g, half))?;
    Ok(g.mul(x, gated)?)
}

pub(crate) fn exact_softmax(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    require(cx.options.is_exact(ExactForm::Softmax, &g.origin(value).name))?;
    let (Some(&Op::Softmax(Softmax { axis, log: false })), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    Ok(decomposed_softmax(g, x, axis)?)
}

pub(crate) fn decomposed_softmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    /// The terms of a long row are scaled so that their sum stays below this.
    const LARGEST_SUM: usize = 1 << 13;
    let shrink = g.ty(x).shape[axis].div_ceil(LARGEST_SUM).next_power_of_two() as f64;
    let powers = g
        .subtract_max(x, &[axis])
        .and_then(|(shifted, _)| g.unary(Unary::Exp, shifted))?;
    let sum = g
        .scale(powers, shrink.recip())
        .and_then(|terms| g.reduce(Reduction::Sum, terms, &[axis]))?;
    let one = g.scalar(x, 1.0);
    let probabilities = g.div(one, sum).and_then(|reciprocal| g.mul(powers, reciprocal))?;
    g.scale(probabilities, shrink.recip())
}
