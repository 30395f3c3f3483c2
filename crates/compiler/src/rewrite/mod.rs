//! Rewrites: each keeps the result, and makes the graph faster or acceptable to the NPU.
//!
//! A rule looks at one value, whose operands are already rewritten, and may add nodes and return an equal value. One
//! that gives up half way does no harm, because nothing reads what it added.

mod algebra;
mod attention;
mod choice;
mod context;
mod dilation;
mod exact;
mod expand;
mod fold;
mod fuse;
mod guard;
mod guard_shapes;
mod integer;
mod kernels;
mod layout;
mod mask;
mod options;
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

use hexlift_diag::Finding;
use hexlift_ir::{Graph, Result, Value};

pub(crate) use self::{
    choice::record_choices,
    context::Context,
    precise::{embedded_timestep, with_exact_arithmetic},
};
pub use self::{
    choice::{Choice, Decisions, ForcedChoices, RecordedChoices},
    exact::ExactForm,
    options::{Dump, Numerics, PassOptions, Target},
};

/// A named rule that only improves the graph.
type Rule = (&'static str, fn(&mut Graph, &Context, Value) -> Option<Value>);

/// A named rule without which the NPU refuses the graph or gets it wrong. `None` is no match. Where it matches and cannot
/// be built, the node is refused.
type Required = (&'static str, fn(&mut Graph, &Context, Value) -> Option<Result<Value>>);

#[derive(Clone, Copy)]
enum RuleSet<'a> {
    Optional(&'a [Rule]),
    Required(&'a [Required]),
}

/// How often each rule was applied.
pub(crate) type Tally = BTreeMap<&'static str, usize>;

/// A sweep follows a chain of any length, so real models settle in a few. This only bounds the time on strange ones.
const MAX_ROUNDS: usize = 12;

/// The names under which rewrites are counted, in alphabetical order.
pub fn rewrite_names() -> Vec<&'static str> {
    let optional = [
        algebra::RULES,
        attention::HEAD_RULES,
        attention::RULES,
        dilation::RULES,
        exact::RULES,
        fold::RULES,
        fuse::RULES,
        kernels::RULES,
        layout::RULES,
        precise::RULES,
        residual::RULES,
        sequence::RULES,
        shuffle::RULES,
        slices::RULES,
        stride::RULES,
        upsampling::RULES,
    ];
    let required = [
        expand::RULES,
        guard::RULES,
        guard_shapes::RULES,
        integer::GUARDS,
        integer::RULES,
        rank::RULES,
        wide::RULES,
        wide::FINAL_RULES,
        window::RULES,
    ];
    let mut names = mask::NAMES.to_vec();
    names.extend(optional.into_iter().flatten().map(|&(name, _)| name));
    names.extend(required.into_iter().flatten().map(|&(name, _)| name));
    names.sort_unstable();
    names
}

/// A graph that is being rewritten.
pub(crate) struct Rewriter<'a> {
    pub graph: Graph,
    pub context: Context<'a>,
    pub tally: Tally,
    /// The nodes for which a required rule could not be built.
    pub refusals: Vec<Finding>,
}

impl<'a> Rewriter<'a> {
    pub fn new(graph: &Graph, options: &'a PassOptions) -> Self {
        Self {
            graph: graph.clone(),
            context: Context { options, decisions: Default::default() },
            tally: Tally::new(),
            refusals: Vec::new(),
        }
    }

    pub fn optimize(&mut self) {
        use RuleSet::{Optional, Required};
        // Formulas are recognized first, while they still read as the exporter wrote them.
        self.settle(&[Optional(algebra::RULES), Optional(fuse::RULES)]);
        self.sweep(&[Optional(precise::RULES)]);
        self.graph = mask::make_safe(&self.graph, &self.context, &mut self.tally);
        self.sweep(&[Optional(shuffle::RULES)]);
        self.settle(&[Optional(algebra::RULES), Optional(layout::RULES), Optional(fold::RULES)]);
        self.refine(&[slices::RULES, attention::RULES].concat());
        self.sweep(&[Optional(upsampling::RULES)]);
        self.settle(&[
            Optional(dilation::RULES),
            Optional(stride::RULES),
            Required(window::RULES),
            Required(integer::RULES),
            Required(expand::RULES),
            Required(wide::RULES),
        ]);
        self.sweep(&[Required(integer::GUARDS), Optional(sequence::RULES)]);
        self.settle(&[Required(expand::RULES)]);
        self.sweep(&[Optional(&Vec::from_iter(self.context.options.exact.iter().map(|form| form.rule())))]);
        self.sweep(&[Required(guard::RULES), Optional(residual::RULES)]);
        self.settle(&[Optional(layout::RULES)]);
        self.sweep(&[Optional(attention::HEAD_RULES)]);
        self.sweep(&[Optional(kernels::RULES)]);
        self.settle(&[Required(rank::RULES), Optional(layout::RESHAPE_RULES)]);
        self.sweep(&[Required(guard_shapes::RULES)]);
        self.sweep(&[Required(wide::FINAL_RULES)]);
    }

    /// Applies rules that open the way for the layout pass and for folding, and then those, for as long as they apply.
    fn refine(&mut self, rules: &[Rule]) {
        for _ in 0..MAX_ROUNDS {
            let before = self.tally.clone();
            self.settle(&[RuleSet::Optional(rules)]);
            if self.tally == before {
                break;
            }
            self.settle(&[RuleSet::Optional(layout::RULES), RuleSet::Optional(fold::RULES)]);
        }
    }

    /// Applies the first rule that fits to each value.
    fn sweep(&mut self, sets: &[RuleSet]) {
        self.graph =
            self.graph.rebuild(|g, value| match sets.iter().find_map(|set| set.first_match(g, &self.context, value)) {
                None => value,
                Some((name, Ok(replacement))) => {
                    *self.tally.entry(name).or_default() += 1;
                    replacement
                }
                Some((_, Err(refusal))) => {
                    let finding = refusal.about(g.origin(value));
                    if !self.refusals.contains(&finding) {
                        self.refusals.push(finding);
                    }
                    value
                }
            });
    }

    /// Sweeps with each set of rules in turn, until none applies.
    fn settle(&mut self, sets: &[RuleSet]) {
        let mut idle_sweeps = 0;
        for set in sets.iter().cycle().take(MAX_ROUNDS * sets.len()) {
            let before = self.tally.clone();
            self.sweep(&[*set]);
            idle_sweeps = if self.tally == before { idle_sweeps + 1 } else { 0 };
            if idle_sweeps == sets.len() {
                break;
            }
        }
    }
}

impl RuleSet<'_> {
    /// The first rule that changes a value or fails to, with its name.
    fn first_match(self, g: &mut Graph, cx: &Context, value: Value) -> Option<(&'static str, Result<Value>)> {
        let changes = |(_, outcome): &(_, Result<Value>)| !matches!(outcome, Ok(same) if *same == value);
        match self {
            Self::Optional(rules) => {
                rules.iter().filter_map(|&(name, rule)| Some((name, Ok(rule(g, cx, value)?)))).find(changes)
            }
            Self::Required(rules) => {
                rules.iter().filter_map(|&(name, rule)| Some((name, rule(g, cx, value)?))).find(changes)
            }
        }
    }
}
