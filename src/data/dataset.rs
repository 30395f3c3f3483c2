//! The samples of some data by index, each read when it is asked for.

use std::{
    borrow::Cow,
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
};

use hexlift_artifact::Preprocessing;
use hexlift_diag::Result;
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{Tensor, map_file};

use super::{
    Adaptation, Extension, FORMATS, NamedTensors, Problem, Sizes, Takes,
    audio::AudioEncoder,
    fit, image, input_list,
    locate::{Format, Location},
    numpy::NumpyFile,
    resized, shapes_at, stack,
    text::{TextEncoder, takes_mask},
};
use crate::event::{Event, Events};

/// Samples that fit a model's inputs.
#[derive(Clone)]
pub(crate) struct Dataset<'a> {
    reader: Arc<Reader<'a>>,
    samples: Vec<Sample>,
}

/// One of the `stacked` samples at a location.
#[derive(Clone, Copy)]
struct Sample {
    location: usize,
    position: usize,
    stacked: usize,
    /// What follows its arrays if they are shorter than the inputs.
    extension: Extension,
}

/// What turns the files that are not arrays into inputs. Those of text and audio are there if the data has any.
pub(super) struct Encoders {
    pub images: Preprocessing,
    pub text: Option<TextEncoder>,
    pub audio: Option<AudioEncoder>,
}

/// What a dataset shares with its subsets.
struct Reader<'a> {
    locations: Vec<Location<'a>>,
    specs: &'a [TensorSpec],
    adaptation: Option<&'a Adaptation>,
    encoders: Encoders,
    /// A compressed stack would otherwise be inflated again for each of its samples.
    last_read: Mutex<Option<Arrays>>,
    events: Events,
    notices: Mutex<HashSet<String>>,
}

/// What one location holds for each input.
struct Arrays {
    location: usize,
    tensors: Vec<Tensor>,
}

impl<'a> Dataset<'a> {
    /// Reads only the shapes, which say how many samples there are.
    pub(super) fn new(
        events: &Events,
        locations: Vec<Location<'a>>,
        specs: &'a [TensorSpec],
        adaptation: Option<&'a Adaptation>,
        encoders: Encoders,
    ) -> Result<Self> {
        let reader = Reader {
            locations,
            specs,
            adaptation,
            encoders,
            last_read: Mutex::default(),
            events: events.clone(),
            notices: Mutex::default(),
        };
        let mut samples = Vec::new();
        let mut others = Vec::new();
        for location in 0..reader.locations.len() {
            let at_location = |problem: Problem| problem.in_source(&reader.name(location));
            let specs = reader.specs_at(location).map_err(at_location)?;
            let placement = reader.placement(location, &specs).map_err(at_location)?;
            let stacked = reader.count_at(location, &specs).map_err(at_location)?;
            let list = if placement.is_some() { &mut samples } else { &mut others };
            list.extend((0..stacked).map(|position| Sample {
                location,
                position,
                stacked,
                extension: placement.unwrap_or(Extension::Repeats),
            }));
        }
        if samples.is_empty() && reader.sizes().is_some_and(|sizes| sizes.takes == Takes::OwnOrOthers) {
            const BORROWED: usize = 2;
            reader.notify("One size has no sample of its own, so others are repeated or cut to it".to_owned());
            samples = others.into_iter().take(BORROWED).collect();
        }
        if samples.len() > reader.locations.len() && reader.encoders.audio.is_none() {
            reader.notify(format!(
                "The arrays are stacks along their first axis, of {} samples in all",
                samples.len()
            ));
        }
        Ok(Self {
            reader: Arc::new(reader),
            samples,
        })
    }

    pub fn count(&self) -> usize {
        self.samples.len()
    }

    /// The samples at these indices, in that order. They keep their names.
    pub fn subset(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        Self {
            reader: self.reader.clone(),
            samples: indices.into_iter().map(|index| self.samples[index]).collect(),
        }
    }

    /// What errors call a sample.
    pub fn name(&self, index: usize) -> String {
        let Sample {
            location,
            position,
            stacked,
            ..
        } = self.samples[index];
        let name = self.reader.name(location);
        if stacked > 1 {
            format!("{name}: sample {position}")
        } else {
            name
        }
    }

    /// A sample with exactly the inputs' names, order and shapes, and their own or their quantized types.
    pub fn get(&self, index: usize) -> Result<NamedTensors> {
        self.reader
            .read(self.samples[index])
            .map_err(|problem| problem.in_source(&self.name(index)))
    }

    /// The same, for a sample whose result a user is to get: a line of text that is too long is an error.
    pub fn get_whole(&self, index: usize) -> Result<NamedTensors> {
        let location = &self.reader.locations[self.samples[index].location];
        if let (Location::Text { text, .. }, Some(encoder)) = (location, &self.reader.encoders.text) {
            encoder
                .check_fits(text)
                .map_err(|problem| problem.in_source(&self.name(index)))?;
        }
        self.get(index)
    }

    /// Where a sample is in the data. Those of several sizes can be put back in order by it.
    pub fn place(&self, index: usize) -> (usize, usize) {
        (self.samples[index].location, self.samples[index].position)
    }

    /// Whether a sample begins a sequence of steps after another: it is the first of a stack, in a later file.
    pub fn restarts(&self, index: usize) -> bool {
        let Sample {
            location,
            position,
            stacked,
            ..
        } = self.samples[index];
        location > 0 && position == 0 && stacked > 1
    }

    /// The names of the inputs that a sample does not hold itself.
    pub fn lacks(&self, index: usize) -> Result<Vec<String>> {
        let given = self
            .reader
            .specs_at(self.samples[index].location)
            .map_err(|problem| problem.in_source(&self.name(index)))?;
        let names = self.reader.specs.iter().map(|spec| spec.name.clone());
        Ok(names
            .filter(|name| given.iter().all(|spec| spec.name != *name))
            .collect())
    }

    pub fn all(&self) -> Result<Vec<NamedTensors>> {
        (0..self.count()).map(|index| self.get(index)).collect()
    }

    /// At most `limit` samples, evenly spaced.
    pub fn spread(&self, limit: usize) -> Result<Vec<NamedTensors>> {
        let count = limit.min(self.count());
        self.subset((0..count).map(|index| index * self.count() / count)).all()
    }
}

impl Reader<'_> {
    fn name(&self, location: usize) -> String {
        match &self.locations[location] {
            Location::Memory { .. } if self.locations.len() == 1 => "the data".to_owned(),
            Location::Memory { index, .. } => format!("sample {index} of the data"),
            Location::File(file) => format!("`{}`", file.display()),
            Location::Line { list, number, .. } | Location::Text { file: list, number, .. } => {
                format!("`{}`: line {number}", list.display())
            }
        }
    }

    /// Reports a notice once, however many files it is true of.
    fn notify(&self, notice: String) {
        if self
            .notices
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(notice.clone())
        {
            self.events.report(Event::Notice(&notice));
        }
    }

    fn sizes(&self) -> Option<&Sizes> {
        self.adaptation?.sizes.as_ref()
    }

    /// The inputs as a location holds them.
    fn specs_at(&self, location: usize) -> Result<Cow<'_, [TensorSpec]>, Problem> {
        let Some(adaptation) = self.adaptation else {
            return Ok(self.specs.into());
        };
        let location = &self.locations[location];
        let (mut names, shapes): (Vec<_>, Vec<_>) = shapes_at(location)?.into_iter().unzip();
        if let Location::Line { text, .. } = location {
            let entries = text.split_whitespace().filter_map(|entry| entry.split_once(":="));
            names.extend(entries.map(|(name, _)| name.to_owned()));
        }
        let mut specs = adaptation.given(self.specs, &names);
        if let Some(sizes) = self.sizes().filter(|_| !shapes.is_empty()) {
            let positions = fit::positions(&names, &specs, &|_| {})?;
            for (spec, position) in specs.iter_mut().zip(positions) {
                sizes.follow(spec, &shapes[position]);
            }
        }
        Ok(specs.into())
    }

    /// How the samples at a location are extended to the graph's size. `None` if they are for another size.
    fn placement(&self, location: usize, specs: &[TensorSpec]) -> Result<Option<Extension>, Problem> {
        let Some(sizes) = self.sizes() else {
            return Ok(Some(Extension::Repeats));
        };
        let location = &self.locations[location];
        let (size, is_ready) = match (location, &self.encoders.text) {
            (Location::Text { text, .. }, Some(encoder)) => {
                let tokens = encoder.count(text)?;
                let mut specs = specs.to_vec();
                for length in specs.iter_mut().filter_map(|spec| spec.ty.shape.last_mut()) {
                    *length = tokens;
                }
                (sizes.smallest_for(&specs)?.0, true)
            }
            _ if shapes_at(location)?.is_empty() => (specs.first().map_or(0, |spec| sizes.for_any_shape(spec)), true),
            _ => sizes.smallest_for(specs)?,
        };
        let is_masked = takes_mask(specs);
        match sizes.takes {
            Takes::Own | Takes::OwnOrOthers if size != sizes.own => Ok(None),
            _ if is_masked => {
                if !is_ready && sizes.takes != Takes::Calibration {
                    self.notify("Arrays between two sizes are padded with zeros, which their mask hides".to_owned());
                }
                Ok(Some(Extension::Zeros))
            }
            Takes::Own if !is_ready => Err(sizes.between(specs, size)),
            _ => Ok(Some(Extension::Repeats)),
        }
    }

    fn count_at(&self, location: usize, specs: &[TensorSpec]) -> Result<usize, Problem> {
        let shapes = match &self.locations[location] {
            Location::Memory { .. } => self
                .arrays_at(location, specs)?
                .iter()
                .map(|array| array.shape().to_vec())
                .collect(),
            Location::File(file) => match Format::of(file) {
                Some(format @ (Format::Npy | Format::Npz)) => {
                    self.open_numpy(map_file(file)?, format, specs)?.shapes()?
                }
                Some(Format::Wav) => return self.audio().count(&map_file(file)?),
                _ => return Ok(1),
            },
            Location::Line { .. } | Location::Text { .. } => return Ok(1),
        };
        stack::count(&shapes, specs)
    }

    fn audio(&self) -> &AudioEncoder {
        self.encoders.audio.as_ref().expect("the data has a recording")
    }

    fn open_numpy<'s>(
        &self,
        bytes: bytes::Bytes,
        format: Format,
        specs: &'s [TensorSpec],
    ) -> Result<NumpyFile<'s>, Problem> {
        match format {
            Format::Npz => NumpyFile::archive(bytes, specs, &|notice| self.notify(notice)),
            _ => Ok(NumpyFile::single(bytes, fit::only_input(specs)?)),
        }
    }

    fn arrays_at(&self, location: usize, specs: &[TensorSpec]) -> Result<Vec<Tensor>, Problem> {
        let notify = |notice| self.notify(notice);
        match &self.locations[location] {
            Location::Memory { tensors, .. } => {
                let names: Vec<_> = tensors.iter().map(|(name, _)| name.clone()).collect();
                Ok(fit::positions(&names, specs, &notify)?
                    .into_iter()
                    .map(|at| tensors[at].1.clone())
                    .collect())
            }
            Location::Line { list, text, .. } => input_list::read_line(text, list, specs, &notify),
            Location::Text { text, .. } => {
                let encoder = self.encoders.text.as_ref().expect("the data is text");
                encoder.encode(text, specs, &notify)
            }
            Location::File(file) => match Format::of(file) {
                Some(format @ (Format::Npy | Format::Npz)) => self.open_numpy(map_file(file)?, format, specs)?.arrays(),
                Some(Format::Image) => Ok(vec![image::read(
                    &map_file(file)?,
                    fit::only_input(specs)?,
                    &self.encoders.images,
                )?]),
                _ => Err(Problem::unreadable("its name does not say what format it has", FORMATS)),
            },
        }
    }

    fn stack_at(&self, location: usize, specs: &[TensorSpec]) -> Result<Vec<Tensor>, Problem> {
        let mut last_read = self.last_read.lock().unwrap_or_else(PoisonError::into_inner);
        let arrays = match last_read.take() {
            Some(arrays) if arrays.location == location => arrays,
            _ => Arrays {
                location,
                tensors: self.arrays_at(location, specs)?,
            },
        };
        Ok(last_read.insert(arrays).tensors.clone())
    }

    /// A sample's tensors, in the inputs' shapes.
    fn tensors_of(
        &self,
        Sample {
            location,
            position,
            stacked,
            ..
        }: Sample,
        specs: &[TensorSpec],
    ) -> Result<Vec<Tensor>, Problem> {
        if let Location::File(file) = &self.locations[location]
            && Format::of(file) == Some(Format::Wav)
        {
            return self
                .audio()
                .encode(&map_file(file)?, position, specs, &|notice| self.notify(notice));
        }
        let arrays = if stacked > 1 {
            self.stack_at(location, specs)?
        } else {
            self.arrays_at(location, specs)?
        };
        let shapes: Vec<_> = arrays.iter().map(|array| array.shape().to_vec()).collect();
        if stack::count(&shapes, specs)? != stacked {
            return Err(Problem::changed());
        }
        let sample_of = |(array, spec)| stack::sample_of(array, position, stacked, spec);
        Ok(arrays.iter().zip(specs).map(sample_of).collect())
    }

    fn read(&self, sample: Sample) -> Result<NamedTensors, Problem> {
        let fitted = |(tensor, spec): (&Tensor, &TensorSpec)| Ok((spec.name.clone(), fit::tensor(tensor, spec)?));
        let specs = self.specs_at(sample.location)?;
        let given: NamedTensors = self
            .tensors_of(sample, &specs)?
            .iter()
            .zip(&*specs)
            .map(fitted)
            .collect::<Result<_, Problem>>()?;
        let Some(adaptation) = self.adaptation else {
            return Ok(given);
        };
        let complete = |spec: &TensorSpec| {
            let tensor = given
                .iter()
                .find(|(name, _)| *name == spec.name)
                .map(|(_, tensor)| resized(tensor, &spec.ty.shape, sample.extension));
            let tensor = tensor.unwrap_or_else(|| {
                if adaptation.feeds.noise.contains_key(&spec.name) {
                    self.notify(format!(
                        "The data has no `{}`, so that is filled with seeded noise",
                        spec.name
                    ));
                }
                adaptation.fill(spec, [sample.location, sample.position])
            });
            (spec.name.clone(), tensor)
        };
        Ok(self.specs.iter().map(complete).collect())
    }
}
