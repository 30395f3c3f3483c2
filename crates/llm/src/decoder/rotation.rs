//! A fixed Hadamard rotation, as in QuaRot, that spreads each channel over all the others.
//!
//! A few outlier channels of a language model are far larger than the rest, and would set the scale for all. A norm without
//! weights commutes with a rotation, so one can be folded into the weights on either side, and costs nothing at run time.

use std::f64::consts::TAU;

use ndarray::{Array2, ArrayView2, ArrayViewMut2, linalg::general_mat_mul};
use rayon::prelude::*;

/// A randomized Hadamard transform: sign flips, and then the Kronecker product of two small orthogonal matrices.
pub(super) struct Rotation {
    signs: Vec<f32>,
    outer: Array2<f32>,
    inner: Array2<f32>,
}

/// The normalized Hadamard matrix for a power of two. For other sizes it is the Hartley matrix, whose entries come
/// nearest to being equally large.
fn hadamard(size: usize) -> Array2<f32> {
    Array2::from_shape_fn((size, size), |(row, column)| {
        let turns = if size.is_power_of_two() {
            f64::from((row & column).count_ones()) / 2.0
        } else {
            (row * column % size) as f64 / size as f64
        };
        let (sin, cos) = (TAU * turns).sin_cos();
        ((sin + cos) / (size as f64).sqrt()) as f32
    })
}

impl Rotation {
    pub fn new(size: usize) -> Self {
        const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
        let sign = |at: u64| {
            if at.wrapping_mul(SCRAMBLE).count_ones().is_multiple_of(2) {
                1.0
            } else {
                -1.0
            }
        };
        // A small matrix is quicker whole.
        let inner = if size <= 128 {
            size
        } else {
            1 << size.trailing_zeros().min(6)
        };
        Self {
            signs: (0..size as u64).map(sign).collect(),
            outer: hadamard(size / inner),
            inner: hadamard(inner),
        }
    }

    /// Rotates each of the vectors that lie end to end in `values`.
    pub fn apply(&self, values: &mut [f32]) {
        const BATCH: usize = 1 << 16;
        let size = self.signs.len();
        let width = self.inner.nrows();
        values.par_chunks_mut(BATCH.next_multiple_of(size)).for_each(|batch| {
            for vector in batch.chunks_mut(size) {
                vector.iter_mut().zip(&self.signs).for_each(|(x, sign)| *x *= sign);
            }
            let rows = ArrayView2::from_shape((batch.len() / width, width), batch).expect("the vectors are whole");
            let halfway = rows.dot(&self.inner);
            if size == width {
                batch.iter_mut().zip(&halfway).for_each(|(x, rotated)| *x = *rotated);
                return;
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
    fn the_rotation_is_orthogonal_and_leaves_no_outlier() {
        for size in [6, 64, 131, 144, 256] {
            let mut basis = Array2::<f32>::eye(size);
            Rotation::new(size).apply(basis.as_slice_mut().unwrap());
            assert!(
                (basis.dot(&basis.t()) - Array2::<f32>::eye(size))
                    .iter()
                    .all(|x| x.abs() < 1e-5)
            );
            assert!(basis.iter().all(|x| x.abs() <= 1.415 / (size as f32).sqrt()));
        }
    }
}
