//! `--tune`: turns each choice that the model allows the other way, and keeps what is faster.

mod change;
mod score;
mod search;

use std::time::{Duration, Instant};

use hexlift_diag::{Code, ErrorKind, Finding};
use hexlift_target::Soc;
use serde::{Deserialize, Serialize};

use self::search::Search;
use super::{
    candidate::Candidate,
    driver::Driver,
    estimate::{Estimator, TIMED_CHIP},
    model::Model,
    target_snr,
};
use crate::{
    remote::OnDevice,
    stages::{BuildError, Choices, Recipe},
};

/// How to search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuneOptions {
    /// How long the search may take. The defaults are measured, and the winner is built, even if that takes longer.
    pub budget: Duration,
    /// The device whose latency ranks the choices, in place of the simulated time.
    pub device: Option<OnDevice>,
}

impl Default for TuneOptions {
    fn default() -> Self {
        Self {
            budget: Duration::from_secs(300),
            device: None,
        }
    }
}

/// What a search found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The part number of the chip whose times ranked the choices.
    pub soc: String,
    /// Whether those times were measured on a device. If not, they are simulated.
    pub measured: bool,
    /// The time before the search, in microseconds.
    pub baseline_us: u64,
    /// The time with `choices`.
    pub best_us: u64,
    /// What the artifact was built with.
    pub choices: Choices,
    /// What was tried, in order.
    pub trials: Vec<TuningTrial>,
    /// How many changes the budget left no time for.
    pub untried: usize,
}

/// One change to the best choices so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TuningTrial {
    /// The change, as in `split-heads on`.
    pub change: String,
    /// Its time in microseconds, unless it failed.
    pub microseconds: Option<u64>,
    /// Why it was not kept, if it was not.
    pub rejected: Option<String>,
    /// How long the trial took.
    pub seconds: f64,
    /// How much of that Qualcomm's compiler took, unless the trial failed.
    pub compiler_seconds: Option<f64>,
}

/// Searches, and builds the winner. If that fails, it builds the recipe that it began with.
pub(super) fn search(
    driver: Driver,
    models: Vec<Model>,
    recipe: &Recipe,
    options: &TuneOptions,
) -> Result<Candidate, BuildError> {
    let deadline = Instant::now().checked_add(options.budget);
    let device = options.device.as_ref();
    let soc = if device.is_some() {
        driver.destinations[0].soc
    } else {
        Soc::find(TIMED_CHIP)?
    };
    let toolchain = driver.toolchain.without_progress()?;
    let quiet = Driver {
        toolchain: &toolchain,
        verifies: true,
        device,
        ..driver.for_first_chip()
    };
    let estimator = Estimator::new(driver, &models, recipe, soc)?;
    let search = Search {
        driver,
        quiet,
        estimator,
        models: &models,
        recipe,
    };
    let (mut tuning, mut findings) = search.run(deadline)?;

    let mut winner = None;
    if tuning.choices != recipe.choices {
        match target_snr::search(driver, models.clone(), &recipe.with_choices(tuning.choices.clone())) {
            Ok(candidate) if candidate.passed() => winner = Some(candidate),
            Err(error) if error.kind == ErrorKind::BadInput => return Err(error),
            _ => {
                let message = format!(
                    "the fastest choices ({}) did not build or verify, so they are not used",
                    tuning.choices
                );
                findings.insert(
                    0,
                    Finding::warning(Code::Tuning, message, "To see why, pass them with --choices."),
                );
                tuning.choices = recipe.choices.clone();
                tuning.best_us = tuning.baseline_us;
            }
        }
    }
    let mut candidate = winner.map_or_else(|| target_snr::search(driver, models, recipe), Ok)?;
    candidate.findings.extend(findings);
    candidate.tuning = Some(tuning);
    Ok(candidate)
}
