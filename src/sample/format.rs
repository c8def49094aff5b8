//! Writes an image with all its bands, in the data's own units.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use gantrain_data::{ChwImage, SampleType, ValueRange};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::files::write_atomically;
use gantrain_host::size::{GIB, MIB};
use gantrain_train::SIGNATURE;
use tiff::encoder::{TiffEncoder, TiffKind};
use tiff::tags::Tag;

/// Room for PNG's compressor, and for its rows of filtered values.
const ENCODER: u64 = MIB;
const ROWS_HELD: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// 8-bit PNG, as previews are
    Png,
    /// 16-bit PNG
    Png16,
    /// 16-bit TIFF, which is signed if the range is
    Tiff16,
    /// 32-bit float TIFF
    Tiff32,
}

#[derive(Clone, Copy)]
pub struct Encoding {
    pub format: Format,
    range: ValueRange,
}

impl Format {
    pub fn extension(self) -> &'static str {
        if matches!(self, Self::Png | Self::Png16) { "png" } else { "tif" }
    }
}

impl Encoding {
    /// Without a `stated` format, it takes the one that holds the data, or that a file's `extension`
    /// calls for.
    pub fn choose(
        stated: Option<Format>,
        extension: Option<&str>,
        range: Option<ValueRange>,
        bands: usize,
    ) -> Result<Self> {
        let holds = |least: f64, most: f64| {
            // Whole numbers would leave too few steps in a range such as [0, 1].
            range.is_none_or(|ValueRange { black, white, stored_as, .. }| {
                least <= black
                    && white <= most
                    && (white - black >= 255.0 || stored_as != SampleType::Float)
            })
        };
        let fits_png = holds(0.0, 65535.0) && bands <= 4;
        let fits_tiff = holds(0.0, 65535.0) || holds(-32768.0, 32767.0);
        let is_bytes = range.is_none_or(|own| [own.black, own.white] == [0.0, 255.0]);
        let is_picture = matches!(bands, 1 | 3);
        let wants_tiff = extension.is_some_and(|own| own != "png");
        let format = stated.unwrap_or(match range.map_or(SampleType::Uint8, |own| own.stored_as) {
            _ if extension == Some("png") => Format::Png,
            SampleType::Uint8 if is_bytes && is_picture && !wants_tiff => Format::Png,
            SampleType::Uint16 if fits_png && is_picture && !wants_tiff => Format::Png16,
            SampleType::Uint16 | SampleType::Int16 if fits_tiff => Format::Tiff16,
            _ => Format::Tiff32,
        });
        if extension.is_some_and(|own| !own.starts_with(format.extension())) {
            return Err(bad_input!("--out must end in .{} for that --format", format.extension()));
        }
        let is_16_bit = matches!(format, Format::Png16 | Format::Tiff16);
        let white = if is_16_bit { 65535.0 } else { 255.0 };
        let range = range.unwrap_or(ValueRange { white, ..ValueRange::BYTES });
        match format {
            Format::Png16 if !fits_png => {}
            Format::Tiff16 if !fits_tiff => {}
            _ => return Ok(Self { format, range }),
        }
        Err(bad_input!(
            "that --format cannot hold {bands} band{} of values in {range}; use --format tiff32",
            if bands == 1 { "" } else { "s" }
        ))
    }

    pub fn write(&self, image: &ChwImage, path: &Path, host: &dyn HostMemory) -> Result<()> {
        let [bands, _, width] = image.dims;
        host.reserve_on_host(ENCODER + (ROWS_HELD * 4 * bands * width) as u64)?;
        write_atomically(path, |file| match self.format {
            Format::Png | Format::Png16 => self.write_png(image, file, host),
            _ if 4 * image.elements() as u64 > 3 * GIB => {
                self.write_tiff(image, TiffEncoder::new_big(file)?, host)
            }
            _ => self.write_tiff(image, TiffEncoder::new(file)?, host),
        })
    }

    /// One row in the data's units, with each pixel's bands together.
    fn row(
        &self,
        image: &ChwImage,
        y: usize,
        host: &dyn HostMemory,
    ) -> Result<impl Iterator<Item = f64>> {
        let bands = image.row(y, host)?;
        let value = move |own: usize| bands[own % bands.len()].at(own / bands.len());
        Ok((0..image.dims[0] * image.dims[2]).map(move |own| self.range.to_units(value(own))))
    }

    fn write_png(
        &self,
        image: &ChwImage,
        file: &mut BufWriter<File>,
        host: &dyn HostMemory,
    ) -> Result<()> {
        use png::ColorType::*;
        let [bands, height, width] = image.dims;
        let mut encoder = png::Encoder::new(file, width.try_into()?, height.try_into()?);
        encoder.set_color([Grayscale, GrayscaleAlpha, Rgb, Rgba][bands - 1]);
        encoder.set_depth(png::BitDepth::Sixteen);
        encoder.add_text_chunk(SIGNATURE.0.to_owned(), SIGNATURE.1.to_owned())?;
        let mut writer = encoder.write_header()?;
        let mut stream = writer.stream_writer()?;
        for y in 0..height {
            let row =
                self.row(image, y, host)?.flat_map(|value| (value.round() as u16).to_be_bytes());
            stream.write_all(&Vec::from_iter(row))?;
        }
        stream.finish()?;
        Ok(writer.finish()?)
    }

    /// Each row is a strip. Bands after the colours are marked as data, and not as alpha.
    fn write_tiff<K: TiffKind>(
        &self,
        image: &ChwImage,
        mut encoder: TiffEncoder<&mut BufWriter<File>, K>,
        host: &dyn HostMemory,
    ) -> Result<()> {
        let [bands, height, width] = image.dims;
        let (bits, kind): (u16, u16) = match self.format {
            Format::Tiff32 => (32, 3),
            _ => (16, if self.range.black < 0.0 { 2 } else { 1 }),
        };
        let mut page = encoder.image_directory()?;
        let mut offsets = Vec::new();
        for y in 0..height {
            let row = self.row(image, y, host)?;
            let offset = match kind {
                3 => page.write_data(&Vec::from_iter(row.map(|value| value as f32))[..]),
                2 => page.write_data(&Vec::from_iter(row.map(|value| value.round() as i16))[..]),
                _ => page.write_data(&Vec::from_iter(row.map(|value| value.round() as u16))[..]),
            };
            offsets.push(K::convert_offset(offset?)?);
        }
        let row_bytes = u32::try_from(width * bands * usize::from(bits / 8))?;
        let is_rgb = bands == 3;
        page.write_tag(Tag::ImageWidth, u32::try_from(width)?)?;
        page.write_tag(Tag::ImageLength, u32::try_from(height)?)?;
        page.write_tag(Tag::BitsPerSample, &vec![bits; bands][..])?;
        page.write_tag(Tag::SampleFormat, &vec![kind; bands][..])?;
        page.write_tag(Tag::SamplesPerPixel, bands as u16)?;
        page.write_tag(Tag::PhotometricInterpretation, if is_rgb { 2u16 } else { 1 })?;
        if bands > 1 && !is_rgb {
            page.write_tag(Tag::ExtraSamples, &vec![0u16; bands - 1][..])?;
        }
        page.write_tag(Tag::Compression, 1u16)?;
        page.write_tag(Tag::RowsPerStrip, 1u32)?;
        page.write_tag(Tag::StripOffsets, K::convert_slice(&offsets))?;
        page.write_tag(Tag::StripByteCounts, &vec![row_bytes; height][..])?;
        page.write_tag(Tag::Software, SIGNATURE.1)?;
        Ok(page.finish()?)
    }
}

pub fn wrote_tiff(path: &Path) -> bool {
    let decoder =
        File::open(path).ok().and_then(|own| tiff::decoder::Decoder::new(BufReader::new(own)).ok());
    decoder.is_some_and(|mut own| {
        own.get_tag_ascii_string(Tag::Software).is_ok_and(|own| own == SIGNATURE.1)
    })
}
