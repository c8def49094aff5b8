//! Decodes one image to upright 8-bit pixels, finding out first how much memory that takes.

use std::io::Cursor;

use anyhow::Result;
use gantrain_host::size::KIB;
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, ImageResult,
    Limits,
};

use super::{jpeg, rare_tiff};
use crate::{DecodedImage, MOST_PIXELS, Read, Visitor, Workspace, usual_range};

const DECODER_TABLES: u64 = 512 * KIB;
/// Decoders keep a few rows of intermediate values.
const BYTES_PER_COLUMN: u64 = 512;
/// Formats that phones write, and that no decoder here reads.
const UNREAD_BRANDS: [&[u8]; 5] = [b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftypavif"];
const UNREAD_EXTENSIONS: [&str; 6] = ["heic", "heif", "avif", "jxl", "jp2", "tga"];

/// What reading a file of this length takes before its header is known. The JPEG decoder makes its own copy.
pub fn file_need(len: u64) -> u64 {
    len.saturating_mul(2).saturating_add(DECODER_TABLES)
}

pub fn has_image_extension(name: &std::path::Path) -> bool {
    let is_unread = |extension: &std::ffi::OsStr| {
        UNREAD_EXTENSIONS.iter().any(|unread| extension.eq_ignore_ascii_case(unread))
    };
    has_decodable_extension(name) || name.extension().is_some_and(is_unread)
}

pub fn has_decodable_extension(name: &std::path::Path) -> bool {
    ImageFormat::from_path(name).is_ok_and(|format| format.reading_enabled())
}

/// Whether a file's first bytes are an image's. The signatures of BMP and PNM are only two letters,
/// so more of their headers must match.
pub fn starts_like_an_image(start: &[u8]) -> bool {
    match image::guess_format(start) {
        Ok(ImageFormat::Bmp) => start.get(6..10) == Some(&[0; 4]),
        Ok(ImageFormat::Pnm) => {
            start.get(2) == Some(&b'\n')
                && start.get(3).is_some_and(|next| next.is_ascii_digit() || *next == b'#')
        }
        Ok(format) if format.reading_enabled() => true,
        _ => is_unread_kind(start),
    }
}

/// Decodes `bytes` and passes the image to `visit`. Both `allowance` and a returned [`Read::Needs`]
/// count only memory beyond [`file_need`].
pub fn read(
    name: &dyn Fn() -> String,
    bytes: &[u8],
    workspace: Workspace,
    allowance: u64,
    visit: Visitor,
) -> Result<Read> {
    let damaged = |cause: &str| Ok(Read::Damaged(name(), cause.trim().to_owned()));
    let format = match image::guess_format(bytes) {
        _ if bytes.is_empty() => return damaged("it is empty, or a link to nothing"),
        _ if is_unread_kind(bytes) => {
            return damaged("HEIC and AVIF are not read; convert it to JPEG or PNG");
        }
        Ok(ImageFormat::Jpeg) if !jpeg::is_complete(bytes) => return damaged("it is cut short"),
        Ok(format) => format,
        Err(_) if [b"II+\0", b"MM\0+"].iter().any(|big| bytes.starts_with(*big)) => {
            ImageFormat::Tiff
        }
        Err(_) => return damaged("it is not an image in a format that gantrain reads"),
    };
    let admit = |(width, height): (u32, u32), need: &dyn Fn(u64) -> u64| match u64::from(width)
        * u64::from(height)
    {
        0 => Some(Read::Damaged(name(), "it has no pixels".to_owned())),
        pixels if pixels > MOST_PIXELS => Some(Read::Damaged(
            name(),
            format!("it has {width}x{height} pixels, and the most is {MOST_PIXELS}"),
        )),
        pixels => {
            let need = need(pixels)
                + BYTES_PER_COLUMN * u64::from(width)
                + workspace(width, height).max(workspace(height, width));
            (need > allowance).then_some(Read::Needs(need))
        }
    };
    let decoded = match decode(bytes, format, allowance.saturating_add(DECODER_TABLES), admit) {
        Err(ImageError::Unsupported(error)) if format == ImageFormat::Tiff => {
            rare_tiff::decode(bytes, admit).ok_or(ImageError::Unsupported(error))
        }
        decoded => decoded,
    };
    match decoded {
        Ok(Ok(image)) => {
            let width = image.width();
            let height = image.height();
            let channels = image.color().channel_count().into();
            visit(DecodedImage {
                width,
                height,
                channels,
                values: image.as_bytes(),
                format: format.extensions_str()[0],
            })
        }
        Ok(Err(refusal)) => Ok(refusal),
        // A header whose metadata alone is larger than any image is not to be believed.
        Err(ImageError::Limits(_)) if allowance < 16 * bytes.len() as u64 + 16 * DECODER_TABLES => {
            Ok(Read::Needs(2 * allowance + DECODER_TABLES))
        }
        Err(error) => damaged(&error.to_string()),
    }
}

/// Gives a reason not to decode an image of this size, given what it needs for so many pixels.
pub trait SizeCheck: Fn((u32, u32), &dyn Fn(u64) -> u64) -> Option<Read> {}

impl<F: Fn((u32, u32), &dyn Fn(u64) -> u64) -> Option<Read>> SizeCheck for F {}

/// Converts RGBA to RGB, by compositing over white.
pub fn composite_on_white(values: &mut Vec<u8>) {
    let pixels = values.len() / 4;
    for pixel in 0..pixels {
        let alpha = u32::from(values[4 * pixel + 3]);
        for channel in 0..3 {
            values[3 * pixel + channel] = ((u32::from(values[4 * pixel + channel]) * alpha
                + 255 * (255 - alpha)
                + 127)
                / 255) as u8;
        }
    }
    values.truncate(3 * pixels);
}

/// The values of black and white, where the type does not say.
pub fn range_of(values: &[f32]) -> [f32; 2] {
    let finite = values.iter().filter(|value| value.is_finite());
    let (least, most) =
        finite.fold((0.0f32, 0.0f32), |(least, most), &value| (least.min(value), most.max(value)));
    usual_range(least.into(), most.into(), true)
        .map_or([least, most], |range| range.map(|value| value as f32))
}

/// Converts to upright 8-bit grey or RGB.
pub fn normalize(mut image: DynamicImage, orientation: Orientation) -> DynamicImage {
    let channels = image.color().channel_count().into();
    let floats: &mut [f32] = match &mut image {
        DynamicImage::ImageRgb32F(floats) => floats,
        DynamicImage::ImageRgba32F(floats) => floats,
        _ => &mut [],
    };
    let [black, white] = range_of(floats);
    floats
        .chunks_exact_mut(channels)
        .flat_map(|pixel| pixel.iter_mut().take(3))
        .for_each(|value| *value = (*value - black) / (white - black));
    let width = image.width();
    let height = image.height();
    let colour = image.color();
    let mut image: DynamicImage = match (colour.has_alpha(), colour.has_color()) {
        (true, _) => {
            let mut values = image.into_rgba8().into_raw();
            composite_on_white(&mut values);
            image::RgbImage::from_raw(width, height, values)
                .expect("there are three values for each pixel")
                .into()
        }
        (false, true) => image.into_rgb8().into(),
        (false, false) => image.into_luma8().into(),
    };
    image.apply_orientation(orientation);
    image
}

fn decode(
    bytes: &[u8],
    format: ImageFormat,
    most: u64,
    admit: impl SizeCheck,
) -> ImageResult<Result<DynamicImage, Read>> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(most);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let need = |pixels: u64| {
        let is_streamed = format == ImageFormat::Png
            || (format == ImageFormat::Jpeg && jpeg::is_single_scan(bytes));
        let converted = if matches!(decoder.color_type(), ColorType::Rgb8 | ColorType::L8) {
            0
        } else {
            4 * pixels
        };
        let rotated = if orientation == Orientation::NoTransforms { 0 } else { 3 * pixels };
        decoder.total_bytes()
            + (converted + rotated).max(if is_streamed { 0 } else { 3 * decoder.total_bytes() })
    };
    Ok(match admit(decoder.dimensions(), &need) {
        Some(refusal) => Err(refusal),
        None => Ok(normalize(DynamicImage::from_decoder(decoder)?, orientation)),
    })
}

fn is_unread_kind(start: &[u8]) -> bool {
    start.get(4..12).is_some_and(|brand| UNREAD_BRANDS.contains(&brand))
}
