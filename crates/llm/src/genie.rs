//! The files that tell Genie how to run a bundle.

use hexlift_diag::Result;
use hexlift_target::Soc;
use serde_json::json;

use crate::{Model, text::TOKENIZER};

/// The name of a bundle's main file.
pub const GENIE_CONFIG: &str = "genie_config.json";
const HTP_CONFIG: &str = "htp_backend_ext_config.json";

/// The names and contents of all of a bundle's files but the binaries and the manifest.
pub fn settings_files(
    model: &Model,
    soc: &Soc,
    context: usize,
    binaries: &[String],
    shares_weights: bool,
) -> Result<Vec<(&'static str, String)>> {
    let config = &model.config;
    let bos_token = model.tokenizer.token_to_prepend()?.map_or(-1, i64::from);
    let htp = json!({
        "version": 1,
        "use-mmap": true,
        "spill-fill-bufsize": 0,
        "mmap-budget": 0,
        "poll": true,
        "cpu-mask": "0xe0",
        "kv-dim": config.head_size,
        "allow-async-init": false,
    });
    let engine = json!({
        "version": 1,
        "n-threads": 3,
        "backend": {"version": 1, "type": "QnnHtp", "QnnHtp": htp, "extensions": HTP_CONFIG},
        "model": {
            "version": 1,
            "type": "binary",
            "binary": {"version": 1, "ctx-bins": binaries},
            "positional-encoding": config.positional_encoding(),
        },
    });
    let dialog = json!({"dialog": {
        "version": 1,
        "type": "basic",
        "context": {
            "version": 1,
            "size": context,
            "n-vocab": config.vocabulary,
            "bos-token": bos_token,
            "eos-token": model.end_tokens,
        },
        // `greedy` alone does not make Genie decode greedily.
        "sampler": {"version": 1, "seed": 42, "temp": 0.0, "top-k": 1, "top-p": 1.0, "greedy": true},
        "tokenizer": {"version": 1, "path": TOKENIZER},
        "engine": engine,
    }});
    let extensions = json!({
        "devices": [{
            "soc_model": soc.model,
            "dsp_arch": format!("v{}", soc.htp_arch),
            "cores": [{"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}],
        }],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": shares_weights},
    });
    let configs = [(GENIE_CONFIG, dialog), (HTP_CONFIG, extensions)].map(|(name, json)| (name, format!("{json:#}\n")));
    Ok(configs.into_iter().chain(model.tokenizer.files()).collect())
}
