//! Times a recipe on Qualcomm's simulator, with nothing calibrated, searched for, hashed or packaged.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hexlift_compiler::{Choice, Program, QuantizeSetup, Quantizer, Target};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;

use super::{driver::Driver, model::Model, quantize::Graph};
use crate::stages::{BuildError, Builder, ImportedGraph, NamedPlan, Recipe};

/// A chip for which Qualcomm's compiler simulates the time.
pub(super) const TIMED_CHIP: &str = "QCS9100";

/// Makes plans that take the time that a recipe's would. Their ranges may be nominal, so they are never shipped.
pub(super) struct Estimator<'a> {
    driver: Driver<'a>,
    pub soc: &'static Soc,
    target: Target,
    graphs: Vec<EstimatedGraph>,
}

struct EstimatedGraph {
    model: usize,
    graph: ImportedGraph,
    ranges: Ranges,
}

/// Where a graph's ranges come from.
enum Ranges {
    /// It is in fp16, or its model has them.
    Own,
    /// The setup holds the encodings of its first build.
    FirstBuild(QuantizeSetup),
    /// A saved file has them, and there is no data. `missing` is the note on those that it lacks for the first recipe.
    Saved { missing: Option<Finding> },
}

pub(super) struct Estimate {
    plans: Vec<NamedPlan>,
    /// Each choice that was possible, and whether it was taken.
    pub decisions: BTreeSet<(Choice, bool)>,
    pub weight_bytes: u64,
}

/// What Qualcomm's compiler says of all graphs together.
pub(super) struct Simulated {
    /// `None` if this SDK simulates no time.
    pub microseconds: Option<u64>,
    pub uncosted_ops: u64,
    pub traffic_bytes: u64,
    /// How long Qualcomm's compiler took.
    pub compiler_time: Duration,
    pub decisions: BTreeSet<(Choice, bool)>,
    pub weight_bytes: u64,
}

impl<'a> Estimator<'a> {
    /// Calibrates each graph that has data, for the `first` recipe and the first chip. A later build of that recipe
    /// takes the calibration over.
    pub fn new(driver: Driver<'a>, models: &[Model], first: &Recipe, soc: &'static Soc) -> Result<Self, BuildError> {
        Self::of_some(driver, models, first, soc, |_| true)
    }

    pub fn of_some(
        driver: Driver<'a>,
        models: &[Model],
        first: &Recipe,
        soc: &'static Soc,
        is_wanted: impl Fn(&Graph) -> bool,
    ) -> Result<Self, BuildError> {
        let mut estimator = Self { driver, soc, target: driver.target(soc)?, graphs: Vec::new() };
        for (model, Model { graphs, .. }) in models.iter().enumerate() {
            for graph in graphs.iter().filter(|graph| is_wanted(graph)) {
                let ranges = estimator.ranges_of(graph, first).map_err(|error| error.in_model(model))?;
                estimator.graphs.push(EstimatedGraph { model, graph: graph.imported.clone(), ranges });
            }
        }
        Ok(estimator)
    }

    fn ranges_of(&self, graph: &Graph, first: &Recipe) -> Result<Ranges, BuildError> {
        let Some(setup) = &graph.imported.setup else { return Ok(Ranges::Own) };
        if graph.calibration.is_some() {
            let built = graph.clone().programs(self.driver.for_first_chip(), first, &BTreeSet::new())?.remove(0);
            Ok(Ranges::FirstBuild(setup.reusing(built.arithmetic.encodings.expect("it is quantized"))))
        } else if graph.imported.has_only_saved_ranges {
            Ok(Ranges::Saved { missing: self.with_saved_ranges(&graph.imported, first)?.1 })
        } else {
            Ok(Ranges::Own)
        }
    }

    /// Also returns the note on the tensors that have no range, if any have none.
    fn with_saved_ranges(&self, graph: &ImportedGraph, recipe: &Recipe) -> Result<(Program, Option<Finding>)> {
        let setup = graph.setup.as_ref().expect("it is quantized");
        let quantized = Quantizer::new(graph.optimize(recipe.pass_options(self.target)), setup)?.quantize(self.soc)?;
        let missing = quantized.findings.into_iter().find(|finding| finding.code == Code::CalibrationMissing);
        Ok((quantized.program, missing))
    }

    fn program(&self, EstimatedGraph { graph, ranges, .. }: &EstimatedGraph, recipe: &Recipe) -> Result<Program> {
        let options = recipe.pass_options(self.target);
        match ranges {
            Ranges::Own => graph.program(options, self.soc),
            Ranges::FirstBuild(setup) => Quantizer::new(graph.optimize(options), setup)?.estimate(self.soc),
            Ranges::Saved { missing } => match self.with_saved_ranges(graph, recipe)? {
                (_, Some(note)) if Some(&note) != missing.as_ref() => Err(Error::new(ErrorKind::BadInput, [note])),
                (program, _) => Ok(program),
            },
        }
    }

    /// Fails with [`Code::CalibrationMissing`] if the recipe has a tensor that saved encodings give no range.
    pub fn plans(&self, recipe: &Recipe) -> Result<Estimate, BuildError> {
        let mut estimate = Estimate { plans: Vec::new(), decisions: BTreeSet::new(), weight_bytes: 0 };
        for graph in &self.graphs {
            let program = self.program(graph, recipe).map_err(|error| BuildError::of_model(graph.model, error))?;
            let plan = self.driver.lower(&program, graph.graph.name.clone(), graph.model);
            estimate.decisions.extend(program.optimized().decisions().keys());
            estimate.weight_bytes += plan.weight_bytes();
            estimate.plans.push(plan);
        }
        Ok(estimate)
    }

    pub fn simulate(&self, recipe: &Recipe, deadline: Option<Instant>) -> Result<Simulated, BuildError> {
        // The worker loads Qualcomm's compiler while the plans are made. No binary is asked of it.
        let mut builder = Builder::start(self.driver.toolchain, self.soc, recipe, deadline)?;
        let Estimate { plans, decisions, weight_bytes } = self.plans(recipe)?;
        let began = Instant::now();
        let figures = builder.compile(plans)?;
        let estimates = figures.iter().map(|figures| figures.estimate);
        Ok(Simulated {
            compiler_time: began.elapsed(),
            microseconds: estimates.clone().map(|estimate| Some(estimate?.microseconds)).sum(),
            uncosted_ops: estimates.flatten().map(|estimate| estimate.uncosted_ops).sum(),
            traffic_bytes: figures
                .iter()
                .filter_map(|figures| figures.traffic)
                .map(|traffic| traffic.total_bytes())
                .sum(),
            decisions,
            weight_bytes,
        })
    }
}
