//! A 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for a tile of four results, in place of 36.

use hexlift_tensor::for_each_index;
use ndarray::linalg::general_mat_mul;

use super::layers::{matrix, matrix_mut};
use crate::ops::Window;

/// For each of the four products along one axis, the factors of the pixels, of the taps, and in the results.
const PIXELS: [[f32; 4]; 4] = [
    [1., 0., -1., 0.],
    [0., 1., 1., 0.],
    [0., -1., 1., 0.],
    [0., 1., 0., -1.],
];
const TAPS: [[f32; 3]; 4] = [[1., 0., 0.], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0., 0., 1.]];
const RESULTS: [[f32; 2]; 4] = [[1., 0.], [1., 1.], [1., -1.], [0., -1.]];

/// This many tiles make one matrix product.
const TILES: usize = 512;

pub(super) fn takes(window: &Window) -> bool {
    window.0.len() == 2 && window.0.iter().all(|axis| axis.kernel == 3 && axis.stride == 1)
}

/// The row, column and factor of each term of one of the 16 products.
fn terms<const N: usize>(factors: &[[f32; N]; 4], product: usize) -> Vec<(usize, usize, f32)> {
    let term = |at| {
        (
            at / N,
            at % N,
            factors[product / 4][at / N] * factors[product % 4][at % N],
        )
    };
    (0..N * N).map(term).filter(|&(.., factor)| factor != 0.0).collect()
}

fn add_times(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += factor * value);
}

/// Adds the convolution of a channels-last image of shape `from` to `sums`, of shape `to`.
pub(super) fn add_conv(
    window: &Window,
    image: &[f32],
    from: &[usize],
    weights: &[f32],
    sums: &mut [f32],
    to: &[usize],
) {
    let down = window.0[0];
    let across = window.0[1];
    let inputs = from[3];
    let outputs = to[3];
    // The results of a tile lie a dilation apart, so that their windows overlap.
    let mut tiles = Vec::new();
    for_each_index(&to[..3], |at| {
        let is_first = (at[1] / down.dilation).is_multiple_of(2) && (at[2] / across.dilation).is_multiple_of(2);
        if is_first {
            tiles.push([at[0], at[1], at[2]]);
        }
    });
    let mut kernel = vec![0.0; inputs * outputs];
    for tiles in tiles.chunks(TILES) {
        let mut pixels = vec![0.0; tiles.len() * inputs];
        let mut products = vec![0.0; tiles.len() * outputs];
        for product in 0..16 {
            kernel.fill(0.0);
            for (row, column, factor) in terms(&TAPS, product) {
                add_times(&mut kernel, factor, &weights[(3 * row + column) * inputs * outputs..]);
            }
            pixels.fill(0.0);
            let read = terms(&PIXELS, product);
            let written = terms(&RESULTS, product);
            for (pixel, &[batch, top, left]) in pixels.chunks_mut(inputs).zip(tiles) {
                for &(row, column, factor) in &read {
                    if let Some((y, x)) = down
                        .position(top, row, from[1])
                        .zip(across.position(left, column, from[2]))
                    {
                        add_times(pixel, factor, &image[((batch * from[1] + y) * from[2] + x) * inputs..]);
                    }
                }
            }
            let a = matrix(&pixels, inputs);
            let b = matrix(&kernel, outputs);
            general_mat_mul(1.0, &a, &b, 0.0, &mut matrix_mut(&mut products, outputs));
            for (products, &[batch, top, left]) in products.chunks(outputs).zip(tiles) {
                for &(row, column, factor) in &written {
                    let y = top + row * down.dilation;
                    let x = left + column * across.dilation;
                    if y < to[1] && x < to[2] {
                        add_times(
                            &mut sums[((batch * to[1] + y) * to[2] + x) * outputs..],
                            factor,
                            products,
                        );
                    }
                }
            }
        }
    }
}
