//! The losses, which models that score a given text or label end in.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Binary, Gather, Reduction, Softmax, Unary},
};
use hexlift_tensor::DType;

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("NegativeLogLikelihoodLoss", One(|g, n| negative_log_likelihood(g, n, n.input(0)?))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let scores = node.input(0)?;
    ensure!(g.rank(scores) >= 2, "the input {} has no classes", g.ty(scores));
    let logarithms = g.apply(Softmax { axis: 1, log: true }, &[scores])?;
    Ok(vec![negative_log_likelihood(g, node, logarithms)?, logarithms])
}

fn negative_log_likelihood(g: &mut Graph, node: &Node, logarithms: Value) -> Result<Value> {
    let mut labels = g.cast(node.input(1)?, DType::Int64)?;
    let mut weights = g.filled(g.dtype(logarithms), &g.shape(labels), 1.0)?;
    if let Some(ignored) = node.int("ignore_index")? {
        let counts = g.with_scalar(Binary::NotEqual, labels, ignored as f64)?;
        (labels, weights) = (g.keep_where(counts, labels, 0.0)?, g.cast(counts, g.dtype(weights))?);
    }
    if let Some(of_classes) = node.optional(2) {
        g.dims::<1>(of_classes)?;
        weights = g.apply(Gather { axis: 0 }, &[of_classes, labels]).and_then(|own| g.mul(weights, own))?;
    }
    let picked = g.unsqueeze(labels, 1).and_then(|labels| g.pick(logarithms, labels, 1))?;
    let weighted = g.squeeze(picked, &[1]).and_then(|picked| g.mul(picked, weights))?;
    let losses = g.unary(Unary::Neg, weighted)?;
    let mut total = |kind: Reduction, x: Value| {
        let flat = g.reshape(x, &[g.ty(x).elements()])?;
        g.reduce(kind, flat, &[0]).and_then(|total| g.reshape(total, &[]))
    };
    match node.choice("reduction", &[("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)])? {
        None => Ok(losses),
        Some(Reduction::Sum) => total(Reduction::Sum, losses),
        // The ratio of two means, since sums could overflow fp16.
        Some(mean) => {
            let (loss, weight) = (total(mean, losses)?, total(mean, weights)?);
            g.div(loss, weight)
        }
    }
}
