//! Fourier transforms, and the constants that go with them.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, WindowFunction},
};
use hexlift_tensor::DType;

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axis, size};

pub(super) const OPERATORS: Family = &[
    ("BlackmanWindow", One(|g, n| window(g, n, WindowFunction::Blackman))),
    ("DFT", One(dft)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|g, n| window(g, n, WindowFunction::Hann))),
    ("MelWeightMatrix", One(mel_weights)),
    ("STFT", One(stft)),
];

fn length(g: &Graph, node: &Node, index: usize) -> Result<Option<usize>> {
    node.optional_number(g, index)?
        .map(|length| size("length", length as i64, 1))
        .transpose()
}

fn dft(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let axis = if node.opset < 20 {
        node.int("axis")?.unwrap_or(1)
    } else {
        node.optional_number(g, 2)?.unwrap_or(-2.0) as i64
    };
    let params = nn::DftParams {
        axis: resolve_axis(axis, g.rank(x))?,
        length: length(g, node, 1)?,
        is_inverse: node.flag("inverse", false)?,
        is_onesided: node.flag("onesided", false)?,
    };
    nn::dft(g, x, &params)
}

fn stft(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = nn::StftParams {
        hop: node.count_input(g, 1, "step")?,
        window: node.optional(2),
        frame_length: length(g, node, 3)?,
        is_onesided: node.flag("onesided", true)?,
    };
    let mut x = node.input(0)?;
    // PyTorch's older exporter leaves out the axis of the parts.
    if g.rank(x) == 2 {
        x = g.unsqueeze(x, 2)?;
    }
    nn::stft(g, x, &params)
}

fn hamming_window(g: &mut Graph, node: &Node) -> Result<Value> {
    ensure!(node.opset < 29, "hexlift knows this window only up to opset 28");
    window(g, node, WindowFunction::Hamming)
}

fn window(g: &mut Graph, node: &Node, function: WindowFunction) -> Result<Value> {
    nn::cosine_window(
        g,
        function,
        node.count_input(g, 0, "length")?,
        node.flag("periodic", true)?,
        output_type(node)?,
    )
}

fn mel_weights(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = nn::MelParams {
        bands: node.count_input(g, 0, "count")?,
        dft_length: node.count_input(g, 1, "length")?,
        sample_rate: node.number(g, 2)?,
        lowest_frequency: node.number(g, 3)?,
        highest_frequency: node.number(g, 4)?,
    };
    nn::mel_weights(g, &params, output_type(node)?)
}

fn output_type(node: &Node) -> Result<DType> {
    Ok(node.dtype("output_datatype")?.unwrap_or(DType::Float32))
}
