//! pix2pix (Isola et al., 2017): translation between aligned pairs of images.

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

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PenaltyPoint {
    Mixed,
    Real,
    Fake,
}

#[derive(Serialize, Deserialize)]
struct Loss {
    gan_mode: GanMode,
    l1_weight: f64,
    penalty_weight: f64,
    penalty_at: PenaltyPoint,
}

pub struct Pix2pix {
    settings: Settings,
    loss: Loss,
}

impl Pix2pix {
    pub fn read(document: &mut Document) -> Result<Self> {
        let settings =
            Settings::read(document, Architecture::Unet { levels: 8 }, NormKind::Batch, true)?;
        let gan_mode = document.get("loss.gan_mode", GanMode::Vanilla)?;
        let penalty_weight = if gan_mode == GanMode::Wgangp { 10.0 } else { 0.0 };
        let loss =
            Loss { gan_mode, l1_weight: 100.0, penalty_weight, penalty_at: PenaltyPoint::Mixed };
        Ok(Self { settings, loss: document.section("loss", loss)? })
    }
}

impl Recipe for Pix2pix {
    fn validate(&self, document: &Document) -> Result<()> {
        self.settings.validate(document)?;
        checks::weights(
            document,
            &[
                ("loss.l1_weight", self.loss.l1_weight),
                ("loss.penalty_weight", self.loss.penalty_weight),
            ],
        )
    }

    fn describe(&self) -> String {
        format!("pix2pix ({})", String::from(self.settings.model.generator))
    }

    fn dataset_kind(&self) -> DatasetKind {
        let (swapped, most) = self.settings.selection();
        DatasetKind::Paired { swapped, most }
    }

    fn total_images(&self, epoch: u64) -> u64 {
        self.settings.total_images(epoch)
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Networks::new(self, at.images_seen / at.epoch))
    }
}
