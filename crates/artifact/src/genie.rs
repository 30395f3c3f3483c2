//! Genie bundles: a JSON configuration, and the context binaries that it names.

use hexlift_diag::{Code, Error, Finding, Result};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Blob, BundleManifest, Content, Context, Item, tree::Entry};

const BINARIES: &str = "ctx-bins";
/// Configurations take a few kilobytes. Tokenizers, which are JSON too, take megabytes.
const MAX_BYTES: usize = 1 << 20;

/// What a Genie configuration says of its model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GenieConfig {
    /// The name of the configuration's file.
    pub config: String,
    /// The context binaries, as it names them.
    pub binaries: Vec<String>,
    /// The tokenizer's file.
    pub tokenizer: Option<String>,
    /// The context length in tokens.
    pub context_size: Option<u64>,
    /// The size of the vocabulary.
    pub vocabulary: Option<u64>,
    /// The size of one head of the KV cache: Genie's `kv-dim`.
    pub head_size: Option<u64>,
    /// The BOS token that Genie puts before every prompt.
    pub start_token: Option<u32>,
    /// The EOS tokens, which end an answer.
    pub end_tokens: Vec<u64>,
    /// Its `positional-encoding`, also where the file has the older form of that.
    pub positions: Value,
    /// Its `embedding`, which is null unless Genie looks that up.
    pub embedding: Value,
    /// Its `cache-groups`, which are empty unless the layers have caches of several kinds.
    pub cache_groups: Vec<Value>,
    /// The size of the buffer that all binaries spill into, if they share one.
    pub spill_fill_bytes: Option<u64>,
    /// How many models it names. The other fields are those of the first.
    pub models: usize,
    /// The verdict in the manifest beside it, if hexlift built and verified the bundle.
    #[serde(skip)]
    pub verified: Option<bool>,
    /// The whole file.
    #[serde(skip)]
    pub json: Value,
}

impl GenieConfig {
    /// Where the tokenizer lies in the bundle, even if it is named by its path on a device.
    pub fn tokenizer_name(&self) -> &str {
        name_in_bundle(self.tokenizer.as_deref().unwrap_or("tokenizer.json"))
    }
}

/// Configurations are often written with the absolute paths that the files will have on a device. This drops such folders.
pub fn name_in_bundle(path: &str) -> &str {
    if path.starts_with('/') {
        path.rsplit('/').next().unwrap_or(path)
    } else {
        path
    }
}

/// Returns `None` for JSON that is not a Genie configuration.
pub(crate) fn read(entry: Entry, blob: &Blob) -> Result<Option<Item>> {
    if blob.len() > MAX_BYTES || memchr::memmem::find(blob, format!("\"{BINARIES}\"").as_bytes()).is_none() {
        return Ok(None);
    }
    let invalid = |why: String| {
        let message = format!("`{}` is not a valid Genie configuration: {why}", blob.path().display());
        Error::bad_input(Code::GenieConfigInvalid, message, "Mend it, or copy it again.")
    };
    let json: Value = serde_json::from_slice(blob.strip_prefix("\u{feff}".as_bytes()).unwrap_or(blob))
        .map_err(|error| invalid(error.to_string()))?;
    let lists = values_of(BINARIES, &json)
        .into_iter()
        .map(|list| serde_json::from_value::<Vec<String>>(list.clone()));
    let binaries = lists
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| invalid(format!("`{BINARIES}`: {error}")))?;
    let setting = |section: &str, key: &str| {
        values_of(section, &json)
            .into_iter()
            .find_map(|section| section.get(key))
    };
    let config = GenieConfig {
        config: entry
            .name
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        binaries: binaries.concat(),
        tokenizer: setting("tokenizer", "path").and_then(Value::as_str).map(str::to_owned),
        context_size: setting("context", "size").and_then(Value::as_u64),
        vocabulary: setting("context", "n-vocab").and_then(Value::as_u64),
        head_size: setting("QnnHtp", "kv-dim").and_then(Value::as_u64),
        start_token: setting("context", "bos-token").and_then(|token| token.as_u64()?.try_into().ok()),
        end_tokens: match setting("context", "eos-token") {
            Some(Value::Array(tokens)) => tokens.iter().filter_map(Value::as_u64).collect(),
            single => single.and_then(Value::as_u64).into_iter().collect(),
        },
        positions: setting("model", "positional-encoding").cloned().unwrap_or_else(
            || json!({"rope-dim": setting("QnnHtp", "pos-id-dim"), "rope-theta": setting("QnnHtp", "rope-theta")}),
        ),
        embedding: setting("dialog", "embedding").cloned().unwrap_or_default(),
        cache_groups: setting("engine", "cache-groups")
            .and_then(Value::as_array)
            .cloned()
            .unwrap_or_default(),
        spill_fill_bytes: setting("QnnHtp", "spill-fill-bufsize")
            .and_then(Value::as_u64)
            .filter(|&bytes| bytes > 0),
        models: binaries.len(),
        verified: verdict_beside(entry),
        json: json.clone(),
    };
    if config.binaries.is_empty() {
        return Err(invalid(format!("`{BINARIES}` is empty")));
    }

    let mut item = Item::new(blob, Content::GenieBundle(config.clone().into()));
    for name in &config.binaries {
        let binary = open_part(entry, name, &mut item.findings)?;
        item.bytes += binary.len() as u64;
        item.contexts.push(Context::new(binary));
    }
    Ok(Some(item))
}

/// This reaches into archives too. A manifest that cannot be read is reported by the checks that need all of it.
fn verdict_beside(config: Entry) -> Option<bool> {
    let manifest = config.open_beside(BundleManifest::FILE_NAME).ok()?;
    BundleManifest::parse(&manifest, manifest.path()).ok()?.verified
}

fn open_part(config: Entry, location: &str, findings: &mut Vec<Finding>) -> Result<Blob> {
    config.open_beside(location).or_else(|error| {
        let name = Some(name_in_bundle(location)).filter(|&name| name != location);
        let part = name.and_then(|name| config.open_beside(name).ok()).ok_or(error)?;
        let message = format!("`{}` was read in place of `{location}`", part.path().display());
        let fix = "Put the bundle at that path on the device, or name its files without a folder.";
        findings.push(Finding::note(Code::PathOutsideFolder, message, fix));
        Ok(part)
    })
}

/// The values of a key at any depth. A dialog can have several engines, and an embedding has no dialog.
fn values_of<'a>(key: &str, json: &'a Value) -> Vec<&'a Value> {
    match json {
        Value::Array(items) => items.iter().flat_map(|item| values_of(key, item)).collect(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| {
                if name == key {
                    vec![value]
                } else {
                    values_of(key, value)
                }
            })
            .collect(),
        _ => Vec::new(),
    }
}
