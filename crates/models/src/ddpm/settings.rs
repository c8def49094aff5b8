//! DDPM's config keys. The defaults are those of the reference's version 2.3.1.

use anyhow::Result;
use gantrain_config::Document;
use serde::{Deserialize, Serialize};

use crate::checks::{self, LARGEST_SIDE, MOST_STEPS};

const MOST_TIMESTEPS: usize = 100_000;

/// With fewer timesteps, the linear schedule's last β would reach 1.
pub fn fewest_timesteps(schedule: Schedule) -> usize {
    if schedule == Schedule::Linear { 21 } else { 2 }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variant {
    RmsNorm,
    /// The 2022 network: group norm, standardised weights, and no learned keys in attention.
    GroupNorm,
}

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub resolution: usize,
    pub channels: usize,
    pub width: usize,
    pub multipliers: Vec<usize>,
    pub attention_heads: usize,
    pub attention_head_size: usize,
    pub dropout: f64,
    pub variant: Variant,
    pub groups: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Linear,
    Cosine,
    Sigmoid,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Objective {
    #[serde(rename = "pred_noise")]
    Noise,
    #[serde(rename = "pred_x0")]
    Image,
    #[serde(rename = "pred_v")]
    Velocity,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    L1,
    L2,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Diffusion {
    pub timesteps: usize,
    pub schedule: Schedule,
    pub objective: Objective,
    pub loss: Loss,
    pub min_snr_gamma: Option<f64>,
    pub offset_noise: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Optimizer {
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub max_grad_norm: f64,
    pub ema_decay: f64,
    pub ema_every: usize,
    /// The steps that the initial weights' EMA has behind it, which count towards its warm-up.
    pub ema_steps: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The timesteps of sampling. Fewer than the process has means DDIM.
    pub timesteps: Option<usize>,
    pub eta: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Data {
    pub mirror: bool,
    /// Takes the central square, instead of stretching.
    pub crop: bool,
}

pub struct Settings {
    pub model: Model,
    pub diffusion: Diffusion,
    pub optimizer: Optimizer,
    pub sample: Sample,
    pub data: Data,
    pub batch_size: usize,
    pub steps: usize,
}

impl Settings {
    pub fn read(document: &mut Document) -> Result<Self> {
        let model = Model {
            resolution: 128,
            channels: 3,
            width: 64,
            multipliers: vec![1, 2, 4, 8],
            attention_heads: 4,
            attention_head_size: 32,
            dropout: 0.0,
            variant: Variant::RmsNorm,
            groups: 8,
        };
        let diffusion = Diffusion {
            timesteps: 1000,
            schedule: Schedule::Sigmoid,
            objective: Objective::Velocity,
            loss: Loss::L2,
            min_snr_gamma: None,
            offset_noise: 0.0,
        };
        let diffusion = document.section("diffusion", diffusion)?;
        // The process's tables are built before the rest is validated.
        checks::within(
            document,
            fewest_timesteps(diffusion.schedule)..=MOST_TIMESTEPS,
            &[("diffusion.timesteps", diffusion.timesteps)],
        )?;
        let optimizer = Optimizer {
            learning_rate: 1e-4,
            beta1: 0.9,
            beta2: 0.99,
            epsilon: 1e-8,
            max_grad_norm: 1.0,
            ema_decay: 0.995,
            ema_every: 10,
            ema_steps: 0,
        };
        Ok(Self {
            model: document.section("model", model)?,
            diffusion,
            optimizer: document.section("optimizer", optimizer)?,
            sample: document.section(
                "sample",
                Sample { timesteps: document.has_synthetic_data().then_some(2), eta: 0.0 },
            )?,
            data: document.section("data", Data { mirror: true, crop: false })?,
            batch_size: document.get("train.batch_size", 16)?,
            steps: document.get("schedule.steps", 100_000)?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { model, diffusion, optimizer, sample, .. } = self;
        document.require(
            "model.multipliers",
            (1..=8).contains(&model.multipliers.len())
                && model.multipliers.iter().all(|times| (1..=64).contains(times)),
            "a list of one to eight numbers, each from 1 to 64",
        )?;
        let grain = 1 << (model.multipliers.len() - 1);
        document.require(
            "model.resolution",
            model.resolution.is_multiple_of(grain)
                && (1..=LARGEST_SIDE).contains(&model.resolution),
            format!(
                "a multiple of {grain}, which the levels halve it by, and at most {LARGEST_SIDE}"
            ),
        )?;
        checks::channels(document, "model.channels", model.channels)?;
        document.require(
            "model.width",
            model.width.is_multiple_of(2) && (4..=4096).contains(&model.width),
            "an even number from 4 to 4096",
        )?;
        document.require(
            "model.groups",
            model.variant == Variant::RmsNorm || model.width.is_multiple_of(model.groups),
            "a divisor of `model.width`",
        )?;
        checks::within(
            document,
            1..=1024,
            &[
                ("model.attention_heads", model.attention_heads),
                ("model.attention_head_size", model.attention_head_size),
            ],
        )?;
        checks::counts(
            document,
            &[("train.batch_size", self.batch_size), ("optimizer.ema_every", optimizer.ema_every)],
        )?;
        checks::within(document, 1..=MOST_STEPS, &[("schedule.steps", self.steps)])?;
        checks::within(
            document,
            1..=diffusion.timesteps,
            &[("sample.timesteps", sample.timesteps.unwrap_or(1))],
        )?;
        document.require("sample.eta", (0.0..=1.0).contains(&sample.eta), "from 0 to 1")?;
        checks::positive(
            document,
            &[
                ("optimizer.learning_rate", optimizer.learning_rate),
                ("optimizer.epsilon", optimizer.epsilon),
                ("diffusion.min_snr_gamma", diffusion.min_snr_gamma.unwrap_or(1.0)),
            ],
        )?;
        checks::weights(
            document,
            &[
                ("optimizer.max_grad_norm", optimizer.max_grad_norm),
                ("diffusion.offset_noise", diffusion.offset_noise),
            ],
        )?;
        checks::fractions(
            document,
            &[
                ("model.dropout", model.dropout),
                ("optimizer.beta1", optimizer.beta1),
                ("optimizer.beta2", optimizer.beta2),
                ("optimizer.ema_decay", optimizer.ema_decay),
            ],
        )
    }
}
