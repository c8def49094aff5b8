//! Denoising diffusion (Ho et al., 2020), with the network and the weights' names of
//! lucidrains/denoising-diffusion-pytorch 2.3.1, or of its releases from late 2022.

mod attention;
mod blocks;
#[cfg(test)]
pub(super) mod golden;
mod implied;
mod process;
mod settings;
mod stage;
mod unet;

use anyhow::Result;
use gantrain_config::Document;
use process::NoiseSchedule;
use settings::Settings;
use stage::Denoiser;

use gantrain_recipe::{Implied, Recipe, SchedulePoint, Stage, StoredNumbers};

pub(crate) const DENOISER: &str = "denoiser";

pub struct Ddpm {
    settings: Settings,
    schedule: NoiseSchedule,
}

impl Ddpm {
    pub fn read(document: &mut Document) -> Result<Self> {
        let settings = Settings::read(document)?;
        Ok(Self { schedule: NoiseSchedule::new(&settings.diffusion), settings })
    }
}

impl Recipe for Ddpm {
    fn validate(&self, document: &Document) -> Result<()> {
        self.settings.validate(document)
    }

    fn describe(&self) -> String {
        format!("DDPM at {} px", self.settings.model.resolution)
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        self.settings.steps as u64 * self.settings.batch_size as u64
    }

    fn length_key(&self) -> Option<&'static str> {
        Some("schedule.steps")
    }

    fn implied_by(&self, stored: StoredNumbers) -> Vec<Implied> {
        implied::settings(&self.settings.diffusion, stored)
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Denoiser::new(self, at.steps_taken))
    }
}
