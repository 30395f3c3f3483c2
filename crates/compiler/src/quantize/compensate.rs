//! Rounds a layer's weights one input at a time, and lets those that are left make up for each error.
//!
//! With the second moments of the inputs factored as L·Lᵀ, the squared error of the outputs is that of Lᵀ·E, where E
//! is the error of the weights. Going from the last input to the first, each row of E can cancel its row of that
//! product but for its own rounding.

use std::{ops::Range as Span, sync::Mutex};

use hexlift_tensor::{DType, Tensor, TensorType};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, linalg::general_mat_mul};

use super::{Stored, weights::signed_reach};
use crate::{
    cpu::{in_parallel, matrix},
    encoding::{Range, nearest},
};

/// Only inputs within a group of at most this many make up for each other, which bounds the work for each weight.
const GROUP: usize = 2048;

/// The sums of the products of each pair of inputs, for each group.
pub(super) struct Moments {
    groups: Vec<(Span<usize>, Mutex<Array2<f32>>)>,
    rows: usize,
}

impl Moments {
    pub fn new(inputs: usize) -> Self {
        let size = inputs.div_ceil(inputs.div_ceil(GROUP));
        let spans = (0..inputs).step_by(size).map(|start| start..inputs.min(start + size));
        Self {
            groups: spans.map(|it| (it.clone(), Mutex::new(Array2::zeros((it.len(), it.len()))))).collect(),
            rows: 0,
        }
    }

    /// Adds some samples to each of several sets of moments.
    pub fn add_all<'a>(additions: impl Iterator<Item = (&'a mut Self, Vec<Tensor>)>) {
        let count = |(moments, samples): (&'a mut Self, Vec<Tensor>)| {
            moments.rows += samples.iter().map(|it| it.ty().elements() / it.shape()[3]).sum::<usize>();
            (&*moments, Vec::from_iter(samples.iter().map(evened)))
        };
        let additions: Vec<_> = additions.map(count).collect();
        let jobs = additions.iter().flat_map(|(moments, samples)| moments.groups.iter().map(move |it| (it, samples)));
        in_parallel(&Vec::from_iter(jobs), |((span, sums), samples)| {
            let mut sums = sums.lock().expect("one job has it");
            for sample in samples.iter().map(|it| it.slice_axis(Axis(1), span.clone().into())) {
                general_mat_mul(1.0, &sample.t(), &sample, 1.0, &mut sums);
            }
        });
    }

    pub fn factor(self) -> Factors {
        Factors(in_parallel(&self.groups, |(span, sums)| {
            let sums = sums.lock().expect("one job has it");
            // The strongest inputs are rounded first, while there are most others to make up for them.
            let mut order = Vec::from_iter(0..span.len());
            order.sort_by(|&a, &b| sums[(a, a)].total_cmp(&sums[(b, b)]));
            // The fewer the samples, the more of what they show is chance.
            let share = 0.01 + 0.1 * span.len() as f32 / self.rows as f32;
            let mean = sums.diag().mean().filter(|it| it.is_normal());
            let entry = |(row, column): (usize, usize)| {
                mean.map_or(0.0, |mean| sums[(order[row], order[column])] / mean) + share * f32::from(row == column)
            };
            let mut lower = cholesky(Array2::from_shape_fn((span.len(), span.len()), entry), share);
            lower /= &lower.diag().to_owned();
            (order.iter().map(|it| span.start + it).collect(), lower)
        }))
    }
}

/// The rows of a sample, none much longer than the median. A model's first token can be a thousand times the others.
fn evened(sample: &Tensor) -> Array2<f32> {
    const LONGEST: f32 = 3.0;
    let mut rows = matrix(&sample.floats(), sample.shape()[3]).to_owned();
    let lengths = rows.map_axis(Axis(1), |row| row.dot(&row).sqrt());
    let limit = LONGEST * *lengths.to_vec().select_nth_unstable_by(lengths.len() / 2, f32::total_cmp).1;
    rows *= &lengths.mapv(|length| if length > limit { limit / length } else { 1.0 }).insert_axis(Axis(1));
    rows
}

/// Only the lower triangle of the result counts. No pivot is below `least` but for rounding.
fn cholesky(mut a: Array2<f32>, least: f32) -> Array2<f32> {
    const PANEL: usize = 32;
    for start in (0..a.nrows()).step_by(PANEL) {
        let width = PANEL.min(a.nrows() - start);
        let (done, right) = a.slice_axis_mut(Axis(0), (start..).into()).split_at(Axis(1), start);
        let mut panel = right.split_at(Axis(1), width).0;
        general_mat_mul(-1.0, &done, &done.slice_axis(Axis(0), (..width).into()).t(), 1.0, &mut panel);
        let mut columns = panel.t().as_standard_layout().into_owned();
        for at in 0..width {
            let (reached, mut rest) = columns.view_mut().split_at(Axis(0), at + 1);
            let mut column = reached.index_axis_move(Axis(0), at);
            column[at] = column[at].max(least);
            column /= column[at].sqrt();
            (at + 1..).zip(rest.rows_mut()).for_each(|(other, mut row)| row.scaled_add(-column[other], &column));
        }
        panel.assign(&columns.t());
    }
    a
}

/// For each group, its inputs in order and the factor with ones on its diagonal.
pub(super) struct Factors(Vec<(Vec<usize>, Array2<f32>)>);

impl Factors {
    /// `weights` has the outputs on its last axis, and a scale for each.
    pub fn round(&self, weights: &Tensor, bits: u8, scales: Vec<f32>) -> Stored {
        const STRIP: usize = 256;
        let (values, outputs) = (weights.floats(), scales.len());
        let steps = Mutex::new(vec![0; values.len()]);
        let strips = (0..outputs).step_by(STRIP).map(|start| start..outputs.min(start + STRIP));
        let jobs = strips.flat_map(|strip| self.0.iter().map(move |group| (strip.clone(), group)));
        in_parallel(&Vec::from_iter(jobs), |(strip, (order, lower))| {
            let mut exact = Vec::with_capacity(order.len() * strip.len());
            for row in order.iter().map(|input| &values[input * outputs..][strip.clone()]) {
                exact.extend(row.iter().zip(&scales[strip.clone()]).map(|(weight, scale)| weight / scale));
            }
            let mut errors = matrix(&exact, strip.len()).to_owned();
            let mut rounded = errors.clone();
            round_rows(lower.view(), rounded.view_mut(), errors.view_mut(), signed_reach(bits));
            let mut steps = steps.lock().expect("rounding does not panic");
            for (input, row) in order.iter().zip(rounded.rows()) {
                let row = row.to_slice().expect("it is in row-major order");
                steps[input * outputs..][strip.clone()]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(step, &x)| *step = x as i8 as u8);
            }
        });
        let steps = steps.into_inner().expect("rounding does not panic");
        let steps = Tensor::from_bytes(TensorType::new(DType::Int8, weights.shape()), steps);
        Stored::of_steps(steps.expect("there is a step for each weight"), bits, scales, 0)
    }
}

/// Turns `targets` into steps, and `errors` from the exact weights into their distance from those.
fn round_rows(lower: ArrayView2<f32>, mut targets: ArrayViewMut2<f32>, mut errors: ArrayViewMut2<f32>, reach: Range) {
    const FEW: usize = 16;
    let rows = targets.nrows();
    if rows <= FEW {
        for row in (0..rows).rev() {
            let mut target = targets.row_mut(row);
            (row + 1..rows).for_each(|later| target.scaled_add(lower[(later, row)], &errors.row(later)));
            target.mapv_inplace(|x| nearest(reach.clamp(x)));
            errors.row_mut(row).scaled_add(-1.0, &target);
        }
        return;
    }
    let half = rows / 2;
    let ((mut first, second), (first_errors, mut second_errors)) =
        (targets.split_at(Axis(0), half), errors.split_at(Axis(0), half));
    let (top, bottom) = lower.split_at(Axis(0), half);
    let (between, within_second) = bottom.split_at(Axis(1), half);
    round_rows(within_second, second, second_errors.view_mut(), reach);
    general_mat_mul(1.0, &between.t(), &second_errors, 1.0, &mut first);
    round_rows(top.split_at(Axis(1), half).0, first, first_errors, reach);
}

#[cfg(test)]
mod tests {
    use super::{super::weights::channel_scales, *};

    fn noise(rows: usize, columns: usize, seed: f32) -> Array2<f32> {
        Array2::from_shape_fn((rows, columns), |(i, j)| (((i * columns + j) as f32 + seed).sin() * 437.585).fract())
    }

    fn tensor(matrix: &Array2<f32>) -> Tensor {
        Tensor::from_f32(&[1, 1, matrix.nrows(), matrix.ncols()], matrix.iter().copied())
    }

    #[test]
    fn correlated_inputs_halve_the_error_on_samples_that_were_not_seen() {
        let (mixing, weights) = (noise(12, 70, 0.1), noise(70, 300, 0.2));
        let samples = |seed: f32| noise(500, 12, seed).dot(&mixing) + noise(500, 70, seed + 0.05) * 0.1;
        let mut moments = Moments::new(70);
        Moments::add_all([(&mut moments, vec![tensor(&samples(0.3))])].into_iter());
        let scales = channel_scales(&tensor(&weights), 4);
        let error =
            |stored: Stored| samples(0.4).dot(&(&matrix(&stored.reals().floats(), 300) - &weights)).pow2().sum();
        let plain = error(Stored::symmetric(&tensor(&weights), 4, scales.clone()));
        assert!(error(moments.factor().round(&tensor(&weights), 4, scales)) < plain / 4.0);
    }

    #[test]
    fn inputs_that_are_always_zero_leave_plain_rounding() {
        let (weights, mut moments) = (tensor(&noise(40, 9, 0.2)), Moments::new(40));
        Moments::add_all([(&mut moments, vec![tensor(&Array2::zeros((3, 40)))])].into_iter());
        let scales = channel_scales(&weights, 8);
        assert_eq!(
            moments.factor().round(&weights, 8, scales.clone()).steps,
            Stored::symmetric(&weights, 8, scales).steps
        );
    }
}
