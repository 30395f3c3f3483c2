//! Against files that llama.cpp and PEFT wrote, and what they make of them: see `tests/llm/record_llama_cpp.py`.

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error};
use hexlift_target::Soc;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Architecture, file, open, vocabulary};
use crate::{
    Adapter, Corpus, HiddenStates, Model, PartOptions, Shape, Tokenizer, checkpoint::BLOCK_TYPES, files::read_json,
    logit_snr_db,
};

const MODELS: [&str; 10] = [
    "llama", "blocks", "mistral", "qwen2", "qwen3", "granite", "phi3", "smollm3", "gemma2", "gemma3",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/llm").join(name)
}

fn gguf(name: &str) -> PathBuf {
    fixture(&format!("gguf/{name}.gguf"))
}

fn recorded<T: serde::de::DeserializeOwned>(file: &str, pointer: &str) -> T {
    let mut json = Value::from(read_json(&fixture(file)).unwrap());
    serde_json::from_value(json.pointer_mut(pointer).unwrap().take()).unwrap()
}

fn in_llama_cpp<T: serde::de::DeserializeOwned>(pointer: &str) -> T {
    recorded("gguf/llama_cpp.json", pointer)
}

/// The float model's logits after a prompt, against every eighth of the reference's.
fn snr_db(model: &Model, prompt: Vec<u32>, expected: &[f32]) -> f64 {
    let last = prompt.len() - 1;
    let window = [prompt, vec![0]].concat();
    let corpus = Corpus {
        calibration: vec![window.clone()],
        evaluation: vec![window],
    };
    let options = PartOptions {
        soc: Soc::find("SM8650").unwrap(),
        bits: 8,
        block_size: None,
        shapes: &[Shape { tokens: 1, context: 32 }],
        corpus: &corpus,
    };
    let mut states = HiddenStates::of(&corpus);
    for cut in model.blocks(8) {
        states = model.make_part(&cut, &options, states, &|_| {}).unwrap().states;
    }
    let logits = states.score.unwrap().first_logits.swap_remove(last).float;
    logit_snr_db(&Vec::from_iter(logits.into_iter().step_by(8)), expected)
}

#[test]
fn each_architecture_and_block_type_gives_the_logits_of_llama_cpp() {
    let split = ("split-00002-of-00002", "qwen3");
    for (file, name) in MODELS.map(|name| (name, name)).into_iter().chain([split]) {
        let model = Model::open(&gguf(file)).unwrap();
        let expected: Vec<f32> = in_llama_cpp(&format!("/{name}/logits"));
        let snr_db = snr_db(&model, in_llama_cpp(&format!("/{name}/prompt")), &expected);
        // llama.cpp looks GELU up in a table of half precision.
        let limit = if name.starts_with("gemma") { 55.0 } else { 80.0 };
        assert!(snr_db > limit, "{file}: {snr_db} dB");
    }
}

#[test]
fn the_files_have_every_block_type() {
    let mut found = Vec::new();
    for name in ["blocks", "llama", "qwen3"] {
        let (_, checkpoint) = file::read(&gguf(name)).unwrap();
        found.extend(checkpoint.block_types());
    }
    for block_type in &BLOCK_TYPES {
        assert!(found.contains(&block_type.name), "{}", block_type.name);
    }
}

fn assert_splits_as_recorded(tokenizer: &Tokenizer, pointer: &str) {
    let texts: Vec<String> = in_llama_cpp("/texts");
    let tokens = Vec::from_iter(texts.iter().map(|text| tokenizer.encode(text).unwrap()));
    assert_eq!(tokens, in_llama_cpp::<Vec<Vec<u32>>>(pointer), "{pointer}");
    for (text, tokens) in texts.iter().zip(&tokens).take(4) {
        assert_eq!(&tokenizer.decode(tokens).unwrap(), text);
    }
}

#[test]
fn sentence_piece_splits_as_in_llama_cpp() {
    for name in ["llama", "phi3", "gemma3"] {
        let model = Model::open(&gguf(name)).unwrap();
        assert_splits_as_recorded(&model.tokenizer, &format!("/{name}/tokens"));
        // The template's `<|end|>` comes first, before `</s>` and `<|endoftext|>`.
        assert_eq!(
            (model.tokenizer.start_token(), model.end_tokens),
            (Some(1), vec![4, 2, 5])
        );
    }
}

#[test]
fn each_pre_tokenizer_splits_as_in_llama_cpp_and_no_other_is_guessed() {
    let with = |name: &str| {
        let (mut metadata, _) = file::read(&gguf("bpe")).unwrap();
        metadata.values["tokenizer.ggml.pre"] = name.into();
        vocabulary::translate(Architecture::of(&mut metadata).unwrap(), &mut metadata)
    };
    for name in [
        "gpt-2",
        "smollm",
        "refact",
        "llama-bpe",
        "smaug-bpe",
        "dbrx",
        "qwen2",
        "tekken",
        "gpt-4o",
    ] {
        assert_splits_as_recorded(&with(name).unwrap().0, &format!("/{name} tokens"));
    }
    let error = with("deepseek-llm").err().unwrap();
    assert!(error.code() == Code::LlmUnsupported && error.to_string().contains("`deepseek-llm`"));
}

fn open_bytes(bytes: &[u8]) -> Result<(), Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs_err::write(file.path(), bytes).unwrap();
    Model::open(file.path())?;
    let (_, checkpoint) = open(file.path(), None)?;
    checkpoint
        .entries
        .keys()
        .try_for_each(|name| checkpoint.floats(name).map(drop))
}

fn end_of(text: &str, bytes: &[u8]) -> usize {
    let start = bytes.windows(text.len()).position(|window| window == text.as_bytes());
    start.unwrap() + text.len()
}

#[test]
fn what_is_wrong_with_a_file_is_named() {
    let whole = fs_err::read(gguf("llama")).unwrap();
    let with = |after: &str, skipped: usize, new: &[u8]| {
        let mut bytes = whole.clone();
        bytes[end_of(after, &whole) + skipped..][..new.len()].copy_from_slice(new);
        bytes
    };
    // A tensor's type follows its name, its rank and its two sizes.
    let cases = [
        (whole[..whole.len() - 40].to_vec(), "is truncated"),
        (whole[..2000].to_vec(), "is truncated"),
        (whole[..4].to_vec(), "is truncated"),
        (Vec::new(), "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        (with("GGUF", 0, &[2]), "version 2"),
        (
            with("attn_q.weight", 20, &[39]),
            "`blk.0.attn_q.weight` in the block type MXFP4",
        ),
        (with("attn_q.weight", 20, &[200]), "unknown block type"),
        (with("general.architecture", 12, b"mamba"), "the architecture `mamba`"),
        (with("llama.rope.freq_", 0, b"vase"), "`llama.rope.freq_vase` = 100"),
        (with("llama.rope.freq_base", 4, &f32::NAN.to_le_bytes()), "NaN"),
        (
            with("llama.rope.dimension_count", 4, &[16]),
            "`llama.rope.dimension_count` = 16",
        ),
        (with("llama.block_count", 4, &[2]), "is missing"),
        (with("tokenizer.ggml.bos_token_id", 6, &[1]), "no such token"),
    ];
    for (bytes, words) in cases {
        let error = open_bytes(&bytes).unwrap_err().to_string();
        assert!(error.contains(words), "{words}: {error}");
    }
}

#[test]
fn a_changed_header_gives_a_model_or_an_error() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut refused = 0;
    for name in ["llama", "phi3", "gemma2"] {
        let whole = fs_err::read(gguf(name)).unwrap();
        // The vocabulary lies between these two, and would take most of the changes.
        let settings = 0..end_of("tokenizer.ggml.tokens", &whole) + 100;
        let tensors = end_of("tokenizer.ggml.bos_token_id", &whole)..end_of("ffn_up.weight", &whole) + 32;
        for round in 0..100 {
            let mut bytes = whole.clone();
            let at = random.random_range([&settings, &tensors][round % 2].clone());
            bytes[at] = [0, 1, 0x7f, 0xff, bytes[at] ^ 1, random.random()][random.random_range(0..6)];
            if let Err(error) = open_bytes(&bytes) {
                assert_ne!(error.code(), Code::InternalError, "{name}, byte {at}");
                refused += 1;
            }
        }
    }
    assert!((100..300).contains(&refused), "{refused}");
}

fn adapted(model: &str, adapter: &Path) -> Result<Model, Error> {
    Model::open_with(&gguf(model), Some(Adapter::open(adapter)?))
}

#[test]
fn a_merged_adapter_gives_the_logits_of_peft() {
    for name in ["plain", "dora", "varied"] {
        let model = adapted("mistral", &fixture(&format!("adapters/{name}"))).unwrap();
        let expected: Vec<f32> = recorded("adapters/peft.json", &format!("/{name}"));
        let snr_db = snr_db(&model, in_llama_cpp("/mistral/prompt"), &expected);
        assert!(snr_db > 80.0, "{name}: {snr_db} dB");
    }
}

#[test]
fn an_adapter_for_another_model_or_with_an_unread_setting_is_refused() {
    let (mismatch, unsupported) = (Code::AdapterMismatch, Code::LlmUnsupported);
    let cases = [
        ("qwen3", "plain", json!({}), mismatch, "has the shape"),
        (
            "smollm3",
            "plain",
            json!({}),
            mismatch,
            "lacks the factors for `model.layers.1.",
        ),
        ("phi3", "plain", json!({}), mismatch, "no place for"),
        ("qwen2", "varied", json!({}), unsupported, "one matrix"),
        ("mistral", "plain", json!({"r": 4}), mismatch, "has the shape"),
        ("mistral", "plain", json!({"use_dora": true}), mismatch, "magnitudes"),
        ("mistral", "dora", json!({"use_dora": false}), mismatch, "no place for"),
        ("mistral", "plain", json!({"peft_type": "IA3"}), unsupported, "IA3"),
        (
            "mistral",
            "plain",
            json!({"init_lora_weights": "pissa"}),
            unsupported,
            "pissa",
        ),
        (
            "mistral",
            "plain",
            json!({"fan_in_fan_out": true}),
            unsupported,
            "`fan_in_fan_out`",
        ),
        (
            "mistral",
            "plain",
            json!({"alora_invocation_tokens": [5]}),
            unsupported,
            "`alora_",
        ),
    ];
    for (model, adapter, changes, code, words) in cases {
        let (original, copy) = (fixture(&format!("adapters/{adapter}")), tempfile::tempdir().unwrap());
        let [settings, weights] = ["adapter_config.json", "adapter_model.safetensors"];
        let mut json = read_json(&original.join(settings)).unwrap();
        json.extend(changes.as_object().unwrap().clone());
        fs_err::write(copy.path().join(settings), Value::from(json).to_string()).unwrap();
        fs_err::copy(original.join(weights), copy.path().join(weights)).unwrap();
        let error = adapted(model, copy.path()).err().unwrap();
        assert!(
            error.code() == code && error.to_string().contains(words),
            "{words}: {error}"
        );
    }
}
