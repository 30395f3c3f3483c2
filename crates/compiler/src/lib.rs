//! Lowers ONNX models to QNN graphs for the Snapdragon NPU. It is plain Rust, and runs no vendor code.
//!
//! [`Program::import`] types the model and breaks it into a small set of core operators, [`Program::optimize`]
//! rewrites those for the NPU, and [`Program::lower`] makes a [`Plan`]: the calls to make to Qualcomm's compiler.
//! For fixed point, a [`Quantizer`] takes the place of the second step.
//!
//! ```
//! use hexlift_compiler::{InputShapes, Program};
//!
//! let mut g = hexlift_onnx::GraphBuilder::new(20);
//! let (x, weights, bias) = (g.input("x", &[1, 8]), g.random(&[8, 4]), g.random(&[4]));
//! let product = g.op("MatMul", [&x, &weights]);
//! let y = g.op("Add", [&product, &bias]);
//! g.output("y", &y);
//!
//! let plan = Program::import(&g.model(), &InputShapes::default())?.optimize().lower();
//! let operators: Vec<_> = plan.nodes.iter().map(|node| node.op_type.as_str()).collect();
//! assert_eq!(operators, ["Cast", "FullyConnected", "Cast"]);
//! # Ok::<(), hexlift_diag::Error>(())
//! ```

#![forbid(unsafe_code)]

mod accuracy;
mod cpu;
mod encoding;
mod errata;
mod graph;
pub mod hazards;
mod image;
mod import;
mod lower;
mod network;
mod ops;
pub mod plan;
mod quantize;
mod refusal;
mod rewrite;
mod roles;
mod survey;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_onnx::Model;
use hexlift_tensor::{Encoding, Tensor, TensorType};

use crate::{graph::Graph, import::Imported, ops::Op, quantize::Scheme};

pub use crate::{
    accuracy::{Closeness, Deviation, Noise, PartSummary, Parts},
    cpu::in_parallel,
    encoding::Encodings,
    errata::{Erratum, errata},
    graph::Origin,
    import::{CpuNode, InputShapes, Operator, Split, supported_operators, unsupported_nodes},
    network::{Flow, Network, Parameters, Scale},
    plan::Plan,
    quantize::{Drift, LayerError, Precision, Probe, QuantizeSettings, Quantized, Quantizer, RangeMethod},
    rewrite::{Choice, Decisions, ExactForm, ForcedChoices, rewrite_names},
    roles::InputRole,
    survey::{Advice, Work},
};

/// A named input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name in the model.
    pub name: String,
    /// The element type and shape.
    pub ty: TensorType,
}

/// A model as a typed graph with fixed shapes.
///
/// Nodes that were refused are cut out of the graph, so that later stages can add their refusals to the same list.
#[derive(Clone)]
pub struct Program {
    graph: Graph,
    refusals: Vec<Finding>,
    warnings: Vec<Finding>,
    encodings: Arc<Encodings>,
    scheme: Arc<Scheme>,
    rewrites: BTreeMap<&'static str, usize>,
    /// The errata whose workarounds are left out.
    switched_off: BTreeSet<String>,
}

impl Program {
    /// Types a model and folds its constants. It fails only if the model as a whole is unusable; for single nodes,
    /// see [`Self::refusals`].
    pub fn import(model: &Model, shapes: &InputShapes) -> Result<Self> {
        Self::import_encoded(model, shapes, Encodings::default())
    }

    /// The same with the encodings of a file.
    pub fn import_encoded(model: &Model, shapes: &InputShapes, encodings: Encodings) -> Result<Self> {
        let Imported { graph, refusals, warnings } = import::import(model, shapes, &encodings)?;
        Ok(Self { refusals, warnings, encodings: Arc::new(encodings), ..Self::of_graph(graph) })
    }

    fn of_graph(graph: Graph) -> Self {
        let (refusals, warnings, encodings, scheme, rewrites) = Default::default();
        Self { graph, refusals, warnings, encodings, scheme, rewrites, switched_off: BTreeSet::new() }
    }

    /// Whether the model or a file gives encodings for activations. Only a [`Quantizer`] makes a plan of those.
    pub fn has_encodings(&self) -> bool {
        let is_rounding = |(value, _): &(graph::Value, u32)| matches!(self.graph.op(*value), Some(Op::Quantize(_)));
        self.repeats_a_build() || self.graph.live().iter().any(is_rounding)
    }

    /// Whether its encodings are those that hexlift saved, which fit only the graph as it was rewritten then.
    pub fn repeats_a_build(&self) -> bool {
        !self.encodings.chosen.is_empty()
    }

    /// Forces or forbids some rewrites, for when the program is optimized or quantized.
    #[must_use]
    pub fn with_choices(mut self, choices: &ForcedChoices) -> Self {
        self.graph.steering.choices.clone_from(choices);
        self
    }

    /// Where each [`Choice`] was possible, and whether it was taken.
    pub fn decisions(&self) -> &Decisions {
        &self.graph.steering.decisions
    }

    /// Rewrites the graph into the form that the NPU accepts and runs fastest.
    #[must_use]
    pub fn optimize(self) -> Self {
        self.optimize_with(&[])
    }

    /// The same, with the exact forms of these functions.
    #[must_use]
    pub fn optimize_with(mut self, exact: &[ExactForm]) -> Self {
        let rewriter = rewrite::Rewriter { graph: self.graph, tally: &mut self.rewrites, refusals: &mut self.refusals };
        self.graph = rewriter.optimize(exact);
        self
    }

    /// The functions that an optimized program leaves to the NPU's approximation.
    pub fn approximations(&self) -> BTreeSet<ExactForm> {
        self.graph.live().into_iter().filter_map(|(value, _)| ExactForm::replacing(self.graph.op(value)?)).collect()
    }

    /// Makes the plan of an optimized or a quantized program. It may be compiled only if [`Plan::refusals`] is empty.
    pub fn lower(&self) -> Plan {
        self.lower_with_taps(&[])
    }

    /// `taps` are values that become further outputs.
    fn lower_with_taps(&self, taps: &[graph::Value]) -> Plan {
        errata::work_around(lower::lower(&self.graph, &self.scheme, taps, self.refusals.clone()), &self.switched_off)
    }

    /// Leaves out the workarounds of these [`errata`], to learn whether an SDK or a device has the faults.
    #[must_use]
    pub fn without_workarounds(mut self, names: impl IntoIterator<Item = String>) -> Self {
        self.switched_off.extend(names);
        self
    }

    /// The nodes that could not be imported, each with the reason.
    pub fn refusals(&self) -> &[Finding] {
        &self.refusals
    }

    /// How often each rewrite was applied, by name.
    pub fn rewrites(&self) -> &BTreeMap<&'static str, usize> {
        &self.rewrites
    }

    /// The model's inputs, in order.
    pub fn inputs(&self) -> Vec<Port> {
        let mut inputs = self.ports(self.graph.inputs());
        // The stand-ins for the results of refused nodes come after them.
        inputs.truncate(self.graph.inputs().partition_point(|(_, value)| self.graph.origin(*value).op_type == "input"));
        inputs
    }

    /// The model's outputs, in order, if no node was refused.
    pub fn outputs(&self) -> Vec<Port> {
        self.ports(self.graph.outputs())
    }

    /// How the model uses each input, which says what values are valid for it. Ask before optimizing.
    pub fn input_roles(&self) -> Vec<InputRole> {
        roles::input_roles(&self.graph)
    }

    /// Runs the graph on the CPU in the model's own precision, with the evaluator that folds constants. It is
    /// written to be plainly right, not fast.
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_inputs(inputs)?;
        self.graph.evaluate(inputs).map_err(|finding| Error::new(ErrorKind::Refused, [*finding]))
    }

    /// Runs the graph on the CPU quickly, in float32, with the roundings of any quantization.
    pub fn simulate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_inputs(inputs)?;
        self.graph.run_with(inputs, |value, operands| self.scheme.simulate(&self.graph, value, operands))
    }

    /// The precision of each layer that has weights.
    pub fn layer_precisions(&self) -> BTreeSet<Precision> {
        let layers =
            self.graph.live().into_iter().filter(|(value, _)| self.graph.op(*value).is_some_and(Op::has_weights));
        layers.map(|(layer, _)| self.scheme.precision(&self.graph, layer)).collect()
    }

    /// The multiplications that one run takes.
    pub fn multiplications(&self) -> u64 {
        self.graph.multiplications()
    }

    /// For each input that is quantized, the lowest and the highest value that it can hold.
    pub fn input_ranges(&self) -> Vec<Option<[f32; 2]>> {
        let range = |(_, input): &(String, graph::Value)| self.scheme.held.get(input).map(|it| it.range());
        self.graph.inputs().iter().map(|input| range(input).map(|it| [it.low, it.high])).collect()
    }

    /// For each output that the model itself quantizes, what its integers stand for. Ask before optimizing.
    pub fn output_encodings(&self) -> Vec<Option<Encoding>> {
        let encoding = |(_, output): &(String, graph::Value)| match self.graph.op(self.graph.selected_from(*output))? {
            Op::Steps(steps) => Some(steps.encoding()),
            _ => None,
        };
        self.graph.outputs().iter().map(encoding).collect()
    }

    fn check_inputs(&self, inputs: &[Tensor]) -> Result<()> {
        if !self.refusals.is_empty() {
            return Err(Error::new(ErrorKind::Refused, self.refusals.clone()));
        }
        if !inputs.iter().map(Tensor::ty).eq(self.inputs().iter().map(|port| &port.ty)) {
            let message = "the inputs do not have the model's types and shapes";
            return Err(Error::bad_input(Code::InputMismatch, message, "Pass a tensor for each of `Program::inputs`."));
        }
        Ok(())
    }

    fn ports(&self, values: &[(String, graph::Value)]) -> Vec<Port> {
        values.iter().map(|(name, value)| Port { name: name.clone(), ty: self.graph.ty(*value).clone() }).collect()
    }
}

/// One line for each node. The format is for people, and may change.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.fmt(f)
    }
}
