//! The config keys that both recipes have. The defaults are the reference's.

use anyhow::Result;
use gantrain_config::Document;
use gantrain_data::{BatchRequest, Resize, ResizeTo, Sampler, Shape};
use gantrain_graph::Adam;
use gantrain_graph::nn::GanLoss;
use serde::{Deserialize, Serialize};

use super::Architecture;
use super::schedule::{Policy, Schedule};
use crate::checks::{self, LARGEST_SIDE};

const MOST_EPOCHS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GanMode {
    Vanilla,
    Lsgan,
    Wgangp,
}

impl From<GanMode> for GanLoss {
    fn from(mode: GanMode) -> Self {
        match mode {
            GanMode::Vanilla => Self::Vanilla,
            GanMode::Lsgan => Self::LeastSquares,
            GanMode::Wgangp => Self::Wasserstein,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NormKind {
    Batch,
    Instance,
    None,
}

/// The statistics that batch norm uses in sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplingStatistics {
    Running,
    OfEachImage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiscriminatorKind {
    Basic,
    NLayers,
    Pixel,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InitType {
    Normal,
    Xavier,
    Kaiming,
    Orthogonal,
}

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub generator: Architecture,
    pub discriminator: DiscriminatorKind,
    pub discriminator_layers: usize,
    pub ngf: usize,
    pub ndf: usize,
    pub input_channels: usize,
    pub output_channels: usize,
    pub norm: NormKind,
    pub dropout: bool,
    pub init: InitType,
    pub init_gain: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Preprocess {
    ResizeAndCrop,
    Crop,
    ScaleWidth,
    ScaleWidthAndCrop,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Direction {
    AtoB,
    BtoA,
}

#[derive(Serialize, Deserialize)]
struct Data {
    direction: Direction,
    preprocess: Preprocess,
    load_size: usize,
    crop_size: usize,
    mirror: bool,
    shuffle: bool,
    max_images: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Optimizer {
    learning_rate: f64,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub statistics: SamplingStatistics,
}

pub struct Settings {
    pub model: Model,
    pub sample: Sample,
    data: Data,
    optimizer: Optimizer,
    schedule: Schedule,
    batch_size: usize,
}

impl Settings {
    /// The arguments are the defaults in which the recipes differ.
    pub fn read(
        document: &mut Document,
        generator: Architecture,
        norm: NormKind,
        dropout: bool,
    ) -> Result<Self> {
        let model = Model {
            generator,
            discriminator: DiscriminatorKind::Basic,
            discriminator_layers: 3,
            ngf: 64,
            ndf: 64,
            input_channels: 3,
            output_channels: 3,
            norm,
            dropout,
            init: InitType::Normal,
            init_gain: 0.02,
        };
        let data = Data {
            direction: Direction::AtoB,
            preprocess: Preprocess::ResizeAndCrop,
            load_size: 286,
            crop_size: 256,
            mirror: true,
            shuffle: true,
            max_images: None,
        };
        Ok(Self {
            model: document.section("model", model)?,
            data: document.section("data", data)?,
            optimizer: document.section(
                "optimizer",
                Optimizer { learning_rate: 2e-4, beta1: 0.5, beta2: 0.999, epsilon: 1e-8 },
            )?,
            schedule: document.section(
                "schedule",
                Schedule {
                    policy: Policy::Linear,
                    epochs: 100,
                    decay_epochs: 100,
                    step_epochs: 50,
                },
            )?,
            sample: document
                .section("sample", Sample { statistics: SamplingStatistics::OfEachImage })?,
            batch_size: document.get("train.batch_size", 1)?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { model, data, optimizer, schedule, .. } = self;
        checks::counts(document, &[("train.batch_size", self.batch_size)])?;
        checks::within(document, 1..=4096, &[("model.ngf", model.ngf), ("model.ndf", model.ndf)])?;
        checks::within(
            document,
            1..=10,
            &[("model.discriminator_layers", model.discriminator_layers)],
        )?;
        document.require(
            "model.discriminator_layers",
            model.discriminator == DiscriminatorKind::NLayers || model.discriminator_layers == 3,
            "3, unless `model.discriminator` is \"n_layers\"",
        )?;
        checks::channels(document, "model.input_channels", model.input_channels)?;
        checks::channels(document, "model.output_channels", model.output_channels)?;
        checks::within(
            document,
            1..=LARGEST_SIDE,
            &[("data.load_size", data.load_size), ("data.crop_size", data.crop_size)],
        )?;
        document.require(
            "data.load_size",
            data.load_size >= data.crop_size
                || !matches!(
                    data.preprocess,
                    Preprocess::ResizeAndCrop | Preprocess::ScaleWidthAndCrop
                ),
            format!("at least `data.crop_size` ({})", data.crop_size),
        )?;
        document.require("data.max_images", data.max_images != Some(0), "at least 1")?;
        checks::positive(
            document,
            &[
                ("model.init_gain", model.init_gain),
                ("optimizer.learning_rate", optimizer.learning_rate),
                ("optimizer.epsilon", optimizer.epsilon),
            ],
        )?;
        checks::fractions(
            document,
            &[("optimizer.beta1", optimizer.beta1), ("optimizer.beta2", optimizer.beta2)],
        )?;
        // A cosine's period is the epochs before the decay.
        let needs_one = schedule.decay_epochs == 0 || matches!(schedule.policy, Policy::Cosine);
        let epochs = usize::from(needs_one)..=MOST_EPOCHS;
        checks::within(document, epochs, &[("schedule.epochs", schedule.epochs)])?;
        checks::within(
            document,
            1..=MOST_EPOCHS,
            &[("schedule.step_epochs", schedule.step_epochs)],
        )?;
        checks::within(
            document,
            0..=MOST_EPOCHS,
            &[("schedule.decay_epochs", schedule.decay_epochs)],
        )
    }

    /// The channels of domain A, and of B.
    pub fn channels(&self) -> [usize; 2] {
        [self.model.input_channels, self.model.output_channels]
    }

    /// Whether B comes first, and the most images to take from a folder.
    pub fn selection(&self) -> (bool, Option<usize>) {
        (self.data.direction == Direction::BtoA, self.data.max_images)
    }

    pub fn total_images(&self, epoch: u64) -> u64 {
        (self.schedule.epochs + self.schedule.decay_epochs) as u64 * epoch
    }

    pub fn adam(&self, finished_epochs: u64) -> Adam {
        let Optimizer { learning_rate, beta1, beta2, epsilon } = self.optimizer;
        Adam::new(self.schedule.rate(learning_rate, finished_epochs), beta1, beta2).eps(epsilon)
    }

    pub fn stage_name(&self) -> String {
        match self.data.preprocess {
            Preprocess::None => "full-size".to_owned(),
            Preprocess::ScaleWidth => format!("{}-wide", self.data.load_size),
            _ => format!("{0}x{0}", self.data.crop_size),
        }
    }

    pub fn request(&self) -> BatchRequest {
        let Data { load_size, crop_size, mirror, shuffle, .. } = self.data;
        let by_width = ResizeTo::Width { width: load_size, least_height: crop_size };
        let (resize, size) = match self.data.preprocess {
            Preprocess::ResizeAndCrop => {
                (Resize::Crop(ResizeTo::Fixed([load_size; 2])), [crop_size; 2])
            }
            Preprocess::Crop => (Resize::Crop(ResizeTo::Original), [crop_size; 2]),
            Preprocess::ScaleWidthAndCrop => (Resize::Crop(by_width), [crop_size; 2]),
            Preprocess::ScaleWidth => (Resize::Whole(by_width), [crop_size, load_size]),
            Preprocess::None => (Resize::Whole(ResizeTo::MultipleOfFour), [crop_size; 2]),
        };
        let shape = Shape { channels: self.model.input_channels, size, resize };
        let request =
            BatchRequest::new(self.batch_size, shape, Sampler::KeepingLast { shuffled: shuffle });
        BatchRequest { second_channels: Some(self.model.output_channels), mirror, ..request }
    }
}
