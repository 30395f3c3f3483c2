//! Kernels for the common functions of elements and of rows.

use std::f32::consts::FRAC_1_SQRT_2;

use hexlift_tensor::Tensor;

use crate::{
    encoding::Range,
    ops::{Binary, Softmax, Unary},
};

pub(super) fn binary(op: Binary, operands: &[Tensor], shape: &[usize]) -> Option<Vec<f32>> {
    fn each(operands: &[Tensor], shape: &[usize], function: impl Fn(f32, f32) -> f32) -> Vec<f32> {
        let [a, b] = [0, 1].map(|index| operands[index].broadcast(shape).floats());
        a.iter().zip(b.iter()).map(|(&a, &b)| function(a, b)).collect()
    }
    Some(match op {
        Binary::Add => each(operands, shape, |a, b| a + b),
        Binary::Div => each(operands, shape, |a, b| a / b),
        Binary::Mul => each(operands, shape, |a, b| a * b),
        Binary::PRelu => each(operands, shape, |a, b| if a < 0.0 { a * b } else { a }),
        Binary::Sub => each(operands, shape, |a, b| a - b),
        _ => return None,
    })
}

pub(super) fn unary(op: Unary, x: &Tensor) -> Option<Vec<f32>> {
    fn each(x: &Tensor, function: impl Fn(f32) -> f32) -> Vec<f32> {
        x.floats().iter().map(|&x| function(x)).collect()
    }
    Some(match op {
        Unary::Clip(low, high) => each(x, |x| if x < low.0 { low.0 } else if x > high.0 { high.0 } else { x }),
        Unary::Gelu => each(x, |x| 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))),
        Unary::Sigmoid => each(x, |x| 1.0 / (1.0 + (-x).exp())),
        _ => return None,
    })
}

pub(super) fn softmax(op: Softmax, x: &Tensor) -> Option<Vec<f32>> {
    /// Below this the powers are subnormal, which is slow in every operator that follows.
    const VANISHES: f32 = -60.0;
    let width = *x.shape().last().filter(|_| !op.log && op.axis + 1 == x.shape().len())?;
    let mut values = x.floats().to_vec();
    for row in values.chunks_mut(width) {
        let largest = Range::of(row).high;
        row.iter_mut().for_each(|x| *x = if *x - largest < VANISHES { 0.0 } else { (*x - largest).exp() });
        let share = row.iter().sum::<f32>().recip();
        row.iter_mut().for_each(|x| *x *= share);
    }
    Some(values)
}
