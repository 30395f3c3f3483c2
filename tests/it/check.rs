//! `check` without a device.

use std::os::unix::process::CommandExt;

use hexlift::Release;
use zip::CompressionMethod;

use crate::{
    fixtures::{OLD_BUILD, android_libraries, one_of_each, pinned_build, write_all, zip},
    models::product,
    support::{Folder, session},
};

const NONE: [&str; 0] = [];

/// A folder with `model.bin` for SM8650, and Android's libraries for several chips in `libs`.
fn with_libraries() -> Folder {
    let folder = Folder::with_binary(&product(0.5));
    write_all(&folder, "libs", &android_libraries(pinned_build(), &[69, 73, 75, 79]));
    folder
}

fn check(folder: &Folder, arguments: &str) -> Vec<String> {
    let outcome = folder.hexlift(&format!("check --json {arguments}"));
    let codes = outcome.codes();
    assert_eq!(
        outcome.status,
        Some(codes.iter().any(|code| code.starts_with("error")).into()),
        "{outcome}"
    );
    codes
}

#[test]
fn for_all_pairs_of_sdks_the_verdict_is_the_real_backends() {
    let folder = Folder::with_model(&product(0.5));
    let sdks = Release::all()
        .iter()
        .map(|release| session().install_sdk(Some(&release.version.to_string())).unwrap());
    let sdks = sdks.collect::<Vec<_>>();
    let mut refusals = 0;
    for maker in &sdks {
        folder
            .hexlift(&format!(
                "compile model.onnx --soc SM8650 --no-verify --sdk {}",
                maker.version
            ))
            .ok();
        for loader in &sdks {
            let mut runner = folder.command("model.bin --libs");
            let loads = folder.execute(runner.arg0("hexlift-runner").arg(&loader.path)).status == Some(0);
            let checked = folder.hexlift(&format!("check model.bin --soc SM8650 --json --sdk {}", loader.version));
            let is_refused = checked.codes().contains(&"error context-newer-than-runtime".to_owned());
            assert_eq!(
                (checked.status == Some(0), is_refused),
                (loads, !loads),
                "{} on {}",
                maker.version,
                loader.version
            );
            refusals += usize::from(is_refused);
        }
    }
    assert_eq!((sdks.len(), refusals), (5, 10));
}

#[test]
fn a_context_is_held_against_the_chip() {
    let folder = with_libraries();
    for (made_for, target, expected) in [
        ("SM8650", "SM8650", &NONE[..]),
        ("SM8650", "QCS8300", &NONE),
        ("SM8650", "SM8550", &["error wrong-soc-target"]),
        ("SM8650", "SM8750", &["warning wrong-soc-target"]),
        ("SM8450", "SM8550", &["error wrong-soc-target"]),
        ("SM8450", "SM7450", &["error vtcm-too-large"]),
        ("SM8550", "SM8735", &["error fp16-unsupported"]),
    ] {
        folder
            .hexlift(&format!("compile model.onnx --soc {made_for} --no-verify"))
            .ok();
        assert_eq!(
            check(&folder, &format!("model.bin --libs libs --soc {target}")),
            expected,
            "{made_for} on {target}"
        );
    }
    // Nothing in a bare binary tells its arithmetic.
    folder.remove("model.bin.manifest.json");
    assert_eq!(
        check(&folder, "model.bin --libs libs --soc SM8735"),
        ["warning fp16-unsupported"]
    );
}

#[test]
fn the_libraries_must_be_whole_and_of_one_build_and_system() {
    let folder = with_libraries();
    let old = android_libraries(OLD_BUILD, &[75]);
    let new = android_libraries(pinned_build(), &[75, 79]);
    let with = |index: usize, contents: Option<&[u8]>| {
        let path = format!("libs/{}", new[index].0);
        contents.map_or_else(|| folder.remove(&path), |contents| folder.write(&path, contents));
        let codes = check(&folder, "model.bin --libs libs --soc SM8650");
        folder.write(&path, &new[index].1);
        codes.join(", ")
    };
    let system = 1;
    let stub = 2;
    let skel = 3;
    assert_eq!(with(system, None), "error backend-lib-not-loadable");
    assert_eq!(with(stub, None), "error stub-missing");
    assert_eq!(with(skel, None), "error skel-not-found");
    assert_eq!(with(stub, Some(&old[stub].1)), "error stub-skel-version-mismatch");
    assert_eq!(with(skel, Some(&old[skel].1)), "error stub-skel-version-mismatch");
    assert_eq!(with(stub, Some(&new[stub + 2].1)), "error stub-missing");
    assert_eq!(with(skel, Some(&new[skel + 2].1)), "error skel-not-found");
    assert_eq!(
        with(skel, Some(&new[skel].1[..200])),
        "error artifact-unreadable, error skel-not-found"
    );

    assert_eq!(
        check(&folder, "model.bin --libs libs --soc SM8650 --os Linux"),
        ["error backend-lib-not-loadable"]
    );
    let host = format!(
        "model.bin --soc SM8650 --libs {}",
        session().sdk().unwrap().path.display()
    );
    assert_eq!(check(&folder, &host), ["warning not-checked"]);
    assert_eq!(
        check(&folder, &format!("{host} --os android")),
        ["error backend-lib-not-loadable"]
    );
}

#[test]
fn a_pte_must_have_its_runtimes_layout_and_its_manifests_hash() {
    let folder = with_libraries();
    folder
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o m.pte --executorch 1.0")
        .ok();
    assert_eq!(
        check(&folder, "m.pte --libs libs --soc SM8650 --executorch 1.0.1"),
        NONE
    );
    insta::assert_snapshot!(folder.hexlift("check m.pte --libs libs --soc SM8550 --executorch 1.4 -q"));
    folder.write("m.pte", &folder.read("m.pte")[..5000]);
    assert_eq!(
        check(&folder, "m.pte --libs libs --soc SM8650"),
        ["error artifact-damaged"]
    );
}

#[test]
fn an_app_is_checked_with_its_own_libraries_and_the_model_that_fits() {
    let folder = Folder::with_model(&product(0.5));
    folder
        .hexlift("compile model.onnx --soc SM8550,SM8750 --no-verify")
        .ok();
    let app = |manifest: &str, method, architectures: &[u32], soc| {
        let libraries = android_libraries(pinned_build(), architectures).into_iter();
        let mut files: Vec<_> = libraries
            .map(|(name, bytes)| (format!("lib/arm64-v8a/{name}"), bytes))
            .collect();
        files.push((
            "AndroidManifest.xml".to_owned(),
            manifest.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ));
        files
            .extend(["model_SM8550.bin", "model_SM8750.bin"].map(|name| (format!("assets/{name}"), folder.read(name))));
        folder.write(
            "app.apk",
            zip(
                method,
                &Vec::from_iter(files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..]))),
            ),
        );
        check(&folder, &format!("app.apk --soc {soc}"))
    };
    let declared = "libcdsprpc.so";
    let packed = CompressionMethod::Deflated;
    assert_eq!(app(declared, packed, &[73, 79], "SM8550"), NONE);
    assert_eq!(app(declared, packed, &[73, 79], "SM8750"), NONE);
    assert_eq!(
        app(declared, packed, &[73], "SM8750"),
        ["error stub-missing", "error skel-not-found"]
    );
    assert_eq!(app(declared, packed, &[69], "SM8450"), ["error wrong-soc-target"; 2]);
    assert_eq!(app("", packed, &[73], "SM8550"), ["error cdsprpc-not-visible"]);
    assert_eq!(
        app(declared, CompressionMethod::Stored, &[73], "SM8550"),
        ["warning skel-not-found"]
    );
}

#[test]
fn every_kind_of_file_gets_an_answer() {
    let (folder, names) = one_of_each();
    write_all(&folder, "libs", &android_libraries(pinned_build(), &[75]));
    let answers = names.map(|name| {
        format!(
            "{name}: {:?}",
            check(&folder, &format!("{name} --soc SM8650 --libs libs"))
        )
    });
    insta::assert_snapshot!(answers.join("\n"));
}
