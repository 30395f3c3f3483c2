//! Seeded inputs that are valid for a model.

use hexlift_compiler::{InputRole, Port, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{DType, NamedTensors, Tensor};

/// The same model always gets the same inputs.
pub(super) fn inputs(program: &Program) -> NamedTensors {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let generate = |(Port { name, ty }, role): (Port, InputRole)| {
        // Masks mark the last quarter of each row as padding, so that both kinds of position are tested.
        let row = ty.shape.last().map_or(1, |&size| size.max(1));
        let is_kept = |index: usize| index % row < row - row / 4;
        let largest = ty.dtype.integer_range().map_or(i64::MAX, |range| *range.end());
        let value = |index: usize| match role {
            InputRole::Index { count } => rng.random_range(0..=largest.min(count as i64 - 1).max(0)) as f64,
            InputRole::KeepMask => is_kept(index).into(),
            InputRole::AdditiveMask if is_kept(index) => 0.0,
            InputRole::AdditiveMask => -10_000.0,
            InputRole::Positive if ty.dtype.is_float() => rng.random_range(0.25..2.0),
            _ if ty.dtype.is_float() => normal(&mut rng),
            _ if matches!(ty.dtype, DType::Bool | DType::Uint8) => rng.random_range(0..=largest) as f64,
            // Small counts are valid as nearly anything: a length, a position, a divisor.
            _ => rng.random_range(1..=4).into(),
        };
        (name, Tensor::from_reals(ty.dtype, &ty.shape, (0..ty.elements()).map(value)))
    };
    program.inputs().into_iter().zip(program.input_roles()).map(generate).collect()
}

/// Brings generated data into the range that a quantized input keeps. One that is not near ±2 is taken to be levels.
pub(super) fn within(data: &Tensor, [low, high]: [f32; 2]) -> Tensor {
    let (low, high) = (f64::from(low), f64::from(high));
    let (centre, spread) =
        if low <= -2.0 && high >= 2.0 { (0.0, 1.0) } else { (low.midpoint(high) / 2.0, (high - low) / 8.0) };
    data.map(|x| (centre + spread * x).clamp(low, high))
}

/// Close to the standard normal distribution, and the same on every machine because it only adds.
fn normal(rng: &mut ChaCha8Rng) -> f64 {
    (0..3).map(|_| rng.random_range(-1.0..1.0)).sum()
}
