//! The first half of a build: from imported models to a plan of each graph for each chip.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hexlift_artifact::Feeds;
use hexlift_compiler::{ExactForm, Precision, Program, Remedy};
use hexlift_diag::Finding;
use hexlift_frontend::Split;
use hexlift_tensor::ImageForms;

use super::{
    driver::Driver,
    model::{Model, References},
    quantize::{Arithmetic, ChipProgram},
    report::Suggestions,
    share::Division,
    state,
};
use crate::{
    event::Event,
    profile::Floor,
    stages::{BuildError, Builder, NamedPlan, Recipe, Signature, keep_quantized, keep_unconverted},
    verify::Samples,
};

pub(super) struct Planned {
    pub outline: Outline,
    /// One for each of the driver's chips.
    pub chips: Vec<ChipPlans>,
    pub findings: Vec<Finding>,
    /// The worker for the first chip, which has been loading Qualcomm's compiler meanwhile.
    pub first_worker: Builder,
}

/// What is the same for every chip.
pub(super) struct Outline {
    pub recipe: Recipe,
    pub models: Vec<PlannedModel>,
    pub rewrites: BTreeMap<&'static str, usize>,
    /// The functions that an exact form could still replace.
    pub approximated: BTreeSet<ExactForm>,
    /// One for each graph, if a report is asked for.
    pub suggestions: Vec<Suggestions>,
}

pub(super) struct PlannedModel {
    pub split: Option<Arc<Split>>,
    pub references: Option<Arc<References>>,
    pub division: Arc<Division>,
    pub feeds: Feeds,
}

#[derive(Default)]
pub(super) struct ChipPlans {
    /// The plans hold the weights, and go to Qualcomm's compiler.
    pub plans: Vec<NamedPlan>,
    /// One for each plan.
    pub graphs: Vec<PlannedGraph>,
    /// What each model is to be verified on, if it is.
    pub samples: Vec<Option<Samples>>,
}

pub(super) struct PlannedGraph {
    /// The position of its model among those of the build.
    pub model: usize,
    pub signature: Signature,
    pub arithmetic: Arithmetic,
    pub images: ImageForms,
    pub floor_us: f64,
    /// The program holds the weights, so it is kept only to be verified or timed.
    pub program: Option<Program>,
}

impl Driver<'_> {
    pub fn plan(self, models: Vec<Model>, recipe: &Recipe) -> Result<Planned, BuildError> {
        let mut planned = Planned {
            first_worker: Builder::start(self.toolchain, self.destinations[0].soc, recipe, self.deadline)?,
            outline: Outline {
                recipe: recipe.clone(),
                models: Vec::new(),
                rewrites: BTreeMap::new(),
                approximated: BTreeSet::new(),
                suggestions: Vec::new(),
            },
            chips: self.destinations.iter().map(|_| ChipPlans::default()).collect(),
            findings: Vec::new(),
        };
        for (index, model) in models.into_iter().enumerate() {
            self.plan_model(index, model, &mut planned)
                .map_err(|error| error.in_model(index))?;
        }
        Ok(planned)
    }

    fn plan_model(self, index: usize, model: Model, planned: &mut Planned) -> Result<(), BuildError> {
        let Planned {
            outline,
            chips,
            findings,
            ..
        } = planned;
        let Model {
            graphs,
            split,
            references,
            division,
            feeds,
        } = model;
        let references = if self.verifies { references } else { None };
        for chip in chips.iter_mut() {
            chip.samples
                .push(references.as_ref().map(|references| references.samples.clone()));
        }

        let dump_after = self.request.options.dump_after.iter().cloned().collect();
        for graph in graphs {
            let name = graph.imported.name.clone();
            let images = graph.imported.images.clone();
            let links = graph.imported.state.clone();
            let programs = graph.programs(self, &outline.recipe, &dump_after)?;
            outline.add_graph(&programs[0], self.request.options.report.is_some());
            for (chip, of_chip) in chips.iter_mut().zip(programs) {
                let ChipProgram {
                    program,
                    mut arithmetic,
                    findings: own_findings,
                    held_out,
                } = of_chip;
                for finding in own_findings.into_iter().map(|finding| self.about_model(index, finding)) {
                    if !findings.contains(&finding) {
                        findings.push(finding);
                    }
                }
                if let (Some(held_out), Some(samples)) = (held_out, &mut chip.samples[index]) {
                    held_out.put_in(samples);
                }
                // A quantized program may be that of an earlier build, with other repairs.
                let program = program.with_repairs(outline.recipe.choices.repairs.clone());
                let mut plan = self.lower(&program, name.clone(), index);
                for link in keep_unconverted(&mut plan.plan, &links) {
                    let is_float = plan
                        .plan
                        .inputs
                        .iter()
                        .any(|(port, _)| port.name == link.input && port.ty.dtype.is_float());
                    let warning = self.about_model(index, state::converted(link, is_float)?);
                    if !findings.contains(&warning) {
                        findings.push(warning);
                    }
                }
                if plan.plan.repairs.contains_key(&Remedy::Fp16) && !arithmetic.precisions.contains(&Precision::Fp16) {
                    arithmetic.precisions.push(Precision::Fp16);
                }
                self.toolchain.report(Event::Log(&format!(
                    "Rewrites: {:?}\n{}",
                    program.optimized().rewrites(),
                    plan.plan
                )));
                chip.graphs.push(PlannedGraph {
                    model: index,
                    signature: plan.signature(&program.input_ranges()),
                    arithmetic,
                    images: images.clone(),
                    floor_us: Floor::of_plan(&plan.plan).us(),
                    program: (self.verifies || self.request.options.is_timed()).then_some(program),
                });
                chip.plans.push(plan);
            }
        }

        // Every chip gets the same generated inputs, so that the CPU runs them once.
        let graphs = chips[0].graphs.iter().filter(|graph| graph.model == index);
        let inputs = graphs.flat_map(|graph| &graph.signature.inputs);
        let ranges: BTreeMap<String, [f32; 2]> = inputs
            .filter_map(|port| Some((port.name.clone(), port.range?)))
            .collect();
        for chip in chips {
            chip.samples[index] = chip.samples[index].take().map(|samples| {
                let of_inputs: Vec<_> = samples.inputs[0]
                    .iter()
                    .map(|(name, _)| ranges.get(name).copied())
                    .collect();
                samples.within(of_inputs)
            });
        }
        outline.models.push(PlannedModel {
            split,
            references,
            division,
            feeds,
        });
        Ok(())
    }

    /// Lowers a program, with the ports that the output's format needs.
    pub fn lower(self, program: &Program, name: String, model: usize) -> NamedPlan {
        let mut plan = program.lower();
        if let Some(signature) = &self.request.models[model].signature {
            keep_quantized(&mut plan, signature);
        }
        self.request.format.name_ports(&mut plan);
        NamedPlan { name, model, plan }
    }

    /// Names the model, and adds to the fix of an error the names that the outputs get because of it.
    fn about_model(self, model: usize, mut finding: Finding) -> Finding {
        if finding.is_error() {
            let kept = self
                .destinations
                .iter()
                .map(|chip| format!("`{}`", chip.failed_path_of(model).display()));
            finding.fix += &format!(" The build is kept as {}.", Vec::from_iter(kept).join(" and "));
        }
        self.request.located(finding, Some(model), None)
    }
}

impl Outline {
    fn add_graph(
        &mut self,
        ChipProgram {
            program, arithmetic, ..
        }: &ChipProgram,
        is_reported: bool,
    ) {
        let optimized = program.optimized();
        for (rewrite, count) in optimized.rewrites() {
            *self.rewrites.entry(rewrite).or_default() += count;
        }
        if arithmetic.encodings.is_none() {
            self.approximated.extend(optimized.approximations());
        }
        if is_reported {
            self.suggestions.push(Suggestions::of(optimized));
        }
    }
}
