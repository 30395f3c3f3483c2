//! GGUF files and adapters, through Genie. The library's own tests compare their logits with llama.cpp's and PEFT's.

use std::{os::unix::fs::symlink, path::Path};

use serde_json::Value;

use super::assert_above;
use crate::support::{Folder, Outcome};

fn with_files() -> Folder {
    let folder = Folder::new();
    for name in ["gguf", "adapters"] {
        let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llm").join(name);
        symlink(files, folder.path(name)).unwrap();
    }
    folder
}

fn build(folder: &Folder, arguments: &str) -> Outcome {
    let flags = "--soc SM8650 --context 64 --calibration-tokens 256 --no-share -o bundle --json";
    folder.hexlift(&format!("llm build {arguments} {flags}"))
}

fn sources(built: &Value) -> Vec<&str> {
    let sources = built["manifest"]["model"]["sources"].as_array().unwrap();
    sources.iter().map(|source| source["file"].as_str().unwrap()).collect()
}

#[test]
fn a_folder_with_one_file_builds_with_its_tokenizer_and_template() {
    let folder = with_files();
    folder.write("download/Model.Q4_0.GGUF", folder.read("gguf/llama.gguf"));
    let coarse = build(&folder, "download --precision w4a16").ok();
    assert_eq!(coarse.codes(), ["warning weights-rounded-again"]);
    let built = build(&folder, "download").ok();
    assert_eq!(built.codes(), ["note weights-rounded-again"]);
    let built = built.json();
    assert_above(&built["verification"]["genie"]["snr_db"], 20.0);
    assert_eq!(sources(&built), ["Model.Q4_0.GGUF"]);
    let chat = folder
        .hexlift("llm chat bundle --prompt Hello --max-tokens 2 --json")
        .ok();
    assert_eq!(chat.codes(), ["note usage"]);
    build(&folder, "gguf").fails(2, "usage");
}

#[test]
fn an_adapter_is_merged_and_recorded() {
    let folder = with_files();
    build(&folder, "gguf/qwen3.gguf --adapter adapters/plain").fails(2, "adapter-mismatch");
    build(&folder, "adapters/plain").fails(2, "model-unreadable");
    assert_eq!(folder.list("."), ["adapters", "gguf"]);
    let built = build(&folder, "gguf/mistral.gguf --adapter adapters/plain").ok().json();
    assert_above(&built["verification"]["genie"]["snr_db"], 20.0);
    assert_eq!(
        sources(&built),
        ["mistral.gguf", "adapter_config.json", "adapter_model.safetensors"]
    );
}
