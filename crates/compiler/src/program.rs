//! The stages between an imported model and a plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use hexlift_diag::{Error, ErrorKind, Finding, Result};
use hexlift_ir::{Graph, Imported, Port, Value, ops::Op};
use hexlift_tensor::{Encoding, QuantizedTensor, Tensor};

use crate::{
    htp::{errata, lower, narrow, plan::Plan, remedies},
    pipeline,
    precision::Precision,
    rewrite::{Decisions, Dump, ExactForm, Numerics, PassOptions, Repairs, Rewriter, SkippedRule, Target},
    scheme::{Operand, Scheme},
};

/// Rewrites a model into the form that the NPU accepts and runs fastest.
pub fn optimize(model: &Imported, options: &PassOptions) -> Optimized {
    let mut rewriter = Rewriter::new(&model.graph, options);
    rewriter.journal.refusals.clone_from(&model.refusals);
    let dumps = pipeline::run(&mut rewriter);
    Optimized {
        graph: Arc::new(rewriter.take_graph()),
        options: options.clone(),
        refusals: rewriter.journal.refusals,
        rewrites: rewriter.journal.counts,
        skipped: rewriter.journal.skipped,
        decisions: Arc::new(rewriter.context.decisions.into_inner()),
        dumps: dumps.into(),
    }
}

/// A graph after the passes, still in floats. It is cheap to clone.
#[derive(Clone)]
pub struct Optimized {
    graph: Arc<Graph>,
    options: PassOptions,
    refusals: Vec<Finding>,
    rewrites: BTreeMap<&'static str, usize>,
    skipped: Vec<SkippedRule>,
    decisions: Arc<Decisions>,
    dumps: Arc<[Dump]>,
}

impl Optimized {
    /// Takes a graph that was written in the form that the NPU is to run, and runs no pass over it.
    pub fn as_written(graph: Graph, options: PassOptions) -> Self {
        Self {
            graph: Arc::new(graph),
            options,
            refusals: Vec::new(),
            rewrites: BTreeMap::new(),
            skipped: Vec::new(),
            decisions: Arc::default(),
            dumps: Arc::default(),
        }
    }

    /// The program that holds every float in fp16.
    ///
    /// # Panics
    ///
    /// If the graph was optimized for fixed point, and so lacks the workarounds that fp16 needs.
    pub fn in_fp16(self) -> Program {
        assert!(
            !matches!(self.options.numerics, Numerics::FixedPoint { .. }),
            "it was optimized for fixed point"
        );
        Program::new(self, Scheme::default())
    }

    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub(crate) fn graph_mut(&mut self) -> &mut Graph {
        Arc::make_mut(&mut self.graph)
    }

    pub(crate) fn set_graph(&mut self, graph: Graph) {
        self.graph = Arc::new(graph);
    }

    /// The options with which the passes ran.
    pub fn options(&self) -> &PassOptions {
        &self.options
    }

    /// The nodes that could not be imported or legalized, each with the reason.
    pub fn refusals(&self) -> &[Finding] {
        &self.refusals
    }

    /// Fails with the refusals, if there are any.
    pub fn check_whole(&self) -> Result<()> {
        if self.refusals.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Refused, self.refusals.clone()))
        }
    }

    /// How often each rule was applied, by name.
    pub fn rewrites(&self) -> &BTreeMap<&'static str, usize> {
        &self.rewrites
    }

    /// The optional rules that matched a node and failed, with the first few such nodes of each.
    pub fn skipped_rules(&self) -> &[SkippedRule] {
        &self.skipped
    }

    /// Where each [`Choice`](crate::Choice) was possible, and whether it was taken.
    pub fn decisions(&self) -> &Decisions {
        &self.decisions
    }

    /// The graph after each pass that the options name.
    pub fn dumps(&self) -> &[Dump] {
        &self.dumps
    }

    /// The functions that are left to the NPU's approximation.
    pub fn approximations(&self) -> BTreeSet<ExactForm> {
        self.graph
            .live()
            .into_iter()
            .filter_map(|(value, _)| ExactForm::replacing(self.graph.op(value)?))
            .collect()
    }
}

/// An optimized graph with a number format for each tensor. It can be simulated and lowered, and is cheap to clone.
#[derive(Clone)]
pub struct Program {
    optimized: Optimized,
    scheme: Arc<Scheme>,
}

impl Program {
    pub(crate) fn new(optimized: Optimized, scheme: Scheme) -> Self {
        Self {
            optimized,
            scheme: Arc::new(scheme),
        }
    }

    /// The stage before this one.
    pub fn optimized(&self) -> &Optimized {
        &self.optimized
    }

    /// The graph, in floats.
    pub fn graph(&self) -> &Graph {
        self.optimized.graph()
    }

    pub(crate) fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// Lays the weights out for the CPU's kernels, which pays before several simulations.
    pub fn pack_weights(&mut self) {
        self.optimized.graph_mut().pack_weights();
    }

    /// The same program for another chip. See [`Target::optimizes_like`].
    #[must_use]
    pub fn for_target(mut self, target: Target) -> Self {
        self.optimized.options.target = target;
        self
    }

    /// The same program with other repairs. Those that [rewrite the graph](crate::Remedy::rewrites_graph) take effect
    /// only if the passes ran with them.
    #[must_use]
    pub fn with_repairs(mut self, repairs: Repairs) -> Self {
        self.optimized.options.repairs = repairs;
        self
    }

    /// Makes the plan. It may be compiled only if [`Plan::refusals`] is empty.
    pub fn lower(&self) -> Plan {
        self.lower_with_debug_outputs(&[])
    }

    /// The plan with some more values as outputs.
    pub(crate) fn lower_with_debug_outputs(&self, values: &[Value]) -> Plan {
        let options = &self.optimized.options;
        let plan = lower::lower(
            self.graph(),
            &self.scheme,
            options,
            values,
            self.optimized.refusals.clone(),
        );
        errata::work_around(narrow::keep_narrow(remedies::repair(plan, options), options), options)
    }

    /// The model's inputs, in order.
    pub fn inputs(&self) -> Vec<Port> {
        self.graph().input_ports()
    }

    /// The model's outputs, in order, if no node was refused.
    pub fn outputs(&self) -> Vec<Port> {
        self.graph().output_ports()
    }

    /// Runs the graph on the CPU in float32, with the roundings of any quantization.
    pub fn simulate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_inputs(inputs)?;
        self.scheme.run(self.graph(), inputs)
    }

    pub(crate) fn check_inputs(&self, inputs: &[Tensor]) -> Result<()> {
        self.optimized.check_whole()?;
        self.graph().check_inputs(inputs)
    }

    /// The encoding of an activation, if it is quantized.
    pub fn encoding(&self, value: Value) -> Option<Encoding> {
        self.scheme.encodings.get(&value).copied()
    }

    /// The weights of a layer, if they are quantized.
    pub fn quantized_weights(&self, layer: Value) -> Option<&Arc<QuantizedTensor>> {
        self.scheme.weights(self.graph(), layer)
    }

    /// The bias of a layer in fixed point, with any correction for the rounding of its weights.
    pub fn quantized_bias(&self, layer: Value) -> Option<&Tensor> {
        match self.scheme.kernels.get(&layer)?.operands.get(2)? {
            Operand::Constant(bias) => Some(bias.dequantized()),
            _ => None,
        }
    }

    /// How many of the layers that have weights have each precision.
    pub fn layer_counts(&self) -> BTreeMap<Precision, usize> {
        let g = self.graph();
        let layers = g
            .live()
            .into_iter()
            .filter(|(value, _)| g.op(*value).is_some_and(Op::has_weights));
        let mut counts = BTreeMap::new();
        for (layer, _) in layers {
            *counts.entry(self.scheme.precision(g, layer)).or_default() += 1;
        }
        counts
    }

    /// For each input that is quantized, the lowest and the highest value that it can hold.
    pub fn input_ranges(&self) -> Vec<Option<[f32; 2]>> {
        let ends = |(_, input): &(String, Value)| {
            let range = self.encoding(*input)?.range();
            Some([range.low, range.high])
        };
        self.graph().inputs().iter().map(ends).collect()
    }
}

/// One line for each node. The format is for people, and may change.
impl fmt::Display for Optimized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.fmt(f)
    }
}
