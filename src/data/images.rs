//! A loaded batch.

use std::sync::Arc;

use super::cache::Cache;
use super::{Bitmap, Dataset, Request};
use crate::device::{self, Device};

pub struct Images {
    pub(super) dataset: Arc<Dataset>,
    pub(super) cache: Option<Arc<Cache>>,
    pub(super) request: Request,
    pub(super) samples: Vec<Sample>,
}

pub(super) struct Sample {
    pub parts: Vec<Part>,
    /// Its class or list, where there are any.
    pub label: usize,
    /// The index of its last item.
    pub member: usize,
    pub is_read: bool,
}

/// One image of a sample.
#[derive(Default)]
pub(super) struct Part {
    pub size: [usize; 2],
    /// The size that it was cropped from.
    pub canvas: [usize; 2],
    /// Channels, rows and columns. Only the training thread may allocate or free them.
    pub pixels: Vec<u8>,
}

impl Part {
    /// Sizes the pixels, or gives the bytes that they need if that would allocate.
    pub fn make_room(&mut self, channels: usize) -> Option<usize> {
        let bytes = channels * self.size[0] * self.size[1];
        if bytes > self.pixels.capacity() {
            return Some(bytes);
        }
        self.pixels.resize(bytes, 0);
        None
    }

    pub fn flip_if(&mut self, flipped: bool) {
        if flipped {
            self.pixels.chunks_exact_mut(self.size[1]).for_each(<[u8]>::reverse);
        }
    }
}

impl Images {
    /// The end of an epoch may have fewer samples than were asked for.
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.samples.truncate(len);
    }

    /// The images in each sample.
    pub fn parts(&self) -> usize {
        self.samples[0].parts.len()
    }

    /// How many samples came before these.
    pub fn position(&self) -> u64 {
        self.request.images_seen
    }

    /// The channels, height and width of this part of every sample.
    pub fn dims(&self, part: usize) -> [usize; 3] {
        let [height, width] = self.samples[0].parts[part].size;
        [self.request.shape_of(part).channels, height, width]
    }

    /// In [−1, 1]. `index` runs over channels, rows and columns.
    pub fn value(&self, sample: usize, part: usize, index: usize) -> f64 {
        Bitmap::value_of(self.samples[sample].parts[part].pixels[index])
    }

    pub fn bitmap(&self, sample: usize, part: usize, device: &Device) -> device::Result<Bitmap> {
        let mut bitmap = Bitmap::blank(self.dims(part), device)?;
        bitmap.pixels.copy_from_slice(&self.samples[sample].parts[part].pixels);
        Ok(bitmap)
    }

    /// One of the numbers that its list gives a sample.
    pub fn condition(&self, sample: usize, index: usize) -> f64 {
        let Sample { label, member, .. } = self.samples[sample];
        self.dataset.condition(label, member, index)
    }

    pub fn label(&self, sample: usize) -> usize {
        self.samples[sample].label
    }
}
