//! Language models, through the real Genie.

mod bad_input;
mod building;
mod bundles;
mod chat;
mod exports;
mod families;
mod gguf;
mod hub;

use serde_json::Value;

use crate::support::Folder;

/// What `tests/llm/record_transformers.py` recorded.
fn in_transformers(family: &str) -> Value {
    serde_json::from_str::<Value>(include_str!("../../llm/transformers.json")).unwrap()[family].take()
}

/// Changes a JSON file, and returns its earlier contents.
fn edit(folder: &Folder, file: &str, change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let before = folder.read(file);
    let mut json = serde_json::from_slice(&before).unwrap();
    change(&mut json);
    folder.write(file, json.to_string());
    before
}

fn contents(folder: &Folder, bundle: &str) -> Vec<(Vec<u8>, String)> {
    folder
        .list(bundle)
        .into_iter()
        .map(|name| (folder.read(&format!("{bundle}/{name}")), name))
        .collect()
}

#[track_caller]
fn assert_above(decibels: &Value, limit: f64) {
    assert!(decibels.as_f64().is_some_and(|db| db > limit), "{decibels} dB");
}
