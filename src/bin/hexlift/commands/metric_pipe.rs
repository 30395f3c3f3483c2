//! A metric that the calling program computes, which is how a Python function gets to decide.
//!
//! For each sample, hexlift writes `inputs.npz`, `expected.npz` and `actual.npz` to a folder, prints a line such as
//! `{"metric":0,"folder":"/tmp/x"}`, and reads the score from a line of standard input.

use std::{
    io::{self, Write},
    slice,
    sync::{Mutex, PoisonError},
};

use hexlift::{Code, Error, FunctionSample, MetricFunction, Result, TaskMetric, write_npz};
use serde_json::json;
use tempfile::TempDir;

use crate::args::Comparison;

/// Builds for several chips are scored at once, and each question must get its own answer.
static TURN: Mutex<()> = Mutex::new(());

/// The built-in metrics that the flags name, and then the caller's own.
pub fn metrics(args: &Comparison) -> Vec<TaskMetric> {
    let mut metrics = args.metric.clone();
    for (number, (name, limit)) in args.metric_pipe.iter().enumerate() {
        let own_name = name.clone();
        let function = MetricFunction::new(name, move |sample| ask(number, &own_name, sample));
        metrics.push(TaskMetric::custom(function, *limit));
    }
    metrics
}

fn ask(number: usize, name: &str, sample: &FunctionSample) -> Result<f64> {
    let folder = TempDir::with_prefix("hexlift-")?;
    for (file, tensors) in [
        ("inputs.npz", &sample.inputs),
        ("expected.npz", &sample.expected),
        ("actual.npz", &sample.actual),
    ] {
        write_npz(&folder.path().join(file), slice::from_ref(tensors))?;
    }
    let question = json!({ "metric": number, "folder": folder.path().to_string_lossy() });
    let mut answer = String::new();
    {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        writeln!(io::stdout(), "{question}")?;
        io::stdout().flush()?;
        io::stdin().read_line(&mut answer)?;
    }
    answer.trim().parse().map_err(|_| {
        let message = format!("the metric `{name}` gave no number for a sample");
        Error::bad_input(Code::MetricFailed, message, "Make it return a finite number.")
    })
}
