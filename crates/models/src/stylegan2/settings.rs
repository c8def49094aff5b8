//! StyleGAN2-ADA's config keys. The defaults are the reference's `paper256`.

use anyhow::Result;
use gantrain_config::Document;
use gantrain_graph::nn::MinibatchStddev;
use serde::{Deserialize, Serialize};

use crate::checks::{self, LARGEST_COUNT, LARGEST_SIDE};

const LONGEST_RUN: f64 = 1e12;

#[derive(Serialize, Deserialize)]
pub struct Data {
    pub mirror: bool,
    pub max_images: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub resolution: usize,
    pub channels: usize,
    /// 0 means no labels.
    pub classes: usize,
    pub z_dim: usize,
    pub w_dim: usize,
    pub mapping_layers: usize,
    pub channel_base: usize,
    pub channel_max: usize,
    /// 0 clamps nothing.
    pub conv_clamp: f64,
    pub discriminator: Architecture,
    pub discriminator_mapping_layers: usize,
    pub mbstd_group_size: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Resnet,
    Orig,
}

#[derive(Serialize, Deserialize)]
pub struct Loss {
    pub r1_gamma: f64,
    pub r1_interval: usize,
    pub pl_weight: f64,
    pub pl_interval: usize,
    pub pl_batch_shrink: usize,
    pub pl_decay: f64,
    pub style_mixing_prob: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Augment {
    pub mode: Mode,
    pub pipeline: Pipeline,
    /// The probability, or with ADA its first value.
    pub p: f64,
    pub target: f64,
    /// The images in which ADA could move the probability from 0 to 1.
    pub kimg: f64,
    pub interval: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Ada,
    Fixed,
    #[serde(alias = "noaug")]
    None,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pipeline {
    Blit,
    Geom,
    Color,
    Bg,
    Bgc,
}

#[derive(Serialize, Deserialize)]
pub struct Optimizer {
    pub learning_rate: f64,
    pub discriminator_rate: Option<f64>,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub ema_kimg: f64,
    /// 0 means no ramp-up.
    pub ema_rampup: f64,
    pub freeze_layers: usize,
}

pub struct Settings {
    pub data: Data,
    pub model: Model,
    pub loss: Loss,
    pub augment: Augment,
    pub optimizer: Optimizer,
    pub total_kimg: f64,
    pub batch_size: usize,
}

impl Model {
    pub fn width(&self, side: usize) -> usize {
        (self.channel_base / side).min(self.channel_max)
    }

    /// The sides of the blocks, from 4 up.
    pub fn sides(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (2..=self.resolution.ilog2()).map(|power| 1 << power)
    }

    /// How many copies of w the synthesis network takes.
    pub fn styles(&self) -> usize {
        2 * self.resolution.ilog2() as usize - 2
    }

    pub fn clamp(&self) -> Option<f64> {
        (self.conv_clamp > 0.0).then_some(self.conv_clamp)
    }

    pub fn stddev(&self) -> MinibatchStddev {
        MinibatchStddev::new(Some(self.mbstd_group_size))
    }
}

impl Settings {
    pub fn read(document: &mut Document) -> Result<Self> {
        let model = Model {
            resolution: 256,
            channels: 3,
            classes: 0,
            z_dim: 512,
            w_dim: 512,
            mapping_layers: 8,
            channel_base: 16384,
            channel_max: 512,
            conv_clamp: 256.0,
            discriminator: Architecture::Resnet,
            discriminator_mapping_layers: 8,
            mbstd_group_size: 8,
        };
        let loss = Loss {
            r1_gamma: 1.0,
            r1_interval: 16,
            pl_weight: 2.0,
            pl_interval: 4,
            pl_batch_shrink: 2,
            pl_decay: 0.01,
            style_mixing_prob: 0.9,
        };
        let augment = Augment {
            mode: Mode::Ada,
            pipeline: Pipeline::Bgc,
            p: 0.0,
            target: 0.6,
            kimg: 500.0,
            interval: 4,
        };
        let optimizer = Optimizer {
            learning_rate: 0.0025,
            discriminator_rate: None,
            beta1: 0.0,
            beta2: 0.99,
            epsilon: 1e-8,
            ema_kimg: 20.0,
            ema_rampup: 0.0,
            freeze_layers: 0,
        };
        Ok(Self {
            data: document.section("data", Data { mirror: false, max_images: None })?,
            model: document.section("model", model)?,
            loss: document.section("loss", loss)?,
            augment: document.section("augment", augment)?,
            optimizer: document.section("optimizer", optimizer)?,
            total_kimg: document.get("schedule.total_kimg", 25_000.0)?,
            batch_size: document.get("train.batch_size", 64)?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { data, model, loss, augment, optimizer, .. } = self;
        document.require(
            "model.resolution",
            model.resolution.is_power_of_two() && (8..=LARGEST_SIDE).contains(&model.resolution),
            format!("a power of two from 8 to {LARGEST_SIDE}"),
        )?;
        checks::channels(document, "model.channels", model.channels)?;
        checks::counts(
            document,
            &[
                ("model.z_dim", model.z_dim),
                ("model.w_dim", model.w_dim),
                ("model.channel_max", model.channel_max),
                ("model.mbstd_group_size", model.mbstd_group_size),
                ("loss.r1_interval", loss.r1_interval),
                ("loss.pl_interval", loss.pl_interval),
                ("loss.pl_batch_shrink", loss.pl_batch_shrink),
                ("augment.interval", augment.interval),
                ("train.batch_size", self.batch_size),
            ],
        )?;
        checks::within(document, 0..=LARGEST_COUNT, &[("model.classes", model.classes)])?;
        checks::within(document, 1..=64, &[("model.mapping_layers", model.mapping_layers)])?;
        checks::within(
            document,
            0..=64,
            &[("model.discriminator_mapping_layers", model.discriminator_mapping_layers)],
        )?;
        document.require(
            "model.channel_base",
            model.channel_base >= model.resolution,
            format!(
                "at least `model.resolution`, {}, so that every layer has a channel",
                model.resolution
            ),
        )?;
        document.require(
            "train.batch_size",
            model.stddev().accepts(self.batch_size),
            format!(
                "a multiple of `model.mbstd_group_size`, {}, or below it",
                model.mbstd_group_size
            ),
        )?;
        let does_nothing = augment.mode == Mode::Fixed && augment.p == 0.0;
        document.require("augment.p", !does_nothing, "above 0 when `augment.mode` is \"fixed\"")?;
        document.require("data.max_images", data.max_images != Some(0), "at least 1")?;
        document.require(
            "schedule.total_kimg",
            self.total_kimg > 0.0 && self.total_kimg <= LONGEST_RUN,
            format!("above 0, and at most {LONGEST_RUN:e}"),
        )?;
        checks::positive(
            document,
            &[
                ("augment.kimg", augment.kimg),
                ("optimizer.learning_rate", optimizer.learning_rate),
                ("optimizer.discriminator_rate", optimizer.discriminator_rate.unwrap_or(1.0)),
                ("optimizer.epsilon", optimizer.epsilon),
            ],
        )?;
        checks::weights(
            document,
            &[
                ("model.conv_clamp", model.conv_clamp),
                ("loss.r1_gamma", loss.r1_gamma),
                ("loss.pl_weight", loss.pl_weight),
                ("optimizer.ema_kimg", optimizer.ema_kimg),
                ("optimizer.ema_rampup", optimizer.ema_rampup),
            ],
        )?;
        for (key, value) in [
            ("loss.pl_decay", loss.pl_decay),
            ("loss.style_mixing_prob", loss.style_mixing_prob),
            ("augment.p", augment.p),
            ("augment.target", augment.target),
        ] {
            document.require(key, (0.0..=1.0).contains(&value), "from 0 to 1")?;
        }
        checks::fractions(
            document,
            &[("optimizer.beta1", optimizer.beta1), ("optimizer.beta2", optimizer.beta2)],
        )
    }
}
