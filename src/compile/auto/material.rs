//! Divides the user's samples into those that calibrate and those that judge, as many of each as the budget allows.

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::Imported;

use super::AutoOptions;
use crate::{
    compile::{driver::Driver, holdout::spaced},
    data::Data,
    stages::{ImportedModel, specs_of},
    verify::{Goal, Samples, TestSet, task_of},
};

/// What two cores simulate in a second. The counts of samples follow from it, and not from the clock, so that every
/// machine uses the same ones.
const MULTIPLICATIONS_PER_SECOND: f64 = 30e9;

/// The samples that calibrate stay in memory, and those that judge on disk.
const CALIBRATION_BYTES: usize = 128 << 20;
const JUDGED_BYTES: usize = 1 << 30;

pub(in crate::compile) struct Material {
    pub calibration: Data,
    /// Their test set did not calibrate.
    pub samples: Samples,
}

/// The multiplications that a share of the budget pays for.
pub(super) fn work(options: &AutoOptions, share: f64) -> u64 {
    (options.budget.as_secs_f64() * share * MULTIPLICATIONS_PER_SECOND) as u64
}

/// How many samples a share of the budget pays for, and fit these bytes.
fn affordable(options: &AutoOptions, model: &Imported, share: f64, bytes: usize) -> usize {
    let ports = model.inputs().into_iter().chain(model.outputs());
    let sample_bytes: usize = ports.filter_map(|port| port.ty.bytes()).sum();
    let runs = work(options, share) / model.graph.multiplications().max(1);
    (runs as usize).min(bytes / sample_bytes.max(1))
}

/// The most samples on which the search scores a build.
pub(super) fn judged_count(options: &AutoOptions, model: &Imported) -> usize {
    affordable(options, model, 0.12, JUDGED_BYTES).clamp(32, 500)
}

impl Material {
    pub fn new(
        driver: Driver,
        options: &AutoOptions,
        model: &ImportedModel,
        calibration: &Data,
        data: Option<&Data>,
    ) -> Result<Self> {
        if model.has_encodings() {
            let message = "--precision auto chooses encodings, and the model comes with its own";
            return Err(Error::bad_input(Code::Usage, message, "Pass the float model."));
        }
        let toolchain = driver.toolchain;
        let files = calibration.files()?;
        let is_other = |data: &&Data| files.is_empty() || data.files().ok().as_ref() != Some(&files);
        let data = data.filter(is_other);

        let specs = specs_of(model.whole.inputs());
        let dataset = calibration.open(&toolchain.events, &specs)?;
        let total = dataset.count();
        let spare = if data.is_some() {
            total
        } else {
            (total / 4).max(total.min(16) / 2)
        };
        let most = affordable(options, &model.whole, 0.04, CALIBRATION_BYTES).clamp(8, 64);
        let calibrating: Vec<usize> = spaced(most.min(spare), total).collect();
        if calibrating.is_empty() {
            let message = "one sample cannot both calibrate and judge";
            let fix = "Pass a few hundred typical samples with --calibration.";
            return Err(Error::bad_input(Code::TooFewSamples, message, fix));
        }

        let asked = driver.request.options.goal();
        let metrics = if asked.metrics.is_empty() {
            task_of(toolchain, model, &dataset)?.plain_metrics()
        } else {
            asked.metrics.to_vec()
        };
        if metrics.is_empty() {
            let message = "--precision auto needs a metric, and the kind of the model's outputs is not plain";
            let fix = "Name one with --metric: top1, cosine, boxes, masks or psnr.";
            return Err(Error::bad_input(Code::Usage, message, fix));
        }
        let goal = Goal {
            metrics: &metrics,
            ..asked
        };
        let samples = match data {
            Some(data) => Samples::new(toolchain, model, Some(data), goal)?,
            None => {
                let rest: Vec<usize> = (0..total).filter(|index| !calibrating.contains(index)).collect();
                let judged = spaced(judged_count(options, &model.whole).min(rest.len()), rest.len());
                let mut set = TestSet::new(toolchain, model, calibration.clone(), goal)?;
                set.scored = judged.map(|at| rest[at]).collect();
                set.check_count()?;
                Samples::of_test_set(toolchain, &model.whole, set)?
            }
        };
        Ok(Self {
            calibration: Data::Samples(dataset.subset(calibrating).all()?),
            samples,
        })
    }
}
