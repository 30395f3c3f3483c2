//! The `hexlift` program.

#![forbid(unsafe_code)]

mod args;
mod commands;
mod progress;
mod render;

use std::{env, io::Write, panic, process::ExitCode};

use clap::FromArgMatches;
use hexlift::{Code, Error, Finding, Result, Session};

use crate::{args::Cli, commands::Report, progress::Progress};

fn main() -> ExitCode {
    hexlift::serve_if_worker();
    let (outcome, as_json) = match Cli::with_examples()
        .try_get_matches()
        .and_then(|matches| Cli::from_arg_matches(&matches))
    {
        Ok(cli) => (run_guarded(&cli), cli.global.json),
        Err(usage) if usage.use_stderr() && env::args_os().any(|argument| argument == "--json") => {
            let text = usage.render().to_string();
            let message = text
                .trim_start_matches("error: ")
                .split("\n\n")
                .next()
                .unwrap_or_default();
            (
                Err(Error::bad_input(Code::Usage, message, "See `hexlift --help`.")),
                true,
            )
        }
        Err(usage) => usage.exit(),
    };
    let (report, status) = match outcome {
        Ok(report) => {
            let failed = report.findings.iter().any(Finding::is_error);
            (report, u8::from(failed))
        }
        Err(Error { kind, findings, .. }) => (
            Report {
                findings,
                ..Report::default()
            },
            kind.exit_status(),
        ),
    };
    match print(report, as_json) {
        // A reader such as `head` may stop early.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => ExitCode::from(status.max(2)),
        _ => ExitCode::from(status),
    }
}

fn run_guarded(cli: &Cli) -> Result<Report> {
    panic::catch_unwind(|| run(cli)).unwrap_or_else(|_| Err(Error::internal("hexlift panicked")))
}

fn run(cli: &Cli) -> Result<Report> {
    let progress = Progress::new(&cli.global);
    let mut session = Session::builder()
        .offline(cli.global.offline)
        .worker_program(env::current_exe()?)
        .on_event(progress.listener());
    if let Some(sdk) = &cli.global.sdk {
        session = session.sdk(sdk);
    }
    commands::run(&session.build()?, &cli.command)
}

/// Results go to standard output. Findings go there too in JSON or where they are the result, and else to standard error.
fn print(
    Report {
        text,
        mut json,
        findings,
        findings_are_result,
    }: Report,
    as_json: bool,
) -> std::io::Result<()> {
    if as_json {
        if json.get("findings").is_none() {
            json["findings"] = serde_json::to_value::<&[Finding]>(&findings)?;
        }
        return writeln!(anstream::stdout(), "{json:#}");
    }
    write!(anstream::stdout(), "{}", render::printable(&text))?;
    if findings_are_result {
        write!(anstream::stdout(), "{}", render::findings(&findings))
    } else {
        write!(anstream::stderr(), "{}", render::findings(&findings))
    }
}
