//! A loaded batch.

use std::sync::Arc;

use gantrain_host::{DeviceError, HostMemory, Rank};
use gantrain_image::{Part, value_at};

use super::cache::Cache;
use super::{BatchRequest, ChwImage, Dataset};

pub struct ImageBatch {
    pub(super) dataset: Arc<Dataset>,
    pub(super) cache: Option<Arc<Cache>>,
    pub(super) request: BatchRequest,
    /// Only this rank's share has pixels. Every sample has its label.
    pub(super) rank: Rank,
    pub(super) samples: Vec<Sample>,
}

pub(super) struct Sample {
    pub parts: Vec<Part>,
    /// The sample's class or list, where there are any.
    pub label: usize,
    /// The index of the sample's last item.
    pub member: usize,
    pub is_wanted: bool,
    pub is_read: bool,
}

impl ImageBatch {
    /// The number of samples. An epoch's last batch may have fewer than were asked for.
    #[expect(clippy::len_without_is_empty, reason = "a batch is never empty")]
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.samples.truncate(len);
    }

    pub(super) fn first_read(&self) -> &Sample {
        &self.samples[self.rank.computed(self.len()).start]
    }

    /// The number of images in each sample.
    pub fn parts(&self) -> usize {
        self.first_read().parts.len()
    }

    /// How many samples came before these.
    pub fn position(&self) -> u64 {
        self.request.images_seen
    }

    /// The channels, height and width of this part of every sample.
    pub fn dims(&self, part: usize) -> [usize; 3] {
        let [height, width] = self.first_read().parts[part].size;
        [self.request.shape_of(part).channels, height, width]
    }

    /// Whether a part has floats, and not 8-bit shades.
    pub fn is_float(&self, part: usize) -> bool {
        self.first_read().parts[part].is_float
    }

    /// One image's bytes, in CHW order.
    pub fn pixels(&self, sample: usize, part: usize) -> &[u8] {
        &self.samples[sample].parts[part].pixels
    }

    /// One pixel value in [−1, 1]. `index` is in CHW order.
    #[inline]
    pub fn value(&self, sample: usize, part: usize, index: usize) -> f64 {
        let part = &self.samples[sample].parts[part];
        value_at(&part.pixels, part.is_float, index)
    }

    pub fn image(
        &self,
        sample: usize,
        part: usize,
        host: &dyn HostMemory,
    ) -> Result<ChwImage, DeviceError> {
        let mut image = ChwImage::blank(self.dims(part), self.is_float(part), host)?;
        image.pixels.copy_from_slice(&self.samples[sample].parts[part].pixels);
        Ok(image)
    }

    /// One element of the condition vector that a sample has in its list.
    pub fn condition(&self, sample: usize, index: usize) -> f64 {
        let Sample { label, member, .. } = self.samples[sample];
        self.dataset.condition(label, member, index)
    }

    pub fn label(&self, sample: usize) -> usize {
        self.samples[sample].label
    }
}
