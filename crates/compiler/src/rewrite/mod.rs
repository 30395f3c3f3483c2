//! Rewrites: each keeps the result, and makes the graph faster or acceptable to the NPU.
//!
//! A rule looks at one value, whose operands are already rewritten, and may add nodes and return an equal value. One
//! that gives up half way does no harm, because nothing reads what it added.

mod algebra;
mod attention;
mod choice;
mod dilation;
mod exact;
mod expand;
mod fold;
mod formula;
mod fuse;
mod guard;
mod guard_shapes;
mod integer;
mod kernels;
mod layout;
mod mask;
mod pad;
mod precise;
mod rank;
mod residual;
mod sequence;
mod shuffle;
mod slices;
mod stride;
mod upsampling;
mod wide;
mod window;

use std::collections::BTreeMap;

pub(crate) use self::choice::Steering;
pub use self::{
    choice::{Choice, Decisions, ForcedChoices},
    exact::ExactForm,
};
use crate::graph::{Graph, Value};

/// A named rule.
type Rule = (&'static str, fn(&mut Graph, Value) -> Option<Value>);

/// How often each rule was applied.
type Tally = BTreeMap<&'static str, usize>;

/// A sweep follows a chain of any length, so real models settle in a few. This only bounds the time on strange ones.
const MAX_ROUNDS: usize = 12;

/// The names under which rewrites are counted, in alphabetical order.
pub fn rewrite_names() -> Vec<&'static str> {
    let sets = [
        algebra::RULES,
        attention::HEAD_RULES,
        attention::RULES,
        dilation::RULES,
        exact::RULES,
        expand::RULES,
        fold::RULES,
        fuse::RULES,
        guard::RULES,
        guard_shapes::RULES,
        integer::GUARDS,
        integer::RULES,
        kernels::RULES,
        layout::RULES,
        precise::RULES,
        rank::RULES,
        residual::RULES,
        sequence::RULES,
        shuffle::RULES,
        slices::RULES,
        stride::RULES,
        upsampling::RULES,
        wide::RULES,
        wide::FINAL_RULES,
        window::RULES,
    ];
    let mut names: Vec<_> = sets.into_iter().flatten().map(|&(name, _)| name).chain(mask::NAMES).collect();
    names.sort_unstable();
    names
}

pub(crate) fn optimize(graph: Graph, exact: &[ExactForm], tally: &mut Tally) -> Graph {
    // Formulas are recognized first, while they still read as the exporter wrote them.
    let graph = settle(graph, &[algebra::RULES, fuse::RULES], tally);
    let graph = sweep(&graph, precise::RULES, tally);
    let graph = sweep(&mask::make_safe(&graph, tally), shuffle::RULES, tally);
    let graph = settle(graph, &[algebra::RULES, layout::RULES, fold::RULES], tally);
    let graph = sweep(&refine(graph, &[slices::RULES, attention::RULES].concat(), tally), upsampling::RULES, tally);
    let graph = settle(
        graph,
        &[dilation::RULES, stride::RULES, window::RULES, integer::RULES, expand::RULES, wide::RULES],
        tally,
    );
    let graph = settle(sweep(&graph, &[integer::GUARDS, sequence::RULES].concat(), tally), &[expand::RULES], tally);
    let graph = sweep(&graph, &Vec::from_iter(exact.iter().map(|form| form.rule())), tally);
    let graph = sweep(&graph, &[guard::RULES, residual::RULES].concat(), tally);
    let graph = settle(graph, &[layout::RULES], tally);
    let graph = sweep(&sweep(&graph, attention::HEAD_RULES, tally), kernels::RULES, tally);
    let graph = settle(graph, &[rank::RULES, layout::RESHAPE_RULES], tally);
    sweep(&sweep(&graph, guard_shapes::RULES, tally), wide::FINAL_RULES, tally)
}

/// Applies rules that open the way for the layout pass and for folding, and then those, for as long as they apply.
fn refine(mut graph: Graph, rules: &[Rule], tally: &mut Tally) -> Graph {
    for _ in 0..MAX_ROUNDS {
        let before = tally.clone();
        graph = settle(graph, &[rules], tally);
        if *tally == before {
            break;
        }
        graph = settle(graph, &[layout::RULES, fold::RULES], tally);
    }
    graph
}

/// Applies the first rule that fits to each value.
fn sweep(graph: &Graph, rules: &[Rule], tally: &mut Tally) -> Graph {
    graph.rebuild(|g, value| {
        let applied = |&(name, rule): &Rule| Some((name, rule(g, value).filter(|&new| new != value)?));
        let Some((name, replacement)) = rules.iter().find_map(applied) else { return value };
        *tally.entry(name).or_default() += 1;
        replacement
    })
}

/// Sweeps with each set of rules in turn, until none applies.
fn settle(mut graph: Graph, rule_sets: &[&[Rule]], tally: &mut Tally) -> Graph {
    let mut idle_sweeps = 0;
    for rules in rule_sets.iter().cycle().take(MAX_ROUNDS * rule_sets.len()) {
        let before = tally.clone();
        graph = sweep(&graph, rules, tally);
        idle_sweeps = if *tally == before { idle_sweeps + 1 } else { 0 };
        if idle_sweeps == rule_sets.len() {
            break;
        }
    }
    graph
}
