//! A golden case in CycleGAN's terms.

use anyhow::Result;
use gantrain_graph::{ModelSpec, Step, Tensor};
use gantrain_host::random::RngKey;
use gantrain_recipe::Stage;

use super::CycleGan;
use super::stage::Networks;
use crate::golden::{Case, Computed, Subject};
use crate::translation::golden::translate;

struct Golden {
    recipe: CycleGan,
    reals: [Tensor; 2],
    batch_size: u64,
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
    let translate = |key: &str, value: &_| match key {
        "height" => Some(vec![format!("data.crop_size={value}")]),
        _ => translate(&own, key, value),
    };
    Ok(Box::new(Golden {
        recipe: case.settings(translate, CycleGan::read)?,
        reals: [case.input("real_A")?, case.input("real_B")?],
        batch_size: case.batch_size()? as u64,
    }))
}

impl Subject for Golden {
    fn spec(&self) -> ModelSpec {
        Networks::new(&self.recipe, 0).spec()
    }

    fn step(&self, step: &mut Step, iteration: u64) {
        let positions = iteration * self.batch_size..(iteration + 1) * self.batch_size;
        Networks::new(&self.recipe, 0).losses(step, &self.reals, positions, [RngKey::new(0); 2])
    }

    fn translate(&self, computed: &mut Computed) {
        let terms = ["G_A", "G_B", "cycle_A", "cycle_B", "idt_A", "idt_B"];
        computed.total("G", &terms.map(|term| (term, 1.0)));
        if self.recipe.loss.identity_share == 0.0 {
            computed.losses.extend(["idt_A", "idt_B"].map(|term| (term.to_owned(), 0.0)));
        }
    }
}
