//! A golden case in DDPM's terms.

use anyhow::{Result, bail, ensure};
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_host::random::RngKey;
use gantrain_recipe::Stage;
use serde_json::Value;

use super::Ddpm;
use super::stage::{Denoiser, reverse};
use crate::golden::{Case, Computed, Subject, renamed};

const OPTIONS: [(&str, &str); 18] = [
    ("dim", "model.width"),
    ("dim_mults", "model.multipliers"),
    ("resnet_block_groups", "model.groups"),
    ("channels", "model.channels"),
    ("attn_heads", "model.attention_heads"),
    ("attn_dim_head", "model.attention_head_size"),
    ("batch_size", "train.batch_size"),
    ("timesteps", "diffusion.timesteps"),
    ("loss_type", "diffusion.loss"),
    ("objective", "diffusion.objective"),
    ("beta_schedule", "diffusion.schedule"),
    ("sampling_timesteps", "sample.timesteps"),
    ("ddim_sampling_eta", "sample.eta"),
    ("lr", "optimizer.learning_rate"),
    ("beta1", "optimizer.beta1"),
    ("beta2", "optimizer.beta2"),
    ("adam_eps", "optimizer.epsilon"),
    ("max_grad_norm", "optimizer.max_grad_norm"),
];

struct Golden {
    recipe: Ddpm,
    /// The images, the noise and the first state of sampling.
    inputs: [Tensor; 3],
    timesteps: Vec<usize>,
    implicit: Vec<usize>,
    ancestral: Vec<usize>,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&["t", "ddim_t", "ancestral_t"])?;
    let caps_snr = case.option::<bool>("min_snr_loss_weight")?;
    let translate = |key: &str, value: &Value| match key {
        "min_snr_gamma" if caps_snr => Some(vec![format!("diffusion.min_snr_gamma={value}")]),
        "variant" => Some(vec![format!("model.variant={value}")]),
        "height" | "width" | "min_snr_loss_weight" | "min_snr_gamma" => Some(Vec::new()),
        _ => renamed(&OPTIONS, key, value),
    };
    let recipe = case.settings(translate, Ddpm::read)?;
    let inputs = [case.input("image")?, case.input("noise")?, case.input("x_T")?];
    Ok(Box::new(Golden {
        recipe,
        inputs,
        timesteps: case.draw("t")?,
        implicit: case.draw("ddim_t")?,
        ancestral: case.draw("ancestral_t")?,
    }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Denoiser::new(&self.recipe, 0).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        let [images, noise, _] = &self.inputs;
        let images = images * 2.0 - 1.0;
        Denoiser::new(&self.recipe, 0).losses(
            step,
            &images,
            noise,
            self.timesteps.clone(),
            RngKey::new(0),
        )
    }

    fn sample(&self, phase: &str) -> Result<Vec<Tensor>> {
        let Ddpm { settings, schedule } = &self.recipe;
        let [_, noise, start] = &self.inputs;
        let unet = Denoiser::new(&self.recipe, 0).unet;
        match phase {
            "schedule" => Ok(Vec::new()),
            "ddim" => {
                let steps =
                    schedule.way_back(settings.sample.timesteps.unwrap_or(1), settings.sample.eta);
                let timesteps = steps.iter().map(|step| &step.timestep);
                ensure!(timesteps.eq(&self.implicit), "DDIM takes other timesteps");
                let last = (1..).zip(steps).fold(start.clone(), |x, (taken, step)| {
                    reverse(&unet, &x, step, noise).named(format!("state_{taken}").leak())
                });
                Ok(vec![((last + 1.0) * 0.5).named("sample")])
            }
            "ancestral" => Ok(Vec::from_iter(self.ancestral.iter().map(|&t| {
                let next = reverse(&unet, start, schedule.ancestral(t), noise);
                next.named(format!("step_from_{t}").leak())
            }))),
            _ => bail!("there is no such phase"),
        }
    }

    fn translate(&self, Computed { outputs, .. }: &mut Computed) {
        let process = &self.recipe.schedule;
        let table =
            |entry: &dyn Fn(usize) -> f64| Vec::from_iter((0..process.betas.len()).map(entry));
        let tables = [
            ("betas", process.betas.clone()),
            ("alphas_cumprod", process.kept.clone()),
            ("posterior_variance", table(&|t| process.ancestral(t).noise.powi(2))),
            ("loss_weight", table(&|t| process.loss_weight(t))),
        ];
        outputs.extend(tables.map(|(name, values)| (name.to_owned(), values)));
    }
}
