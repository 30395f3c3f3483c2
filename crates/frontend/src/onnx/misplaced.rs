//! Finds the NPU's nodes that have to move to the CPU after all.

use std::collections::HashSet;

use hexlift_onnx::proto;

use super::{
    place::{Place, Placer},
    split::{Crossings, Placed},
};

/// A call to the NPU costs more than these do anywhere.
const TRIFLES: [&str; 7] = ["Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];

/// What can make a NaN or an infinity of finite numbers.
const PARTIAL: &str =
    "Acos Acosh Asin Atanh Div Exp Log LogSoftmax LpNormalization Mod Pow Reciprocal ReduceLogSum Softmax Sqrt";
/// A model tests for those near where they arise. To follow them through layers would leave nothing on the NPU.
const LAYERS: &str = "Attention Conv ConvTranspose Einsum GRU Gemm LSTM LayerNormalization MatMul RNN";

fn is_among(list: &str, node: &proto::Node) -> bool {
    list.split(' ').any(|op_type| op_type == node.op_type)
}

/// Each node's label, with the reason.
pub(super) fn misplaced<'a>(
    placer: &Placer<'a>,
    nodes: &[Placed<'a>],
    rounds: &[usize],
    crossings: &Crossings,
) -> Vec<(String, String)> {
    let on_npu =
        || nodes.iter().zip(rounds).filter(|((_, place), _)| *place == Place::Npu).map(|(it, round)| (it.0, round));
    let busy: HashSet<_> = on_npu().filter(|(node, _)| !TRIFLES.contains(&&*node.op_type)).map(|it| it.1).collect();
    let (tested, rescaling) = (tested_for_nan(placer, nodes), rescaling_sums(nodes));
    let reason = |(node, round): (&proto::Node, &usize)| {
        let ports = crossings.0.get(round)?;
        let is_stuck = |name: &String| ports.outputs.contains(&**name) && placer.typed(name).is_none();
        let reason = match () {
            () if node.outputs.iter().any(is_stuck) => {
                "its result would have to leave the NPU, and is not a plain tensor"
            }
            () if tested.contains(node.label()) => {
                "its result is tested for NaN or infinity, which the NPU does not give"
            }
            () if rescaling.contains(node.label()) => "it reads sums of integers that can be beyond fp16",
            () if !busy.contains(round) => "it is not worth a partition of its own",
            () => return None,
        };
        Some((node.label().to_owned(), reason.to_owned()))
    };
    on_npu().filter_map(reason).collect()
}

/// The nodes on a way from an input or a partial function to an IsNaN or IsInf on the CPU.
fn tested_for_nan<'a>(placer: &Placer<'a>, nodes: &[Placed<'a>]) -> HashSet<&'a str> {
    let carriers = || nodes.iter().filter(|(node, place)| *place != Place::Constant && !is_among(LAYERS, node));
    let floats = |names: Vec<&'a str>| {
        names
            .into_iter()
            .filter(|name| placer.typed(name).and_then(|it| it.fixed_type()).is_none_or(|it| it.dtype.is_float()))
    };
    let mut suspect: HashSet<&str> = placer.model.graph.fed_inputs().into_iter().map(|it| it.name.as_str()).collect();
    for (node, place) in carriers() {
        if *place != Place::Npu || is_among(PARTIAL, node) || floats(node.reads()).any(|name| suspect.contains(name)) {
            suspect.extend(node.outputs.iter().map(String::as_str));
        }
    }
    let (mut wanted, mut found) = (HashSet::new(), HashSet::new());
    for (node, place) in carriers().rev() {
        let is_test = *place != Place::Npu && is_among("IsInf IsNaN", node);
        if is_test || node.outputs.iter().any(|name| wanted.contains(name.as_str())) {
            wanted.extend(floats(node.reads()).filter(|name| suspect.contains(name)));
            found.insert(node.label());
        }
    }
    found
}

/// The Cast and the Mul with which a dynamically quantized layer on the CPU ends.
fn rescaling_sums<'a>(nodes: &[Placed<'a>]) -> HashSet<&'a str> {
    let (mut sums, mut found) = (HashSet::new(), HashSet::new());
    for (node, place) in nodes {
        let reads_sums = is_among("Cast Mul", node) && node.inputs.iter().any(|name| sums.contains(name));
        if (*place != Place::Npu && is_among("ConvInteger MatMulInteger", node))
            || (reads_sums && node.op_type == "Cast")
        {
            sums.extend(&node.outputs);
        }
        found.extend(reads_sums.then(|| node.label()));
    }
    found
}
