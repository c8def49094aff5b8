//! Every recipe in tiles of sizes that are drawn from a seed, against the whole picture.

use gantrain_device::Precision;
use gantrain_engine::{Attempt, Offload, Plan, Plans, RunMode};
use gantrain_host::random::RngKey;
use gantrain_host::testing::largest_difference;
use gantrain_recipe::Batch;

use super::memory::PASSES;
use super::*;

#[test]
fn every_recipes_gradients_and_previews_are_those_of_the_whole_picture() {
    let device = Device::for_tests(Precision::F64);
    let in_f64 = ["train.precision=f64"];
    let grown = [in_f64[0], "schedule.start_resolution=16"];
    for (case, experiment) in others(&in_f64).chain([tiny(&grown)]).enumerate() {
        let out = tempfile::tempdir().unwrap();
        let mut trainer = start(&experiment, options(out.path(), 1), &device);
        trainer.take_step().unwrap();
        let (stage, state) = (trainer.stage(), &trainer.state);
        let batch = Batch::new(trainer.loader.load(stage.request(), &device).unwrap(), trainer.key);
        let request = stage.preview_request(3);
        let inputs = request.map(|own| trainer.loader.load_preview(own, &device).unwrap());
        let inputs = inputs.map(|images| Batch::new(images, trainer.key));
        let updates = stage.spec().updates;

        // A list of numbers for each update, and one for the preview.
        let compute = |plan: Plan| {
            let plans = Plans::from(PASSES.map(|pass| (pass.to_owned(), plan)));
            state.set_offloaded(&device, plan.offload).unwrap();
            let mut results = Vec::from_iter(updates.iter().map(|update| {
                let run_mode = RunMode::from(update);
                let attempt = Attempt::new(&device, state, &plans, run_mode, batch.size());
                let mut attempt = attempt.isolated(false);
                attempt.train(&updates, update.name, &|step| stage.step(step, &batch)).unwrap();
                let outcome = attempt.finish().unwrap();
                assert_eq!(outcome.has_tiled(), plan.tile.is_some());
                Vec::from_iter(outcome.gradient_values(&device).into_values().flatten())
            }));
            let samples = inputs.as_ref().map_or(3, Batch::size);
            let strip = stage.preview(samples, inputs.as_ref(), trainer.key);
            let mut places = vec![Vec::new(); strip.len()];
            Attempt::new(&device, state, &plans, RunMode::Sampling, samples)
                .infer("sample", &strip, &mut |place, value| places[place].push(value), &drop)
                .unwrap();
            results.push(places.concat());
            results
        };
        let whole = compute(Plan::default());
        for round in 0..4 {
            let below = |name: &str, count| RngKey::new(round).at(case).named(name).below(count);
            let plan = Plan {
                chunk: Some(1 + below("chunk", 3) as usize),
                recompute: below("recompute", 3) as u8,
                offload: [Offload::Nothing, Offload::Weights][below("offload", 2) as usize],
                tile: Some(200 + below("tile", 1200)),
                shards: false,
            };
            for (expected, actual) in whole.iter().zip(compute(plan)) {
                let size = expected.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
                let difference = largest_difference(expected, &actual);
                let recipe = experiment.recipe.describe();
                assert!(difference <= 1e-9 * size, "{recipe}, {plan}: {difference:e} of {size:e}");
            }
        }
    }
}
