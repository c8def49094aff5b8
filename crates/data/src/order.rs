//! Which items make up a batch. That depends only on the seed and on how many came before.

use gantrain_host::random::RngKey;
use gantrain_image::Augmentation;

use super::{MOST_BANDS, Resize, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampler {
    /// Every item once, in a new order each time through. Batches run across epoch boundaries.
    Epochs,
    /// Like `Epochs`, but each epoch ends in a short batch.
    KeepingLast { shuffled: bool },
    /// Like `Epochs`, but the items of that short batch are left out.
    DroppingLast,
    /// Each batch is a fresh random subset.
    Subsets,
}

/// The size and kind of the batches to load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchRequest {
    #[doc(hidden)]
    pub images_seen: u64,
    #[doc(hidden)]
    pub batch_size: usize,
    #[doc(hidden)]
    pub shape: Shape,
    /// The channels of a pair's second image, if they differ from the first's.
    #[doc(hidden)]
    pub second_channels: Option<usize>,
    #[doc(hidden)]
    pub order: Sampler,
    /// Flips half of the images left to right.
    #[doc(hidden)]
    pub mirror: bool,
    /// How far brightness, contrast, saturation and hue vary.
    #[doc(hidden)]
    pub jitter: f64,
    /// Takes images that training does not see, if the data set has any.
    #[doc(hidden)]
    pub held_out: bool,
}

impl BatchRequest {
    /// The central square of each image, resized to `side`, in a new order each epoch. `channels`
    /// is 1 for grey, 3 for colour, or the number of bands, up to 16.
    #[track_caller]
    pub fn square(batch_size: usize, channels: usize, side: usize) -> Self {
        assert!(batch_size > 0 && side > 0, "the batch size and the side must be at least 1");
        let is_allowed = (1..=MOST_BANDS).contains(&channels);
        assert!(is_allowed, "images have 1 to {MOST_BANDS} channels, and not {channels}");
        let shape =
            Shape { channels, size: [side; 2], resize: Resize::Pyramid { full_side: side } };
        Self::new(batch_size, shape, Sampler::Epochs)
    }

    /// Whether to flip half of the images left to right.
    pub fn mirror(self, mirror: bool) -> Self {
        Self { mirror, ..self }
    }

    /// Takes images that training does not see, if the data set has any.
    pub fn held_out(self) -> Self {
        Self { held_out: true, ..self }
    }

    /// A request for the first batch, with no augmentation.
    #[doc(hidden)]
    pub fn new(batch_size: usize, shape: Shape, order: Sampler) -> Self {
        Self {
            images_seen: 0,
            batch_size,
            shape,
            second_channels: None,
            order,
            mirror: false,
            jitter: 0.0,
            held_out: false,
        }
    }

    #[doc(hidden)]
    pub fn shape_of(self, part: usize) -> Shape {
        Shape {
            channels: self.second_channels.filter(|_| part == 1).unwrap_or(self.shape.channels),
            ..self.shape
        }
    }

    /// The number of samples in this batch, given an epoch of `len`.
    pub(super) fn samples(self, len: usize) -> usize {
        match self.order {
            Sampler::KeepingLast { .. } => {
                self.batch_size.min(len - (self.images_seen % len as u64) as usize)
            }
            _ => self.batch_size,
        }
    }

    pub(super) fn next(self, len: usize) -> Self {
        Self { images_seen: self.images_seen + self.samples(len) as u64, ..self }
    }

    pub(super) fn position(self, sample: usize) -> u64 {
        self.images_seen + sample as u64
    }

    /// The index, out of `len` items, of this batch's `sample`th sample.
    pub(super) fn item(self, key: RngKey, sample: usize, len: usize) -> usize {
        let position = self.position(sample);
        let len = len as u64;
        let batch = self.batch_size as u64;
        let (shuffles, place, used) = match self.order {
            Sampler::KeepingLast { shuffled: false } => return (position % len) as usize,
            Sampler::DroppingLast if len >= batch => {
                (key.named("epoch"), position, len - len % batch)
            }
            Sampler::Subsets => (key.named("subset").with(self.images_seen), sample as u64, len),
            _ => (key.named("epoch"), position, len),
        };
        shuffles.with(place / used).shuffle(place % used, len) as usize
    }

    pub(super) fn augmentation(self, key: RngKey, sample: usize) -> Augmentation {
        let position = self.position(sample);
        Augmentation {
            jitter: self.jitter,
            key: key.named("crop").with(position),
            flipped: self.mirror && key.named("mirror").with(position).below(2) == 1,
        }
    }
}
