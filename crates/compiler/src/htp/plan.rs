//! The plan: a QNN graph as plain data, ready to be handed to Qualcomm's compiler.

use std::{fmt, sync::Arc};

use hexlift_diag::Finding;
use hexlift_ir::{Origin, Port};
use hexlift_tensor::{BlockScales, QuantParams, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::rewrite::Repairs;

/// A graph of QNN operators. Tensors are referred to by their position in [`Self::tensors`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan {
    /// Every tensor. The inputs, and the outputs, are in the model's order.
    pub tensors: Vec<PlanTensor>,
    /// The nodes, in an order in which they can run.
    pub nodes: Vec<PlanNode>,
    /// Each of the model's inputs, with the tensor that carries it.
    pub inputs: Vec<(Port, usize)>,
    /// Each of the model's outputs, with the tensor that carries it.
    pub outputs: Vec<(Port, usize)>,
    /// The nodes that are missing from the plan, and why. What remains can be validated, but must not be compiled.
    pub refusals: Vec<Finding>,
    /// The [errata](crate::errata) whose workarounds edited it after lowering.
    pub workarounds: Vec<&'static str>,
    /// The remedies that edited it, each with the nodes that it changed.
    pub repairs: Repairs,
}

/// What a tensor is to the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Role {
    Input,
    Output,
    Internal,
    Constant,
}

/// A tensor as the NPU stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanTensor {
    /// Unique in the plan.
    pub name: String,
    /// The type on the NPU. The rank is at least 1.
    pub ty: TensorType,
    /// What it is to the graph.
    pub role: Role,
    /// What its integers mean, if they stand for real numbers.
    pub quantization: Option<QuantParams>,
    /// The scales of its blocks, if it is weights that have them.
    pub blocks: Option<BlockScales>,
    /// The quantization that the model gave a constant, in the constant's shape.
    #[serde(skip)]
    pub(crate) imported: Option<QuantParams>,
    /// The narrow form of weights that were rounded to LPBQ.
    #[serde(skip)]
    pub(crate) lpbq: Option<Lpbq>,
    /// A constant's elements, which may still be in the model's type and memory, to be cast to `ty` when they are sent.
    #[serde(skip)]
    pub data: Option<Tensor>,
}

/// Weights of 8 bits as products.
#[derive(Clone, Debug)]
pub(crate) struct Lpbq {
    /// Of 4 bits.
    pub values: Tensor,
    /// `[outputs, blocks]`, from 1 to 16.
    pub multiples: Tensor,
}

/// One QNN operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanNode {
    /// Unique in the plan, and plain enough to be found in a log.
    pub name: String,
    /// QNN's name for the operator.
    pub op_type: String,
    /// The parameters, under QNN's names.
    pub params: Vec<(String, Param)>,
    /// The tensors that it reads.
    pub inputs: Vec<usize>,
    /// The tensors that it writes.
    pub outputs: Vec<usize>,
    /// The ONNX node that it was made for.
    #[serde(skip)]
    pub origin: Arc<Origin>,
}

/// The value of a parameter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Param {
    Bool(bool),
    Int32(i32),
    Uint32(u32),
    Float32(f32),
    Tensor(Tensor),
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int32(value) => write!(f, "{value}"),
            Self::Uint32(value) => write!(f, "{value}"),
            Self::Float32(value) => write!(f, "{value:?}"),
            Self::Tensor(value) => write!(f, "{:?}", value.to_i64()),
        }
    }
}

/// One line for each node. The format is for people, and may change.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |&index: &usize| match &self.tensors[index] {
            PlanTensor {
                ty, data: Some(data), ..
            } if ty.elements() == 1 => format!("{:?}", data.to_f32()[0]),
            PlanTensor { ty, data: Some(_), .. } => ty.to_string(),
            PlanTensor { name, .. } => name.clone(),
        };
        let definition = |&index: &usize| match &self.tensors[index] {
            PlanTensor {
                name,
                ty,
                quantization: Some(params),
                ..
            } => {
                format!(
                    "{name}: ({ty} - {}) * {:?}",
                    params.zero_points.to_i64()[0],
                    params.scales.to_f32()[0]
                )
            }
            PlanTensor { name, ty, .. } => format!("{name}: {ty}"),
        };
        self.inputs
            .iter()
            .try_for_each(|(_, index)| writeln!(f, "{}", definition(index)))?;
        for node in &self.nodes {
            let params = node.params.iter().map(|(name, value)| format!("{name}={value}"));
            let arguments: Vec<_> = node.inputs.iter().map(operand).chain(params).collect();
            let results: Vec<_> = node.outputs.iter().map(definition).collect();
            writeln!(f, "{} = {}({})", results.join(", "), node.op_type, arguments.join(", "))?;
        }
        Ok(())
    }
}
