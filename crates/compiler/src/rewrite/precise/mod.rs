//! Computes exactly what fp16 or int32 could not hold on the way.

mod angle;
mod hash;
mod phase;

use hexlift_ir::Graph;

use super::{PassOptions, Rewriter, Rule, RuleSet::Optional, algebra, fuse};

pub(crate) use self::angle::embedded_timestep;

const LOOK_UP_ANGLE: Rule = ("look-up-angle", phase::look_up_angle);
const REDUCE_HASH: Rule = ("reduce-hash", hash::reduce_hash);

pub(super) const RULES: &[Rule] = &[LOOK_UP_ANGLE, ("look-up-timestep", phase::look_up_timestep), REDUCE_HASH];

/// How many nodes a rule may visit behind the one that it rewrites. This keeps a sweep linear in the graph's size.
const MAX_VISITS: usize = 96;

/// The graph with its formulas fused, and with the rewrites that are exact for every input. A timestep that arrives
/// in float32 is left as it is, because the input itself is rounded.
pub(crate) fn with_exact_arithmetic(graph: &Graph) -> Graph {
    let options = PassOptions::default();
    let mut rewriter = Rewriter::new(graph, &options);
    rewriter.settle(&[Optional(algebra::RULES), Optional(fuse::RULES)]);
    rewriter.sweep(&[Optional(&[LOOK_UP_ANGLE, ("look-up-timestep", phase::look_up_float16_timestep), REDUCE_HASH])]);
    rewriter.graph
}
