//! A model's tensors, by the names and in the layout of `transformers`, whatever files hold them.

mod adapter;
mod blocks;
mod safetensors;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::PathBuf,
};

use bytes::Bytes;
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, Tensor, TensorType, map_file};
use rayon::prelude::*;

pub(crate) use self::{
    adapter::ADAPTER_CONFIG,
    blocks::{BLOCK_TYPES, BlockType},
};
pub use self::{adapter::Adapter, safetensors::shard_names};
use crate::files::{DOWNLOAD_AGAIN, unreadable};

#[derive(Clone, Copy)]
pub(crate) enum Storage {
    Floats(DType),
    Blocks(&'static BlockType),
}

/// Where a tensor lies, and how its file differs from `transformers`. A row of a vector is one number.
pub(crate) struct Entry {
    file: usize,
    bytes: Range<usize>,
    pub shape: Vec<usize>,
    storage: Storage,
    /// The size of a head, if the rows of its two halves alternate in the file.
    pub interleaved_head: Option<usize>,
    /// What the file has added to each value.
    pub shift: f32,
}

impl Entry {
    pub fn new(file: usize, bytes: Range<usize>, shape: Vec<usize>, storage: Storage) -> Self {
        Self {
            file,
            bytes,
            shape,
            storage,
            interleaved_head: None,
            shift: 0.0,
        }
    }

    fn row_bytes(&self) -> usize {
        self.bytes.len() / self.shape[0]
    }

    /// Where in the file's order a row is.
    fn stored_row(&self, row: usize) -> usize {
        let Some(head) = self.interleaved_head else {
            return row;
        };
        let (within, half) = (row % head, head / 2);
        row - within + 2 * (within % half) + within / half
    }
}

pub(crate) struct Checkpoint {
    files: Vec<PathBuf>,
    pub entries: BTreeMap<String, Entry>,
    adapter: Option<Box<Adapter>>,
}

impl Checkpoint {
    pub fn new(files: Vec<PathBuf>, entries: BTreeMap<String, Entry>) -> Self {
        Self {
            files,
            entries,
            adapter: None,
        }
    }

    /// All files on which the weights depend.
    pub fn files(&self) -> Vec<PathBuf> {
        let of_adapter = self.adapter.iter().flat_map(|adapter| adapter.files());
        self.files.iter().cloned().chain(of_adapter).collect()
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
            if entry.shape != shape {
                return Err(mismatch(format!(
                    "`{name}` has the shape {:?}, not {shape:?}",
                    entry.shape
                )));
            }
            unread.remove(&name);
        }
        match unread.first() {
            Some(name) => Err(mismatch(format!("the architecture has no use for `{name}`"))),
            None => Ok(()),
        }
    }

    /// The bytes of some rows. Each call has a memory map of its own, so that their pages leave memory with them.
    fn row_bytes(&self, entry: &Entry, first: usize, count: usize) -> Result<Bytes> {
        let path = &self.files[entry.file];
        let contents = map_file(path)?;
        let changed = || unreadable(path, "changed during the build", "Run the command again.");
        let stored = contents.get(entry.bytes.clone()).ok_or_else(changed)?;
        let rows = |first: usize, count: usize| &stored[first * entry.row_bytes()..][..count * entry.row_bytes()];
        if entry.interleaved_head.is_none() {
            return Ok(contents.slice_ref(rows(first, count)));
        }
        let in_order = Vec::from_iter((first..first + count).map(|row| rows(entry.stored_row(row), 1)));
        Ok(in_order.concat().into())
    }

    /// Reads `count` rows of a matrix from `first` on, as float32.
    pub fn rows(&self, name: &str, first: usize, count: usize) -> Result<Vec<f32>> {
        let entry = &self.entries[name];
        let width: usize = entry.shape[1..].iter().product();
        let bytes = self.row_bytes(entry, first, count)?;
        let mut values = match entry.storage {
            Storage::Floats(dtype) => Tensor::from_bytes(TensorType::new(dtype, [count * width]), bytes)
                .expect("the rows are whole")
                .to_f32(),
            Storage::Blocks(block_type) => {
                let mut values = vec![0.0; count * width];
                let rows = bytes.par_chunks(entry.row_bytes()).zip(values.par_chunks_mut(width));
                rows.for_each(|(bytes, row)| block_type.unpack(bytes, row));
                values
            }
        };
        if entry.shift != 0.0 {
            values.iter_mut().for_each(|value| *value -= entry.shift);
        }
        if let Some(adapter) = &self.adapter {
            adapter.apply(name, first, count, &mut values)?;
        }
        if values.iter().fold(true, |all, x| all & x.is_finite()) {
            return Ok(values);
        }
        Err(Error::bad_input(
            Code::WeightsUnreadable,
            format!("`{name}` holds NaN or infinity"),
            DOWNLOAD_AGAIN,
        ))
    }

    /// The names of the block types that its tensors have, such as `Q4_0`.
    pub fn block_types(&self) -> BTreeSet<&'static str> {
        let name = |entry: &Entry| match entry.storage {
            Storage::Floats(_) => None,
            Storage::Blocks(block_type) => Some(block_type.name),
        };
        self.entries.values().filter_map(name).collect()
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
        &self.entries[name].shape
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
