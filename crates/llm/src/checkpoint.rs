//! The safetensors files of a model.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, Tensor, TensorType, map_file};
use safetensors::{Dtype, SafeTensors};

use crate::{
    config::already_quantized,
    files::{DOWNLOAD_AGAIN, download_placeholder, read_json, unreadable},
};

struct Entry {
    file: usize,
    bytes: Range<usize>,
    ty: TensorType,
}

pub(crate) struct Checkpoint {
    pub files: Vec<PathBuf>,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let files = shards(folder)?;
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
                let entry = Entry {
                    file,
                    bytes,
                    ty: TensorType::new(dtype, info.shape.clone()),
                };
                if entries.insert(name.clone(), entry).is_some() {
                    return Err(mismatch(format!("two shards hold `{name}`")));
                }
            }
        }
        Ok(Self { files, entries })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Fails unless the checkpoint has exactly these tensors, with these shapes.
    pub fn check(&self, expected: impl Iterator<Item = (String, Vec<usize>)>) -> Result<()> {
        // Old checkpoints carry RoPE's inverse frequencies, which follow from the config.
        let mut unread: BTreeSet<_> = self
            .entries
            .keys()
            .filter(|name| !name.ends_with(".inv_freq"))
            .collect();
        for (name, shape) in expected {
            let entry = self
                .entries
                .get(&name)
                .ok_or_else(|| mismatch(format!("`{name}` is missing")))?;
            if entry.ty.shape != shape {
                return Err(mismatch(format!(
                    "`{name}` has the shape {:?}, not {shape:?}",
                    entry.ty.shape
                )));
            }
            unread.remove(&name);
        }
        match unread.first() {
            Some(name) => Err(mismatch(format!("the architecture has no use for `{name}`"))),
            None => Ok(()),
        }
    }

    /// Each tensor has a memory map of its own, so that its pages leave memory with it.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let Entry { file, bytes, ty } = &self.entries[name];
        let contents = map_file(&self.files[*file])?;
        let tensor = contents
            .get(bytes.clone())
            .and_then(|data| Tensor::from_bytes(ty.clone(), contents.slice_ref(data)));
        tensor.ok_or_else(|| unreadable(&self.files[*file], "changed during the build", "Run the command again."))
    }

    /// Reads `count` rows of a matrix from `first` on, as float32.
    pub fn rows(&self, name: &str, first: usize, count: usize) -> Result<Vec<f32>> {
        let values = self.tensor(name)?.slice(0, first, 1, count).to_f32();
        if values.iter().fold(true, |all, x| all & x.is_finite()) {
            return Ok(values);
        }
        Err(Error::bad_input(
            Code::WeightsUnreadable,
            format!("`{name}` holds NaN or infinity"),
            DOWNLOAD_AGAIN,
        ))
    }

    /// Whether two matrices of one shape hold the same numbers. Only a few rows are in memory at a time.
    pub fn are_equal(&self, name: &str, other: &str) -> Result<bool> {
        const ROWS: usize = 256;
        let height = self.shape(name)[0];
        for first in (0..height).step_by(ROWS) {
            let count = ROWS.min(height - first);
            if self.rows(name, first, count)? != self.rows(other, first, count)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        self.rows(name, 0, self.shape(name)[0])
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        &self.entries[name].ty.shape
    }
}

pub(crate) fn mismatch(why: String) -> Error {
    let fix = "Take config.json and every shard from the same release of one model.";
    Error::bad_input(
        Code::ModelInvalid,
        format!("the weights do not match config.json: {why}"),
        fix,
    )
}

fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    let unsharded = folder.join("model.safetensors");
    if unsharded.exists() {
        return Ok(vec![unsharded]);
    }
    let index = folder.join("model.safetensors.index.json");
    if !index.exists() {
        let message = format!(
            "`{}` has neither model.safetensors nor model.safetensors.index.json",
            folder.display()
        );
        let fix = "Download those too. Turn .bin files into safetensors with `save_pretrained` of transformers.";
        return Err(Error::bad_input(Code::WeightsMissing, message, fix));
    }
    let listing = read_json(&index)?;
    let names = listing
        .get("weight_map")
        .and_then(|map| map.as_object()?.values().map(|shard| shard.as_str()).collect());
    let names: BTreeSet<&str> = names.ok_or_else(|| unreadable(&index, "has no valid `weight_map`", DOWNLOAD_AGAIN))?;
    let locate = |name: &str| {
        let path = folder.join(name);
        if name.contains('/') || !path.exists() {
            let message = format!("the shard `{name}` is not in `{}`", folder.display());
            return Err(Error::bad_input(Code::WeightsMissing, message, DOWNLOAD_AGAIN));
        }
        Ok(path)
    };
    names.into_iter().map(locate).collect()
}
