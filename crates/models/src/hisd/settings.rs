//! HiSD's config keys. The defaults are the reference's, for CelebA-HQ at 128 px.

use crate::init::InitName;
use anyhow::Result;
use gantrain_config::Document;
use serde::{Deserialize, Serialize};

use crate::checks::{self, LARGEST_SIDE, MOST_STEPS};

const MOST_WIDTHS: usize = 32;
const WIDEST: usize = 1 << 14;
const MOST_TAGS: usize = 256;

#[derive(Serialize, Deserialize)]
pub struct Model {
    pub channels: usize,
    pub style_size: usize,
    pub noise_size: usize,
    pub encoder: Vec<usize>,
    pub decoder: Vec<usize>,
    pub translator: Vec<usize>,
    pub extractor: Vec<usize>,
    pub discriminator: Vec<usize>,
    pub mapper_shared: Vec<usize>,
    pub mapper_own: Vec<usize>,
    pub init: InitName,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attribute {
    pub name: String,
    pub images: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tag {
    pub name: String,
    /// The numbers after each path in its lists, which the discriminator is told.
    #[serde(default)]
    pub conditions: usize,
    pub attributes: Vec<Attribute>,
}

#[derive(Serialize, Deserialize)]
pub struct Data {
    pub tags: Vec<Tag>,
    pub load_size: usize,
    pub crop_height: usize,
    pub crop_width: usize,
    pub mirror: bool,
    pub colour_jitter: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Loss {
    pub adversarial_weight: f64,
    pub style_weight: f64,
    pub reconstruction_weight: f64,
    pub penalty_weight: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Optimizer {
    pub generator_rate: f64,
    pub mapper_rate: f64,
    pub discriminator_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
    pub max_grad_norm: f64,
    pub ema_decay: f64,
}

pub struct Settings {
    pub model: Model,
    pub data: Data,
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub batch_size: usize,
    pub steps: usize,
}

impl Settings {
    pub fn read(document: &mut Document) -> Result<Self> {
        let deep = vec![64, 128, 256, 512, 1024, 2048];
        let model = Model {
            channels: 3,
            style_size: 256,
            noise_size: 32,
            encoder: vec![64, 128, 256],
            decoder: vec![256, 128, 64],
            translator: vec![64; 8],
            extractor: deep.clone(),
            discriminator: deep,
            mapper_shared: vec![256; 3],
            mapper_own: vec![256; 3],
            init: InitName::Kaiming,
        };
        let data = Data {
            tags: Vec::new(),
            load_size: 128,
            crop_height: 128,
            crop_width: 128,
            mirror: true,
            colour_jitter: 0.1,
        };
        let optimizer = Optimizer {
            generator_rate: 1e-4,
            mapper_rate: 1e-6,
            discriminator_rate: 1e-4,
            beta1: 0.0,
            beta2: 0.99,
            weight_decay: 0.0,
            max_grad_norm: 100.0,
            ema_decay: 0.99,
        };
        Ok(Self {
            model: document.section("model", model)?,
            data: document.section("data", data)?,
            loss: document.section(
                "loss",
                Loss {
                    adversarial_weight: 1.0,
                    style_weight: 1.0,
                    reconstruction_weight: 1.0,
                    penalty_weight: 1.0,
                },
            )?,
            optimizer: document.section("optimizer", optimizer)?,
            batch_size: document.get("train.batch_size", 8)?,
            steps: document.get("schedule.steps", 200_000)?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { data, loss, optimizer, .. } = self;
        self.validate_networks(document)?;
        let is_sound = |tag: &Tag| {
            (2..=MOST_TAGS).contains(&tag.attributes.len()) && tag.conditions <= MOST_TAGS
        };
        document.require(
            "data.tags",
            (1..=MOST_TAGS).contains(&data.tags.len()) && data.tags.iter().all(is_sound),
            format!("from 1 to {MOST_TAGS} tables headed [[data.tags]], each with 2 to {MOST_TAGS} attributes and at most as many conditions"),
        )?;
        document.require(
            "data.colour_jitter",
            (0.0..=0.5).contains(&data.colour_jitter),
            "from 0 to 0.5",
        )?;
        checks::counts(document, &[("train.batch_size", self.batch_size)])?;
        checks::within(document, 1..=MOST_STEPS, &[("schedule.steps", self.steps)])?;
        checks::positive(
            document,
            &[
                ("optimizer.generator_rate", optimizer.generator_rate),
                ("optimizer.mapper_rate", optimizer.mapper_rate),
                ("optimizer.discriminator_rate", optimizer.discriminator_rate),
            ],
        )?;
        checks::fractions(
            document,
            &[
                ("optimizer.beta1", optimizer.beta1),
                ("optimizer.beta2", optimizer.beta2),
                ("optimizer.ema_decay", optimizer.ema_decay),
            ],
        )?;
        checks::weights(
            document,
            &[
                ("loss.adversarial_weight", loss.adversarial_weight),
                ("loss.style_weight", loss.style_weight),
                ("loss.reconstruction_weight", loss.reconstruction_weight),
                ("loss.penalty_weight", loss.penalty_weight),
                ("optimizer.weight_decay", optimizer.weight_decay),
                ("optimizer.max_grad_norm", optimizer.max_grad_norm),
            ],
        )
    }

    fn validate_networks(&self, document: &Document) -> Result<()> {
        let Self { model, data, .. } = self;
        checks::channels(document, "model.channels", model.channels)?;
        checks::within(
            document,
            1..=WIDEST,
            &[("model.style_size", model.style_size), ("model.noise_size", model.noise_size)],
        )?;
        for (key, widths, fewest) in [
            ("model.encoder", &model.encoder, 1),
            ("model.decoder", &model.decoder, 1),
            ("model.translator", &model.translator, 2),
            ("model.extractor", &model.extractor, 1),
            ("model.discriminator", &model.discriminator, 1),
            ("model.mapper_shared", &model.mapper_shared, 1),
            ("model.mapper_own", &model.mapper_own, 1),
        ] {
            let is_sound = (fewest..=MOST_WIDTHS).contains(&widths.len())
                && widths.iter().all(|width| (1..=WIDEST).contains(width));
            document.require(
                key,
                is_sound,
                format!("a list of {fewest} to {MOST_WIDTHS} widths, each from 1 to {WIDEST}"),
            )?;
        }
        document.require(
            "model.decoder",
            model.decoder.len() == model.encoder.len()
                && model.decoder.first() == model.encoder.last(),
            "as long as `model.encoder`, and start with its last width",
        )?;
        document.require(
            "model.mapper_own",
            model.mapper_own.first() == model.mapper_shared.last(),
            "a list that starts with the last width of `model.mapper_shared`",
        )?;
        let grain = 1usize
            << (model.encoder.len().max(model.extractor.len()).max(model.discriminator.len()) - 1);
        checks::within(
            document,
            1..=LARGEST_SIDE,
            &[
                ("data.load_size", data.load_size),
                ("data.crop_height", data.crop_height),
                ("data.crop_width", data.crop_width),
            ],
        )?;
        [("data.crop_height", data.crop_height), ("data.crop_width", data.crop_width)]
            .into_iter()
            .try_for_each(|(key, side)| {
                document.require(
                    key,
                    side.is_multiple_of(grain),
                    format!("a multiple of {grain}, which the deepest network halves it by"),
                )
            })
    }
}
