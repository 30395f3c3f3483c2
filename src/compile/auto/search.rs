//! Weighs builds of a whole model: the time by Qualcomm's simulator, and the metrics by hexlift's own simulation.
//!
//! It begins with w8a16. If that passes, it bisects a ladder that leads down to w4a8. If not, it climbs ladders to
//! 16-bit weights and to fp16. A build that is no faster than the best so far is not scored.

use std::{sync::Arc, time::Instant};

use hexlift_compiler::{Precision, Program, Quantizer, Rounding, Rung, Sample, Score};
use hexlift_diag::{Code, Error, ErrorKind, Result};
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::{
    Abilities, AutoOptions, PrecisionSearch, Proposal, Proposed, WeighedBuild, WeighedMetric,
    material::{judged_count, work},
    scoring::{Examination, Grade},
};
use crate::{
    compile::{driver::Driver, estimate::TIMED_CHIP, model::Model},
    stages::{BuildError, Builder, ImportedGraph, Recipe, specs_of, tensors},
};

/// If w8a8 misses by no more than this factor, most layers can have 8 bits, and the graph is optimized for that.
const NEAR_MISS: f64 = 3.0;
/// How many samples show a norm's outliers, and the most that rank the layers.
const FEW_SAMPLES: usize = 16;
/// The noise in this many elements of the outputs is enough to rank by.
const RANKED_ELEMENTS: usize = 4096;
/// The share of the budget for ranking the layers of one ladder.
const RANKING_SHARE: f64 = 0.1;

pub(super) struct Found {
    pub report: PrecisionSearch,
    /// The builds that meet the metrics, in the order in which to try them.
    pub passing: Vec<Proposed>,
    /// The most accurate of the others.
    pub closest: Option<Proposed>,
}

struct Search<'a> {
    driver: Driver<'a>,
    graph: &'a ImportedGraph,
    recipe: &'a Recipe,
    options: &'a AutoOptions,
    /// The chip that can do least. The others repeat its encodings.
    soc: &'static Soc,
    calibration: Vec<Vec<Tensor>>,
    examination: Examination,
    deadline: Option<Instant>,
    report: PrecisionSearch,
    /// Each is faster than those before it.
    safe: Vec<Proposed>,
    fastest_us: u64,
    /// Whether most layers of the fastest safe build have 8-bit activations.
    is_fastest_narrow: bool,
    /// The most accurate build without the margin, and its error as a multiple of the limit.
    closest: Option<(Proposed, f64)>,
}

/// A calibrated graph.
struct Base {
    quantizer: Quantizer,
    /// The precision for which the passes ran.
    precision: Precision,
    /// What was done to its weights first, as in `, smoothed`.
    preparation: String,
}

/// Where to look for builds that are faster than w8a16.
struct Descent {
    base: Base,
    bottom: Precision,
}

#[derive(Clone, Copy, PartialEq)]
enum Preparation {
    None,
    /// Equalization and smoothing.
    Balanced,
    /// The passes leave room for fp16.
    ForFp16,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Safe,
    /// With the error as a multiple of what the limit allows.
    Misses(f64),
    NoFaster,
}

pub(super) fn run(driver: Driver, model: &Model, recipe: &Recipe, options: &AutoOptions) -> Result<Found, BuildError> {
    let began = Instant::now();
    let graph = &model.graphs[0];
    let imported = &graph.imported.imported;
    let references = model.references.as_ref().expect("a search asks for samples");
    let test_set = references.samples.test_set.as_ref().expect("a search has a metric");
    let specs = specs_of(imported.inputs());
    let data = &graph.calibration.as_ref().expect("a search has data").data;
    let calibration = data.load(&driver.toolchain.events, &specs)?;
    let socs = driver.destinations.iter().map(|destination| destination.soc);

    driver.begin("Running the float model on the samples that judge");
    let mut search = Search {
        driver,
        graph: &graph.imported,
        recipe,
        options,
        soc: socs
            .min_by_key(|soc| (soc.fp16, soc.htp_arch))
            .expect("there is a chip"),
        examination: Examination::new(driver.toolchain, test_set, judged_count(options, imported))?,
        deadline: began.checked_add(options.budget),
        report: PrecisionSearch {
            soc: TIMED_CHIP.to_owned(),
            calibration_samples: calibration.len(),
            ..PrecisionSearch::default()
        },
        calibration: calibration.into_iter().map(tensors).collect(),
        safe: Vec::new(),
        fastest_us: u64::MAX,
        is_fastest_narrow: false,
        closest: None,
    };
    search.explore().map_err(|error| error.in_model(0))?;

    let mut passing: Vec<_> = search.safe.into_iter().rev().collect();
    let mut closest = search.closest.map(|(proposed, _)| proposed);
    // With few samples no build may have the margin, though one meets the limit.
    passing.extend(closest.take_if(|proposed| !proposed.has_missed));
    Ok(Found {
        report: PrecisionSearch {
            seconds: began.elapsed().as_secs_f64(),
            ..search.report
        },
        passing,
        closest,
    })
}

impl Search<'_> {
    fn explore(&mut self) -> Result<(), BuildError> {
        let began = Instant::now();
        let wide = self.calibrated(self.uncalibrated(Precision::W8A16, Preparation::None)?)?;
        if self.weigh_usual(&wide)? != Verdict::Safe {
            return self.climb(wide);
        }
        let Descent { mut base, bottom } = self.descent_from(wide)?;
        let ends = [bottom, Precision::W8A16];
        self.bisect(&base, ends)?;
        if base.precision == Precision::W8A16
            && self.is_fastest_narrow
            && let Some(narrow) = self.narrowed(&base)?
        {
            base = narrow;
            self.bisect(&base, ends)?;
        }
        let precision = base.precision;
        drop(base);

        // The same again takes about half as long, since the uniform builds are known.
        if !self.is_late_by(Instant::now() + began.elapsed() / 2)
            && let Some(balanced) = self.balanced(precision)?
        {
            self.bisect(&balanced, ends)?;
        }
        Ok(())
    }

    /// Weighs w8a8, which tells where the ladder should lead.
    fn descent_from(&mut self, wide: Base) -> Result<Descent, BuildError> {
        let verdict = self.weigh_rung(&wide, &wide.quantizer.uniform_rung(Precision::W8A8))?;
        let mut descent = Descent {
            base: wide,
            bottom: Precision::W4A8,
        };
        if matches!(verdict, Verdict::Misses(over_limit) if over_limit > NEAR_MISS) {
            return Ok(descent);
        }
        if let Some(narrow) = self.narrowed(&descent.base)? {
            descent.base = narrow;
            self.weigh_usual(&descent.base)?;
        } else if verdict == Verdict::NoFaster {
            // Some shapes fall on slow kernels in 8 bits.
            descent.bottom = Precision::W4A16;
        }
        Ok(descent)
    }

    /// The graph as it is optimized for 8 bits. `None` if that is the same, or there is no time.
    fn narrowed(&mut self, wide: &Base) -> Result<Option<Base>> {
        if self.is_late() {
            return Ok(None);
        }
        let narrow = self.uncalibrated(Precision::W8A8, Preparation::None)?;
        let differs = narrow.quantizer.optimized().rewrites() != wide.quantizer.optimized().rewrites();
        differs.then(|| self.calibrated(narrow)).transpose()
    }

    /// For a model that w8a16 does not serve.
    fn climb(&mut self, wide: Base) -> Result<(), BuildError> {
        if let Some(balanced) = self.balanced(Precision::W8A16)?
            && self.weigh_usual(&balanced)? == Verdict::Safe
        {
            return self.bisect(&balanced, [Precision::W4A8, Precision::W8A16]);
        }
        let abilities = Abilities::of(self.driver);
        let may_climb_to_fp16 = abilities.fp16 && self.fp16_may_serve()?;
        if abilities.wide_weights {
            let widest = wide.quantizer.uniform_rung(Precision::W16A16);
            if !matches!(self.weigh_rung(&wide, &widest)?, Verdict::Misses(_)) {
                self.bisect(&wide, [Precision::W8A16, Precision::W16A16])?;
            }
        }
        drop(wide);
        if may_climb_to_fp16 && !self.is_late() {
            let mixed = self.calibrated(self.uncalibrated(Precision::W8A16, Preparation::ForFp16)?)?;
            self.bisect(&mixed, [Precision::W8A16, Precision::Fp16])?;
        }
        Ok(())
    }

    /// Weighs fp16 for all layers, unless the user holds some in fixed point. Then only the ladder can tell.
    fn fp16_may_serve(&mut self) -> Result<bool, BuildError> {
        if ImportedGraph::asks_for_fixed_point(&self.recipe.quantize) {
            return Ok(true);
        }
        let float = self.graph.requantized(&Default::default())?;
        let options = self.recipe.pass_options(self.driver.target(self.soc)?);
        let program = float.optimize(options).in_fp16();
        Ok(self.weigh(program, "", || Ok(Proposal::Uniform(Precision::Fp16)))? == Verdict::Safe)
    }

    /// Weighs the rungs that lead to the lowest one that is safe.
    fn bisect(&mut self, base: &Base, ends: [Precision; 2]) -> Result<(), BuildError> {
        if self.is_late() {
            return Ok(());
        }
        let [bottom, top] = ends;
        self.driver.begin(&format!(
            "Ranking the layers, from {bottom} to {top}{}",
            base.preparation
        ));
        let outputs = self.graph.imported.outputs();
        let elements: usize = outputs.iter().map(|port| port.ty.elements()).sum();
        let count = (RANKED_ELEMENTS / elements.max(1)).clamp(2, FEW_SAMPLES);
        let samples = &self.calibration[..self.calibration.len().min(count)];
        let ladder = base
            .quantizer
            .ladder(self.soc, ends, samples, work(self.options, RANKING_SHARE))?;
        // A ladder that leads up from w8a16 begins with what has missed.
        let mut low = usize::from(bottom == Precision::W8A16);
        let mut high = ladder.len();
        while low < high && !self.is_late() {
            let middle = low.midpoint(high);
            match self.weigh_rung(base, &ladder[middle])? {
                Verdict::Misses(_) => low = middle + 1,
                Verdict::Safe | Verdict::NoFaster => high = middle,
            }
        }
        Ok(())
    }

    fn uncalibrated(&self, precision: Precision, preparation: Preparation) -> Result<Base> {
        let mut settings = self.recipe.quantize.clone();
        settings.precision = Some(precision);
        settings.rounding = Rounding::Gptq;
        let mut graph = self.graph.requantized(&settings)?;
        graph.setup = graph
            .setup
            .map(|setup| setup.for_ladder(preparation == Preparation::ForFp16));
        let optimized = graph.optimize(self.recipe.pass_options(self.driver.target(self.soc)?));
        let mut quantizer = Quantizer::new(optimized, graph.setup.as_ref().expect("it is in fixed point"))?;
        let mut done = String::new();
        if preparation == Preparation::Balanced {
            if quantizer.equalize()? {
                done += ", equalized";
            }
            if quantizer.smooth(&self.calibration[..self.calibration.len().min(FEW_SAMPLES)])? {
                done += ", smoothed";
            }
        }
        Ok(Base {
            quantizer,
            precision,
            preparation: done,
        })
    }

    fn calibrated(&self, mut base: Base) -> Result<Base> {
        let count = self.calibration.len();
        self.driver.begin(&format!(
            "Calibrating {}{} on {count} sample(s)",
            base.precision, base.preparation
        ));
        base.quantizer.calibrate(count, |index| {
            Ok(Sample {
                name: format!("calibration sample {index}"),
                inputs: self.calibration[index].clone(),
            })
        })?;
        Ok(base)
    }

    /// `None` if there is nothing to equalize or to smooth, or no time.
    fn balanced(&mut self, precision: Precision) -> Result<Option<Base>> {
        if self.is_late() {
            return Ok(None);
        }
        let base = self.uncalibrated(precision, Preparation::Balanced)?;
        (!base.preparation.is_empty())
            .then(|| self.calibrated(base))
            .transpose()
    }

    fn weigh_usual(&mut self, base: &Base) -> Result<Verdict, BuildError> {
        self.weigh_rung(base, &base.quantizer.usual_rung())
    }

    fn weigh_rung(&mut self, base: &Base, rung: &Rung) -> Result<Verdict, BuildError> {
        let soc = self.soc;
        let program = base.quantizer.program_at(rung, soc)?;
        self.weigh(program, &base.preparation, || {
            let encodings = base.quantizer.quantize_at(rung, soc)?.encodings;
            Ok(Proposal::Encoded(base.precision, Arc::new(encodings)))
        })
    }

    /// `propose` is called only for a build that may be wanted, since recording it takes time.
    fn weigh(
        &mut self,
        mut program: Program,
        preparation: &str,
        propose: impl FnOnce() -> Result<Proposal>,
    ) -> Result<Verdict, BuildError> {
        if !self.report.builds.is_empty() && self.is_late() {
            return Ok(Verdict::Misses(f64::INFINITY));
        }
        let precision = describe(&program) + preparation;
        self.driver.begin(&format!("Weighing {precision}"));
        let mut build = WeighedBuild {
            precision,
            estimated_us: self.time(&program)?,
            metric: None,
            rejected: None,
        };
        // What fails on the simulator's chip may build for the user's, or be repaired, but cannot be ranked.
        let is_first = self.report.builds.is_empty();
        let us = build.estimated_us.or(is_first.then_some(u64::MAX - 1));
        let (verdict, reason) = match us {
            None if self.is_late() => (Verdict::Misses(f64::INFINITY), "the time ran out"),
            None => (Verdict::Misses(f64::INFINITY), "it does not compile"),
            Some(us) if us >= self.fastest_us => (Verdict::NoFaster, "it is no faster"),
            Some(us) => {
                program.pack_weights();
                let deadline = if is_first { None } else { self.deadline };
                match self.examination.grade(self.driver.toolchain, &program, deadline)? {
                    Grade::Overflows => (Verdict::Misses(f64::INFINITY), "a value overflows"),
                    Grade::OutOfTime => (Verdict::Misses(f64::INFINITY), "the time ran out"),
                    Grade::Scored {
                        worst,
                        is_safe,
                        is_safe_alone,
                    } => {
                        build.metric = Some(WeighedMetric {
                            name: worst.name.clone(),
                            value: worst.value,
                            limit: worst.limit,
                            samples: worst.samples,
                        });
                        self.keep(us, &worst, is_safe || (is_first && is_safe_alone), propose)?
                    }
                }
            }
        };
        if verdict == Verdict::Safe {
            self.is_fastest_narrow = is_mostly_narrow(&program);
        }
        build.rejected = Some(reason.to_owned());
        self.report.builds.push(build);
        Ok(verdict)
    }

    /// Keeps the build that is being weighed, if it is the fastest that is safe or the closest of the others.
    fn keep(
        &mut self,
        us: u64,
        worst: &Score,
        is_safe: bool,
        propose: impl FnOnce() -> Result<Proposal>,
    ) -> Result<(Verdict, &'static str)> {
        let weighed = Some(self.report.builds.len());
        let proposed = || {
            Ok::<_, Error>(Proposed {
                proposal: propose()?,
                weighed,
                has_missed: !worst.passed,
            })
        };
        if is_safe {
            self.fastest_us = us;
            self.safe.push(proposed()?);
            return Ok((Verdict::Safe, "another is faster"));
        }
        let over_limit = worst.over_limit();
        if self.safe.is_empty() && self.closest.as_ref().is_none_or(|(_, least)| over_limit < *least) {
            self.closest = Some((proposed()?, over_limit));
        }
        let reason = if worst.passed {
            "other samples may miss the limit"
        } else {
            "it misses the limit"
        };
        Ok((Verdict::Misses(over_limit), reason))
    }

    /// The simulated time in microseconds. `None` if Qualcomm's compiler fails, or the time runs out.
    fn time(&self, program: &Program) -> Result<Option<u64>, BuildError> {
        let soc = Soc::find(TIMED_CHIP)?;
        let deadline = if self.report.builds.is_empty() {
            None
        } else {
            self.deadline
        };
        let mut builder = Builder::start(self.driver.toolchain, soc, self.recipe, deadline)?;
        let program = program.clone().for_target(self.driver.target(soc)?);
        let plan = self.driver.lower(&program, self.graph.name.clone(), 0);
        let is_refused = !plan.plan.refusals.is_empty();
        let figures = match builder.compile(vec![plan]) {
            Ok(figures) => figures,
            Err(error) if error.kind == ErrorKind::BadInput || (is_refused && self.report.builds.is_empty()) => {
                return Err(error);
            }
            Err(_) => return Ok(None),
        };
        let estimate = figures[0].estimate.ok_or_else(|| {
            let message = "this SDK's compiler simulates no time, so --precision auto has nothing to rank by";
            Error::refused(
                Code::Tuning,
                message,
                "Search with the default SDK, and pass the result to --encodings.",
            )
        })?;
        Ok(Some(estimate.microseconds))
    }

    fn is_late(&mut self) -> bool {
        self.is_late_by(Instant::now())
    }

    fn is_late_by(&mut self, moment: Instant) -> bool {
        let is_late = self.deadline.is_some_and(|deadline| moment >= deadline);
        self.report.ran_out_of_time |= is_late;
        is_late
    }
}

fn is_mostly_narrow(program: &Program) -> bool {
    let counts = program.layer_counts();
    let narrow: usize = [Precision::W4A8, Precision::W8A8]
        .iter()
        .filter_map(|precision| counts.get(precision))
        .sum();
    2 * narrow > counts.values().sum()
}

/// How many layers have each precision.
fn describe(program: &Program) -> String {
    let counts = program.layer_counts();
    let each: Vec<_> = counts
        .iter()
        .map(|(precision, count)| format!("{count} {precision}"))
        .collect();
    match counts.keys().collect::<Vec<_>>()[..] {
        [] => "no layers".to_owned(),
        [precision] => format!("all {precision}"),
        _ => each.join(", "),
    }
}
