//! Input data: finding the samples in a file or folder, and fitting them to a model's inputs.

mod fit;
mod image;
mod input_list;
mod numpy;

use std::{
    borrow::Cow,
    path::{Path, PathBuf},
};

use hexlift_tensor::{ImageForms, map_file};

pub use self::{
    image::{Preprocessing, Resize},
    numpy::write_npz,
};
use crate::{Error, Event, Result, Session, Tensor, TensorType, port::Port};

/// Tensors with their names, in order.
pub type NamedTensors = Vec<(String, Tensor)>;

/// One or more samples, each with a value for every input of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Data {
    /// An `.npz` keyed by input name, an `.npy`, an image, a folder of those, or a QNN input list (`.txt`).
    Path(PathBuf),
    /// The same, with a way to prepare the images.
    Images(PathBuf, Preprocessing),
    /// Samples in memory.
    Samples(Vec<NamedTensors>),
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Npz,
    Npy,
    Image,
    InputList,
}

impl Format {
    fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
            "npz" => Self::Npz,
            "npy" => Self::Npy,
            "png" | "jpg" | "jpeg" => Self::Image,
            "txt" => Self::InputList,
            _ => return None,
        })
    }
}

/// Where one sample is.
enum Location<'a> {
    Memory(&'a NamedTensors),
    File(PathBuf),
    /// A line of an input list, with its number.
    Line(&'a Path, usize, String),
}

/// The samples of some data, of which none is read until it is asked for.
pub(crate) struct Dataset<'a> {
    locations: Vec<Location<'a>>,
    ports: &'a [Port],
    preprocessing: Preprocessing,
}

impl Data {
    /// At least one sample, each with exactly the ports' names, order and shapes, and their types or steps.
    pub(crate) fn load(&self, session: &Session, ports: &[Port]) -> Result<Vec<NamedTensors>> {
        let dataset = self.open(session, ports)?;
        dataset.spread(dataset.count())
    }

    /// The same without its mean and deviation, if a graph that takes these forms applies them itself.
    pub(crate) fn for_forms(&self, forms: &ImageForms) -> Cow<'_, Self> {
        let is_applied = |how: &Preprocessing| {
            how.levels().is_ok_and(|own| forms.values().any(|it| it.levels.as_ref() == Some(&own)))
        };
        match self {
            Self::Images(path, how) if is_applied(how) => {
                Cow::Owned(Self::Images(path.clone(), Preprocessing { resize: how.resize, ..Preprocessing::default() }))
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// The files that the samples are read from, in order.
    pub(crate) fn files(&self, session: &Session) -> Result<Vec<PathBuf>> {
        let (Self::Path(path) | Self::Images(path, _)) = self else { return Ok(Vec::new()) };
        let files = |location| match location {
            Location::File(file) => vec![file],
            Location::Line(list, _, line) => input_list::possible_files(&line, list),
            Location::Memory(_) => Vec::new(),
        };
        let list = Some(path.clone()).filter(|path| path.is_file() && Format::of(path) == Some(Format::InputList));
        Ok(list.into_iter().chain(locate(session, path)?.into_iter().flat_map(files)).collect())
    }

    /// Finds the samples, of which there must be at least one.
    pub(crate) fn open<'a>(&'a self, session: &Session, ports: &'a [Port]) -> Result<Dataset<'a>> {
        let (locations, source) = match self {
            Self::Samples(samples) => (samples.iter().map(Location::Memory).collect(), "the data".to_owned()),
            Self::Path(path) | Self::Images(path, _) => (locate(session, path)?, format!("`{}`", path.display())),
        };
        if locations.is_empty() {
            return Err(Error::bad_input("input-unreadable", format!("{source} holds no samples"), FORMATS));
        }
        let preprocessing =
            if let Self::Images(_, preprocessing) = self { preprocessing.clone() } else { Preprocessing::default() };
        preprocessing.check()?;
        if locations.iter().any(|it| matches!(it, Location::File(file) if Format::of(file) == Some(Format::Image))) {
            session.report(Event::Notice(&preprocessing.to_string()));
        } else if preprocessing != Preprocessing::default() {
            session.report(Event::Notice(&format!("There are no images in {source}, so it is taken as it is")));
        }
        Ok(Dataset { locations, ports, preprocessing })
    }
}

impl Session {
    /// The samples of some data, fitted to inputs of these names and types as every command fits them.
    pub fn read_data(&self, data: &Data, inputs: &[(String, TensorType)]) -> Result<Vec<NamedTensors>> {
        let port =
            |(name, ty): &(String, TensorType)| hexlift_compiler::Port { name: name.clone(), ty: ty.clone() }.into();
        data.load(self, &inputs.iter().map(port).collect::<Vec<_>>())
    }
}

const FORMATS: &str =
    "Pass an .npz keyed by input name, an .npy, a PNG or JPEG image, a folder of those, or a QNN input_list.txt.";

fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut entries: Vec<_> = fs_err::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    entries.retain(|entry| entry.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    entries.sort();
    Ok(entries)
}

/// A folder with no samples of its own may have a subfolder for each class.
fn samples_in(session: &Session, folder: &Path) -> Result<Vec<PathBuf>> {
    let is_sample = |file: &PathBuf| file.is_file() && Format::of(file).is_some_and(|it| it != Format::InputList);
    let mut entries = visible_entries(folder)?;
    if !entries.iter().any(is_sample) {
        let inner =
            entries.iter().filter(|it| it.is_dir()).map(|it| visible_entries(it)).collect::<Result<Vec<_>>>()?;
        entries.extend(inner.concat());
    }
    let (samples, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_sample);
    let pictures = others.iter().filter(|it| ::image::ImageFormat::from_path(it).is_ok()).count();
    if pictures > 0 {
        session.report(Event::Notice(&format!(
            "{pictures} image(s) in `{}` are left out: only PNG and JPEG are read",
            folder.display()
        )));
    }
    Ok(samples)
}

fn locate<'a>(session: &Session, path: &'a Path) -> Result<Vec<Location<'a>>> {
    if fs_err::metadata(path)?.is_dir() {
        return Ok(samples_in(session, path)?.into_iter().map(Location::File).collect());
    }
    if Format::of(path) != Some(Format::InputList) {
        return Ok(vec![Location::File(path.to_owned())]);
    }
    let lines =
        input_list::lines(&map_file(path)?).map_err(|problem| problem.in_source(&format!("`{}`", path.display())))?;
    Ok(lines.into_iter().map(|(number, line)| Location::Line(path, number, line)).collect())
}

impl Dataset<'_> {
    pub fn count(&self) -> usize {
        self.locations.len()
    }

    /// What errors call a sample.
    pub fn name(&self, index: usize) -> String {
        match &self.locations[index] {
            Location::Memory(_) if self.count() == 1 => "the data".to_owned(),
            Location::Memory(_) => format!("sample {index} of the data"),
            Location::File(file) => format!("`{}`", file.display()),
            Location::Line(list, number, _) => format!("`{}`: line {number}", list.display()),
        }
    }

    pub fn get(&self, index: usize) -> Result<NamedTensors> {
        let ports = self.ports;
        let loaded = match &self.locations[index] {
            Location::Memory(sample) => fit::sample(sample, ports),
            Location::Line(list, _, line) => input_list::read_line(line, list, ports),
            Location::File(file) => match (map_file(file)?, Format::of(file)) {
                (bytes, Some(Format::Npz)) => numpy::read_npz(&bytes, ports),
                (bytes, Some(Format::Npy)) => read_single(ports, |port| numpy::read_npy(&bytes[..], port)),
                (bytes, Some(Format::Image)) => {
                    read_single(ports, |port| image::read(&bytes, port, &self.preprocessing))
                }
                _ => Err(Problem::unreadable("its name does not say what format it has", FORMATS)),
            },
        };
        loaded.map_err(|problem| problem.in_source(&self.name(index)))
    }

    /// At most this many samples, evenly spaced.
    pub fn spread(&self, most: usize) -> Result<Vec<NamedTensors>> {
        let count = most.min(self.count());
        (0..count).map(|index| self.get(index * self.count() / count)).collect()
    }
}

/// Reads a file that holds one tensor and no name.
fn read_single(ports: &[Port], read: impl FnOnce(&Port) -> Result<Tensor, Problem>) -> Result<NamedTensors, Problem> {
    let [port] = ports else {
        let message = format!("it holds one tensor, and the model takes {}", fit::describe(ports));
        return Err(Problem::mismatch(message, "Save them in one file with numpy.savez, under those names."));
    };
    Ok(vec![(port.name.clone(), read(port)?)])
}

/// What is wrong with some data, before it is known where the data came from.
struct Problem {
    code: &'static str,
    message: String,
    fix: String,
}

impl Problem {
    fn unreadable(message: impl ToString, fix: impl ToString) -> Self {
        Self { code: "input-unreadable", message: message.to_string(), fix: fix.to_string() }
    }

    fn mismatch(message: impl ToString, fix: impl ToString) -> Self {
        Self { code: "input-mismatch", ..Self::unreadable(message, fix) }
    }

    fn in_source(self, source: &str) -> Error {
        Error::bad_input(self.code, format!("{source}: {}", self.message), self.fix)
    }
}
