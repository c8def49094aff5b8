//! Where an image is resized to and cropped, and that work for 8-bit pictures.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use gantrain_host::random::RngKey;
use gantrain_host::size::KIB;

use super::jitter::jitter;
use crate::{DecodedImage, Part};

/// The bytes of filter coefficients for each pixel along the two sides.
const COEFFICIENT_BYTES: u64 = 128;
/// ITU-R BT.601 in thousandths, as in Pillow.
const LUMA: [u64; 3] = [299, 587, 114];

/// The images that a recipe asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub channels: usize,
    /// Height and width. Where each image keeps its own, this is only a guess.
    pub size: [usize; 2],
    pub resize: Resize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resize {
    /// Takes the central square, resizes it to `full_side` with a Lanczos filter, and averages
    /// blocks of that, so that every resolution is a level of one pyramid.
    Pyramid {
        full_side: usize,
    },
    /// Takes the nearest pixel, ignoring the aspect ratio.
    Nearest,
    /// Resizes, and takes a random crop. An image that is too small is enlarged first.
    Crop(ResizeTo),
    Whole(ResizeTo),
}

/// The size that an image is resized to, with a bicubic filter unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResizeTo {
    Original,
    /// Height and width.
    Fixed([usize; 2]),
    /// The height follows in proportion, but is at least `least_height`.
    Width {
        width: usize,
        least_height: usize,
    },
    MultipleOfFour,
    /// Like `Fixed`, but bilinear.
    Stretched([usize; 2]),
    /// Sets the shorter side and keeps the aspect ratio, with a bilinear filter.
    ShortSide(usize),
}

/// The random choices for one image. The halves of a pair share them.
#[derive(Clone, Copy)]
pub struct Augmentation {
    pub key: RngKey,
    pub flipped: bool,
    pub jitter: f64,
}

/// 8-bit grey or RGB, in HWC order.
#[derive(Clone, Copy)]
struct Shades<'a> {
    width: u32,
    height: u32,
    channels: usize,
    values: &'a [u8],
}

impl ResizeTo {
    fn size_for(self, size @ [height, width]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Original => size,
            Self::Fixed(size) | Self::Stretched(size) => size,
            Self::ShortSide(short) => size.map(|side| side * short / height.min(width)),
            Self::Width { width: target, least_height } => {
                [(target * height / width).max(least_height), target]
            }
            Self::MultipleOfFour => {
                size.map(|side| 4 * ((side as f64 / 4.0).round_ties_even() as usize).max(1))
            }
        }
    }
}

impl Shape {
    /// Whether the result depends on an image's exact width.
    pub fn follows_size(self) -> bool {
        let (Resize::Crop(target) | Resize::Whole(target)) = self.resize else { return false };
        !matches!(target, ResizeTo::Fixed(_) | ResizeTo::Stretched(_))
    }

    /// Floats are resized one channel at a time, and bytes three at a time.
    pub(crate) fn workspace(self, width: u32, height: u32, is_float: bool, is_cut: bool) -> u64 {
        let [rows, columns] =
            self.resized_size([height as usize, width as usize]).map(|side| side as u64);
        let width = u64::from(width);
        let height = u64::from(height);
        let is_copied = is_float || (self.resizes_whole_image() && (is_cut || self.channels == 1));
        let is_resized = is_cut || [rows, columns] != [height, width];
        let resizing = rows * columns + (height * columns).max(rows * width);
        let pixels = u64::from(is_copied) * width * height + u64::from(is_resized) * resizing;
        (3 + u64::from(is_float)) * pixels
            + 2 * COEFFICIENT_BYTES * (rows.max(columns) + width.max(height))
            + 16 * KIB
    }

    /// The side of the blocks that are averaged, and the top and left of the crop.
    pub(crate) fn window(self, part: &Part, key: RngKey) -> (usize, [usize; 2]) {
        let spare = |axis: usize| (part.resized_size[axis] - part.size[axis]) as u64;
        match self.resize {
            Resize::Crop(_) => (1, [0, 1].map(|axis| key.at(axis).below(spare(axis) + 1) as usize)),
            _ => (part.resized_size[1] / part.size[1], [0; 2]),
        }
    }

    pub(crate) fn render_shades(
        self,
        image: DecodedImage,
        columns: Range<u32>,
        augmentation: Augmentation,
        part: &mut Part,
    ) -> Result<()> {
        let DecodedImage { width, height, colours, .. } = image;
        let image = Shades { width, height, channels: colours, values: &image.shades() };
        // The references turn an image grey before they resize it.
        let channels = if self.resizes_whole_image() {
            image.channels.min(self.channels)
        } else {
            image.channels
        };
        let values = cut(image, &columns, channels);
        let image = Shades { width: columns.len() as u32, channels, values: &values, ..image };
        let resized = self.resized(image, part.resized_size)?;

        let [height, width] = part.size;
        let stride = part.resized_size[1] * channels;
        let (block, [top, left]) = self.window(part, augmentation.key);
        for (line, row) in part.pixels.chunks_exact_mut(width).enumerate() {
            let channel = line / height;
            let y = line % height;
            let source = &resized[(top + y * block) * stride + left * channels..];
            if block == 1 && channels <= self.channels {
                row.iter_mut()
                    .zip(source[channel % channels..].iter().step_by(channels))
                    .for_each(|(value, &source)| *value = source);
            } else {
                let weights = channel_weights(channels, self.channels, channel);
                let divisor = (block * block) as u64 * weights.iter().sum::<u64>();
                for (x, value) in row.iter_mut().enumerate() {
                    let rows = (0..block).map(|row| {
                        &source[row * stride + x * block * channels..][..block * channels]
                    });
                    let weighted = rows.flat_map(|row| row.iter().zip(weights.iter().cycle()));
                    let sum: u64 = weighted.map(|(&value, weight)| u64::from(value) * weight).sum();
                    *value = ((sum + divisor / 2) / divisor) as u8;
                }
            }
        }
        part.flip_if(augmentation.flipped);
        jitter(
            &mut part.pixels,
            self.channels,
            augmentation.jitter,
            augmentation.key.named("colours"),
        );
        Ok(())
    }

    fn resizes_whole_image(self) -> bool {
        matches!(self.resize, Resize::Crop(_) | Resize::Whole(_))
    }

    pub(crate) fn resized_size(self, image: [usize; 2]) -> [usize; 2] {
        match self.resize {
            Resize::Pyramid { full_side } => [full_side; 2],
            Resize::Nearest => self.size,
            Resize::Whole(target) => target.size_for(image),
            Resize::Crop(target) => {
                let size = target.size_for(image);
                let zoom = (0..2)
                    .map(|axis| self.size[axis] as f64 / size[axis] as f64)
                    .fold(1.0, f64::max);
                [0, 1]
                    .map(|axis| ((size[axis] as f64 * zoom).round() as usize).max(self.size[axis]))
            }
        }
    }

    fn resized<'a>(self, image: Shades<'a>, size: [usize; 2]) -> Result<Cow<'a, [u8]>> {
        let resize = if image.channels == 1 { resize::<U8> } else { resize::<U8x3> };
        let mut from = [image.height as usize, image.width as usize];
        let mut values = Cow::from(image.values);
        for (to, options) in self.resize_steps(from, size) {
            let [height, width] = from.map(|side| side as u32);
            values =
                resize(Shades { width, height, values: &values, ..image }, to, &options)?.into();
            from = to;
        }
        Ok(values)
    }

    /// Each size on the way, with how to get there.
    pub(crate) fn resize_steps(
        self,
        from: [usize; 2],
        to: [usize; 2],
    ) -> Vec<([usize; 2], ResizeOptions)> {
        let filter = match self.resize {
            _ if from == to => return Vec::new(),
            Resize::Nearest => {
                return vec![(to, ResizeOptions::new().resize_alg(ResizeAlg::Nearest))];
            }
            Resize::Pyramid { .. } => FilterType::Lanczos3,
            Resize::Crop(ResizeTo::ShortSide(_)) | Resize::Whole(ResizeTo::Stretched(_)) => {
                FilterType::Bilinear
            }
            Resize::Crop(_) | Resize::Whole(_) => FilterType::CatmullRom,
        };
        let [height, width] = from.map(|side| side as f64);
        let [columns, rows] =
            if self.resizes_whole_image() { [width, height] } else { [width.min(height); 2] };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        // Pillow goes across first, and the order shows wherever the filter overshoots.
        vec![
            ([from[0], to[1]], options.crop((width - columns) / 2.0, 0.0, columns, height)),
            (to, options.crop(0.0, (height - rows) / 2.0, to[1] as f64, rows)),
        ]
    }
}

fn resize<P: PixelTrait>(
    image: Shades,
    [height, width]: [usize; 2],
    options: &ResizeOptions,
) -> Result<Vec<u8>> {
    let mut values = vec![0; height * width * image.channels];
    let source = TypedImageRef::<P>::from_buffer(image.width, image.height, image.values)?;
    let mut target = TypedImage::from_buffer(width.try_into()?, height.try_into()?, &mut values)?;
    Resizer::new().resize_typed(&source, &mut target, options)?;
    Ok(values)
}

/// Some columns of an image, in its own channels or in grey.
fn cut<'a>(image: Shades<'a>, columns: &Range<u32>, channels: usize) -> Cow<'a, [u8]> {
    if columns.len() == image.width as usize && channels == image.channels {
        return image.values.into();
    }
    let mut values = Vec::with_capacity(image.height as usize * columns.len() * channels);
    for row in image.values.chunks_exact(image.width as usize * image.channels) {
        let row =
            &row[columns.start as usize * image.channels..columns.end as usize * image.channels];
        let grey = |pixel: &[u8]| {
            ((pixel
                .iter()
                .zip(LUMA)
                .map(|(&value, weight)| u64::from(value) * weight)
                .sum::<u64>()
                + 500)
                / 1000) as u8
        };
        match channels == image.channels {
            true => values.extend_from_slice(row),
            false => values.extend(row.chunks_exact(3).map(grey)),
        }
    }
    values.into()
}

/// How much each of an image's channels gives to one of the network's.
fn channel_weights(
    source_channels: usize,
    wanted_channels: usize,
    channel: usize,
) -> &'static [u64] {
    match (source_channels, wanted_channels, channel) {
        (1, ..) => &[1],
        (_, 1, _) => &LUMA,
        (.., 0) => &[1, 0, 0],
        (.., 1) => &[0, 1, 0],
        _ => &[0, 0, 1],
    }
}
