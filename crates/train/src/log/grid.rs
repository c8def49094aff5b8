//! A grid of images, written as a PNG one row at a time.

use std::fs::File;
use std::io::{BufReader, Write};
use std::iter::repeat_n;
use std::path::Path;

use anyhow::Result;
use gantrain_data::{ChwImage, DataOptions};
use gantrain_device::{self as device, Device, Ranks};
use gantrain_host::files::write_atomically;
use gantrain_host::size::KIB;
use gantrain_host::{HostMemory, PixelBuffer, Rank, shade};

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
    /// The strips in a row, if the grid is not to be about square.
    across: Option<usize>,
    /// The bands to show of images that have them, counted from 1.
    bands: Vec<usize>,
}

/// Every sample's image at one position in the strip, in NCHW order.
struct Place {
    channels: usize,
    pixels: PixelBuffer,
}

impl Grid {
    /// `strip` has the number of channels at each position.
    pub fn new(
        samples: usize,
        size: [usize; 2],
        strip: &[usize],
        device: &Device,
    ) -> device::Result<Self> {
        let place = |&channels: &usize| {
            let pixels =
                PixelBuffer::with_capacity(samples * channels * size[0] * size[1], device)?;
            Ok(Place { channels, pixels })
        };
        Ok(Self {
            samples,
            size,
            strip: strip.iter().map(place).collect::<device::Result<_>>()?,
            bands: Vec::new(),
            across: None,
            zoom: (SMALLEST_CELL / size[0].max(size[1])).max(1),
        })
    }

    /// A grid of just this image, not enlarged.
    pub fn of(image: &ChwImage, device: &Device) -> device::Result<Self> {
        let mut grid = Self { zoom: 1, ..Self::new(1, image.size(), &image.dims[..1], device)? };
        grid.put(0, image, device).map(|()| grid)
    }

    pub fn showing(self, options: &DataOptions) -> Self {
        Self { bands: options.preview_bands.clone().unwrap_or_default(), ..self }
    }

    /// A table with so many columns, whose first cell is left empty for its headings to meet.
    pub fn into_table(mut self, columns: usize) -> Self {
        let Place { channels, pixels } = &mut self.strip[0];
        pixels.extend(repeat_n(GAP_SHADE, *channels * self.size[0] * self.size[1]));
        Self { across: Some(columns), ..self }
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
    pub fn put(&mut self, place: usize, image: &ChwImage, device: &Device) -> device::Result<()> {
        let pixels = &mut self.strip[place].pixels;
        for range in PixelBuffer::pieces(image.elements()) {
            let values = image.read(range.clone(), device)?;
            pixels.extend((0..range.len()).map(|index| values.shade_at(index)));
        }
        pixels.flush()
    }

    pub fn clear(&mut self) {
        self.strip.iter_mut().for_each(|place| place.pixels.clear());
    }

    /// Appends a value in [−1, 1].
    pub fn set_next(&mut self, place: usize, value: f64) {
        self.strip[place].pixels.push(shade(value));
    }

    /// Each rank has appended the samples that it computed. This gives the leader all of them.
    pub fn gather(&mut self, ranks: &Ranks) -> device::Result<()> {
        let rank = ranks.rank();
        self.flush()?;
        for Place { channels, pixels } in self.strip.iter_mut().filter(|_| ranks.is_connected()) {
            let each = *channels * self.size[0] * self.size[1];
            for index in 1..rank.count.min(self.samples) {
                let len = each * Rank { index, ..rank }.share(self.samples).len();
                match rank.is_leader() {
                    true => ranks.receive_pixels(index, len, pixels)?,
                    false => ranks.send_pixels(index, len, Some(pixels))?,
                }
            }
        }
        self.flush()
    }

    fn flush(&mut self) -> device::Result<()> {
        self.strip.iter_mut().try_for_each(|place| place.pixels.flush())
    }

    pub fn write(&self, path: &Path, device: &Device) -> Result<()> {
        let square = (self.samples as f64 / self.strip.len() as f64).sqrt().ceil() as usize;
        let across = self.across.unwrap_or(square.min(self.samples));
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
                line.fill(GAP_SHADE);
                let cells = line.chunks_mut(self.pitch(1) * channels).enumerate();
                for ((row, y), (column, cell)) in self.locate(y).iter().cycle().zip(cells) {
                    let sample = row * across + column / self.strip.len();
                    let place = &self.strip[column % self.strip.len()];
                    for (channel, band) in
                        shown[column % shown.len()][..channels].iter().enumerate()
                    {
                        let start =
                            ((sample * place.channels + band) * self.size[0] + y) * self.size[1];
                        if start < place.pixels.len() {
                            let shades = place.pixels.read(start..start + self.size[1])?;
                            let zoomed = shades.iter().flat_map(|&own| repeat_n(own, self.zoom));
                            let targets = cell[channel..].iter_mut().step_by(channels);
                            targets.zip(zoomed).for_each(|(target, shade)| *target = shade);
                        }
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

    /// Maps a row of the grid to a row of cells and a row in their images, or `None` in a gap.
    fn locate(&self, y: usize) -> Option<(usize, usize)> {
        let within = y % self.pitch(0) / self.zoom;
        (within < self.size[0]).then_some((y / self.pitch(0), within))
    }
}
