//! Builds the runner and `libhexlift` with Cargo.

use std::{
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use hexlift_artifact::PendingFile;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Os;

use super::{
    HEADER, sources,
    system::{self, HEADER_NAME, LIBRARY_NAME, RunnerFiles, RunnerSystem},
};
use crate::{
    event::Event,
    toolchain::{Toolchain, path_from_env},
};

pub(crate) fn build_runner(toolchain: &Toolchain, os: Os) -> Result<PathBuf> {
    Ok(build(toolchain, os.into())?.runner.expect("a device gets a runner"))
}

pub(crate) fn build(toolchain: &Toolchain, system: RunnerSystem) -> Result<RunnerFiles> {
    let scratch = tempfile::tempdir()?;
    let workspace = match path_from_env("CARGO_TARGET_DIR") {
        Some(kept) => path::absolute(kept)?.join("hexlift-runner"),
        None => scratch.path().to_owned(),
    };
    fs_err::create_dir_all(&workspace)?;
    // Another build, perhaps of other sources, may want the same folder.
    let lock = fs_err::File::create(workspace.join("lock"))?;
    lock.file().lock()?;
    sources::write(&workspace)?;

    toolchain.report(Event::Stage(&format!("Building for {}", system.triple())));
    run(toolchain, system, cargo(toolchain, system).current_dir(&workspace))?;

    let built = workspace.join("target").join(system.triple()).join("release");
    let kept = system.folder(&toolchain.settings.home);
    fs_err::create_dir_all(&kept)?;
    if system != RunnerSystem::Emulator {
        copy(&built.join(hexlift_runner::NAME), &kept.join(hexlift_runner::NAME))?;
    }
    copy(&built.join("libhexlift_capi.so"), &kept.join(LIBRARY_NAME))?;
    PendingFile::with_contents(&kept.join(HEADER_NAME), HEADER.as_bytes())?.commit()?;
    Ok(system::files(toolchain, system))
}

fn cargo(toolchain: &Toolchain, system: RunnerSystem) -> Command {
    let mut cargo = Command::new("cargo");
    let (start, end): (&[_], &[_]) = match system {
        // Code for x86-64 is larger, and beside the emulator's time the conversions need not be vectorized.
        RunnerSystem::Emulator => (
            &["rustc"],
            &[
                "--config=profile.release.package.hexlift-capi.opt-level='z'",
                "--config=profile.release.package.hexlift-runtime.opt-level='z'",
                "--config=profile.release.package.hexlift-tensor.opt-level='z'",
            ],
        ),
        _ => (&["build", "--package=hexlift-runner"], &[]),
    };
    cargo
        .args(start)
        .args([
            "--package=hexlift-capi",
            "--release",
            "--color=never",
            "--target-dir=target",
        ])
        .args(["--target", system.triple()])
        .args(toolchain.settings.offline.then_some("--offline"))
        .args(end);
    let variable = format!("CARGO_TARGET_{}_LINKER", system.triple().replace('-', "_")).to_uppercase();
    if path_from_env(&variable).is_some() {
        return cargo;
    }
    if system != RunnerSystem::Emulator {
        cargo
            .arg("--features=hexlift-runner/hexlift-crt,hexlift-capi/hexlift-crt")
            .env(variable, "rust-lld");
    }
    // Only functions that a panic can pass through keep their unwind tables. The user's flags are meant for the host.
    let linker_flags = lld_flags(system).iter().map(|flag| format!("\x1f-Clink-arg={flag}"));
    let flags = format!("-Cforce-unwind-tables=no{}", String::from_iter(linker_flags));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags);
    cargo
}

/// Identical functions are folded into one. The rest is what a C compiler would tell the linker, as it does on x86-64.
fn lld_flags(system: RunnerSystem) -> &'static [&'static str] {
    match system {
        RunnerSystem::Android => &[
            "--icf=all",
            "--no-undefined",
            "--dynamic-linker=/system/bin/linker64",
            "-zmax-page-size=16384",
        ],
        RunnerSystem::Linux => &[
            "--icf=all",
            "--no-undefined",
            "--dynamic-linker=/lib/ld-linux-aarch64.so.1",
        ],
        RunnerSystem::Emulator => &["-Wl,--icf=all"],
    }
}

fn run(toolchain: &Toolchain, system: RunnerSystem, cargo: &mut Command) -> Result<()> {
    let output = cargo.stdin(Stdio::null()).output().map_err(|error| {
        Error::bad_input(
            Code::ToolMissing,
            format!("cannot start `cargo`: {error}"),
            "Install Rust 1.93 or later. `hexlift runner list` shows what is built already.",
        )
    })?;
    let log = String::from_utf8_lossy(&output.stderr);
    log.lines().for_each(|line| toolchain.report(Event::Log(line)));
    if output.status.success() {
        return Ok(());
    }
    let triple = system.triple();
    let errors = log.lines().skip_while(|line| !line.starts_with("error"));
    let errors = errors.filter(|line| !line.trim().is_empty()).take(8).map(str::to_owned);
    let finding = Finding::error(
        Code::RunnerBuildFailed,
        format!("Cargo could not build for {triple}"),
        format!("If Rust lacks the standard library for it, run `rustup target add {triple}`. -v shows the log."),
    );
    Err(Error::new(
        ErrorKind::BadInput,
        [finding.with_evidence(Vec::from_iter(errors))],
    ))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let pending = PendingFile::create(to)?;
    fs_err::copy(from, pending.temporary_path())?;
    Ok(pending.commit()?)
}
