//! One image outside a batch: an input of a generator, or its output.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, PixelBuffer, PixelValues, meter, shade};
use gantrain_image::{Augmentation, DecodedImage, Part, Rendering, Values};

use super::{Resize, ResizeTo, Shape};

/// Clones share their pixels.
#[derive(Clone)]
pub struct ChwImage {
    /// Channels, rows and columns.
    pub dims: [usize; 3],
    pub pixels: Arc<PixelBuffer>,
    /// Whether each value is an f32 from −1 to 1, and not a shade.
    pub is_float: bool,
}

/// An image whose values are arriving in order.
pub struct ImageBuilder {
    dims: [usize; 3],
    pub pixels: PixelBuffer,
    is_float: bool,
}

impl ImageBuilder {
    pub fn new(
        dims: [usize; 3],
        is_float: bool,
        host: &dyn HostMemory,
    ) -> Result<Self, DeviceError> {
        let pixels = PixelBuffer::with_capacity(ChwImage::bytes_for(dims, is_float), host)?;
        Ok(Self { dims, pixels, is_float })
    }

    /// Takes a value from −1 to 1, and clips it to that.
    #[inline]
    pub fn push(&mut self, value: f64) {
        match self.is_float {
            true => self.pixels.extend((value as f32).clamp(-1.0, 1.0).to_ne_bytes()),
            false => self.pixels.push(shade(value)),
        }
    }

    /// What is missing is zeros, as all of it is after a dry run.
    pub fn finish(self) -> Result<ChwImage, DeviceError> {
        let Self { dims, mut pixels, is_float } = self;
        pixels.extend((pixels.len()..ChwImage::bytes_for(dims, is_float)).map(|_| 0));
        pixels.flush()?;
        Ok(ChwImage { dims, pixels: pixels.into(), is_float })
    }
}

impl ChwImage {
    pub fn bytes_for(dims: [usize; 3], is_float: bool) -> usize {
        dims.iter().product::<usize>() * if is_float { size_of::<f32>() } else { 1 }
    }

    /// Converts 8-bit RGB in HWC order.
    pub fn from_rgb(
        values: &[u8],
        size: [usize; 2],
        channels: usize,
        host: &dyn HostMemory,
    ) -> Result<Self> {
        let [height, width] = size.map(|side| side as u32);
        let shape = Shape { channels, size, resize: Resize::Whole(ResizeTo::Original) };
        let rendering = Rendering { shape, range: None };
        host.reserve_on_host(2 * meter::footprint(rendering.bytes()))?;
        let mut part = Part { pixels: Vec::with_capacity(rendering.bytes()), ..Part::default() };
        let image = DecodedImage::new([width, height], 3, Values::Bytes(values), "raw");
        rendering.render(&|| "a frame".to_owned(), image, 0..width, plain(), &mut part)?;
        Ok(Self::of(part, channels, host)?)
    }

    /// The inverse of [`Self::from_rgb`].
    pub fn write_rgb(&self, values: &mut [u8], host: &dyn HostMemory) -> Result<(), DeviceError> {
        for (y, line) in values.chunks_exact_mut(3 * self.dims[2]).enumerate() {
            let bands = self.row(y, host)?;
            for (index, value) in line.iter_mut().enumerate() {
                *value = bands[index % 3 % bands.len()].shade_at(index / 3);
            }
        }
        Ok(())
    }

    pub fn size(&self) -> [usize; 2] {
        [self.dims[1], self.dims[2]]
    }

    /// The values at these indices, in CHW order.
    pub fn read(
        &self,
        range: Range<usize>,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError> {
        self.pixels.values(range, self.is_float, host)
    }

    /// One row of each band.
    pub fn row(
        &self,
        y: usize,
        host: &dyn HostMemory,
    ) -> Result<Vec<PixelValues<'_>>, DeviceError> {
        let [bands, height, width] = self.dims;
        let starts = (0..bands).map(|band| (band * height + y) * width);
        starts.map(|start| self.read(start..start + width, host)).collect()
    }

    /// One band at another size, with values from about −1 to 1.
    pub fn resized_plane(
        &self,
        band: usize,
        size: [usize; 2],
        host: &dyn HostMemory,
    ) -> Result<Vec<f32>> {
        let area = self.dims[1] * self.dims[2];
        let values = self.read(band * area..(band + 1) * area, host)?;
        let reserve = |bytes| Ok(host.reserve_on_host(bytes)?);
        gantrain_image::resize_bicubic(
            &|index| values.at(index) as f32,
            [self.size(), size],
            &reserve,
        )
    }

    /// The number of values.
    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub(super) fn of(
        part: Part,
        channels: usize,
        host: &dyn HostMemory,
    ) -> Result<Self, DeviceError> {
        let Part { size: [height, width], pixels, is_float, .. } = part;
        let pixels = PixelBuffer::adopt(pixels, host)?.into();
        Ok(Self { dims: [channels, height, width], pixels, is_float })
    }
}

pub(super) fn plain() -> Augmentation {
    Augmentation { key: RngKey::new(0), flipped: false, jitter: 0.0 }
}
