//! Tiles and streamed weights on a GPU that really computes.

use gantrain_device::Precision;
use gantrain_engine::{Attempt, Offload, PENALTY, Plan, Plans, RunMode};
use gantrain_graph::nn::{self, VarBuilder, batch_norm, conv_transpose2d, conv2d};
use gantrain_graph::{Adam, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_host::testing::largest_difference;

use super::*;

#[test]
#[ignore = "needs a card"]
fn a_gpus_tiles_give_the_cpus_gradients_of_the_whole_picture() {
    let vb = VarBuilder::new();
    let down = conv2d(4, 8, 3).stride(2).reflection_padding(1).bias(false).build(vb.pp("net.down"));
    let norm = batch_norm(8, vb.pp("net.norm"));
    let up = conv_transpose2d(8, 2, 4).stride(2).padding(1).build(vb.pp("net.up"));
    let spec = ModelSpec::new(&vb, &[Update::new("net", "net.", Adam::new(0.1, 0.5, 0.9))]);
    let step = |step: &mut Step| {
        let x = Tensor::randn([4, 21, 8], RngKey::new(1));
        let hidden = x.apply(&down).apply(&norm).tanh().dropout(0.3, RngKey::new(2));
        let scores = hidden.apply(&up);
        step.minimize("loss", scores.square());
        step.minimize("penalty", nn::r1_penalty(&scores, &x) * 0.01);
        step.optimize("net");
    };
    let gradients = |device: Device, plan: Plan| {
        let plans = Plans::from(["net", PENALTY].map(|pass| (pass.to_owned(), plan)));
        let compute = || {
            let mut state = State::default();
            state.prepare(&device, &spec, RngKey::new(3))?;
            state.set_offloaded(&device, plan.offload)?;
            let run_mode = RunMode::Training { network: "net.", update: "net" };
            let mut attempt = Attempt::new(&device, &state, &plans, run_mode, 2);
            attempt.train(&spec.updates, "net", &step)?;
            Ok(attempt.finish()?)
        };
        let outcome = device.retry_autotune(compute).unwrap();
        assert_eq!(outcome.has_tiled(), plan.tile.is_some());
        Vec::from_iter(outcome.gradient_values(&device).into_values().flatten())
    };
    let tiled =
        Plan { tile: Some(700), recompute: 1, offload: Offload::Weights, ..Plan::default() };
    let actual = gradients(Device::gpu_for_tests().unwrap(), tiled);
    let expected = gradients(Device::for_tests(Precision::F32), Plan::default());
    let size = expected.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    let difference = largest_difference(&actual, &expected);
    assert!(difference < 1e-4 * size, "{difference:e} of {size:e}");
}
