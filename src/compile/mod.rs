//! `compile`: from models to verified artifacts.
//!
//! [`Driver::candidate`] takes imported models and a [`Recipe`] through the stages to a judged [`Candidate`]. The
//! policies search for the recipe, each calling the next:
//!
//! | Module | Changes the recipe when |
//! |---|---|
//! | `partition` | a node is refused, with `--allow-cpu` |
//! | `saved_ranges` | a choice would leave a tensor of saved encodings without a range |
//! | `tune` | another choice is faster |
//! | `target_snr` | a partitioned model misses the target that each of its partitions meets |
//! | `accuracy` | verification fails, and exact forms help |
//!
//! Nothing reaches the output's folder before `publish`.

mod accuracy;
mod cache;
mod candidate;
mod driver;
mod earlier;
mod estimate;
mod finish;
mod format;
mod holdout;
mod judge;
mod model;
mod options;
mod output;
mod package;
mod partition;
mod plan;
mod publish;
mod quantize;
mod report;
mod request;
mod rounded;
mod saved_ranges;
mod target_snr;
mod tune;

use hexlift_diag::Result;

use self::{cache::CacheSlot, candidate::Candidate, driver::Driver, finish::Finished, model::Model, request::Request};
use crate::{
    stages::{BuildError, Recipe},
    toolchain::Toolchain,
};

pub(crate) use self::cache::program_stamps;
pub use self::{
    options::{CompileOptions, Compiled, CompiledFile},
    tune::{TuneOptions, Tuning, TuningTrial},
};

pub(crate) fn compile(toolchain: &Toolchain, options: &CompileOptions) -> Result<Compiled> {
    let (request, frontends) = Request::open(toolchain, options)?;
    let driver = Driver::new(toolchain, &request);
    let locate = |error| request.locate(error);
    let slot = CacheSlot::of(toolchain, &request);

    let mut finished = match slot.as_ref().map(CacheSlot::restore).transpose()?.flatten() {
        Some(finished) if request.options.report.is_none() || finished.survey.is_some() => finished,
        Some(mut finished) => {
            // The programs are made again from the cached recipe, and nothing is searched for or verified.
            let survey = |models, recipe: &Recipe| Ok(report::survey_again(driver, driver.plan(models, recipe)?)?);
            finished.survey =
                Some(partition::search(driver, frontends, finished.recipe.clone(), survey).map_err(locate)?);
            slot.inspect(|slot| slot.keep(&finished));
            finished
        }
        None => {
            let best = |models, recipe: &Recipe| best_candidate(driver, models, recipe);
            let candidate = partition::search(driver, frontends, request.recipe.clone(), best).map_err(locate)?;
            let finished = Finished::new(driver, candidate)?;
            slot.inspect(|slot| slot.keep(&finished));
            finished
        }
    };
    if let Some(path) = &request.options.report {
        finished.compiled.report = Some(path.clone());
        let page = report::page(&request.options, &finished)?;
        finished.files.insert(path.clone(), page.into());
    }
    publish::publish(finished, &request)
}

fn best_candidate(driver: Driver, models: Vec<Model>, recipe: &Recipe) -> Result<Candidate, BuildError> {
    let (recipe, warnings) = saved_ranges::without_impossible_choices(driver, &models, recipe)?;
    let mut candidate = match &driver.request.options.tune {
        Some(options) => tune::search(driver, models, &recipe, options)?,
        None => target_snr::search(driver, models, &recipe)?,
    };
    candidate.findings.extend(warnings);
    Ok(candidate)
}
