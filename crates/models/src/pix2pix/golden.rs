//! A golden case in pix2pix's terms.

use anyhow::{Result, bail};
use gantrain_engine::nn::SamplingStatistics;
use gantrain_engine::{Attempt, ModelSpec, RunMode, SAMPLE};
use gantrain_host::random::RngKey;

use super::Pix2pix;
use super::stage::{Draws, Networks};
use crate::golden::{Case, Computed, Input, Subject};
use crate::translation::golden::translate;
use crate::{Planes, Stage};

struct Golden {
    recipe: Pix2pix,
    inputs: [Input; 2],
    mix: Vec<f64>,
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&["gp_alpha"])?;
    let own = [("lambda_L1", "loss.l1_weight"), ("lambda_gp", "loss.penalty_weight")];
    let mut recipe = case.settings(|key, value| translate(&own, key, value), Pix2pix::read)?;
    recipe.loss.penalty_weight = case.option::<Option<f64>>("lambda_gp")?.unwrap_or(0.0);
    recipe.settings.sample.statistics = SamplingStatistics::Running;
    Ok(Box::new(Golden {
        recipe,
        inputs: [case.input("real_A")?, case.input("real_B")?],
        mix: case.draw::<Option<_>>("gp_alpha")?.unwrap_or_default(),
    }))
}

impl Subject for Golden {
    fn layout(&self) -> ModelSpec {
        Networks::new(&self.recipe, 0).layout()
    }

    fn role(&self, phase: &str) -> RunMode {
        if phase == "eval" { RunMode::Sampling } else { RunMode::Training { network: "D." } }
    }

    fn run(&self, phase: &str, attempt: &mut Attempt, _: Option<u64>) -> Result<()> {
        let (networks, values) =
            (Networks::new(&self.recipe, 0), self.inputs.each_ref().map(Input::elements));
        let [condition, target] =
            [0, 1].map(|side| Planes { dims: self.inputs[side].dims(), values: &values[side] });
        let draws =
            Draws { condition, target, dropout: RngKey::new(0), mix: &|sample| self.mix[sample] };
        Ok(match phase {
            "discriminator" => networks.update_discriminator(attempt, draws),
            "generator" => networks.update_generator(attempt, draws),
            "penalty" => networks
                .fakes(attempt, draws)
                .and_then(|fake| networks.penalise(attempt, draws, fake)),
            "eval" => attempt.pass(SAMPLE, |pass| networks.translate(pass, draws).map(drop)),
            _ => bail!("there is no such phase"),
        }?)
    }

    fn translate(&self, computed: &mut Computed) {
        computed.total("D_gp", &[("penalty", 1.0)]);
        computed.total("D", &[("D_fake", 0.5), ("D_real", 0.5), ("D_gp", 1.0)]);
        computed.total("G", &[("G_GAN", 1.0), ("G_L1", 1.0)]);
        let mixed = computed.outputs.remove("d_mixed");
        computed.outputs.extend(mixed.map(|scores| ("pred_mixed".to_owned(), scores)));
        computed.add_input_gradient_norms(self.inputs[0].shape[0]);
    }
}
