//! Convolutions.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Conv, ConvTranspose, Op},
};

use super::{
    Family,
    Import::One,
    window::{AutoPad, explicit_window, image_size, per_axis, sliding_window},
};
use crate::onnx::node::{Node, size};

pub(super) const OPERATORS: Family = &[("Conv", One(conv)), ("ConvTranspose", One(conv_transpose))];

fn conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let weights = node.input(1)?;
    let window = sliding_window(node, &image_size(g, weights)?, &image_size(g, node.input(0)?)?)?;
    let perm: Vec<usize> = (2..g.rank(weights)).chain([1, 0]).collect();
    let weights = g.transpose(weights, &perm)?;
    convolve(g, node, Conv { window, groups: groups(node)? }.into(), weights)
}

fn conv_transpose(g: &mut Graph, node: &Node) -> Result<Value> {
    let (weights, groups) = (node.input(1)?, groups(node)?);
    let (image, kernel, shape) = (image_size(g, node.input(0)?)?, image_size(g, weights)?, g.shape(weights));
    ensure!(
        kernel.len() == image.len() && shape[0].is_multiple_of(groups),
        "the weights {shape:?} do not fit the input"
    );
    let (mut window, auto_pad) = (explicit_window(node, &kernel)?, AutoPad::read(node)?);
    let mut extra = per_axis(node, "output_padding", image.len(), 0)?;

    let wanted = match node.ints("output_shape")? {
        Some(_) => Some(per_axis(node, "output_shape", image.len(), 1)?),
        None => (auto_pad != AutoPad::Explicit)
            .then(|| image.iter().zip(&window.0).map(|(size, it)| size * it.stride).collect()),
    };
    for (i, wanted) in wanted.into_iter().flatten().enumerate() {
        let axis = &mut window.0[i];
        let full = image[i].saturating_sub(1) * axis.stride + axis.receptive_field() + extra[i];
        auto_pad.share(full.saturating_sub(wanted), axis);
        extra[i] += wanted.saturating_sub(full);
    }

    // Output padding first takes back what the padding crops at the end.
    for (axis, extra) in window.0.iter_mut().zip(&mut extra) {
        (axis.after, *extra) = (axis.after.saturating_sub(*extra), extra.saturating_sub(axis.after));
    }

    // From [inputs, outputs per group, kernel..] to [kernel.., inputs per group, outputs].
    let grouped = g.reshape(weights, &[&[groups, shape[0] / groups], &shape[1..]].concat())?;
    let ordered = g.transpose(grouped, &(3..=shape.len()).chain([1, 0, 2]).collect::<Vec<_>>())?;
    let weights = g.reshape(ordered, &[kernel, vec![shape[0] / groups, groups * shape[1]]].concat())?;
    convolve(g, node, ConvTranspose { window, groups, extra }.into(), weights)
}

fn groups(node: &Node) -> Result<usize> {
    size("group count", node.int("group")?.unwrap_or(1), 1)
}

fn convolve(g: &mut Graph, node: &Node, op: Op, weights: Value) -> Result<Value> {
    let outputs = g.ty(weights).shape[g.rank(weights) - 1];
    let bias = node.optional(2).map_or_else(|| g.filled(g.dtype(weights), &[outputs], 0.0), Ok)?;
    g.with_axis_last(node.input(0)?, 1, |g, image| g.apply(op, &[image, weights, bias]))
}
