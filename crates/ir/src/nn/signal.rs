//! Fourier transforms, as products with a constant matrix, and the constants that go with them.
//!
//! The last axis of a signal holds its parts: the real one, and perhaps an imaginary one.

use std::f64::consts::TAU;

use hexlift_tensor::DType;

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Conv, Window, WindowAxis},
    value::Value,
};

/// One side of a transform: how many numbers it has, and whether each has one part or two.
#[derive(Clone, Copy)]
struct Side {
    count: usize,
    parts: usize,
}

/// `[from.count × from.parts, to.count × to.parts]`: turns each input by `turns` of a circle for each step of the
/// product of the positions, and multiplies it by its `gain`.
fn basis(g: &mut Graph, dtype: DType, [from, to]: [Side; 2], turns: f64, gain: impl Fn(usize) -> f64) -> Result<Value> {
    ensure!(
        matches!(from.parts, 1 | 2),
        "its last axis has {} parts, not a real and an imaginary one",
        from.parts
    );
    let columns = to.count * to.parts;
    g.table(dtype, &[from.count * from.parts, columns], |index| {
        let row = index / columns;
        let column = index % columns;
        let (sin, cos) = (TAU * turns * (row / from.parts * (column / to.parts)) as f64).sin_cos();
        gain(row / from.parts) * [[cos, sin], [-sin, cos]][row % from.parts][column % to.parts]
    })
}

/// The options of [`dft`].
#[derive(Clone, Copy, Debug)]
pub struct DftParams {
    /// The axis that is transformed. It is not the last.
    pub axis: usize,
    /// The signal is cut or padded with zeros to this length.
    pub length: Option<usize>,
    /// Whether the transform leads from the spectrum to the signal.
    pub is_inverse: bool,
    /// The signal is real, and the spectrum has only its first half.
    pub is_onesided: bool,
}

/// The discrete Fourier transform. Its cost grows with the square of the length.
pub fn dft(g: &mut Graph, x: Value, params: &DftParams) -> Result<Value> {
    let DftParams {
        axis,
        length,
        is_inverse,
        is_onesided,
    } = *params;
    let last = g.rank(x).saturating_sub(1);
    ensure!(
        axis < last && g.ty(x).elements() > 0,
        "it cannot transform axis {axis} of {}",
        g.ty(x)
    );
    let given = g.ty(x).shape[axis];
    let parts = g.ty(x).shape[last];
    let gives_reals = is_inverse && is_onesided;
    let length = length.unwrap_or(if gives_reals { 2 * (given - 1) } else { given });
    ensure!(length > 0, "its signal is empty");
    let half = length / 2 + 1;
    let from = Side {
        count: given.min(if gives_reals { half } else { length }),
        parts,
    };
    let to = Side {
        count: if is_onesided && !is_inverse { half } else { length },
        parts: 2 - usize::from(gives_reals),
    };
    // Half a spectrum also stands for its mirror image, which its two ends do not have.
    let copies = |bin: usize| {
        if gives_reals && bin > 0 && 2 * bin < length {
            2.0
        } else {
            1.0
        }
    };
    let (turns, norm) = if is_inverse {
        (1.0, (length as f64).recip())
    } else {
        (-1.0, 1.0)
    };
    let basis = basis(g, g.dtype(x), [from, to], turns / length as f64, |bin| {
        norm * copies(bin)
    })?;

    let x = g.narrow(x, axis, 0, from.count)?;
    let moved = g.swap_axes(x, axis, last - 1)?;
    let outer = g.shape(moved)[..last - 1].to_vec();
    let rows = g.reshape(moved, &[outer.iter().product(), from.count * parts])?;
    let rows = g.matmul(rows, basis)?;
    let result = g.reshape(rows, &[outer, vec![to.count, to.parts]].concat())?;
    g.swap_axes(result, axis, last - 1)
}

/// The options of [`stft`].
#[derive(Clone, Copy, Debug)]
pub struct StftParams {
    /// The samples from one frame to the next.
    pub hop: usize,
    /// A vector that each frame is multiplied by.
    pub window: Option<Value>,
    /// The length of a frame. The default is that of the window, or else of the signal.
    pub frame_length: Option<usize>,
    /// Only the first half of each spectrum is kept.
    pub is_onesided: bool,
}

/// From `[batch, samples, parts]` to `[batch, frames, bins, 2]`, as a convolution whose kernels are the windowed waves.
pub fn stft(g: &mut Graph, x: Value, params: &StftParams) -> Result<Value> {
    let StftParams {
        hop,
        window,
        frame_length,
        is_onesided,
    } = *params;
    let [batch, samples, parts] = g.dims(x)?;
    let dtype = g.dtype(x);
    ensure!(hop > 0, "its frames do not advance");
    let kernel = frame_length
        .or(window.map(|window| g.ty(window).elements()))
        .unwrap_or(samples);
    ensure!(kernel > 0, "its window is empty");
    let to = Side {
        count: if is_onesided { kernel / 2 + 1 } else { kernel },
        parts: 2,
    };
    let waves = basis(
        g,
        dtype,
        [Side { count: kernel, parts }, to],
        -1.0 / kernel as f64,
        |_| 1.0,
    )?;
    let mut weights = g.reshape(waves, &[kernel, parts, 2 * to.count])?;
    if let Some(window) = window {
        let window = g.along_axis(window, 0, 3)?;
        weights = g.mul(weights, window)?;
    }
    let axis = WindowAxis {
        kernel,
        stride: hop,
        ..WindowAxis::POINT
    };
    let bias = g.filled(dtype, &[2 * to.count], 0.0)?;
    let frames = g.apply(
        Conv {
            window: Window(vec![axis]),
            groups: 1,
        },
        &[x, weights, bias],
    )?;
    g.reshape(frames, &[batch, g.ty(frames).shape[1], to.count, 2])
}

/// A window function that is a sum of cosines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowFunction {
    /// Blackman's, with the weights 0.42, 0.5 and 0.08.
    Blackman,
    /// Hamming's, with the exact weights 25/46 and 21/46.
    Hamming,
    /// Hann's.
    Hann,
}

/// A constant window. A periodic one is a symmetric one that is longer by one, without its last element.
pub fn cosine_window(
    g: &mut Graph,
    function: WindowFunction,
    length: usize,
    is_periodic: bool,
    dtype: DType,
) -> Result<Value> {
    let weights = match function {
        WindowFunction::Blackman => [0.42, -0.5, 0.08],
        WindowFunction::Hamming => [25.0 / 46.0, -21.0 / 46.0, 0.0],
        WindowFunction::Hann => [0.5, -0.5, 0.0],
    };
    let period = length as f64 - if is_periodic { 0.0 } else { 1.0 };
    g.table(dtype, &[length], |position| {
        let wave = |(&weight, turns): (&f64, u8)| weight * (TAU * f64::from(turns) * position as f64 / period).cos();
        weights.iter().zip(0..).map(wave).sum()
    })
}

/// The options of [`mel_weights`].
#[derive(Clone, Copy, Debug)]
pub struct MelParams {
    /// The number of mel bands.
    pub bands: usize,
    /// The length of the transform whose one-sided spectrum is weighted.
    pub dft_length: usize,
    /// The samples in a second.
    pub sample_rate: f64,
    /// Where the first band starts, in hertz.
    pub lowest_frequency: f64,
    /// The upper edge of the scale, in hertz.
    pub highest_frequency: f64,
}

/// `[bins, bands]`: triangles over the bins of a spectrum, whose corners are evenly spaced in mels.
pub fn mel_weights(g: &mut Graph, params: &MelParams, dtype: DType) -> Result<Value> {
    let MelParams {
        bands,
        dft_length: length,
        sample_rate: rate,
        ..
    } = *params;
    let mels = |hertz: f64| (1.0 + hertz / 700.0).log10();
    let low = mels(params.lowest_frequency);
    let high = mels(params.highest_frequency);
    let corner = |index: usize| {
        let hertz = 700.0 * (10_f64.powf(low + (high - low) * index as f64 / (bands + 2) as f64) - 1.0);
        ((length + 1) as f64 * hertz / rate).floor()
    };
    g.table(dtype, &[length / 2 + 1, bands], |index| {
        let bin = (index / bands) as f64;
        let [start, peak, end] = [0, 1, 2].map(|offset| corner(index % bands + offset));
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
