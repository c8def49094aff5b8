//! Decodes a page of a TIFF file with all its bands, whatever their type and layout.

mod file;
mod pages;

use std::io::{BufReader, Seek};

use anyhow::{Result, bail, ensure};
use image::ImageFormat;
use image::metadata::Orientation;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::Tag;

use crate::decode::{Decoded, OwnedValues, SizeCheck, with_image_crate};
use crate::{Alpha, DecodedImage, MOST_BANDS, MOST_PIXELS, Read, SampleType, Values, orientation};
use file::PageView;
pub use file::Seekable;
pub use pages::{MOST_PAGES, Stack, page_checksum};

/// Values of `PhotometricInterpretation`.
const WHITE_IS_ZERO: u32 = 0;
const BLACK_IS_ZERO: u32 = 1;
const RGB: u32 = 2;
const PALETTE: u32 = 3;
const CMYK: u32 = 5;
const YCBCR: u32 = 6;

/// What a page's tags say.
struct Layout {
    size: [u32; 2],
    /// The width and height of a strip or tile.
    chunk: [u32; 2],
    bands: usize,
    bits: usize,
    is_planar: bool,
    reverses_bits: bool,
    photometric: u32,
    stored_as: SampleType,
    first_extra: Option<u32>,
    palette: Vec<u16>,
    nodata: Option<f32>,
    orientation: Orientation,
}

pub(crate) fn decode(
    file: &mut dyn Seekable,
    page: Option<u64>,
    most: u64,
    admit: &dyn SizeCheck,
) -> Result<Result<Decoded, Read>> {
    let mut view = PageView::new(file, page)?;
    let layout = Layout::read(&mut Decoder::new(&mut view)?)?;
    view.rewind()?;
    if layout.photometric == CMYK {
        return with_image_crate(&mut BufReader::new(view), ImageFormat::Tiff, most, false, admit);
    }
    if let Some(refusal) = admit(layout.size, &|pixels| layout.need(pixels)) {
        return Ok(Err(refusal));
    }
    if matches!(layout.photometric, RGB | PALETTE) {
        view.set(Tag::PhotometricInterpretation, BLACK_IS_ZERO)?;
    }
    // The crate's LZW reader can fail on a tile that it has to crop, so it is shown whole ones.
    let padded = u64::from(layout.size[0]).next_multiple_of(layout.chunk[0].into());
    // As a picture of single bits, each row of packed samples has the same bytes.
    let per_sample = if layout.is_packed() { layout.bits as u64 } else { 1 };
    if layout.is_packed() {
        view.set(Tag::BitsPerSample, 1)?;
    }
    if per_sample * padded != u64::from(layout.size[0]) {
        for (tag, width) in [(Tag::ImageWidth, padded), (Tag::TileWidth, layout.chunk[0].into())] {
            view.set(tag, u32::try_from(width * per_sample)?)?;
        }
    }
    let mut decoder = Decoder::new(&mut view)?.with_limits(Limits::unlimited());
    decoder.inner().reverses_bits = layout.reverses_bits;
    Ok(Ok(layout.decode(&mut decoder)?))
}

impl Layout {
    fn read(decoder: &mut Decoder<&mut PageView>) -> Result<Self> {
        let size: [u32; 2] = decoder.dimensions()?.into();
        let mut first = |tag| Some(*decoder.find_tag_unsigned_vec::<u32>(tag).ok()??.first()?);
        let bands = first(Tag::SamplesPerPixel).unwrap_or(1) as usize;
        let bits = first(Tag::BitsPerSample).unwrap_or(1) as usize;
        let photometric = first(Tag::PhotometricInterpretation).unwrap_or(BLACK_IS_ZERO);
        ensure!(bands <= MOST_BANDS, "it has {bands} bands, and the most is {MOST_BANDS}");
        let stored_as = match (first(Tag::SampleFormat).unwrap_or(1), bits) {
            (1 | 4, ..=8) => SampleType::Uint8,
            (1 | 4, ..=16) => SampleType::Uint16,
            (2, 8 | 16) => SampleType::Int16,
            (1 | 2 | 4, 32 | 64) | (1, 24) => SampleType::Int32,
            (3, 16 | 32 | 64) => SampleType::Float,
            _ => bail!(
                "its samples are complex, or of an unusual size; save it as uint16 or float32"
            ),
        };
        let is_known = match photometric {
            WHITE_IS_ZERO | BLACK_IS_ZERO | CMYK => true,
            RGB => bands >= 3,
            PALETTE => bands <= 2 && stored_as <= SampleType::Uint16,
            YCBCR => (bands, bits) == (3, 8),
            _ => false,
        };
        ensure!(is_known, "its colour space is not read; convert it to RGB");
        let rows = first(Tag::RowsPerStrip).unwrap_or(size[1]).min(size[1]);
        let chunk = first(Tag::TileWidth).zip(first(Tag::TileLength));
        let chunk: [u32; 2] = chunk.unwrap_or((size[0], rows)).into();
        let area = |[width, height]: [u32; 2]| u64::from(width) * u64::from(height);
        ensure!(
            (1..=MOST_PIXELS.max(area(size))).contains(&area(chunk)),
            "its tiles are too large"
        );
        let exif = first(Tag::Orientation).and_then(|own| Orientation::from_exif(own as u8));
        Ok(Self {
            size,
            chunk,
            bands,
            bits,
            is_planar: first(Tag::PlanarConfiguration) == Some(2),
            reverses_bits: first(Tag::FillOrder) == Some(2),
            photometric,
            stored_as,
            first_extra: first(Tag::ExtraSamples),
            orientation: exif.unwrap_or(Orientation::NoTransforms),
            palette: match photometric {
                PALETTE => decoder.get_tag_u16_vec(Tag::ColorMap)?,
                _ => Vec::new(),
            },
            nodata: decoder
                .get_tag_ascii_string(Tag::GdalNodata)
                .ok()
                .and_then(|text| text.trim().parse().ok()),
        })
    }

    fn is_packed(&self) -> bool {
        !self.bits.is_power_of_two()
    }

    fn need(&self, pixels: u64) -> u64 {
        let is_bytes = self.stored_as == SampleType::Uint8;
        let values = pixels * self.bands as u64 * if is_bytes { 1 } else { 4 };
        let samples = u64::from(self.chunk[0]) * u64::from(self.chunk[1]) * self.bands as u64;
        // JPEG keeps its own copies of a chunk.
        let chunk = samples * if is_bytes { 4 } else { self.bits.div_ceil(8) as u64 };
        let coloured = if self.palette.is_empty() { 0 } else { 8 * pixels };
        let turned = if self.orientation == Orientation::NoTransforms { 0 } else { values };
        let is_plain = is_bytes && matches!(self.bands, 1 | 3);
        values + coloured + chunk.max(turned).max(if is_plain { 0 } else { 3 * pixels })
    }

    fn decode(&self, decoder: &mut Decoder<&mut PageView>) -> Result<Decoded> {
        let top = ((1u32 << self.bits.min(16)) - 1) as f32;
        let shade = |value: f32| (value * 255.0 / top + 0.5) as u8;
        let mut values = match self.photometric {
            PALETTE => OwnedValues::Bytes(self.look_up(self.gather(decoder, |own| own as u16)?)),
            _ if self.stored_as > SampleType::Uint8 => {
                OwnedValues::Floats(self.gather(decoder, |value| value)?)
            }
            YCBCR => OwnedValues::Bytes(from_ycbcr(self.gather(decoder, shade)?)),
            _ if self.bits == 8 && !self.is_planar && self.chunk[0] == self.size[0] => {
                OwnedValues::Bytes(self.read_strips(decoder)?)
            }
            _ => OwnedValues::Bytes(self.gather(decoder, shade)?),
        };
        let size = match &mut values {
            OwnedValues::Bytes(own) => orientation::apply(own, self.size, self.orientation),
            OwnedValues::Floats(own) => orientation::apply(own, self.size, self.orientation),
        };
        let has_palette = self.photometric == PALETTE;
        let bands = self.bands + if has_palette { 2 } else { 0 };
        let colours = if matches!(self.photometric, RGB | PALETTE | YCBCR) { 3 } else { 1 };
        let alpha = match self.first_extra {
            _ if bands == colours => Alpha::None,
            Some(1) => Alpha::Premultiplied,
            // A writer that marks the second of many grey bands as alpha does so by default.
            Some(2) | None if bands == colours + 1 => Alpha::Straight,
            _ => Alpha::None,
        };
        let colours = match bands {
            _ if colours == 3 || alpha != Alpha::None => colours,
            1 | 3 => bands,
            _ => 0,
        };
        let about = DecodedImage {
            colours,
            alpha,
            stored_as: if has_palette { SampleType::Uint8 } else { self.stored_as },
            nodata: self.nodata.filter(|_| !has_palette),
            usual_range: (self.stored_as == SampleType::Uint16).then_some([0.0, top]),
            ..DecodedImage::new(size, bands, Values::Bytes(&[]), "tiff")
        };
        Ok(Decoded { about, values })
    }

    /// The usual 8-bit layout needs no conversion.
    fn read_strips(&self, decoder: &mut Decoder<&mut PageView>) -> Result<Vec<u8>> {
        let row = self.size[0] as usize * self.bands;
        let mut values = vec![0; row * self.size[1] as usize];
        for (strip, index) in values.chunks_mut(row * self.chunk[1] as usize).zip(0..) {
            decoder.read_chunk_bytes(index, strip)?;
        }
        Ok(values)
    }

    /// Puts every strip or tile of every plane in its place, in HWC order.
    fn gather<T: Copy + Default>(
        &self,
        decoder: &mut Decoder<&mut PageView>,
        convert: impl Fn(f32) -> T,
    ) -> Result<Vec<T>> {
        let [width, height] = self.size.map(|side| side as usize);
        let [chunk_width, chunk_height] = self.chunk.map(|side| side as usize);
        let [across, down] = [width.div_ceil(chunk_width), height.div_ceil(chunk_height)];
        let (planes, stride) = if self.is_planar { (self.bands, self.bands) } else { (1, 1) };
        let mut values = vec![T::default(); width * height * self.bands];
        let mut row = Vec::new();
        for index in 0..planes * down * across {
            let chunk = decoder.read_chunk(index.try_into()?)?;
            let (left, top) = (index % across * chunk_width, index / across % down * chunk_height);
            let len = chunk_width.min(width - left) * self.bands / planes;
            for y in 0..chunk_height.min(height - top) {
                row.clear();
                self.read_row(&chunk, y, chunk_width * self.bands / planes, &mut row);
                let first = ((top + y) * width + left) * self.bands + index / (across * down);
                let places = values[first..].iter_mut().step_by(stride);
                places.zip(&row[..len]).for_each(|(place, &value)| *place = convert(value));
            }
        }
        Ok(values)
    }

    fn read_row(&self, chunk: &DecodingResult, y: usize, len: usize, row: &mut Vec<f32>) {
        macro_rules! append {
            ($values:expr, $convert:expr) => {
                row.extend($values[y * len..][..len].iter().copied().map($convert))
            };
        }
        match chunk {
            DecodingResult::U8(bytes) if self.bits != 8 => {
                let bytes = &bytes[y * (len * self.bits).div_ceil(8)..];
                let bit = |place: usize| u32::from(bytes[place / 8] >> (7 - place % 8) & 1);
                row.extend((0..len).map(|sample| {
                    let places = sample * self.bits..(sample + 1) * self.bits;
                    places.fold(0, |value, place| value << 1 | bit(place)) as f32
                }))
            }
            DecodingResult::U8(values) => append!(values, f32::from),
            DecodingResult::I8(values) => append!(values, f32::from),
            DecodingResult::U16(values) => append!(values, f32::from),
            DecodingResult::I16(values) => append!(values, f32::from),
            DecodingResult::F16(values) => append!(values, f32::from),
            DecodingResult::F32(values) => append!(values, f32::from),
            DecodingResult::U32(values) => append!(values, |own| own as f32),
            DecodingResult::I32(values) => append!(values, |own| own as f32),
            DecodingResult::U64(values) => append!(values, |own| own as f32),
            DecodingResult::I64(values) => append!(values, |own| own as f32),
            DecodingResult::F64(values) => append!(values, |own| own as f32),
        }
    }

    fn look_up(&self, samples: Vec<u16>) -> Vec<u8> {
        let mut colours = Vec::with_capacity(samples.len() / self.bands * (self.bands + 2));
        for pixel in samples.chunks_exact(self.bands) {
            colours.extend([0, 1, 2].map(|channel| {
                let place = channel * self.palette.len() / 3 + usize::from(pixel[0]);
                self.palette.get(place).map_or(0, |value| (value >> 8) as u8)
            }));
            let top = (1u32 << self.bits) - 1;
            colours.extend(pixel.get(1).map(|&alpha| (u32::from(alpha) * 255 / top) as u8));
        }
        colours
    }
}

fn from_ycbcr(mut values: Vec<u8>) -> Vec<u8> {
    for pixel in values.as_chunks_mut().0 {
        let [luma, blue, red] = pixel.map(f32::from);
        let [luma, blue, red] = [luma + 0.5, blue - 128.0, red - 128.0];
        *pixel = [luma + 1.402 * red, luma - 0.344 * blue - 0.714 * red, luma + 1.772 * blue]
            .map(|value| value as u8);
    }
    values
}
