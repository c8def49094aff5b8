//! A golden case in DDPM's terms.

use anyhow::{Result, bail, ensure};
use gantrain_engine::{Attempt, ModelSpec, RunMode, SAMPLE};
use gantrain_host::random::RngKey;
use serde_json::Value;

use super::stage::{Denoiser, Draws};
use super::{DENOISER, Ddpm};
use crate::golden::{Case, Computed, Input, Subject, renamed};
use crate::{Planes, Stage};

const OPTIONS: [(&str, &str); 17] = [
    ("dim", "model.width"),
    ("dim_mults", "model.multipliers"),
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
    inputs: [Input; 3],
    timesteps: Vec<usize>,
    implicit: Vec<usize>,
    ancestral: Vec<usize>,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&["t", "ddim_t", "ancestral_t"])?;
    let caps_snr = case.option::<bool>("min_snr_loss_weight")?;
    let translate = |key: &str, value: &Value| match key {
        "min_snr_gamma" if caps_snr => Some(vec![format!("diffusion.min_snr_gamma={value}")]),
        "height" | "width" | "min_snr_loss_weight" | "min_snr_gamma" => Some(Vec::new()),
        _ => renamed(&OPTIONS, key, value),
    };
    let (recipe, inputs) = (
        case.settings(translate, Ddpm::read)?,
        [case.input("image")?, case.input("noise")?, case.input("x_T")?],
    );
    Ok(Box::new(Golden {
        recipe,
        inputs,
        timesteps: case.draw("t")?,
        implicit: case.draw("ddim_t")?,
        ancestral: case.draw("ancestral_t")?,
    }))
}

impl Subject for Golden {
    fn layout(&self) -> ModelSpec {
        Denoiser::new(&self.recipe, 0).layout()
    }

    fn role(&self, _: &str) -> RunMode {
        RunMode::Sampling
    }

    fn run(&self, phase: &str, attempt: &mut Attempt, _: Option<u64>) -> Result<()> {
        let (Ddpm { settings, process }, denoiser) = (&self.recipe, Denoiser::new(&self.recipe, 0));
        let (dims, [images, noise, start]) =
            (self.inputs[0].dims(), self.inputs.each_ref().map(Input::elements));
        let steps = match phase {
            DENOISER => {
                let images =
                    Planes { dims, values: &|sample, index| 2.0 * images(sample, index) - 1.0 };
                return Ok(denoiser.losses(
                    attempt,
                    Draws {
                        images,
                        noise: &noise,
                        timestep: &|sample| self.timesteps[sample],
                        dropout: RngKey::new(0),
                    },
                )?);
            }
            "schedule" => return Ok(()),
            "ddim" => process.way_back(settings.sample.timesteps.unwrap_or(1), settings.sample.eta),
            "ancestral" => self.ancestral.iter().map(|&t| process.ancestral(t)).collect(),
            _ => bail!("there is no such phase"),
        };
        ensure!(
            phase != "ddim" || steps.iter().map(|step| &step.timestep).eq(&self.implicit),
            "DDIM takes other timesteps"
        );
        Ok(attempt.pass(SAMPLE, |pass| {
            pass.each_chunk(true, |pass| {
                let mut state = pass.input(dims, &start)?;
                for (taken, &step) in (1..).zip(&steps) {
                    let next = denoiser.reverse(pass, state.clone(), step, &noise)?;
                    let name = if phase == "ddim" {
                        format!("state_{taken}")
                    } else {
                        format!("step_from_{}", step.timestep)
                    };
                    pass.observe(name.leak(), &next);
                    state = if phase == "ddim" { next } else { state };
                }
                pass.observe("sample", &state);
                Ok(())
            })
        })?)
    }

    fn translate(&self, Computed { outputs, losses, .. }: &mut Computed) {
        // What the network shows of itself comes in another order when sampling is split.
        if losses.is_empty() {
            outputs.retain(|name, _| name.starts_with("st") || name == "sample");
        }
        outputs
            .get_mut("sample")
            .into_iter()
            .flatten()
            .for_each(|value| *value = (*value + 1.0) / 2.0);
        let process = &self.recipe.process;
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
