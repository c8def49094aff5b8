//! Decodes one image and turns it upright, finding out first how much memory that takes.

use std::cell::Cell;
use std::io::{BufRead, Cursor, Seek};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, bail};
use gantrain_host::size::KIB;
use image::codecs::pnm::PnmDecoder;
use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::tiff::{self, Seekable};
use crate::{
    DecodedImage, MOST_PIXELS, Read, SampleType, Values, Visitor, Workspace, jpeg, orientation,
};

const DECODER_TABLES: u64 = 512 * KIB;
/// Decoders keep a few rows of intermediate values.
const BYTES_PER_COLUMN: u64 = 512;
const PNG_BIT_DEPTH: usize = 24;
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
    match format_of(start) {
        Some(ImageFormat::Bmp) => start.get(6..10) == Some(&[0; 4]),
        Some(ImageFormat::Pnm) => {
            start.get(2) == Some(&b'\n')
                && start.get(3).is_some_and(|next| next.is_ascii_digit() || *next == b'#')
        }
        Some(format) if format.reading_enabled() => true,
        _ => is_unread_kind(start),
    }
}

/// Whether a file that starts like this may have more than 8 bits.
pub fn may_be_deep(start: &[u8]) -> bool {
    match format_of(start) {
        Some(ImageFormat::Png) => start.get(PNG_BIT_DEPTH) == Some(&16),
        format => matches!(format, Some(ImageFormat::Tiff | ImageFormat::Pnm)),
    }
}

fn format_of(start: &[u8]) -> Option<ImageFormat> {
    let is_big_tiff = [b"II+\0", b"MM\0+"].iter().any(|big| start.starts_with(*big));
    image::guess_format(start).ok().or(is_big_tiff.then_some(ImageFormat::Tiff))
}

pub enum Encoded<'e> {
    Whole(&'e [u8]),
    /// The page at this offset in a TIFF stack.
    Page(&'e mut dyn Seekable, u64),
}

/// Decodes an image and passes it to `visit`. Both `allowance` and a returned [`Read::Needs`] count
/// only memory beyond [`file_need`].
pub fn read(
    name: &dyn Fn() -> String,
    encoded: Encoded,
    workspace: Workspace,
    allowance: u64,
    visit: Visitor,
) -> Result<Read> {
    let damaged = |cause: &str| Ok(Read::Damaged(name(), cause.trim().to_owned()));
    let admit = |[width, height]: [u32; 2], need: &dyn Fn(u64) -> u64| match u64::from(width)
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
    let most = allowance.saturating_add(DECODER_TABLES);
    let len = if let Encoded::Whole(bytes) = encoded { bytes.len() as u64 } else { 0 };
    let decoded = without_panics(|| match encoded {
        Encoded::Page(file, page) => tiff::decode(file, Some(page), most, &admit),
        Encoded::Whole(bytes) => decode_whole(bytes, most, &admit),
    });
    match decoded {
        Ok(Ok(Ok(Decoded { about, values }))) => {
            visit(DecodedImage { values: values.borrowed(), ..about })
        }
        Ok(Ok(Err(refusal))) => Ok(refusal),
        Ok(Err(error)) => match error.downcast_ref() {
            // A header whose metadata alone is larger than any image is not to be believed.
            Some(ImageError::Limits(_)) if allowance < 16 * (len + DECODER_TABLES) => {
                Ok(Read::Needs(2 * allowance + DECODER_TABLES))
            }
            _ => damaged(&error.to_string()),
        },
        Err(cause) => damaged(&cause),
    }
}

fn decode_whole(bytes: &[u8], most: u64, admit: &dyn SizeCheck) -> Result<Result<Decoded, Read>> {
    let format = match format_of(bytes) {
        _ if bytes.is_empty() => bail!("it is empty, or a link to nothing"),
        _ if is_unread_kind(bytes) => {
            bail!("HEIC and AVIF are not read; convert it to JPEG or PNG")
        }
        Some(ImageFormat::Jpeg) if !jpeg::is_complete(bytes) => bail!("it is cut short"),
        Some(ImageFormat::Tiff) => return tiff::decode(&mut Cursor::new(bytes), None, most, admit),
        Some(format) => format,
        None => bail!("it is not an image in a format that gantrain reads"),
    };
    let is_streamed =
        format == ImageFormat::Png || (format == ImageFormat::Jpeg && jpeg::is_single_scan(bytes));
    let mut decoded = with_image_crate(&mut Cursor::new(bytes), format, most, is_streamed, admit)?;
    if let (ImageFormat::Pnm, Ok(Decoded { about, values: OwnedValues::Floats(values) })) =
        (format, &mut decoded)
    {
        // The decoder has stretched the values to fill 16 bits.
        let top = PnmDecoder::new(bytes)?.header().maximal_sample() as f32;
        values.iter_mut().for_each(|value| *value = (*value * (top / 65535.0)).round());
        about.usual_range = Some([0.0, top]);
    }
    Ok(decoded)
}

/// Gives a reason not to decode an image of this size, given what it needs for so many pixels.
pub(crate) trait SizeCheck: Fn([u32; 2], &dyn Fn(u64) -> u64) -> Option<Read> {}

impl<F: Fn([u32; 2], &dyn Fn(u64) -> u64) -> Option<Read>> SizeCheck for F {}

pub(crate) struct Decoded {
    /// Everything but the values.
    pub about: DecodedImage<'static>,
    pub values: OwnedValues,
}

pub(crate) enum OwnedValues {
    Bytes(Vec<u8>),
    Floats(Vec<f32>),
}

impl OwnedValues {
    fn borrowed(&self) -> Values<'_> {
        match self {
            Self::Bytes(values) => Values::Bytes(values),
            Self::Floats(values) => Values::Floats(values),
        }
    }
}

/// One type of reader, since each would compile every decoder again.
pub(crate) trait Buffered: BufRead + Seek {}

impl<R: BufRead + Seek> Buffered for R {}

pub(crate) fn with_image_crate(
    file: &mut dyn Buffered,
    format: ImageFormat,
    most: u64,
    is_streamed: bool,
    admit: &dyn SizeCheck,
) -> Result<Result<Decoded, Read>> {
    let mut reader = ImageReader::with_format(file, format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(most);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let orientation = orientation::of(&mut decoder, format);
    let (colour, bytes) = (decoder.color_type(), decoder.total_bytes());
    let bands = colour.channel_count();
    let is_deep = colour.bytes_per_pixel() > bands;
    let need = |pixels: u64| {
        let floats = if is_deep { 2 * bytes } else { 0 };
        let shades = if matches!(colour, ColorType::Rgb8 | ColorType::L8) { 0 } else { 3 * pixels };
        let turned = if orientation == Orientation::NoTransforms { 0 } else { bytes };
        bytes + (floats + shades + turned).max(if is_streamed { 0 } else { 3 * bytes })
    };
    if let Some(refusal) = admit(decoder.dimensions().into(), &need) {
        return Ok(Err(refusal));
    }
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let size = [image.width(), image.height()];
    let (values, stored_as) = match image.as_flat_samples_u16() {
        Some(deep) => {
            let values = deep.samples.iter().copied().map(f32::from).collect();
            (OwnedValues::Floats(values), SampleType::Uint16)
        }
        None if is_deep => bail!("its floats are read only from TIFF and .npy files"),
        None => (OwnedValues::Bytes(image.into_bytes()), SampleType::Uint8),
    };
    let plain =
        DecodedImage::new(size, bands.into(), Values::Bytes(&[]), format.extensions_str()[0]);
    Ok(Ok(Decoded { about: DecodedImage { stored_as, ..plain }, values }))
}

/// Runs a decoder. If a file makes it panic, that is the file's fault, and the error says why.
pub(crate) fn without_panics<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });
    static QUIETED: Once = Once::new();
    QUIETED.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                usual(panic)
            }
        }));
    });
    let outer = IS_DECODING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_DECODING.set(outer);
    result.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        format!("the decoder failed: {}", text.or(panic.downcast_ref().copied()).unwrap_or(""))
    })
}

fn is_unread_kind(start: &[u8]) -> bool {
    start.get(4..12).is_some_and(|brand| UNREAD_BRANDS.contains(&brand))
}

#[test]
fn a_decoders_panic_becomes_a_cause() {
    assert_eq!(without_panics(|| 1), Ok(1));
    assert_eq!(
        without_panics(|| panic!("row 9")),
        Err::<(), _>("the decoder failed: row 9".into())
    );
}
