//! The layers that have weights: convolutions and matrix products.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    nn::{self, ConvParams, ConvTransposeParams, Padding},
    ops::{Window, WindowAxis},
};

use super::{Family, Import::One, activation::fused};
use crate::tflite::node::{Node, to_size};

pub(super) const OPERATORS: Family = &[
    ("BATCH_MATMUL", One(batch_matmul)),
    // The permutations lead from each one's weights to `[outputs, inputs per group, kernel..]`.
    ("CONV_2D", One(|g, n| conv(g, n, &[0, 3, 1, 2]))),
    ("CONV_3D", One(|g, n| conv(g, n, &[4, 3, 0, 1, 2]))),
    ("DEPTHWISE_CONV_2D", One(|g, n| conv(g, n, &[3, 0, 1, 2]))),
    ("FULLY_CONNECTED", One(fully_connected)),
    ("TRANSPOSE_CONV", One(transpose_conv)),
];

pub(super) const CUSTOM: Family = &[("Convolution2DTransposeBias", One(mediapipe_transpose_conv))];

pub(super) fn padding(node: &Node) -> Result<Padding> {
    node.choice("padding", &[Padding::SameEnd, Padding::Explicit])
}

/// The window for a kernel of two or three axes.
pub(super) fn window(node: &Node, kernel: &[usize]) -> Result<Window> {
    const NAMES: [[&str; 2]; 3] = [
        ["stride_d", "dilation_d_factor"],
        ["stride_h", "dilation_h_factor"],
        ["stride_w", "dilation_w_factor"],
    ];
    let mut axes = Vec::new();
    for (&kernel, [stride, dilation]) in kernel.iter().zip(&NAMES[NAMES.len() - kernel.len()..]) {
        let dilation = to_size(node.int_or(dilation, 1))?;
        axes.push(WindowAxis {
            kernel,
            stride: node.size(stride)?,
            // A single tap has nothing to be apart from.
            dilation: if kernel == 1 { 1 } else { dilation },
            ..WindowAxis::POINT
        });
    }
    Ok(Window(axes))
}

/// These choose among LiteRT's integer kernels, which compute the same sums.
fn ignore_kernel_options(node: &Node) {
    node.ignore("quantized_bias_type");
    node.ignore("asymmetric_quantize_inputs");
}

fn conv(g: &mut Graph, node: &Node, to_channels_first: &[usize]) -> Result<Value> {
    ignore_kernel_options(node);
    // LiteRT too takes it from the shapes.
    node.ignore("depth_multiplier");
    let x = node.input(0)?;
    let weights = g.transpose(node.input(1)?, to_channels_first)?;
    let shape = g.shape(weights);
    let channels = g.shape(x).pop().unwrap_or(0);
    ensure!(
        shape[1] > 0 && channels > 0 && channels.is_multiple_of(shape[1]),
        "its weights do not fit the input {}",
        g.ty(x)
    );
    let params = ConvParams {
        window: window(node, &shape[2..])?,
        padding: padding(node)?,
        groups: channels / shape[1],
    };
    let bias = node.optional(2)?;
    let result = nn::channels_last(g, x, |g, x| nn::conv(g, x, weights, bias, &params))?;
    fused(g, node, result)
}

fn transpose_conv(g: &mut Graph, node: &Node) -> Result<Value> {
    ignore_kernel_options(node);
    let layer = TransposedLayer {
        weights: node.input(1)?,
        bias: node.optional(3)?,
        strides: [node.size("stride_h")?, node.size("stride_w")?],
        padding: padding(node)?,
        result_shape: node.sizes(g, 0)?,
    };
    let result = layer.apply(g, node.input(2)?)?;
    fused(g, node, result)
}

/// Its options are three integers as C holds them. Its result has the shape that the file declares.
fn mediapipe_transpose_conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let (words, rest) = node.operator.custom_options.as_chunks();
    let words = Vec::from_iter(words.iter().take(4).map(|&word| i64::from(i32::from_le_bytes(word))));
    let (&[padding @ (1 | 2), stride_w, stride_h], []) = (&words[..], rest) else {
        return Err(NodeError::invalid("its options are not a padding and two strides"));
    };
    let layer = TransposedLayer {
        weights: node.input(1)?,
        bias: node.optional(2)?,
        strides: [to_size(stride_h)?, to_size(stride_w)?],
        padding: if padding == 1 {
            Padding::SameEnd
        } else {
            Padding::Explicit
        },
        result_shape: node.output_info(0)?.shape.clone(),
    };
    layer.apply(g, node.input(0)?)
}

struct TransposedLayer {
    /// `[outputs, height, width, inputs]`.
    weights: Value,
    bias: Option<Value>,
    strides: [usize; 2],
    padding: Padding,
    result_shape: Vec<usize>,
}

impl TransposedLayer {
    fn apply(&self, g: &mut Graph, x: Value) -> Result<Value> {
        let (image, weights) = (g.dims::<4>(x)?, g.dims::<4>(self.weights)?);
        let mut axes = Vec::new();
        for (axis, stride) in (1..).zip(self.strides) {
            // The convolution that it transposes must lead from its result back to its input.
            let cut = if self.padding == Padding::Explicit {
                weights[axis].saturating_sub(1)
            } else {
                0
            };
            let leads_back = |size: &usize| size.saturating_sub(cut).div_ceil(stride) == image[axis];
            ensure!(
                stride > 0 && self.result_shape.len() == 4 && leads_back(&self.result_shape[axis]),
                "its result {:?} does not fit its input {image:?}",
                self.result_shape
            );
            axes.push(WindowAxis {
                kernel: weights[axis],
                stride,
                ..WindowAxis::POINT
            });
        }
        let params = ConvTransposeParams {
            conv: ConvParams {
                window: Window(axes),
                padding: Padding::SameEnd,
                groups: 1,
            },
            output_padding: vec![0; 2],
            output_size: Some(self.result_shape[1..3].to_vec()),
        };
        let weights = g.transpose(self.weights, &[3, 0, 1, 2])?;
        nn::channels_last(g, x, |g, x| nn::conv_transpose(g, x, weights, self.bias, &params))
    }
}

fn fully_connected(g: &mut Graph, node: &Node) -> Result<Value> {
    ignore_kernel_options(node);
    // The other format is shuffled for one CPU kernel.
    node.choice("weights_format", &[()])?;
    let (mut x, weights) = (node.input(0)?, node.input(1)?);
    let [_, width] = g.dims(weights)?;
    if !node.flag("keep_num_dims") {
        x = g.reshape(x, &[g.ty(x).elements() / width.max(1), width])?;
    }
    let weights = g.swap_axes(weights, 0, 1)?;
    let product = nn::matmul(g, x, weights)?;
    let sum = g.add_optional(product, node.optional(2)?)?;
    fused(g, node, sum)
}

fn batch_matmul(g: &mut Graph, node: &Node) -> Result<Value> {
    ignore_kernel_options(node);
    let mut operand = |index: usize, is_transposed: bool| {
        let matrices = node.input(index)?;
        let rank = g.rank(matrices);
        ensure!(rank >= 2, "{} is no matrix", g.ty(matrices));
        if is_transposed {
            g.swap_axes(matrices, rank - 2, rank - 1)
        } else {
            Ok(matrices)
        }
    };
    let (a, b) = (operand(0, node.flag("adj_x"))?, operand(1, node.flag("adj_y"))?);
    g.matmul(a, b)
}
