//! Turns a picture into a model's input: its size, its channels and its pixel values.

use hexlift_artifact::{Preprocessing, Resize};
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{DType, Tensor};
use image::{
    DynamicImage,
    imageops::{self, FilterType},
};

use super::{Problem, fit, picture};

/// The image that an input takes.
struct Layout {
    height: u32,
    width: u32,
    channels: usize,
    channels_last: bool,
}

impl Layout {
    fn of(spec: &TensorSpec) -> Result<Self, Problem> {
        let unbatched = spec
            .ty
            .shape
            .strip_prefix(&[1])
            .filter(|rest| rest.len() == 3)
            .unwrap_or(&spec.ty.shape);
        let (height, width, channels, channels_last) = match *unbatched {
            [channels @ (1 | 3), height @ (1..), width @ (1..)] => (height, width, channels, false),
            [height @ (1..), width @ (1..), channels @ (1 | 3)] => (height, width, channels, true),
            _ => {
                let message = format!(
                    "it is an image, and `{}` ({}) is not one grey or RGB image",
                    spec.name, spec.ty
                );
                return Err(Problem::mismatch(
                    message,
                    "Prepare the input yourself, and save it with numpy.save.",
                ));
            }
        };
        Ok(Self {
            height: height as u32,
            width: width as u32,
            channels,
            channels_last,
        })
    }
}

pub(super) fn read(bytes: &[u8], spec: &TensorSpec, preprocessing: &Preprocessing) -> Result<Tensor, Problem> {
    let layout = Layout::of(spec)?;
    let dtype = spec.ty.dtype;
    if (preprocessing.normalizes() && !dtype.is_float())
        || preprocessing.mean.len().max(preprocessing.deviation.len()) > layout.channels
    {
        let message = format!("--mean and --std do not fit `{}` ({})", spec.name, spec.ty);
        let fix = "Leave them out for an integer input, and give one number each for a grey one.";
        return Err(Problem::mismatch(message, fix));
    }
    let image = resized(&picture::decode(bytes)?, preprocessing.resize, &layout, spec)?;

    let keeps_16_bits = picture::has_16_bits(&image) && dtype.size() > 1;
    let mut values: Vec<u16> = match (layout.channels, keeps_16_bits) {
        (1, true) => image.into_luma16().into_raw(),
        (_, true) => image.into_rgb16().into_raw(),
        (1, false) => image.into_luma8().iter().map(|&value| value.into()).collect(),
        (_, false) => image.into_rgb8().iter().map(|&value| value.into()).collect(),
    };
    if preprocessing.bgr {
        values.chunks_mut(layout.channels).for_each(<[u16]>::reverse);
    }

    let shape = [layout.height as usize, layout.width as usize, layout.channels];
    let pixels = if dtype.is_float() {
        let white = if keeps_16_bits { 65535.0 } else { 255.0 };
        let divisor = white / preprocessing.top_level();
        let statistics = preprocessing
            .mean
            .iter()
            .cycle()
            .zip(preprocessing.deviation.iter().cycle());
        let normalize =
            |(&value, (mean, deviation)): (&u16, (&f32, &f32))| (f32::from(value) / divisor - mean) / deviation;
        Tensor::from_f32(&shape, values.iter().zip(statistics).map(normalize))
    } else {
        Tensor::from_integers(DType::Uint16, &shape, values.into_iter().map(i64::from))
    };
    let axes = if layout.channels_last { [0, 1, 2] } else { [2, 0, 1] };
    fit::tensor(&pixels.permute(&axes).reshape(&spec.ty.shape), spec)
}

fn resized(image: &DynamicImage, resize: Resize, layout: &Layout, spec: &TensorSpec) -> Result<DynamicImage, Problem> {
    let columns = f64::from(image.width());
    let rows = f64::from(image.height());
    // Each ratio is how many of the image's pixels make one of the input's.
    let across = columns / f64::from(layout.width);
    let down = rows / f64::from(layout.height);
    match resize {
        Resize::Crop => Ok(cropped(image, across.min(down), layout)),
        Resize::ShorterSide(side) if side >= layout.width.min(layout.height) => {
            let ratio = columns.min(rows) / f64::from(side);
            Ok(cropped(image, ratio.min(across).min(down), layout))
        }
        Resize::ShorterSide(side) => {
            let message = format!(
                "a shorter side of {side} is too small for `{}` ({})",
                spec.name, spec.ty
            );
            Err(Problem::mismatch(
                message,
                "Give --resize at least the input's own size.",
            ))
        }
        Resize::Letterbox(grey) => Ok(letterboxed(image, across.max(down), grey, layout)),
        _ => Ok(image.resize_exact(layout.width, layout.height, FilterType::Triangle)),
    }
}

fn scaled(side: u32, factor: f64) -> u32 {
    ((f64::from(side) * factor).round() as u32).max(1)
}

fn cropped(image: &DynamicImage, ratio: f64, layout: &Layout) -> DynamicImage {
    let width = scaled(layout.width, ratio);
    let height = scaled(layout.height, ratio);
    let centre = image.crop_imm(
        (image.width() - width) / 2,
        (image.height() - height) / 2,
        width,
        height,
    );
    centre.resize_exact(layout.width, layout.height, FilterType::Triangle)
}

/// An odd row or column of the bars goes to the bottom or the right, as in Ultralytics.
fn letterboxed(image: &DynamicImage, ratio: f64, grey: u8, layout: &Layout) -> DynamicImage {
    let width = scaled(image.width(), 1.0 / ratio);
    let height = scaled(image.height(), 1.0 / ratio);
    let inner = image.resize_exact(width, height, FilterType::Triangle).into_rgb16();
    let bar = image::Rgb([u16::from(grey) * picture::U8_TO_U16; 3]);
    let mut canvas = image::ImageBuffer::from_pixel(layout.width, layout.height, bar);
    let left = (layout.width - width) / 2;
    let top = (layout.height - height) / 2;
    imageops::replace(&mut canvas, &inner, left.into(), top.into());
    picture::at_depth_of(image, canvas)
}
