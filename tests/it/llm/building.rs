//! Precisions, parts, resuming, and what becomes of the output folder.

use std::{io::Write, process::Child};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use zip::write::SimpleFileOptions;

use super::{assert_above, contents, edit};
use crate::{
    seeded_llm::{BUILD, TWO_PARTS, build, stop_second_part, with_model},
    support::{Folder, PROGRAM, session},
};

/// Starts a build into `bundle/`, and stops it once the first part is done and the second one's worker has begun.
fn halfway(folder: &Folder) -> (Child, Pid) {
    let child = folder.command(&format!("{BUILD} bundle {TWO_PARTS}")).spawn().unwrap();
    let worker = stop_second_part(folder, &child, "bundle");
    (child, worker)
}

#[test]
fn a_killed_build_resumes_to_the_same_bytes() {
    let folder = with_model("llama3");
    folder.hexlift(&format!("{BUILD} whole {TWO_PARTS}")).ok();
    let (child, worker) = halfway(&folder);
    assert!(
        build(&folder, "").fails(2, "usage")["message"]
            .to_string()
            .contains("in use by another build")
    );
    kill_process(Pid::from_child(&child), Signal::KILL).unwrap();
    // Stopped before it asked to die with its parent, the worker would stay for ever. Otherwise it is gone already.
    let _ = kill_process(worker, Signal::CONT);
    assert_eq!(folder.finish(child).status, None);
    assert!(!folder.path("bundle").exists());

    assert_eq!(build(&folder, TWO_PARTS).ok().json()["resumed_parts"], 1);
    assert!(contents(&folder, "bundle") == contents(&folder, "whole"));
    assert_eq!(folder.list("."), ["bundle", "model", "whole"]);
}

#[test]
fn a_killed_worker_is_named_and_no_part_of_other_inputs_is_reused() {
    let folder = with_model("llama3");
    let changes: [&dyn Fn(); 4] = [
        &|| {
            drop(edit(&folder, "model/config.json", |config| {
                config["rms_norm_eps"] = 0.001.into()
            }))
        },
        &|| {
            folder.write(
                "model/model.safetensors",
                with_last_weight_changed(folder.read("model/model.safetensors")),
            )
        },
        &|| folder.write("bundle.partial/bundle/part_1_of_2.bin", "damaged"),
        &|| folder.write("bundle.partial/bundle/embedding.lut", "damaged"),
    ];
    for change in changes {
        let (child, worker) = halfway(&folder);
        kill_process(worker, Signal::KILL).unwrap();
        let message = folder.finish(child).fails(3, "host-oom")["message"].to_string();
        assert!(message.contains("part 2 of 2: the worker was killed"), "{message}");
        change();
        assert_eq!(build(&folder, TWO_PARTS).ok().json()["resumed_parts"], 0);
    }
}

fn with_last_weight_changed(mut bytes: Vec<u8>) -> Vec<u8> {
    *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
    bytes
}

#[test]
fn little_memory_makes_more_parts_and_too_little_is_refused() {
    let folder = with_model("qwen2");
    let roomy = build(&folder, "--no-verify").ok().json()["forecast"].take();
    let limit = roomy["memory_bytes"].as_f64().unwrap() / 1e6 - 0.001;
    let tight = build(&folder, &format!("--no-verify --max-memory {limit}MB"))
        .ok()
        .json()["forecast"]
        .take();
    assert!(tight["parts"].as_u64() > roomy["parts"].as_u64() && tight["memory_bytes"].as_f64() <= Some(limit * 1e6));
    build(&folder, "--max-memory 10MB").fails(1, "host-oom");
}

#[test]
fn four_bits_work_in_genie_and_part_by_part() {
    let folder = with_model("llama2");
    let whole = build(&folder, &format!("--precision w4a16 {TWO_PARTS}")).ok().json();
    assert_eq!(whole["manifest"]["target"]["precision"], "w4a16");
    assert_above(&whole["verification"]["genie"]["snr_db"], 14.0);
    assert_above(&whole["verification"]["genie"]["simulation_snr_db"], 33.0);

    let per_channel = build(&folder, "--precision w4a16 --per-channel").ok().json();
    let coarser = per_channel["verification"]["simulation"]["snr_db"].as_f64().unwrap();
    assert_above(&whole["verification"]["simulation"]["snr_db"], coarser + 0.3);
    build(&folder, "--block-size 32").fails(2, "usage");

    let by_part = build(&folder, &format!("--precision w4a16 --verify-by-part {TWO_PARTS}"))
        .ok()
        .json();
    assert_eq!(by_part["manifest"], whole["manifest"]);
    (0..2).for_each(|part| assert_above(&by_part["verification"]["parts_snr_db"][part], 30.0));
    assert_eq!(by_part["verification"]["not_checked"][0], "the parts together in Genie");
}

#[test]
fn a_massive_first_token_leaves_the_others_their_precision() {
    // With that channel in an ordinary layer, and one sum for the whole hidden state, they agree to 34 dB.
    let genie = build(&with_model("wide"), "--no-share").ok().json()["verification"]["genie"].take();
    assert_above(&genie["simulation_snr_db"], 36.0);
    assert_above(&genie["snr_db"], 31.0);
}

#[test]
fn a_build_that_fails_or_is_killed_leaves_the_earlier_bundle() {
    let folder = with_model("llama2");
    let fail = || build(&folder, "--precision w4a16 --no-share --min-snr 50");
    fail().fails(1, "verification-failed");
    let missing = folder
        .hexlift("check bundle --soc SM8650 --json")
        .fails(2, "file-not-found");
    assert!(
        missing["message"].to_string().contains("its build failed verification"),
        "{missing}"
    );
    build(&folder, "--no-verify").ok();
    assert_eq!(folder.list("."), ["bundle", "model"]);
    let good = contents(&folder, "bundle");

    let failed = fail().json();
    assert_eq!(
        (&failed["path"], &failed["manifest"]["verified"]),
        (&"[folder]/bundle.failed".into(), &false.into())
    );
    assert_eq!(folder.list("."), ["bundle", "bundle.failed", "model"]);
    let mut archive = zip::ZipWriter::new(fs_err::File::create(folder.path("app.zip")).unwrap());
    for (bytes, name) in contents(&folder, "bundle.failed") {
        let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        archive.start_file(format!("assets/{name}"), stored).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    archive.finish().unwrap();
    for artifact in ["bundle.failed", "bundle.failed/genie_config.json", "app.zip"] {
        folder
            .hexlift(&format!("check {artifact} --soc SM8650 --json"))
            .fails(1, "artifact-failed-verification");
    }
    let chat = folder
        .hexlift("llm chat bundle.failed --prompt Hi --max-tokens 1 --json")
        .ok();
    assert_eq!(chat.codes()[0], "warning artifact-failed-verification");

    let (child, worker) = halfway(&folder);
    kill_process(worker, Signal::KILL).unwrap();
    folder.finish(child).fails(3, "host-oom");
    assert!(contents(&folder, "bundle") == good);
    folder.hexlift("check bundle --soc SM8650").ok();
}

#[test]
fn eleven_parts_run_in_order_in_a_genie_that_sorts_names_as_text() {
    let folder = with_model("deep");
    session().install_sdk(Some("2.49")).unwrap();
    // That is enough for one layer in a part, and not for two.
    let built = build(&folder, "--sdk 2.49 --no-share --max-memory 500.9MB").ok().json();
    assert_eq!(built["forecast"]["parts"], 11);
    assert_above(&built["verification"]["genie"]["simulation_snr_db"], 25.0);
    let inspection = folder.hexlift("inspect bundle --json").ok().json();
    assert_eq!(
        inspection["contexts"][1]["graphs"][0]["name"],
        "prompt_ar8_cl64_02_of_11"
    );
    assert_eq!(inspection["findings"], json!([]));
}

#[test]
fn no_part_of_another_build_of_hexlift_is_reused() {
    let folder = with_model("llama3");
    let (child, worker) = halfway(&folder);
    kill_process(worker, Signal::KILL).unwrap();
    folder.finish(child).fails(3, "host-oom");
    // It has the same version, and other bytes. A child makes it, for a file that any thread has open cannot be run.
    let script = r#"cp "$0" rebuilt && echo >> rebuilt && exec ./rebuilt "$@""#;
    let mut rebuilt = folder.program("sh");
    rebuilt
        .args(["-c", script, PROGRAM])
        .args(BUILD.split(' '))
        .arg("bundle")
        .args(TWO_PARTS.split(' '));
    assert_eq!(folder.execute(&mut rebuilt).ok().json()["resumed_parts"], 0);
}

#[test]
fn every_size_of_prompt_graph_compiles_from_linked_shards() {
    let folder = with_model("qwen3");
    let shard = "model-00001-of-00002.safetensors";
    fs_err::rename(folder.path(&format!("model/{shard}")), folder.path("blob")).unwrap();
    std::os::unix::fs::symlink("../blob", folder.path(&format!("model/{shard}"))).unwrap();
    for context in [33, 128, 512, 1024] {
        let flags = format!("--context {context} --calibration-tokens 99 --no-verify --json");
        let model = folder
            .hexlift(&format!("llm build model --soc SM8550 -o bundle {flags}"))
            .ok()
            .json()["manifest"]["model"]
            .take();
        assert_eq!(
            (&model["sources"][0]["file"], &model["calibration_tokens"]),
            (&shard.into(), &99.into())
        );
    }
}

#[test]
fn files_as_users_save_them_give_the_same_binaries() {
    let folder = with_model("qwen3");
    let text = "One line of text,\nand another one.\n".repeat(9);
    let parts = || build(&folder, "--no-verify --calibration text.txt").ok().json()["manifest"]["parts"].take();
    folder.write("text.txt", &text);
    let clean = parts();
    for file in [
        "text.txt",
        "model/config.json",
        "model/tokenizer.json",
        "model/tokenizer_config.json",
    ] {
        let text = String::from_utf8(folder.read(file)).unwrap();
        folder.write(file, format!("\u{feff}\r\n{}\r\n\r\n", text.replace('\n', "\r\n")));
    }
    folder.write("model/.DS_Store", "");
    assert_eq!(parts(), clean);
    folder.write("text.txt", text.to_uppercase());
    assert_ne!(parts(), clean);
}

#[test]
fn nothing_of_the_users_is_replaced() {
    let folder = with_model("mistral");
    build(&folder, "--no-verify").ok();
    edit(&folder, "bundle/genie_config.json", |config| {
        config["dialog"]["sampler"]["temp"] = 0.7.into()
    });
    folder.write("other.partial/notes.txt", "mine");
    folder.write("third.failed/notes.txt", "mine");
    let all_files = || ["bundle", "model", "other.partial", "third.failed"].map(|name| contents(&folder, name));
    let before = all_files();
    for output in ["bundle", "model", "model/config.json", "other", "third"] {
        folder.hexlift(&format!("{BUILD} {output}")).fails(2, "usage");
    }
    assert!(all_files() == before);
}

#[test]
fn a_conversation_goes_on_from_a_short_context_into_a_long_one() {
    let folder = with_model("gemma3");
    let answer = |contexts: &str| {
        let flags = format!("--context {contexts} --calibration-tokens 256 --no-verify --no-share --json");
        let built = folder.hexlift(&format!("llm build model --soc SM8750 -o bundle {flags}"));
        let chat = format!(
            "llm chat bundle --max-tokens 12 --json --prompt {}",
            &"Abcdefgh".repeat(2)
        );
        (
            built.ok().json(),
            folder.hexlift(&chat).ok().json()["answers"][0].take(),
        )
    };
    let (both, crossing) = answer("64,32");
    assert_eq!((&both["context"], &both["contexts"]), (&64.into(), &json!([32, 64])));
    let rate = |at: usize| both["forecast"]["decoding"][at]["bytes_per_token"].as_u64().unwrap();
    // Each position has a key and a value of 32 bytes in each of three layers.
    assert_eq!(rate(1) - rate(0), 32 * 2 * 32 * 3);
    assert!(both["forecast"]["decoding"][0]["tokens_per_second"].as_f64() > Some(0.0));
    assert_eq!(
        (&crossing["prompt_tokens"], crossing["tokens"].as_array().unwrap().len()),
        (&24.into(), 12)
    );
    assert_eq!(crossing["tokens"], answer("64").1["tokens"]);
}

#[test]
fn v68_runs_in_genie_and_a_simulated_chip_has_times() {
    let folder = with_model("llama3");
    let build = |flags: &str| {
        let command = format!("llm build model --context 64 --calibration-tokens 256 --json -o bundle {flags}");
        folder.hexlift(&command).ok().json()
    };
    let old = build("--soc QCS6490 --no-share");
    assert_above(&old["verification"]["genie"]["simulation_snr_db"], 33.0);
    assert_eq!(
        (&old["simulated"], &old["forecast"]["decoding"][0]["tokens_per_second"]),
        (&json!([]), &json!(null))
    );

    let times = build(&format!("--soc QCS9100 --no-verify {TWO_PARTS}"))["simulated"].take();
    assert_eq!([0, 1].map(|at| times[at]["tokens"].clone()), [8, 1]);
    assert!(
        times[1]["estimated_us"].as_f64() > times[1]["floor_us"].as_f64(),
        "{times}"
    );
}
