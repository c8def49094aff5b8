//! A loaded batch.

use std::ops::Range;
use std::sync::Arc;

use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, PixelBuffer, PixelFile, PixelValues, Rank};
use gantrain_image::Part;

use super::cache::Cache;
use super::{BatchRequest, ChwImage, Dataset, ImageBuilder};

pub struct ImageBatch {
    pub(super) dataset: Arc<Dataset>,
    pub(super) cache: Option<Arc<Cache>>,
    /// Where the pictures go as soon as they are decoded, if they are large.
    pub(super) file: Option<Arc<PixelFile>>,
    pub(super) request: BatchRequest,
    /// Only this rank's share has pixels. Every sample has its label.
    pub(super) rank: Rank,
    pub(super) samples: Vec<Sample>,
}

pub(super) struct Sample {
    pub parts: Vec<Part>,
    /// The parts' pixels, if they have been moved to the batch's file.
    pub on_disk: Vec<PixelBuffer>,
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

    /// The values of one image at these indices, in CHW order.
    pub fn read(
        &self,
        sample: usize,
        part: usize,
        range: Range<usize>,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError> {
        let Sample { parts, on_disk, .. } = &self.samples[sample];
        let (pixels, is_float) = (&parts[part].pixels, self.is_float(part));
        if let Some(buffer) = on_disk.get(part) {
            return buffer.values(range, is_float, host);
        }
        let size = ChwImage::bytes_for([1; 3], is_float);
        Ok(PixelValues { bytes: pixels[size * range.start..size * range.end].into(), is_float })
    }

    pub fn image(
        &self,
        sample: usize,
        part: usize,
        host: &dyn HostMemory,
    ) -> Result<ChwImage, DeviceError> {
        let dims = self.dims(part);
        let mut image = ImageBuilder::new(dims, self.is_float(part), host)?;
        for range in PixelBuffer::pieces(dims.iter().product()) {
            image.pixels.extend(self.read(sample, part, range, host)?.bytes.iter().copied());
        }
        image.finish()
    }

    /// One element of the condition vector that a sample has in its list.
    pub fn condition(&self, sample: usize, index: usize) -> f64 {
        let Sample { label, member, .. } = self.samples[sample];
        self.dataset.condition(label, member, index)
    }

    /// The class of a random image of the data set.
    pub fn random_label(&self, key: RngKey) -> usize {
        self.dataset.class_of(key.below(self.dataset.epoch_len(false) as u64) as usize).0
    }

    pub fn label(&self, sample: usize) -> usize {
        self.samples[sample].label
    }
}
