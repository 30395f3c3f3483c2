//! Finds the nodes whose values fp16 or int32 may not hold, although a generated sample would pass.
//!
//! Each analysis is one pass over the graph, after the rewrites that compute such values exactly. What is found here
//! takes real data to verify.

mod branches;
mod floors;
mod integers;
mod interval;
mod offsets;
mod ranges;

use std::collections::{HashMap, HashSet};

use hexlift_diag::{Code, Finding, Hint};
use hexlift_ir::{
    Graph, Imported, InputRole, Source, Value,
    roles::{demanded_roles, names_a_mask},
};
use hexlift_tensor::Tensor;

use self::{branches::Branches, ranges::Ranges};
use crate::pipeline::with_exact_arithmetic;

/// What generated inputs cannot show of a program.
pub struct Hazards {
    graph: Graph,
    /// The hazards that follow from the graph alone.
    found: Vec<Hazard>,
    branches: Branches,
}

struct Hazard {
    node: Value,
    /// The part of the message that follows the node's name.
    reason: String,
}

/// What all the analyses know of a graph.
struct Context<'a> {
    g: &'a Graph,
    /// The live values, in order.
    values: Vec<Value>,
    /// What each value must be for the model to be valid.
    roles: HashMap<Value, InputRole>,
}

impl Context<'_> {
    /// Whether a value is an input of the model, and neither a mask nor the result of a node on the CPU.
    fn is_data_input(&self, value: Value) -> bool {
        self.is_model_input(value) && !names_a_mask(&self.g.origin(value).name)
    }

    fn is_model_input(&self, value: Value) -> bool {
        matches!(self.g.source(value), Source::Input) && self.g.origin(value).op_type == "input"
    }

    fn is_added_to_scores(&self, value: Value) -> bool {
        self.roles.get(&value) == Some(&InputRole::AdditiveMask)
    }
}

impl Hazards {
    /// Looks for values that fp16 or int32 may not hold.
    pub fn of(model: &Imported) -> Self {
        let mut graph = with_exact_arithmetic(&model.graph);
        let values: Vec<Value> = graph.live().into_iter().map(|(value, _)| value).collect();
        let mut found = integers::find_float_timesteps(&mut graph, &values);

        // An index that a branch guards may be anything where the branch is not taken.
        let roles = demanded_roles(&graph, |value| {
            !(branches::is_branch(&graph, value) && graph.dtype(value).is_integer())
        });
        let context = Context {
            g: &graph,
            values,
            roles,
        };
        let ranges = Ranges::of(&context, &mut found);
        found.extend(integers::find(&context, &ranges));
        found.extend(offsets::find(&context));
        found.extend(floors::find(&context, &ranges));
        let branches = Branches::of(&context);
        Self { graph, found, branches }
    }

    /// Whether a sample that takes other branches is all that is missing.
    pub fn needs_another_sample(&self) -> bool {
        self.found.is_empty() && !self.branches.untaken().is_empty()
    }

    /// Notes the branches that a sample takes, and tells whether one of them had not been taken before. The tensors are
    /// those of [`Imported::inputs`].
    pub fn add_sample(&mut self, inputs: &[Tensor]) -> bool {
        self.branches.follow(&self.graph, inputs)
    }

    /// An error for each node that the samples so far cannot vouch for, in the graph's order.
    pub fn findings(&self) -> Vec<Finding> {
        let untaken = self.branches.untaken();
        let mut hazards: Vec<&Hazard> = self.found.iter().chain(&untaken).collect();
        hazards.sort_by_key(|hazard| hazard.node);
        let mut findings = Vec::new();
        let mut named = HashSet::new();
        for Hazard { node, reason } in hazards {
            let origin = self.graph.origin(*node);
            if named.insert(&origin.name) {
                let message = format!("{reason}, so generated inputs cannot verify it");
                findings.push(origin.blame(Finding::error(Code::VerificationNeedsData, message, Hint::SupplyInputs)));
            }
        }
        findings
    }
}
