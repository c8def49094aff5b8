//! What a model provides, and the experiment that a config makes of it.

mod batch;
mod experiment;
mod numpy;
mod sampling;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::{BatchRequest, DatasetKind, Shape};
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_host::random::RngKey;

pub use batch::Batch;
pub use experiment::{Constant, Experiment, Implied, Registry, StoredNumbers, StoredShapes};
pub use sampling::{
    GeneratorInfo, Inputs, SampleOptions, SampleRequest, Seed, StyleOptions, image_tensor,
};

/// Where a run stands in its schedule.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SchedulePoint {
    /// The samples that training has been shown.
    pub images_seen: u64,
    /// The steps that are complete.
    pub steps_taken: u64,
    /// The samples in one pass through the data.
    pub epoch: u64,
}

#[doc(hidden)]
impl SchedulePoint {
    pub const START: Self = Self::after(0, 1);

    pub const fn new(images_seen: u64, steps_taken: u64, epoch: u64) -> Self {
        Self { images_seen, steps_taken, epoch }
    }

    pub const fn after(images_seen: u64, epoch: u64) -> Self {
        Self::new(images_seen, 0, epoch)
    }
}

/// A family of models with its settings, as a config gives them.
pub trait Recipe {
    /// A few words for the banner.
    fn describe(&self) -> String;

    /// Training ends once this many samples have been shown. An epoch has `epoch` of them.
    fn total_images(&self, epoch: u64) -> u64;

    /// The networks and losses at this point. It is called for every step, and must be quick.
    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_>;

    /// Checks the settings with [`Document::require`]. Unknown keys have been refused by then.
    fn validate(&self, _document: &Document) -> Result<()> {
        Ok(())
    }

    /// What a sample of the data is: by default, one image.
    fn dataset_kind(&self) -> DatasetKind {
        DatasetKind::Single
    }

    /// Trains on at most so many single or labeled images, which are the same random ones in every run.
    fn max_images(&self) -> Option<usize> {
        None
    }

    /// The config key that sets the total, if raising it continues the same experiment.
    fn length_key(&self) -> Option<&'static str> {
        None
    }

    /// The images seen when each stage begins, in order, for networks that grow.
    fn stage_starts(&self, _epoch: u64) -> Vec<u64> {
        vec![0]
    }

    #[doc(hidden)]
    fn grows(&self) -> bool {
        self.stage_starts(1).len() > 1
    }

    /// The schedule is read once in this many steps.
    #[doc(hidden)]
    fn schedule_period(&self) -> u64 {
        1
    }

    /// The settings that a checkpoint's other tensors call for.
    #[doc(hidden)]
    fn implied_by(&self, _stored: StoredNumbers) -> Vec<Implied> {
        Vec::new()
    }

    /// The `[model]` keys that fit a checkpoint's tensors, where trying each in turn would not find them.
    #[doc(hidden)]
    fn implied_by_shapes(&self, _stored: StoredShapes) -> Vec<Implied> {
        Vec::new()
    }

    /// What the reference's state dict holds besides a network's weights, which have these names.
    #[doc(hidden)]
    fn exported_constants(&self, _weights: &[&str]) -> Vec<Constant> {
        Vec::new()
    }

    /// The largest images that any stage asks for.
    #[doc(hidden)]
    fn largest_shape(&self) -> Shape {
        let last_start = self.stage_starts(1).pop().unwrap_or(0);
        self.stage(SchedulePoint::after(last_start, 1)).request().shape
    }

    /// The arithmetic done by this point, in any unit, for estimating the time left.
    #[doc(hidden)]
    fn work_until(&self, images_seen: u64) -> f64 {
        images_seen as f64
    }
}

/// A stretch of a run in which shapes stay the same, as it stands at one point of the schedule.
///
/// Its methods may be called any number of times, and must describe the same thing each time.
pub trait Stage {
    /// The weights and the optimizers.
    fn spec(&self) -> ModelSpec;

    /// The batches that it trains on.
    fn request(&self) -> BatchRequest;

    /// Describes one training step.
    fn step(&self, step: &mut Step, batch: &Batch);

    /// Which network makes images, and from what.
    fn generator(&self) -> GeneratorInfo;

    /// An image for each seed of the request, with values from −1 to 1.
    fn generate(&self, request: &SampleRequest) -> Tensor;

    /// Plans are recorded under this name, so it has to change whenever shapes do.
    fn name(&self) -> String {
        let [height, width] = self.request().shape.size;
        format!("{width}x{height}")
    }

    /// Whether the `shrink-batch` remedy may choose this size. See `MinibatchStddev::accepts`.
    fn accepts_batch(&self, _batch_size: usize) -> bool {
        true
    }

    /// The data that a preview of `count` samples starts from, if the generator has inputs.
    fn preview_request(&self, count: usize) -> Option<BatchRequest> {
        let request = self.request().mirror(false).held_out();
        (self.generator().inputs != Inputs::None)
            .then_some(BatchRequest { batch_size: count, ..request })
    }

    /// The images that a preview shows side by side for each sample. `batch` is what
    /// [`Self::preview_request`] asked for, and `key` is the same at every step. By default they
    /// are the generator's inputs, and its images for the seeds 0 to `count`.
    fn preview(&self, count: usize, batch: Option<&Batch>, _key: RngKey) -> Vec<Tensor> {
        let parts = self.generator().input_parts;
        let mut strip = Vec::from_iter(
            batch.into_iter().flat_map(|own| parts.clone().map(|part| own.part(part))),
        );
        let seeds = (0..count as u64).map(Seed::new).collect();
        strip.push(self.generate(&SampleRequest::of_tensors(seeds, strip.clone())));
        strip
    }

    /// Fails if the recipe does not offer these options.
    #[doc(hidden)]
    fn generator_for(&self, options: &SampleOptions) -> Result<GeneratorInfo> {
        let generator = self.generator();
        options.check(false, false, &generator)?;
        let of_class = options.style.class.map(|class| [vec![class], vec![class]]);
        Ok(GeneratorInfo { labels: of_class.or(generator.labels), ..generator })
    }

    /// What an ONNX export computes, for one seed and at this height and width. Inputs that have a
    /// name become the model's.
    #[doc(hidden)]
    fn exported(&self, request: &SampleRequest, _size: [usize; 2]) -> Tensor {
        self.generate(request)
    }

    /// What else it takes to use that export, for its metadata.
    #[doc(hidden)]
    fn export_notes(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The request that loads images for the generator or to compare with: the previews', or else
    /// training's.
    #[doc(hidden)]
    fn example(&self) -> BatchRequest {
        self.preview_request(1).unwrap_or_else(|| self.request())
    }
}
