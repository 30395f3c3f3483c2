//! Tells a fault of Qualcomm's compiler from other failures of a build, and finds the graph that has it.

use std::sync::Arc;

use hexlift_compiler::{Excerpt, Program};
use hexlift_diag::Code;
use hexlift_target::Soc;

use super::{Outcome, bench::Bench};
use crate::{
    compile::{
        driver::Driver,
        model::{Model, References},
        plan::Planned,
    },
    stages::{ImportedGraph, NamedPlan, tensors},
    toolchain::Toolchain,
    verify::Samples,
};

/// Whether an error with this code is Qualcomm's doing, given a plan of which hexlift itself refused nothing.
pub(super) fn is_fault(code: Code) -> bool {
    const FAULTS: [Code; 6] = [
        Code::CompilerFault,
        Code::CompilerHung,
        Code::OpExceedsTcm,
        Code::OpPrepareFailed,
        Code::OpValidationFailed,
        Code::WorkerCrashed,
    ];
    FAULTS.contains(&code)
}

/// One graph of a build, for one chip. It shares all that it holds with the build.
pub(super) struct Suspect {
    pub soc: &'static Soc,
    pub graph: ImportedGraph,
    pub weight_bytes: u64,
    model: usize,
    program: Program,
    samples: Samples,
    /// For a partition: its position, and the CPU's runs of the whole model, which give its inputs.
    partition: Option<(usize, Arc<References>)>,
}

impl Suspect {
    /// There are none if hexlift refused a node itself.
    pub fn all(driver: Driver, models: &[Model], planned: &Planned) -> Vec<Self> {
        let mut plans = planned.chips.iter().flat_map(|chip| &chip.plans);
        if plans.any(|named| !named.plan.refusals.is_empty()) {
            return Vec::new();
        }
        let mut suspects = Vec::new();
        for (destination, chip) in driver.destinations.iter().zip(&planned.chips) {
            let weight_bytes = chip.plans.iter().map(NamedPlan::weight_bytes).sum();
            for (index, model) in models.iter().enumerate() {
                let (Some(samples), Some(references)) = (&chip.samples[index], &model.references) else {
                    continue;
                };
                let graphs = chip.graphs.iter().filter(|graph| graph.model == index);
                for (position, graph) in graphs.enumerate() {
                    suspects.push(Self {
                        soc: destination.soc,
                        graph: model.graphs[position].imported.clone(),
                        weight_bytes,
                        model: index,
                        program: graph.program.clone().expect("a build that is verified keeps it"),
                        samples: samples.clone(),
                        partition: model.split.is_some().then(|| (position, references.clone())),
                    });
                }
            }
        }
        suspects
    }

    /// `None` for a partition that has no inputs of its own, as when the model's are generated.
    fn whole(&self, toolchain: &Toolchain) -> Option<Excerpt> {
        let inputs = match &self.partition {
            None => self.samples.inputs.clone(),
            Some((position, references)) => {
                let reference = references.get(toolchain, self.samples.clone()).ok()?;
                reference.partitions.get(*position)?.samples.inputs.clone()
            }
        };
        let samples = inputs.into_iter().map(tensors).collect();
        Some(Excerpt::whole(self.program.clone(), samples))
    }
}

/// What a failed build says of its fault.
#[derive(Clone)]
pub(super) struct Fault {
    code: Code,
    soc: Option<&'static Soc>,
    model: Option<usize>,
    graph: Option<String>,
}

impl Fault {
    pub fn of(outcome: &Outcome) -> Option<Self> {
        match outcome {
            Ok(candidate) => {
                let check = candidate
                    .verification
                    .as_ref()?
                    .plan
                    .iter()
                    .find(|check| !check.passed)?;
                Some(Self {
                    code: Code::CompilerFault,
                    soc: check.soc.as_ref().and_then(|part| Soc::find(part).ok()),
                    model: None,
                    graph: Some(check.graph.clone()),
                })
            }
            Err(error) => is_fault(error.cause().code).then(|| Self {
                code: error.cause().code,
                soc: error.soc,
                model: error.faults[0].model,
                graph: None,
            }),
        }
    }

    pub fn symptom(&self) -> &'static str {
        match self.code {
            Code::CompilerFault => "the NPU did not compute what was planned",
            Code::CompilerHung => "Qualcomm's compiler did not finish",
            Code::WorkerCrashed => "Qualcomm's compiler or emulator crashed",
            _ => "Qualcomm's compiler could not compile the graph",
        }
    }

    fn may_be_in(&self, suspect: &Suspect) -> bool {
        self.soc.is_none_or(|soc| soc.model == suspect.soc.model)
            && self.model.is_none_or(|model| model == suspect.model)
            && self.graph.as_ref().is_none_or(|name| *name == suspect.graph.name)
    }

    /// The graph that has it, also as an excerpt. Where the failure leaves a doubt, graphs are built by themselves.
    pub fn locate<'a, 'b>(
        &self,
        toolchain: &Toolchain,
        suspects: &'a [Suspect],
        bench: impl Fn(&Suspect) -> Bench<'b>,
    ) -> Option<(&'a Suspect, Excerpt)> {
        let possible = Vec::from_iter(suspects.iter().filter(|suspect| self.may_be_in(suspect)));
        // ONNX Runtime crashes with the same code, and a signal can come from outside.
        let is_certain = possible.len() == 1 && self.code != Code::WorkerCrashed;
        possible.into_iter().find_map(|suspect| {
            let whole = suspect.whole(toolchain)?;
            (is_certain || bench(suspect).shows_fault(&whole)).then_some((suspect, whole))
        })
    }
}
