//! Makes a [`Part`] of a decoded image: in bytes for 8-bit pictures, and otherwise in floats.

use std::ops::Range;

use anyhow::Result;
use fast_image_resize::Resizer;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::F32;

use crate::jitter::jitter_floats;
use crate::{
    Augmentation, DecodedImage, Part, Read, Remark, Resize, ResizeTo, SampleType, Shape, ValueRange,
};

/// The shape that a recipe asks for, with the range of the data that fills it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rendering {
    pub shape: Shape,
    /// `None` for 8-bit data.
    pub range: Option<ValueRange>,
}

impl Rendering {
    pub fn is_float(self) -> bool {
        self.range.is_some() || !matches!(self.shape.channels, 1 | 3)
    }

    pub fn bytes(self) -> usize {
        self.bytes_at(self.shape.size)
    }

    fn bytes_at(self, [height, width]: [usize; 2]) -> usize {
        self.shape.channels * height * width * if self.is_float() { 4 } else { 1 }
    }

    /// The most that [`Self::render`] allocates for an image of this size, which may be cut from a wider one.
    pub fn workspace(self, width: u32, height: u32, is_cut: bool) -> u64 {
        self.shape.workspace(width, height, self.is_float(), is_cut)
    }

    /// Sizes a part's buffer, or returns the bytes that it needs if that would allocate.
    pub fn make_room(self, part: &mut Part, size: [usize; 2]) -> Option<usize> {
        (part.size, part.is_float) = (size, self.is_float());
        let bytes = self.bytes_at(size);
        if bytes > part.pixels.capacity() {
            return Some(bytes);
        }
        part.pixels.resize(bytes, 0);
        None
    }

    /// Fills `part` from some `columns` of the image, one channel after another.
    pub fn render(
        self,
        name: &dyn Fn() -> String,
        image: DecodedImage,
        columns: Range<u32>,
        augmentation: Augmentation,
        part: &mut Part,
    ) -> Result<Read> {
        let shape = self.shape;
        image.check_bands(shape.channels, name)?;
        part.resized_size = shape.resized_size([image.height as usize, columns.len()]);
        let size = if let Resize::Whole(_) = shape.resize { part.resized_size } else { shape.size };
        if let Some(bytes) = self.make_room(part, size) {
            return Ok(Read::Outgrows(bytes));
        }
        part.remark = image.remark_on_bands(shape.channels);
        if self.is_float() {
            self.render_floats(image, columns, augmentation, part)?;
        } else {
            let is_deep = image.stored_as > SampleType::Uint8;
            part.remark = part.remark.or(is_deep.then_some(Remark::ReducedToBytes));
            shape.render_shades(image, columns, augmentation, part)?;
        }
        Ok(Read::Done)
    }

    fn render_floats(
        self,
        image: DecodedImage,
        columns: Range<u32>,
        augmentation: Augmentation,
        part: &mut Part,
    ) -> Result<()> {
        let Self { shape, range } = self;
        let range = range.unwrap_or(ValueRange::BYTES);
        part.remark = part.remark.or_else(|| image.remark_on_units(range));
        let (block, [top, left]) = shape.window(part, augmentation.key);
        let ([height, width], stride) = (part.size, part.resized_size[1]);
        let planes = part.pixels.as_chunks_mut::<4>().0.chunks_exact_mut(height * width);
        for (channel, target) in planes.enumerate() {
            let size = [image.height as usize, columns.len()];
            let mut plane = Vec::with_capacity(size[0] * size[1]);
            let which = [channel, shape.channels];
            let push = |value| plane.push(F32::new(value));
            if image.for_each_in_channel(which, columns.clone(), range, push) {
                part.remark = part.remark.or(Some(Remark::Clipped));
            }
            let plane = resize_floats(shape, plane, size, part.resized_size)?;
            for (index, value) in target.iter_mut().enumerate() {
                let first = (top + index / width * block) * stride + left + index % width * block;
                let rows = (0..block).flat_map(|row| &plane[first + row * stride..][..block]);
                // A filter overshoots at edges.
                let sum: f64 = rows.map(|own| f64::from(own.0.clamp(-1.0, 1.0))).sum();
                *value = ((sum / (block * block) as f64) as f32).to_ne_bytes();
            }
        }
        part.flip_if(augmentation.flipped);
        let values = part.pixels.as_chunks_mut().0;
        jitter_floats(
            values,
            shape.channels,
            augmentation.jitter,
            augmentation.key.named("colours"),
        );
        Ok(())
    }
}

fn resize_floats(
    shape: Shape,
    mut plane: Vec<F32>,
    mut size: [usize; 2],
    to: [usize; 2],
) -> Result<Vec<F32>> {
    for (next, options) in shape.resize_steps(size, to) {
        let mut resized = vec![F32::new(0.0); next[0] * next[1]];
        let source = TypedImageRef::new(size[1] as u32, size[0] as u32, &plane)?;
        let mut target =
            TypedImage::from_pixels_slice(next[1] as u32, next[0] as u32, &mut resized)?;
        Resizer::new().resize_typed(&source, &mut target, &options)?;
        (plane, size) = (resized, next);
    }
    Ok(plane)
}

/// Resizes one channel with an antialiased bicubic filter, and does not clip the overshoot. It
/// first passes the bytes that it needs to `reserve`.
pub fn resize_bicubic(
    value: &dyn Fn(usize) -> f32,
    [from, to]: [[usize; 2]; 2],
    reserve: &dyn Fn(u64) -> Result<()>,
) -> Result<Vec<f32>> {
    let shape = Shape { channels: 1, size: to, resize: Resize::Whole(ResizeTo::Fixed(to)) };
    reserve(
        shape.workspace(from[1] as u32, from[0] as u32, true, false) + 4 * (to[0] * to[1]) as u64,
    )?;
    let plane = (0..from[0] * from[1]).map(|index| F32::new(value(index))).collect();
    Ok(resize_floats(shape, plane, from, to)?.iter().map(|pixel| pixel.0).collect())
}
