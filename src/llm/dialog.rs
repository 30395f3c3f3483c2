//! Genie on the emulator.

use std::{
    ops::ControlFlow,
    path::Path,
    thread::{self, ThreadId},
};

use hexlift_artifact::name_in_bundle;
use hexlift_diag::{Code, Error, Result};
use hexlift_llm::Decoding;
use hexlift_qnn::Query;
use serde_json::{Value, json};

use crate::toolchain::{
    Toolchain,
    worker::{
        Worker,
        protocol::{Answered, Job, Reply},
    },
};

/// A worker that has a bundle loaded.
pub(super) struct EmulatedDialog {
    worker: Worker,
    owner: ThreadId,
}

/// Makes Genie answer a prompt with these tokens, and returns its logits before each.
pub(super) fn forced_logits(
    toolchain: &Toolchain,
    folder: &Path,
    mut config: Value,
    prompt: &[u32],
    forced: &[u32],
    on_token: &mut dyn FnMut(),
) -> Result<Vec<Vec<f32>>> {
    config["dialog"]["sampler"] = json!({"version": 1, "type": "custom", "callback-name": hexlift_qnn::SAMPLER});
    Decoding::remove_lookahead(&mut config);
    let query = Query {
        prompt: prompt.to_vec(),
        max_tokens: forced.len() as u32,
        continues: false,
    };
    let answered = EmulatedDialog::start(toolchain, folder, config, forced)?.ask(&query, &mut |_| {
        on_token();
        ControlFlow::Continue(())
    })?;
    Ok(answered.expect("it was not broken off").logits)
}

impl EmulatedDialog {
    pub fn start(toolchain: &Toolchain, folder: &Path, mut config: Value, forced: &[u32]) -> Result<Self> {
        let sdk = toolchain.sdk()?;
        if !sdk.path.join("libGenie.so").exists() {
            let message = format!("`{}` has no libGenie.so", sdk.path.display());
            return Err(Error::bad_input(
                Code::BackendLibNotLoadable,
                message,
                "Use an SDK that has Genie, with --sdk.",
            ));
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
        let worker = toolchain.start_worker(&Job::Dialog {
            libraries,
            folder: folder.into(),
            config: config.to_string(),
            forced: forced.to_vec(),
        })?;
        Ok(Self {
            worker,
            owner: thread::current().id(),
        })
    }

    /// A worker ends with the thread that started it, so no other can rely on it.
    pub fn is_of_this_thread(&self) -> bool {
        self.owner == thread::current().id()
    }

    /// Returns `None` if `on_token` broke off. Then the dialog has to be dropped.
    pub fn ask(&mut self, query: &Query, on_token: &mut dyn FnMut(u32) -> ControlFlow<()>) -> Result<Option<Answered>> {
        self.worker.send(query);
        loop {
            match self.worker.receive()? {
                Reply::Token(token) if on_token(token).is_break() => return Ok(None),
                Reply::Token(_) => {}
                Reply::Answered(answered) => return Ok(Some(answered)),
                other => return Err(other.unexpected()),
            }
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
