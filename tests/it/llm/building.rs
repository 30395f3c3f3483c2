//! Precisions, parts, resuming, and what becomes of the output folder.

use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use super::{assert_above, contents, edit};
use crate::{
    seeded_llm::{BUILD, build, stop_second_part, with_model},
    support::Folder,
};

/// Starts a build into `bundle/`, and stops it once the first part is done and the second one's worker has begun.
fn halfway(folder: &Folder) -> (Child, Pid) {
    let child = folder.command(&format!("{BUILD} bundle")).spawn().unwrap();
    let worker = stop_second_part(folder, &child, "bundle");
    (child, worker)
}

#[test]
fn a_killed_build_resumes_to_the_same_bytes() {
    let folder = with_model("llama3");
    folder.hexlift(&format!("{BUILD} whole")).ok();
    let (child, worker) = halfway(&folder);
    assert!(build(&folder, "").fails(2, "usage")["message"].to_string().contains("in use by another build"));
    kill_process(Pid::from_child(&child), Signal::KILL).unwrap();
    // Stopped before it asked to die with its parent, the worker would stay for ever. Otherwise it is gone already.
    let _ = kill_process(worker, Signal::CONT);
    assert_eq!(folder.finish(child).status, None);
    assert!(!folder.path("bundle").exists());

    assert_eq!(build(&folder, "").ok().json()["resumed_parts"], 1);
    assert!(contents(&folder, "bundle") == contents(&folder, "whole"));
    assert_eq!(folder.list("."), ["bundle", "model", "whole"]);
}

#[test]
fn a_killed_worker_is_named_and_no_part_of_other_inputs_is_reused() {
    let folder = with_model("llama3");
    let changes: [&dyn Fn(); 3] = [
        &|| drop(edit(&folder, "model/config.json", |config| config["rms_norm_eps"] = 0.001.into())),
        &|| folder.write("model/model.safetensors", with_last_weight_changed(folder.read("model/model.safetensors"))),
        &|| folder.write("bundle.partial/bundle/part_1_of_2.bin", "damaged"),
    ];
    for change in changes {
        let (child, worker) = halfway(&folder);
        kill_process(worker, Signal::KILL).unwrap();
        let message = folder.finish(child).fails(3, "host-oom")["message"].to_string();
        assert!(message.contains("part 2 of 2: the worker was killed"), "{message}");
        change();
        assert_eq!(build(&folder, "").ok().json()["resumed_parts"], 0);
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
    let tight = build(&folder, &format!("--no-verify --max-memory {limit}MB")).ok().json()["forecast"].take();
    assert!(tight["parts"].as_u64() > roomy["parts"].as_u64() && tight["memory_bytes"].as_f64() <= Some(limit * 1e6));
    build(&folder, "--max-memory 10MB").fails(1, "host-oom");
}

#[test]
fn four_bits_work_in_genie_and_part_by_part() {
    let folder = with_model("llama2");
    let whole = build(&folder, "--precision w4a16").ok().json();
    assert_eq!(whole["manifest"]["target"]["precision"], "w4a16");
    assert_above(&whole["verification"]["genie"]["snr_db"], 14.0);
    assert_above(&whole["verification"]["genie"]["simulation_snr_db"], 33.0);

    let by_part = build(&folder, "--precision w4a16 --verify-by-part").ok().json();
    assert_eq!(by_part["manifest"], whole["manifest"]);
    (0..2).for_each(|part| assert_above(&by_part["verification"]["parts_snr_db"][part], 30.0));
    assert_eq!(by_part["verification"]["not_checked"][0], "the parts together in Genie");
    build(&folder, "--precision w4a16 --min-snr 50").fails(1, "verification-failed");
    assert_eq!(folder.hexlift("inspect bundle --json").codes(), ["warning verification-failed"]);
}

#[test]
fn every_size_of_prompt_graph_compiles_from_linked_shards() {
    let folder = with_model("qwen3");
    let shard = "model-00001-of-00002.safetensors";
    fs_err::rename(folder.path(&format!("model/{shard}")), folder.path("blob")).unwrap();
    std::os::unix::fs::symlink("../blob", folder.path(&format!("model/{shard}"))).unwrap();
    for context in [33, 128, 512, 1024] {
        let flags = format!("--context {context} --calibration-tokens 99 --no-verify --json");
        let model = folder.hexlift(&format!("llm build model --soc SM8550 -o bundle {flags}")).ok().json()["manifest"]
            ["model"]
            .take();
        assert_eq!((&model["sources"][0]["file"], &model["calibration_tokens"]), (&shard.into(), &99.into()));
    }
}

#[test]
fn files_as_users_save_them_give_the_same_binaries() {
    let (folder, text) = (with_model("qwen3"), "One line of text,\nand another one.\n".repeat(9));
    let parts = || build(&folder, "--no-verify --calibration text.txt").ok().json()["manifest"]["parts"].take();
    folder.write("text.txt", &text);
    let clean = parts();
    for file in ["text.txt", "model/config.json", "model/tokenizer.json", "model/tokenizer_config.json"] {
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
    edit(&folder, "bundle/genie_config.json", |config| config["dialog"]["sampler"]["temp"] = 0.7.into());
    folder.write("other.partial/notes.txt", "mine");
    let before = ["bundle", "model", "other.partial"].map(|name| contents(&folder, name));
    for output in ["bundle", "model", "model/config.json", "other"] {
        folder.hexlift(&format!("{BUILD} {output}")).fails(2, "usage");
    }
    assert!(["bundle", "model", "other.partial"].map(|name| contents(&folder, name)) == before);
}
