//! LoFGAN's config keys. The defaults are the reference's, for Flowers.

use crate::init::InitName;
use anyhow::Result;
use gantrain_config::Document;
use serde::{Deserialize, Serialize};

use super::generator::CELL_SIDE;
use crate::checks::{self, MOST_STEPS};

const LARGEST_RESOLUTION: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub resolution: usize,
    pub channels: usize,
    pub classes: usize,
    pub fusion_rate: f64,
    pub generator_width: usize,
    pub discriminator_width: usize,
    pub discriminator_blocks: usize,
    pub init: InitName,
}

#[derive(Serialize, Deserialize)]
pub struct Loss {
    pub generator_weight: f64,
    pub discriminator_weight: f64,
    pub class_weight: f64,
    pub reconstruction_weight: f64,
    pub penalty_weight: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Optimizer {
    pub generator_rate: f64,
    pub discriminator_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The images generated from each episode of a preview.
    pub variations: usize,
}

pub struct Settings {
    pub model: Model,
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub sample: Sample,
    pub batch_size: usize,
    pub shots: usize,
    pub steps: usize,
}

impl Settings {
    pub fn read(document: &mut Document) -> Result<Self> {
        let model = Model {
            resolution: 128,
            channels: 3,
            classes: 85,
            fusion_rate: 0.5,
            generator_width: 32,
            discriminator_width: 64,
            discriminator_blocks: 4,
            init: InitName::Kaiming,
        };
        let loss = Loss {
            generator_weight: 1.0,
            discriminator_weight: 1.0,
            class_weight: 1.0,
            reconstruction_weight: 0.5,
            penalty_weight: 10.0,
        };
        let optimizer = Optimizer {
            generator_rate: 1e-4,
            discriminator_rate: 1e-4,
            beta1: 0.9,
            beta2: 0.999,
            weight_decay: 1e-4,
        };
        Ok(Self {
            model: document.section("model", model)?,
            loss: document.section("loss", loss)?,
            optimizer: document.section("optimizer", optimizer)?,
            sample: document.section("sample", Sample { variations: 10 })?,
            batch_size: document.get("train.batch_size", 8)?,
            shots: document.get("data.shots", 3)?,
            steps: document.get("schedule.steps", 100_000)?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { model, loss, optimizer, .. } = self;
        document.require(
            "model.resolution",
            model.resolution.is_multiple_of(CELL_SIDE)
                && (CELL_SIDE..=LARGEST_RESOLUTION).contains(&model.resolution),
            format!("a multiple of {CELL_SIDE}, up to {LARGEST_RESOLUTION}"),
        )?;
        checks::channels(document, "model.channels", model.channels)?;
        checks::counts(
            document,
            &[("model.classes", model.classes), ("train.batch_size", self.batch_size)],
        )?;
        checks::within(
            document,
            1..=1024,
            &[
                ("model.generator_width", model.generator_width),
                ("model.discriminator_width", model.discriminator_width),
            ],
        )?;
        checks::within(
            document,
            0..=10,
            &[("model.discriminator_blocks", model.discriminator_blocks)],
        )?;
        checks::within(
            document,
            1..=64,
            &[("data.shots", self.shots), ("sample.variations", self.sample.variations)],
        )?;
        checks::within(document, 1..=MOST_STEPS, &[("schedule.steps", self.steps)])?;
        document.require(
            "model.fusion_rate",
            (0.0..=1.0).contains(&model.fusion_rate),
            "from 0 to 1",
        )?;
        checks::weights(
            document,
            &[
                ("loss.generator_weight", loss.generator_weight),
                ("loss.discriminator_weight", loss.discriminator_weight),
                ("loss.class_weight", loss.class_weight),
                ("loss.reconstruction_weight", loss.reconstruction_weight),
                ("loss.penalty_weight", loss.penalty_weight),
                ("optimizer.weight_decay", optimizer.weight_decay),
            ],
        )?;
        checks::positive(
            document,
            &[
                ("optimizer.generator_rate", optimizer.generator_rate),
                ("optimizer.discriminator_rate", optimizer.discriminator_rate),
            ],
        )?;
        checks::fractions(
            document,
            &[("optimizer.beta1", optimizer.beta1), ("optimizer.beta2", optimizer.beta2)],
        )
    }
}
