//! Downloads a wheel with pip, which knows the user's indexes, proxies, credentials and certificates.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Wheel;

use crate::{event::Event, toolchain::Toolchain};

/// The way round any failure to download.
pub(super) fn by_hand(wheel: &Wheel) -> String {
    format!(
        "Or fetch {} (SHA-256 {}) yourself, and run `hexlift sdk add` on it.",
        wheel.file_name(),
        wheel.sha256
    )
}

/// Downloads into `scratch`, where pip's temporary files go as well.
pub(super) fn download(toolchain: &Toolchain, wheel: &Wheel, scratch: &Path) -> Result<PathBuf> {
    let failed = |message: &str, fix: &str, evidence| {
        let message = format!("cannot download {} {}: {message}", wheel.package, wheel.version);
        let finding = Finding::error(Code::SdkDownloadFailed, message, format!("{fix} {}", by_hand(wheel)));
        Error::new(ErrorKind::BadInput, [finding.with_evidence(evidence)])
    };
    let no_pip = || {
        failed(
            "pip is not installed",
            "Install pip (on Debian and Ubuntu: python3-pip).",
            Vec::new(),
        )
    };
    let mut pip = find_pip().ok_or_else(no_pip)?;
    let pins = scratch.join("pins.txt");
    let log = scratch.join("pip.log");
    fs_err::write(
        &pins,
        format!("{}=={} --hash=sha256:{}\n", wheel.package, wheel.version, wheel.sha256),
    )?;

    toolchain.report(Event::Stage(&format!(
        "Downloading {} {} ({} MB)",
        wheel.package,
        wheel.version,
        wheel.bytes / 1_000_000
    )));
    pip.args([
        "download",
        "--quiet",
        "--no-deps",
        "--no-input",
        "--only-binary",
        ":all:",
        "--require-hashes",
    ])
    .args([
        "--platform",
        &wheel.platform,
        "--python-version",
        &wheel.python,
        "--dest",
        ".",
        "--requirement",
    ])
    .arg(&pins)
    .current_dir(scratch)
    .env("TMPDIR", scratch)
    .stdin(Stdio::null())
    .stdout(Stdio::null())
    .stderr(fs_err::File::create(&log)?.into_file());
    let mut pip = pip.spawn()?;
    while pip.try_wait()?.is_none() {
        toolchain.report(Event::Progress {
            done: largest_file(scratch).min(wheel.bytes),
            total: wheel.bytes,
        });
        thread::sleep(Duration::from_millis(100));
    }
    if pip.wait()?.success() {
        return Ok(scratch.join(wheel.file_name()));
    }
    let log = String::from_utf8_lossy(&fs_err::read(log)?).into_owned();

    if log.contains("No space left on device") {
        return Err(Error::bad_input(
            Code::DiskFull,
            format!("there is no room in `{}`", toolchain.settings.home.display()),
            "Free some space, or move HEXLIFT_HOME.",
        ));
    }
    let lines: Vec<String> = log
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(str::to_owned)
        .collect();
    Err(failed(
        "pip failed",
        "Check the network and pip's settings.",
        lines[lines.len().saturating_sub(6)..].to_vec(),
    ))
}

/// The active Python may have no pip of its own, as in an environment made by uv.
fn find_pip() -> Option<Command> {
    let command = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        command
    };
    let works = |words: &&[&str]| {
        command(words)
            .arg("--version")
            .output()
            .is_ok_and(|output| output.status.success())
    };
    [&["python3", "-m", "pip"][..], &["pip3"]]
        .into_iter()
        .find(works)
        .map(command)
}

/// pip has no machine-readable progress in most versions, but its download can be seen growing.
fn largest_file(folder: &Path) -> u64 {
    let size = |entry: fs_err::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() {
            largest_file(&entry.path())
        } else {
            metadata.len()
        })
    };
    fs_err::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(size)
        .max()
        .unwrap_or(0)
}
