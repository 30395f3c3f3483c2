//! Resize, and Upsample, which is its older name.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    nn::{self, AxisResize, CoordinateTransform, Interpolation, Rounding},
};

use super::{Family, Import::One};
use crate::onnx::node::{Node, resolve_axes, sizes};

pub(super) const OPERATORS: Family = &[("Resize", One(resize)), ("Upsample", One(resize))];

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", Rounding::HalfDown),
    ("round_prefer_ceil", Rounding::HalfUp),
    ("floor", Rounding::Floor),
    ("ceil", Rounding::Ceil),
];

fn resize(g: &mut Graph, node: &Node) -> Result<Value> {
    // Until opset 11 there was one way: asymmetric, and to the pixel below unless the image shrinks.
    let is_old = node.opset < 11;
    let transform = if is_old {
        CoordinateTransform::Asymmetric
    } else {
        transform(node)?
    };
    let axes = axes(g, node, matches!(transform, CoordinateTransform::Crop { .. }))?;
    let grows = axes.iter().any(|axis| axis.scale > 1.0);
    let shrinks = axes.iter().any(|axis| axis.scale < 1.0);
    let old_rounding = if shrinks { Rounding::Ceil } else { Rounding::Floor };
    let rounding = if is_old {
        old_rounding
    } else {
        node.choice("nearest_mode", &ROUNDINGS)?
    };
    let modes = [
        ("nearest", Interpolation::Nearest(rounding)),
        ("linear", Interpolation::Linear),
        ("cubic", Interpolation::Cubic(node.float("cubic_coeff_a", -0.75)?)),
    ];
    let filter = nn::Filter {
        interpolation: node.choice("mode", &modes)?,
        excludes_outside: node.flag("exclude_outside", false)?,
        antialias: node.flag("antialias", false)?,
    };
    if is_old && grows && shrinks && matches!(filter.interpolation, Interpolation::Nearest(_)) {
        return Err(NodeError::unsupported(
            "it both grows and shrinks",
            "Export the model with opset 11 or later.",
        ));
    }
    nn::resize(
        g,
        node.input(0)?,
        &nn::ResizeParams {
            axes,
            transform,
            filter,
        },
    )
}

fn transform(node: &Node) -> Result<CoordinateTransform> {
    let transforms = [
        ("half_pixel", CoordinateTransform::HalfPixel),
        ("pytorch_half_pixel", CoordinateTransform::HalfPixelOrFirst),
        ("align_corners", CoordinateTransform::AlignCorners),
        ("asymmetric", CoordinateTransform::Asymmetric),
        ("tf_half_pixel_for_nn", CoordinateTransform::HalfPixelUnshifted),
        ("half_pixel_symmetric", CoordinateTransform::HalfPixelSymmetric),
        (
            "tf_crop_and_resize",
            CoordinateTransform::Crop {
                fill: node.float("extrapolation_value", 0.0)?,
            },
        ),
    ];
    node.choice("coordinate_transformation_mode", &transforms)
}

/// How each axis of the input changes, from the node's scales or sizes.
fn axes(g: &Graph, node: &Node, crops: bool) -> Result<Vec<AxisResize>> {
    let shape = &g.ty(node.input(0)?).shape;
    let listed = match node.ints("axes")? {
        Some(axes) => resolve_axes(&axes, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let scales = match node.opset {
        ..9 => node.floats("scales")?,
        9 | 10 => Some(node.constant(g, 1)?.to_f32()),
        _ => node.optional_constant(g, 2)?.map(|scales| scales.to_f32()),
    };
    let scales = scales.filter(|scales| scales.len() == listed.len());
    let mut region = Vec::new();
    // The region is there for any way of sampling, and counts only for one.
    if node.opset >= 11 && node.optional(1).is_some() && crops {
        region = node.constant(g, 1)?.to_f32();
    }
    ensure!(
        !crops || region.len() == 2 * listed.len(),
        "its roi does not fit its axes"
    );
    let wanted = sizes("size", &node.optional_list(g, 3)?.unwrap_or_default(), 1)?;
    ensure!(
        scales.is_some() != (wanted.len() == listed.len()),
        "it needs either a scale or a size for each axis"
    );

    type Pick = Option<fn(f32, f32) -> f32>;
    let policies: [(&str, Pick); 3] = [
        ("stretch", None),
        ("not_larger", Some(f32::min)),
        ("not_smaller", Some(f32::max)),
    ];
    let ratios = wanted
        .iter()
        .zip(&listed)
        .map(|(&to, &axis)| to as f32 / shape[axis] as f32);
    let common_scale = node
        .choice("keep_aspect_ratio_policy", &policies)?
        .and_then(|pick| ratios.reduce(pick));

    let mut axes: Vec<_> = shape.iter().map(|&size| AxisResize::kept(size)).collect();
    for (index, &axis) in listed.iter().enumerate() {
        let from = shape[axis];
        axes[axis] = match (&scales, common_scale) {
            (Some(scales), _) => AxisResize::by_scale(from, scales[index]),
            (None, Some(scale)) => AxisResize {
                to: (from as f32 * scale).round() as usize,
                ..AxisResize::by_scale(from, scale)
            },
            (None, None) => AxisResize::to_size(from, wanted[index]),
        };
        if crops {
            axes[axis].crop = [region[index], region[listed.len() + index]];
        }
    }
    Ok(axes)
}
