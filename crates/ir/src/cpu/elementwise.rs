//! Kernels for the common functions of elements and of rows.

use std::{f32::consts::LOG2_E, f64::consts::FRAC_1_SQRT_2, sync::LazyLock};

use hexlift_tensor::{Range, Tensor};

use crate::ops::{Binary, Norm, Normalize, Softmax, Unary};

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
        Unary::Clip(low, high) => each(x, |x| {
            if x < low.0 {
                low.0
            } else if x > high.0 {
                high.0
            } else {
                x
            }
        }),
        Unary::Gelu => gelu(x),
        Unary::Sigmoid => each(x, |x| 1.0 / (1.0 + (-x).exp())),
        _ => return None,
    })
}

pub(super) fn softmax(op: Softmax, x: &Tensor) -> Option<Vec<f32>> {
    if op.log || op.axis + 1 != x.shape().len() {
        return None;
    }
    let width = x.shape()[op.axis];
    let mut values = x.floats().to_vec();
    for row in values.chunks_mut(width) {
        let largest = Range::of(row).high;
        row.iter_mut().for_each(|x| *x = decay(*x - largest));
        let inverse_sum = sum_of(row, |x| x).recip() as f32;
        row.iter_mut().for_each(|x| *x *= inverse_sum);
    }
    Some(values)
}

/// The exponential of a number that is not positive, to about 7 digits. Unlike `exp`, it vectorizes.
fn decay(x: f32) -> f32 {
    /// Below this the powers are taken for zero. They lead to subnormal numbers, which are slow in every operator.
    const VANISHES: f32 = -60.0;
    /// Adding this rounds to an integer, and leaves that in the low bits.
    const NO_FRACTION: f32 = 12_582_912.0;
    /// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * LOG2_E + NO_FRACTION;
    let doublings = shifted - NO_FRACTION;
    let rest = x - doublings * LN_2[0] - doublings * LN_2[1];
    let higher_terms = 1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0 + rest * (1.0 / 720.0)));
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * higher_terms));
    let power = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < VANISHES { 0.0 } else { power }
}

/// The sum of a function of some numbers, in float64. Separate lanes let it vectorize.
fn sum_of(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    const LANES: usize = 8;
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for block in blocks {
        for lane in 0..LANES {
            sums[lane] += term(block[lane].into());
        }
    }
    sums.iter().sum::<f64>() + rest.iter().map(|&x| term(x.into())).sum::<f64>()
}

/// Interpolating the normal distribution is several times faster than `erf`, and within 0.000001 of it.
fn gelu(x: &Tensor) -> Vec<f32> {
    const LIMIT: f32 = 8.0;
    const POINTS_PER_UNIT: f32 = 256.0;
    const LAST: usize = (2.0 * LIMIT * POINTS_PER_UNIT) as usize;
    static CDF: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let points = (0..LAST + 2).map(|step| f64::from(step as f32 / POINTS_PER_UNIT - LIMIT));
        points
            .map(|x| (0.5 + 0.5 * libm::erf(x * FRAC_1_SQRT_2)) as f32)
            .collect()
    });
    let cdf = &CDF[..LAST + 2];
    let gate = |x: f32| {
        let place = (x.clamp(-LIMIT, LIMIT) + LIMIT) * POINTS_PER_UNIT;
        let step = (place as u16 as usize).min(LAST);
        cdf[step] + (cdf[step + 1] - cdf[step]) * (place - step as u16 as f32)
    };
    x.floats().iter().map(|&x| x * gate(x)).collect()
}

pub(super) fn normalize(op: Normalize, operands: &[Tensor]) -> Option<Vec<f32>> {
    if op.axis + 1 != operands[0].shape().len() {
        return None;
    }
    let width = operands[0].shape()[op.axis];
    let mut values = operands[0].floats().to_vec();
    let scale = operands[1].floats();
    let bias = operands[2].floats();
    for row in values.chunks_mut(width) {
        let centre = if op.norm == Norm::Layer {
            sum_of(row, |x| x) / width as f64
        } else {
            0.0
        };
        let variance = sum_of(row, |x| (x - centre) * (x - centre)) / width as f64;
        let factor = (variance + f64::from(op.epsilon.0)).sqrt().recip() as f32;
        for (x, (scale, bias)) in row.iter_mut().zip(scale.iter().zip(bias.iter())) {
            *x = (*x - centre as f32) * factor * scale + bias;
        }
    }
    Some(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_has_seven_digits_and_keeps_nan() {
        for step in 0..6000 {
            let x = step as f32 * -0.01;
            assert!((f64::from(decay(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
        assert_eq!(
            [0.0, -61.0, f32::MIN, f32::NEG_INFINITY].map(decay),
            [1.0, 0.0, 0.0, 0.0]
        );
        assert!(decay(f32::NAN).is_nan());
    }
}
