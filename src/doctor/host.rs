//! Examines this computer.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use hexlift_artifact::{Content, Item};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_explain::Cause;
use hexlift_target::Soc;
use sysinfo::System;

use super::{Diagnosis, smoke_test::SmokeTest};
use crate::{
    event::{Event, Events},
    parallel::free_memory,
    toolchain::{
        Settings, Toolchain, path_from_env,
        sdk::{BACKEND, Sdk, library_folders},
    },
};

/// Returns whether the toolchain's SDK works.
pub(super) fn examine(toolchain: &Toolchain, diagnosis: &mut Diagnosis) -> bool {
    let system = System::long_os_version().unwrap_or_default();
    diagnosis.add(
        "hexlift",
        format!("{} on {system}, {}", env!("CARGO_PKG_VERSION"), env::consts::ARCH),
        [],
    );
    resources(toolchain, diagnosis);
    for (tool, flag) in [("adb", "version"), ("ssh", "-V")] {
        match Command::new(tool).arg(flag).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => {
                let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
                diagnosis.add(tool, text.lines().next().unwrap_or_default(), []);
            }
            _ => diagnosis.add(
                tool,
                "not found, or broken",
                [Cause::note(
                    Code::ToolMissing,
                    format!("--device {tool} needs `{tool}`"),
                )],
            ),
        }
    }
    let in_use = sdks(toolchain, diagnosis).unwrap_or_else(|error| {
        diagnosis.add_outcome("SDKs", Err(error));
        None
    });
    environment(in_use.as_ref(), diagnosis);
    in_use.is_some()
}

fn resources(toolchain: &Toolchain, diagnosis: &mut Diagnosis) {
    const LITTLE: u64 = 1_000_000_000;
    let gigabytes = |bytes: u64| format!("{:.1} GB free", bytes as f64 / 1e9);
    let free = free_memory();
    let warning = Cause::warning(
        Code::HostOom,
        "little memory is free; compiling takes about four times the fp16 weights",
    );
    diagnosis.add("Memory", gigabytes(free), (free < LITTLE).then_some(warning));
    for (name, folder) in [
        ("Disk for SDKs", toolchain.settings.home.clone()),
        ("Disk for scratch", env::temp_dir()),
    ] {
        let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
        let free = fs4::available_space(existing).unwrap_or(0);
        let finding = match tempfile::tempfile_in(existing) {
            Err(error) => Some(Cause::warning(
                Code::FileAccess,
                format!("cannot write in `{}`: {error}", folder.display()),
            )),
            Ok(_) => (free < LITTLE)
                .then(|| Cause::warning(Code::DiskFull, format!("`{}` has little room", folder.display()))),
        };
        diagnosis.add(name, gigabytes(free), finding);
    }
}

/// Returns the toolchain's SDK, if it works.
fn sdks(toolchain: &Toolchain, diagnosis: &mut Diagnosis) -> Result<Option<Sdk>> {
    toolchain.report(Event::Stage("Hashing the installed files"));
    let mut damaged: Vec<PathBuf> = Vec::new();
    for (entry, faults) in toolchain.audit_store()? {
        let name = entry
            .strip_prefix(&toolchain.settings.home)
            .unwrap_or(&entry)
            .display()
            .to_string();
        if faults.is_empty() {
            diagnosis.add(&name, "the files match their record", []);
            continue;
        }
        let fix = format!(
            "Delete `{}`. hexlift installs it again, or `hexlift sdk add` does.",
            entry.display()
        );
        diagnosis.add(
            &name,
            "damaged",
            [Finding::error(Code::SdkDamaged, format!("{name} is damaged"), fix).with_evidence(faults)],
        );
        damaged.push(entry);
    }
    // Installing would replace a damaged entry before the user has seen it.
    let without_downloads = Toolchain::new(
        Settings {
            offline: true,
            ..toolchain.settings.clone()
        },
        toolchain.events.clone(),
    );
    let chooser = if damaged.is_empty() {
        toolchain
    } else {
        &without_downloads
    };
    let chosen = chooser.sdk().cloned();
    diagnosis.add_outcome(
        "SDK in use",
        chosen
            .clone()
            .map(|sdk| format!("{} in {}", sdk.build_id, sdk.path.display())),
    );

    let smoke_test = SmokeTest::new()?;
    let soc = Soc::find("SM8650")?;
    let mut all = toolchain.stored_sdks()?;
    let mut working = None;
    if let Ok(chosen) = &chosen
        && all.iter().all(|sdk| sdk.path != chosen.path)
    {
        all.push(chosen.clone());
    }
    for sdk in all
        .into_iter()
        .filter(|sdk| !damaged.iter().any(|entry| sdk.path.starts_with(entry)))
    {
        let name = format!("QAIRT {}", sdk.version);
        toolchain.report(Event::Stage(&format!("Trying {name}")));
        let settings = Settings {
            requested_sdk: Some(OsString::from(&sdk.path)),
            ..toolchain.settings.clone()
        };
        let outcome = smoke_test.on_npu(&Toolchain::new(settings, Events::silent()), soc, None);
        if outcome.is_ok() && chosen.as_ref().is_ok_and(|chosen| chosen.path == sdk.path) {
            working = Some(sdk);
        }
        diagnosis.add_outcome(
            &name,
            outcome.map(|()| "loads, compiles, and emulates a tiny graph rightly".to_owned()),
        );
    }
    match smoke_test.on_cpu(chooser) {
        Err(error) if error.code() == Code::SdkNotInstalled => {
            diagnosis.add(
                "CPU reference",
                "not installed",
                error
                    .findings
                    .into_iter()
                    .map(|finding| finding.with_severity(Severity::Warning)),
            );
        }
        outcome => diagnosis.add_outcome(
            "CPU reference",
            outcome.map(|()| "runs a tiny graph rightly".to_owned()),
        ),
    }
    Ok(working)
}

/// Other tools find QNN through these variables, and so may load a build that cannot read hexlift's binaries.
fn environment(in_use: Option<&Sdk>, diagnosis: &mut Diagnosis) {
    let build_of = |backend: &Path| match Item::open(backend).ok()?.content {
        Content::Library(library) => library.build_id,
        _ => None,
    };
    for name in [
        "QNN_SDK_ROOT",
        "QAIRT_SDK_ROOT",
        "QAIRT_ROOT",
        "SNPE_ROOT",
        "LD_LIBRARY_PATH",
        "LD_PRELOAD",
    ] {
        let Some(value) = path_from_env(name) else { continue };
        let places = |path: PathBuf| {
            library_folders(&path)
                .map(|folder| folder.join(BACKEND))
                .into_iter()
                .chain([path])
        };
        let found = env::split_paths(&value)
            .flat_map(places)
            .filter(|path| path.is_file())
            .find_map(|path| Some((build_of(&path)?, path)));
        let (detail, problem) = match found {
            Some((build, path)) => {
                let ours = in_use.filter(|sdk| sdk.build_id != build);
                let problem = ours.map(|sdk| {
                    format!(
                        "{name} makes other tools load {build}, and hexlift uses {}",
                        sdk.build_id
                    )
                });
                (format!("{}: {build}", path.display()), problem)
            }
            None if name.starts_with("LD_") => continue,
            None => (
                value.display().to_string(),
                Some(format!("{name} names a folder that has no {BACKEND} for this host")),
            ),
        };
        diagnosis.add(
            name,
            detail,
            problem.map(|message| Cause::warning(Code::EnvironmentConflict, message)),
        );
    }
}
