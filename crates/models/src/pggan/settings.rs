//! PGGAN's config keys. Each variant's defaults are those of its reference implementation.

use anyhow::Result;
use gantrain_config::{Document, PerResolution};
use gantrain_graph::nn::MinibatchStddev;
use serde::{Deserialize, Serialize};

use crate::checks::{self, LARGEST_COUNT};

const LARGEST_RESOLUTION: usize = 8192;

const MOST_KIMG: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Variant {
    /// The paper's method.
    Wgangp,
    /// Least squares, as in nashory/pggan-pytorch.
    Lsgan,
}

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub resolution: usize,
    pub channels: usize,
    pub latent_size: usize,
    pub fmap_base: usize,
    pub fmap_max: usize,
    pub fmap_decay: f64,
    pub discriminator_fmap_base: Option<usize>,
    pub discriminator_fmap_max: Option<usize>,
    pub mbstd_group_size: Option<usize>,
    pub fused_scale: bool,
    pub equalized_lr: bool,
    pub normalize_latents: bool,
    pub pixel_norm: bool,
    pub leaky_slope: f64,
    pub tanh_output: bool,
    pub sigmoid_scores: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Wasserstein {
    pub penalty_weight: f64,
    pub penalty_target: f64,
    pub drift_weight: f64,
}

#[derive(Serialize, Deserialize)]
pub struct LeastSquares {
    pub noise_on_reals: bool,
}

pub enum Loss {
    Wasserstein(Wasserstein),
    LeastSquares(LeastSquares),
}

#[derive(Serialize, Deserialize)]
pub struct Optimizer {
    pub learning_rate: PerResolution<f64>,
    pub rate_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub reset_on_growth: bool,
    pub ema_decay: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Schedule {
    pub start_resolution: usize,
    pub fade_kimg: f64,
    pub steady_kimg: f64,
    pub total_kimg: f64,
    pub read_every: u64,
}

pub struct Settings {
    pub variant: Variant,
    pub model: Model,
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    pub batch_size: PerResolution<usize>,
    pub mirror: bool,
}

impl Settings {
    pub fn read(document: &mut Document) -> Result<Self> {
        let variant = document.get("model.variant", Variant::Wgangp)?;
        let paper = variant == Variant::Wgangp;
        let model = Model {
            resolution: if paper { 1024 } else { 256 },
            channels: 3,
            latent_size: 512,
            fmap_base: 8192,
            fmap_max: 512,
            fmap_decay: 1.0,
            discriminator_fmap_base: None,
            discriminator_fmap_max: None,
            mbstd_group_size: paper.then_some(4),
            fused_scale: paper,
            equalized_lr: true,
            normalize_latents: paper,
            pixel_norm: true,
            leaky_slope: 0.2,
            tanh_output: false,
            sigmoid_scores: false,
        };
        let optimizer = Optimizer {
            learning_rate: if paper {
                PerResolution::new([(4, 0.001), (1024, 0.0015)])
            } else {
                PerResolution::new([(4, 0.001)])
            },
            rate_decay: if paper { 1.0 } else { 0.87 },
            beta1: 0.0,
            beta2: 0.99,
            epsilon: 1e-8,
            reset_on_growth: true,
            ema_decay: if paper { 0.999 } else { 0.0 },
        };
        let (fade_kimg, steady_kimg, total_kimg, read_every) =
            if paper { (600.0, 600.0, 12000.0, 4) } else { (200.0, 100.0, 7200.0, 1) };
        let batch_size = match variant {
            Variant::Wgangp => {
                PerResolution::new([(4, 128), (32, 64), (64, 32), (128, 16), (256, 8), (512, 4)])
            }
            Variant::Lsgan => {
                PerResolution::new([(4, 32), (32, 16), (256, 12), (512, 3), (1024, 1)])
            }
        };
        let loss = match variant {
            Variant::Wgangp => Loss::Wasserstein(document.section(
                "loss",
                Wasserstein { penalty_weight: 10.0, penalty_target: 1.0, drift_weight: 0.001 },
            )?),
            Variant::Lsgan => {
                Loss::LeastSquares(document.section("loss", LeastSquares { noise_on_reals: true })?)
            }
        };
        Ok(Self {
            variant,
            model: document.section("model", model)?,
            loss,
            optimizer: document.section("optimizer", optimizer)?,
            schedule: document.section(
                "schedule",
                Schedule { start_resolution: 4, fade_kimg, steady_kimg, total_kimg, read_every },
            )?,
            batch_size: document.get("train.batch_size", batch_size)?,
            mirror: document.get("data.mirror", false)?,
        })
    }

    pub fn stddev(&self) -> MinibatchStddev {
        MinibatchStddev::new(self.model.mbstd_group_size).per_pixel(self.variant == Variant::Lsgan)
    }

    pub fn generator_width(&self, resolution: usize) -> usize {
        self.width(self.model.fmap_base, self.model.fmap_max, resolution)
    }

    pub fn discriminator_width(&self, resolution: usize) -> usize {
        let Model {
            fmap_base,
            fmap_max,
            discriminator_fmap_base: base,
            discriminator_fmap_max: max,
            ..
        } = self.model;
        self.width(base.unwrap_or(fmap_base), max.unwrap_or(fmap_max), resolution)
    }

    fn width(&self, base: usize, max: usize, resolution: usize) -> usize {
        let doublings = f64::from(resolution.ilog2() - 1);
        max.min((base as f64 / (doublings * self.model.fmap_decay).exp2()) as usize)
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        self.validate_model(document)?;
        self.validate_numbers(document)?;
        let Schedule { start_resolution: start, read_every, .. } = self.schedule;
        let last = self.model.resolution;
        document.require(
            "schedule.start_resolution",
            start.is_power_of_two() && (4..=last).contains(&start),
            format!("a power of two from 4 to `model.resolution` ({last})"),
        )?;
        document.require("schedule.read_every", read_every > 0, "at least 1")?;
        document.require(
            "train.batch_size",
            self.batch_size.all(|size| (1..=LARGEST_COUNT).contains(&size)),
            format!("from 1 to {LARGEST_COUNT}"),
        )?;
        for resolution in (start.ilog2()..=last.ilog2()).map(|power| 1 << power) {
            let size = self.batch_size.at(resolution);
            let group = self.model.mbstd_group_size.unwrap_or(1);
            let requirement = format!(
                "a multiple of `model.mbstd_group_size` ({group}), or smaller than it, but is {size} at {resolution} px"
            );
            document.require("train.batch_size", self.stddev().accepts(size), requirement)?;
        }
        Ok(())
    }

    fn validate_model(&self, document: &Document) -> Result<()> {
        let model = &self.model;
        let side = self.model.resolution;
        document.require(
            "model.resolution",
            side.is_power_of_two() && (4..=LARGEST_RESOLUTION).contains(&side),
            format!("a power of two from 4 to {LARGEST_RESOLUTION}"),
        )?;
        checks::channels(document, "model.channels", model.channels)?;
        document.require(
            "model.fmap_decay",
            (0.0..=8.0).contains(&model.fmap_decay),
            "from 0 to 8",
        )?;
        for (key, count) in [
            ("model.latent_size", Some(model.latent_size)),
            ("model.fmap_max", Some(model.fmap_max)),
            ("model.discriminator_fmap_max", model.discriminator_fmap_max),
            ("model.mbstd_group_size", model.mbstd_group_size),
        ] {
            document.require(
                key,
                count.is_none_or(|count| (1..=LARGEST_COUNT).contains(&count)),
                format!("from 1 to {LARGEST_COUNT}"),
            )?;
        }
        let requirement =
            format!("large enough to leave the {side} px layers at least one channel");
        document.require("model.fmap_base", self.generator_width(side) > 0, &requirement)?;
        document.require(
            "model.discriminator_fmap_base",
            self.discriminator_width(side) > 0,
            &requirement,
        )
    }

    fn validate_numbers(&self, document: &Document) -> Result<()> {
        let Self { optimizer, schedule, .. } = self;
        let positive = |value: f64| value > 0.0 && value.is_finite();
        document.require(
            "optimizer.learning_rate",
            optimizer.learning_rate.all(positive),
            "above 0",
        )?;
        document.require("optimizer.rate_decay", positive(optimizer.rate_decay), "above 0")?;
        document.require(
            "optimizer.epsilon",
            (1e-30..=1.0).contains(&optimizer.epsilon),
            "from 1e-30 to 1",
        )?;
        checks::fractions(
            document,
            &[
                ("model.leaky_slope", self.model.leaky_slope),
                ("optimizer.beta1", optimizer.beta1),
                ("optimizer.beta2", optimizer.beta2),
                ("optimizer.ema_decay", optimizer.ema_decay),
            ],
        )?;
        for (key, kimg, least) in [
            ("schedule.fade_kimg", schedule.fade_kimg, 0.0),
            ("schedule.steady_kimg", schedule.steady_kimg, 0.001),
            ("schedule.total_kimg", schedule.total_kimg, 0.001),
        ] {
            document.require(
                key,
                (least..=MOST_KIMG).contains(&kimg),
                format!("from {least} to {MOST_KIMG} thousand images"),
            )?;
        }
        let Loss::Wasserstein(loss) = &self.loss else { return Ok(()) };
        checks::positive(document, &[("loss.penalty_target", loss.penalty_target)])?;
        checks::weights(
            document,
            &[
                ("loss.penalty_weight", loss.penalty_weight),
                ("loss.drift_weight", loss.drift_weight),
            ],
        )
    }
}
