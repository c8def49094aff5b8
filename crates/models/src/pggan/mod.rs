//! Progressive growing of GANs (Karras et al., 2018), and its least-squares variant.

mod discriminator;
mod generator;
#[cfg(test)]
pub(super) mod golden;
mod schedule;
mod settings;
mod stage;
#[cfg(test)]
mod tests;

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::{Resize, Shape};
use gantrain_graph::Init;
use gantrain_graph::nn::{Conv2d, Conv2dConfig, VarBuilder};
pub use settings::Settings;
use settings::Variant;
use stage::GrowthStage;

use gantrain_recipe::{Recipe, SchedulePoint, Stage};

impl Settings {
    /// A layer whose weights act with a deviation of `gain / √fan_in`. The variant's gain is always 1.
    fn layer(&self, layer: Conv2dConfig, gain: f64, vb: VarBuilder) -> Conv2d {
        let gain = if self.variant == Variant::Wgangp { gain } else { 1.0 };
        let init = Init::Normal(0.0, gain / (layer.fan_in() as f64).sqrt());
        let layer = if self.model.equalized_lr { layer.equalized_lr(gain) } else { layer };
        layer.build(vb.with_init(init, Init::Constant(0.0)))
    }

    fn shape(&self, side: usize) -> Shape {
        let resize = match self.variant {
            Variant::Wgangp => Resize::Pyramid { full_side: self.model.resolution },
            Variant::Lsgan => Resize::Nearest,
        };
        Shape { channels: self.model.channels, size: [side; 2], resize }
    }
}

impl Recipe for Settings {
    fn validate(&self, document: &Document) -> Result<()> {
        Settings::validate(self, document)
    }

    fn describe(&self) -> String {
        let loss = if self.variant == Variant::Wgangp { "WGAN-GP" } else { "least squares" };
        format!(
            "PGGAN ({loss}) from {} to {} px",
            self.schedule.start_resolution, self.model.resolution
        )
    }

    fn total_images(&self, _epoch: u64) -> u64 {
        schedule::images(self.schedule.total_kimg)
    }

    fn length_key(&self) -> Option<&'static str> {
        Some("schedule.total_kimg")
    }

    fn schedule_period(&self) -> u64 {
        self.schedule.read_every
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(GrowthStage::new(self, self.growth(at.images_seen)))
    }

    fn stage_starts(&self, epoch: u64) -> Vec<u64> {
        // Stages never come back, so bisection finds where each one ends.
        let total = self.total_images(epoch);
        let name = |images| self.growth(images).name();
        let next = |&start: &u64| {
            let mut within = start;
            let mut beyond = total;
            while within + 1 < beyond {
                let middle = within.midpoint(beyond);
                *if name(middle) == name(start) { &mut within } else { &mut beyond } = middle;
            }
            (beyond < total).then_some(beyond)
        };
        std::iter::successors(Some(0), next).collect()
    }

    fn largest_shape(&self) -> Shape {
        self.shape(self.model.resolution)
    }

    /// A block costs its multiplications for every image shown since it was added.
    fn work_until(&self, images_seen: u64) -> f64 {
        let block = |side: usize| {
            let width = self.generator_width(side) as f64;
            let below = self.generator_width(side / 2) as f64;
            let shown =
                images_seen.saturating_sub(self.start_of(side.max(self.schedule.start_resolution)));
            (side * side) as f64 * width * (width + below) * shown as f64
        };
        (2..=self.model.resolution.ilog2()).map(|power| block(1 << power)).sum()
    }
}
