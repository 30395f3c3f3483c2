//! Convolutions.

use hexlift_ir::{Graph, Result, Value, nn};

use super::{
    Family,
    Import::One,
    window::{padding, per_axis, window},
};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[("Conv", One(conv)), ("ConvTranspose", One(conv_transpose))];

fn conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = conv_params(g, node)?;
    nn::conv(g, node.input(0)?, node.input(1)?, node.optional(2), &params)
}

fn conv_transpose(g: &mut Graph, node: &Node) -> Result<Value> {
    let conv = conv_params(g, node)?;
    let axes = conv.window.0.len();
    let output_size = match node.ints("output_shape")? {
        Some(_) => Some(per_axis(node, "output_shape", axes, 1)?),
        None => None,
    };
    let params = nn::ConvTransposeParams {
        conv,
        output_padding: per_axis(node, "output_padding", axes, 0)?,
        output_size,
    };
    nn::conv_transpose(g, node.input(0)?, node.input(1)?, node.optional(2), &params)
}

fn conv_params(g: &Graph, node: &Node) -> Result<nn::ConvParams> {
    let kernel = nn::spatial_shape(g, node.input(1)?)?;
    Ok(nn::ConvParams {
        window: window(node, &kernel)?,
        padding: padding(node)?,
        groups: node.size("group", 1, 1)?,
    })
}
