//! A 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for a tile of four results, in place of 36.

use std::{array, borrow::Cow};

use hexlift_tensor::for_each_index;
use ndarray::linalg::general_mat_mul;

use super::layers::{matrix, matrix_mut};
use crate::ops::Window;

/// For each of the four products along one axis, the factors of the pixels, and in the results.
const PIXELS: [[f32; 4]; 4] = [
    [1., 0., -1., 0.],
    [0., 1., 1., 0.],
    [0., -1., 1., 0.],
    [0., 1., 0., -1.],
];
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

/// What three taps along one axis give for one of its four products.
fn combined(product: usize, [first, middle, last]: [&[f32]; 3]) -> Cow<'_, [f32]> {
    let factor = match product {
        0 => return first.into(),
        1 => 0.5,
        2 => -0.5,
        _ => return last.into(),
    };
    let taps = first.iter().zip(middle).zip(last);
    taps.map(|((first, middle), last)| 0.5 * (first + last) + factor * middle)
        .collect()
}

fn thirds(values: &[f32]) -> [&[f32]; 3] {
    let third = values.len() / 3;
    array::from_fn(|index| &values[index * third..][..third])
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
    let padding = vec![0.0; inputs];
    for tiles in tiles.chunks(TILES) {
        let mut pixels = vec![0.0; tiles.len() * inputs];
        let mut products = vec![0.0; tiles.len() * outputs];
        let mut kernel_row = Cow::default();
        for product in 0..16 {
            if product % 4 == 0 {
                kernel_row = combined(product / 4, thirds(weights));
            }
            let kernel = combined(product % 4, thirds(&kernel_row));
            let read: [_; 4] = terms(&PIXELS, product)
                .try_into()
                .expect("it takes two pixels along each axis");
            let factors = read.map(|(.., factor)| factor);
            let written = terms(&RESULTS, product);
            for (pixel, &[batch, top, left]) in pixels.chunks_mut(inputs).zip(tiles) {
                let [a, b, c, d] = read.map(|(row, column, _)| {
                    match down
                        .position(top, row, from[1])
                        .zip(across.position(left, column, from[2]))
                    {
                        Some((y, x)) => &image[((batch * from[1] + y) * from[2] + x) * inputs..][..inputs],
                        None => &padding,
                    }
                });
                for (sum, ((a, b), (c, d))) in pixel.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
                    *sum = factors[0] * a + factors[1] * b + factors[2] * c + factors[3] * d;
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

#[cfg(test)]
mod tests {
    use hexlift_tensor::Tensor;

    use super::*;
    use crate::ops::{Conv, Operation, WindowAxis};

    #[test]
    fn it_agrees_with_the_definition_at_edges_and_with_dilation() {
        let filled = |shape: &[usize]| {
            let values = (0..shape.iter().product()).map(|at: usize| (at * at % 17) as f32 - 8.0);
            Tensor::from_f32(shape, values)
        };
        let [image, weights] = [&[2, 7, 6, 3], &[3, 3, 3, 5]].map(|shape| filled(shape));
        let bias = Tensor::from_f32(&[5], [0.0; 5]);
        let axis = |dilation, before, after| WindowAxis {
            kernel: 3,
            stride: 1,
            dilation,
            before,
            after,
        };
        for axes in [[axis(1, 1, 1), axis(1, 0, 0)], [axis(2, 2, 1), axis(1, 0, 1)]] {
            let conv = Conv {
                window: Window(axes.into()),
                groups: 1,
            };
            let ty = conv.infer(&[image.ty(), weights.ty(), bias.ty()]).unwrap();
            let mut sums = vec![0.0; ty.elements()];
            add_conv(
                &conv.window,
                &image.floats(),
                image.shape(),
                &weights.floats(),
                &mut sums,
                &ty.shape,
            );
            assert_eq!(sums, conv.evaluate(&[&image, &weights, &bias], &ty).unwrap().to_f32());
        }
    }
}
