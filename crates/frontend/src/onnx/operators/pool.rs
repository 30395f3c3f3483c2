//! Pooling.

use hexlift_ir::{
    Graph, NodeError, Result, Value,
    nn::{self, AverageOver, PixelOrder},
    ops::Reduction,
};

use super::{
    Family,
    Import::{Many, One},
    window::{padding, per_axis, window},
};
use crate::onnx::node::{Node, required};

pub(super) const OPERATORS: Family = &[
    ("AveragePool", One(average_pool)),
    (
        "GlobalAveragePool",
        One(|g, n| nn::global_pool(g, n.input(0)?, Reduction::Mean)),
    ),
    (
        "GlobalLpPool",
        One(|g, n| nn::global_lp_pool(g, n.input(0)?, n.size("p", 2, 1)?)),
    ),
    (
        "GlobalMaxPool",
        One(|g, n| nn::global_pool(g, n.input(0)?, Reduction::Max)),
    ),
    (
        "LpPool",
        One(|g, n| nn::lp_pool(g, n.input(0)?, &pool_params(g, n)?, n.size("p", 2, 1)?)),
    ),
    ("MaxPool", Many(max_pool)),
];

fn pool_params(g: &Graph, node: &Node) -> Result<nn::PoolParams> {
    let axes = nn::spatial_shape(g, node.input(0)?)?.len();
    required("kernel_shape", node.ints("kernel_shape")?)?;
    Ok(nn::PoolParams {
        window: window(node, &per_axis(node, "kernel_shape", axes, 1)?)?,
        padding: padding(node)?,
        rounds_up: node.flag("ceil_mode", false)?,
    })
}

fn max_pool(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let params = pool_params(g, node)?;
    let order = if node.flag("storage_order", false)? {
        PixelOrder::ColumnMajor
    } else {
        PixelOrder::RowMajor
    };
    let mut outputs = vec![nn::max_pool(g, x, &params)?];
    if node.wants_output(1) {
        outputs.push(nn::max_pool_indices(g, x, &params, order)?);
    }
    Ok(outputs)
}

fn average_pool(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let params = pool_params(g, node)?;
    if !node.flag("count_include_pad", false)? {
        return nn::average_pool(g, x, &params, AverageOver::Image);
    }
    let declared = params.declared_window(g, x)?;
    let effective = params.effective_window(g, x)?;
    if declared
        .0
        .iter()
        .zip(&effective.0)
        .any(|(declared, axis)| axis.dilation > 1 && axis.after > declared.after)
    {
        let reason = "its last dilated window overhangs the padding, and ONNX and ONNX Runtime count that differently";
        return Err(NodeError::unsupported(
            reason,
            "Export it with ceil_mode=0 or count_include_pad=0.",
        ));
    }
    nn::average_pool(g, x, &params, AverageOver::PaddedImage)
}
