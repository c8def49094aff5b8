//! Measures how close generated images are to real ones, in memory that does not grow with their
//! number.
//!
//! A protocol chooses the images and hands them to `measures`, which keeps what the `metrics` need
//! of them. Some metrics first put them through one of the `networks`.

mod disk_buffer;
mod measures;
mod metrics;
mod networks;
pub mod pipeline;
mod protocols;
mod scores;
#[cfg(test)]
mod tests;

use std::path::Path;

use gantrain_config::Eval;
use gantrain_device::Device;

pub use measures::feature_files;
pub use networks::MetricWeights;
pub use protocols::{
    EvalSamples, ImageFolder, UnseenClass, check_for_training, check_metrics, doubt_about_best,
};
pub use scores::Scores;

/// With several ranks each takes its share of the images, on an executor that works alone, and only
/// the leader gets scores. The executor's state must hold [`MetricWeights::load`].
#[derive(Clone, Copy)]
pub struct Evaluation<'e> {
    pub settings: &'e Eval,
    pub weights: &'e MetricWeights,
    /// Where to save the networks' features of each image.
    pub features_folder: Option<&'e Path>,
    /// The real device, even when the executor's is a meta device.
    pub device: &'e Device,
    /// Called with the share of the images that is done.
    pub on_progress: &'e dyn Fn(f64),
}
