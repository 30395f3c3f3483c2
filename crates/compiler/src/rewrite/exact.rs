//! The functions that can get a high-precision form, what that costs, and what the NPU computes without it.

use std::{fmt, str::FromStr};

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Softmax, Unary},
};
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

/// A function that has a more exact form than the NPU's own. The cheapest form sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ExactForm {
    /// Keeps `x * sigmoid(x)` out of the layer before it, which would take it from a coarse table. In a layer that
    /// has [`Self::Sigmoid`], it adds nothing.
    Silu,
    /// Computes Sigmoid by way of Tanh.
    Sigmoid,
    /// Computes Gelu by way of Tanh.
    Gelu,
    /// Writes Softmax out.
    Softmax,
}

impl ExactForm {
    /// The forms that together make every function as exact as it can be.
    pub const ALL: [Self; 3] = [Self::Sigmoid, Self::Gelu, Self::Softmax];

    pub(crate) fn replacing(op: &Op) -> Option<Self> {
        match op {
            Op::Unary(Unary::Sigmoid) => Some(Self::Sigmoid),
            Op::Unary(Unary::Gelu | Unary::GeluTanh) => Some(Self::Gelu),
            Op::Softmax(Softmax { log: false, .. }) => Some(Self::Softmax),
            _ => None,
        }
    }

    /// The form that can replace a value, if it has one, and the name of the model's node that stands for its layer.
    pub fn at(g: &Graph, value: Value) -> Option<(Self, &str)> {
        match fusible_silu(g, value) {
            Some(gate) => Some((Self::Silu, &g.origin(gate).name)),
            None => Some((Self::replacing(g.op(value)?)?, &g.origin(value).name)),
        }
    }

    /// Roughly the time that the form adds for each element, relative to the cheapest.
    pub fn cost(self) -> u64 {
        match self {
            Self::Silu => 1,
            Self::Sigmoid => 30,
            Self::Gelu => 90,
            Self::Softmax => 120,
        }
    }

    /// The `result` of a value that has this form, with errors of the size and shape of those that the form removes on
    /// the emulator. They are not the same errors, so they only tell which layers matter.
    pub fn with_kernel_error(self, g: &Graph, value: Value, operands: &[Tensor], result: &Tensor) -> Tensor {
        let position = usize::from(fusible_silu(g, value) == Some(g.operands(value)[0]));
        let input = g.operands(value)[position];
        let is_fused = g.has_one_user(input) && comes_from_weights(g, input);
        let approximate = |(&x, &y): (&f32, &f32)| match self {
            Self::Silu => y + x * sigmoid_table_error(x),
            Self::Sigmoid if is_fused => y + sigmoid_table_error(x),
            Self::Sigmoid => coarse_gate(y),
            Self::Gelu if is_fused => y + gelu_table_error(x),
            Self::Gelu => coarse_gelu(x, y),
            Self::Softmax => coarse_probability(y),
        };
        let inputs = operands[position].floats();
        let results = result.floats();
        Tensor::from_f32(result.shape(), inputs.iter().zip(results.iter()).map(approximate)).cast(result.dtype())
    }
}

/// The Sigmoid of `x * sigmoid(x)`, if Qualcomm's compiler may make that part of the layer that computes `x`.
fn fusible_silu(g: &Graph, value: Value) -> Option<Value> {
    let [left, right] = g.as_binary(value, Binary::Mul)?;
    let is_gated = |&[x, gate]: &[Value; 2]| g.as_unary(gate, Unary::Sigmoid) == Some(x);
    let [x, gate] = [[left, right], [right, left]].into_iter().find(is_gated)?;
    comes_from_weights(g, x).then_some(gate)
}

fn comes_from_weights(g: &Graph, value: Value) -> bool {
    g.op(g.selected_from(value)).is_some_and(Op::has_weights)
}

/// The step of fp16 at 1.
const GATE_STEP: f32 = 1.0 / 1024.0;

/// By itself, Sigmoid is as coarse near 0 as fp16 is at 1.
fn coarse_gate(gate: f32) -> f32 {
    (gate / GATE_STEP).round() * GATE_STEP
}

/// By itself, Gelu has such a gate, which ends one step too high.
fn coarse_gelu(x: f32, gelu: f32) -> f32 {
    match x {
        3.6.. => gelu * (1.0 + GATE_STEP),
        _ if x.is_normal() => x * coarse_gate(gelu / x),
        _ => gelu,
    }
}

/// Softmax is right to 7 of the 23 bits of float32's mantissa.
fn coarse_probability(probability: f32) -> f32 {
    const LOST_BITS: u32 = 16;
    if !probability.is_normal() {
        return probability;
    }
    f32::from_bits((probability.to_bits() + (1 << (LOST_BITS - 1))) >> LOST_BITS << LOST_BITS)
}

/// Inside a layer, Sigmoid swings about the true curve, and then saturates early.
fn sigmoid_table_error(x: f32) -> f32 {
    const SWING: f32 = 0.003;
    let distance = x.abs();
    let error = match distance {
        ..0.8 => -SWING * (4.0 * distance).sin(),
        0.8..5.8 => SWING * (2.0 * distance).cos(),
        _ => (-distance).exp(),
    };
    x.signum() * error
}

/// Inside a layer, Gelu swings about the true curve where that bends.
fn gelu_table_error(x: f32) -> f32 {
    const SWING: f32 = 0.0025;
    if x.abs() < 3.3 {
        SWING * (3.0 * x.abs()).sin()
    } else {
        0.0
    }
}

impl fmt::Display for ExactForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for ExactForm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .chain([Self::Silu])
            .find(|form| form.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("`{}` is not silu, sigmoid, gelu or softmax", text.trim()))
    }
}
