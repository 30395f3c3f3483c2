//! `--report`: one page about a compile, with nothing to fetch and no script.

mod chart;
mod survey;

use hexlift_device::quote;
use hexlift_diag::{Error, Result};
use hexlift_target::{Soc, size};
use minijinja::{Environment, UndefinedBehavior, Value, syntax::SyntaxConfig, value::Serde};
use serde::Serialize;

pub(super) use self::survey::{Profile, Survey, survey, survey_again};
use super::{CompileOptions, Compiled, CompiledFile, finish::Finished};
use crate::source::file_name;

/// What the template reads.
#[derive(Serialize)]
struct Page<'a> {
    title: String,
    version: &'static str,
    files: Vec<FileSection<'a>>,
    graphs: &'a Option<Survey>,
    compiled: &'a Compiled,
    choices: String,
}

#[derive(Serialize)]
struct FileSection<'a> {
    file: &'a CompiledFile,
    chip: &'static Soc,
    /// Its path, as a shell takes it.
    artifact: String,
}

pub(super) fn page(options: &CompileOptions, finished: &Finished) -> Result<String> {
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
        graphs: &finished.survey,
        compiled: &finished.compiled,
        choices: finished.recipe.choices.to_string(),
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

/// As in `1.8 G`.
fn amount(count: u64) -> String {
    let units = [(1e9, " G"), (1e6, " M"), (1e3, " k")];
    let unit = units.into_iter().find(|&(unit, _)| count as f64 >= unit);
    unit.map_or_else(
        || count.to_string(),
        |(unit, letter)| format!("{:.1}{letter}", count as f64 / unit),
    )
}

fn render(page: &Page) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).build()?);
    environment.add_filter("size", size);
    environment.add_filter("amount", amount);
    environment.add_filter("fixed", |number: f64, digits: usize| format!("{number:.digits$}"));
    environment.add_global("style", Value::from_safe_string(include_str!("page.css").to_owned()));
    // The name's ending is what has every value escaped.
    environment.render_named_str("page.html", include_str!("page.html"), Serde(page))
}
