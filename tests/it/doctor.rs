//! `doctor`, on setups that are really broken.

use std::process::Command;

use crate::support::{Folder, home, session};

/// A user's folder, whose hexlift has a copy of the pinned SDK and no CPU reference.
fn with_own_home() -> Folder {
    let folder = Folder::new();
    fs_err::create_dir_all(folder.path("home/sdks")).unwrap();
    folder
        .execute(
            folder
                .program("cp")
                .arg("-r")
                .arg(home().join("sdks/2.51.0"))
                .arg("home/sdks"),
        )
        .ok();
    folder
}

fn doctor(folder: &Folder) -> Command {
    let mut command = folder.command("doctor --offline --json");
    command
        .env("HEXLIFT_HOME", folder.path("home"))
        .env("HOME", folder.path(""));
    command
}

#[test]
fn a_sound_setup_passes_and_no_home_folder_is_shown() {
    let folder = with_own_home();
    std::os::unix::fs::symlink(home().join("onnxruntime"), folder.path("home/onnxruntime")).unwrap();
    let outcome = folder.execute(doctor(&folder).env("PATH", "")).ok();
    assert_eq!(
        outcome
            .codes()
            .iter()
            .filter(|code| *code == "note tool-missing")
            .count(),
        2
    );
    let report = outcome.to_string();
    assert!(
        report.contains("emulates a tiny graph rightly") && report.contains("runs a tiny graph rightly"),
        "{report}"
    );
    assert!(
        report.contains("$HEXLIFT_HOME/sdks") && !report.contains("[folder]"),
        "{report}"
    );
}

#[test]
fn a_changed_or_lost_file_is_named_and_left_as_it_is() {
    let folder = with_own_home();
    let library = "home/sdks/2.51.0/onnxruntime_qnn/libQnnSystem.so";
    let mut bytes = folder.read(library);
    bytes[1 << 20] ^= 1;
    folder.write(library, bytes);
    let evidence = || folder.execute(&mut doctor(&folder)).fails(1, "sdk-damaged")["evidence"][0].take();
    assert_eq!(evidence(), "onnxruntime_qnn/libQnnSystem.so has changed");
    folder.remove(library);
    assert_eq!(evidence(), "onnxruntime_qnn/libQnnSystem.so: entity not found");
}

#[test]
fn a_missing_cpp_runtime_is_found_by_loading() {
    let folder = Folder::new();
    for name in ["libQnnHtp.so", "libQnnSystem.so"] {
        folder.write(
            &format!("bare/{name}"),
            fs_err::read(session().sdk().unwrap().path.join(name)).unwrap(),
        );
    }
    let message = folder
        .execute(doctor(&folder).args(["--sdk", "bare"]))
        .fails(1, "host-lib-missing")["message"]
        .to_string();
    assert!(message.contains("libc++"), "{message}");
}

#[test]
fn variables_that_lead_other_tools_to_another_sdk_are_warned_of() {
    let folder = with_own_home();
    let older = session().install_sdk(Some("2.49")).unwrap();
    let mut command = doctor(&folder);
    command
        .args(["--sdk", "2.51"])
        .env("QNN_SDK_ROOT", folder.path("gone"))
        .env("LD_LIBRARY_PATH", older.path);
    let report = folder.execute(&mut command).ok().to_string();
    assert!(
        report.contains("QNN_SDK_ROOT names a folder that has no") && report.contains("~/gone"),
        "{report}"
    );
    assert!(
        report.contains(&format!("LD_LIBRARY_PATH makes other tools load {}", older.build_id)),
        "{report}"
    );
}
