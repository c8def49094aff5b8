//! A golden case in HiSD's terms.

use anyhow::{Context, Result, bail};
use gantrain_engine::{Attempt, ModelSpec, RunMode};
use serde_json::Value;

use super::discriminator::DIS;
use super::losses::{Draws, Networks};
use super::settings::{Attribute, Settings, Tag};
use crate::golden::{Case, Computed, Input, Subject, renamed};
use crate::{Planes, Stage};

const OPTIONS: [(&str, &str); 14] = [
    ("batch_size", "train.batch_size"),
    ("input_dim", "model.channels"),
    ("style_dim", "model.style_size"),
    ("noise_dim", "model.noise_size"),
    ("adv_w", "loss.adversarial_weight"),
    ("sty_w", "loss.style_weight"),
    ("rec_w", "loss.reconstruction_weight"),
    ("discriminators.channels", "model.discriminator"),
    ("extractors.channels", "model.extractor"),
    ("encoder.channels", "model.encoder"),
    ("translators.channels", "model.translator"),
    ("decoder.channels", "model.decoder"),
    ("mappers.pre_channels", "model.mapper_shared"),
    ("mappers.post_channels", "model.mapper_own"),
];

struct Golden {
    settings: Settings,
    images: Input,
    noise: Input,
    conditions: Vec<Vec<f64>>,
    /// The tag, and the source and target attributes.
    choices: [usize; 3],
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&["tag", "source_attribute", "target_attribute", "conditions"])?;
    let mut settings = case.settings(
        |key, value| {
            if ["image_size", "tags"].contains(&key) {
                Some(Vec::new())
            } else {
                renamed(&OPTIONS, key, value)
            }
        },
        Settings::read,
    )?;
    let tag = |tag: &Value| {
        let attributes = tag["attributes"]
            .as_array()?
            .iter()
            .map(|_| Attribute { name: String::new(), images: String::new() })
            .collect();
        Some(Tag {
            name: String::new(),
            conditions: tag["tag_irrelevant_conditions_dim"].as_u64()? as usize,
            attributes,
        })
    };
    settings.data.tags = case
        .option::<Vec<Value>>("tags")?
        .iter()
        .map(tag)
        .collect::<Option<_>>()
        .context("a tag is incomplete")?;
    let choices =
        [case.draw("tag")?, case.draw("source_attribute")?, case.draw("target_attribute")?];
    Ok(Box::new(Golden {
        settings,
        images: case.input("images")?,
        noise: case.input("z")?,
        conditions: case.draw("conditions")?,
        choices,
    }))
}

impl Subject for Golden {
    fn layout(&self) -> ModelSpec {
        Networks::new(&self.settings).layout()
    }

    fn role(&self, _: &str) -> RunMode {
        RunMode::Training { network: DIS }
    }

    fn run(&self, phase: &str, attempt: &mut Attempt, _: Option<u64>) -> Result<()> {
        let (networks, [tag, source, target]) = (Networks::new(&self.settings), self.choices);
        let images = Planes { dims: self.images.dims(), values: &self.images.elements() };
        let draws = Draws {
            images,
            conditions: &|sample, index| self.conditions[sample][index],
            noise: &self.noise.elements(),
            tag,
            source,
            target,
        };
        Ok(match phase {
            "generator" => networks.update_generator(attempt, draws),
            "discriminator" => networks
                .carry_cycle(attempt, draws, false)
                .and_then(|()| networks.update_discriminator(attempt, draws)),
            "penalty" => networks.penalise(attempt, draws),
            _ => bail!("there is no such phase"),
        }?)
    }

    fn translate(&self, computed: &mut Computed) {
        let loss = &self.settings.loss;
        computed.drop_prefixes();
        computed.total(
            "total",
            &[
                ("adv", loss.adversarial_weight),
                ("sty", loss.style_weight),
                ("rec", loss.reconstruction_weight),
            ],
        );
        if let Some(mut first) = computed.outputs.remove("input_grad") {
            let second = first.split_off(first.len() / 2);
            computed
                .outputs
                .extend([("input_grad_0".to_owned(), first), ("input_grad_1".to_owned(), second)]);
        }
    }
}
