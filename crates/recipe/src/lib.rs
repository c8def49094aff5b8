//! What a model provides, and the experiment that a config makes of it.

mod experiment;
mod generation;

use anyhow::Result;
pub use experiment::{Experiment, Registry};
use gantrain_config::Document;
use gantrain_data::{BatchRequest, DatasetKind, ImageBatch, Shape};
use gantrain_device as device;
use gantrain_engine::{Attempt, ModelSpec};
use gantrain_host::random::RngKey;
pub use generation::{GeneratorInfo, Inputs, SampleOptions, SampleRequest, Seed, as_input};

/// Where a run stands in its schedule.
#[derive(Clone, Copy, Debug)]
pub struct SchedulePoint {
    pub images_seen: u64,
    pub steps_taken: u64,
    /// The samples in one pass through the data.
    pub epoch: u64,
}

impl SchedulePoint {
    pub const START: Self = Self::after(0, 1);

    pub const fn after(images_seen: u64, epoch: u64) -> Self {
        Self { images_seen, steps_taken: 0, epoch }
    }
}

pub trait Recipe {
    fn validate(&self, document: &Document) -> Result<()>;

    /// A few words for the banner.
    fn describe(&self) -> String;

    fn dataset_kind(&self) -> DatasetKind {
        DatasetKind::Single
    }

    /// Training ends once this many samples have been shown.
    fn total_images(&self, epoch: u64) -> u64;

    /// The config key that sets the total, if raising it continues the same experiment.
    fn length_key(&self) -> Option<&'static str> {
        None
    }

    /// The schedule is read once in this many steps.
    fn schedule_period(&self) -> u64 {
        1
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_>;

    /// The images seen when each stage begins, in order.
    fn stage_starts(&self, _epoch: u64) -> Vec<u64> {
        vec![0]
    }

    /// The largest images that any stage asks for.
    fn largest_shape(&self) -> Shape {
        self.stage(SchedulePoint::START).request(0).shape
    }

    /// The arithmetic done by this point, in any unit, for estimating the time left.
    fn work_until(&self, images_seen: u64) -> f64 {
        images_seen as f64
    }
}

/// What a preview shows for each of its samples.
pub struct Preview {
    /// The images that it starts from.
    pub request: Option<BatchRequest>,
    /// The channels of each picture in the sample's strip.
    pub strip: Vec<usize>,
}

pub trait ImageSink {
    /// Takes the next value, in [−1, 1], of the pictures at a place in the strip.
    fn set_next(&mut self, place: usize, value: f64);
    /// Hears how much of a long sampling is done, from 0 to 1.
    fn advance(&mut self, share: f64);
}

/// A stretch of the run with fixed shapes, as it stands at one point of the schedule.
pub trait Stage {
    /// Plans are recorded under this name.
    fn name(&self) -> String;

    fn layout(&self) -> ModelSpec;

    /// The next batch, at the configured size.
    fn request(&self, images_seen: u64) -> BatchRequest;

    fn accepts_batch(&self, _batch_size: usize) -> bool {
        true
    }

    /// Computes the losses of the layout's update called `name`. `key` belongs to this step.
    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> device::Result<()>;

    fn preview(&self, count: usize) -> Preview;

    /// How to load an image for the generator or to compare with: as previews do, or else as training does.
    fn example(&self) -> BatchRequest {
        self.preview(1).request.unwrap_or_else(|| self.request(0))
    }

    /// Draws the preview. Its pictures have the size of `images`, or else of the training images.
    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> device::Result<()>;

    /// It fails if the recipe does not offer these choices.
    fn generation(&self, choices: &SampleOptions) -> Result<GeneratorInfo>;

    /// Paints the pictures, one after another, at place 0.
    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> device::Result<()>;
}
