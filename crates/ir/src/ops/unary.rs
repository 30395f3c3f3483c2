//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use hexlift_tensor::{DType, FP16_MAX, Tensor, TensorType};

use super::{Operation, Real};
use crate::{ensure, error::Result};

/// A function of one element. All but `Abs`, `Neg`, `Not` and `Sign` take only floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// The magnitude.
    Abs,
    /// The arctangent.
    Atan,
    /// Rounds up.
    Ceil,
    /// Between a lower and an upper bound, either of which may be infinite.
    Clip(Real, Real),
    /// The cosine.
    Cos,
    /// `x`, or where it is negative this `alpha` times `exp(x) - 1`.
    Elu(Real),
    /// The error function.
    Erf,
    /// The exponential function.
    Exp,
    /// Rounds down.
    Floor,
    /// GELU in its exact form, by the error function.
    Gelu,
    /// GELU as it is approximated by tanh.
    GeluTanh,
    /// `x * clip(x / 6 + 1 / 2, 0, 1)`.
    HardSwish,
    /// Whether it is NaN, as a boolean.
    IsNan,
    /// The natural logarithm.
    Log,
    /// `-x`.
    Neg,
    /// The opposite of a boolean.
    Not,
    /// To the nearest integer, halves to the even one.
    Round,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// -1, 0 or 1.
    Sign,
    /// The sine.
    Sin,
    /// `log(1 + exp(x))`.
    Softplus,
    /// The square root.
    Sqrt,
    /// The hyperbolic tangent.
    Tanh,
}

impl Unary {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::clip(0.0, f32::INFINITY);
    /// Changes nothing in fp16, and keeps Qualcomm's compiler from joining its neighbours. No model has these bounds.
    pub const BARRIER: Self = Self::clip(-FP16_MAX as f32 - 1.0, FP16_MAX as f32 + 1.0);
    /// The weight of the cube in Gelu's tanh form.
    pub const GELU_CUBIC: f64 = 0.044715;

    /// A [`Self::Clip`] with these bounds.
    pub const fn clip(low: f32, high: f32) -> Self {
        Self::Clip(Real(low), Real(high))
    }

    /// The result for one number. A boolean is 0 or 1.
    pub fn compute(self, x: f64) -> f64 {
        match self {
            Self::Abs => x.abs(),
            Self::Atan => x.atan(),
            Self::Ceil => x.ceil(),
            Self::Clip(..) if x.is_nan() => x,
            Self::Clip(low, high) => x.max(low.0.into()).min(high.0.into()),
            Self::Cos => x.cos(),
            Self::Elu(alpha) if x < 0.0 => f64::from(alpha.0) * x.exp_m1(),
            Self::Elu(_) => x,
            Self::Erf => libm::erf(x),
            Self::Exp => x.exp(),
            Self::Floor => x.floor(),
            Self::Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Self::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + Self::GELU_CUBIC * x.powi(3))).tanh()),
            Self::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
            Self::IsNan => x.is_nan().into(),
            Self::Log => x.ln(),
            Self::Neg => -x,
            Self::Not => (x == 0.0).into(),
            Self::Round => x.round_ties_even(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Sin => x.sin(),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Sqrt => x.sqrt(),
            Self::Tanh => x.tanh(),
        }
    }
}

impl Operation for Unary {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let x = inputs[0];
        let fits = match self {
            Self::Not => x.dtype == DType::Bool,
            Self::Abs | Self::Neg | Self::Sign => x.dtype != DType::Bool,
            _ => x.dtype.is_float(),
        };
        ensure!(fits, "it is not defined for {}", x.dtype);
        Ok(TensorType::new(
            if *self == Self::IsNan { DType::Bool } else { x.dtype },
            x.shape.clone(),
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let exact: fn(i64) -> i64 = match self {
            Self::Abs if output.dtype.is_integer() => i64::wrapping_abs,
            Self::Neg if output.dtype.is_integer() => i64::wrapping_neg,
            _ => return Ok(inputs[0].map(|x| self.compute(x)).cast(output.dtype)),
        };
        Ok(Tensor::from_integers(
            output.dtype,
            &output.shape,
            inputs[0].to_i64().into_iter().map(exact),
        ))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}
