//! The flags for quantizing, and for preparing images.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;
use hexlift::{
    AudioOptions, AutoOptions, BlockSize, Code, Data, Error, Precision, PreprocessingOverrides, QuantizeSettings,
    RangeMethod, Resize, Rounding,
};

use super::values::{parse_decibels, parse_duration, parse_layer, parse_numbers, parse_ranges, parse_resize};

#[derive(Args)]
#[command(next_help_heading = "Quantization")]
pub struct Quantize {
    /// The arithmetic: fp16, or integers as in w8a16, which has 8-bit weights and 16-bit activations: w8a8, w8a16 or w4a16; also w4a8, and from V73 on w16a16. auto finds the fastest mix that meets --metric [default: fp16, or what a quantized model says]
    #[arg(long, value_parser = parse_precision)]
    precision: Option<AskedPrecision>,
    /// How long --precision auto may search: seconds, or as in 10m [default: 6m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    auto_budget: Option<Duration>,
    /// Typical inputs, on which ranges are measured, in any form that --input takes. Give it once, or once for each model
    #[arg(long, value_name = "DATA")]
    pub calibration: Vec<PathBuf>,
    /// The scale and zero point of each tensor, from AIMET or as an earlier compile saved them. Give it once, or once for each model or partition
    #[arg(long, value_name = "FILE")]
    pub encodings: Vec<PathBuf>,
    /// Give as few layers as possible more bits, to reach this signal-to-noise ratio
    #[arg(long, value_name = "DB", value_parser = parse_decibels)]
    pub target_snr: Option<f64>,
    /// Set the precision of the nodes or tensors with this name, in which * matches anything; may be repeated
    #[arg(long, value_name = "NAME=PRECISION", value_parser = parse_layer)]
    layer_precision: Vec<(String, Precision)>,
    /// How ranges are chosen: auto, min-max, mse, percentile or percentile=99.9
    #[arg(long, value_name = "METHOD", value_parser = parse_ranges, default_value = "auto")]
    ranges: RangeMethod,
    /// How weights are rounded: nearest, or gptq, which uses the calibration data and pays most at 4 bits
    #[arg(long, value_name = "METHOD", default_value = "nearest")]
    rounding: Rounding,
    /// At w4a16, give each block of this many weights a scale (LPBQ), which is more exact and slower: 16, 32, 64, 128 or 256 [default: a scale for each channel]
    #[arg(long, value_name = "N")]
    block_size: Option<BlockSize>,
    /// Even out the weights of neighbouring layers first (cross-layer equalization)
    #[arg(long)]
    equalize: bool,
    /// Leave the biases as they are, instead of making up for the rounding of the weights
    #[arg(long)]
    no_bias_correction: bool,
    /// Take and return quantized integers instead of floats
    #[arg(long)]
    quantized_io: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum AskedPrecision {
    Auto,
    Named(Precision),
}

fn parse_precision(text: &str) -> Result<AskedPrecision, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(AskedPrecision::Auto);
    }
    text.parse()
        .map(AskedPrecision::Named)
        .map_err(|advice| advice + ", or auto")
}

impl Quantize {
    pub fn auto(&self) -> hexlift::Result<Option<AutoOptions>> {
        let is_auto = self.precision == Some(AskedPrecision::Auto);
        if self.auto_budget.is_some() && !is_auto {
            let message = "--auto-budget applies only to --precision auto";
            return Err(Error::bad_input(Code::Usage, message, "Add that, or leave it out."));
        }
        let mut options = AutoOptions::default();
        options.budget = self.auto_budget.unwrap_or(options.budget);
        Ok(is_auto.then_some(options))
    }

    pub fn settings(&self) -> QuantizeSettings {
        let mut settings = QuantizeSettings::default();
        if let Some(AskedPrecision::Named(precision)) = self.precision {
            settings.precision = Some(precision);
        }
        settings.layers.clone_from(&self.layer_precision);
        settings.ranges = self.ranges;
        settings.rounding = self.rounding;
        settings.block_size = self.block_size;
        settings.equalize = self.equalize;
        settings.correct_bias = !self.no_bias_correction;
        settings.quantized_io = self.quantized_io;
        settings
    }
}

/// Clap would take a `Vec` for a flag that is repeated.
type Numbers = Box<[f32]>;

#[derive(Args)]
#[command(next_help_heading = "Images (run and verify default to what the artifact was built with)")]
pub struct Images {
    /// stretch; crop, at the centre; the length that the shorter side gets before such a crop, such as 256; or letterbox, with bars of grey 114 or as in letterbox=0 [default: stretch]
    #[arg(long, value_name = "HOW", value_parser = parse_resize)]
    resize: Option<Resize>,
    /// Put the blue channel first, as OpenCV does. --mean and --std are then in that order too
    #[arg(long)]
    bgr: bool,
    /// Put the red channel first, which is the default
    #[arg(long, conflicts_with = "bgr")]
    rgb: bool,
    /// What to subtract from the pixel values, which go from 0 to 1, or to 255 if this or --std is above 1 [default: 0]
    #[arg(long, value_name = "R,G,B", value_parser = parse_numbers, allow_hyphen_values = true)]
    mean: Option<Numbers>,
    /// What to divide them by then [default: 1]
    #[arg(long, value_name = "R,G,B", value_parser = parse_numbers, alias = "deviation")]
    std: Option<Numbers>,
}

impl Images {
    pub fn overrides(&self) -> PreprocessingOverrides {
        let mut overrides = PreprocessingOverrides::default();
        overrides.resize = self.resize;
        overrides.bgr = (self.bgr || self.rgb).then_some(self.bgr);
        overrides.mean = self.mean.as_deref().map(<[f32]>::to_vec);
        overrides.deviation = self.std.as_deref().map(<[f32]>::to_vec);
        overrides
    }
}

#[derive(Args)]
#[command(next_help_heading = "Text and audio")]
pub struct TextAndAudio {
    /// The tokenizer.json for lines of text [default: the one beside the model, or else beside the text]
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The rate that the model takes, to which WAV files are resampled [default: 16000]
    #[arg(long, value_name = "HZ", conflicts_with = "Images")]
    sample_rate: Option<u32>,
    /// Give each waveform a mean of 0 and a variance of 1, as wav2vec2 expects
    #[arg(long, conflicts_with = "Images")]
    normalize_audio: bool,
}

impl TextAndAudio {
    /// The data at a path, with the flags that can apply to it.
    pub fn data(&self, path: &Path, images: &Images) -> Data {
        let is_txt = path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("txt"));
        if is_txt && let Some(tokenizer) = &self.tokenizer {
            return Data::Text(path.to_owned(), tokenizer.clone());
        }
        if self.sample_rate.is_none() && !self.normalize_audio {
            return Data::Overriding(path.to_owned(), images.overrides());
        }
        let mut audio = AudioOptions::default();
        audio.sample_rate = self.sample_rate.unwrap_or(audio.sample_rate);
        audio.normalize = self.normalize_audio;
        Data::Audio(path.to_owned(), audio)
    }
}
