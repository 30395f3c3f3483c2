//! The operators on images that have no weights: pools, resizing, and the moves between space and other axes.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{
        self, AverageOver, AxisResize, BlockOrder, CoordinateTransform, Filling, Interpolation, PoolParams, Rounding,
    },
    ops::Unary,
};

use super::{
    Family,
    Import::{Moves, One},
    activation::fused,
    layers::{padding, window},
    slicing::margins,
};
use crate::tflite::node::Node;

pub(super) const OPERATORS: Family = &[
    ("AVERAGE_POOL_2D", One(|g, n| pool(g, n, average))),
    ("BATCH_TO_SPACE_ND", Moves(batch_to_space)),
    ("DEPTH_TO_SPACE", Moves(|g, n| in_blocks(g, n, nn::depth_to_space))),
    ("L2_POOL_2D", One(|g, n| pool(g, n, root_mean_square))),
    ("LOCAL_RESPONSE_NORMALIZATION", One(local_response_norm)),
    ("MAX_POOL_2D", Moves(|g, n| pool(g, n, nn::max_pool))),
    ("RESIZE_BILINEAR", One(|g, n| resize(g, n, false))),
    ("RESIZE_NEAREST_NEIGHBOR", Moves(|g, n| resize(g, n, true))),
    ("SPACE_TO_BATCH_ND", Moves(space_to_batch)),
    ("SPACE_TO_DEPTH", Moves(|g, n| in_blocks(g, n, nn::space_to_depth))),
];

fn pool(g: &mut Graph, node: &Node, build: fn(&mut Graph, Value, &PoolParams) -> Result<Value>) -> Result<Value> {
    let params = PoolParams {
        window: window(node, &[node.size("filter_height")?, node.size("filter_width")?])?,
        padding: padding(node)?,
        rounds_up: false,
    };
    let result = nn::channels_last(g, node.input(0)?, |g, x| build(g, x, &params))?;
    fused(g, node, result)
}

fn average(g: &mut Graph, x: Value, params: &PoolParams) -> Result<Value> {
    nn::average_pool(g, x, params, AverageOver::Image)
}

fn root_mean_square(g: &mut Graph, x: Value, params: &PoolParams) -> Result<Value> {
    let squares = g.mul(x, x)?;
    let mean = average(g, squares, params)?;
    g.unary(Unary::Sqrt, mean)
}

fn local_response_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let span = 2 * node.size("radius")? + 1;
    let params = nn::LocalResponseParams {
        span,
        bias: node.float("bias")?,
        // Here it weights the sum, and not the mean.
        alpha: node.float("alpha")? * span as f32,
        beta: node.float("beta")?,
    };
    nn::channels_last(g, node.input(0)?, |g, x| nn::local_response_norm(g, x, &params))
}

fn resize(g: &mut Graph, node: &Node, is_nearest: bool) -> Result<Value> {
    let x = node.input(0)?;
    let [batch, height, width, channels] = g.dims(x)?;
    let size = node.sizes(g, 1)?;
    ensure!(
        size.len() == 2 && !size.contains(&0),
        "{size:?} is not a height and a width"
    );
    let (aligns_corners, has_centres) = (node.flag("align_corners"), node.flag("half_pixel_centers"));
    ensure!(!(aligns_corners && has_centres), "it aligns both corners and centres");
    let (transform, rounding) = match (aligns_corners, has_centres) {
        (true, _) => (CoordinateTransform::AlignCorners, Rounding::HalfUp),
        (_, true) if is_nearest => (CoordinateTransform::HalfPixelUnshifted, Rounding::Floor),
        (_, true) => (CoordinateTransform::HalfPixel, Rounding::Floor),
        _ => (CoordinateTransform::Asymmetric, Rounding::Floor),
    };
    let params = nn::ResizeParams {
        axes: vec![
            AxisResize::kept(batch),
            AxisResize::kept(channels),
            AxisResize::to_size(height, size[0]),
            AxisResize::to_size(width, size[1]),
        ],
        transform,
        filter: nn::Filter {
            interpolation: if is_nearest {
                Interpolation::Nearest(rounding)
            } else {
                Interpolation::Linear
            },
            excludes_outside: false,
            antialias: false,
        },
    };
    nn::channels_last(g, x, |g, x| nn::resize(g, x, &params))
}

fn in_blocks(
    g: &mut Graph,
    node: &Node,
    build: fn(&mut Graph, Value, usize, BlockOrder) -> Result<Value>,
) -> Result<Value> {
    let block = node.size("block_size")?;
    nn::channels_last(g, node.input(0)?, |g, x| build(g, x, block, BlockOrder::ByPixel))
}

fn space_to_batch(g: &mut Graph, node: &Node) -> Result<Value> {
    let (x, block) = (node.input(0)?, node.sizes(g, 1)?);
    let amounts = margins(g, node, 2, 1..1 + block.len())?;
    let zero = g.scalar(x, 0.0);
    let padded = nn::pad(g, x, &amounts, Filling::Value(zero))?;
    nn::space_to_batch(g, padded, &block)
}

fn batch_to_space(g: &mut Graph, node: &Node) -> Result<Value> {
    let block = node.sizes(g, 1)?;
    let mut crops = margins(g, node, 2, 1..1 + block.len())?;
    for crop in &mut crops {
        (crop.before, crop.after) = (-crop.before, -crop.after);
    }
    let whole = nn::batch_to_space(g, node.input(0)?, &block)?;
    nn::pad(g, whole, &crops, Filling::Edge)
}
