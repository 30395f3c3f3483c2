//! Finds the files and the lines of an input list that some data consists of.

use std::path::{Path, PathBuf};

use hexlift_diag::Result;
use hexlift_tensor::map_file;

use super::{NamedTensors, input_list};
use crate::event::{Event, Events};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npz,
    Npy,
    Image,
    InputList,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
            "npz" => Self::Npz,
            "npy" => Self::Npy,
            "png" | "jpg" | "jpeg" | "jpe" | "jfif" | "webp" | "bmp" | "tif" | "tiff" => Self::Image,
            "txt" => Self::InputList,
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
}

impl Location<'_> {
    pub fn is_image(&self) -> bool {
        matches!(self, Self::File(file) if Format::of(file) == Some(Format::Image))
    }
}

pub(super) fn locate<'a>(events: &Events, path: &'a Path) -> Result<Vec<Location<'a>>> {
    if fs_err::metadata(path)?.is_dir() {
        return Ok(samples_in(events, path)?.into_iter().map(Location::File).collect());
    }
    if Format::of(path) != Some(Format::InputList) {
        return Ok(vec![Location::File(path.to_owned())]);
    }
    let lines =
        input_list::lines(&map_file(path)?).map_err(|problem| problem.in_source(&format!("`{}`", path.display())))?;
    Ok(lines
        .into_iter()
        .map(|(number, text)| Location::Line {
            list: path,
            number,
            text,
        })
        .collect())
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
    let is_sample =
        |file: &PathBuf| file.is_file() && Format::of(file).is_some_and(|format| format != Format::InputList);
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
    Ok(samples)
}

fn is_other_image(file: &Path) -> bool {
    let is_from_iphone = file
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("heic"));
    is_from_iphone || image::ImageFormat::from_path(file).is_ok()
}
