//! Finds the files and the lines that some data consists of.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use hexlift_diag::Result;
use hexlift_tensor::map_file;

use super::{NamedTensors, Problem, input_list};
use crate::event::{Event, Events};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npz,
    Npy,
    Image,
    Wav,
    /// An input list, or text.
    Lines,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
            "npz" => Self::Npz,
            "npy" => Self::Npy,
            "png" | "jpg" | "jpeg" | "jpe" | "jfif" | "webp" | "bmp" | "tif" | "tiff" => Self::Image,
            "wav" | "wave" => Self::Wav,
            "txt" => Self::Lines,
            _ => return None,
        })
    }
}

/// Where a sample is, or a stack of them.
pub(super) enum Location<'a> {
    Memory {
        index: usize,
        tensors: &'a NamedTensors,
    },
    File(PathBuf),
    Line {
        list: &'a Path,
        number: usize,
        text: String,
    },
    Text {
        file: &'a Path,
        number: usize,
        text: Bytes,
    },
}

impl Location<'_> {
    pub fn is_image(&self) -> bool {
        matches!(self, Self::File(file) if Format::of(file) == Some(Format::Image))
    }

    pub fn is_recording(&self) -> bool {
        matches!(self, Self::File(file) if Format::of(file) == Some(Format::Wav))
    }
}

pub(super) fn locate<'a>(events: &Events, path: &'a Path) -> Result<Vec<Location<'a>>> {
    if fs_err::metadata(path)?.is_dir() {
        return Ok(samples_in(events, path)?.into_iter().map(Location::File).collect());
    }
    if Format::of(path) != Some(Format::Lines) {
        return Ok(vec![Location::File(path.to_owned())]);
    }
    let bytes = map_file(path)?;
    let entries = lines(&bytes, path)?.filter(|(_, line)| input_list::is_sample(line));
    Ok(entries
        .map(|(number, text)| Location::Line {
            list: path,
            number,
            text: text.to_owned(),
        })
        .collect())
}

/// The lines stay in the mapped file until they are read.
pub(super) fn lines_of_text(file: &Path) -> Result<Vec<Location<'_>>> {
    let bytes = map_file(file)?;
    let located = |(number, text): (usize, &str)| Location::Text {
        file,
        number,
        text: bytes.slice_ref(text.as_bytes()),
    };
    Ok(lines(&bytes, file)?.map(located).collect())
}

/// Whether it is a `.txt` file whose first entry is not that of an input list.
pub(super) fn may_be_text(path: &Path) -> bool {
    if Format::of(path) != Some(Format::Lines) || !path.is_file() {
        return false;
    }
    let Ok(bytes) = map_file(path) else { return false };
    let first = lines(&bytes, path)
        .ok()
        .and_then(|mut lines| lines.find(|(_, line)| input_list::is_sample(line)));
    first.is_none_or(|(_, line)| !input_list::names_files(line, path))
}

/// The lines that are not blank, trimmed, with their numbers.
fn lines<'a>(bytes: &'a [u8], file: &Path) -> Result<impl Iterator<Item = (usize, &'a str)> + use<'a>> {
    let text = str::from_utf8(bytes).map_err(|error| {
        Problem::unreadable(format!("it is not UTF-8 text: {error}"), "Save it as UTF-8.")
            .in_source(&format!("`{}`", file.display()))
    })?;
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .flat_map(|line| line.split('\r'));
    Ok((1..).zip(lines.map(str::trim)).filter(|(_, line)| !line.is_empty()))
}

fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut entries: Vec<_> = fs_err::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<_>>()?;
    entries.retain(|entry| {
        entry
            .file_name()
            .is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    entries.sort();
    Ok(entries)
}

/// A folder with no samples of its own may have a subfolder for each class.
fn samples_in(events: &Events, folder: &Path) -> Result<Vec<PathBuf>> {
    let is_sample = |file: &PathBuf| file.is_file() && Format::of(file).is_some_and(|format| format != Format::Lines);
    let mut entries = visible_entries(folder)?;
    if !entries.iter().any(is_sample) {
        let inner = entries
            .iter()
            .filter(|entry| entry.is_dir())
            .map(|inner| visible_entries(inner))
            .collect::<Result<Vec<_>>>()?;
        entries.extend(inner.concat());
    }
    let (samples, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_sample);
    let pictures = others.iter().filter(|file| is_other_image(file)).count();
    if pictures > 0 {
        events.report(Event::Notice(&format!(
            "{pictures} image(s) in `{}` are left out: only PNG, JPEG, WebP, BMP and TIFF are read",
            folder.display()
        )));
    }
    let recordings = others.iter().filter(|file| is_other_recording(file)).count();
    if recordings > 0 {
        events.report(Event::Notice(&format!(
            "{recordings} recording(s) in `{}` are left out: only WAV is read",
            folder.display()
        )));
    }
    Ok(samples)
}

fn is_other_recording(file: &Path) -> bool {
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    ["aac", "aif", "aiff", "flac", "m4a", "mp3", "ogg", "opus"]
        .iter()
        .any(|&known| extension == known)
}

fn is_other_image(file: &Path) -> bool {
    let is_from_iphone = file
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("heic"));
    is_from_iphone || image::ImageFormat::from_path(file).is_ok()
}
