//! What cannot be built is refused before any work, and leaves nothing behind.

use std::ops::Range;

use serde_json::{Value, json};

use super::edit;
use crate::{
    seeded_llm::{build, with_model},
    support::{Folder, Outcome},
};

#[track_caller]
fn assert_refused(folder: &Folder, outcome: &Outcome, status: i32, code: &str, words: &str) {
    let message = outcome.fails(status, code)["message"].to_string();
    assert!(
        message.contains(words) && !outcome.stderr.contains("Part 1"),
        "{outcome}"
    );
    assert!(folder.list(".").iter().all(|name| !name.starts_with("bundle")));
}

#[test]
fn a_setting_is_refused_by_name() {
    let folder = with_model("llama2");
    let cases = [
        ("model_type", json!("gemma"), 1, "llm-unsupported", "`model_type`"),
        (
            "architectures",
            json!(["LlamaForSequenceClassification"]),
            1,
            "llm-unsupported",
            "`architectures`",
        ),
        ("hidden_act", json!("gelu"), 1, "llm-unsupported", "`hidden_act`"),
        (
            "rope_scaling",
            json!({"type": "yarn", "factor": 4}),
            1,
            "llm-unsupported",
            "yarn",
        ),
        (
            "partial_rotary_factor",
            json!(0.5),
            1,
            "llm-unsupported",
            "`partial_rotary_factor`",
        ),
        (
            "rope_interleaved",
            json!(true),
            1,
            "llm-unsupported",
            "`rope_interleaved`",
        ),
        ("logit_scale", json!(2), 1, "llm-unsupported", "`logit_scale`"),
        (
            "quantization_config",
            json!({"quant_method": "gptq"}),
            1,
            "llm-unsupported",
            "quantized already",
        ),
        (
            "num_hidden_layers",
            json!(1),
            2,
            "model-invalid",
            "no use for `model.layers.1.",
        ),
        ("num_hidden_layers", json!(3), 2, "model-invalid", "is missing"),
        (
            "num_attention_heads",
            json!(0),
            2,
            "model-invalid",
            "`num_attention_heads`",
        ),
        ("hidden_size", json!("wide"), 2, "model-invalid", "`hidden_size`"),
        ("intermediate_size", json!(64), 2, "model-invalid", "has the shape"),
        (
            "tie_word_embeddings",
            json!(true),
            2,
            "model-invalid",
            "ties the embeddings",
        ),
        ("eos_token_id", json!(900), 2, "tokenizer-mismatch", "900"),
        ("eos_token_id", json!(70), 2, "tokenizer-mismatch", "ordinary"),
        (
            "max_position_embeddings",
            json!(48),
            2,
            "usage",
            "`max_position_embeddings` is 48",
        ),
    ];
    for (key, value, status, code, words) in cases {
        let before = edit(&folder, "model/config.json", |config| config[key] = value);
        assert_refused(&folder, &build(&folder, ""), status, code, words);
        folder.write("model/config.json", before);
    }
}

/// The shard of `llama2` that holds a tensor, and where in it.
fn locate(folder: &Folder, tensor: &str) -> (String, Range<usize>) {
    let index: Value = serde_json::from_slice(&folder.read("model/model.safetensors.index.json")).unwrap();
    let file = format!("model/{}", index["weight_map"][tensor].as_str().unwrap());
    let shard = folder.read(&file);
    let data = 8 + usize::from_le_bytes(*shard.first_chunk().unwrap());
    let header: Value = serde_json::from_slice(&shard[8..data]).unwrap();
    let [start, end] = [0, 1].map(|at| data + header[tensor]["data_offsets"][at].as_u64().unwrap() as usize);
    (file, start..end)
}

#[test]
fn a_tied_head_must_equal_the_embedding_to_its_last_row() {
    let folder = with_model("llama2");
    edit(&folder, "model/config.json", |config| {
        config["tie_word_embeddings"] = true.into()
    });
    let [table, head] = ["model.embed_tokens.weight", "lm_head.weight"].map(|name| locate(&folder, name));
    let mut shard = folder.read(&head.0);
    shard[head.1.clone()].copy_from_slice(&folder.read(&table.0)[table.1]);
    let equal = shard.clone();
    shard[head.1.end - 2] ^= 1;
    folder.write(&head.0, shard);
    assert_refused(&folder, &build(&folder, ""), 2, "model-invalid", "ties the embeddings");
    folder.write(&head.0, equal);
    build(&folder, "--no-verify").ok();
}

#[test]
fn a_file_that_is_damaged_or_missing_is_named() {
    const SHARD: &str = "model/model-00002-of-00002.safetensors";
    const POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    let folder = with_model("llama2");
    let shard = folder.read(SHARD);
    let at = shard.windows(5).position(|window| window == b"\"F16\"").unwrap();
    let integers = [&shard[..at], b"\"I16\"", &shard[at + 5..]].concat();
    let larger = String::from_utf8(folder.read("model/tokenizer.json"))
        .unwrap()
        .replace(": 259", ": 999");
    let cases: [(_, Option<&[u8]>, _, _, _); 10] = [
        (SHARD, None, 2, "weights-missing", "00002"),
        (
            SHARD,
            Some(&shard[..shard.len() - 9]),
            2,
            "weights-unreadable",
            "truncated",
        ),
        (SHARD, Some(POINTER), 2, "weights-unreadable", "Git LFS"),
        (SHARD, Some(&integers), 1, "llm-unsupported", "quantized already"),
        ("model/config.json", None, 2, "model-unreadable", "no config.json"),
        ("model/config.json", Some(b"{"), 2, "model-unreadable", "damaged"),
        ("model/tokenizer.json", None, 2, "model-unreadable", "tokenizer.json"),
        ("model/tokenizer.json", Some(POINTER), 2, "model-unreadable", "Git LFS"),
        (
            "model/tokenizer.json",
            Some(larger.as_bytes()),
            2,
            "tokenizer-mismatch",
            "1000 tokens",
        ),
        (
            "model/tokenizer_config.json",
            Some(br#"{"chat_template": "{% if %}"}"#),
            2,
            "chat-template-invalid",
            "fails",
        ),
    ];
    for (file, contents, status, code, words) in cases {
        let before = folder.read(file);
        contents.map_or_else(|| folder.remove(file), |contents| folder.write(file, contents));
        assert_refused(&folder, &build(&folder, ""), status, code, words);
        folder.write(file, before);
    }
}

#[test]
fn what_is_asked_must_be_possible() {
    let folder = with_model("mistral");
    folder.write("gguf/Model.Q4_K_M.GGUF", "GGUF");
    folder.write("empty.txt", "\n");
    let cases = [
        ("gguf --soc SM8650", 2, "weights-unreadable", "truncated"),
        ("empty.txt --soc SM8650", 2, "model-unreadable", "nor a GGUF file"),
        ("nowhere --soc SM8650", 2, "model-unreadable", "not a folder"),
        ("model --soc SM8650 --context 0", 2, "usage", "too short"),
        ("model --soc SM8650 --precision fp16", 2, "usage", "fp16"),
        (
            "model --soc SM8650 --calibration empty.txt",
            2,
            "calibration-invalid",
            "empty.txt",
        ),
    ];
    for (arguments, status, code, words) in cases {
        assert_refused(
            &folder,
            &folder.hexlift(&format!("llm build {arguments} -o bundle --json")),
            status,
            code,
            words,
        );
    }
}
