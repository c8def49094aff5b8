//! A golden case in CycleGAN's terms.

use anyhow::{Result, bail};
use gantrain_engine::{Attempt, ModelSpec, RunMode};
use gantrain_host::random::RngKey;

use super::CycleGan;
use super::stage::Networks;
use crate::golden::{Case, Computed, Input, Subject};
use crate::translation::golden::translate;
use crate::{DISCRIMINATOR, GENERATOR, Planes, Stage};

struct Golden {
    recipe: CycleGan,
    inputs: [Input; 2],
}

pub fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    case.allow_draws(&[])?;
    let own = [
        ("lambda_A", "loss.cycle_weight_a"),
        ("lambda_B", "loss.cycle_weight_b"),
        ("lambda_identity", "loss.identity_share"),
        ("pool_size", "loss.pool_size"),
    ];
    // The crop only sizes the pools' empty slots.
    let translate = |key: &str, value: &_| {
        if key == "height" {
            Some(vec![format!("data.crop_size={value}")])
        } else {
            translate(&own, key, value)
        }
    };
    Ok(Box::new(Golden {
        recipe: case.settings(translate, CycleGan::read)?,
        inputs: [case.input("real_A")?, case.input("real_B")?],
    }))
}

impl Subject for Golden {
    fn layout(&self) -> ModelSpec {
        Networks::new(&self.recipe, 0).layout()
    }

    fn role(&self, _: &str) -> RunMode {
        RunMode::Sampling
    }

    fn run(&self, phase: &str, attempt: &mut Attempt, iteration: Option<u64>) -> Result<()> {
        let (networks, values, key) = (
            Networks::new(&self.recipe, 0),
            self.inputs.each_ref().map(Input::elements),
            RngKey::new(0),
        );
        let reals =
            [0, 1].map(|side| Planes { dims: self.inputs[side].dims(), values: &values[side] });
        match phase {
            GENERATOR => networks.update_generators(attempt, reals, key)?,
            DISCRIMINATOR => {
                // By itself, the phase has no earlier update to take its fakes from.
                for (direction, real) in
                    networks.directions.iter().zip(reals).filter(|_| iteration.is_none())
                {
                    attempt.pass(DISCRIMINATOR, |pass| {
                        let fake = direction.generator.forward(pass, real.input(pass)?, key)?;
                        pass.carry(direction.names.fake, fake)
                    })?;
                }
                networks.update_discriminators(
                    attempt,
                    reals,
                    iteration.unwrap_or(0) * self.inputs[0].shape[0] as u64,
                    key,
                )?
            }
            _ => bail!("there is no such phase"),
        }
        Ok(())
    }

    fn translate(&self, computed: &mut Computed) {
        computed.total(
            "G",
            &["G_A", "G_B", "cycle_A", "cycle_B", "idt_A", "idt_B"].map(|term| (term, 1.0)),
        );
        if self.recipe.loss.identity_share == 0.0 {
            computed.losses.extend(["idt_A", "idt_B"].map(|term| (term.to_owned(), 0.0)));
        }
    }
}
