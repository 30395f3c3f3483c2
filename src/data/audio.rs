//! Turns a WAV file into waveforms of the length that a model takes.

use std::{io::Read, ops::Range};

use hexlift_runtime::TensorSpec;
use hexlift_tensor::{DType, Tensor};
use hound::{SampleFormat, WavReader, WavSpec};
use rubato::{
    Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction,
    audioadapter_buffers::direct::InterleavedSlice,
};
use serde::Serialize;

use super::{Notify, Problem, fit};

const RATES: std::ops::RangeInclusive<u32> = 1000..=384_000;

/// How WAV files become waveforms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AudioOptions {
    /// The rate that the model takes, in Hz. A file with another is resampled.
    pub sample_rate: u32,
    /// Whether each waveform is given a mean of 0 and a variance of 1, as wav2vec2 expects.
    pub normalize: bool,
}

impl Default for AudioOptions {
    fn default() -> Self {
        Self {
            sample_rate: 16_000,
            normalize: false,
        }
    }
}

/// Reads recordings for a model's inputs, which are a waveform and perhaps its mask.
pub(super) struct AudioEncoder {
    options: AudioOptions,
    length: usize,
}

fn is_mask(spec: &TensorSpec) -> bool {
    spec.name.to_lowercase().contains("attention_mask")
}

impl AudioEncoder {
    pub fn new(options: AudioOptions, specs: &[TensorSpec], notify: Notify) -> Result<Self, Problem> {
        if !RATES.contains(&options.sample_rate) {
            return Err(Problem::mismatch(
                format!(
                    "a sample rate of {} Hz is not between {} and {}",
                    options.sample_rate,
                    RATES.start(),
                    RATES.end()
                ),
                "Give it in Hz, as in --sample-rate 16000.",
            ));
        }
        let length = waveform_length(specs)?;
        notify(format!(
            "Recordings are mixed to mono at {} Hz, {}, and cut into samples of {} s; the last of each is padded with silence",
            options.sample_rate,
            if options.normalize {
                "with a mean of 0 and a variance of 1"
            } else {
                "with values from -1 to 1"
            },
            length as f32 / options.sample_rate as f32
        ));
        Ok(Self { options, length })
    }

    /// How many samples a file gives.
    pub fn count(&self, file: &[u8]) -> Result<usize, Problem> {
        Ok(Recording::open(file)?
            .frames_at(self.options.sample_rate)
            .div_ceil(self.length))
    }

    /// A tensor for each input, from the part of the file that is the sample at `position`.
    pub fn encode(
        &self,
        file: &[u8],
        position: usize,
        specs: &[TensorSpec],
        notify: Notify,
    ) -> Result<Vec<Tensor>, Problem> {
        let recording = Recording::open(file)?;
        let rate = self.options.sample_rate;
        let start = position * self.length;
        let frames = start..recording.frames_at(rate).min(start + self.length);
        if frames.is_empty() {
            return Err(Problem::changed());
        }
        let mut waveform = if recording.spec.sample_rate == rate {
            recording.mono(frames)?
        } else {
            notify(format!(
                "Recordings at {} Hz are resampled to {rate} Hz",
                recording.spec.sample_rate
            ));
            recording.resampled(frames, rate)?
        };
        if self.options.normalize {
            normalize(&mut waveform);
        }
        let heard = waveform.len();
        waveform.resize(self.length, 0.0);
        let tensor = |spec: &TensorSpec| {
            if is_mask(spec) {
                Tensor::from_integers(
                    DType::Int64,
                    &spec.ty.shape,
                    (0..self.length).map(|frame| (frame < heard).into()),
                )
            } else {
                Tensor::from_vec(&spec.ty.shape, waveform.clone())
            }
        };
        Ok(specs.iter().map(tensor).collect())
    }
}

fn waveform_length(specs: &[TensorSpec]) -> Result<usize, Problem> {
    /// A shorter vector holds the features of one frame.
    const SHORTEST: usize = 160;
    const FEWEST_BANDS: usize = 10;
    let by_hand = "Prepare the inputs yourself, and save an array for each with numpy.savez.";
    let (masks, others): (Vec<_>, Vec<_>) = specs.iter().partition(|spec| is_mask(spec));
    let [waveform] = others[..] else {
        let message = format!(
            "it is a recording, and the model takes more than a waveform and its mask: {}",
            fit::describe(specs)
        );
        return Err(Problem::mismatch(message, by_hand));
    };
    let length = waveform.ty.elements();
    let long_axes: Vec<usize> = waveform.ty.shape.iter().copied().filter(|&size| size != 1).collect();
    let is_spectrogram = matches!(long_axes[..], [rows, columns] if rows.min(columns) >= FEWEST_BANDS);
    if waveform.ty.dtype.is_float() && is_spectrogram {
        return Err(Problem::mismatch(
            format!(
                "it is a recording, and `{}` ({}) takes a spectrogram, not a waveform",
                waveform.name, waveform.ty
            ),
            "Compute it with the model's own feature extractor, such as transformers' AutoFeatureExtractor, and save it with numpy.save.",
        ));
    }
    if !waveform.ty.dtype.is_float() || long_axes.len() != 1 || length < SHORTEST {
        let message = format!(
            "it is a recording, and `{}` ({}) is not one mono waveform of floats",
            waveform.name, waveform.ty
        );
        return Err(Problem::mismatch(message, by_hand));
    }
    if let Some(mask) = masks.iter().find(|mask| mask.ty.elements() != length) {
        let message = format!(
            "it is a recording, which gives no value for `{}` ({})",
            mask.name, mask.ty
        );
        return Err(Problem::mismatch(message, by_hand));
    }
    Ok(length)
}

/// As Hugging Face's feature extractors do it, before the padding.
fn normalize(waveform: &mut [f32]) {
    const EPSILON: f64 = 1e-7;
    let count = waveform.len() as f64;
    let mean = waveform.iter().map(|&x| f64::from(x)).sum::<f64>() / count;
    let variance = waveform.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / count;
    let deviation = (variance + EPSILON).sqrt();
    for x in waveform {
        *x = ((f64::from(*x) - mean) / deviation) as f32;
    }
}

/// A WAV file, of which only the header has been read.
struct Recording<'a> {
    header: &'a [u8],
    data: &'a [u8],
    spec: WavSpec,
    frames: usize,
    frame_bytes: usize,
}

fn unreadable(why: impl ToString) -> Problem {
    Problem::unreadable(
        format!("it cannot be read as a WAV file: {}", why.to_string()),
        "Convert it to uncompressed integers or 32-bit floats, as with `ffmpeg -i FILE OUT.wav`.",
    )
}

impl<'a> Recording<'a> {
    fn open(file: &'a [u8]) -> Result<Self, Problem> {
        let mut reader = WavReader::new(file).map_err(unreadable)?;
        let spec = reader.spec();
        let frames = reader.duration() as usize;
        if frames == 0 {
            return Err(Problem::unreadable("it holds no sound", "Remove it."));
        }
        if !RATES.contains(&spec.sample_rate) {
            return Err(unreadable(format!("its sample rate is {} Hz", spec.sample_rate)));
        }
        let data = WavReader::new(file).map_err(unreadable)?.into_inner();
        // Writers disagree on where a value lies in more room than its bits need. Only reading one shows that room.
        read_values(&mut reader, spec.channels.into())?;
        let frame_bytes = data.len() - reader.into_inner().len();
        if 8 * frame_bytes != usize::from(spec.channels) * usize::from(spec.bits_per_sample) {
            return Err(unreadable(format!(
                "its values of {} bits are padded",
                spec.bits_per_sample
            )));
        }
        if data.len() < frames * frame_bytes {
            return Err(unreadable("it is shorter than its header says"));
        }
        Ok(Self {
            header: &file[..file.len() - data.len()],
            data,
            spec,
            frames,
            frame_bytes,
        })
    }

    fn frames_at(&self, rate: u32) -> usize {
        (self.frames * rate as usize).div_ceil(self.spec.sample_rate as usize)
    }

    /// The mean of the channels.
    fn mono(&self, frames: Range<usize>) -> Result<Vec<f32>, Problem> {
        let channels = usize::from(self.spec.channels);
        let from_start = self.header.chain(&self.data[frames.start * self.frame_bytes..]);
        let values = read_values(
            &mut WavReader::new(from_start).map_err(unreadable)?,
            frames.len() * channels,
        )?;
        Ok(values
            .chunks(channels)
            .map(|frame| frame.iter().sum::<f32>() / channels as f32)
            .collect())
    }

    /// Some of the frames that the whole recording has at another rate.
    fn resampled(&self, frames: Range<usize>, rate: u32) -> Result<Vec<f32>, Problem> {
        const FILTER: usize = 256;
        const CHUNK: usize = 1024;
        let (from, to) = (self.spec.sample_rate as usize, rate as usize);
        // The filter needs what comes before and after. On each whole second, both rates have a frame.
        let second = (frames.start * from / to).saturating_sub(FILTER) / from;
        let mut source = self.mono(second * from..self.frames.min(frames.end * from / to + FILTER))?;
        source.resize(source.len() + FILTER + CHUNK, 0.0);

        let filter = SincInterpolationParameters::new(FILTER, WindowFunction::BlackmanHarris2);
        let mut resampler =
            Async::new_sinc(to as f64 / from as f64, 1.0, &filter, CHUNK, 1, FixedAsync::Input).map_err(unreadable)?;
        let input = InterleavedSlice::new(&source, 1, source.len()).map_err(unreadable)?;
        let output = resampler
            .process_all(&input, source.len(), None)
            .map_err(unreadable)?
            .take_data();
        Ok(output[frames.start - second * to..][..frames.len()].to_vec())
    }
}

/// The next values, from -1 to 1.
fn read_values(reader: &mut WavReader<impl Read>, count: usize) -> Result<Vec<f32>, Problem> {
    let spec = reader.spec();
    let full_scale = 2.0_f32.powi(i32::from(spec.bits_per_sample) - 1);
    let values: hound::Result<_> = match spec.sample_format {
        SampleFormat::Float => reader.samples::<f32>().take(count).collect(),
        SampleFormat::Int => reader
            .samples::<i32>()
            .take(count)
            .map(|value| Ok(value? as f32 / full_scale))
            .collect(),
    };
    values.map_err(unreadable)
}
