//! The container: its metadata, and where each tensor lies in it.

use std::{
    collections::BTreeMap,
    io::{Cursor, ErrorKind},
    path::{Path, PathBuf},
};

use gguf_rs_lib::{GGUFError, reader::GGUFFileReader, tensor::TensorInfo};
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, map_file};

use super::Metadata;
use crate::{
    checkpoint::{BLOCK_TYPES, Checkpoint, Entry, Storage},
    files::{DOWNLOAD_AGAIN, download_placeholder, unreadable},
};

/// The names of all files of a model, given any of them. A split one has names as in `NAME-00001-of-00003.gguf`.
pub fn gguf_shards(name: &str) -> Vec<String> {
    let split = || {
        let (stem, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = stem.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse::<u16>().ok().filter(|&n| digits.len() == 5 && n > 0);
        let count = parse(number).and(parse(count))?;
        Some(Vec::from_iter(
            (1..=count).map(|n| format!("{stem}-{n:05}-of-{count:05}.gguf")),
        ))
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}

/// The tensors keep the file's names.
pub(super) fn read(path: &Path) -> Result<(Metadata, Checkpoint)> {
    let files: Vec<PathBuf> = match path.file_name().and_then(|name| name.to_str()) {
        Some(name) => Vec::from_iter(gguf_shards(name).iter().map(|shard| path.with_file_name(shard))),
        None => vec![path.to_owned()],
    };
    let mut entries = BTreeMap::new();
    let mut first = None;
    for (file, path) in files.iter().enumerate() {
        if !path.exists() {
            let message = format!("`{}` is missing, which holds a part of the model", path.display());
            return Err(Error::bad_input(Code::WeightsMissing, message, DOWNLOAD_AGAIN));
        }
        let contents = map_file(path)?;
        let reader = GGUFFileReader::new(Cursor::new(&*contents)).map_err(|error| failure(path, &contents, &error))?;
        for tensor in reader.tensor_infos() {
            let entry = locate(path, file, reader.tensor_data_offset(), tensor)?;
            if entries.insert(tensor.name().to_owned(), entry).is_some() {
                let why = format!("holds `{}`, as another part of the model does", tensor.name());
                return Err(unreadable(path, &why, DOWNLOAD_AGAIN));
            }
        }
        first.get_or_insert_with(|| Metadata::new(path, reader.metadata()));
    }
    let mut metadata = first.expect("there is a file");
    if let Some(count) = metadata
        .take::<usize>("split.count")?
        .filter(|&count| count > files.len())
    {
        let why = format!("is one of {count} files of a model");
        let fix = "Put them in one folder, with their names as in NAME-00001-of-00003.gguf.";
        return Err(unreadable(path, &why, fix));
    }
    Ok((metadata, Checkpoint::new(files, entries)))
}

fn other_types() -> String {
    let names = Vec::from_iter(BLOCK_TYPES.iter().map(|block_type| block_type.name));
    format!("Use a file whose tensors are F32, F16, BF16, {}.", names.join(", "))
}

fn failure(path: &Path, contents: &[u8], error: &GGUFError) -> Error {
    if !contents.starts_with(b"GGUF") {
        let neither = (
            "not a folder, nor a GGUF file",
            "Pass a GGUF file, or the model's folder with config.json, tokenizer.json and the safetensors files.",
        );
        let (what, fix) = download_placeholder(contents).unwrap_or(neither);
        return unreadable(path, &format!("is {what}"), fix);
    }
    let bad = |what: &str, fix: String| {
        Error::bad_input(Code::WeightsUnreadable, format!("`{}` {what}", path.display()), fix)
    };
    match error {
        GGUFError::UnsupportedVersion(version) => bad(
            &format!("has version {version} of GGUF, and hexlift reads version 3, little-endian"),
            "Write it anew with `llama-quantize OLD NEW COPY`.".into(),
        ),
        GGUFError::UnexpectedEof => bad("is truncated", DOWNLOAD_AGAIN.into()),
        GGUFError::Io(error) if error.kind() == ErrorKind::UnexpectedEof => bad("is truncated", DOWNLOAD_AGAIN.into()),
        // The reader has one kind of error for a block type that it has never heard of, and for damage.
        other => bad(
            &format!("is damaged, or has an unknown block type ({other})"),
            format!("{DOWNLOAD_AGAIN} {}", other_types()),
        ),
    }
}

/// The reader has checked that the tensor's bytes lie within the file.
fn locate(path: &Path, file: usize, data_start: u64, tensor: &TensorInfo) -> Result<Entry> {
    let (name, type_name) = (tensor.name(), tensor.tensor_type().name());
    let storage = match type_name {
        "F32" => Storage::Floats(DType::Float32),
        "F16" => Storage::Floats(DType::Float16),
        "BF16" => Storage::Floats(DType::Bfloat16),
        _ => Storage::Blocks(
            BLOCK_TYPES
                .iter()
                .find(|known| known.name == type_name)
                .ok_or_else(|| {
                    let message = format!(
                        "`{}` holds `{name}` in the block type {type_name}, which hexlift does not read",
                        path.display()
                    );
                    Error::refused(Code::LlmUnsupported, message, other_types())
                })?,
        ),
    };
    // GGUF lists the innermost axis first.
    let shape = Vec::from_iter(tensor.shape().dims().iter().rev().map(|&size| size as usize));
    let is_whole = match (storage, &shape[..]) {
        (Storage::Floats(_), [_, ..]) => true,
        (Storage::Blocks(block_type), [_, .., width]) => width.is_multiple_of(block_type.size),
        _ => false,
    };
    if !is_whole || shape.contains(&0) {
        let why = format!("is damaged: `{name}` cannot have the shape {shape:?} in {type_name}");
        return Err(unreadable(path, &why, DOWNLOAD_AGAIN));
    }
    let start = (data_start + tensor.data_offset()) as usize;
    Ok(Entry::new(
        file,
        start..start + tensor.expected_data_size() as usize,
        shape,
        storage,
    ))
}
