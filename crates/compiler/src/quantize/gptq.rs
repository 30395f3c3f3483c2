//! GPTQ (Frantar et al., 2022) with activation ordering: rounds a layer's weights one input at a time, and lets the
//! weights that are left make up for each error.
//!
//! With the Hessian of the layer's inputs factored as L·Lᵀ, the squared error of the outputs is that of Lᵀ·E, where E
//! is the error of the weights. Going from the last input to the first, each row of E can cancel its row of that
//! product but for its own rounding.

use std::ops::Range as Span;

use hexlift_ir::cpu::matrix;
use hexlift_tensor::{DType, QuantParams, QuantizedTensor, Range, Tensor, TensorType, round_to_even};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, linalg::general_mat_mul};
use rayon::prelude::*;

use super::weights::signed_limits;

/// Only inputs within a block of at most this many make up for each other, which bounds the work for each weight.
const BLOCK: usize = 2048;

/// The diagonal blocks of XᵀX, where the rows of X are a layer's inputs.
pub(super) struct Hessian {
    blocks: Vec<HessianBlock>,
    rows: usize,
}

struct HessianBlock {
    inputs: Span<usize>,
    sums: Array2<f32>,
}

impl Hessian {
    pub fn new(inputs: usize) -> Self {
        let size = inputs.div_ceil(inputs.div_ceil(BLOCK));
        let block = |start: usize| {
            let inputs = start..inputs.min(start + size);
            HessianBlock {
                sums: Array2::zeros((inputs.len(), inputs.len())),
                inputs,
            }
        };
        Self {
            blocks: (0..inputs).step_by(size).map(block).collect(),
            rows: 0,
        }
    }

    pub fn add(&mut self, mut rows: Array2<f32>) {
        limit_row_norms(&mut rows);
        self.rows += rows.nrows();
        self.blocks.par_iter_mut().for_each(|block| {
            let columns = rows.slice_axis(Axis(1), block.inputs.clone().into());
            general_mat_mul(1.0, &columns.t(), &columns, 1.0, &mut block.sums);
        });
    }

    pub fn factor(self) -> Factors {
        let rows = self.rows.max(1);
        Factors(self.blocks.into_par_iter().map(|block| block.factor(rows)).collect())
    }
}

impl HessianBlock {
    fn factor(self, rows: usize) -> Factor {
        let Self { inputs, sums } = self;
        // The strongest inputs are rounded first, while there are most others to make up for them.
        let mut order = Vec::from_iter(0..inputs.len());
        order.sort_by(|&a, &b| sums[(a, a)].total_cmp(&sums[(b, b)]));
        // The fewer the samples, the more of what they show is chance.
        let damping = 0.01 + 0.1 * inputs.len() as f32 / rows as f32;
        let mean = sums.diag().mean().filter(|mean| mean.is_normal());
        let entry = |(row, column): (usize, usize)| {
            let measured = mean.map_or(0.0, |mean| sums[(order[row], order[column])] / mean);
            measured + damping * f32::from(row == column)
        };
        let mut lower = cholesky(Array2::from_shape_fn((inputs.len(), inputs.len()), entry), damping);
        lower /= &lower.diag().to_owned();
        Factor {
            order: order.iter().map(|input| inputs.start + input).collect(),
            lower,
        }
    }
}

/// Shortens the rows that are much longer than the median. A model's first token can be a thousand times the others.
fn limit_row_norms(rows: &mut Array2<f32>) {
    const LONGEST: f32 = 3.0;
    let norms = rows.map_axis(Axis(1), |row| row.dot(&row).sqrt());
    let median = *norms.to_vec().select_nth_unstable_by(norms.len() / 2, f32::total_cmp).1;
    // After a ReLU most rows can be zero.
    if median > 0.0 {
        let limit = LONGEST * median;
        *rows *= &norms
            .mapv(|norm| if norm > limit { limit / norm } else { 1.0 })
            .insert_axis(Axis(1));
    }
}

/// A blocked Cholesky factorization whose order of operations is fixed, so that builds are reproducible. Only the lower
/// triangle of the result counts. No pivot is below `least` but for rounding.
fn cholesky(mut a: Array2<f32>, least: f32) -> Array2<f32> {
    const PANEL: usize = 32;
    for start in (0..a.nrows()).step_by(PANEL) {
        let width = PANEL.min(a.nrows() - start);
        let (done, right) = a.slice_axis_mut(Axis(0), (start..).into()).split_at(Axis(1), start);
        let mut panel = right.split_at(Axis(1), width).0;
        general_mat_mul(
            -1.0,
            &done,
            &done.slice_axis(Axis(0), (..width).into()).t(),
            1.0,
            &mut panel,
        );
        let mut columns = panel.t().as_standard_layout().into_owned();
        for at in 0..width {
            let (reached, mut rest) = columns.view_mut().split_at(Axis(0), at + 1);
            let mut column = reached.index_axis_move(Axis(0), at);
            column[at] = column[at].max(least);
            column /= column[at].sqrt();
            for (other, mut row) in (at + 1..).zip(rest.rows_mut()) {
                row.scaled_add(-column[other], &column);
            }
        }
        panel.assign(&columns.t());
    }
    a
}

/// The factor of each block of a Hessian.
pub(super) struct Factors(Vec<Factor>);

struct Factor {
    /// The block's inputs, the weakest first.
    order: Vec<usize>,
    /// L, with ones on its diagonal.
    lower: Array2<f32>,
}

impl Factors {
    /// `weights` has the outputs on its last axis, and a scale for each. `bits` is at most 8.
    pub fn round(&self, weights: &Tensor, bits: u8, scales: &[f32]) -> QuantizedTensor {
        /// Outputs do not depend on each other, so they are rounded in strips that fit the cache.
        const STRIP: usize = 256;
        let floats = weights.floats();
        let outputs = scales.len();
        let mut values = Array2::<u8>::zeros((floats.len() / outputs, outputs));
        let strips: Vec<_> = values.axis_chunks_iter_mut(Axis(1), STRIP).collect();
        strips.into_par_iter().enumerate().for_each(|(number, mut strip)| {
            let columns = number * STRIP..number * STRIP + strip.ncols();
            for Factor { order, lower } in &self.0 {
                let mut exact = Vec::with_capacity(order.len() * columns.len());
                for input in order {
                    let row = &floats[input * outputs..][columns.clone()];
                    exact.extend(
                        row.iter()
                            .zip(&scales[columns.clone()])
                            .map(|(weight, scale)| weight / scale),
                    );
                }
                let mut errors = matrix(&exact, columns.len()).to_owned();
                let mut rounded = errors.clone();
                round_rows(lower.view(), rounded.view_mut(), errors.view_mut(), signed_limits(bits));
                for (&input, row) in order.iter().zip(rounded.rows()) {
                    strip
                        .row_mut(input)
                        .zip_mut_with(&row, |value, &x| *value = x as i8 as u8);
                }
            }
        });
        let bytes = values.into_raw_vec_and_offset().0;
        let values = Tensor::from_bytes(TensorType::new(DType::Int8, weights.shape()), bytes);
        QuantizedTensor::new(
            values.expect("each weight has a value"),
            QuantParams::symmetric(bits, scales.to_vec()),
        )
    }
}

/// Turns `targets` into quantized values, and `errors` from the exact weights into their distance from those.
fn round_rows(lower: ArrayView2<f32>, mut targets: ArrayViewMut2<f32>, mut errors: ArrayViewMut2<f32>, limits: Range) {
    const FEW: usize = 16;
    let rows = targets.nrows();
    if rows <= FEW {
        for row in (0..rows).rev() {
            let mut target = targets.row_mut(row);
            for later in row + 1..rows {
                target.scaled_add(lower[(later, row)], &errors.row(later));
            }
            target.mapv_inplace(|x| round_to_even(limits.clamp(x)));
            errors.row_mut(row).scaled_add(-1.0, &target);
        }
        return;
    }
    let half = rows / 2;
    let (mut first, second) = targets.split_at(Axis(0), half);
    let (first_errors, mut second_errors) = errors.split_at(Axis(0), half);
    let (top, bottom) = lower.split_at(Axis(0), half);
    let (between, within_second) = bottom.split_at(Axis(1), half);
    round_rows(within_second, second, second_errors.view_mut(), limits);
    general_mat_mul(1.0, &between.t(), &second_errors, 1.0, &mut first);
    round_rows(top.split_at(Axis(1), half).0, first, first_errors, limits);
}

#[cfg(test)]
mod tests {
    use super::{super::weights::channel_scales, *};

    fn noise(rows: usize, columns: usize, seed: f32) -> Array2<f32> {
        Array2::from_shape_fn((rows, columns), |(i, j)| {
            (((i * columns + j) as f32 + seed).sin() * 437.585).fract()
        })
    }

    fn tensor(matrix: &Array2<f32>) -> Tensor {
        Tensor::from_f32(&[1, 1, matrix.nrows(), matrix.ncols()], matrix.iter().copied())
    }

    #[test]
    fn correlated_inputs_halve_the_error_on_samples_that_were_not_seen() {
        let mixing = noise(12, 70, 0.1);
        let weights = noise(70, 300, 0.2);
        let samples = |seed: f32| noise(500, 12, seed).dot(&mixing) + noise(500, 70, seed + 0.05) * 0.1;
        let mut hessian = Hessian::new(70);
        hessian.add(samples(0.3));
        let scales = channel_scales(&tensor(&weights), 4);
        let error = |quantized: QuantizedTensor| {
            samples(0.4)
                .dot(&(&matrix(&quantized.dequantized().floats(), 300) - &weights))
                .pow2()
                .sum()
        };
        let nearest = error(QuantizedTensor::symmetric(&tensor(&weights), 4, scales.clone()));
        assert!(error(hessian.factor().round(&tensor(&weights), 4, &scales)) < nearest / 4.0);
    }

    #[test]
    fn inputs_that_are_always_zero_leave_rounding_to_nearest() {
        let weights = tensor(&noise(40, 9, 0.2));
        let mut hessian = Hessian::new(40);
        hessian.add(Array2::zeros((3, 40)));
        let scales = channel_scales(&weights, 8);
        let rounded = hessian.factor().round(&weights, 8, &scales);
        assert_eq!(
            rounded.values(),
            QuantizedTensor::symmetric(&weights, 8, scales).values()
        );
    }
}
