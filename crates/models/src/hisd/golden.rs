//! A golden case in HiSD's terms.

use anyhow::{Context, Result};
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_recipe::Stage;
use serde_json::Value;

use super::settings::{Attribute, Settings, Tag};
use super::stage::{Networks, StepInputs};
use crate::golden::{Case, Computed, Subject, renamed};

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
    inputs: StepInputs,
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
    let tag: usize = case.draw("tag")?;
    let count = settings.data.tags[tag].conditions;
    let conditions: Vec<Vec<f64>> = case.draw("conditions")?;
    let conditions = Tensor::from_fn([count, 1, 1], move |sample, index| conditions[sample][index]);
    let inputs = StepInputs {
        x: case.input("images")?,
        conditions: (count > 0).then_some(conditions),
        noise: case.input("z")?,
        tag,
        source: case.draw("source_attribute")?,
        target: case.draw("target_attribute")?,
    };
    Ok(Box::new(Golden { settings, inputs }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Networks::new(&self.settings).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        Networks::new(&self.settings).losses(step, &self.inputs)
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
