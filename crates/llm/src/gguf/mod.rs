//! A GGUF file of llama.cpp, read as the Hugging Face folder that it was converted from.

mod config;
mod file;
mod metadata;
mod tensors;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, Result};
use serde_json::{Map, Value};

pub use self::file::gguf_shards;
use self::{config::Architecture, metadata::Metadata};
use crate::{Adapter, Config, Tokenizer, checkpoint::Checkpoint, model::Description};

pub(crate) fn open(path: &Path, adapter: Option<&Adapter>) -> Result<(Description, Checkpoint)> {
    let (mut metadata, mut checkpoint) = file::read(path)?;
    let architecture = Architecture::of(&mut metadata)?;
    let json = config::translate(architecture, &mut metadata, &mut checkpoint)?;
    let config = Config::from_json(json)
        .map_err(|error| error.at(format!("the config.json that `{}` stands for", path.display())))?;
    tensors::translate(architecture, &config, &mut checkpoint)?;
    let (tokenizer, listed_ends) = vocabulary::translate(architecture, &mut metadata)?;
    let tokenizer = match adapter.and_then(Adapter::tokenizer_folder) {
        Some(folder) => Tokenizer::load(folder)?,
        None => tokenizer,
    };
    let mut generation = sampling(&mut metadata)?;
    generation.insert("eos_token_id".into(), listed_ends.into());
    let description = Description::new(config, tokenizer, &[("the GGUF file", &generation)])?;
    Ok((description, checkpoint))
}

/// The sampler's settings, by their keys in `generation_config.json`.
fn sampling(metadata: &mut Metadata) -> Result<Map<String, Value>> {
    let mut generation = Map::new();
    for (own, key) in [
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
    ] {
        if let Some(value) = metadata.take::<Value>(&format!("general.sampling.{own}"))? {
            generation.insert(key.into(), value);
        }
    }
    generation.insert("do_sample".into(), (!generation.is_empty()).into());
    let penalty = metadata.take::<Value>("general.sampling.penalty_repeat")?;
    generation.insert("repetition_penalty".into(), penalty.into());
    Ok(generation)
}

/// The GGUF file that a path means: any file, or the only one in a folder that has no other weights.
pub(crate) fn find(path: &Path) -> Result<Option<PathBuf>> {
    if !path.is_dir() {
        return Ok(path.exists().then(|| path.to_owned()));
    }
    let mut names = Vec::new();
    for entry in fs_err::read_dir(path)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    let ends_in = |name: &str, ending: &str| !name.starts_with('.') && name.to_lowercase().ends_with(ending);
    if names
        .iter()
        .any(|name| ends_in(name, ".safetensors") || ends_in(name, ".onnx"))
    {
        return Ok(None);
    }
    names.retain(|name| ends_in(name, ".gguf") && gguf_shards(name)[0] == *name);
    names.sort();
    match &names[..] {
        [] => Ok(None),
        [only] => Ok(Some(path.join(only))),
        _ => Err(Error::bad_input(
            Code::Usage,
            format!("`{}` has several GGUF files: {}", path.display(), names.join(", ")),
            "Pass one of them.",
        )),
    }
}
