//! CycleGAN (Zhu et al., 2017): translation between two domains, without pairs.

#[cfg(test)]
pub(super) mod golden;
mod stage;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::DatasetKind;

use serde::{Deserialize, Serialize};
use stage::Networks;

use crate::checks;
use crate::translation::{Architecture, GanMode, NormKind, Settings};
use gantrain_recipe::{Recipe, SchedulePoint, Stage};

const LARGEST_POOL: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Loss {
    gan_mode: GanMode,
    cycle_weight_a: f64,
    cycle_weight_b: f64,
    /// The identity loss's weight, as a share of each domain's cycle weight.
    identity_share: f64,
    pool_size: usize,
}

pub struct CycleGan {
    settings: Settings,
    loss: Loss,
}

impl CycleGan {
    pub fn read(document: &mut Document) -> Result<Self> {
        let settings = Settings::read(
            document,
            Architecture::Resnet { blocks: 9 },
            NormKind::Instance,
            false,
        )?;
        let loss = Loss {
            gan_mode: GanMode::Lsgan,
            cycle_weight_a: 10.0,
            cycle_weight_b: 10.0,
            identity_share: 0.5,
            pool_size: 50,
        };
        Ok(Self { settings, loss: document.section("loss", loss)? })
    }
}

impl Recipe for CycleGan {
    fn validate(&self, document: &Document) -> Result<()> {
        let Self { settings, loss } = self;
        settings.validate(document)?;
        checks::weights(
            document,
            &[
                ("loss.cycle_weight_a", loss.cycle_weight_a),
                ("loss.cycle_weight_b", loss.cycle_weight_b),
                ("loss.identity_share", loss.identity_share),
            ],
        )?;
        checks::within(document, 0..=LARGEST_POOL, &[("loss.pool_size", loss.pool_size)])?;
        document.require(
            "loss.identity_share",
            loss.identity_share == 0.0
                || settings.model.input_channels == settings.model.output_channels,
            "0 when the two domains have different channels",
        )
    }

    fn describe(&self) -> String {
        format!("CycleGAN ({})", String::from(self.settings.model.generator))
    }

    fn dataset_kind(&self) -> DatasetKind {
        let (swapped, most) = self.settings.selection();
        DatasetKind::Unpaired { swapped, most }
    }

    fn total_images(&self, epoch: u64) -> u64 {
        self.settings.total_images(epoch)
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Networks::new(self, at.images_seen / at.epoch))
    }
}
