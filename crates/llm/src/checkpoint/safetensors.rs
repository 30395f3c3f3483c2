//! Finds the tensors in safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, map_file};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use super::{Checkpoint, Entry, Storage, mismatch};
use crate::{
    config::already_quantized,
    files::{DOWNLOAD_AGAIN, download_placeholder, read_json, unreadable},
};

const UNSHARDED: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

impl Checkpoint {
    /// Opens the weights of a Hugging Face folder.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::of_safetensors(shards(folder)?)
    }

    pub(super) fn of_safetensors(files: Vec<PathBuf>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for (file, path) in files.iter().enumerate() {
            let contents = map_file(path)?;
            let (header, metadata) = SafeTensors::read_metadata(&contents).map_err(|error| {
                let damaged = format!("truncated or damaged ({error})");
                let (what, fix) = download_placeholder(&contents).unwrap_or((&damaged, DOWNLOAD_AGAIN));
                Error::bad_input(Code::WeightsUnreadable, format!("`{}` is {what}", path.display()), fix)
            })?;
            let data_start = size_of::<u64>() + header;
            for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
                let dtype = match info.dtype {
                    Dtype::BF16 => DType::Bfloat16,
                    Dtype::F16 => DType::Float16,
                    Dtype::F32 => DType::Float32,
                    other => return Err(already_quantized(&format!("`{name}` has type {other}"))),
                };
                let (start, end) = info.data_offsets;
                let bytes = data_start + start..data_start + end;
                let entry = Entry::new(file, bytes, info.shape.clone(), Storage::Floats(dtype));
                if entries.insert(name.clone(), entry).is_some() {
                    return Err(mismatch(format!("two shards hold `{name}`")));
                }
            }
        }
        Ok(Self::new(files, entries))
    }
}

/// The names of the files that hold the weights of a folder's model, whether or not they are there.
pub fn shard_names(folder: &Path) -> Result<Vec<String>> {
    let index = folder.join(INDEX);
    if folder.join(UNSHARDED).exists() || !index.exists() {
        return Ok(vec![UNSHARDED.to_owned()]);
    }
    let listing = read_json(&index)?;
    let name = |shard: &Value| shard.as_str().filter(|name| !name.contains('/')).map(str::to_owned);
    let names = listing
        .get("weight_map")
        .and_then(|map| map.as_object()?.values().map(name).collect::<Option<BTreeSet<_>>>());
    let names = names.filter(|names| !names.is_empty()).map(Vec::from_iter);
    names.ok_or_else(|| unreadable(&index, "has no valid `weight_map`", DOWNLOAD_AGAIN))
}

fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    let locate = |name: String| {
        let path = folder.join(&name);
        if path.exists() {
            return Ok(path);
        }
        if name == UNSHARDED {
            let message = format!("`{}` has neither {UNSHARDED} nor {INDEX}", folder.display());
            let fix = "Download those too. Turn .bin files into safetensors with `save_pretrained` of transformers.";
            return Err(Error::bad_input(Code::WeightsMissing, message, fix));
        }
        let message = format!("the shard `{name}` is not in `{}`", folder.display());
        Err(Error::bad_input(Code::WeightsMissing, message, DOWNLOAD_AGAIN))
    };
    shard_names(folder)?.into_iter().map(locate).collect()
}
