//! Normalizations.

use hexlift_ir::{Graph, NodeError, Result, Value, ensure, nn, ops::Norm};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::{Node, resolve_axes};

pub(super) const OPERATORS: Family = &[
    ("BatchNormalization", One(batch_norm)),
    (
        "GroupNormalization",
        One(|g, n| group_norm(g, n, n.count("num_groups")?)),
    ),
    ("InstanceNormalization", One(instance_norm)),
    ("LayerNormalization", Many(|g, n| layer_norm(g, n, Norm::Layer))),
    ("LRN", One(local_response_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", Many(|g, n| layer_norm(g, n, Norm::Rms))),
    // ONNX Runtime writes its own name for it into the standard domain.
    ("SimplifiedLayerNormalization", Many(|g, n| layer_norm(g, n, Norm::Rms))),
];

fn batch_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    if node.flag("training_mode", false)? || node.output_count() > 1 {
        return Err(NodeError::unsupported(
            "it is in training mode",
            "Call model.eval() before exporting.",
        ));
    }
    // It only updates the statistics in training.
    node.ignore("momentum");
    ensure!(
        node.flag("spatial", true)?,
        "hexlift knows it only with statistics for each channel"
    );
    let params = nn::BatchNormParams {
        scale: node.input(1)?,
        bias: node.input(2)?,
        mean: node.input(3)?,
        variance: node.input(4)?,
        epsilon: node.float("epsilon", 1e-5)?,
    };
    nn::batch_norm(g, node.input(0)?, &params)
}

fn layer_norm(g: &mut Graph, node: &Node, norm: Norm) -> Result<Vec<Value>> {
    // The NPU chooses the precision of the statistics itself.
    node.ignore("stash_type");
    let x = node.input(0)?;
    let params = nn::LayerNormParams {
        norm,
        first_axis: node.axis(-1, g.rank(x))?,
        epsilon: node.float("epsilon", 1e-5)?,
    };
    let affine = nn::Affine {
        scale: node.input(1)?,
        bias: if norm == Norm::Layer { node.optional(2) } else { None },
    };
    let nn::LayerNormOutputs {
        output,
        mean,
        inverse_deviation,
    } = nn::layer_norm(g, x, affine, &params)?;
    Ok(if norm == Norm::Layer {
        vec![output, mean, inverse_deviation]
    } else {
        vec![output, inverse_deviation]
    })
}

fn mean_variance_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let axes = resolve_axes(&node.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]), g.rank(x))?;
    nn::mean_variance_norm(g, x, &axes, node.float("epsilon", 1e-9)?)
}

fn local_response_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let params = nn::LocalResponseParams {
        span: node.count("size")?,
        bias: node.float("bias", 1.0)?,
        alpha: node.float("alpha", 1e-4)?,
        beta: node.float("beta", 0.75)?,
    };
    nn::local_response_norm(g, node.input(0)?, &params)
}

fn instance_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    nn::spatial_shape(g, x)?;
    group_norm(g, node, g.ty(x).shape[1])
}

fn group_norm(g: &mut Graph, node: &Node, groups: usize) -> Result<Value> {
    // The NPU chooses the precision of the statistics itself.
    node.ignore("stash_type");
    let params = nn::GroupNormParams {
        groups,
        scale: node.input(1)?,
        bias: node.input(2)?,
        is_affine_per_group: node.opset < 21,
        epsilon: node.float("epsilon", 1e-5)?,
    };
    nn::group_norm(g, node.input(0)?, &params)
}

fn lp_norm(g: &mut Graph, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let p = node.int("p")?.unwrap_or(2);
    ensure!(p == 1 || p == 2, "its p is {p}, not 1 or 2");
    let axis = node.axis(-1, g.rank(x))?;
    if p == 1 {
        nn::l1_normalize(g, x, axis)
    } else {
        nn::l2_normalize(g, x, axis)
    }
}
