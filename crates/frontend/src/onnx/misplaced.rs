//! Finds the NPU's nodes that have to move to the CPU after all.

use std::collections::HashSet;

use hexlift_onnx::proto;

use super::{
    place::{PlacedNode, Placement, Placer},
    split::Boundaries,
};

/// A call to the NPU costs more than these operators do anywhere.
const TRIVIAL: &str = "Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze";
/// These operators can make a NaN or an infinity of finite numbers.
const PARTIAL: &str =
    "Acos Acosh Asin Atanh Div Exp Log LogSoftmax LpNormalization Mod Pow Reciprocal ReduceLogSum Softmax Sqrt";
/// A model tests for a NaN near where it arises. To follow it through layers would leave nothing on the NPU.
const LAYERS: &str = "Attention Conv ConvTranspose Einsum GRU Gemm LSTM LayerNormalization MatMul RNN";

fn is_among(list: &str, node: &proto::Node) -> bool {
    list.split(' ').any(|op_type| op_type == node.op_type)
}

/// Returns each such node's label, with the reason.
pub(super) fn misplaced<'a>(
    placer: &Placer<'a>,
    nodes: &[PlacedNode<'a>],
    boundaries: &Boundaries,
) -> Vec<(String, String)> {
    let on_npu = || nodes.iter().filter(|placed| placed.is_on_npu());
    let worthwhile: HashSet<_> = on_npu()
        .filter(|placed| !is_among(TRIVIAL, placed.node))
        .map(|placed| placed.partition)
        .collect();
    let tested = tested_for_nan(placer, nodes);
    let rescaling = rescaling_sums(nodes);

    let mut misplaced = Vec::new();
    for PlacedNode { node, partition, .. } in on_npu() {
        let Some(boundary) = boundaries.get(partition) else {
            continue;
        };
        let cannot_leave = |name: &String| boundary.outputs.contains(name.as_str()) && placer.typed(name).is_none();
        let reason = if node.outputs.iter().any(cannot_leave) {
            "its result would have to leave the NPU, and is not a plain tensor"
        } else if tested.contains(node.label()) {
            "its result is tested for NaN or infinity, which the NPU does not give"
        } else if rescaling.contains(node.label()) {
            "it reads sums of integers that can be beyond fp16"
        } else if !worthwhile.contains(partition) {
            "it is not worth a partition of its own"
        } else {
            continue;
        };
        misplaced.push((node.label().to_owned(), reason.to_owned()));
    }
    misplaced
}

/// The nodes on a path from an input or a partial function to an IsNaN or IsInf on the CPU.
fn tested_for_nan<'a>(placer: &Placer<'a>, nodes: &[PlacedNode<'a>]) -> HashSet<&'a str> {
    let carriers = || {
        nodes
            .iter()
            .filter(|placed| placed.placement != Placement::Constant && !is_among(LAYERS, placed.node))
    };
    let may_be_float = |name: &&str| {
        placer
            .typed(name)
            .and_then(|info| info.fixed_type())
            .is_none_or(|ty| ty.dtype.is_float())
    };
    let float_operands = |node: &'a proto::Node| node.reads().into_iter().filter(may_be_float);

    let mut may_be_nan: HashSet<&str> = placer
        .model
        .graph
        .fed_inputs()
        .into_iter()
        .map(|input| input.name.as_str())
        .collect();
    for placed in carriers() {
        let node = placed.node;
        if !placed.is_on_npu() || is_among(PARTIAL, node) || float_operands(node).any(|name| may_be_nan.contains(name))
        {
            may_be_nan.extend(node.outputs.iter().map(String::as_str));
        }
    }

    let mut tested_tensors = HashSet::new();
    let mut found = HashSet::new();
    for placed in carriers().rev() {
        let node = placed.node;
        let is_test = !placed.is_on_npu() && is_among("IsInf IsNaN", node);
        if is_test || node.outputs.iter().any(|name| tested_tensors.contains(name.as_str())) {
            tested_tensors.extend(float_operands(node).filter(|name| may_be_nan.contains(name)));
            found.insert(node.label());
        }
    }
    found
}

/// The Cast and the Mul with which a dynamically quantized layer on the CPU ends.
fn rescaling_sums<'a>(nodes: &[PlacedNode<'a>]) -> HashSet<&'a str> {
    let mut sums = HashSet::new();
    let mut found = HashSet::new();
    for placed in nodes {
        let node = placed.node;
        let makes_sums = !placed.is_on_npu() && is_among("ConvInteger MatMulInteger", node);
        let reads_sums = is_among("Cast Mul", node) && node.inputs.iter().any(|name| sums.contains(name));
        if makes_sums || (reads_sums && node.op_type == "Cast") {
            sums.extend(&node.outputs);
        }
        if reads_sums {
            found.insert(node.label());
        }
    }
    found
}
