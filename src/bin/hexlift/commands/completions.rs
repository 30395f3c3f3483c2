//! `completions`.

use clap_complete::Shell;
use serde_json::json;

use super::Report;
use crate::args::Cli;

pub fn run(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::with_examples(), "hexlift", &mut script);
    let script = String::from_utf8_lossy(&script);
    Report::new(
        script.to_string(),
        json!({ "shell": shell.to_string(), "script": script }),
    )
}
