//! Runs `huggingface_hub`, the hub's own client, which knows its cache, the user's token and every `HF_` variable.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use serde::Deserialize;

use super::HubId;
use crate::{event::Event, toolchain::Toolchain};

const VERSION: &str = "2.8.0";

/// A line that `fetch.py` prints.
#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(super) enum Message {
    Progress { done: u64, total: u64 },
    Fetched { path: PathBuf },
    Failed(Failure),
    Listed { files: Vec<String> },
}

/// Why a file could not be had.
#[derive(Deserialize)]
pub(super) struct Failure {
    /// The status of HTTP, if the hub answered.
    pub status: Option<u16>,
    /// The hub's own name for the error.
    pub code: Option<String>,
    /// Whether the client is offline, and its cache lacks the file.
    pub is_uncached: bool,
    pub text: String,
}

fn failed(message: &str, fix: &str, log: &[u8]) -> Error {
    let log = String::from_utf8_lossy(log);
    let lines = Vec::from_iter(log.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned));
    let fix = format!("{fix} Or download the model yourself, and pass its folder.");
    let finding = Finding::error(Code::ModelDownloadFailed, message, fix);
    Error::new(
        ErrorKind::BadInput,
        [finding.with_evidence(lines[lines.len().saturating_sub(4)..].to_vec())],
    )
}

fn no_python(error: &std::io::Error) -> Error {
    let message = format!("cannot run python3, which the hub's client needs: {error}");
    failed(&message, "Install Python 3.10 or later, with pip.", &[])
}

/// The folder of the client and its dependencies, which pip fills on first use.
fn installed(toolchain: &Toolchain) -> Result<PathBuf> {
    let parent = toolchain.settings.home.join("huggingface_hub");
    let folder = parent.join(VERSION);
    if folder.exists() {
        return Ok(folder);
    }
    if toolchain.settings.offline {
        let message = "the hub's client is not installed, and --offline forbids downloading it";
        return Err(failed(message, "Run the command once without --offline.", &[]));
    }
    toolchain.report(Event::Stage(&format!("Installing huggingface_hub {VERSION}")));
    fs_err::create_dir_all(&parent)?;
    let staging = tempfile::tempdir_in(&parent)?;
    let output = Command::new("python3")
        .args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-input",
            "--no-user",
            "--only-binary=:all:",
        ])
        .args(["--target=packages", &format!("huggingface_hub=={VERSION}")])
        .current_dir(staging.path())
        .output()
        .map_err(|error| no_python(&error))?;
    if !output.status.success() {
        let fix = "Check the network, pip's settings, and that python3 is 3.10 or later and has pip.";
        return Err(failed(
            "pip cannot install huggingface_hub, the hub's client",
            fix,
            &output.stderr,
        ));
    }
    match fs_err::rename(staging.path().join("packages"), &folder) {
        // Another process may have got there first.
        Err(error) if !folder.exists() => Err(error.into()),
        _ => Ok(folder),
    }
}

/// Returns a message for each file or, without files, the repository's listing.
pub(super) fn run(toolchain: &Toolchain, id: &HubId, files: &[&str]) -> Result<Vec<Message>> {
    let packages = installed(toolchain)?;
    let scratch = tempfile::tempdir()?;
    let (script, log) = (scratch.path().join("fetch.py"), scratch.path().join("log"));
    fs_err::write(&script, include_str!("fetch.py"))?;
    let mut python = command(&script, &packages);
    if toolchain.settings.offline {
        python.env("HF_HUB_OFFLINE", "1");
    }
    python.args([&id.repository, &id.revision]).args(files);
    python.stderr(fs_err::File::create(&log)?.into_file());
    let mut child = python.spawn().map_err(|error| no_python(&error))?;
    if !files.is_empty() {
        toolchain.report(Event::Stage(&format!("Fetching {} of {id}", files.join(", "))));
    }
    let mut messages = Vec::new();
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    for line in lines.map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(Message::Progress { done, total }) => toolchain.report(Event::Progress { done, total }),
            Ok(message) => messages.push(message),
            Err(_) => toolchain.report(Event::Log(&line)),
        }
    }
    if child.wait()?.success() && messages.len() == files.len().max(1) {
        return Ok(messages);
    }
    let fix = format!(
        "If Python has changed since it was installed, delete `{}`.",
        packages.display()
    );
    Err(failed("the hub's client failed", &fix, &fs_err::read(log)?))
}

fn command(script: &Path, packages: &Path) -> Command {
    let mut python = Command::new("python3");
    python
        .arg(script)
        .env("PYTHONPATH", packages)
        .env("HF_HUB_DISABLE_TELEMETRY", "1")
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    python
}
