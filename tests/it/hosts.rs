//! A computer that cannot run Qualcomm's libraries. This one says that its glibc is old, and has no pip.

use std::os::unix::fs::PermissionsExt;

use crate::{
    fixtures::{pinned_build, runtime_aar},
    models::{product, ramp},
    seeded_llm::{BUILD, with_model},
    support::{Folder, Outcome, session},
};

fn with_glibc(folder: &Folder, version: &str, arguments: &str) -> Outcome {
    folder.write("bin/getconf", format!("#!/bin/sh\necho glibc {version}\n"));
    fs_err::set_permissions(folder.path("bin/getconf"), PermissionsExt::from_mode(0o755)).unwrap();
    folder.execute(
        folder
            .command(arguments)
            .env("PATH", folder.path("bin"))
            .env("HEXLIFT_HOME", folder.path("home")),
    )
}

#[test]
fn what_needs_the_libraries_says_why_not_before_any_download() {
    let folder = with_model("llama3");
    folder.write("model.onnx", product(0.5).to_bytes());
    folder.hexlift("compile model.onnx --soc SM8650 --no-verify").ok();
    folder.write_npz("x.npz", &[("x", ramp(&[1, 32], -1.0, 1.0))]);
    for arguments in [
        "compile model.onnx --soc SM8650 --json",
        "run model.bin --input x.npz -o y.npz --json",
        "run model.bin --input x.npz -o y.npz --device adb --json",
        "verify model.bin --against model.onnx --json",
        "selftest --soc SM8650 --json",
        "sdk install --json",
        "doctor --json",
        &format!("{BUILD} bundle"),
    ] {
        let outcome = with_glibc(&folder, "2.31", arguments);
        let finding = outcome.fails(1, "backend-lib-not-loadable").to_string();
        assert!(
            finding.contains("this computer's 2.31") && finding.contains("Debian 12"),
            "{outcome}"
        );
        assert!(
            !folder.path("home").exists() && !folder.path("bundle.partial").exists(),
            "{arguments}"
        );
    }
    let doctor = with_glibc(&folder, "2.31", "doctor --json").codes();
    assert_eq!(doctor.iter().filter(|code| code.starts_with("error")).count(), 1);
    with_glibc(&folder, "2.100", "sdk install --json").fails(2, "sdk-download-failed");
    let with_own_sdk = format!("sdk install --json --sdk {}", session().sdk().unwrap().path.display());
    with_glibc(&folder, "2.31", &with_own_sdk).fails(2, "sdk-download-failed");
}

#[test]
fn the_rest_works_and_says_what_it_could_not_read() {
    let folder = Folder::with_binary(&product(0.5));
    folder
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o model.pte")
        .ok();
    folder.remove("model.pte.manifest.json");
    let hexlift = |arguments: &str| with_glibc(&folder, "2.31", &format!("{arguments} --json"));
    for arguments in [
        "explain 30010",
        "socs",
        "completions zsh",
        "sdk list",
        "inspect model.onnx",
    ] {
        hexlift(arguments).ok();
    }
    let inspected = hexlift("inspect model.pte").ok();
    assert_eq!(inspected.codes(), ["warning backend-lib-not-loadable"]);
    let context = inspected.json()["contexts"][0].take();
    assert_eq!(
        (&context["soc"], &context["build_id"]),
        (&"SM8650".into(), &pinned_build().into())
    );

    for artifact in ["model.bin", "model.pte"] {
        assert!(
            hexlift(&format!("check {artifact} --soc SM8650"))
                .ok()
                .codes()
                .contains(&"warning not-checked".into())
        );
        hexlift(&format!("check {artifact} --soc SM8550")).fails(1, "wrong-soc-target");
        hexlift(&format!("check {artifact} --soc SM8650 --sdk 2.48")).fails(1, "context-newer-than-runtime");
    }

    folder.write("qnn.aar", runtime_aar(&[75]));
    hexlift("sdk add qnn.aar").ok();
    hexlift("deploy model.pte --soc SM8650 --os android --to app").ok();
    assert!(
        folder
            .list(&format!("app/{}/lib", pinned_build()))
            .contains(&"libQnnHtpV75Skel.so".into())
    );
}
