//! Examines a device.

use hexlift_diag::{Code, Severity};
use hexlift_explain::Cause;

use super::{Diagnosis, privacy::Secrets, smoke_test::SmokeTest};
use crate::{
    check::fastrpc,
    event::Event,
    libraries::{file_name, pull_library},
    remote::OnDevice,
    target::{self, Connection, Target},
    toolchain::Toolchain,
};

pub(super) fn examine(
    toolchain: &Toolchain,
    requested: &Target,
    can_compile: bool,
    secrets: &Secrets,
    diagnosis: &mut Diagnosis,
) {
    let target = match target::resolve(toolchain, requested) {
        Ok(target) => target,
        Err(mut error) => {
            // adb and ssh name the serial numbers, hosts and users.
            for finding in &mut error.findings {
                finding.message = Cause::of(finding.code).meaning.clone();
                finding.evidence.clear();
            }
            return diagnosis.add_outcome("Device", Err(error));
        }
    };
    let Some(connection @ Connection { device, info }) = &target.connection else {
        return;
    };
    secrets.add(&device.name(), "the device");
    secrets.add(&info.home, "~");
    match target.soc {
        Some(soc) => {
            let vtcm = soc
                .vtcm_mb
                .map(|size| format!(", {size} MB of VTCM"))
                .unwrap_or_default();
            let fp16 = if soc.fp16 { "with" } else { "without" };
            diagnosis.add(
                "Device's chip",
                format!("{soc}, HTP V{}{vtcm}, {fp16} fp16", soc.htp_arch),
                [],
            );
        }
        None => diagnosis.add(
            "Device's chip",
            "unknown",
            [Cause::warning(Code::UnknownSoc, target.unknown_chip())],
        ),
    }
    diagnosis.add(
        "Device's system",
        format!("{} {}, {}", info.os, info.release, info.machine),
        [],
    );
    let files = info
        .device_files
        .iter()
        .map(|file| format!("{}{}", file.path, if file.accessible { "" } else { " (closed)" }));
    let channel = info
        .cpu_libraries
        .iter()
        .filter(|path| path.contains("libcdsprpc"))
        .cloned();
    let parts: Vec<_> = files.chain(channel).collect();
    let none = if info.is_emulator() {
        "not needed by the emulator"
    } else {
        "absent"
    };
    diagnosis.add(
        "FastRPC",
        if parts.is_empty() {
            none.to_owned()
        } else {
            parts.join(", ")
        },
        fastrpc(info),
    );
    libraries(toolchain, connection, diagnosis);

    const NAME: &str = "Device's NPU";
    let soc = match target.soc {
        Some(soc) if can_compile => soc,
        _ => return diagnosis.add(NAME, "not tried: that needs a working SDK and a known chip", []),
    };
    let place = if info.is_emulator() {
        "the emulator that stands in for it"
    } else {
        "it"
    };
    match SmokeTest::new()
        .and_then(|smoke_test| smoke_test.on_npu(toolchain, soc, Some(OnDevice::new(requested.clone()))))
    {
        Err(mut error) => {
            let lacks_parts = matches!(
                error.code(),
                Code::RunnerMissing | Code::LibrariesMissing | Code::SdkNotInstalled
            );
            error.findings.retain(|finding| !diagnosis.findings.contains(finding));
            if lacks_parts {
                for finding in &mut error.findings {
                    finding.severity = Severity::Warning;
                }
            }
            diagnosis.add(
                NAME,
                if lacks_parts {
                    "not tried"
                } else {
                    "did not run a tiny graph"
                },
                error.findings,
            );
        }
        Ok(()) => diagnosis.add(NAME, format!("a tiny graph ran rightly on {place}"), []),
    }
}

fn libraries(toolchain: &Toolchain, Connection { device, info }: &Connection, diagnosis: &mut Diagnosis) {
    toolchain.report(Event::Stage("Reading the device's libraries"));
    for (name, paths) in [
        ("On the CPU's path", &info.cpu_libraries),
        ("On the DSP's path", &info.dsp_libraries),
    ] {
        let paths: Vec<_> = paths
            .iter()
            .filter(|path| !file_name(path).starts_with("libcdsprpc"))
            .collect();
        if paths.is_empty() {
            diagnosis.add(name, "no QNN library", []);
        }
        for path in paths {
            let file = pull_library(device, path).ok().flatten();
            diagnosis.add(
                name,
                file.map_or_else(|| format!("{path}: unreadable"), |file| file.describe()),
                [],
            );
        }
    }
}
