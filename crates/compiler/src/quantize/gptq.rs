//! GPTQ (Frantar et al., 2022) with activation ordering: rounds a layer's weights one input at a time, and lets the
//! weights that are left make up for each error.
//!
//! With the Hessian of the layer's inputs factored as L·Lᵀ, the squared error of the outputs is that of Lᵀ·E, where E
//! is the error of the weights. Going from the last input to the first, each row of E can cancel its row of that
//! product but for its own rounding.
//!
//! In LPBQ a block's multiples are chosen when its turn comes, since its weights have moved by then.

use std::ops::Range as Span;

use hexlift_ir::cpu::matrix;
use hexlift_tensor::{DType, QuantParams, QuantizedTensor, Range, Tensor, round_to_even};
use ndarray::{Array2, ArrayBase, ArrayViewMut2, Axis, Ix2, RawData, aview1, linalg::general_mat_mul};
use rayon::prelude::*;

use super::{lpbq, weights::signed_limits};
use crate::htp::narrow::BLOCK_SIZES;

/// See [`QuantizeSetup::with_damping`](super::QuantizeSetup::with_damping).
pub(super) const USUAL_DAMPING: f32 = 0.1;

/// Only inputs within a block of at most this many make up for each other, which bounds the work for each weight.
const BLOCK: usize = 2048;

/// The diagonal blocks of XᵀX, where the rows of X are a layer's inputs.
pub(super) struct Hessian {
    blocks: Vec<HessianBlock>,
    rows: usize,
}

struct HessianBlock {
    inputs: Span<usize>,
    /// Only the lower triangle counts.
    sums: Array2<f32>,
}

impl Hessian {
    pub fn new(inputs: usize) -> Self {
        // No block of weights may lie in two blocks of the Hessian.
        let size = inputs.div_ceil(inputs.div_ceil(BLOCK)).next_multiple_of(BLOCK_SIZES[0]);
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
        const PANEL: usize = 256;
        limit_row_norms(&mut rows);
        self.rows += rows.nrows();
        self.blocks.par_iter_mut().for_each(|block| {
            let columns = rows.slice_axis(Axis(1), block.inputs.clone().into());
            for start in (0..columns.ncols()).step_by(PANEL) {
                let end = columns.ncols().min(start + PANEL);
                let [panel, before] = [start, 0].map(|first| columns.slice_axis(Axis(1), (first..end).into()));
                let mut sums = submatrix(block.sums.view_mut(), start..end, 0..end);
                general_mat_mul(1.0, &panel.t(), &before, 1.0, &mut sums);
            }
        });
    }

    /// Each `run` of neighbouring inputs stays together in the order of rounding.
    pub fn factor(self, damping: f32, run: usize) -> Factors {
        let rows = self.rows.max(1) as f32;
        let factor = |block: HessianBlock| {
            // The fewer the samples, the more of what they show is chance.
            let damping = 0.01 + damping * block.inputs.len() as f32 / rows;
            block.factor(damping, run)
        };
        Factors(self.blocks.into_par_iter().map(factor).collect())
    }
}

impl HessianBlock {
    fn factor(self, damping: f32, run: usize) -> Factor {
        let Self { inputs, sums } = self;
        // The strongest inputs are rounded first, while there are most others to make up for them.
        let strengths = sums.diag().to_vec();
        let of_runs: Vec<f32> = strengths.chunks(run).map(|run| run.iter().sum()).collect();
        let mut order = Vec::from_iter(0..inputs.len());
        order.sort_by(|&a, &b| {
            let by_run = of_runs[a / run]
                .total_cmp(&of_runs[b / run])
                .then((a / run).cmp(&(b / run)));
            by_run.then(strengths[a].total_cmp(&strengths[b]))
        });
        let mean = sums.diag().mean().filter(|mean| mean.is_normal());
        let entry = |(row, column): (usize, usize)| {
            let (a, b) = (order[row], order[column]);
            let measured = mean.map_or(0.0, |mean| sums[(a.max(b), a.min(b))] / mean);
            measured + damping * f32::from(row == column)
        };
        let mut lower = cholesky(Array2::from_shape_fn((inputs.len(), inputs.len()), entry), damping);
        let diagonal = lower.diag().to_owned();
        lower /= &diagonal;
        Factor {
            order: order.iter().map(|input| inputs.start + input).collect(),
            lower,
            importance: diagonal.pow2().to_vec(),
        }
    }
}

fn submatrix<S: RawData>(matrix: ArrayBase<S, Ix2>, rows: Span<usize>, columns: Span<usize>) -> ArrayBase<S, Ix2> {
    matrix
        .slice_axis_move(Axis(0), rows.into())
        .slice_axis_move(Axis(1), columns.into())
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
    /// What the squared rounding error of each input adds to that of the outputs.
    importance: Vec<f32>,
}

/// The values that a layer's weights can take.
#[derive(Clone, Copy)]
pub(super) struct Grid<'a> {
    /// At most 8, for GPTQ.
    pub bits: u8,
    /// One for each output.
    pub scales: &'a [f32],
    /// For LPBQ. It is the run with which the Hessian was factored.
    pub block_size: Option<usize>,
}

impl Factors {
    /// `weights` has the outputs on its last axis.
    pub fn round(&self, weights: &Tensor, grid: Grid) -> QuantizedTensor {
        /// Outputs do not depend on each other, so they are rounded in strips that fit the cache.
        const STRIP: usize = 256;
        let floats = weights.floats();
        let outputs = grid.scales.len();
        let inputs = floats.len() / outputs;
        let mut values = Array2::<u8>::zeros((inputs, outputs));
        let mut multiples = Array2::<u8>::zeros((grid.block_size.map_or(0, |size| inputs / size), outputs));
        let strips = values.axis_chunks_iter_mut(Axis(1), STRIP);
        let strips = Vec::from_iter(strips.zip(multiples.axis_chunks_iter_mut(Axis(1), STRIP)).enumerate());
        strips
            .into_par_iter()
            .for_each(|(number, (mut values, mut multiples))| {
                let columns = number * STRIP..number * STRIP + values.ncols();
                for factor in &self.0 {
                    let mut exact = Vec::with_capacity(factor.order.len() * columns.len());
                    for input in &factor.order {
                        let row = &floats[input * outputs..][columns.clone()];
                        let scales = &grid.scales[columns.clone()];
                        exact.extend(row.iter().zip(scales).map(|(weight, scale)| weight / scale));
                    }
                    let exact = matrix(&exact, columns.len());
                    let mut strip = Strip {
                        factor,
                        limits: signed_limits(grid.bits),
                        block_size: grid.block_size,
                        targets: exact.to_owned(),
                        errors: exact.to_owned(),
                        steps: vec![1.0; columns.len()],
                        multiples: multiples.view_mut(),
                    };
                    strip.round(0..factor.order.len());
                    for (&input, row) in factor.order.iter().zip(strip.targets.rows()) {
                        values
                            .row_mut(input)
                            .zip_mut_with(&row, |value, &x| *value = x as i8 as u8);
                    }
                }
            });
        let tensor = |dtype, array: Array2<u8>| lpbq::bytes(dtype, array.into_raw_vec_and_offset().0, outputs);
        let values = tensor(DType::Int8, values).reshape(weights.shape());
        let rounded = QuantizedTensor::new(values, QuantParams::symmetric(grid.bits, grid.scales.to_vec()));
        if grid.block_size.is_none() {
            return rounded;
        }
        rounded.in_blocks(tensor(DType::Uint8, multiples).permute(&[1, 0]))
    }
}

/// The weights of some outputs while they are rounded, in units of their scales and in the order of a factor.
struct Strip<'a> {
    factor: &'a Factor,
    limits: Range,
    block_size: Option<usize>,
    /// The weights as they have moved so far. A row that is done has the quantized values.
    targets: Array2<f32>,
    /// The exact weights. A row that is done has their distance from the rounded ones.
    errors: Array2<f32>,
    /// The multiples of the block that is being rounded.
    steps: Vec<f32>,
    /// Those of all blocks, in the layer's own order.
    multiples: ArrayViewMut2<'a, u8>,
}

impl Strip<'_> {
    /// Rounds some rows, whose targets already make up for all later ones.
    fn round(&mut self, rows: Span<usize>) {
        const FEW: usize = 16;
        if self.block_size == Some(rows.len()) {
            self.choose_multiples(rows.clone());
        }
        if rows.len() <= FEW {
            return self.round_one_by_one(rows);
        }
        let unit = self.block_size.filter(|&size| size < rows.len()).unwrap_or(1);
        let middle = rows.start + rows.len() / unit / 2 * unit;
        self.round(middle..rows.end);
        let between = submatrix(self.factor.lower.view(), middle..rows.end, rows.start..middle);
        let errors = self.errors.slice_axis(Axis(0), (middle..rows.end).into());
        let mut targets = self.targets.slice_axis_mut(Axis(0), (rows.start..middle).into());
        general_mat_mul(1.0, &between.t(), &errors, 1.0, &mut targets);
        self.round(rows.start..middle);
    }

    fn choose_multiples(&mut self, block: Span<usize>) {
        let targets = self.targets.slice_axis(Axis(0), block.clone().into());
        let targets = targets.as_slice().expect("they are whole rows");
        let units = vec![1.0; self.steps.len()];
        let best = lpbq::best_multiples(targets, &self.factor.importance[block.clone()], &units);
        self.steps = best.iter().map(|&multiple| f32::from(multiple)).collect();
        let place = self.factor.order[block.start] / block.len();
        self.multiples.row_mut(place).assign(&aview1(&best));
    }

    fn round_one_by_one(&mut self, rows: Span<usize>) {
        for row in rows.clone().rev() {
            let mut targets = self.targets.row_mut(row);
            for later in row + 1..rows.end {
                targets.scaled_add(self.factor.lower[(later, row)], &self.errors.row(later));
            }
            let targets = targets.into_slice().expect("it is a whole row");
            let errors = self.errors.row_mut(row).into_slice().expect("it is a whole row");
            for ((target, error), step) in targets.iter_mut().zip(errors).zip(&self.steps) {
                *target = round_to_even(self.limits.clamp(*target / step));
                *error -= *target * step;
            }
        }
    }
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

    fn per_channel(bits: u8, scales: &[f32]) -> Grid<'_> {
        Grid {
            bits,
            scales,
            block_size: None,
        }
    }

    #[test]
    fn blocks_beat_channels_and_gptq_beats_nearest_in_blocks_of_any_size() {
        // The Hessian has two panels, and the rows of the weights differ in size.
        let mixing = noise(12, 320, 0.1);
        let weights = noise(320, 40, 0.2)
            * (noise(10, 1, 0.6).abs() + 0.1).select(Axis(0), &Vec::from_iter((0..320).map(|at| at / 32)));
        let samples = |seed: f32| noise(700, 12, seed).dot(&mixing) + noise(700, 320, seed + 0.05) * 0.1;
        let unseen = samples(0.4);
        let error = |quantized: &QuantizedTensor| {
            let errors = &matrix(&quantized.dequantized().floats(), 40) - &weights;
            unseen.dot(&errors).pow2().sum()
        };
        let weights = tensor(&weights);
        let by_channel = error(&QuantizedTensor::symmetric(&weights, 4, channel_scales(&weights, 4)));
        let scales = lpbq::base_scales(&weights);
        for size in [16, 32, 64] {
            let mut hessian = Hessian::new(320);
            hessian.add(samples(0.3));
            let grid = Grid {
                block_size: Some(size),
                ..per_channel(4, &scales)
            };
            let rounded = hessian.factor(USUAL_DAMPING, size).round(&weights, grid);
            let nearest = error(&lpbq::nearest(&weights, size, scales.clone()));
            assert!(nearest < by_channel && error(&rounded) < nearest / 4.0, "{size}");
            let widened = rounded.multiplied_out().unwrap();
            let pairs = widened
                .dequantized()
                .to_f32()
                .into_iter()
                .zip(rounded.dequantized().to_f32());
            assert!(pairs.into_iter().all(|(a, b)| (a - b).abs() < 1e-6));
        }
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
        let factors = hessian.factor(USUAL_DAMPING, 1);
        assert!(error(factors.round(&tensor(&weights), per_channel(4, &scales))) < nearest / 4.0);
    }

    #[test]
    fn inputs_that_are_always_zero_leave_rounding_to_nearest() {
        let weights = tensor(&noise(40, 9, 0.2));
        let mut hessian = Hessian::new(40);
        hessian.add(Array2::zeros((3, 40)));
        let scales = channel_scales(&weights, 8);
        let rounded = hessian
            .factor(USUAL_DAMPING, 1)
            .round(&weights, per_channel(8, &scales));
        assert_eq!(
            rounded.values(),
            QuantizedTensor::symmetric(&weights, 8, scales).values()
        );
    }
}
