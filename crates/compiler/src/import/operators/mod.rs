//! The ONNX operators that hexlift reads, one file for each family.

mod activation;
mod arithmetic;
mod constant;
mod conv;
mod indexing;
mod matmul;
mod normalization;
mod pool;
mod quantized;
mod reduction;
mod resize;
mod shape;
mod slicing;
mod window;

use hexlift_onnx::proto;

use super::node::Node;
use crate::{
    graph::{Graph, Value},
    refusal::{MOVE_OUT, Refusal, Result},
};

/// Adds the core operators for one ONNX node.
#[derive(Clone, Copy)]
pub(super) enum Import {
    One(fn(&mut Graph, &Node) -> Result<Value>),
    Many(fn(&mut Graph, &Node) -> Result<Vec<Value>>),
    /// Is told whether an input has 4 bits, and tells whether its result has.
    Steps(fn(&mut Graph, &Node, bool) -> Result<(Value, bool)>),
    /// Picks the subgraph that stands for the node.
    Branch(for<'a> fn(&Graph, &Node<'a>) -> Result<&'a proto::Graph>),
}

type Family = &'static [(&'static str, Import)];

const FAMILIES: [Family; 13] = [
    activation::OPERATORS,
    arithmetic::OPERATORS,
    constant::OPERATORS,
    conv::OPERATORS,
    indexing::OPERATORS,
    matmul::OPERATORS,
    normalization::OPERATORS,
    pool::OPERATORS,
    quantized::OPERATORS,
    reduction::OPERATORS,
    resize::OPERATORS,
    shape::OPERATORS,
    slicing::OPERATORS,
];

/// The ONNX operators that hexlift reads, in alphabetical order. It may refuse some uses of them.
pub fn supported_operators() -> Vec<&'static str> {
    let mut names: Vec<_> =
        FAMILIES.into_iter().chain([quantized::MICROSOFT]).flatten().map(|&(name, _)| name).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Imports a node as the standard operator of this name, which has one output.
fn import_as(op_type: &str, g: &mut Graph, node: &Node) -> Result<Value> {
    match FAMILIES.into_iter().flatten().find(|(name, _)| *name == op_type) {
        Some((_, Import::One(import))) => import(g, node),
        _ => unreachable!("{op_type} is a standard operator with one output"),
    }
}

pub(super) fn find(node: &proto::Node) -> Result<Import> {
    let named = |(name, _): &&(&str, Import)| *name == node.op_type;
    if let Some(&(_, import)) = quantized::MICROSOFT.iter().find(named).filter(|_| node.domain == "com.microsoft") {
        return Ok(import);
    }
    if !matches!(node.domain.as_str(), "" | "ai.onnx") {
        let advice = "Export the model with standard operators only, before any optimizer has fused them.";
        return Err(Refusal::unsupported(
            format!("hexlift does not have this operator of the domain `{}`", node.domain),
            advice,
        ));
    }
    let found = FAMILIES.into_iter().flatten().find(named);
    found.map(|&(_, import)| import).ok_or_else(|| {
        let advice = match node.op_type.as_str() {
            name if name.contains("Quantize") || name.ends_with("Integer") => {
                "The NPU needs fixed scales. Compile the float model with --precision and --calibration."
            }
            name if name.starts_with("Random") => "Export the model in eval mode, or pass the noise in as an input.",
            "Loop" | "Scan" | "LSTM" | "GRU" | "RNN" => "Unroll the loop in the model, or export one step of it.",
            "Compress" | "NonMaxSuppression" | "NonZero" | "Unique" => {
                "The size of its result depends on the data. End the model before it, and do this step in the app."
            }
            _ => MOVE_OUT,
        };
        Refusal::unsupported("hexlift does not support this operator", advice)
    })
}
