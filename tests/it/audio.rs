//! WAV files as input data.

use std::{f64::consts::TAU, io::Cursor};

use hexlift::{AudioOptions, DType, Data, TensorType};
use hexlift_onnx::GraphBuilder;
use hound::{SampleFormat, WavSpec, WavWriter};

use crate::support::{Folder, session};

const MONO: WavSpec = WavSpec {
    channels: 1,
    sample_rate: 16_000,
    bits_per_sample: 16,
    sample_format: SampleFormat::Int,
};

fn tone(seconds: f64) -> f64 {
    0.4 * (TAU * 213.0 * seconds).sin()
}

/// A recording whose channels have the tone as their mean.
fn wav(spec: WavSpec, frames: u32) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    let mut writer = WavWriter::new(&mut file, spec).unwrap();
    for frame in 0..frames {
        for channel in 0..spec.channels {
            let level = if channel == 0 { f64::from(spec.channels) } else { 0.0 };
            let value = level * tone(f64::from(frame) / f64::from(spec.sample_rate));
            let integer = (value * 2_f64.powi(i32::from(spec.bits_per_sample) - 1)).round() as i32;
            match spec.sample_format {
                SampleFormat::Float => writer.write_sample(value as f32).unwrap(),
                SampleFormat::Int => writer.write_sample(integer).unwrap(),
            }
        }
    }
    writer.finalize().unwrap();
    file.into_inner()
}

/// For each input, the values of all samples.
fn read(file: &[u8], options: AudioOptions, names: &[&str], shape: &[usize]) -> Result<Vec<Vec<f64>>, String> {
    let folder = Folder::new();
    folder.write("sounds/a.WAV", file);
    let input = |name: &&str| (name.to_string(), TensorType::new(DType::Float32, shape));
    let inputs: Vec<_> = names.iter().map(input).collect();
    let samples = session().read_data(&Data::Audio(folder.path("sounds"), options), &inputs);
    let samples = samples.map_err(|error| error.to_string())?;
    let joined = |input: usize| samples.iter().flat_map(|sample| sample[input].1.to_f64()).collect();
    Ok((0..names.len()).map(joined).collect())
}

fn largest_error(waveform: &[f64], frames: std::ops::Range<usize>) -> f64 {
    frames
        .map(|frame| (waveform[frame] - tone(frame as f64 / 16_000.0)).abs())
        .fold(0.0, f64::max)
}

#[test]
fn every_depth_and_stereo_give_the_same_waveform_in_padded_pieces() {
    let integers = [8, 16, 24, 32].map(|bits| (bits, SampleFormat::Int));
    for (bits_per_sample, sample_format) in integers.into_iter().chain([(32, SampleFormat::Float)]) {
        for channels in [1, 2] {
            let spec = WavSpec {
                channels,
                bits_per_sample,
                sample_format,
                ..MONO
            };
            let inputs = read(
                &wav(spec, 500),
                AudioOptions::default(),
                &["x", "attention_mask"],
                &[1, 200],
            )
            .unwrap();
            let step = 0.5_f64.powi(bits_per_sample.min(24).into());
            assert!(largest_error(&inputs[0], 0..500) <= step, "{spec:?}");
            assert_eq!(inputs[0][500..], [0.0; 100]);
            assert_eq!(inputs[1], [&[1.0; 500][..], &[0.0; 100]].concat());
        }
    }
}

#[test]
fn another_rate_is_resampled_with_no_seam_between_the_pieces() {
    for sample_rate in [8000, 44_100] {
        let file = wav(WavSpec { sample_rate, ..MONO }, sample_rate * 3 / 2);
        let inputs = read(&file, AudioOptions::default(), &["x"], &[1, 1, 9000]).unwrap();
        assert_eq!(inputs[0].len(), 27_000);
        // The resampler may be early or late by a frame, in which the tone moves by 0.034.
        let error = largest_error(&inputs[0], 300..23_700);
        assert!(error < 0.034, "{error} at {sample_rate} Hz");
        let bend = |three: &[f64]| (three[0] - 2.0 * three[1] + three[2]).abs();
        let sharpest = inputs[0][300..23_700].windows(3).map(bend).fold(0.0, f64::max);
        assert!(sharpest < 0.003, "{sharpest} at {sample_rate} Hz");
    }
}

#[test]
fn normalizing_leaves_the_padding_out() {
    let mut options = AudioOptions::default();
    options.normalize = true;
    let waveform = read(&wav(MONO, 500), options, &["x"], &[800]).unwrap().remove(0);
    assert!(waveform.iter().sum::<f64>().abs() < 1e-3);
    assert!((waveform.iter().map(|x| x * x).sum::<f64>() - 500.0).abs() < 1e-2);
    assert_eq!(waveform[500..], [0.0; 300]);
}

#[test]
fn damaged_files_and_models_that_take_no_waveform_are_refused() {
    let file = wav(MONO, 500);
    let refuses = |file: &[u8], names: &[&str], shape: &[usize], why: &str| {
        let error = read(file, AudioOptions::default(), names, shape).unwrap_err();
        assert!(error.contains(why), "{error}");
    };
    refuses(&file, &["x"], &[1, 80, 3000], "takes a spectrogram");
    refuses(&file, &["x"], &[2, 400], "is not one mono waveform");
    refuses(&file, &["x", "state"], &[1, 400], "more than a waveform");
    refuses(&file[..900], &["x"], &[1, 400], "shorter than its header says");
    refuses(b"ID3", &["x"], &[1, 400], "cannot be read as a WAV file");
    refuses(&wav(MONO, 0), &["x"], &[1, 400], "holds no sound");
}

#[test]
fn a_model_is_calibrated_and_run_on_recordings_at_its_own_rate() {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", &[1, 1, 400]);
    let weights = g.random(&[4, 1, 5]);
    let y = g.op("Conv", [&x, &weights]);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    folder.write("sounds/a.wav", wav(MONO, 1600));
    folder.write("sounds/b.mp3", "");
    let compiled = folder
        .hexlift("compile model.onnx --soc SM8650 --precision w8a16 --calibration sounds --sample-rate 8000")
        .ok();
    for said in ["resampled to 8000 Hz", "1 recording(s) in `sounds` are left out"] {
        assert!(compiled.stderr.contains(said), "{compiled}");
    }
    let samples = |flags: &str| {
        folder
            .hexlift(&format!("run model.bin --input sounds -o out.npz --json {flags}"))
            .ok()
            .json()["samples"]
            .clone()
    };
    assert_eq!([samples(""), samples("--sample-rate 8000")], [4, 2]);
}
