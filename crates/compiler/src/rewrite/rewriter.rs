//! Applies rules to a graph, once or to a fixpoint.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use hexlift_diag::Finding;
use hexlift_ir::{Graph, MOVE_OUT, NodeError, Value};

use super::{
    context::Context,
    options::PassOptions,
    rule::{Miss, Need, Outcome, Rule},
};

/// One round follows a chain of any length, so real models converge in a few. This bounds the time on strange ones.
const MAX_ROUNDS: usize = 12;

/// An optional rule that matched a node and was not applied. The graph is right without it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SkippedRule {
    /// The name of the rule.
    pub rule: &'static str,
    /// The node, and why the rule failed there.
    pub finding: Finding,
}

/// What has become of the rules so far.
#[derive(Default)]
pub(crate) struct Journal {
    /// How often each rule was applied.
    pub counts: BTreeMap<&'static str, usize>,
    /// The nodes for which a required rule failed.
    pub refusals: Vec<Finding>,
    pub skipped: Vec<SkippedRule>,
}

impl Journal {
    /// Notes what a rule made of a value. Returns what stands for the value now, or `None` if the next rule may try.
    pub fn record(
        &mut self,
        rule: &'static str,
        need: Need,
        g: &Graph,
        value: Value,
        outcome: Outcome,
    ) -> Option<Value> {
        match outcome {
            Ok(replacement) if replacement != value => {
                *self.counts.entry(rule).or_default() += 1;
                Some(replacement)
            }
            Ok(_) | Err(Miss::NoMatch) => None,
            Err(Miss::Failed(error)) => {
                let finding = error.about(g.origin(value));
                if need == Need::Optional {
                    self.skip(rule, finding);
                    return None;
                }
                if !self.refusals.contains(&finding) {
                    self.refusals.push(finding);
                }
                Some(value)
            }
        }
    }

    pub fn skip(&mut self, rule: &'static str, finding: Finding) {
        // A limit on size fails a rule at every node after some point, and a few of those say all that there is to say.
        const MOST_PER_RULE: usize = 16;
        let skipped = SkippedRule { rule, finding };
        let count = self.skipped.iter().filter(|earlier| earlier.rule == rule).count();
        if count < MOST_PER_RULE && !self.skipped.contains(&skipped) {
            self.skipped.push(skipped);
        }
    }
}

/// A graph that is being rewritten.
pub(crate) struct Rewriter<'a> {
    graph: Cow<'a, Graph>,
    /// Whether the last rebuild replaced nothing, so that the graph's counts of users are exact.
    has_exact_users: bool,
    pub context: Context<'a>,
    pub journal: Journal,
}

impl<'a> Rewriter<'a> {
    pub fn new(graph: &'a Graph, options: &'a PassOptions) -> Self {
        Self {
            graph: Cow::Borrowed(graph),
            has_exact_users: false,
            context: Context {
                options,
                decisions: Default::default(),
            },
            journal: Journal::default(),
        }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// See [`Graph::move_labels_to_source`].
    pub fn move_labels_to_source(&mut self, slice: Value) {
        self.graph.to_mut().move_labels_to_source(slice);
    }

    /// Takes the graph, with no dead nodes and with exact counts of users.
    pub fn take_graph(&mut self) -> Graph {
        if !self.has_exact_users || self.graph.live().len() < self.graph.size() {
            self.rebuild(|_, _, _, value| value);
        }
        std::mem::take(&mut self.graph).into_owned()
    }

    /// Copies the graph, with each value replaced by what `replace` returns. Returns whether that changed any.
    pub fn rebuild(&mut self, mut replace: impl FnMut(&mut Graph, &Context, &mut Journal, Value) -> Value) -> bool {
        let mut has_changed = false;
        let rebuilt = self.graph.rebuild(|g, value| {
            let replacement = replace(g, &self.context, &mut self.journal, value);
            has_changed |= replacement != value;
            replacement
        });
        self.graph = Cow::Owned(rebuilt);
        self.has_exact_users = !has_changed;
        has_changed
    }

    /// Applies the first rule that matches to each value, and not to what that adds. Returns whether any did.
    pub fn run_once(&mut self, rules: &[Rule]) -> bool {
        let rules = self.enabled(rules);
        if rules.is_empty() || (self.has_exact_users && !self.any_matches(&rules)) {
            return false;
        }
        self.rebuild(|g, cx, journal, value| {
            if g.op(value).is_none() {
                return value;
            }
            let attempt = |rule: &Rule| {
                let outcome = (rule.apply)(g, cx, value);
                journal.record(rule.name, rule.need, g, value, outcome)
            };
            rules.iter().find_map(attempt).unwrap_or(value)
        })
    }

    /// Runs each group of rules in turn, until none matches. Returns whether any did.
    pub fn run_to_fixpoint(&mut self, groups: &[&[Rule]]) -> bool {
        let mut has_changed = false;
        let mut idle_groups = 0;
        for group in groups.iter().cycle().take(MAX_ROUNDS * groups.len()) {
            if self.run_once(group) {
                has_changed = true;
                idle_groups = 0;
            } else {
                idle_groups += 1;
            }
            if idle_groups == groups.len() {
                return has_changed;
            }
        }
        self.fail_remaining_matches(&groups.concat());
        has_changed
    }

    /// Runs `rules` to a fixpoint and then `cleanup`, for as long as `rules` match.
    pub fn run_with_cleanup(&mut self, rules: &[Rule], cleanup: &[&[Rule]]) {
        for _ in 0..MAX_ROUNDS {
            if !self.run_to_fixpoint(&[rules]) {
                return;
            }
            self.run_to_fixpoint(cleanup);
        }
        self.fail_remaining_matches(rules);
    }

    fn enabled(&self, rules: &[Rule]) -> Vec<Rule> {
        rules
            .iter()
            .filter(|rule| rule.is_enabled(self.context.options))
            .copied()
            .collect()
    }

    /// Tries the rules on the graph as it stands, which costs a fraction of a rebuild. What they add stays dead.
    fn any_matches(&mut self, rules: &[Rule]) -> bool {
        // A rebuild makes its own decisions, so these count only if there is none.
        let trial = Context {
            options: self.context.options,
            decisions: Default::default(),
        };
        let g = self.graph.to_mut();
        for (value, _) in g.live() {
            if g.op(value).is_none() {
                continue;
            }
            for rule in rules {
                if !Arc::ptr_eq(&g.current_origin, g.origin(value)) {
                    g.current_origin = g.origin(value).clone();
                }
                match (rule.apply)(g, &trial, value) {
                    Err(Miss::NoMatch) => {}
                    Ok(same) if same == value => {}
                    Ok(_) | Err(Miss::Failed(_)) => return true,
                }
            }
        }
        for (decision, nodes) in trial.decisions.into_inner() {
            self.context
                .decisions
                .get_mut()
                .entry(decision)
                .or_default()
                .extend(nodes);
        }
        false
    }

    /// Counts each rule that still matches, when the rounds are used up, as having failed.
    fn fail_remaining_matches(&mut self, rules: &[Rule]) {
        let rules = self.enabled(rules);
        // Nothing is applied here, so no choice is taken.
        let trial = Context {
            options: self.context.options,
            decisions: Default::default(),
        };
        self.rebuild(|g, _, journal, value| {
            for rule in &rules {
                if (rule.apply)(g, &trial, value).is_ok_and(|replacement| replacement != value) {
                    let reason = format!("the rule `{}` still matches it after {MAX_ROUNDS} rounds", rule.name);
                    let failure = Err(NodeError::unsupported(reason, MOVE_OUT).into());
                    journal.record(rule.name, rule.need, g, value, failure);
                }
            }
            value
        });
    }
}

#[cfg(test)]
mod tests {
    use hexlift_ir::ops::Unary;
    use hexlift_tensor::{DType, TensorType};

    use super::*;

    /// Matches the Relu that it returns, and so never converges.
    fn rewrap_relu(g: &mut Graph, _: &Context, value: Value) -> Outcome {
        g.as_unary(value, Unary::RELU).ok_or(Miss::NoMatch)?;
        let magnitude = g.unary(Unary::Abs, g.operands(value)[0])?;
        Ok(g.unary(Unary::RELU, magnitude)?)
    }

    fn misshape(g: &mut Graph, _: &Context, value: Value) -> Outcome {
        Ok(g.reshape(value, &[3])?)
    }

    fn journal_of(rule: Rule) -> Journal {
        let mut g = Graph::default();
        let x = g.add_input("x", TensorType::new(DType::Float32, [2])).unwrap();
        let y = g.unary(Unary::RELU, x).unwrap();
        g.add_output("y", y);
        let options = PassOptions::default();
        let mut rewriter = Rewriter::new(&g, &options);
        rewriter.run_to_fixpoint(&[&[rule]]);
        rewriter.journal
    }

    #[test]
    fn a_rule_that_fails_or_never_converges_is_skipped_or_refuses_its_node() {
        for apply in [misshape, rewrap_relu] {
            let optional = journal_of(Rule::optional("rule", apply));
            assert_eq!((optional.skipped.len(), optional.refusals.len()), (1, 0));
            let required = journal_of(Rule::required("rule", apply));
            assert_eq!((required.skipped.len(), required.refusals.len()), (0, 1));
        }
    }
}
