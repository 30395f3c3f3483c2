//! `--pin`: what follows a length that depends on the data is computed at a fixed maximum.
//!
//! Each such tensor then holds the model's values at the start of its padded axes, and anything after them. `probe`
//! finds those axes, `rules` says which nodes would read the padding, and `rewrite` masks it for them, or else runs them
//! at the true length on the CPU. The outputs are cut to their true lengths.

mod lengths;
mod padded;
mod probe;
mod rewrite;
mod rules;
mod selections;

use std::collections::{BTreeMap, HashSet};

use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::{Model, dtype_from_code, proto};
use hexlift_tensor::{DType, Tensor};

pub use self::padded::count_name;
pub(super) use self::padded::pad;
use self::probe::Probes;
use super::{ancestors, attribute, names};
use crate::{
    InferTypes, InputShapes, Split,
    onnx::survey::{Survey, is_one_integer, only_open_axis},
};

/// Slice and Pad take their bounds as inputs from this opset on.
const OLDEST_OPSET: i64 = 11;
/// The sizes are told apart by three lengths up to the maximum.
const LEAST: usize = 4;
/// The check of a length is a table with an entry for each.
const MOST: usize = 1 << 22;

#[derive(Clone)]
pub(crate) struct Pin {
    pub tensor: String,
    most: usize,
    /// The axis that has the length. `None` if the tensor is the length.
    axis: Option<usize>,
    /// The nodes that it needs on the CPU, each with the reason.
    pub cpu_nodes: BTreeMap<String, String>,
}

/// The parts of the name of the node that fails on a length over the maximum. ONNX Runtime's error shows that name.
const GUARD: [&str; 2] = ["the length of `", "` is over the maximum that it was pinned at, "];

/// If a node is the one that checks a pinned length, which is its second input: the pinned tensor and the maximum.
pub fn guarded_length(node: &proto::Node) -> Option<(&str, usize)> {
    let (tensor, most) = node.name.strip_prefix(GUARD[0])?.rsplit_once(GUARD[1])?;
    Some((tensor, most.parse().ok()?)).filter(|_| node.op_type == "Gather" && node.inputs.len() == 2)
}

/// Fails if a pinned length is over its maximum.
pub fn check_pin(tensor: &str, length: i64, most: usize) -> Result<()> {
    if length <= most as i64 {
        return Ok(());
    }
    let message =
        format!("with this input the length of `{tensor}` is {length}, and it is pinned at a maximum of {most}");
    let fix = format!("Pass a shorter input, or compile again with a maximum of {length} or more.");
    Err(Error::bad_input(Code::InputMismatch, message, fix))
}

impl Pin {
    /// Fails if the pinned tensor, as the model itself computes it, is over the maximum.
    pub fn check(&self, tensor: &Tensor) -> Result<()> {
        let length = self
            .axis
            .map_or_else(|| tensor.to_i64()[0], |axis| tensor.shape()[axis] as i64);
        check_pin(&self.tensor, length, self.most)
    }

    /// How the names of the nodes that it adds begin.
    pub fn prefix(&self) -> String {
        // A pattern such as `/encoder/*` means the model's own nodes, and must not match these.
        format!("pin/{}", self.tensor)
    }

    /// What the nodes read in place of the pinned tensor.
    fn stand_in(&self) -> String {
        format!("{}/pinned", self.tensor)
    }
}

/// The pins in the order in which their tensors are computed.
pub(super) fn in_order<'a>(graph: &proto::Graph, pins: &'a BTreeMap<String, usize>) -> Result<Vec<(&'a str, usize)>> {
    for name in pins.keys() {
        names::find(graph, "the pin", name)?;
    }
    let found = names::tensors(graph).filter_map(|name| pins.get_key_value(name));
    Ok(found.map(|(name, &most)| (name.as_str(), most)).collect())
}

fn cannot_pin(tensor: &str, why: &str, fix: &str) -> Error {
    Error::bad_input(Code::Usage, format!("`{tensor}` cannot be pinned: {why}"), fix)
}

fn check_limits(model: &Model, tensor: &str, most: usize) -> Result<()> {
    let opset = model.opset.unwrap_or_default();
    if opset < OLDEST_OPSET {
        let message = format!("a pin needs opset {OLDEST_OPSET} or later, and the model uses {opset}");
        let fix = "Export it with a newer opset, or convert it with onnx.version_converter.convert_version(model, 17).";
        return Err(Error::refused(Code::OpsetUnsupported, message, fix));
    }
    if !(LEAST..=MOST).contains(&most) {
        return Err(cannot_pin(
            tensor,
            &format!("the maximum is {most}"),
            &format!("Give one from {LEAST} to {MOST}."),
        ));
    }
    Ok(())
}

pub(super) fn pin(model: &mut Model, tensor: &str, most: usize, infer: &mut InferTypes) -> Result<Pin> {
    check_limits(model, tensor, most)?;
    let cannot = |why: &str, fix: &str| cannot_pin(tensor, why, fix);
    let other =
        "Name the integer that is the length, or the first tensor that has it. A build without the pin suggests one.";
    let unpinned = Survey::of(model, &InputShapes::default(), infer)?;
    let info = unpinned.info(tensor);
    let dtype = unpinned.dtype(tensor);
    let axis = info.and_then(only_open_axis);
    let is_length = unpinned.ty(tensor).is_some_and(|ty| is_one_integer(&ty));
    let (Some(info), Some(dtype), true) = (info, dtype, is_length || axis.is_some()) else {
        return Err(cannot(
            "it is neither one integer, nor a tensor with one axis that depends on the data",
            other,
        ));
    };
    if unpinned.constant(tensor).is_some() {
        return Err(cannot("it does not depend on the data", other));
    }
    let mut pin = Pin {
        tensor: tensor.to_owned(),
        most,
        axis,
        cpu_nodes: BTreeMap::new(),
    };

    let stand_in = pin.stand_in();
    for node in &mut model.graph.nodes {
        names::redirect(node, tensor, &stand_in);
    }
    let probes = Probes::of(model, &pin, info, dtype, infer)?;
    if !model
        .graph
        .nodes
        .iter()
        .flat_map(|node| &node.outputs)
        .any(|name| unpinned.ty(name).is_none() && probes.ty(name).is_some())
    {
        return Err(cannot("no other tensor gets a fixed shape by it", other));
    }
    (model.graph, pin.cpu_nodes) = rewrite::rewrite(model, &pin, &probes);
    Ok(pin)
}

/// The NPU's nodes whose floats are rounded into a pinned length, with the reason to leave them to the CPU: one error
/// in the last bit would shift all that follows. There are none if they are over a quarter of the model's work.
pub(super) fn rounded_into_lengths(graph: &proto::Graph, pins: &[Pin], split: &Split) -> Vec<(String, String)> {
    let deciding = ancestors(graph, pins.iter().map(|pin| pin.tensor.as_str()));
    let rounds = |node: &proto::Node| {
        let to = attribute(node, "to").and_then(|to| dtype_from_code(to.int? as i32).ok());
        matches!(node.op_type.as_str(), "Ceil" | "Floor" | "Round") || to.is_some_and(DType::is_integer)
    };
    let decides = |node: &&proto::Node| node.outputs.iter().any(|name| deciding.contains(name.as_str()));
    if !graph.nodes.iter().filter(decides).any(rounds) {
        return Vec::new();
    }
    let mut labels: HashSet<_> = graph.nodes.iter().filter(decides).map(proto::Node::label).collect();
    let rounded = graph.nodes.iter().filter(decides).filter(|node| rounds(node));
    labels.extend(comparing(graph, rounded.flat_map(|node| &node.outputs), split));

    let all = || (0..split.partition_count()).flat_map(|partition| split.npu_nodes(partition));
    let moved: Vec<_> = all().filter(|label| labels.contains(label)).collect();
    let on_cpu: u64 = split.cpu_nodes.iter().filter_map(|node| node.multiplications).sum();
    if 4 * split.multiplications_of(moved.iter().copied()) >= split.multiplications_of(all()) + on_cpu {
        return Vec::new();
    }
    let reason = "a pinned length is rounded from its result, and the NPU's error could change that length";
    moved
        .into_iter()
        .map(|label| (label.to_owned(), reason.to_owned()))
        .collect()
}

/// The nodes that lead from some whole numbers to a comparison of them, through no layer. Such numbers are often equal,
/// as where a frame meets the end of a phoneme, and fixed point would then decide either way.
fn comparing<'a>(graph: &'a proto::Graph, numbers: impl Iterator<Item = &'a String>, split: &Split) -> Vec<&'a str> {
    let on_npu: HashSet<_> = (0..split.partition_count())
        .flat_map(|partition| split.npu_nodes(partition))
        .collect();
    let mut derived: HashSet<&str> = numbers.map(String::as_str).collect();
    let mut compared = Vec::new();
    for node in &graph.nodes {
        let is_plain = on_npu.contains(node.label()) && split.multiplications_of([node.label()].into_iter()) == 0;
        if is_plain && node.reads().iter().any(|name| derived.contains(name)) {
            let results = node.outputs.iter().map(String::as_str);
            if ["Equal", "Greater", "Less"]
                .iter()
                .any(|kind| node.op_type.starts_with(kind))
            {
                compared.extend(results);
            } else {
                derived.extend(results);
            }
        }
    }
    let before = ancestors(graph, compared.iter().copied());
    derived.extend(compared);
    let is_between = |name: &String| derived.contains(name.as_str()) && before.contains(name.as_str());
    graph
        .nodes
        .iter()
        .filter(|node| node.outputs.iter().any(is_between))
        .map(proto::Node::label)
        .collect()
}
