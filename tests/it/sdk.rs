//! Installing and choosing SDKs, with the real wheels.

use std::{os::unix::process::CommandExt, process::Command};

use hexlift::Release;
use insta::assert_snapshot;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{
    models::classifier,
    support::{Folder, session, wait_for},
};

/// `hexlift` with a home of its own, which starts out empty.
fn in_new_home(folder: &Folder, arguments: &str) -> Command {
    let mut command = folder.command(arguments);
    command.env("HEXLIFT_HOME", folder.path("home"));
    command
}

#[test]
fn every_release_compiles_and_only_older_ones_refuse_a_binary() {
    let folder = Folder::with_binary(&classifier());
    for version in ["2.47", "2.48", "2.49", "2.50", "2.51"] {
        let release = Release::find(version).unwrap();
        let outcome = folder
            .hexlift(&format!("compile model.onnx --soc SM8750 --sdk {version} -o other.bin"))
            .ok();
        assert!(
            outcome
                .stderr
                .contains(&format!("Using QAIRT {} (chosen with --sdk)", release.version)),
            "{outcome}"
        );
        let context = session().inspect(&folder.path("other.bin")).unwrap().contexts.remove(0);
        assert_eq!(
            (context.sdk_version, context.htp_arch),
            (Some(release.version), Some(79))
        );

        folder.hexlift("verify other.bin --against model.onnx").ok();
        let newest = folder.hexlift(&format!("verify model.bin --against model.onnx --sdk {version} --json"));
        if release == Release::pinned() {
            newest.ok();
        } else {
            newest.fails(1, "context-newer-than-runtime");
        }
    }
}

#[test]
fn a_users_own_folder_is_named_found_in_the_environment_or_added() {
    let folder = Folder::with_model(&classifier());
    fs_err::create_dir_all(folder.path("qairt/lib")).unwrap();
    std::os::unix::fs::symlink(
        &session().sdk().unwrap().path,
        folder.path("qairt/lib/x86_64-linux-clang"),
    )
    .unwrap();
    let compile = |flags: &str, root: &str| {
        let arguments = format!("compile model.onnx --soc SM8650 --no-verify --offline --json {flags}");
        folder.execute(in_new_home(&folder, &arguments).env("QNN_SDK_ROOT", root))
    };
    assert_eq!(compile("", "qairt").ok().json()["sdk"]["reason"], "environment");
    assert_eq!(
        compile("--sdk qairt", "nowhere").ok().json()["sdk"]["reason"],
        "requested"
    );
    assert!(
        compile("", "nowhere").fails(2, "backend-lib-not-loadable")["fix"]
            .to_string()
            .contains("QNN_SDK_ROOT")
    );
    compile("", "").fails(2, "sdk-not-installed");

    folder.execute(&mut in_new_home(&folder, "sdk add qairt")).ok();
    assert_eq!(compile("", "").ok().json()["sdk"]["reason"], "default");
    folder.execute(&mut in_new_home(&folder, "sdk remove 2.51")).ok();
    compile("", "").fails(2, "sdk-not-installed");
    compile("", "qairt").ok();
}

#[test]
fn a_killed_install_and_two_at_once_leave_nothing_broken() {
    let folder = Folder::with_model(&classifier());
    let killed = in_new_home(&folder, "sdk install").process_group(0).spawn().unwrap();
    wait_for(|| {
        let scratch = fs_err::read_dir(folder.path("home/staging")).ok()?.next()?.ok()?;
        scratch.path().join("new/onnxruntime_qnn").exists().then_some(())
    });
    kill_process_group(Pid::from_child(&killed), Signal::KILL).unwrap();
    assert_eq!(folder.finish(killed).status, None);
    assert_eq!(
        folder.execute(&mut in_new_home(&folder, "sdk list --json")).ok().json()["sdks"],
        serde_json::json!([])
    );

    let start = |name| {
        in_new_home(&folder, &format!("compile model.onnx --soc SM8650 -o {name}"))
            .spawn()
            .unwrap()
    };
    let logs = ["a.bin", "b.bin"]
        .map(start)
        .map(|child| folder.finish(child).ok().stderr)
        .concat();
    for licence in ["Qualcomm's licence applies", "Microsoft's MIT licence applies"] {
        assert_eq!(logs.matches(licence).count(), 1, "{logs}");
    }
    assert_eq!(folder.list("home/staging"), [""; 0]);
}

#[test]
fn what_cannot_be_installed_is_explained() {
    let folder = Folder::new();
    folder.write("other.whl", "not the pinned wheel");
    let reports = [
        "sdk list",
        "sdk install 2.30",
        "sdk install --offline",
        "sdk add other.whl",
        "sdk add .",
        "sdk remove 2.47",
    ]
    .map(|arguments| folder.execute(&mut in_new_home(&folder, arguments)).to_string());
    assert_snapshot!(reports.join("\n"));
}

#[test]
fn a_wheel_with_another_hash_is_not_installed() {
    let folder = Folder::new();
    folder.write(
        &format!("wheels/{}", Release::pinned().wheel.file_name()),
        "not the pinned wheel",
    );
    let mut command = in_new_home(&folder, "sdk install --json");
    command
        .env("PIP_NO_INDEX", "1")
        .env("PIP_FIND_LINKS", folder.path("wheels"));
    let finding = folder.execute(&mut command).fails(2, "sdk-download-failed");
    assert!(
        finding["evidence"]
            .to_string()
            .contains(&Release::pinned().wheel.sha256),
        "{finding}"
    );
    assert_eq!(folder.list("home"), ["lock", "staging"]);
}
