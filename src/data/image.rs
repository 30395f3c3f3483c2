//! PNG and JPEG files as inputs.

use std::{fmt, io::Cursor};

use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, imageops::FilterType};

use super::Problem;
use crate::{DType, Error, Levels, Tensor, TensorType, port::Port};

/// How an image is brought to the size of an input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// All of it, whatever that does to its proportions.
    #[default]
    Stretch,
    /// The largest part at its centre that has the input's proportions.
    Crop,
    /// The input's size at its centre, once its shorter side has this many pixels.
    ShorterSide(u32),
}

/// How images become inputs: resized, in RGB order, and for a float input `(level - mean) / deviation`.
///
/// Levels go from 0 to 1, or to 255 if the mean or the deviation is above 1.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preprocessing {
    /// How they get their size.
    pub resize: Resize,
    /// One for all channels, or one for each.
    pub mean: Vec<f32>,
    /// One for all channels, or one for each.
    pub deviation: Vec<f32>,
}

impl Default for Preprocessing {
    fn default() -> Self {
        Self { resize: Resize::default(), mean: vec![0.0], deviation: vec![1.0] }
    }
}

impl Preprocessing {
    fn is_plain(&self) -> bool {
        self.mean == [0.0] && self.deviation == [1.0]
    }

    fn top_level(&self) -> f32 {
        if self.mean.iter().chain(&self.deviation).any(|&number| number > 1.0) { 255.0 } else { 1.0 }
    }

    /// The same steps, for a graph that takes the levels themselves.
    pub fn levels(&self) -> crate::Result<Levels> {
        self.check()?;
        let channels = self.mean.len().max(self.deviation.len());
        let statistics = self.mean.iter().cycle().zip(self.deviation.iter().cycle()).take(channels);
        let (scale, offset) =
            statistics.map(|(mean, deviation)| (self.top_level() / 255.0 / deviation, -mean / deviation)).unzip();
        Ok(Levels { scale, offset })
    }

    pub(super) fn check(&self) -> crate::Result<()> {
        let is_list = |list: &[f32]| [1, 3].contains(&list.len()) && list.iter().all(|it| it.is_finite());
        if is_list(&self.mean) && is_list(&self.deviation) && self.deviation.iter().all(|&it| it > 0.0) {
            return Ok(());
        }
        let message = "--mean and --std each take one number or three, and a deviation is above zero";
        Err(Error::bad_input("usage", message, "Write them as in --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225."))
    }
}

impl fmt::Display for Preprocessing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resize {
            Resize::Stretch => write!(f, "Images are stretched to the input's size"),
            Resize::Crop => write!(f, "Images are cropped at the centre and resized to the input's size"),
            Resize::ShorterSide(side) => {
                write!(f, "Images are resized to a shorter side of {side} and cropped at the centre")
            }
        }?;
        write!(f, ", in RGB order, and scaled to 0..{} for a float input, with ", self.top_level())?;
        if self.is_plain() {
            write!(f, "no mean or deviation")
        } else {
            write!(f, "mean {:?} and deviation {:?}", self.mean, self.deviation)
        }
    }
}

/// A phone stores a photograph as its sensor lies, and notes how to turn it.
fn upright(bytes: &[u8]) -> ImageResult<DynamicImage> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

pub(super) fn read(bytes: &[u8], port: &Port, how: &Preprocessing) -> Result<Tensor, Problem> {
    let unbatched = port.ty.shape.strip_prefix(&[1]).filter(|rest| rest.len() == 3).unwrap_or(&port.ty.shape);
    let (height, width, channels, perm) = match *unbatched {
        [channels @ (1 | 3), height, width] => (height, width, channels, [2, 0, 1]),
        [height, width, channels @ (1 | 3)] => (height, width, channels, [0, 1, 2]),
        _ => {
            let message = format!("it is an image, and `{}` ({}) is not one grey or RGB image", port.name, port.ty);
            return Err(Problem::mismatch(message, "Prepare the input yourself, and save it with numpy.save."));
        }
    };
    let image = upright(bytes).map_err(|error| Problem::unreadable(error, "Save it again as PNG or JPEG."))?;
    let (columns, rows) = (f64::from(image.width()), f64::from(image.height()));
    let filling = (columns / width as f64).min(rows / height as f64);
    // How many of the image's pixels make one of the input's, along each side.
    let [across, down] = match how.resize {
        Resize::Stretch => [columns / width as f64, rows / height as f64],
        Resize::Crop => [filling; 2],
        Resize::ShorterSide(side) if side as usize >= width.min(height) => {
            [(columns.min(rows) / f64::from(side)).min(filling); 2]
        }
        Resize::ShorterSide(side) => {
            let message = format!("a shorter side of {side} is too small for `{}` ({})", port.name, port.ty);
            return Err(Problem::mismatch(message, "Give --resize at least the input's own size."));
        }
    };
    let [kept_columns, kept_rows] =
        [across * width as f64, down * height as f64].map(|size| (size.round() as u32).max(1));
    let image =
        image.crop_imm((image.width() - kept_columns) / 2, (image.height() - kept_rows) / 2, kept_columns, kept_rows);
    let image = image.resize_exact(width as u32, height as u32, FilterType::Triangle);
    let pixels = if channels == 1 { image.into_luma8().into_raw() } else { image.into_rgb8().into_raw() };
    let pixels =
        Tensor::from_bytes(TensorType::new(DType::Uint8, [height, width, channels]), pixels).expect("it was resized");
    let arranged = |pixels: Tensor| pixels.permute(&perm).reshape(&port.ty.shape);
    if !(how.is_plain() || port.ty.dtype.is_float()) || how.mean.len().max(how.deviation.len()) > channels {
        let message = format!("--mean and --std do not fit `{}` ({})", port.name, port.ty);
        return Err(Problem::mismatch(
            message,
            "Leave them out for an integer input, and give one number each for a grey one.",
        ));
    }
    if !port.ty.dtype.is_float() {
        return super::fit::tensor(&arranged(pixels), port);
    }
    let (statistics, step) = (how.mean.iter().cycle().zip(how.deviation.iter().cycle()), 255.0 / how.top_level());
    let values =
        pixels.to_f32().into_iter().zip(statistics).map(|(level, (mean, deviation))| (level / step - mean) / deviation);
    Ok(arranged(Tensor::from_f32(pixels.shape(), values).cast(port.ty.dtype)))
}
