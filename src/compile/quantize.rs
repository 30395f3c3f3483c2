//! Takes one graph from its import to a program for each chip, through calibration if it is quantized.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
};

use hexlift_compiler::{
    Encodings, Optimized, PassOptions, Precision, Program, QuantizeSetup, Quantized, Quantizer, Sample, Target,
};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::Soc;

use super::{
    driver::Driver,
    holdout::{HeldOut, Holdout},
    target_snr,
};
use crate::{
    data::{Data, NamedTensors},
    event::Event,
    stages::{BuildError, ImportedGraph, Recipe, specs_of, tensors},
};

#[derive(Clone)]
pub(super) struct Graph {
    pub imported: ImportedGraph,
    pub calibration: Option<Calibration>,
    /// The same graph at its model's largest size, whose encodings it takes in place of calibrating.
    pub leader: Option<Box<Self>>,
    /// The calibrations of its first build, which clones share. A later build with the same choices takes them over.
    calibrated: Arc<Mutex<Vec<Calibrated>>>,
}

#[derive(Clone)]
pub(super) struct Calibration {
    pub data: Arc<Data>,
    /// Whether some samples are kept back from it, since there are no others to verify on.
    pub keeps_back: bool,
    /// Whether verification needs the samples that are kept back.
    pub gives_samples: bool,
    /// How many the emulator is to run. By default, as many as it can in some tens of seconds.
    pub most_kept_back: Option<usize>,
}

/// An optimized graph with the ranges of its tensors.
struct Calibrated {
    quantizer: Quantizer,
    held_out: Option<Arc<HeldOut>>,
    /// The samples on which `--target-snr` is measured.
    measured_on: Vec<NamedTensors>,
    /// What it has been quantized to so far.
    programs: Vec<KnownProgram>,
}

struct KnownProgram {
    soc: &'static Soc,
    target_snr_db: Option<f64>,
    program: ChipProgram,
}

/// A graph with number formats for one chip.
#[derive(Clone)]
pub(super) struct ChipProgram {
    pub program: Program,
    pub arithmetic: Arithmetic,
    pub findings: Vec<Finding>,
    pub held_out: Option<Arc<HeldOut>>,
}

/// How a graph computes.
#[derive(Clone)]
pub(super) struct Arithmetic {
    /// The precisions that it uses, the coarsest first.
    pub precisions: Vec<Precision>,
    pub encodings: Option<Arc<Encodings>>,
    /// The tensors and weights that got more bits to meet the target.
    pub promoted: Vec<String>,
}

pub(super) fn check_has_fp16(soc: &Soc, fix: &str) -> Result<()> {
    if soc.fp16 {
        return Ok(());
    }
    Err(Error::refused(
        Code::Fp16Unsupported,
        format!("{soc} has no fp16, and runs only quantized graphs"),
        fix,
    ))
}

impl Graph {
    pub fn new(imported: ImportedGraph, calibration: Option<Calibration>) -> Self {
        Self {
            imported,
            calibration,
            leader: None,
            calibrated: Arc::default(),
        }
    }

    /// `None` if it has no quantized leader, or the passes made another graph of that.
    fn following_leader(
        &self,
        driver: Driver,
        recipe: &Recipe,
        dump_after: &BTreeSet<String>,
    ) -> Result<Option<Vec<ChipProgram>>, BuildError> {
        let Some(leader) = self.leader.clone().filter(|leader| leader.imported.setup.is_some()) else {
            return Ok(None);
        };
        let leading = leader.programs(driver, recipe, &BTreeSet::new())?;
        // The encodings hold what the search for a target decided.
        let recipe = Recipe {
            target_snr_db: None,
            ..recipe.clone()
        };
        let mut programs = Vec::new();
        for (destination, leading) in driver.destinations.chunks(1).zip(leading) {
            let encodings = leading.arithmetic.encodings.expect("it is quantized");
            let driver = Driver {
                destinations: destination,
                ..driver
            };
            let build = |calibration: Option<Calibration>| -> Result<ChipProgram, BuildError> {
                let imported = self
                    .imported
                    .following(Encodings::clone(&encodings), calibration.is_some())?;
                Ok(Self::new(imported, calibration)
                    .programs(driver, &recipe, dump_after)?
                    .remove(0))
            };
            let mut built = build(None);
            let lacks_ranges = match &built {
                Ok(program) => program
                    .findings
                    .iter()
                    .any(|finding| finding.code == Code::CalibrationMissing),
                Err(error) => error.cause().code == Code::CalibrationMissing,
            };
            if lacks_ranges {
                built = build(self.calibration.clone());
            }
            match built {
                Err(error) if error.cause().code == Code::EncodingsMismatch => return Ok(None),
                built => programs.push(built?),
            }
        }
        // No file of the user's is at fault where the sizes differ in their tensors.
        for program in &mut programs {
            program
                .findings
                .retain(|finding| ![Code::EncodingsChanged, Code::EncodingsMismatch].contains(&finding.code));
        }
        Ok(Some(programs))
    }

    /// Returns one for each of the driver's chips, and prints the graph after the passes in `dump_after`.
    pub fn programs(
        self,
        driver: Driver,
        recipe: &Recipe,
        dump_after: &BTreeSet<String>,
    ) -> Result<Vec<ChipProgram>, BuildError> {
        if let Some(programs) = self.following_leader(driver, recipe, dump_after)? {
            return Ok(programs);
        }
        let Self {
            imported: graph,
            calibration,
            calibrated,
            ..
        } = self;
        let mut variants: Vec<Optimized> = Vec::new();
        for destination in driver.destinations {
            let target = driver.target(destination.soc)?;
            if !variants.iter().any(|variant| serves(variant, &target)) {
                let optimized = graph.optimize(PassOptions {
                    dump_after: dump_after.clone(),
                    ..recipe.pass_options(target)
                });
                for dump in optimized.dumps() {
                    let text = format!("`{}` after {}:\n{}", graph.name, dump.pass, dump.text.trim_end());
                    driver.toolchain.report(Event::Notice(&text));
                }
                variants.push(optimized);
            }
        }
        let ImportedGraph { imported, setup, .. } = graph;
        let warnings = imported.warnings.clone();
        drop(imported);

        let mut programs = Vec::new();
        let Some(setup) = setup else {
            for destination in driver.destinations {
                let target = driver.target(destination.soc)?;
                let optimized = variants
                    .iter()
                    .find(|variant| serves(variant, &target))
                    .expect("each chip has one");
                let program = optimized.clone().in_fp16().for_target(target);
                programs.push(ChipProgram::in_fp16(program, warnings.clone()));
            }
            return Ok(programs);
        };

        let mut first_build = calibrated.lock().unwrap_or_else(PoisonError::into_inner);
        let mut this_build = Vec::new();
        let choices = variants[0].options().choices.clone();
        let fits = |known: &Calibrated, target: &Target| {
            let optimized = known.quantizer.optimized();
            serves(optimized, target) && optimized.options().choices == choices
        };
        for optimized in variants {
            if !first_build.iter().any(|known| fits(known, &optimized.options().target)) {
                this_build.push(Calibrated::new(
                    driver,
                    optimized,
                    &setup,
                    calibration.as_ref(),
                    recipe,
                )?);
            }
        }
        for destination in driver.destinations {
            let target = driver.target(destination.soc)?;
            let known = first_build
                .iter_mut()
                .chain(&mut this_build)
                .find(|known| fits(known, &target));
            programs.push(
                known
                    .expect("each chip has one")
                    .quantize(driver, &setup, destination.soc, recipe)?,
            );
        }
        if first_build.is_empty() {
            *first_build = this_build;
        }
        Ok(programs)
    }
}

/// Whether the passes would make this very graph for a target.
fn serves(optimized: &Optimized, target: &Target) -> bool {
    optimized.options().target.optimizes_like(target)
}

/// How many samples the emulator can run in some tens of seconds.
fn affordable_samples(optimized: &Optimized, least: u64) -> usize {
    (8_000_000_000 / optimized.graph().multiplications().max(1)).clamp(least, 16) as usize
}

impl Calibrated {
    fn new(
        driver: Driver,
        optimized: Optimized,
        setup: &QuantizeSetup,
        calibration: Option<&Calibration>,
        recipe: &Recipe,
    ) -> Result<Self> {
        let specs = specs_of(optimized.graph().input_ports());
        let quantizer = Quantizer::new(optimized, setup)?;
        let mut this = Self {
            quantizer,
            held_out: None,
            measured_on: Vec::new(),
            programs: Vec::new(),
        };
        let Some(Calibration {
            data,
            keeps_back,
            gives_samples,
            most_kept_back,
        }) = calibration
        else {
            return Ok(this);
        };

        let dataset = data.open(&driver.toolchain.events, &specs)?;
        let is_scored = driver.request.options.goal().is_set();
        let holdout = Holdout::of(
            &dataset,
            most_kept_back.unwrap_or_else(|| affordable_samples(this.quantizer.optimized(), 1)),
            *keeps_back,
            is_scored,
        );
        let samples = &holdout.calibration;
        driver.begin(&format!("Calibrating on {} sample(s)", samples.count()));
        let load = |index| {
            Ok(Sample {
                name: samples.name(index),
                inputs: tensors(samples.get(index)?),
            })
        };
        this.quantizer.calibrate(samples.count(), load)?;
        if recipe.target_snr_db.is_some() {
            this.measured_on = samples.spread(affordable_samples(this.quantizer.optimized(), 4))?;
        }
        if *gives_samples {
            this.held_out = Some(Arc::new(holdout.read()?));
        }
        Ok(this)
    }

    fn quantize(
        &mut self,
        driver: Driver,
        setup: &QuantizeSetup,
        soc: &'static Soc,
        recipe: &Recipe,
    ) -> Result<ChipProgram, BuildError> {
        let target_snr_db = recipe.target_snr_db;
        if let Some(known) = self
            .programs
            .iter()
            .find(|known| known.soc == soc && known.target_snr_db == target_snr_db)
        {
            return Ok(known.program.clone());
        }
        let quantized = match target_snr_db {
            Some(target) => target_snr::quantize(driver, &self.quantizer, setup, soc, &self.measured_on, target),
            None => self.quantizer.quantize(soc),
        };
        let Quantized {
            program,
            encodings,
            precisions,
            promoted,
            findings,
            ..
        } = quantized.map_err(|error| BuildError::from(error).on_chip(soc))?;
        if precisions.contains(&Precision::Fp16) {
            check_has_fp16(
                soc,
                "Give every layer an encoding or a precision in fixed point, or add --calibration.",
            )?;
        }
        let arithmetic = Arithmetic {
            precisions,
            encodings: Some(Arc::new(encodings)),
            promoted,
        };
        let program = ChipProgram {
            program,
            arithmetic,
            findings,
            held_out: self.held_out.clone(),
        };
        self.programs.push(KnownProgram {
            soc,
            target_snr_db,
            program: program.clone(),
        });
        Ok(program)
    }
}

impl ChipProgram {
    fn in_fp16(program: Program, findings: Vec<Finding>) -> Self {
        let arithmetic = Arithmetic {
            precisions: vec![Precision::Fp16],
            encodings: None,
            promoted: Vec::new(),
        };
        Self {
            program,
            arithmetic,
            findings,
            held_out: None,
        }
    }
}
