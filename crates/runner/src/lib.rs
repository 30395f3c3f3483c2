//! Runs one graph of a QNN context binary on the machine's NPU, or on x86-64 on Qualcomm's emulator. With
//! `--dialog` it puts queries to Genie instead.
//!
//! It prints Qualcomm's log to standard error, and a [`Report`] as a line of JSON to standard output.

#![forbid(unsafe_code)]

mod deadline;
mod dialog;
mod graph;
mod loaded;
mod output;
mod serve;

use std::{panic, path::PathBuf, process};

use clap::Parser;
use hexlift_runtime::{Hardware, NodeCycles};
use serde::{Deserialize, Serialize};

use crate::deadline::Deadline;

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// The name of the program.
pub const NAME: &str = "hexlift-runner";
/// The exit status when the time is up, as that of `timeout`.
pub const TIMED_OUT: i32 = 124;
/// The exit status after a panic, as that of any Rust program.
pub const PANICKED: i32 = 101;

/// What the line of a [`Report`] begins with.
pub const REPORT_MARK: &str = r#"{"hardware""#;
/// What each line that gives a generated token begins with.
pub const TOKEN_MARK: &str = "hexlift-token:";

/// Run one graph of a QNN context binary, and time it.
#[derive(Parser)]
#[command(name = NAME, version)]
struct Arguments {
    /// The context binary, or a file that holds one
    context: PathBuf,
    /// Where in that file the binary begins
    #[arg(long, default_value_t = 0)]
    offset: u64,
    /// The size of the binary [default: the rest of the file]
    #[arg(long)]
    length: Option<u64>,
    /// The folder of Qualcomm's libraries [default: the loader's search path]
    #[arg(long, default_value = "")]
    libs: std::ffi::OsString,
    /// The graph [default: the first]
    #[arg(long)]
    graph: Option<String>,
    /// The raw inputs of each sample, end to end in the graph's order [default: one sample of zeros]
    #[arg(long)]
    inputs: Option<PathBuf>,
    /// The file for the raw outputs, in the same form
    #[arg(long)]
    outputs: Option<PathBuf>,
    /// The runs of the first sample that are not timed
    #[arg(long, default_value_t = 0)]
    warmup: u16,
    /// The runs of the first sample that are timed
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Run the first sample once more under QNN's detailed profile, and report the cycles of each node
    #[arg(long)]
    profile: bool,
    /// Take CONTEXT for a Genie bundle's folder. Standard input has its configuration on one line, and then a query on each
    #[arg(long)]
    dialog: bool,
    /// Stay loaded: print a report, and then for each sample on standard input a report and the raw outputs
    #[arg(long, conflicts_with_all = ["inputs", "outputs", "warmup", "repeats", "profile", "dialog"])]
    serve: bool,
    /// The seconds after which it gives up: with --serve or --dialog, on the loading or on one request
    #[arg(long, default_value_t = 600)]
    timeout: u64,
}

/// What happened in a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The NPU, if there is one.
    pub hardware: Option<Hardware>,
    /// Whether the NPU was held at its highest clocks.
    pub burst: bool,
    /// The duration of each timed run, in microseconds.
    pub times_us: Vec<u64>,
    /// What each node took in the profiled run, if there was one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeCycles>,
    /// The QNN and FastRPC libraries that the process loaded. The Skel is not among them: the DSP loads that.
    pub libraries: Vec<String>,
    /// Whether Genie stopped for lack of context.
    pub context_ran_out: bool,
    /// Why it failed, if it did.
    pub error: Option<String>,
}

/// The whole program. Returns its exit status.
pub fn main() -> u8 {
    let arguments = Arguments::parse();
    // A panic on any thread ends the run, with a report that the host can read.
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let reason = panic.payload_as_str().unwrap_or_default();
        end_with(
            format!("it panicked at {place}, which is a bug in hexlift: {reason}"),
            PANICKED,
        )
    }));
    let deadline = Deadline::start(arguments.timeout);
    let mut report = Report::default();
    let outcome = if arguments.dialog {
        dialog::run(&arguments, &deadline, &mut report)
    } else if arguments.serve {
        serve::run(&arguments, &deadline, &mut report)
    } else {
        graph::run(&arguments, &mut report)
    };
    report.error = outcome.err().map(|error| error.to_string());
    // Without a reader there is nobody to tell.
    let _ = output::reply(&mut report, []);
    report.error.is_some().into()
}

fn end_with(error: String, status: i32) -> ! {
    let mut report = Report {
        error: Some(error),
        ..Report::default()
    };
    let _ = output::reply(&mut report, []);
    process::exit(status)
}
