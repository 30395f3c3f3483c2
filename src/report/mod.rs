//! `--report`: one page about a compile, with nothing to fetch and no script.

mod chart;

use std::collections::BTreeSet;

use hexlift_compiler::Work;
use hexlift_device::quote;
use hexlift_diag::{Error, Result};
use hexlift_target::{Soc, size};
use minijinja::{Environment, UndefinedBehavior, Value, context};

use self::chart::Chart;
use crate::{
    compile::{CompileOptions, Compiled, CompiledFile, Survey, file_name},
    data::Data,
    event::Event,
    toolchain::Toolchain,
    verify::{self, LayerCheck, VerifyOptions},
};

/// More rows than this say no more.
const MOST_ROWS: usize = 10;

/// `staged` are the outputs where they lie until they are published.
pub(crate) fn report_page(
    toolchain: &Toolchain,
    options: &CompileOptions,
    compiled: &Compiled,
    staged: &[CompiledFile],
) -> Result<String> {
    // The graphs are the same for every chip, but for the steps of a quantized one.
    let first_chip = staged.iter().filter(|file| file.soc == staged[0].soc);
    let graphs = first_chip.flat_map(|file| file.graphs.iter().map(move |graph| (file, graph)));
    let section = |(index, ((file, name), survey)): (usize, ((_, &String), _))| {
        let layers = layers_of(toolchain, options, compiled, (file, name), index);
        graph_section(name, survey, layers)
    };
    let graphs: Vec<_> = graphs.zip(&compiled.surveys).enumerate().map(section).collect();
    let files = compiled.outputs.iter().map(file_section);
    let page = context! {
        title => options.models.iter().map(|model| file_name(model)).collect::<Vec<_>>().join(", "),
        version => env!("CARGO_PKG_VERSION"),
        files => files.collect::<Result<Vec<_>>>()?,
        graphs,
        compiled,
        choices => compiled.tuning.as_ref().map(|tuning| tuning.choices.to_string()),
    };
    render(&page).map_err(|error| Error::internal(format!("the report cannot be filled in: {error}")))
}

/// The error of each layer on the first sample, or why that is not known.
fn layers_of(
    toolchain: &Toolchain,
    options: &CompileOptions,
    compiled: &Compiled,
    (file, graph): (&CompiledFile, &String),
    index: usize,
) -> Result<Vec<LayerCheck>, String> {
    let sample = match &compiled.surveys[index].sample {
        _ if !compiled.cpu_nodes.is_empty() => return Err("some nodes are left to the CPU".to_owned()),
        None => return Err("verification was turned off".to_owned()),
        Some(sample) => sample.clone(),
    };
    toolchain.report(Event::Stage("Measuring the error of each layer, for the report"));
    let mut asked = VerifyOptions::new(&file.path, &options.models[index]);
    (asked.data, asked.graph) = (Some(Data::Samples(vec![sample])), Some(graph.clone()));
    (asked.tolerance, asked.layers) = (options.tolerance, true);
    let verified = toolchain.without_progress().and_then(|toolchain| verify::verify(&toolchain, &asked));
    verified.map(|it| it.layers.unwrap_or_default()).map_err(|error| error.findings[0].message.clone())
}

fn file_section(file: &CompiledFile) -> Result<Value> {
    let path = file.path.to_string_lossy();
    // A path that begins with a dash would be read as a flag.
    let artifact = quote(&if path.starts_with('-') { format!("./{path}") } else { path.into_owned() });
    Ok(context! { file, chip => Soc::find(&file.soc)?, artifact })
}

fn graph_section(name: &str, survey: &Survey, layers: Result<Vec<LayerCheck>, String>) -> Value {
    let total = |figure: fn(&Work) -> u64| survey.work.iter().map(figure).sum::<u64>();
    let declined = survey.decisions.iter().filter(|((_, was_taken), _)| !was_taken);
    let declined = declined
        .map(|((choice, _), nodes): (_, &BTreeSet<String>)| context! { choice, what => choice.description(), nodes });
    let mut noisiest = layers.clone().unwrap_or_default();
    noisiest.sort_by(|a, b| a.own_snr_db.total_cmp(&b.own_snr_db));
    noisiest.retain(|layer| layer.own_snr_db.is_finite());
    noisiest.truncate(MOST_ROWS / 2);
    context! {
        name,
        chart => layers.as_deref().ok().and_then(Chart::of),
        no_chart => layers.err().unwrap_or_else(|| "the model has no inner tensors to compare".to_owned()),
        noisiest,
        heaviest => survey.work[..survey.work.len().min(MOST_ROWS)],
        operations => total(|work| work.operations).max(1),
        weights => total(|work| work.weights),
        declined => declined.collect::<Vec<_>>(),
        advice => survey.advice,
    }
}

/// As in `1.8 G`.
fn amount(count: u64) -> String {
    let units = [(1e9, " G"), (1e6, " M"), (1e3, " k")];
    let unit = units.into_iter().find(|&(unit, _)| count as f64 >= unit);
    unit.map_or_else(|| count.to_string(), |(unit, letter)| format!("{:.1}{letter}", count as f64 / unit))
}

fn render(page: &Value) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_trim_blocks(true);
    environment.add_filter("size", size);
    environment.add_filter("amount", amount);
    environment.add_filter("fixed", |number: f64, digits: usize| format!("{number:.digits$}"));
    environment.add_global("style", Value::from_safe_string(include_str!("page.css").to_owned()));
    // The name's ending is what has every value escaped.
    environment.render_named_str("page.html", include_str!("page.html"), page)
}
