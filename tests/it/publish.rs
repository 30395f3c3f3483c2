//! What a compile or a run may replace, and when.

use std::collections::BTreeMap;

use hexlift::{BuildVerdict, Choices, CompileOptions, Data, Manifest, Precision, Soc};
use hexlift_onnx::GraphBuilder;
use serde_json::Value;

use crate::{
    models::{classifier, product, ramp, tower, with_data},
    support::{Folder, session, wait_for},
};

/// The contents of each file in `out`, by name.
fn outputs(folder: &Folder) -> BTreeMap<String, Vec<u8>> {
    folder
        .list("out")
        .into_iter()
        .map(|name| (name.clone(), folder.read(&format!("out/{name}"))))
        .collect()
}

fn with_out(model: &GraphBuilder) -> Folder {
    let folder = with_data(model);
    fs_err::create_dir(folder.path("out")).unwrap();
    folder
}

fn verdict(folder: &Folder, artifact: &str) -> Option<BuildVerdict> {
    Manifest::read_beside(&folder.path(artifact)).unwrap().unwrap().verdict
}

#[test]
fn a_failed_build_replaces_nothing_and_a_good_one_clears_it_away() {
    const QUANTIZED: &str = "--precision w8a16 --calibration data/0.npz";
    for (flags, failure) in [
        ("--soc SM8650 -o out/m.bin".to_owned(), "--tolerance 0"),
        (
            format!("--soc SM8650 -o out/m.pte {QUANTIZED} --tune --tune-budget 0"),
            "--min-snr 140 --ranges mse",
        ),
        (
            "--soc SM8550,SM8650 -o out/m.onnx --no-embed".to_owned(),
            "--tolerance 0 --report page.html",
        ),
        (
            format!("second.onnx --soc SM8650 -o out/m.onnx {QUANTIZED}"),
            "--min-snr 140",
        ),
        (
            format!("second.onnx --soc SM8650 -o out/m.bin {QUANTIZED}"),
            "--target-snr 140 --no-verify",
        ),
    ] {
        let folder = with_out(&classifier());
        folder.write("second.onnx", classifier().to_bytes());
        let compile = |more: &str| folder.hexlift(&format!("compile model.onnx {flags} {more} --json"));
        compile("--no-verify").ok();
        let earlier = outputs(&folder);

        let failed = compile(failure);
        let advice = failed.fails(1, "verification-failed")["fix"].to_string();
        let mut now = outputs(&folder);
        now.retain(|name, _| !name.contains(".failed"));
        assert!(now == earlier, "{flags}");
        let report = failed.json();
        let kept = report["outputs"][0]["path"].as_str().unwrap();
        assert!(kept.contains(".failed.") && advice.contains(kept), "{failed}");
        for output in report["outputs"].as_array().unwrap() {
            assert_eq!(
                verdict(&folder, output["path"].as_str().unwrap()),
                Some(BuildVerdict::Failed)
            );
        }
        let graph = report["outputs"][0]["graphs"][0].as_str().unwrap();
        let verify = format!("verify {kept} --against model.onnx --graph {graph} --input data/0.npz --layers --json");
        let examined = folder.hexlift(&verify);
        assert!(examined.json()["verification"]["layers"][0].is_object(), "{examined}");

        compile("--no-verify").ok();
        assert!(outputs(&folder) == earlier, "{flags}: {:?}", folder.list("out"));
    }
}

#[test]
fn a_model_that_needs_the_cpu_is_published_after_its_verdict_too() {
    let folder = with_out(&crate::hybrid::model());
    let compile = |flags: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc SM8650 -o out/m.onnx --allow-cpu --no-embed --json {flags}"
        ))
    };
    compile("--no-verify").ok();
    let earlier = outputs(&folder);
    folder.write_npz("small.npz", &[("x", ramp(&[2], 0.0, 1.0))]);
    for (input, code) in [("typo.npz", "file-not-found"), ("small.npz", "input-mismatch")] {
        let mistyped = compile(&format!("--input {input}"));
        mistyped.fails(2, code);
        assert!(
            !mistyped.stderr.contains("partition(s)") && outputs(&folder) == earlier,
            "{mistyped}"
        );
    }

    let failed = compile("--input data/0.npz --tolerance 0");
    assert!(
        failed.fails(1, "verification-failed")["fix"]
            .to_string()
            .contains("out/m.failed.onnx"),
        "{failed}"
    );
    assert!(
        earlier
            .iter()
            .all(|(name, contents)| folder.read(&format!("out/{name}")) == *contents)
    );
    folder.remove("out/m_qnn.bin");
    folder
        .hexlift("verify out/m.failed.onnx --against model.onnx --input data/0.npz")
        .ok();
}

#[test]
fn a_build_that_is_killed_as_it_verifies_leaves_the_folder_as_it_was() {
    let mut g = GraphBuilder::new(20);
    let (x, kernel) = (g.input("x", &[1, 64, 96, 96]), g.random(&[64, 64, 5, 5]));
    let y = g.op("Conv", [&x, &kernel]);
    g.output("y", &y);
    let folder = with_out(&g);
    folder
        .hexlift("compile model.onnx --soc SM8750 -o out/m.bin --no-verify")
        .ok();
    let earlier = outputs(&folder);

    let mut command = folder.command("compile model.onnx --soc SM8650 -o out/m.bin --input data");
    let log = fs_err::File::create(folder.path("log")).unwrap().into_file();
    let mut child = command.env("TMPDIR", folder.path("")).stderr(log).spawn().unwrap();
    wait_for(|| {
        String::from_utf8_lossy(&folder.read("log"))
            .contains("Running on the emulator")
            .then_some(())
    });
    child.kill().unwrap();
    assert_eq!(folder.finish(child).status, None);
    assert!(outputs(&folder) == earlier);
}

#[test]
fn check_and_deploy_refuse_a_failed_build_under_any_name() {
    let folder = with_out(&classifier());
    for (flags, artifact, expected) in [
        ("--no-verify", "out/m.bin", BuildVerdict::NotVerified),
        ("", "out/m.bin", BuildVerdict::Passed),
        ("--tolerance 0", "out/m.failed.bin", BuildVerdict::Failed),
    ] {
        folder.hexlift(&format!("compile model.onnx --soc SM8650 -o out/m.bin {flags}"));
        assert_eq!(verdict(&folder, artifact), Some(expected));
    }
    folder.write("renamed.bin", folder.read("out/m.failed.bin"));
    folder.write(
        "renamed.bin.manifest.json",
        folder.read("out/m.failed.bin.manifest.json"),
    );
    for command in ["check", "deploy --to sent"] {
        for artifact in ["out/m.failed.bin", "renamed.bin", "out"] {
            let refused = folder.hexlift(&format!("{command} {artifact} --soc SM8650 --os linux --json"));
            refused.fails(1, "artifact-failed-verification");
        }
    }
    assert!(!folder.path("sent").exists());
    folder.hexlift("check out/m.bin --soc SM8650 --os linux").ok();
    for command in [
        "inspect",
        "run --input data/0.npz -o y.npz",
        "deploy --soc SM8650 --os linux --to sent --no-check",
    ] {
        let codes = folder.hexlift(&format!("{command} renamed.bin --json")).ok().codes();
        assert!(
            codes.contains(&"warning artifact-failed-verification".to_owned()),
            "{command}: {codes:?}"
        );
    }
}

#[test]
fn a_missed_target_is_not_a_pass() {
    let folder = with_out(&tower());
    let mut options = CompileOptions::new(folder.path("model.onnx"), Soc::find("SM8650").unwrap());
    options.output = Some(folder.path("out/m.bin"));
    options.quantize.precision = Some(Precision::W8A16);
    options.calibration = vec![Data::Path(folder.path("data/0.npz"))];
    options.target_snr_db = Some(140.0);
    let compiled = session().compile(&options).unwrap();
    assert!(!compiled.passed());
    assert_eq!(compiled.outputs[0].path, folder.path("out/m.failed.bin"));
}

#[test]
fn only_a_file_of_the_kind_being_written_is_replaced() {
    let folder = with_out(&product(0.5));
    let compile = "compile model.onnx --soc SM8650 --no-verify";
    folder.hexlift(&format!("{compile} -o out/m.bin")).ok();
    folder.write("out/other.onnx", product(0.25).to_bytes());
    for name in [
        "weights.bin",
        "npu_qnn.bin",
        "notes.pte",
        "notes.html",
        "notes.xml",
        "notes.npz",
    ] {
        folder.write(&format!("out/{name}"), [0, 0, 0, 1, 0, 0, 0, 7]);
    }
    folder.write(
        "out/q.bin.encodings",
        r#"{"version": "1.0.0", "activation_encodings": []}"#,
    );
    folder.write("out/x.npz", folder.read("data/0.npz"));
    let earlier = outputs(&folder);
    for command in [
        format!("{compile} -o out/other.onnx"),
        format!("{compile} -o out/weights.bin"),
        format!("{compile} -o out/notes.pte"),
        format!("{compile} -o out/npu.onnx --no-embed"),
        format!("{compile} -o out/q.bin --precision w8a8 --calibration data"),
        format!("{compile} -o out/m.bin --report out/notes.html"),
        "selftest relu --soc SM8650 --junit out/notes.xml".to_owned(),
        "run out/m.bin --input data -o out/other.onnx".to_owned(),
        "run out/m.bin --input data -o out/m.bin".to_owned(),
        "run out/m.bin --input data -o out/m.bin.manifest.json".to_owned(),
        "run out/m.bin --input data -o out/notes.npz".to_owned(),
        "run out/m.bin --input out/x.npz -o out/../out/x.npz".to_owned(),
        "run out/m.bin --input data -o data/3.npz".to_owned(),
    ] {
        folder
            .hexlift(&format!("{command} --json"))
            .fails(2, "output-would-overwrite");
        assert!(outputs(&folder) == earlier, "{command}");
    }

    // Its own kind may be damaged or incomplete, and `mktemp` makes an empty file.
    folder.write("out/m.bin", &earlier["m.bin"][..100]);
    folder.write("empty.npz", "");
    for _ in 0..2 {
        folder
            .hexlift(&format!("{compile} -o out/m.bin --report page.html"))
            .ok();
        folder.hexlift("run out/m.bin --input data/0.npz -o empty.npz").ok();
        folder.hexlift(&format!("{compile} -o e.onnx --no-embed")).ok();
        folder.remove("e_qnn.bin");
    }
}

#[test]
fn a_good_build_with_the_name_of_a_failed_one_is_left_alone() {
    let folder = with_out(&classifier());
    let compile = |flags: &str| folder.hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"));
    compile("-o out/m.failed.bin --no-verify").ok();
    compile("-o out/m.bin --no-verify").ok();
    let earlier = outputs(&folder);
    assert_eq!(earlier.len(), 4);
    let codes = compile("-o out/m.bin --tolerance 0").codes();
    assert_eq!(codes, ["error output-would-overwrite", "error verification-failed"]);
    assert!(outputs(&folder) == earlier);
}

#[test]
fn builds_to_one_name_each_verify_their_own_bytes() {
    let folder = with_out(&product(1.0));
    let start = |index: u8| {
        folder.write(&format!("{index}.onnx"), product(f32::from(index)).to_bytes());
        let flags = "--soc SM8650 -o out/m.onnx --no-embed --precision w8a16 --calibration data --json";
        folder
            .command(&format!("compile {index}.onnx {flags}"))
            .spawn()
            .unwrap()
    };
    for child in Vec::from_iter((1..=4).map(start)) {
        folder.finish(child).ok();
    }
    assert_eq!(
        folder.list("out"),
        ["m.onnx", "m.onnx.encodings", "m.onnx.manifest.json", "m_qnn.bin"]
    );
    let winner = Manifest::read_beside(&folder.path("out/m.onnx"))
        .unwrap()
        .unwrap()
        .graphs
        .remove(0)
        .source
        .file;
    folder
        .hexlift(&format!(
            "verify out/m.onnx --against {winner} --input data/0.npz --layers"
        ))
        .ok();
}

/// The files in `stored` were written by hexlift 0.1.0, before manifests had a verdict.
#[test]
fn what_the_first_release_stored_opens_whole() {
    let stored = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/stored");
    for name in ["context.onnx", "quantized.bin", "tuned.pte"] {
        let artifact = stored.join(name);
        let manifest = Manifest::read_beside(&artifact).unwrap().unwrap();
        assert_eq!(
            manifest.to_json(),
            fs_err::read_to_string(Manifest::path_for(&artifact)).unwrap()
        );
    }
    let choices = stored.join("tuned.pte.choices.json");
    assert_eq!(
        Choices::load(&choices).unwrap().to_json(),
        fs_err::read_to_string(choices).unwrap()
    );

    let folder = Folder::with_binary(&product(0.5));
    let mut manifest: Value = serde_json::from_slice(&folder.read("model.bin.manifest.json")).unwrap();
    manifest.as_object_mut().unwrap().remove("verdict").unwrap();
    folder.write("model.bin.manifest.json", manifest.to_string());
    folder.hexlift("check model.bin --soc SM8650 --os linux").ok();
}
