//! Fourier transforms, as products with a constant matrix, and the constants that go with them.

use std::f64::consts::TAU;

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Conv, Window, WindowAxis},
};
use hexlift_tensor::DType;

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axis, size};

pub(super) const OPERATORS: Family = &[
    ("BlackmanWindow", One(|g, n| window(g, n, [0.42, -0.5, 0.08]))),
    ("DFT", One(dft)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|g, n| window(g, n, [0.5, -0.5, 0.0]))),
    ("MelWeightMatrix", One(mel_weights)),
    ("STFT", One(stft)),
];

/// One side of a transform: how many numbers it has, and whether each has one part or two.
#[derive(Clone, Copy)]
struct Side {
    count: usize,
    parts: usize,
}

/// `[from.count × from.parts, to.count × to.parts]`: turns each input by `turns` of a circle for each step of the
/// product of the positions, and multiplies it by its `gain`.
fn basis(g: &mut Graph, dtype: DType, [from, to]: [Side; 2], turns: f64, gain: impl Fn(usize) -> f64) -> Result<Value> {
    ensure!(matches!(from.parts, 1 | 2), "its last axis has {} parts, not a real and an imaginary one", from.parts);
    let columns = to.count * to.parts;
    g.table(dtype, &[from.count * from.parts, columns], |index| {
        let (row, column) = (index / columns, index % columns);
        let (sin, cos) = (TAU * turns * (row / from.parts * (column / to.parts)) as f64).sin_cos();
        gain(row / from.parts) * [[cos, sin], [-sin, cos]][row % from.parts][column % to.parts]
    })
}

fn length(g: &Graph, node: &Node, index: usize) -> Result<Option<usize>> {
    node.optional_number(g, index)?.map(|length| size("length", length as i64, 1)).transpose()
}

fn dft(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, is_inverse, is_onesided) = (node.input(0)?, node.flag("inverse", false)?, node.flag("onesided", false)?);
    let axis = if node.opset < 20 {
        node.int("axis")?.unwrap_or(1)
    } else {
        node.optional_number(g, 2)?.unwrap_or(-2.0) as i64
    };
    let (axis, last) = (resolve_axis(axis, g.rank(x))?, g.rank(x) - 1);
    ensure!(axis < last && g.ty(x).elements() > 0, "it cannot transform axis {axis} of {}", g.ty(x));
    let (given, parts, gives_reals) = (g.ty(x).shape[axis], g.ty(x).shape[last], is_inverse && is_onesided);
    let length = length(g, node, 1)?.unwrap_or(if gives_reals { 2 * (given - 1) } else { given });
    ensure!(length > 0, "its signal is empty");
    let half = length / 2 + 1;
    let from = Side { count: given.min(if gives_reals { half } else { length }), parts };
    let to =
        Side { count: if is_onesided && !is_inverse { half } else { length }, parts: 2 - usize::from(gives_reals) };
    // Half a spectrum also stands for its mirror image, which its two ends do not have.
    let copies = |bin: usize| if gives_reals && bin > 0 && 2 * bin < length { 2.0 } else { 1.0 };
    let (turns, share) = if is_inverse { (1.0, (length as f64).recip()) } else { (-1.0, 1.0) };
    let basis = basis(g, g.dtype(x), [from, to], turns / length as f64, |bin| share * copies(bin))?;

    let moved = g.narrow(x, axis, 0, from.count).and_then(|x| g.swap_axes(x, axis, last - 1))?;
    let outer = g.shape(moved)[..last - 1].to_vec();
    let rows = g.reshape(moved, &[outer.iter().product(), from.count * parts])?;
    let result = g.matmul(rows, basis).and_then(|rows| g.reshape(rows, &[outer, vec![to.count, to.parts]].concat()))?;
    g.swap_axes(result, axis, last - 1)
}

/// A convolution whose kernels are the windowed waves.
fn stft(g: &mut Graph, node: &Node) -> Result<Value> {
    // PyTorch's older exporter leaves out the axis of the parts.
    let x = if g.rank(node.input(0)?) == 2 { g.unsqueeze(node.input(0)?, 2)? } else { node.input(0)? };
    let ([batch, samples, parts], dtype, window) = (g.dims(x)?, g.dtype(x), node.optional(2));
    let kernel = length(g, node, 3)?.or(window.map(|window| g.ty(window).elements())).unwrap_or(samples);
    ensure!(kernel > 0, "its window is empty");
    let to = Side { count: if node.flag("onesided", true)? { kernel / 2 + 1 } else { kernel }, parts: 2 };
    let waves = basis(g, dtype, [Side { count: kernel, parts }, to], -1.0 / kernel as f64, |_| 1.0)?;
    let mut weights = g.reshape(waves, &[kernel, parts, 2 * to.count])?;
    if let Some(window) = window {
        weights = g.along_axis(window, 0, 3).and_then(|window| g.mul(weights, window))?;
    }
    let axis = WindowAxis { kernel, stride: size("step", node.number(g, 1)? as i64, 1)?, ..WindowAxis::POINT };
    let bias = g.filled(dtype, &[2 * to.count], 0.0)?;
    let frames = g.apply(Conv { window: Window(vec![axis]), groups: 1 }, &[x, weights, bias])?;
    g.reshape(frames, &[batch, g.ty(frames).shape[1], to.count, 2])
}

fn hamming_window(g: &mut Graph, node: &Node) -> Result<Value> {
    ensure!(node.opset < 29, "hexlift knows this window only up to opset 28");
    window(g, node, [25.0 / 46.0, -21.0 / 46.0, 0.0])
}

/// A sum of cosines with these weights.
fn window(g: &mut Graph, node: &Node, weights: [f64; 3]) -> Result<Value> {
    let length = size("length", node.number(g, 0)? as i64, 1)?;
    let period = (length - usize::from(!node.flag("periodic", true)?)) as f64;
    g.table(node.dtype("output_datatype")?.unwrap_or(DType::Float32), &[length], |position| {
        let wave = |(&weight, turns): (&f64, u8)| weight * (TAU * f64::from(turns) * position as f64 / period).cos();
        weights.iter().zip(0..).map(wave).sum()
    })
}

/// Triangles over the bins of a spectrum, whose corners are evenly spaced in mels.
fn mel_weights(g: &mut Graph, node: &Node) -> Result<Value> {
    let (bands, length) = (size("count", node.number(g, 0)? as i64, 1)?, size("length", node.number(g, 1)? as i64, 1)?);
    let mels = |hertz: f64| (1.0 + hertz / 700.0).log10();
    let (rate, low, high) = (node.number(g, 2)?, mels(node.number(g, 3)?), mels(node.number(g, 4)?));
    let corner = |index: usize| {
        let hertz = 700.0 * (10_f64.powf(low + (high - low) * index as f64 / (bands + 2) as f64) - 1.0);
        ((length + 1) as f64 * hertz / rate).floor()
    };
    g.table(node.dtype("output_datatype")?.unwrap_or(DType::Float32), &[length / 2 + 1, bands], |index| {
        let (bin, [start, peak, end]) =
            ((index / bands) as f64, [0, 1, 2].map(|offset| corner(index % bands + offset)));
        let foot = if bin < peak { start } else { end };
        if bin == peak {
            1.0
        } else if (start..end).contains(&bin) {
            (bin - foot) / (peak - foot)
        } else {
            0.0
        }
    })
}
