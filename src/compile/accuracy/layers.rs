//! The layers that can get an exact form, with what each form would cost and how much error it would remove.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_compiler::{Closeness, ExactForm, PASSES, Padding, Parts, Pass};
use hexlift_diag::Result;
use hexlift_ir::{Graph, Value};
use hexlift_tensor::Tensor;

use crate::{
    compile::{candidate::Candidate, driver::Driver, model::Model},
    stages::{ImportedGraph, Recipe, tensors},
    verify::{Metric, OutputCheck},
};

/// The names of the model's nodes, for each form.
pub(super) type ExactLayers = BTreeMap<ExactForm, BTreeSet<String>>;

/// The pass that makes the forms.
const EXACT_PASS: &str = "exact-forms";
/// Each group takes a run on the CPU, so neighbouring layers are joined until about this many groups are left.
const MOST_GROUPS: usize = 64;
/// An error that is infinite or NaN counts as this multiple of the signal.
const LARGEST_ERROR: f64 = 1e3;

fn has_form(layers: &ExactLayers, form: ExactForm, node: &str) -> bool {
    layers.get(&form).is_some_and(|names| names.contains(node))
}

/// Whether the node has a form among `layers` that leaves this one nothing to do.
fn is_superseded(layers: &ExactLayers, form: ExactForm, node: &str) -> bool {
    form == ExactForm::Silu && has_form(layers, ExactForm::Sigmoid, node)
}

/// The `given` layers and those of the groups, with one form for each node.
pub(super) fn with_groups<'a>(given: &ExactLayers, groups: impl Iterator<Item = &'a Group>) -> ExactLayers {
    let mut all = given.clone();
    for group in groups {
        all.entry(group.form).or_default().extend(group.names.iter().cloned());
    }
    let mut needed = all.clone();
    for (&form, names) in &mut needed {
        names.retain(|node| !is_superseded(&all, form, node));
    }
    needed
}

/// Neighbouring layers that get their form together.
pub(super) struct Group {
    pub form: ExactForm,
    pub names: BTreeSet<String>,
    /// The time that the form adds, in the units of [`ExactForm::cost`].
    pub cost: u64,
    /// The sum over the outputs of the squared error that the approximation causes. That of several groups adds up.
    pub harm: f64,
}

/// The fp16 graphs of a build, as the pass that makes the forms finds them. Later passes may give a function to
/// another node, as when they split an attention.
pub(super) struct Approximations(Vec<ApproximatedGraph>);

struct ApproximatedGraph {
    model: usize,
    /// Its position among the model's partitions, unless it is the whole model.
    partition: Option<usize>,
    imported: ImportedGraph,
    graph: Graph,
}

/// One operator that has an exact form. A node of the model can make several, as a recurrent layer does.
struct Function<'a> {
    value: Value,
    form: ExactForm,
    node: &'a str,
    cost: u64,
}

impl Approximations {
    pub fn of(driver: Driver, models: &[Model], recipe: &Recipe) -> Result<Self> {
        let mut options = recipe.pass_options(driver.target(driver.destinations[0].soc)?);
        let later_passes = PASSES.iter().skip_while(|pass| pass.name != EXACT_PASS);
        let mut later_rules: BTreeSet<_> = later_passes.flat_map(Pass::rule_names).collect();
        // An earlier pass needs all its rules, and those that are run again only move and reshape.
        for pass in PASSES.iter().take_while(|pass| pass.name != EXACT_PASS) {
            for rule in pass.rule_names() {
                later_rules.remove(rule);
            }
        }
        options.disabled.extend(later_rules.into_iter().map(str::to_owned));

        let mut found = Vec::new();
        for (index, model) in models.iter().enumerate() {
            for (position, graph) in model.graphs.iter().enumerate() {
                if graph.imported.setup.is_none() {
                    found.push(ApproximatedGraph {
                        model: index,
                        partition: model.split.is_some().then_some(position),
                        imported: graph.imported.clone(),
                        graph: graph.imported.optimize(options.clone()).graph().clone(),
                    });
                }
            }
        }
        Ok(Self(found))
    }

    pub fn layers(&self) -> ExactLayers {
        let mut layers = ExactLayers::new();
        for function in self.0.iter().flat_map(ApproximatedGraph::functions) {
            layers
                .entry(function.form)
                .or_default()
                .insert(function.node.to_owned());
        }
        layers
    }

    /// Groups the layers that are not `exact` already, and measures their harm to the outputs that `failed`.
    pub fn into_groups(mut self, exact: &ExactLayers, failed: &Candidate) -> Vec<Group> {
        let mut groups = self.unmeasured_groups(exact);
        let mut measure = |graph: &mut ApproximatedGraph| {
            graph.graph.pack_weights();
            graph.add_harms(&mut groups, failed)
        };
        let is_measured = self.0.iter_mut().all(|graph| measure(graph).is_some());
        if !is_measured || groups.iter().all(|group| group.harm == 0.0) {
            // Only the costs are known, so the cheapest layers are tried first.
            for group in &mut groups {
                group.harm = 1.0;
            }
        }
        groups
    }

    fn unmeasured_groups(&self, exact: &ExactLayers) -> Vec<Group> {
        let mut costs: BTreeMap<(ExactForm, &str), u64> = BTreeMap::new();
        let mut in_order: BTreeMap<ExactForm, Vec<&str>> = BTreeMap::new();
        for Function { form, node, cost, .. } in self.0.iter().flat_map(ApproximatedGraph::functions) {
            if has_form(exact, form, node) || is_superseded(exact, form, node) {
                continue;
            }
            if !costs.contains_key(&(form, node)) {
                in_order.entry(form).or_default().push(node);
            }
            *costs.entry((form, node)).or_default() += cost;
        }

        let mut groups = Vec::new();
        for (form, nodes) in in_order {
            // The chunks are cut from the front of the graph, so that the last layer, often a head, is by itself.
            let (last, others) = nodes.split_last().expect("a form is listed with its first node");
            let chunks = others.chunks(costs.len().div_ceil(MOST_GROUPS));
            for nodes in chunks.chain([std::slice::from_ref(last)]) {
                groups.push(Group {
                    form,
                    names: nodes.iter().map(|&node| node.to_owned()).collect(),
                    cost: nodes.iter().map(|&node| costs[&(form, node)]).sum(),
                    harm: 0.0,
                });
            }
        }
        groups
    }
}

impl ApproximatedGraph {
    fn functions(&self) -> impl Iterator<Item = Function<'_>> {
        let g = &self.graph;
        g.live().into_iter().filter_map(|(value, _)| {
            let (form, node) = ExactForm::at(g, value)?;
            Some(Function {
                value,
                form,
                node,
                cost: form.cost() * g.ty(value).elements() as u64,
            })
        })
    }

    /// Runs the first sample once for each group, with the NPU's errors in that group alone. `None` if the graph cannot
    /// be run, as when it is a partition and the inputs were generated.
    fn add_harms(&self, groups: &mut [Group], failed: &Candidate) -> Option<()> {
        let functions: Vec<_> = self.functions().collect();
        if functions.is_empty() {
            return Some(());
        }
        let whole = failed.chips[0].references.get(self.model)?;
        let reference = match self.partition {
            Some(partition) => whole.partitions.get(partition)?,
            None => &**whole,
        };
        let inputs = tensors(reference.samples.inputs.first()?.clone());
        self.graph.check_inputs(&inputs).ok()?;
        let expected = self.run(&inputs, &BTreeMap::new()).ok()?;
        let outputs = self.judged_outputs(failed, &inputs);

        for group in groups {
            let members = functions
                .iter()
                .filter(|function| function.form == group.form && group.names.contains(function.node));
            let approximated: BTreeMap<_, _> = members.map(|function| (function.value, function.form)).collect();
            if approximated.is_empty() {
                continue;
            }
            let actual = self.run(&inputs, &approximated).ok()?;
            for output in &outputs {
                group.harm += output.error(&actual[output.index], &expected[output.index]).powi(2);
            }
        }
        Some(())
    }

    fn run(&self, inputs: &[Tensor], approximated: &BTreeMap<Value, ExactForm>) -> Result<Vec<Tensor>> {
        self.graph.run_with(inputs, |value, operands| {
            let result = self.graph.compute(value, &operands)?;
            Ok(match approximated.get(&value) {
                Some(form) => form.with_kernel_error(&self.graph, value, &operands, &result),
                None => result,
            })
        })
    }

    /// The outputs that failed. All count if none did, and in a partition, whose outputs are not the model's.
    fn judged_outputs(&self, failed: &Candidate, inputs: &[Tensor]) -> Vec<JudgedOutput> {
        let checks = failed
            .verification
            .iter()
            .flat_map(|verification| &verification.outputs);
        let failures: Vec<&OutputCheck> = checks.filter(|check| !check.passed).collect();
        let all_count = failures.is_empty() || self.partition.is_some();
        let paddings = Padding::of_outputs(&self.imported.imported);
        let mut outputs = Vec::new();
        for (index, parts) in Parts::of_outputs(&self.imported.imported).into_iter().enumerate() {
            let (name, _) = &self.graph.outputs()[index];
            let failure = failures.iter().find(|check| check.name == *name);
            if failure.is_some() || all_count {
                // The noise stands in for a metric of the task, which one sample and one layer hardly move.
                let deciding = failure.filter(|check| check.decides);
                outputs.push(JudgedOutput {
                    index,
                    parts,
                    counted: paddings[index].counted(inputs),
                    metric: deciding.map_or(Metric::Noise, |check| check.metric),
                });
            }
        }
        outputs
    }
}

struct JudgedOutput {
    index: usize,
    parts: Parts,
    /// Its elements that are not padding, if any are.
    counted: Option<Vec<bool>>,
    metric: Metric,
}

impl JudgedOutput {
    fn error(&self, actual: &Tensor, expected: &Tensor) -> f64 {
        let pair = (actual.clone(), expected.clone());
        let closeness = Closeness::of_counted(&self.parts, &[pair], std::slice::from_ref(&self.counted));
        let error = match self.metric {
            Metric::RelativeError => closeness.relative_error,
            Metric::Noise | Metric::Mismatches => closeness.noise.fraction(),
        };
        error.min(LARGEST_ERROR)
    }
}
