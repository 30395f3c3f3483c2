//! A fixed Hadamard rotation, as in QuaRot, that spreads each channel over all the others.
//!
//! A few channels of a language model are far larger than the rest, and would set the scale for all. A norm without
//! weights commutes with a rotation, so one can be folded into the weights on either side, and costs nothing at run time.

use std::f64::consts::TAU;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, linalg::general_mat_mul};
use rayon::prelude::*;

/// Flips signs, and then mixes along both axes of the vector laid out as a matrix.
pub(super) struct Rotation {
    signs: Vec<f32>,
    outer: Array2<f32>,
    inner: Array2<f32>,
}

/// Hadamard's matrix, whose entries are all equally large. For other sizes Hartley's comes nearest to that.
fn mixer(size: usize) -> Array2<f32> {
    Array2::from_shape_fn((size, size), |(row, column)| {
        let turns = match size.is_power_of_two() {
            true => f64::from((row & column).count_ones()) / 2.0,
            false => (row * column % size) as f64 / size as f64,
        };
        let (sin, cos) = (TAU * turns).sin_cos();
        ((sin + cos) / (size as f64).sqrt()) as f32
    })
}

impl Rotation {
    pub fn new(size: usize) -> Self {
        const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
        let sign = |at: u64| if at.wrapping_mul(SCRAMBLE).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        // A small matrix is quicker whole.
        let inner = if size <= 128 { size } else { 1 << size.trailing_zeros().min(6) };
        Self { signs: (0..size as u64).map(sign).collect(), outer: mixer(size / inner), inner: mixer(inner) }
    }

    /// Rotates each of the vectors that lie end to end in `values`.
    pub fn apply(&self, values: &mut [f32]) {
        const BATCH: usize = 1 << 16;
        let (size, width) = (self.signs.len(), self.inner.nrows());
        values.par_chunks_mut(BATCH.next_multiple_of(size)).for_each(|batch| {
            batch.chunks_mut(size).for_each(|it| it.iter_mut().zip(&self.signs).for_each(|(x, sign)| *x *= sign));
            let rows = ArrayView2::from_shape((batch.len() / width, width), batch).expect("the vectors are whole");
            let halfway = rows.dot(&self.inner);
            if size == width {
                return batch.iter_mut().zip(&halfway).for_each(|(x, rotated)| *x = *rotated);
            }
            for (vector, square) in batch.chunks_mut(size).zip(halfway.exact_chunks((size / width, width))) {
                let mut vector = ArrayViewMut2::from_shape(square.dim(), vector).expect("it is as long");
                general_mat_mul(1.0, &self.outer, &square, 0.0, &mut vector);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_angles_and_leaves_no_channel_standing_out() {
        for size in [6, 64, 131, 144, 256] {
            let mut basis = Array2::<f32>::eye(size);
            Rotation::new(size).apply(basis.as_slice_mut().unwrap());
            assert!((basis.dot(&basis.t()) - Array2::<f32>::eye(size)).iter().all(|x| x.abs() < 1e-5));
            assert!(basis.iter().all(|x| x.abs() <= 1.415 / (size as f32).sqrt()));
        }
    }
}
