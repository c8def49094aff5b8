//! A grid of images, written as a PNG one row at a time.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::Result;
use gantrain_data::{ChwImage, DataOptions};
use gantrain_device::{self as device, Device, Ranks, meter};
use gantrain_host::files::write_atomically;
use gantrain_host::size::KIB;
use gantrain_host::{HostMemory, Rank};

/// Smaller images are enlarged to this, without smoothing.
const SMALLEST_CELL: usize = 64;
const GAP: usize = 2;
const GAP_SHADE: u8 = 48;
/// A PNG text chunk, which tells our images from a user's own.
pub const SIGNATURE: (&str, &str) = ("Software", "gantrain");
const COMPRESSOR: u64 = 512 * KIB;
/// The encoder filters each row against the one before.
const ROWS_HELD: u64 = 6;

/// Each sample has a strip of images side by side.
pub struct Grid {
    samples: usize,
    size: [usize; 2],
    strip: Vec<Place>,
    zoom: usize,
    /// The bands to show of images that have them, counted from 1.
    bands: Vec<usize>,
}

/// Every sample's image at one position in the strip, in NCHW order.
struct Place {
    channels: usize,
    pixels: Vec<u8>,
}

impl Grid {
    /// `strip` has the number of channels at each position.
    pub fn new(
        samples: usize,
        size: [usize; 2],
        strip: &[usize],
        device: &Device,
    ) -> device::Result<Self> {
        let bytes = |channels: usize| samples * channels * size[0] * size[1];
        device.reserve_on_host(
            strip.iter().map(|&channels| meter::footprint(bytes(channels))).sum(),
        )?;
        let place =
            |&channels: &usize| Place { channels, pixels: Vec::with_capacity(bytes(channels)) };
        Ok(Self {
            samples,
            size,
            strip: strip.iter().map(place).collect(),
            bands: Vec::new(),
            zoom: (SMALLEST_CELL / size[0].max(size[1])).max(1),
        })
    }

    /// A grid of just this image, not enlarged.
    pub fn of(mut image: ChwImage) -> Self {
        // Each shade lands on bytes that have been read.
        (0..image.elements()).for_each(|index| image.pixels[index] = image.shade_at(index));
        image.pixels.truncate(image.elements());
        let ChwImage { dims: [channels, size @ ..], pixels, .. } = image;
        let strip = vec![Place { channels, pixels }];
        Self { samples: 1, size, strip, zoom: 1, bands: Vec::new() }
    }

    pub fn showing(self, options: &DataOptions) -> Self {
        Self { bands: options.preview_bands.clone().unwrap_or_default(), ..self }
    }

    /// The bands that stand for red, green and blue.
    fn shown(&self, &Place { channels, .. }: &Place) -> [usize; 3] {
        match self.bands.iter().max() {
            Some(&last) if last <= channels => {
                [0, 1, 2].map(|own| self.bands[own % self.bands.len()] - 1)
            }
            _ if channels < 3 => [0; 3],
            _ => [0, 1, 2],
        }
    }

    pub fn wrote(path: &Path) -> bool {
        let reader = File::open(path)
            .ok()
            .and_then(|file| png::Decoder::new(BufReader::new(file)).read_info().ok());
        reader.is_some_and(|reader| {
            reader
                .info()
                .uncompressed_latin1_text
                .iter()
                .any(|chunk| (&*chunk.keyword, &*chunk.text) == SIGNATURE)
        })
    }

    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Appends a whole image of the grid's size.
    pub fn put(&mut self, place: usize, image: &ChwImage) {
        self.strip[place].pixels.extend((0..image.elements()).map(|index| image.shade_at(index)));
    }

    pub fn clear(&mut self) {
        self.strip.iter_mut().for_each(|place| place.pixels.clear());
    }

    /// Appends a value in [−1, 1].
    pub fn set_next(&mut self, place: usize, value: f64) {
        self.strip[place].pixels.push(ChwImage::shade(value));
    }

    /// Each rank has appended the samples that it computed. This gives the leader all of them.
    pub fn gather(&mut self, ranks: &Ranks) -> device::Result<()> {
        let rank = ranks.rank();
        for Place { channels, pixels } in self.strip.iter_mut().filter(|_| ranks.is_connected()) {
            let each = *channels * self.size[0] * self.size[1];
            for index in 1..rank.count.min(self.samples) {
                let share = Rank { index, ..rank }.share(self.samples);
                if rank.is_leader() {
                    pixels.resize(share.end * each, 0);
                    ranks.receive_from(index, &mut pixels[share.start * each..])?;
                } else {
                    ranks.send_to_leader(index, pixels)?;
                }
            }
        }
        Ok(())
    }

    pub fn write(&self, path: &Path, device: &Device) -> Result<()> {
        let across = ((self.samples as f64 / self.strip.len() as f64).sqrt().ceil() as usize)
            .min(self.samples);
        let height = self.span(0, self.samples.div_ceil(across));
        let width = self.span(1, across * self.strip.len());
        let shown = Vec::from_iter(self.strip.iter().map(|place| self.shown(place)));
        let is_grey = shown.iter().all(|bands| *bands == [bands[0]; 3]);
        let (channels, colour) =
            if is_grey { (1, png::ColorType::Grayscale) } else { (3, png::ColorType::Rgb) };
        device.reserve_on_host(COMPRESSOR + ROWS_HELD * (width * channels) as u64)?;
        write_atomically(path, |file| {
            let mut encoder = png::Encoder::new(file, width.try_into()?, height.try_into()?);
            encoder.set_color(colour);
            encoder.add_text_chunk(SIGNATURE.0.to_owned(), SIGNATURE.1.to_owned())?;
            let mut writer = encoder.write_header()?;
            let mut stream = writer.stream_writer()?;
            let mut line = vec![0; width * channels];
            for y in 0..height {
                for (x, pixel) in line.chunks_exact_mut(channels).enumerate() {
                    let within = self.locate(0, y).zip(self.locate(1, x));
                    for (channel, value) in pixel.iter_mut().enumerate() {
                        let shade = within.and_then(|((row, y), (column, x))| {
                            let sample = row * across + column / self.strip.len();
                            let place = &self.strip[column % self.strip.len()];
                            place.pixels.get(
                                ((sample * place.channels + shown[column % shown.len()][channel])
                                    * self.size[0]
                                    + y)
                                    * self.size[1]
                                    + x,
                            )
                        });
                        *value = shade.copied().unwrap_or(GAP_SHADE);
                    }
                }
                stream.write_all(&line)?;
            }
            stream.finish()?;
            Ok(writer.finish()?)
        })
    }

    fn pitch(&self, axis: usize) -> usize {
        self.size[axis] * self.zoom + GAP
    }

    fn span(&self, axis: usize, cells: usize) -> usize {
        cells * self.pitch(axis) - GAP
    }

    /// Maps a coordinate of the grid to a cell and a coordinate in its image, or `None` in a gap.
    fn locate(&self, axis: usize, coordinate: usize) -> Option<(usize, usize)> {
        let within = coordinate % self.pitch(axis) / self.zoom;
        (within < self.size[axis]).then_some((coordinate / self.pitch(axis), within))
    }
}
