//! Where growth stands after a number of real images.

use super::settings::{Settings, Variant};

/// A fade is the weight of the new, higher-resolution path, while the old one is still there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub resolution: usize,
    pub generator_fade: Option<f64>,
    pub discriminator_fade: Option<f64>,
}

impl Growth {
    pub fn steady(resolution: usize) -> Self {
        Self { resolution, generator_fade: None, discriminator_fade: None }
    }

    pub fn name(self) -> String {
        let suffix = match (self.generator_fade, self.discriminator_fade) {
            (None, None) => "",
            (Some(_), _) => "-fade",
            (None, Some(_)) => "-fade-discriminator",
        };
        format!("{0}x{0}{suffix}", self.resolution)
    }
}

pub fn images(kimg: f64) -> u64 {
    (kimg * 1000.0).round() as u64
}

impl Settings {
    pub fn growth(&self, images_seen: u64) -> Growth {
        let resolutions = (self.schedule.start_resolution.ilog2()..=self.model.resolution.ilog2())
            .map(|power| 1 << power);
        let resolution = resolutions.take_while(|&side| self.start_of(side) <= images_seen).last();
        let resolution = resolution.unwrap_or(self.schedule.start_resolution);
        if resolution == self.schedule.start_resolution {
            return Growth::steady(resolution);
        }
        let fade = images(self.schedule.fade_kimg);
        let steady = images(self.schedule.steady_kimg);
        let faded = |elapsed: u64| (elapsed < fade).then(|| elapsed as f64 / fade as f64);
        let elapsed = images_seen - self.start_of(resolution);
        let (generator_fade, discriminator_fade) = match self.variant {
            // The image that ends a steady stretch still belongs to it, so α starts above 0.
            Variant::Wgangp => (faded(elapsed + 1), faded(elapsed + 1)),
            Variant::Lsgan => {
                (faded(elapsed), (elapsed.checked_sub(fade + steady)).map_or(Some(0.0), faded))
            }
        };
        Growth { resolution, generator_fade, discriminator_fade }
    }

    /// The first count of images at which the networks have this resolution.
    pub fn start_of(&self, resolution: usize) -> u64 {
        let fade = images(self.schedule.fade_kimg);
        let steady = images(self.schedule.steady_kimg);
        match (self.doublings_to(resolution), self.variant) {
            (0, _) => 0,
            (doublings, Variant::Wgangp) => {
                doublings * (fade + steady) - fade + u64::from(fade > 0)
            }
            (doublings, Variant::Lsgan) => doublings * 2 * (fade + steady),
        }
    }

    pub fn doublings_to(&self, resolution: usize) -> u64 {
        (resolution / self.schedule.start_resolution).ilog2().into()
    }

    /// The paper resets its optimizers at both ends of a fade, the variant only at the start.
    pub fn optimizer_resets(&self, growth: Growth) -> u64 {
        let fading = self.variant == Variant::Wgangp && growth.generator_fade.is_some();
        let era = 2 * self.doublings_to(growth.resolution) - u64::from(fading);
        if self.optimizer.reset_on_growth { era } else { 0 }
    }

    pub fn learning_rate(&self, resolution: usize) -> f64 {
        self.optimizer.learning_rate.at(resolution)
            * self.optimizer.rate_decay.powf(self.doublings_to(resolution) as f64)
    }
}
