//! Slower forms of the functions that the NPU only approximates in fp16.

use std::{f64::consts::FRAC_2_PI, fmt, str::FromStr};

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Op, Reduction, Softmax, Unary},
};
use serde::{Deserialize, Serialize};

use super::Rule;
use crate::rewrite::Context;

/// A function that has a more exact form than the NPU's own. The cheapest form sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub enum ExactForm {
    Sigmoid,
    Gelu,
    Softmax,
}

/// In the order of [`ExactForm`].
pub(super) const RULES: &[Rule] =
    &[("exact-sigmoid", exact_sigmoid), ("exact-gelu", exact_gelu), ("exact-softmax", exact_softmax)];

impl ExactForm {
    /// Every form.
    pub const ALL: [Self; 3] = [Self::Sigmoid, Self::Gelu, Self::Softmax];

    pub(crate) fn replacing(op: &Op) -> Option<Self> {
        match op {
            Op::Unary(Unary::Sigmoid) => Some(Self::Sigmoid),
            Op::Unary(Unary::Gelu | Unary::GeluTanh) => Some(Self::Gelu),
            Op::Softmax(_) => Some(Self::Softmax),
            _ => None,
        }
    }

    pub(super) fn rule(self) -> Rule {
        RULES[self as usize]
    }
}

impl fmt::Display for ExactForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for ExactForm {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("`{}` is not sigmoid, gelu or softmax", text.trim()))
    }
}

/// `sigmoid(2 half)`, by way of Tanh, which the NPU computes to fp16's last bit.
fn gate(g: &mut Graph, half: Value) -> Result<Value> {
    g.unary(Unary::Tanh, half).and_then(|tanh| g.line(tanh, 0.5, 0.5))
}

fn exact_sigmoid(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let x = g.as_unary(value, Unary::Sigmoid)?;
    g.scale(x, 0.5).and_then(|half| gate(g, half)).ok()
}

fn exact_gelu(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    /// Beyond this the gate is 0 or 1 in fp16.
    const REACH: f32 = 5.0;
    let (&Op::Unary(function), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    // Of x, x³ and x⁵. Those for the erf form are a fit, within 0.00003 of Gelu.
    let [linear, cubic, quintic] = match function {
        Unary::Gelu => [0.797_507_884, 0.037_005_646, -0.000_351_516_789],
        Unary::GeluTanh => [FRAC_2_PI.sqrt(), FRAC_2_PI.sqrt() * Unary::GELU_CUBIC, 0.0],
        _ => return None,
    };
    let mut spelled = || {
        let held = g.unary(Unary::clip(-REACH, REACH), x)?;
        let square = g.mul(held, held)?;
        let growth = if quintic == 0.0 { g.scalar(x, cubic) } else { g.line(square, quintic, cubic)? };
        let slope = g.mul(square, growth).and_then(|it| g.plus(it, linear))?;
        let share = g.mul(held, slope).and_then(|half| gate(g, half))?;
        g.mul(x, share)
    };
    spelled().ok()
}

fn exact_softmax(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let (&Op::Softmax(Softmax { axis, log: false }), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    spelled_softmax(g, x, axis).ok()
}

pub(super) fn spelled_softmax(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    /// The terms of a long row are scaled so that their sum stays below this.
    const LARGEST_SUM: usize = 1 << 13;
    let shrink = g.ty(x).shape[axis].div_ceil(LARGEST_SUM).next_power_of_two() as f64;
    let powers = g.less_largest(x, &[axis]).and_then(|(shifted, _)| g.unary(Unary::Exp, shifted))?;
    let sum = g.scale(powers, shrink.recip()).and_then(|terms| g.reduce(Reduction::Sum, terms, &[axis]))?;
    let one = g.scalar(x, 1.0);
    let shares = g.div(one, sum).and_then(|share| g.mul(powers, share))?;
    g.scale(shares, shrink.recip())
}
