//! Operators that write to indexed places.

use hexlift_ir::{
    Graph, Result, Value,
    nn::{self, ScatterReduction},
};

use super::{Family, Import::One, window::window};
use crate::onnx::node::{Node, required, sizes};

pub(super) const OPERATORS: Family = &[
    ("Col2Im", One(col_to_image)),
    ("MaxUnpool", One(max_unpool)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    (
        "ScatterND",
        One(|g, n| nn::scatter_nd(g, n.input(0)?, &scatter_params(n)?)),
    ),
    ("TensorScatter", One(tensor_scatter)),
];

fn scatter_params(node: &Node) -> Result<nn::ScatterParams> {
    let reductions = [
        ("none", None),
        ("add", Some(ScatterReduction::Add)),
        ("mul", Some(ScatterReduction::Mul)),
        ("max", Some(ScatterReduction::Max)),
        ("min", Some(ScatterReduction::Min)),
    ];
    Ok(nn::ScatterParams {
        indices: node.input(1)?,
        updates: node.input(2)?,
        reduction: node.choice("reduction", &reductions)?,
        index_mode: node.index_mode,
    })
}

fn scatter_elements(g: &mut Graph, node: &Node) -> Result<Value> {
    let data = node.input(0)?;
    nn::scatter_elements(g, data, node.axis(0, g.rank(data))?, &scatter_params(node)?)
}

fn tensor_scatter(g: &mut Graph, node: &Node) -> Result<Value> {
    let cache = node.input(0)?;
    let params = nn::CacheWriteParams {
        axis: node.axis(-2, g.rank(cache))?,
        starts: node.optional(2),
        is_circular: node.choice("mode", &[("linear", false), ("circular", true)])?,
    };
    nn::write_to_cache(g, cache, node.input(1)?, &params)
}

fn max_unpool(g: &mut Graph, node: &Node) -> Result<Value> {
    let kernel = sizes("size", &required("kernel_shape", node.ints("kernel_shape")?)?, 1)?;
    let shape = node
        .optional_list(g, 2)?
        .map(|shape| sizes("size", &shape, 1))
        .transpose()?;
    nn::max_unpool(
        g,
        node.input(0)?,
        node.input(1)?,
        &window(node, &kernel)?,
        shape.as_deref(),
    )
}

fn col_to_image(g: &mut Graph, node: &Node) -> Result<Value> {
    let image = sizes("size", &node.list(g, 1)?, 1)?;
    let kernel = sizes("size", &node.list(g, 2)?, 1)?;
    nn::col_to_image(g, node.input(0)?, &image, &window(node, &kernel)?)
}
