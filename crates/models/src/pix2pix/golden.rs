//! A golden case in pix2pix's terms.

use anyhow::{Result, ensure};
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_host::random::RngKey;
use gantrain_recipe::Stage;

use super::Pix2pix;
use super::stage::Networks;
use crate::golden::{Case, Computed, Subject};
use crate::translation::SamplingStatistics;
use crate::translation::golden::translate;

struct Golden {
    recipe: Pix2pix,
    reals: [Tensor; 2],
    mix: Tensor,
    batch_size: usize,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&["gp_alpha"])?;
    let own = [("lambda_L1", "loss.l1_weight"), ("lambda_gp", "loss.penalty_weight")];
    let mut recipe = case.settings(|key, value| translate(&own, key, value), Pix2pix::read)?;
    recipe.loss.penalty_weight = case.option::<Option<f64>>("lambda_gp")?.unwrap_or(0.0);
    recipe.settings.sample.statistics = SamplingStatistics::Running;
    let mix: Vec<f64> = case.draw::<Option<_>>("gp_alpha")?.unwrap_or_default();
    Ok(Box::new(Golden {
        recipe,
        reals: [case.input("real_A")?, case.input("real_B")?],
        mix: Tensor::from_fn([1; 3], move |sample, _| mix[sample]),
        batch_size: case.batch_size()?,
    }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Networks::new(&self.recipe, 0).spec()
    }

    fn step(&self, step: &mut Step, _: u64) {
        Networks::new(&self.recipe, 0).losses(step, &self.reals, &self.mix, RngKey::new(0))
    }

    fn sample(&self, phase: &str) -> Result<Vec<Tensor>> {
        ensure!(phase == "eval", "there is no such phase");
        let generator = Networks::new(&self.recipe, 0).generator;
        Ok(vec![generator.translate(&self.reals[0], RngKey::new(0)).named("fake_B")])
    }

    fn translate(&self, computed: &mut Computed) {
        computed.total("D_gp", &[("penalty", 1.0)]);
        computed.total("D", &[("D_fake", 0.5), ("D_real", 0.5), ("D_gp", 1.0)]);
        computed.total("G", &[("G_GAN", 1.0), ("G_L1", 1.0)]);
        computed.add_input_gradient_norms(self.batch_size);
    }
}
