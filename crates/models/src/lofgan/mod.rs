//! LoFGAN (Gu et al., 2021): new images of a class from a few examples of it. A sample is an
//! episode of such examples. Weights have the names of edward3862/LoFGAN-pytorch.

mod discriminator;
mod fusion;
mod generator;
#[cfg(test)]
pub(super) mod golden;
mod settings;
mod stage;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::DatasetKind;
pub use settings::Settings;
use stage::Networks;

use gantrain_recipe::{Recipe, SchedulePoint, Stage};

const SLOPE: f64 = 0.2;

impl Recipe for Settings {
    fn validate(&self, document: &Document) -> Result<()> {
        Settings::validate(self, document)
    }

    fn describe(&self) -> String {
        format!("LoFGAN ({} classes, {} shots)", self.model.classes, self.shots)
    }

    fn dataset_kind(&self) -> DatasetKind {
        DatasetKind::Classes { training: self.model.classes, shots: self.shots }
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        self.steps as u64 * self.batch_size as u64
    }

    /// The rate holds for half of the run, and then falls in a line to zero.
    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        let left = 1.0 - at.images_seen as f64 / self.total_images(at.epoch) as f64;
        Box::new(Networks::new(self, (2.0 * left).clamp(0.0, 1.0)))
    }
}
