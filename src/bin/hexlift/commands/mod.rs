//! Runs each command through the library, and gives its result both forms.

mod cache;
mod chat;
mod compile;
mod completions;
mod device;
mod llm;
mod metric_pipe;
mod profile;
mod run;
mod runner;
mod sdk;

use std::{collections::BTreeMap, io, path::Path};

use hexlift::{
    Code, Error, Finding, InputShapes, OnDevice, Result, SelftestOptions, Session, Soc, Verdict, VerifyOptions,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    args::{self, Command},
    render,
};

/// A command's result. An error among the findings makes the exit status 1.
#[derive(Default)]
pub struct Report {
    pub text: String,
    pub json: Value,
    pub findings: Vec<Finding>,
    /// The findings are the result, and so go to standard output.
    pub findings_are_result: bool,
}

impl Report {
    fn new(text: String, json: Value) -> Self {
        Self {
            text,
            json,
            ..Self::default()
        }
    }

    fn with_findings(self, findings: Vec<Finding>) -> Self {
        Self { findings, ..self }
    }

    fn answered_by(self, findings: Vec<Finding>) -> Self {
        Self {
            findings,
            findings_are_result: true,
            ..self
        }
    }
}

fn to_json(value: &impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(value).map_err(io::Error::from)?)
}

pub fn run(session: &Session, command: &Command) -> Result<Report> {
    match command {
        Command::Compile(args) => compile::run(session, args),
        Command::Profile(args) => profile::run(session, args),
        Command::Run(args) => run::once(session, args),
        Command::Serve(args) => run::serve(session, args),
        Command::Verify(args) => verify(session, args),
        Command::Inspect { path, sizes } => {
            let inspection = session.inspect_with_shapes(path, &input_shapes(sizes)?)?;
            Ok(Report::new(render::inspection(&inspection), to_json(&inspection)?).with_findings(inspection.findings))
        }
        Command::Check(args) => device::check(session, args),
        Command::Deploy(args) => device::deploy(session, args),
        Command::Llm(command) => llm::run(session, command),
        Command::Explain { log } => explain(log.as_deref()),
        Command::Doctor(args) => {
            let diagnosis = session.doctor(&args.place.target()?);
            Ok(Report::new(render::diagnosis(&diagnosis), to_json(&diagnosis)?).answered_by(diagnosis.findings))
        }
        Command::Selftest(args) => selftest(session, args),
        Command::Runner(command) => runner::run(session, command),
        Command::Sdk(command) => sdk::run(session, command),
        Command::Cache(command) => cache::run(session, command),
        Command::Socs => Ok(Report::new(render::socs(), json!({ "socs": Soc::all() }))),
        Command::Completions { shell } => Ok(completions::run(*shell)),
    }
}

/// The values of a repeatable flag by name, unless one name has two.
fn by_name<T: Clone + PartialEq>(flag: &str, values: &[(String, T)]) -> Result<BTreeMap<String, T>> {
    let map: BTreeMap<_, _> = values.iter().cloned().collect();
    match values.iter().find(|(name, value)| map[name] != *value) {
        Some((name, _)) => Err(Error::bad_input(
            Code::Usage,
            format!("{flag} gives `{name}` two values"),
            "Give it one.",
        )),
        None => Ok(map),
    }
}

/// A dimension with several sizes has the largest.
fn input_shapes(sizes: &args::Sizes) -> Result<InputShapes> {
    let mut shapes = InputShapes::default();
    shapes.shapes = by_name("--shape", &sizes.shape)?;
    for (symbol, mut sizes) in by_name("--dim", &sizes.dim)? {
        shapes.dims.extend(sizes.pop().map(|largest| (symbol, largest)));
    }
    Ok(shapes)
}

fn verify(session: &Session, args: &args::Verify) -> Result<Report> {
    let mut options = VerifyOptions::new(&args.artifact, &args.against);
    options.data = args
        .input
        .as_ref()
        .map(|path| args.text_and_audio.data(path, &args.images));
    options.tolerance = args.comparison.tolerance();
    options.tolerance.layer_snr_db = args.min_layer_snr;
    options.metrics = metric_pipe::metrics(&args.comparison);
    options.labels.clone_from(&args.comparison.labels);
    options.layers = args.layers;
    options.graph.clone_from(&args.graph);
    options.device = args.remote.options()?;
    let verification = session.verify(&options)?;
    let json = json!({ "verification": verification, "sdk": to_json(session.sdk()?)? });
    Ok(Report::new(render::verification(&verification), json).with_findings(verification.findings))
}

fn selftest(session: &Session, args: &args::Selftest) -> Result<Report> {
    if let Some(path) = &args.junit {
        hexlift_artifact::FileKind::Junit.check_replaceable(path)?;
    }
    let target = args.place.target()?;
    let soc = target.soc.map_or_else(
        || session.soc_of_device(target.device.as_deref().unwrap_or_default()),
        Ok,
    )?;
    let mut options = SelftestOptions::new(soc);
    options.precision = args.precision;
    options.filters.clone_from(&args.filters);
    if target.device.is_some() {
        let mut device = OnDevice::new(target);
        device.warmup = Some(0);
        device.repeats = Some(1);
        options.device = Some(device);
    }
    let results = session.selftest(&options);
    args.junit.iter().try_for_each(|path| match &results {
        Ok(results) => results.write_junit(path),
        Err(error) => hexlift::Selftest::write_junit_error(path, error),
    })?;
    let results = results?;
    Ok(Report::new(render::selftest(&results), to_json(&results)?).with_findings(results.findings))
}

fn explain(argument: Option<&Path>) -> Result<Report> {
    let explanation = match argument.filter(|path| *path != "-") {
        None => hexlift::explain_log(io::stdin().lock())?,
        Some(path) if path.exists() => hexlift::explain_log(fs_err::File::open(path)?)?,
        Some(text) => hexlift::explain_code(&text.to_string_lossy()).ok_or_else(|| {
            let message = format!("`{}` is not a file, nor a code that hexlift knows", text.display());
            Error::bad_input(
                Code::FileNotFound,
                message,
                "Pass a log file, or pipe the log's text into `hexlift explain`.",
            )
        })?,
    };
    let mut report = Report::new(String::new(), to_json(&explanation)?).answered_by(explanation.findings);
    // A code's own meaning reads best first. In JSON the likeliest cause is.
    if explanation.verdict == Verdict::Code
        && let Some(meaning) = report.findings.pop_if(|finding| finding.code == Code::StatusCode)
    {
        let lead = if report.findings.is_empty() {
            ""
        } else {
            "In public reports it came from, likeliest first:\n"
        };
        report.text = format!("{}\n{}\n{lead}", meaning.message, meaning.fix);
    }
    Ok(report)
}
