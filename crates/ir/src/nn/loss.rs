//! The losses, which models that score a given text or label end in.

use hexlift_tensor::DType;

use crate::{
    error::Result,
    graph::Graph,
    ops::{Binary, Gather, Reduction, Unary},
    value::Value,
};

/// How the losses of all samples are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LossReduction {
    /// Their sum, divided by the sum of their weights.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Each is kept.
    None,
}

/// The options of [`negative_log_likelihood`].
#[derive(Clone, Copy, Debug, Default)]
pub struct LossParams {
    /// A vector with the weight of each class.
    pub class_weights: Option<Value>,
    /// The samples with this label have no weight.
    pub ignored_label: Option<i64>,
    /// How the samples are combined.
    pub reduction: LossReduction,
}

/// The loss of `labels[batch, ..]` under `log_probabilities[batch, classes, ..]`.
pub fn negative_log_likelihood(
    g: &mut Graph,
    log_probabilities: Value,
    labels: Value,
    params: &LossParams,
) -> Result<Value> {
    let mut labels = g.cast(labels, DType::Int64)?;
    let mut weights = g.filled(g.dtype(log_probabilities), &g.shape(labels), 1.0)?;
    if let Some(ignored) = params.ignored_label {
        let is_counted = g.with_scalar(Binary::NotEqual, labels, ignored as f64)?;
        labels = g.keep_where(is_counted, labels, 0.0)?;
        weights = g.cast(is_counted, g.dtype(weights))?;
    }
    if let Some(class_weights) = params.class_weights {
        g.dims::<1>(class_weights)?;
        let of_labels = g.apply(Gather { axis: 0 }, &[class_weights, labels])?;
        weights = g.mul(weights, of_labels)?;
    }
    let labels = g.unsqueeze(labels, 1)?;
    let picked = g.take_along_axis(log_probabilities, labels, 1)?;
    let picked = g.squeeze(picked, &[1])?;
    let weighted = g.mul(picked, weights)?;
    let losses = g.unary(Unary::Neg, weighted)?;
    match params.reduction {
        LossReduction::None => Ok(losses),
        LossReduction::Sum => reduce_all(g, Reduction::Sum, losses),
        LossReduction::Mean => {
            // It is the ratio of two means, since sums could overflow fp16.
            let loss = reduce_all(g, Reduction::Mean, losses)?;
            let weight = reduce_all(g, Reduction::Mean, weights)?;
            g.div(loss, weight)
        }
    }
}

fn reduce_all(g: &mut Graph, kind: Reduction, x: Value) -> Result<Value> {
    let flat = g.reshape(x, &[g.ty(x).elements()])?;
    let total = g.reduce(kind, flat, &[0])?;
    g.reshape(total, &[])
}
