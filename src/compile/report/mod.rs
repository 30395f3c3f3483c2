//! `--report`: one page about a compile, with nothing to fetch and no script.

mod chart;
mod survey;
mod tradeoff;

use hexlift_device::quote;
use hexlift_diag::{Error, Finding, Result};
use hexlift_target::{Soc, microseconds, size};
use minijinja::{Environment, UndefinedBehavior, Value, syntax::SyntaxConfig, value::Serde};
use serde::Serialize;

pub(super) use self::survey::{Suggestions, Survey, survey, survey_again};
use self::tradeoff::Tradeoff;
use super::{CompileOptions, Compiled, CompiledFile, finish::Finished};
use crate::{profile::Timed, source::file_name, verify::shown_beside};

/// What the template reads.
#[derive(Serialize)]
struct Page<'a> {
    title: String,
    version: &'static str,
    files: Vec<FileSection<'a>>,
    graphs: &'a Option<Survey>,
    timings: &'a [Timed],
    /// Why there are no timings, if there are none.
    timing_failure: &'a [Finding],
    /// Whether the artifacts are where the page says.
    are_files_kept: bool,
    compiled: &'a Compiled,
    choices: String,
    tradeoff: Option<Tradeoff<'a>>,
}

#[derive(Serialize)]
struct FileSection<'a> {
    file: &'a CompiledFile,
    chip: &'static Soc,
    /// Its path, as a shell takes it.
    artifact: String,
}

pub(super) fn page(options: &CompileOptions, finished: &Finished, are_files_kept: bool) -> Result<String> {
    let timings = finished.review.timings.as_ref().expect("a report asks for them");
    let page = Page {
        title: options
            .models
            .iter()
            .map(|model| file_name(model))
            .collect::<Vec<_>>()
            .join(", "),
        version: env!("CARGO_PKG_VERSION"),
        files: finished
            .compiled
            .outputs
            .iter()
            .map(file_section)
            .collect::<Result<_>>()?,
        graphs: &finished.review.survey,
        timings: timings.as_deref().unwrap_or_default(),
        timing_failure: timings.as_ref().err().map_or(&[], Vec::as_slice),
        are_files_kept,
        compiled: &finished.compiled,
        choices: finished.recipe.choices.to_string(),
        tradeoff: finished.compiled.precision_search.as_ref().and_then(Tradeoff::of),
    };
    render(&page).map_err(|error| Error::internal(format!("the report cannot be filled in: {error}")))
}

fn file_section(file: &CompiledFile) -> Result<FileSection<'_>> {
    let path = file.path.to_string_lossy();
    // A path that begins with a dash would be read as a flag.
    let artifact = quote(&if path.starts_with('-') {
        format!("./{path}")
    } else {
        path.into_owned()
    });
    Ok(FileSection {
        file,
        chip: Soc::find(&file.soc)?,
        artifact,
    })
}

fn render(page: &Page) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).build()?);
    environment.add_filter("size", size);
    environment.add_filter("microseconds", microseconds);
    environment.add_filter("beside", shown_beside);
    environment.add_filter("fixed", |number: f64, digits: usize| format!("{number:.digits$}"));
    environment.add_global("style", Value::from_safe_string(include_str!("page.css").to_owned()));
    // The name's ending is what has every value escaped.
    environment.render_named_str("page.html", include_str!("page.html"), Serde(page))
}
