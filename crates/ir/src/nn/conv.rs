//! Convolutions.

use super::image::{Padding, check_window, spatial_shape};
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Conv, ConvTranspose, Op, Window},
    value::Value,
};

/// The geometry of a convolution.
#[derive(Clone, Debug)]
pub struct ConvParams {
    /// The kernel, strides, dilations and explicit padding.
    pub window: Window,
    /// Whether that padding holds.
    pub padding: Padding,
    /// The number of groups of channels. A depthwise convolution has one for each input channel.
    pub groups: usize,
}

/// A convolution with `weights[outputs, inputs per group, kernel..]` and `bias[outputs]`.
pub fn conv(g: &mut Graph, x: Value, weights: Value, bias: Option<Value>, params: &ConvParams) -> Result<Value> {
    let window = params.padding.resolve(&params.window, &spatial_shape(g, x)?)?;
    let perm: Vec<usize> = (2..g.rank(weights)).chain([1, 0]).collect();
    let weights = g.transpose(weights, &perm)?;
    convolve(
        g,
        Conv {
            window,
            groups: params.groups,
        }
        .into(),
        x,
        weights,
        bias,
    )
}

/// The geometry of a transposed convolution.
#[derive(Clone, Debug)]
pub struct ConvTransposeParams {
    /// The convolution that is transposed. Its padding crops the result.
    pub conv: ConvParams,
    /// How much each spatial axis of the result is lengthened at its end.
    pub output_padding: Vec<usize>,
    /// The spatial sizes of the result. If they are given, the padding follows from them.
    pub output_size: Option<Vec<usize>>,
}

/// A transposed convolution with `weights[inputs, outputs per group, kernel..]` and `bias[outputs]`.
pub fn conv_transpose(
    g: &mut Graph,
    x: Value,
    weights: Value,
    bias: Option<Value>,
    params: &ConvTransposeParams,
) -> Result<Value> {
    let ConvParams {
        mut window,
        padding,
        groups,
    } = params.conv.clone();
    let image = spatial_shape(g, x)?;
    let kernel = spatial_shape(g, weights)?;
    let shape = g.shape(weights);
    let fits = kernel.len() == image.len() && groups > 0 && shape[0].is_multiple_of(groups);
    ensure!(fits, "the weights {shape:?} do not fit the input");
    check_window(&window, &image)?;
    let mut extra = params.output_padding.clone();
    let fits = extra.len() == image.len() && params.output_size.as_ref().is_none_or(|size| size.len() == image.len());
    ensure!(fits, "its output's padding or size does not fit an image of {image:?}");

    for (index, axis) in window.0.iter_mut().enumerate() {
        let extra = &mut extra[index];
        let wanted = match &params.output_size {
            Some(sizes) => Some(sizes[index]),
            None if padding == Padding::Explicit => None,
            None => Some(image[index] * axis.stride),
        };
        if let Some(wanted) = wanted {
            let full = image[index].saturating_sub(1) * axis.stride + axis.receptive_field() + *extra;
            padding.split(full.saturating_sub(wanted), axis);
            *extra += wanted.saturating_sub(full);
        }
        // Output padding first takes back what the padding crops at the end.
        let restored = axis.after.min(*extra);
        axis.after -= restored;
        *extra -= restored;
    }

    // From [inputs, outputs per group, kernel..] to [kernel.., inputs per group, outputs].
    let grouped = g.reshape(weights, &[&[groups, shape[0] / groups], &shape[1..]].concat())?;
    let ordered = g.transpose(grouped, &(3..=shape.len()).chain([1, 0, 2]).collect::<Vec<_>>())?;
    let weights = g.reshape(ordered, &[kernel, vec![shape[0] / groups, groups * shape[1]]].concat())?;
    convolve(g, ConvTranspose { window, groups, extra }.into(), x, weights, bias)
}

/// `weights` are in the core operator's order, with the output channels last.
fn convolve(g: &mut Graph, op: Op, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let outputs = g.ty(weights).shape[g.rank(weights) - 1];
    let bias = g.or_zeros(bias, g.dtype(weights), &[outputs])?;
    g.with_axis_last(x, 1, |g, image| g.apply(op, &[image, weights, bias]))
}
