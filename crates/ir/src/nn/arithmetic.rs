//! Elementwise arithmetic that takes more than one core operator.

use hexlift_tensor::{DType, Tensor};

use crate::{
    ensure,
    error::{NodeError, Result},
    graph::Graph,
    ops::{Binary, Unary},
    value::Value,
};

/// Flips every bit of each integer.
pub fn bitwise_not(g: &mut Graph, x: Value) -> Result<Value> {
    let all_ones = g.constant(Tensor::from_integers(g.dtype(x), &[], [-1]));
    g.sub(all_ones, x)
}

/// The elementwise mean of several tensors, which broadcast together.
pub fn mean_of(g: &mut Graph, terms: &[Value]) -> Result<Value> {
    ensure!(!terms.is_empty(), "it has nothing to average");
    let sum = g.combine(Binary::Add, terms)?;
    g.with_scalar(Binary::Div, sum, terms.len() as f64)
}

/// `1 / x`.
pub fn reciprocal(g: &mut Graph, x: Value) -> Result<Value> {
    let one = g.scalar(x, 1.0);
    g.div(one, x)
}

/// A power with the element type of the base. The exponent may have another.
pub fn pow(g: &mut Graph, base: Value, exponent: Value) -> Result<Value> {
    let dtype = g.dtype(base);
    let has_whole_numbers = |tensor: &Tensor| tensor.without_repeats().to_f64().iter().all(|x| x.fract() == 0.0);
    let is_whole = g.dtype(exponent).is_integer() || g.tensor(exponent).is_some_and(has_whole_numbers);
    if dtype.is_integer() && !is_whole && g.tensor(base).and(g.tensor(exponent)).is_none() {
        return Err(NodeError::unsupported(
            "in fp16 a fractional power of an integer can be cut to the wrong one",
            "Cast it to float first.",
        ));
    }
    let common = if dtype.is_integer() && !is_whole {
        DType::Float64
    } else {
        dtype
    };
    let base = g.cast(base, common)?;
    let exponent = g.cast(exponent, common)?;
    let power = g.binary(Binary::Pow, base, exponent)?;
    g.cast(power, dtype)
}

/// The constant `start`, `start + step` and so on, up to but without `limit`.
pub fn range(g: &mut Graph, dtype: DType, start: f64, limit: f64, step: f64) -> Result<Value> {
    let length = ((limit - start) / step).ceil();
    ensure!(
        length < f64::INFINITY,
        "it never gets from {start} to {limit} in steps of {step}"
    );
    g.table(dtype, &[length as usize], |index| start + index as f64 * step)
}

/// `a / b`, rounded down, of floats or integers.
pub fn floor_divide(g: &mut Graph, a: Value, b: Value) -> Result<Value> {
    if g.dtype(a).is_float() {
        let quotient = g.div(a, b)?;
        return g.unary(Unary::Floor, quotient);
    }
    let rest = g.binary(Binary::Mod, a, b)?;
    let multiple = g.sub(a, rest)?;
    g.div(multiple, b)
}
