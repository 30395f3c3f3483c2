//! Computes exactly what fp16 or int32 could not hold on the way.

mod angle;
mod hash;
mod phase;

use super::{Rewriter, Rule, RuleSet::Optional, Tally, algebra, fuse};
use crate::graph::Graph;

const LOOK_UP_ANGLE: Rule = ("look-up-angle", phase::look_up_angle);
const REDUCE_HASH: Rule = ("reduce-hash", hash::reduce_hash);

pub(super) const RULES: &[Rule] = &[LOOK_UP_ANGLE, ("look-up-timestep", phase::look_up_timestep), REDUCE_HASH];

/// How many nodes a rule may visit behind the one that it rewrites. This keeps a sweep linear in the graph's size.
const MAX_VISITS: usize = 96;

impl Graph {
    /// The graph with its formulas fused, and with the rewrites that are exact for every input. A timestep that arrives
    /// in float32 is left as it is, because the input itself is rounded.
    pub fn with_exact_arithmetic(&self) -> Self {
        let mut rewriter = Rewriter { graph: self.clone(), tally: &mut Tally::new(), refusals: &mut Vec::new() };
        rewriter.settle(&[Optional(algebra::RULES), Optional(fuse::RULES)]);
        rewriter.sweep(&[Optional(&[
            LOOK_UP_ANGLE,
            ("look-up-timestep", phase::look_up_float16_timestep),
            REDUCE_HASH,
        ])]);
        rewriter.graph
    }
}
