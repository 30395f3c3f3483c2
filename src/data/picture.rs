//! Decodes an image file to opaque, upright pixels of 8 or 16 bits.

use std::io::Cursor;

use image::{ColorType, DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader, Rgb};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, options::DecoderOptions},
};

use super::Problem;

/// The factor from an 8-bit pixel value to a 16-bit one.
pub(super) const U8_TO_U16: u16 = 257;
/// A header can claim any size.
const MAX_BYTES: u64 = 1 << 30;

type Rgb16Image = ImageBuffer<Rgb<u16>, Vec<u16>>;

fn damaged(error: impl std::fmt::Display) -> Problem {
    Problem::unreadable(
        format!(
            "it is not a whole image that hexlift can read ({})",
            error.to_string().trim()
        ),
        "Copy it again, or save it as PNG, JPEG, WebP, BMP or TIFF.",
    )
}

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, Problem> {
    let reader = ImageReader::new(Cursor::new(bytes))
        .with_guessed_format()
        .map_err(damaged)?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    if decoder.total_bytes() > MAX_BYTES {
        let (width, height) = decoder.dimensions();
        return Err(Problem::unreadable(
            format!("its {width} by {height} pixels take over 1 GiB"),
            "Scale it down.",
        ));
    }
    if matches!(decoder.color_type(), ColorType::Rgb32F | ColorType::Rgba32F) {
        let fix = "Prepare the input yourself, and save it with numpy.save.";
        return Err(Problem::unreadable(
            "its pixels are floats, which do not say what value is white",
            fix,
        ));
    }
    if is_jpeg {
        check_jpeg_is_whole(bytes)?;
    }
    // A phone stores a photograph as its sensor lies, and notes how to turn it.
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(if image.has_alpha() { over_white(&image) } else { image })
}

/// `image` fills in what a truncated JPEG lacks, and has no option not to. Its decoder's incremental mode reports the
/// early end, and unlike the strict mode still takes the harmless flaws of real cameras' files.
fn check_jpeg_is_whole(bytes: &[u8]) -> Result<(), Problem> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.set_incremental_mode(true);
    match decoder.decode() {
        Ok(_) => Ok(()),
        Err(error) if error.is_recoverable_eof() => Err(damaged("the JPEG is truncated")),
        Err(error) => Err(damaged(error)),
    }
}

fn over_white(image: &DynamicImage) -> DynamicImage {
    const WHITE: u32 = u16::MAX as u32;
    let source = image.to_rgba16();
    let opaque = Rgb16Image::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = source[(x, y)].0.map(u32::from);
        Rgb([red, green, blue].map(|value| (WHITE - ((WHITE - value) * alpha + WHITE / 2) / WHITE) as u16))
    });
    at_depth_of(image, opaque)
}

pub(super) fn has_16_bits(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() > image.color().channel_count()
}

/// Pixels that were computed from `source`, with as many bits as it has.
pub(super) fn at_depth_of(source: &DynamicImage, pixels: Rgb16Image) -> DynamicImage {
    let image = DynamicImage::from(pixels);
    if has_16_bits(source) {
        image
    } else {
        image.into_rgb8().into()
    }
}
