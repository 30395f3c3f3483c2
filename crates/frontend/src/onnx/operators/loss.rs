//! The losses, which models that score a given text or label end in.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    nn::{self, LossReduction},
};

use super::{
    Family,
    Import::{Many, One},
};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    (
        "NegativeLogLikelihoodLoss",
        One(|g, n| negative_log_likelihood(g, n, n.input(0)?)),
    ),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let scores = node.input(0)?;
    ensure!(g.rank(scores) >= 2, "the input {} has no classes", g.ty(scores));
    let log_probabilities = nn::log_softmax(g, scores, 1)?;
    Ok(vec![
        negative_log_likelihood(g, node, log_probabilities)?,
        log_probabilities,
    ])
}

fn negative_log_likelihood(g: &mut Graph, node: &Node, log_probabilities: Value) -> Result<Value> {
    let reductions = [
        ("mean", LossReduction::Mean),
        ("sum", LossReduction::Sum),
        ("none", LossReduction::None),
    ];
    let params = nn::LossParams {
        class_weights: node.optional(2),
        ignored_label: node.int("ignore_index")?,
        reduction: node.choice("reduction", &reductions)?,
    };
    nn::negative_log_likelihood(g, log_probabilities, node.input(1)?, &params)
}
