//! Decodes one image file, finding out first how much memory that takes.

use std::fs::{self, File};
use std::io::{self, BufReader, Read as _};
use std::path::Path;

use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, ImageResult,
    Limits,
};

use super::source::{Picture, Read, Visitor, Workspace};
use crate::size::KIB;

const DECODER_TABLES: u64 = 512 * KIB;
/// Decoders keep a few rows of intermediate values.
const BYTES_PER_COLUMN: u64 = 512;

struct Opened<D> {
    decoder: D,
    orientation: Orientation,
    need: u64,
}

/// What [`open`] may allocate: the JPEG decoder reads the whole file before it says anything.
fn header_need(path: &Path) -> io::Result<u64> {
    Ok(2 * fs::metadata(path)?.len() + DECODER_TABLES)
}

/// What [`read`] takes, if the file's header can be read within `allowance`.
pub fn need(path: &Path, workspace: Workspace, allowance: u64) -> Option<u64> {
    let header = header_need(path).ok().filter(|&header| header <= allowance)?;
    Some(open(path, workspace, allowance).ok()?.need.saturating_add(header))
}

/// From RGBA to RGB.
pub fn lay_over_white(values: &mut Vec<u8>) {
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

fn open(
    path: &Path,
    workspace: Workspace,
    allowance: u64,
) -> ImageResult<Opened<impl ImageDecoder>> {
    let mut reader = ImageReader::open(path)?.with_guessed_format()?;
    let (format, mut limits) = (reader.format(), Limits::no_limits());
    limits.max_alloc = Some(allowance);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);

    let (width, height) = decoder.dimensions();
    let (decoded, rgb) = (decoder.total_bytes(), 3 * u64::from(width) * u64::from(height));
    let while_decoding = match format {
        Some(ImageFormat::Png) => 0,
        Some(ImageFormat::Jpeg) if is_single_scan(path).unwrap_or(false) => 0,
        _ => decoded.saturating_mul(3),
    };
    let converted = if decoder.color_type() == ColorType::Rgb8 { 0 } else { rgb };
    let rotated = if orientation == Orientation::NoTransforms { 0 } else { rgb };
    let fixed = BYTES_PER_COLUMN * u64::from(width) + workspace(width.max(1), height.max(1));
    let need =
        decoded.saturating_add(while_decoding.max(converted + rotated)).saturating_add(fixed);
    Ok(Opened { decoder, orientation, need })
}

/// An error means that the file could not be read, which may pass. That is no reason to skip it.
pub fn read(
    path: &Path,
    workspace: Workspace,
    allowance: u64,
    visit: Visitor,
) -> anyhow::Result<Read> {
    let header = header_need(path)?;
    if header > allowance {
        return Ok(Read::Needs(header));
    }
    let damaged =
        |cause: &str| Ok(Read::Damaged(path.display().to_string(), cause.trim().to_owned()));
    let image = match open(path, workspace, allowance) {
        Ok(Opened { need, .. }) if need > allowance - header => {
            return Ok(Read::Needs(need.saturating_add(header)));
        }
        opened => opened.and_then(|Opened { decoder, orientation, .. }| {
            let mut image = DynamicImage::from(DynamicImage::from_decoder(decoder)?.into_rgb8());
            image.apply_orientation(orientation);
            Ok(image)
        }),
    };
    match image {
        Ok(image) if image.as_bytes().is_empty() => damaged("it has no pixels"),
        Ok(image) => {
            let picture = Picture {
                width: image.width(),
                height: image.height(),
                channels: 3,
                values: image.as_bytes(),
            };
            visit(picture)
        }
        Err(ImageError::Limits(_)) if allowance < u64::MAX / 2 => Ok(Read::Needs(2 * allowance)),
        Err(ImageError::IoError(error)) if error.raw_os_error().is_some() => Err(error.into()),
        Err(error) => damaged(&error.to_string()),
    }
}

/// Whether a JPEG is decoded row by row. One with several scans holds every coefficient until the last.
fn is_single_scan(path: &Path) -> io::Result<bool> {
    const SEQUENTIAL_FRAMES: [u8; 2] = [0xC0, 0xC1];
    const START_OF_SCAN: u8 = 0xDA;
    let mut file = BufReader::new(File::open(path)?);
    let mut components = None;
    file.seek_relative(2)?;
    loop {
        let mut head = [0; 10];
        file.read_exact(&mut head)?;
        match head {
            [0xFF, START_OF_SCAN, _, _, in_scan, ..] => return Ok(components == Some(in_scan)),
            [0xFF, marker, .., in_frame] if SEQUENTIAL_FRAMES.contains(&marker) => {
                components = Some(in_frame)
            }
            [0xFF, ..] => {}
            _ => return Ok(false),
        }
        file.seek_relative(
            i64::from(u16::from_be_bytes([head[2], head[3]])) + 2 - head.len() as i64,
        )?;
    }
}
