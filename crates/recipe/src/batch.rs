//! A loaded batch, as a recipe sees it.

use std::ops::Range;
use std::rc::Rc;

use gantrain_data::ImageBatch;
use gantrain_graph::Tensor;
use gantrain_graph::ir::{self, Input, Pixels};
use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, PixelValues};

/// The data of one step. Images have values from −1 to 1.
pub struct Batch {
    images: Rc<ImageBatch>,
    key: RngKey,
}

impl Batch {
    #[doc(hidden)]
    pub fn new(images: ImageBatch, key: RngKey) -> Self {
        Self { images: images.into(), key }
    }

    /// The number of samples. The end of an epoch may have fewer than were asked for.
    pub fn size(&self) -> usize {
        self.images.len()
    }

    /// The first image of each sample, which is usually its only one.
    pub fn images(&self) -> Tensor {
        self.part(0)
    }

    /// One image of each sample: 0 or 1 of a pair.
    #[track_caller]
    pub fn part(&self, part: usize) -> Tensor {
        let parts = self.images.parts();
        assert!(part < parts, "a sample has {parts} images; see `Recipe::dataset_kind`");
        self.shifted(part, 0)
    }

    /// Each sample's class. Without classes they are all 0.
    pub fn labels(&self) -> Vec<usize> {
        (0..self.size()).map(|sample| self.images.label(sample)).collect()
    }

    /// For each sample, the class of a random image of the data set, as a generator's input.
    pub fn random_labels(&self, key: RngKey) -> Vec<usize> {
        (0..self.size()).map(|sample| self.images.random_label(key.at(sample))).collect()
    }

    /// The places of these samples among all that the run has been shown.
    pub fn positions(&self) -> Range<u64> {
        self.images.position()..self.images.position() + self.size() as u64
    }

    /// The source of this step's random numbers for one purpose, such as `"latents"`. It depends
    /// only on the seed, the step and the purpose, so retries and resumes draw the same values.
    pub fn rng(&self, purpose: &str) -> RngKey {
        self.key.named(purpose)
    }

    /// The first `count` conditions of each sample, from its list file.
    #[doc(hidden)]
    pub fn conditions(&self, count: usize) -> Tensor {
        let images = self.images.clone();
        Tensor::from_fn([count, 1, 1], move |sample, index| images.condition(sample, index))
    }

    /// The batch rolled by one: each sample gets the next one's image.
    #[doc(hidden)]
    pub fn rolled(&self) -> Tensor {
        self.shifted(0, 1)
    }

    fn shifted(&self, part: usize, shift: usize) -> Tensor {
        let images = Images { batch: self.images.clone(), part, shift };
        ir::input(self.images.dims(part), Input::Pixels(Box::new(images)))
    }
}

/// One part of the sample that is `shift` places on.
struct Images {
    batch: Rc<ImageBatch>,
    part: usize,
    shift: usize,
}

impl Pixels for Images {
    fn read(
        &self,
        sample: usize,
        range: Range<usize>,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError> {
        self.batch.read((sample + self.shift) % self.batch.len(), self.part, range, host)
    }
}
