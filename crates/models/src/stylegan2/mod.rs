//! StyleGAN2 with adaptive discriminator augmentation (Karras et al., 2020). Weights have the names
//! of NVlabs/stylegan2-ada-pytorch.

mod ada;
mod augment;
mod discriminator;
mod generator;
#[cfg(test)]
pub(super) mod golden;
mod layers;
mod reference;
mod settings;
mod stage;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::DatasetKind;
use gantrain_recipe::{
    Constant, Implied, Recipe, SchedulePoint, Stage, StoredNumbers, StoredShapes,
};
use settings::Mode;
pub use settings::Settings;
use stage::Networks;

/// The lazy regularizers' updates. Their names give each a plan of its own.
pub const PATH_PENALTY: &str = "path_penalty";
pub const R1_PENALTY: &str = "r1_penalty";

impl Recipe for Settings {
    fn validate(&self, document: &Document) -> Result<()> {
        Settings::validate(self, document)
    }

    fn describe(&self) -> String {
        let name = if self.augment.mode == Mode::Ada { "StyleGAN2-ADA" } else { "StyleGAN2" };
        match self.model.classes {
            0 => format!("{name} at {} px", self.model.resolution),
            classes => format!("{name} at {} px with {classes} classes", self.model.resolution),
        }
    }

    fn dataset_kind(&self) -> DatasetKind {
        match self.model.classes {
            0 => DatasetKind::Single,
            classes => DatasetKind::labeled(classes),
        }
    }

    fn max_images(&self) -> Option<usize> {
        self.data.max_images
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        (1000.0 * self.total_kimg).round().max(1.0) as u64
    }

    fn length_key(&self) -> Option<&'static str> {
        Some("schedule.total_kimg")
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Networks::new(self, at))
    }

    fn implied_by(&self, stored: StoredNumbers) -> Vec<Implied> {
        reference::settings_of_numbers(stored)
    }

    fn implied_by_shapes(&self, stored: StoredShapes) -> Vec<Implied> {
        reference::settings_of_shapes(stored)
    }

    fn exported_constants(&self, weights: &[&str]) -> Vec<Constant> {
        reference::filters(weights)
    }
}
