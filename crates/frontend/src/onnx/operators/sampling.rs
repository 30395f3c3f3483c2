//! Operators that read an image at computed coordinates.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, GridAlignment, GridInterpolation, GridPadding, RoiPooling},
};

use super::{Family, Import::One, window::window};
use crate::onnx::node::{Node, sizes};

pub(super) const OPERATORS: Family = &[
    ("AffineGrid", One(affine_grid)),
    ("DeformConv", One(deform_conv)),
    ("GridSample", One(grid_sample)),
    ("RoiAlign", One(roi_align)),
];

fn alignment(node: &Node) -> Result<GridAlignment> {
    Ok(if node.flag("align_corners", false)? {
        GridAlignment::Centres
    } else {
        GridAlignment::Edges
    })
}

fn grid_sample(g: &mut Graph, node: &Node) -> Result<Value> {
    let modes = [
        ("linear", GridInterpolation::Linear),
        ("bilinear", GridInterpolation::Linear),
        ("nearest", GridInterpolation::Nearest),
        ("cubic", GridInterpolation::Cubic),
        ("bicubic", GridInterpolation::Cubic),
    ];
    let paddings = [
        ("zeros", GridPadding::Zeros),
        ("border", GridPadding::Border),
        ("reflection", GridPadding::Reflection),
    ];
    let params = nn::GridSampleParams {
        interpolation: node.choice("mode", &modes)?,
        padding: node.choice("padding_mode", &paddings)?,
        alignment: alignment(node)?,
    };
    nn::grid_sample(g, node.input(0)?, node.input(1)?, &params)
}

fn affine_grid(g: &mut Graph, node: &Node) -> Result<Value> {
    let theta = node.input(0)?;
    let shape = sizes("size", &node.list(g, 1)?, 1)?;
    let [batch, ..] = g.dims::<3>(theta)?;
    ensure!(
        shape.len() >= 2 && shape[0] == batch,
        "{} does not fit {shape:?}",
        g.ty(theta)
    );
    nn::affine_grid(g, theta, &shape[2..], alignment(node)?)
}

fn roi_align(g: &mut Graph, node: &Node) -> Result<Value> {
    let is_half_pixel = node.choice(
        "coordinate_transformation_mode",
        &[("half_pixel", true), ("output_half_pixel", false)],
    )?;
    let params = nn::RoiAlignParams {
        height: node.size("output_height", 1, 1)?,
        width: node.size("output_width", 1, 1)?,
        samples_per_bin: node.size_unless_zero("sampling_ratio")?,
        spatial_scale: node.float("spatial_scale", 1.0)?,
        is_centred: is_half_pixel && node.opset >= 16,
        pooling: node.choice("mode", &[("avg", RoiPooling::Mean), ("max", RoiPooling::Max)])?,
    };
    nn::roi_align(g, node.input(0)?, node.input(1)?, node.input(2)?, &params)
}

fn deform_conv(g: &mut Graph, node: &Node) -> Result<Value> {
    let weights = node.input(1)?;
    let [_, _, kernel @ ..] = g.dims::<4>(weights)?;
    let params = nn::DeformConvParams {
        window: window(node, &kernel)?,
        groups: node.size("group", 1, 1)?,
        offset_groups: node.size("offset_group", 1, 1)?,
        offsets: node.input(2)?,
        mask: node.optional(4),
    };
    nn::deform_conv(g, node.input(0)?, weights, node.optional(3), &params)
}
