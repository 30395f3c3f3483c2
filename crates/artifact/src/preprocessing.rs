//! The steps that turn an image file into a model's input, as a manifest records them.

use std::fmt;

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::PixelNormalization;
use serde::{Deserialize, Serialize};

/// How an image is brought to the size of an input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resize {
    /// All of it, whatever that does to its proportions.
    #[default]
    Stretch,
    /// The largest part at its centre that has the input's proportions.
    Crop,
    /// The input's size at its centre, once its shorter side has this many pixels.
    ShorterSide(u32),
    /// All of it in its own proportions, centred between bars of this grey pixel value, from 0 to 255.
    Letterbox(u8),
}

impl Resize {
    /// Letterboxing with the grey that YOLO models are trained on.
    pub const LETTERBOX: Self = Self::Letterbox(114);
}

/// How images become inputs: resized, in RGB or BGR order, and for a float input `(pixel - mean) / deviation`.
///
/// Pixel values go from 0 to 1, or to 255 if the mean or the deviation is above 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preprocessing {
    /// How images get their size.
    pub resize: Resize,
    /// Whether the blue channel comes first.
    pub bgr: bool,
    /// One mean for all channels, or one for each in the input's order.
    pub mean: Vec<f32>,
    /// One standard deviation for all channels, or one for each in the input's order.
    pub deviation: Vec<f32>,
}

impl Default for Preprocessing {
    fn default() -> Self {
        Self {
            resize: Resize::default(),
            bgr: false,
            mean: vec![0.0],
            deviation: vec![1.0],
        }
    }
}

impl Preprocessing {
    /// Whether the mean or the deviation changes any pixel value.
    pub fn normalizes(&self) -> bool {
        self.mean.iter().any(|&mean| mean != 0.0) || self.deviation.iter().any(|&deviation| deviation != 1.0)
    }

    /// The same size and order of channels, with no mean or deviation.
    #[must_use]
    pub fn without_normalization(&self) -> Self {
        Self {
            resize: self.resize,
            bgr: self.bgr,
            ..Self::default()
        }
    }

    /// The pixel value of white before the mean is taken off: 1 or 255.
    pub fn top_level(&self) -> f32 {
        if self.mean.iter().chain(&self.deviation).any(|&number| number > 1.0) {
            255.0
        } else {
            1.0
        }
    }

    /// The normalization that a graph applies if it takes the uint8 pixel values themselves.
    pub fn levels(&self) -> Result<PixelNormalization> {
        self.check()?;
        let channels = self.mean.len().max(self.deviation.len());
        let statistics = self
            .mean
            .iter()
            .cycle()
            .zip(self.deviation.iter().cycle())
            .take(channels);
        let (scale, offset) = statistics
            .map(|(mean, deviation)| (self.top_level() / 255.0 / deviation, -mean / deviation))
            .unzip();
        Ok(PixelNormalization { scale, offset })
    }

    /// Fails unless the mean and the deviation can be applied.
    pub fn check(&self) -> Result<()> {
        let is_list = |list: &[f32]| [1, 3].contains(&list.len()) && list.iter().all(|number| number.is_finite());
        if is_list(&self.mean) && is_list(&self.deviation) && self.deviation.iter().all(|&deviation| deviation > 0.0) {
            return Ok(());
        }
        let message = "--mean and --std each take one number or three, and a deviation is above zero";
        Err(Error::bad_input(
            Code::Usage,
            message,
            "Write them as in --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225.",
        ))
    }
}

impl fmt::Display for Preprocessing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resize {
            Resize::Stretch => write!(f, "Images are stretched to the input's size"),
            Resize::Crop => write!(f, "Images are cropped at the centre and resized to the input's size"),
            Resize::ShorterSide(side) => {
                write!(
                    f,
                    "Images are resized to a shorter side of {side} and cropped at the centre"
                )
            }
            Resize::Letterbox(grey) => {
                write!(f, "Images are letterboxed to the input's size with bars of grey {grey}")
            }
        }?;
        let order = if self.bgr { "BGR" } else { "RGB" };
        write!(
            f,
            ", in {order} order, and scaled to 0..{} for a float input, with ",
            self.top_level()
        )?;
        if self.normalizes() {
            write!(f, "mean {:?} and deviation {:?}", self.mean, self.deviation)
        } else {
            write!(f, "no mean or deviation")
        }
    }
}

/// The steps of preprocessing that the user names. The others stay as an artifact recorded them, or at their defaults.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PreprocessingOverrides {
    /// In place of [`Preprocessing::resize`].
    pub resize: Option<Resize>,
    /// In place of [`Preprocessing::bgr`].
    pub bgr: Option<bool>,
    /// In place of [`Preprocessing::mean`].
    pub mean: Option<Vec<f32>>,
    /// In place of [`Preprocessing::deviation`].
    pub deviation: Option<Vec<f32>>,
}

impl PreprocessingOverrides {
    /// Whether no step is named.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// `base` with the named steps replaced.
    pub fn applied_to(&self, base: Preprocessing) -> Preprocessing {
        Preprocessing {
            resize: self.resize.unwrap_or(base.resize),
            bgr: self.bgr.unwrap_or(base.bgr),
            mean: self.mean.clone().unwrap_or(base.mean),
            deviation: self.deviation.clone().unwrap_or(base.deviation),
        }
    }
}

impl From<Preprocessing> for PreprocessingOverrides {
    fn from(
        Preprocessing {
            resize,
            bgr,
            mean,
            deviation,
        }: Preprocessing,
    ) -> Self {
        Self {
            resize: Some(resize),
            bgr: Some(bgr),
            mean: Some(mean),
            deviation: Some(deviation),
        }
    }
}
