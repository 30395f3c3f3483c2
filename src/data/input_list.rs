//! The `input_list.txt` of Qualcomm's tools: a line for each sample, with a raw file for each input.

use std::path::{Path, PathBuf};

use hexlift_runtime::TensorSpec;
use hexlift_tensor::{Tensor, map_file};

use super::{Notify, Problem, fit, raw};

/// Qualcomm's tools take the names of outputs on lines that begin with these marks.
pub(super) fn is_sample(line: &str) -> bool {
    !line.starts_with(['#', '%'])
}

/// Whether a line has only entries of a list, even if their files are missing, and so is no sentence.
pub(super) fn names_files(line: &str, list: &Path) -> bool {
    let line = trim_around_assignments(line);
    let is_entry = |entry: &str| {
        entry.contains(":=") || entry.ends_with(".raw") || entry.ends_with(".bin") || locate(entry, list).is_file()
    };
    let file = line.split_once(":=").map_or(&*line, |(_, file)| file);
    line.split_whitespace().all(is_entry) || locate(file, list).is_file()
}

/// `name:=file name:=file`, or the files alone in the order of the inputs.
pub(super) fn read_line(line: &str, list: &Path, specs: &[TensorSpec], notify: Notify) -> Result<Vec<Tensor>, Problem> {
    let line = trim_around_assignments(line);
    // With one input the whole line is its entry, so its path may hold spaces.
    let entries: Vec<&str> = if specs.len() == 1 && line.matches(":=").count() < 2 {
        vec![&line]
    } else {
        line.split_whitespace().collect()
    };
    let named: Option<(Vec<String>, Vec<&str>)> = entries
        .iter()
        .map(|entry| entry.split_once(":=").map(|(name, file)| (name.to_owned(), file)))
        .collect();
    let files = match named {
        _ if entries.len() != specs.len() => {
            let message = format!(
                "it lists {} files, and the model takes {}",
                entries.len(),
                fit::describe(specs)
            );
            return Err(Problem::mismatch(
                message,
                "Write name:=file for each input, with no spaces in the paths.",
            ));
        }
        Some((names, files)) => fit::positions(&names, specs, notify)?
            .into_iter()
            .map(|position| files[position])
            .collect(),
        None => entries,
    };
    files
        .into_iter()
        .zip(specs)
        .map(|(file, spec)| read_raw(file, list, spec, notify))
        .collect()
}

/// Every file that a line could name, whatever the inputs are.
pub(super) fn possible_files(line: &str, list: &Path) -> Vec<PathBuf> {
    let line = trim_around_assignments(line);
    let entries = line.split_whitespace().chain([line.as_str()]);
    let names = entries.flat_map(|entry| [entry].into_iter().chain(entry.split_once(":=").map(|(_, file)| file)));
    names
        .map(|file| locate(file, list))
        .filter(|path| path.is_file())
        .collect()
}

fn trim_around_assignments(line: &str) -> String {
    line.split(":=").map(str::trim).collect::<Vec<_>>().join(":=")
}

/// Qualcomm's tools resolve paths from the current folder; a list is also often moved together with its files.
fn locate(file: &str, list: &Path) -> PathBuf {
    let beside = list.with_file_name(file);
    if beside.exists() { beside } else { file.into() }
}

fn read_raw(file: &str, list: &Path, spec: &TensorSpec, notify: Notify) -> Result<Tensor, Problem> {
    let bytes = map_file(&locate(file, list))
        .map_err(|error| Problem::unreadable(error, "Give paths relative to the list, or absolute ones."))?;
    raw::read(&bytes, file, spec, notify)
}
