//! Small models, described as a recipe would and computed under every plan.

mod gradients;
mod tiles;
mod updates;

use std::collections::BTreeMap;

use gantrain_device::{Device, Precision};
use gantrain_graph::nn::VarBuilder;
use gantrain_graph::{Adam, ModelSpec, PENALTY, Step, Tensor, Update};
use gantrain_host::random::RngKey;

use crate::{Attempt, Commit, Offload, Outcome, Plan, Plans, State};

const BATCH: usize = 4;

struct Model<'m> {
    device: Device,
    spec: ModelSpec,
    state: State,
    step: &'m dyn Fn(&mut Step),
}

impl<'m> Model<'m> {
    fn new(vb: &VarBuilder, updates: &[Update], step: &'m dyn Fn(&mut Step)) -> Self {
        let device = Device::for_tests(Precision::F64);
        let spec = ModelSpec::new(vb, updates);
        let mut state = State::default();
        state.prepare(&device, &spec, RngKey::new(3)).unwrap();
        Self { device, spec, state, step }
    }

    fn attempt(&self, state: &State, index: usize, plan: Plan) -> Outcome {
        let update @ Update { name, .. } = &self.spec.updates[index];
        let plans = Plans::from([*name, PENALTY].map(|pass| (pass.to_owned(), plan)));
        let mut attempt = Attempt::new(&self.device, state, &plans, update.into(), BATCH);
        attempt.train(&self.spec.updates, name, self.step).unwrap();
        attempt.finish().unwrap()
    }

    /// Commits one update, and gives its losses.
    fn commit(&mut self, index: usize, plan: Plan) -> BTreeMap<&'static str, f64> {
        let outcome = self.attempt(&self.state, index, plan);
        let losses = outcome.losses.clone();
        let mut commit = Commit::new(self.spec.updates[index], outcome, &self.state);
        commit.apply(&self.device, &mut self.state).unwrap();
        losses
    }

    fn values(&self, name: &str) -> Vec<f64> {
        self.state.weight(name).to_vec(&self.device)
    }
}

fn update(name: &'static str, network: &'static str) -> Update {
    Update::new(name, network, Adam::new(0.1, 0.5, 0.9))
}

fn noise(seed: u64, shape: [usize; 3]) -> Tensor {
    Tensor::randn(shape, RngKey::new(seed))
}

fn plans() -> impl Iterator<Item = Plan> {
    let levels = [
        (0, Offload::Nothing, None),
        (1, Offload::Nothing, None),
        (2, Offload::Activations, None),
        (0, Offload::Nothing, Some(1)),
        (1, Offload::Activations, Some(100)),
    ];
    [None, Some(1), Some(3)].into_iter().flat_map(move |chunk| {
        levels.map(|(recompute, offload, tile)| Plan {
            chunk,
            recompute,
            offload,
            tile,
            shards: false,
        })
    })
}
