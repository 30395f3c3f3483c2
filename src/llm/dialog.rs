//! Puts a query to Genie on the emulator.

use std::path::Path;

use hexlift_artifact::name_in_bundle;
use hexlift_diag::{Code, Error, Result};
use serde_json::{Value, json};

use crate::toolchain::{
    Toolchain,
    worker::protocol::{Answered, Job, Query, Reply},
};

pub(super) fn emulate_dialog(
    toolchain: &Toolchain,
    folder: &Path,
    mut config: Value,
    query: Query,
    on_token: &mut dyn FnMut(u32),
) -> Result<Answered> {
    let sdk = toolchain.sdk()?;
    if !sdk.path.join("libGenie.so").exists() {
        let message = format!("`{}` has no libGenie.so", sdk.path.display());
        return Err(Error::bad_input(
            Code::BackendLibNotLoadable,
            message,
            "Use an SDK that has Genie, with --sdk.",
        ));
    }
    if !query.forced.is_empty() {
        config["dialog"]["sampler"] = json!({"version": 1, "type": "custom", "callback-name": hexlift_qnn::SAMPLER});
    }
    // On a device these keep three cores awake. Here they would only spin beside the emulator.
    for (setting, off) in [
        ("backend/QnnHtp/poll", json!(false)),
        ("backend/QnnHtp/cpu-mask", json!("0x0")),
        ("n-threads", json!(0)),
    ] {
        if let Some(value) = config.pointer_mut(&format!("/dialog/engine/{setting}")) {
            *value = off;
        }
    }
    drop_device_folders(&mut config);
    let libraries = std::path::absolute(&sdk.path)?.into();
    let mut worker = toolchain.start_worker(&Job::Dialog {
        libraries,
        folder: folder.into(),
        config: config.to_string(),
        query,
    })?;
    loop {
        match worker.receive()? {
            Reply::Token(token) => on_token(token),
            Reply::Answered(answered) => return Ok(answered),
            other => return Err(other.unexpected()),
        }
    }
}

fn drop_device_folders(json: &mut Value) {
    match json {
        Value::String(path) => *path = name_in_bundle(path).to_owned(),
        Value::Array(items) => items.iter_mut().for_each(drop_device_folders),
        Value::Object(fields) => fields.values_mut().for_each(drop_device_folders),
        _ => {}
    }
}
