//! The TIFFs that the `image` crate rejects: palettes, YCbCr, grey with alpha, and the grey of
//! scientific cameras.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, Rgba, RgbaImage};
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::Tag;

use super::decode::{SizeCheck, normalize, range_of};
use crate::Read;

const PHOTOMETRIC: u16 = 262;
const BLACK_IS_ZERO: u16 = 1;
/// Memory for the file's samples, those as floats, and two copies of the image.
const BYTES_PER_PIXEL: u64 = 48;

pub fn decode(bytes: &[u8], admit: impl SizeCheck) -> Option<Result<DynamicImage, Read>> {
    let mut original = Decoder::new(Cursor::new(bytes)).ok()?;
    let (width, height) = original.dimensions().ok()?;
    if let Some(refusal) = admit((width, height), &|pixels| BYTES_PER_PIXEL * pixels) {
        return Some(Err(refusal));
    }
    let orientation = original
        .get_tag_unsigned(Tag::Orientation)
        .ok()
        .and_then(Orientation::from_exif)
        .unwrap_or(Orientation::NoTransforms);
    let palette = original.get_tag_u16_vec(Tag::ColorMap).ok();
    // The decoder refuses a palette, but reads its indices if they are said to be grey.
    let relabelled = palette.as_ref().and_then(|_| as_grey(bytes));
    let mut decoder = Decoder::new(Cursor::new(relabelled.as_deref().unwrap_or(bytes)))
        .ok()?
        .with_limits(Limits::unlimited());
    let (bits, channels) = match decoder.colortype().ok()? {
        ColorType::Gray(bits) => (bits, 1),
        ColorType::GrayA(bits) | ColorType::Multiband { bit_depth: bits, num_samples: 2 } => {
            (bits, 2)
        }
        ColorType::YCbCr(8) => (8, 3),
        _ => return None,
    };
    let (samples, is_float) = numbers(decoder.read_image().ok()?, bits, width as usize * channels)?;
    // Floats and wide integers seldom fill their type.
    let [black, white] = if bits <= 16 && !is_float {
        [0.0, ((1u32 << bits) - 1) as f32]
    } else {
        range_of(&samples)
    };
    let pixel = |x: u32, y: u32| {
        let sample = |channel| {
            samples
                .get((y as usize * width as usize + x as usize) * channels + channel)
                .copied()
                .unwrap_or(0.0)
        };
        let shade = |channel| ((sample(channel) - black) * 255.0 / (white - black) + 0.5) as u8;
        let listed = |palette: &Vec<u16>, channel: usize| {
            palette
                .get(channel * palette.len() / 3 + sample(0) as usize)
                .map_or(0, |value| (value >> 8) as u8)
        };
        let [red, green, blue] = [0, 1, 2]
            .map(|channel| palette.as_ref().map_or(shade(0), |palette| listed(palette, channel)));
        if channels == 3 {
            let [luma, blue, red] = [sample(0) + 0.5, sample(1) - 128.0, sample(2) - 128.0];
            return Rgba(
                [luma + 1.402 * red, luma - 0.344 * blue - 0.714 * red, luma + 1.772 * blue, 255.0]
                    .map(|value| value as u8),
            );
        }
        Rgba([red, green, blue, if channels == 2 { shade(1) } else { 255 }])
    };
    Some(Ok(normalize(RgbaImage::from_fn(width, height, pixel).into(), orientation)))
}

/// Converts the samples to f32, and says whether they were floats.
fn numbers(decoded: DecodingResult, bits: u8, per_row: usize) -> Option<(Vec<f32>, bool)> {
    let bits = usize::from(bits);
    Some(match decoded {
        DecodingResult::U8(packed) if matches!(bits, 1 | 2 | 4 | 8) => {
            let unpack = |row: &[u8], place: usize| {
                f32::from(
                    row[place * bits / 8] >> (8 - bits - place * bits % 8) & (0xFF >> (8 - bits)),
                )
            };
            (
                packed
                    .chunks_exact((per_row * bits).div_ceil(8))
                    .flat_map(|row| (0..per_row).map(move |place| unpack(row, place)))
                    .collect(),
                false,
            )
        }
        DecodingResult::U16(values) if bits == 16 => {
            (values.into_iter().map(f32::from).collect(), false)
        }
        DecodingResult::I16(values) => {
            (values.into_iter().map(|value| 2.0 * f32::from(value)).collect(), false)
        }
        DecodingResult::U32(values) => {
            (values.into_iter().map(|value| value as f32).collect(), false)
        }
        DecodingResult::I32(values) => {
            (values.into_iter().map(|value| value as f32).collect(), false)
        }
        DecodingResult::F32(values) => (values, true),
        DecodingResult::F64(values) => {
            (values.into_iter().map(|value| value as f32).collect(), true)
        }
        _ => return None,
    })
}

fn as_grey(bytes: &[u8]) -> Option<Vec<u8>> {
    let is_little = bytes.starts_with(b"II");
    let short = |value: u16| if is_little { value.to_le_bytes() } else { value.to_be_bytes() };
    let offset = *bytes.get(4..)?.first_chunk()?;
    let first_entry =
        2 + if is_little { u32::from_le_bytes(offset) } else { u32::from_be_bytes(offset) }
            as usize;
    let mut copy = bytes.to_vec();
    let entry = copy
        .get_mut(first_entry..)?
        .chunks_exact_mut(12)
        .find(|entry| entry.starts_with(&short(PHOTOMETRIC)))?;
    entry[8..10].copy_from_slice(&short(BLACK_IS_ZERO));
    Some(copy)
}
