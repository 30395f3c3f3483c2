//! Kernels for matrix products, convolutions and pools.

use std::ops::AddAssign;

use hexlift_tensor::Tensor;
use ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Axis, Ix2, RawData, Slice, aview_mut1, linalg::general_mat_mul};

use super::winograd;
use crate::ops::{Conv, ConvTranspose, Pool, Pooling, Window, WindowAxis};

/// Views row-major values as a matrix. It panics unless they make whole rows.
pub fn matrix(values: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("the rows are whole")
}

pub(super) fn matrix_mut(values: &mut [f32], columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((values.len() / columns, columns), values).expect("the rows are whole")
}

/// The columns of one of several equal groups.
fn group_of<S: RawData>(matrix: ArrayBase<S, Ix2>, group: usize, groups: usize) -> ArrayBase<S, Ix2> {
    let width = matrix.shape()[1] / groups;
    matrix.slice_axis_move(Axis(1), Slice::from(group * width..(group + 1) * width))
}

fn filled_with(bias: &Tensor, shape: &[usize]) -> Vec<f32> {
    bias.floats()
        .repeat(shape.iter().product::<usize>() / bias.ty().elements())
}

fn channels(shape: &[usize]) -> usize {
    shape[shape.len() - 1]
}

pub(super) fn linear(operands: &[Tensor], shape: &[usize]) -> Vec<f32> {
    let x = operands[0].floats();
    let weights = operands[1].floats();
    let mut sums = filled_with(&operands[2], shape);
    let x = matrix(&x, channels(operands[0].shape()));
    let weights = matrix(&weights, channels(shape));
    general_mat_mul(1.0, &x, &weights, 1.0, &mut matrix_mut(&mut sums, channels(shape)));
    sums
}

pub(super) fn matmul(operands: &[Tensor], shape: &[usize]) -> Vec<f32> {
    let batch = shape.len() - 2;
    let [a, b] = [0, 1].map(|i| {
        operands[i]
            .broadcast(&[&shape[..batch], &operands[i].shape()[batch..]].concat())
            .floats()
    });
    let rows = shape[batch];
    let inner = channels(operands[0].shape());
    let columns = channels(shape);
    let mut sums = vec![0.0; shape.iter().product()];
    for ((a, b), sums) in a
        .chunks(rows * inner)
        .zip(b.chunks(inner * columns))
        .zip(sums.chunks_mut(rows * columns))
    {
        general_mat_mul(
            1.0,
            &matrix(a, inner),
            &matrix(b, columns),
            0.0,
            &mut matrix_mut(sums, columns),
        );
    }
    sums
}

/// For each place of the window and each of its taps, the pixel that the tap lies on, unless that is padding.
fn pixels(window: &Window, places: &[usize], image: &[usize]) -> Vec<Option<u32>> {
    let mut table: Vec<_> = (0..image[0] as u32).map(Some).collect();
    let mut taps = 1;
    for (axis, (&count, &size)) in window.0.iter().zip(places[1..].iter().zip(&image[1..])) {
        let mut longer = Vec::with_capacity(table.len() * count * axis.kernel);
        for outer in table.chunks(taps) {
            for place in 0..count {
                let along =
                    |start: Option<u32>, tap| Some(start? * size as u32 + axis.position(place, tap, size)? as u32);
                outer
                    .iter()
                    .for_each(|&start| longer.extend((0..axis.kernel).map(|tap| along(start, tap))));
            }
        }
        (table, taps) = (longer, taps * axis.kernel);
    }
    table
}

pub(super) fn conv(conv: &Conv, operands: &[Tensor], shape: &[usize]) -> Vec<f32> {
    /// The windows of this many places are gathered for one product.
    const PLACES: usize = 512;
    /// With fewer, moving the numbers about costs more than the multiplications that it saves.
    const MANY_CHANNELS: usize = 64;
    let inputs = channels(operands[0].shape());
    let outputs = channels(shape);
    let taps = conv.window.kernel().iter().product();
    if conv.groups == 1 && conv.window.0.iter().all(|axis| *axis == WindowAxis::POINT) {
        return linear(operands, shape);
    }
    let image = operands[0].floats();
    let weights = operands[1].floats();
    let mut sums = filled_with(&operands[2], shape);
    let table = pixels(&conv.window, shape, operands[0].shape());
    let pixel = |index: u32| &image[index as usize * inputs..][..inputs];
    if conv.groups == inputs && inputs == outputs {
        for (sums, seen) in sums.chunks_mut(outputs).zip(table.chunks(taps)) {
            for (weights, x) in weights
                .chunks(outputs)
                .zip(seen)
                .filter_map(|(weights, at)| Some((weights, pixel((*at)?))))
            {
                sums.iter_mut()
                    .zip(x.iter().zip(weights))
                    .for_each(|(sum, (x, weight))| *sum += x * weight);
            }
        }
        return sums;
    }
    let depth = inputs / conv.groups;
    let mut windows = Vec::new();
    if conv.groups == 1 && inputs.min(outputs) >= MANY_CHANNELS {
        // A wide dilation puts most taps in the padding.
        if 3 * table.iter().flatten().count() < 2 * table.len() {
            for (tap, weights) in weights.chunks(inputs * outputs).enumerate() {
                let seen = || table.iter().skip(tap).step_by(taps);
                windows.clear();
                seen().flatten().for_each(|&at| windows.extend_from_slice(pixel(at)));
                let terms = matrix(&windows, inputs).dot(&matrix(weights, outputs));
                let reached = sums.chunks_mut(outputs).zip(seen()).filter(|(_, at)| at.is_some());
                reached
                    .zip(terms.rows())
                    .for_each(|((sums, _), terms)| aview_mut1(sums).add_assign(&terms));
            }
            return sums;
        }
        if winograd::takes(&conv.window) {
            winograd::add_conv(&conv.window, &image, operands[0].shape(), &weights, &mut sums, shape);
            return sums;
        }
    }
    for (sums, seen) in sums.chunks_mut(PLACES * outputs).zip(table.chunks(PLACES * taps)) {
        for group in 0..conv.groups {
            windows.clear();
            for at in seen {
                match at {
                    Some(at) => windows.extend_from_slice(&pixel(*at)[group * depth..][..depth]),
                    None => windows.resize(windows.len() + depth, 0.0),
                }
            }
            let weights = group_of(matrix(&weights, outputs), group, conv.groups);
            let mut sums = group_of(matrix_mut(sums, outputs), group, conv.groups);
            general_mat_mul(1.0, &matrix(&windows, taps * depth), &weights, 1.0, &mut sums);
        }
    }
    sums
}

pub(super) fn conv_transpose(conv: &ConvTranspose, operands: &[Tensor], shape: &[usize]) -> Vec<f32> {
    let inputs = channels(operands[0].shape());
    let outputs = channels(shape);
    let taps = conv.window.kernel().iter().product();
    let image = operands[0].floats();
    let weights = operands[1].floats();
    let mut sums = filled_with(&operands[2], shape);
    let table = pixels(&conv.window, operands[0].shape(), shape);
    let depth = inputs / conv.groups;
    let mut terms = vec![0.0; image.len() / inputs * outputs];
    for (tap, weights) in weights.chunks(depth * outputs).enumerate() {
        for group in 0..conv.groups {
            let [x, weights] =
                [matrix(&image, inputs), matrix(weights, outputs)].map(|all| group_of(all, group, conv.groups));
            general_mat_mul(
                1.0,
                &x,
                &weights,
                0.0,
                &mut group_of(matrix_mut(&mut terms, outputs), group, conv.groups),
            );
        }
        for (terms, at) in terms
            .chunks(outputs)
            .zip(table.chunks(taps))
            .filter_map(|(terms, at)| Some((terms, at[tap]?)))
        {
            sums[at as usize * outputs..]
                .iter_mut()
                .zip(terms)
                .for_each(|(sum, term)| *sum += term);
        }
    }
    sums
}

pub(super) fn pool(pool: &Pool, x: &Tensor, shape: &[usize]) -> Vec<f32> {
    let image = x.floats();
    let width = channels(shape);
    let taps = pool.window.kernel().iter().product();
    let mut results = vec![
        if pool.kind == Pooling::Max {
            f32::NEG_INFINITY
        } else {
            0.0
        };
        shape.iter().product()
    ];
    for (results, seen) in results
        .chunks_mut(width)
        .zip(pixels(&pool.window, shape, x.shape()).chunks(taps))
    {
        for &at in seen.iter().flatten() {
            let pairs = results.iter_mut().zip(&image[at as usize * width..]);
            match pool.kind {
                Pooling::Max => pairs.for_each(|(result, &x)| *result = result.max(x)),
                Pooling::Mean => pairs.for_each(|(result, &x)| *result += x / taps as f32),
            }
        }
    }
    results
}
