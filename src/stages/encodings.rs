//! Says which encodings files are for which partition.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_compiler::Encodings;
use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::Split;

use super::recipe::parse_partition_name;

#[derive(Clone)]
pub(crate) struct EncodingsFile {
    /// The partition that its name says it was saved for.
    partition: Option<usize>,
    pub(super) contents: Arc<Encodings>,
}

/// Takes apart a name such as `out.onnx.model_part2.encodings`, into `out.onnx` and the partition's index.
fn parse_name(path: &Path) -> Option<(PathBuf, usize)> {
    let stem = path.with_extension("");
    let (_, partition) = parse_partition_name(stem.extension()?.to_str()?)?;
    Some((stem.with_extension(""), partition))
}

impl EncodingsFile {
    pub fn load(path: &Path) -> Result<Self> {
        let partition = parse_name(path).map(|(_, partition)| partition);
        Ok(Self {
            partition,
            contents: Arc::new(Encodings::load(path)?),
        })
    }

    /// Whether two files were saved for partitions of one model.
    pub fn are_of_one_model(first: &Path, second: &Path) -> bool {
        parse_name(first)
            .zip(parse_name(second))
            .is_some_and(|((first, _), (second, _))| first == second)
    }
}

/// Each partition's encodings: a file that was saved for it, or its part of one that names the model's tensors.
pub(super) fn by_partition(files: &[EncodingsFile], split: &Split) -> Result<Vec<Option<Encodings>>> {
    let count = split.partition_count();
    let mut assigned = vec![None; count];
    for (position, file) in files.iter().enumerate() {
        let contents = &*file.contents;
        if files.len() == 1 && file.partition.is_none() && !contents.repeats_a_build() {
            return Ok((0..count)
                .map(|partition| part_for(contents, split, partition))
                .collect());
        }
        let by_position = (files.len() == count).then_some(position);
        match file
            .partition
            .or(by_position)
            .and_then(|partition| assigned.get_mut(partition))
        {
            Some(slot @ None) => *slot = Some(contents.clone()),
            _ => {
                let message = format!(
                    "the {} saved encodings file(s) do not fit the model's {count} partition(s)",
                    files.len()
                );
                let fix =
                    "Give --encodings once for each file that the build wrote, and keep its manifest beside them.";
                return Err(Error::bad_input(Code::EncodingsMismatch, message, fix));
            }
        }
    }
    Ok(assigned)
}

fn part_for(encodings: &Encodings, split: &Split, partition: usize) -> Option<Encodings> {
    let tensors = split.tensors(partition);
    let entries = encodings.imported().entries;
    let own = entries
        .iter()
        .filter(|entry| tensors.contains(entry.name.as_str()))
        .count();
    if own == entries.len() {
        Some(encodings.clone())
    } else if own > 0 {
        Some(encodings.restricted_to(|name| tensors.contains(name)))
    } else {
        None
    }
}
