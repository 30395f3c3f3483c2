//! Times a recipe on Qualcomm's simulator, with nothing calibrated, searched for, hashed or packaged.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use hexlift_compiler::{Choice, Program, QuantizeSetup, Quantizer, Target};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;

use super::{driver::Driver, model::Model, quantize::Graph, rounded::RoundedWeights};
use crate::stages::{BuildError, Builder, ImportedGraph, NamedPlan, Recipe};

pub(super) use crate::profile::TIMED_CHIP;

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
    /// `None` is fp16.
    first: Option<FirstQuantization>,
}

/// What trials take over from the quantization of the first recipe.
struct FirstQuantization {
    /// If the graph was calibrated, it holds the encodings that this gave.
    setup: QuantizeSetup,
    is_calibrated: bool,
    weights: RoundedWeights,
    /// The note on the tensors that had no range, if there were any.
    missing_ranges: Option<Finding>,
}

fn missing_ranges(findings: Vec<Finding>) -> Option<Finding> {
    findings
        .into_iter()
        .find(|finding| finding.code == Code::CalibrationMissing)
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
        let mut estimator = Self {
            driver,
            soc,
            target: driver.target(soc)?,
            graphs: Vec::new(),
        };
        for (model, Model { graphs, .. }) in models.iter().enumerate() {
            for graph in graphs.iter().filter(|graph| is_wanted(graph)) {
                let first = estimator
                    .quantize_first(graph, first)
                    .map_err(|error| error.in_model(model))?;
                estimator.graphs.push(EstimatedGraph {
                    model,
                    graph: graph.imported.clone(),
                    first,
                });
            }
        }
        Ok(estimator)
    }

    fn quantize_first(&self, graph: &Graph, recipe: &Recipe) -> Result<Option<FirstQuantization>, BuildError> {
        let Some(setup) = &graph.imported.setup else {
            return Ok(None);
        };
        let is_calibrated = graph.calibration.is_some();
        let (setup, program, findings) = if is_calibrated {
            let built = graph
                .clone()
                .programs(self.driver.for_first_chip(), recipe, &BTreeSet::new())?
                .remove(0);
            (
                setup.reusing(built.arithmetic.encodings.expect("it is quantized")),
                built.program,
                built.findings,
            )
        } else {
            let optimized = graph.imported.optimize(recipe.pass_options(self.target));
            let quantized = Quantizer::new(optimized, setup)?.quantize(self.soc)?;
            (setup.clone(), quantized.program, quantized.findings)
        };
        let weights = RoundedWeights::of(&program);
        Ok(Some(FirstQuantization {
            setup,
            is_calibrated,
            weights,
            missing_ranges: missing_ranges(findings),
        }))
    }

    fn program(&self, EstimatedGraph { graph, first, .. }: &EstimatedGraph, recipe: &Recipe) -> Result<Program> {
        let optimized = graph.optimize(recipe.pass_options(self.target));
        let Some(first) = first else {
            return Ok(optimized.in_fp16());
        };
        let mut quantizer = Quantizer::new(optimized, &first.setup)?;
        first.weights.preset_in(&mut quantizer);
        if first.is_calibrated {
            return quantizer.estimate(self.soc);
        }
        // With no data, a tensor that has no range gets another format, which changes the time.
        let quantized = quantizer.quantize(self.soc)?;
        match missing_ranges(quantized.findings) {
            Some(note) if graph.has_only_saved_ranges && Some(&note) != first.missing_ranges.as_ref() => {
                Err(Error::new(ErrorKind::BadInput, [note]))
            }
            _ => Ok(quantized.program),
        }
    }

    /// Fails with [`Code::CalibrationMissing`] if the recipe has a tensor that saved encodings give no range.
    pub fn plans(&self, recipe: &Recipe) -> Result<Estimate, BuildError> {
        let mut estimate = Estimate {
            plans: Vec::new(),
            decisions: BTreeSet::new(),
            weight_bytes: 0,
        };
        for graph in &self.graphs {
            let program = self
                .program(graph, recipe)
                .map_err(|error| BuildError::of_model(graph.model, error))?;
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
        let Estimate {
            plans,
            decisions,
            weight_bytes,
        } = self.plans(recipe)?;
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
