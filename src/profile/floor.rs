//! The time that the simulated chip needs for a graph's arithmetic alone, or for its memory traffic alone.

use std::collections::{BTreeSet, HashMap};

use hexlift_compiler::{
    Plan,
    plan::{PlanNode, PlanTensor, Role},
};
use hexlift_target::rates::{BYTES_PER_US, products_per_us};
use serde::{Deserialize, Serialize};

/// Beyond this many times the floor, neither rate explains a time.
const EXPLAINED: f64 = 3.0;

/// What keeps a layer from being faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bound {
    /// Its multiply-accumulates.
    Arithmetic,
    /// Reading its weights.
    Weights,
    /// The size of its inputs and outputs.
    Activations,
    /// None of those: Qualcomm's kernel for this operator and shape is slow.
    Kernel,
}

impl Bound {
    /// Its name, as in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Arithmetic => "arithmetic",
            Self::Weights => "weights",
            Self::Activations => "activations",
            Self::Kernel => "kernel",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Floor {
    arithmetic_us: f64,
    weights_us: f64,
    activations_us: f64,
}

impl Floor {
    pub fn of_plan(plan: &Plan) -> Self {
        let is_port = |tensor: &&PlanTensor| matches!(tensor.role, Role::Input | Role::Output);
        let port_bytes: f64 = plan.tensors.iter().filter(is_port).map(bytes).sum();
        Self {
            activations_us: port_bytes / BYTES_PER_US,
            ..Self::of_nodes(plan, &Vec::from_iter(&plan.nodes))
        }
    }

    /// The floor of some nodes, as if they were a graph of their own.
    pub(super) fn of_nodes(plan: &Plan, nodes: &[&PlanNode]) -> Self {
        let read: BTreeSet<usize> = nodes.iter().flat_map(|node| node.inputs.clone()).collect();
        let written: BTreeSet<usize> = nodes.iter().flat_map(|node| node.outputs.clone()).collect();
        let edges = read.symmetric_difference(&written).map(|&index| &plan.tensors[index]);
        let activation_bytes: f64 = edges.filter(|tensor| tensor.role != Role::Constant).map(bytes).sum();

        let mut weight_bytes = HashMap::<usize, f64>::new();
        for node in nodes {
            for &index in &node.inputs {
                let tensor = &plan.tensors[index];
                if tensor.role != Role::Constant {
                    continue;
                }
                // A lookup reads only the rows that it returns.
                let used = match node.op_type.as_str() {
                    "Gather" => bytes(&plan.tensors[node.outputs[0]]),
                    _ => bytes(tensor),
                };
                let so_far = weight_bytes.entry(index).or_default();
                *so_far = bytes(tensor).min(*so_far + used);
            }
        }
        Self {
            arithmetic_us: nodes.iter().map(|node| arithmetic_us(plan, node)).sum(),
            weights_us: weight_bytes.values().sum::<f64>() / BYTES_PER_US,
            activations_us: activation_bytes / BYTES_PER_US,
        }
    }

    pub fn us(self) -> f64 {
        self.arithmetic_us.max(self.weights_us + self.activations_us)
    }

    /// The floor inside a graph, where activations can stay on the chip.
    pub(super) fn inside_us(self) -> f64 {
        self.arithmetic_us.max(self.weights_us)
    }

    /// What bounds nodes with this floor, if they take this long.
    pub(super) fn bound(self, us: f64) -> Bound {
        if us > EXPLAINED * self.us() {
            Bound::Kernel
        } else if self.arithmetic_us >= self.weights_us.max(self.activations_us) {
            Bound::Arithmetic
        } else if self.weights_us >= self.activations_us {
            Bound::Weights
        } else {
            Bound::Activations
        }
    }
}

pub(super) fn bytes(tensor: &PlanTensor) -> f64 {
    (tensor.ty.elements() * bits(tensor)) as f64 / 8.0
}

fn bits(tensor: &PlanTensor) -> usize {
    let stored = 8 * tensor.ty.dtype.size();
    tensor.quantization.as_ref().map_or(stored, |params| params.bits.into())
}

fn arithmetic_us(plan: &Plan, node: &PlanNode) -> f64 {
    let &[input, weights, ..] = &node.inputs[..] else {
        return 0.0;
    };
    let [input, weights, output] = [input, weights, node.outputs[0]].map(|index| &plan.tensors[index]);
    let channels = |tensor: &PlanTensor| tensor.ty.shape.last().map_or(1, |&size| size.max(1));
    let rows = |tensor: &PlanTensor| tensor.ty.elements() / channels(tensor);
    let products = match node.op_type.as_str() {
        "Conv2d" | "Conv3d" | "DepthWiseConv2d" | "FullyConnected" => rows(output) * weights.ty.elements(),
        "TransposeConv2d" => rows(input) * weights.ty.elements(),
        "MatMul" => output.ty.elements() * channels(input),
        _ => return 0.0,
    };
    let widths = (!input.ty.dtype.is_float()).then(|| [weights, input].map(|tensor| bits(tensor) as u8));
    products as f64 / products_per_us(widths)
}
