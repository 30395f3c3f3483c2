//! Repair: when Qualcomm's compiler fails on a valid plan, or its binary does not compute it, finds another plan.
//!
//! | Module | Its job |
//! |---|---|
//! | `fault` | tells such a fault from other failures, and which graphs may have it |
//! | `bench` | builds and runs an excerpt of one graph |
//! | `search`, `shrink` | narrow the fault to a few nodes, and find the cheapest remedy there |
//! | `reproducer`, `seeded` | make a small model that shows a fault which has no remedy |

mod bench;
mod fault;
mod reproducer;
mod search;
mod seeded;
mod shrink;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hexlift_compiler::{Remedy, Repairs};
use hexlift_diag::{Code, ErrorKind, Finding};
use serde::Serialize;

use self::{
    bench::Bench,
    fault::{Fault, Suspect},
    search::{Diagnosis, Search},
};
use super::{candidate::Candidate, driver::Driver, model::Model, plan::Planned};
use crate::stages::{BuildError, Recipe};

/// The name under which repair is switched off, like a rule.
pub(super) const RULE_NAME: &str = "repair";

/// Each round repairs one kind of fault, wherever it is.
const MOST_ROUNDS: usize = 8;
/// A repair may take this long, and `TIME_PER_BUILD` times as long as the build that failed.
const LEAST_TIME: Duration = Duration::from_secs(120);
const TIME_PER_BUILD: u32 = 20;
/// How many nodes of each remedy a message names.
const MOST_NAMED: usize = 5;

/// A remedy that a build has for a fault of Qualcomm's compiler.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// What is compiled in place of the nodes.
    pub remedy: Remedy,
    /// The names of the model's nodes, or of its inputs or outputs.
    pub nodes: Vec<String>,
}

impl Repair {
    pub(super) fn all_of(recipe: &Recipe) -> Vec<Self> {
        let repairs = recipe.choices.repairs.clone().into_iter();
        repairs
            .map(|(remedy, nodes)| Self {
                remedy,
                nodes: nodes.into_iter().collect(),
            })
            .collect()
    }
}

type Outcome = Result<Candidate, BuildError>;

/// Like [`Driver::build`], but a fault of Qualcomm's compiler is repaired if it can be. `planned` is made of `models`.
pub(super) fn build(driver: Driver, models: Vec<Model>, planned: Planned) -> Outcome {
    if !driver.repairs || !driver.verifies || driver.device.is_some() {
        // The imported models would only take memory from Qualcomm's compiler.
        drop(models);
        return driver.build(planned);
    }
    let began = Instant::now();
    let first = Attempt::new(driver, &models, planned);
    let Some(fault) = Fault::of(&first.outcome) else {
        return first.outcome;
    };
    let repairer = Repairer {
        driver,
        models,
        deadline: Instant::now() + LEAST_TIME + TIME_PER_BUILD * began.elapsed(),
    };
    repairer.repair(first, fault)
}

/// One build of the whole request.
struct Attempt {
    recipe: Recipe,
    suspects: Vec<Suspect>,
    outcome: Outcome,
}

impl Attempt {
    fn new(driver: Driver, models: &[Model], planned: Planned) -> Self {
        Self {
            recipe: planned.outline.recipe.clone(),
            suspects: Suspect::all(driver, models, &planned),
            outcome: driver.build(planned),
        }
    }
}

struct Repairer<'a> {
    driver: Driver<'a>,
    models: Vec<Model>,
    deadline: Instant,
}

impl Repairer<'_> {
    /// If there is no repair, the first outcome stands, and its error says what was found.
    fn repair(&self, first: Attempt, first_fault: Fault) -> Outcome {
        let Attempt {
            mut recipe,
            mut suspects,
            outcome: first_outcome,
        } = first;
        let quiet = self.driver.toolchain.without_progress()?;
        // With `--allow-cpu` a refused node goes to the CPU next, so there is nothing to report.
        let has_other_way = self.driver.request.options.allow_cpu
            && matches!(&first_outcome, Err(error) if error.kind == ErrorKind::Refused && error.cause().node.is_some());
        let mut fault = first_fault.clone();
        let mut added = Repairs::new();
        for _ in 0..MOST_ROUNDS {
            self.driver
                .begin("Qualcomm's compiler has a fault here; narrowing it down");
            let bench = |suspect: &Suspect| Bench::new(&quiet, suspect, &recipe, self.deadline);
            let Some((suspect, whole)) = fault.locate(&quiet, &suspects, bench) else {
                return first_outcome;
            };
            let search = Search {
                driver: self.driver,
                bench: bench(suspect),
                suspect,
                recipe: &recipe,
                whole,
            };
            let (remedy, nodes) = match search.run() {
                Diagnosis::Cured { remedy, nodes } => (remedy, nodes),
                Diagnosis::Incurable(_) if has_other_way => return first_outcome,
                Diagnosis::Incurable(excerpt) => {
                    let advice = reproducer::advice(&search, &excerpt);
                    return with_advice(first_outcome, &advice);
                }
            };
            added.entry(remedy).or_default().extend(nodes.iter().cloned());
            recipe.choices.repairs.entry(remedy).or_default().extend(nodes);

            self.driver.begin("Building again with the repair");
            drop(suspects);
            let planned = self.driver.plan(self.models.clone(), &recipe)?;
            let attempt = Attempt::new(self.driver, &self.models, planned);
            let Some(next) = Fault::of(&attempt.outcome) else {
                let mut candidate = attempt.outcome?;
                candidate.findings.push(note(&first_fault, &added));
                return Ok(candidate);
            };
            fault = next;
            suspects = attempt.suspects;
        }
        let advice = format!("hexlift gave up after {MOST_ROUNDS} repairs, since more faults remained.");
        with_advice(first_outcome, &advice)
    }
}

/// Adds a sentence to the fix of the error that stands for the fault.
fn with_advice(mut outcome: Outcome, advice: &str) -> Outcome {
    let add = |finding: &mut Finding| finding.fix += &format!(" {advice}");
    match &mut outcome {
        Err(error) => add(&mut error.faults[0].finding),
        Ok(candidate) => {
            let findings = candidate
                .verification
                .iter_mut()
                .flat_map(|verification| &mut verification.findings);
            findings
                .filter(|finding| finding.code == Code::CompilerFault)
                .for_each(add);
        }
    }
    outcome
}

fn note(fault: &Fault, added: &Repairs) -> Finding {
    let mut remedies = Vec::new();
    for (remedy, nodes) in added {
        remedies.push(format!("{remedy} ({}) at {}", remedy.description(), listed(nodes)));
    }
    let message = format!(
        "{}, so hexlift repaired the plan: {}",
        fault.symptom(),
        remedies.join("; ")
    );
    let fix = "Pass the saved file of choices with --choices to skip this search. Please report the repair, so that the fault can be listed.";
    let mut note = Finding::note(Code::Repaired, message, fix);
    note.node = added.values().flatten().next().cloned();
    note
}

/// As in `` `conv`, `relu` and 3 more ``.
fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut quoted = Vec::from_iter(names.into_iter().map(|name| format!("`{name}`")));
    let unnamed = quoted.len().saturating_sub(MOST_NAMED);
    quoted.truncate(MOST_NAMED);
    match unnamed {
        0 => quoted.join(", "),
        _ => format!("{} and {unnamed} more", quoted.join(", ")),
    }
}

/// A warning for the repairs of a recipe whose nodes no graph has, as after a new export.
pub(super) fn unknown_nodes(recipe: &Recipe, models: &[Model]) -> Option<Finding> {
    let mut unknown: BTreeSet<_> = recipe.choices.repairs.values().flatten().collect();
    if unknown.is_empty() {
        return None;
    }
    for graph in models.iter().flat_map(|model| &model.graphs) {
        let g = &graph.imported.imported.graph;
        for (value, _) in g.live() {
            unknown.remove(&g.origin(value).name);
        }
        for (name, _) in g.outputs() {
            unknown.remove(name);
        }
    }
    if unknown.is_empty() {
        return None;
    }
    let message = format!(
        "the choices have repairs for nodes that the model lacks: {}",
        listed(unknown)
    );
    let fix = "Remove `repairs` from the file of choices, and verify, so that any fault is searched for again.";
    Some(Finding::warning(Code::ChoicesUnreadable, message, fix))
}
