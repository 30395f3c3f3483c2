//! The files that tell Genie how to run a bundle.

use hexlift_diag::Result;
use hexlift_target::Soc;
use hexlift_tensor::Encoding;
use serde_json::{Value, json};

use crate::{Config, Decoding, Model, text::TOKENIZER};

/// The name of a bundle's main file.
pub const GENIE_CONFIG: &str = "genie_config.json";
/// The name of the table in which Genie looks up the embedding.
pub const EMBEDDING_TABLE: &str = "embedding.lut";
const HTP_CONFIG: &str = "htp_backend_ext_config.json";

/// What Genie has to be told of a bundle's binaries.
pub struct BundleLayout {
    /// The longest context.
    pub context: usize,
    /// The names of the parts' files.
    pub binaries: Vec<String>,
    /// Whether the graphs of a part share their weights.
    pub shares_weights: bool,
    /// The encoding of the embedding table, if there is one.
    pub table: Option<Encoding>,
    /// The size of one buffer for all parts to spill into. With 0 each has its own.
    pub spill_fill_bytes: u64,
}

impl BundleLayout {
    /// The size of one buffer for parts that spill this much each, or 0 for a buffer for each.
    ///
    /// The emulator refuses a shared buffer, and Qualcomm's AI Hub asks for none. So there is one only where it saves
    /// much, in a bundle that the emulator cannot load anyway.
    pub fn shared_spill_fill(spills: &[u64], shares_weights: bool) -> u64 {
        const LEAST_SAVING: u64 = 100_000_000;
        let largest = spills.iter().copied().max().unwrap_or(0);
        let saving = spills.iter().sum::<u64>() - largest;
        if shares_weights && saving >= LEAST_SAVING {
            largest
        } else {
            0
        }
    }
}

/// The value of Genie's `embedding` setting.
pub fn embedding_setting(config: &Config, encoding: Encoding) -> Value {
    json!({
        "version": 1,
        "type": "lut",
        "lut-path": EMBEDDING_TABLE,
        "size": config.hidden,
        "datatype": "ufixed16",
        "quant-param": {"scale": encoding.scale, "offset": -encoding.zero_point},
    })
}

/// The names and contents of all of a bundle's files but the binaries, the table and the manifest.
pub fn settings_files(
    model: &Model,
    soc: &Soc,
    layout: &BundleLayout,
    decoding: &Decoding,
) -> Result<Vec<(&'static str, String)>> {
    let config = &model.config;
    let bos_token = model.tokenizer.token_to_prepend()?.map_or(-1, i64::from);
    let htp = json!({
        "version": 1,
        "use-mmap": true,
        "spill-fill-bufsize": layout.spill_fill_bytes,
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
            "binary": {"version": 1, "ctx-bins": layout.binaries},
            "positional-encoding": config.positional_encoding(),
        },
    });
    let mut dialog = json!({"dialog": {
        "version": 1,
        "type": "basic",
        "context": {
            "version": 1,
            "size": layout.context,
            "n-vocab": config.vocabulary,
            "bos-token": bos_token,
            "eos-token": model.end_tokens,
        },
        "sampler": {"version": 1, "seed": 42},
        "tokenizer": {"version": 1, "path": TOKENIZER},
        "engine": engine,
    }});
    if let Some(encoding) = layout.table {
        dialog["dialog"]["embedding"] = embedding_setting(config, encoding);
    }
    model.decoding.apply(&mut dialog);
    decoding.apply(&mut dialog);
    let extensions = json!({
        "devices": [{
            "soc_model": soc.model,
            "dsp_arch": format!("v{}", soc.htp_arch),
            "cores": [{"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}],
        }],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": layout.shares_weights},
    });
    let configs = [(GENIE_CONFIG, dialog), (HTP_CONFIG, extensions)].map(|(name, json)| (name, format!("{json:#}\n")));
    Ok(configs.into_iter().chain(model.tokenizer.files()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_share_the_largest_spill_fill_buffer_only_where_that_saves_much() {
        let shared = |megabytes: [u64; 3], shares_weights| {
            BundleLayout::shared_spill_fill(&megabytes.map(|size| size * 1_000_000), shares_weights) / 1_000_000
        };
        assert_eq!(shared([60, 300, 50], true), 300);
        assert_eq!(shared([60, 300, 0], true), 0);
        assert_eq!(shared([60, 300, 50], false), 0);
    }
}
