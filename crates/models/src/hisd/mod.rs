//! HiSD (Li et al., 2021): translates one tag of an image, such as the hair, between its
//! attributes. Weights have the names of imlixinyang/HiSD.

mod blocks;
mod discriminator;
mod editing;
mod generator;
#[cfg(test)]
pub(super) mod golden;
mod settings;
mod stage;
mod translator;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::{DatasetKind, TagLists};
pub use settings::Settings;
use stage::Networks;

use gantrain_recipe::{Recipe, SchedulePoint, Stage};

impl Recipe for Settings {
    fn validate(&self, document: &Document) -> Result<()> {
        Settings::validate(self, document)
    }

    fn describe(&self) -> String {
        format!(
            "HiSD ({})",
            Vec::from_iter(self.data.tags.iter().map(|tag| tag.name.as_str())).join(", ")
        )
    }

    fn dataset_kind(&self) -> DatasetKind {
        let family = |tag: &settings::Tag| TagLists {
            conditions: tag.conditions,
            lists: tag.attributes.iter().map(|attribute| attribute.images.clone()).collect(),
        };
        DatasetKind::Lists(self.data.tags.iter().map(family).collect())
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        self.steps as u64 * self.batch_size as u64
    }

    fn length_key(&self) -> Option<&'static str> {
        Some("schedule.steps")
    }

    fn stage(&self, _: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Networks::new(self))
    }
}
