//! A golden case in StyleGAN2's terms.

use std::rc::Rc;

use anyhow::Result;
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_recipe::{SchedulePoint, Stage};
use serde_json::Value;

use super::augment::Transform;
use super::settings::{Mode, Settings};
use super::stage::{FakeInputs, Networks, StepInputs};
use super::{PATH_PENALTY, R1_PENALTY};
use crate::golden::{Case, Computed, Subject, renamed};
use crate::{DISCRIMINATOR, GENERATOR};

const OPTIONS: [(&str, &str); 18] = [
    ("batch_size", "train.batch_size"),
    ("img_resolution", "model.resolution"),
    ("img_channels", "model.channels"),
    ("c_dim", "model.classes"),
    ("z_dim", "model.z_dim"),
    ("w_dim", "model.w_dim"),
    ("mapping_layers", "model.mapping_layers"),
    ("channel_base", "model.channel_base"),
    ("channel_max", "model.channel_max"),
    ("conv_clamp", "model.conv_clamp"),
    ("d_architecture", "model.discriminator"),
    ("mbstd_group_size", "model.mbstd_group_size"),
    ("r1_gamma", "loss.r1_gamma"),
    ("pl_weight", "loss.pl_weight"),
    ("pl_batch_shrink", "loss.pl_batch_shrink"),
    ("pl_decay", "loss.pl_decay"),
    ("G_reg_interval", "loss.pl_interval"),
    ("D_reg_interval", "loss.r1_interval"),
];
const PL_MEAN: [&str; 2] = ["gen.pl_mean", "loss.pl_mean"];

struct Golden {
    settings: Settings,
    /// The real images, the two latents, and the path length's noise.
    inputs: [Tensor; 4],
    noise: Vec<Tensor>,
    cutoff: usize,
    /// These two have the fakes' first.
    labels: [Vec<usize>; 2],
    transforms: [Vec<Transform>; 2],
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&[
        "mixing_cutoff",
        "labels_fake",
        "labels_real",
        "augment_fake",
        "augment_real",
    ])?;
    let translate = |key: &str, value: &Value| match (key, value) {
        ("conv_clamp", Value::Null) => Some(vec!["model.conv_clamp=0".to_owned()]),
        ("augpipe", Value::Null) => Some(vec!["augment.mode=none".to_owned()]),
        ("augpipe", _) => Some(vec![format!("augment.pipeline={value}")]),
        _ => renamed(&OPTIONS, key, value),
    };
    let settings = case.settings(translate, Settings::read)?;
    let layers = settings
        .model
        .sides()
        .flat_map(|side| [0, 1].map(|layer| format!("noise.b{side}.conv{layer}")));
    Ok(Box::new(Golden {
        inputs: [
            case.input("real")?,
            case.input("z")?,
            case.input("z_mix")?,
            case.input("pl_noise")?,
        ],
        noise: layers.skip(1).map(|name| case.input(&name)).collect::<Result<_>>()?,
        cutoff: case.draw("mixing_cutoff")?,
        labels: [case.draw("labels_fake")?, case.draw("labels_real")?],
        transforms: [case.draw("augment_fake")?, case.draw("augment_real")?],
        settings,
    }))
}

impl StepInputs for Golden {
    fn real(&self) -> (Tensor, Vec<usize>) {
        (self.inputs[0].clone(), self.labels[1].clone())
    }

    fn fake(&self, _: &str) -> FakeInputs {
        let latents = [1, 2].map(|input| self.inputs[input].clone());
        FakeInputs {
            latents,
            cutoff: self.cutoff,
            labels: self.labels[0].clone(),
            noise: self.noise.clone(),
        }
    }

    fn path_noise(&self, _: [usize; 3]) -> Tensor {
        self.inputs[3].clone()
    }

    fn transforms(&self, _: &str, is_real: bool) -> Option<Rc<[Transform]>> {
        (self.settings.augment.mode != Mode::None)
            .then(|| self.transforms[usize::from(is_real)][..].into())
    }
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Networks::new(&self.settings, SchedulePoint::START).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        Networks::new(&self.settings, SchedulePoint::START).losses(step, self)
    }

    fn update_of<'p>(&self, phase: &'p str) -> &'p str {
        match phase {
            "Gmain" => GENERATOR,
            "Gpl" => PATH_PENALTY,
            "Dmain" => DISCRIMINATOR,
            "Dr1" => R1_PENALTY,
            _ => "",
        }
    }

    fn name_of<'t>(&self, tensor: &'t str) -> &'t str {
        if tensor == PL_MEAN[0] { PL_MEAN[1] } else { tensor }
    }

    fn translate(&self, computed: &mut Computed) {
        let loss = &self.settings.loss;
        computed.losses.retain(|name, _| !["real_sign", "ada_p"].contains(&name.as_str()));
        for (name, interval) in [("path_length", loss.pl_interval), ("r1", loss.r1_interval)] {
            computed.losses.entry(name.to_owned()).and_modify(|value| *value *= interval as f64);
        }
        computed.drop_prefixes();
        computed.add_input_gradient_norms(self.settings.batch_size);
        let pl_mean = computed.outputs.remove(PL_MEAN[1]);
        computed.outputs.extend(pl_mean.map(|own| (PL_MEAN[0].to_owned(), own)));
    }
}
