//! bf16, and fp16 with its loss scaling.

use gantrain_device::Precision;
use gantrain_engine::{Attempt, LossScale, Offload, Plan, Plans, RunMode};
use gantrain_recipe::{Batch, SchedulePoint};

use super::memory::{PASSES, start_with_plan};
use super::*;

#[test]
fn half_precision_is_close_to_f32_and_the_same_under_every_plan() {
    let distance = |values: &[f64], reference: &[f64]| {
        assert_eq!(values.len(), reference.len());
        let squares = values.iter().zip(reference).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
        (squares / reference.iter().map(|value| value * value).sum::<f64>()).sqrt()
    };
    let mut failures = Vec::new();
    let formats = [(Precision::Bf16, 1e-4..0.35), (Precision::Fp16, 1e-5..0.1)];
    let experiments = Vec::from_iter(others(&[]).chain([tiny(&[])]));
    let cases = formats.iter().flat_map(|format| experiments.iter().map(move |own| (format, own)));
    for ((precision, expected), experiment) in cases {
        let full = Device::for_tests(Precision::F32);
        let out = tempfile::tempdir().unwrap();
        let mut trainer = start(experiment, options(out.path(), 1), &full);
        trainer.take_step().unwrap();
        let stage = trainer.stage();
        let half = Device::for_tests(*precision);
        let images = trainer.loader.load(stage.request(), &full).unwrap();
        let batch = Batch::new(images, trainer.key);
        let updates = stage.spec().updates;
        // Any 16-bit arithmetic rounds the weights, which by itself flips some ReLUs.
        let mut coarse = trainer.state.clone();
        coarse.weights.values_mut().for_each(|weight| {
            weight.tensor =
                full.round(weight.tensor.load(&full).unwrap(), precision.half()).unwrap().into()
        });
        for update in &updates {
            let scale = LossScale { exponent: 6, clean_updates: 0 };
            trainer.state.loss_scales.insert(update.name.to_owned(), scale);
            let gradient_in = |state: &State, device: &Device, plan: Plan| {
                let plans = Plans::from(PASSES.map(|pass| (pass.to_owned(), plan)));
                let mut attempt = Attempt::new(device, state, &plans, RunMode::from(update), 3);
                attempt.train(&updates, update.name, &|step| stage.step(step, &batch)).unwrap();
                Vec::from_iter(
                    attempt.finish().unwrap().gradient_values(device).into_values().flatten(),
                )
            };
            let gradient = |device, chunk, recompute, offload| {
                gradient_in(
                    &trainer.state,
                    device,
                    Plan { chunk, recompute, offload, ..Plan::default() },
                )
            };
            let [exact, rounded] =
                [&full, &half].map(|device| gradient(device, None, 0, Offload::Nothing));
            let of_coarse = gradient_in(&coarse, &full, Plan::default());
            let error = distance(&rounded, &of_coarse);
            let split = distance(&gradient(&half, Some(1), 1, Offload::Nothing), &rounded);
            let tiles = Plan { tile: Some(2000), ..Plan::default() };
            let tiled = distance(&gradient_in(&trainer.state, &half, tiles), &rounded);
            let unavoidable = distance(&of_coarse, &exact);
            let report = format!(
                "{precision:?}, {} of {}: {error:.1e} from f32 with rounded weights, which is {unavoidable:.1e} from f32, {split:.1e} from its chunks, {tiled:.1e} from its tiles",
                update.name,
                experiment.recipe.describe()
            );
            println!("{report}");
            failures.extend(
                (!expected.contains(&error)
                    || ![split, tiled].iter().all(|own| (0.0..0.05).contains(own)))
                .then_some(report),
            );
            assert!(gradient(&half, None, 2, Offload::Activations) == rounded);
            if *precision == Precision::Fp16 {
                let overflows = |exponent, chunk| {
                    let mut state = trainer.state.clone();
                    state
                        .loss_scales
                        .insert(update.name.to_owned(), LossScale { exponent, ..scale });
                    let gradient =
                        gradient_in(&state, &half, Plan { chunk, recompute: 1, ..Plan::default() });
                    gradient.iter().any(|value| !value.is_finite())
                };
                let exponents = Vec::from_iter(0..32);
                let least = exponents.partition_point(|&own| !overflows(own, None)) as u8;
                assert_eq!([least - 1, least].map(|own| overflows(own, Some(1))), [false, true]);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// The overflows of each update before its first clean step.
fn forced(skipped: &[[serde_json::Value; 3]]) -> Vec<&[serde_json::Value; 3]> {
    let is_forced = |[step, _, scale]: &&[serde_json::Value; 3]| {
        *scale == 2f64.powi(21 - step.as_i64().unwrap() as i32)
    };
    let forced = Vec::from_iter(skipped.iter().filter(is_forced));
    assert!(!forced.is_empty());
    forced
}

/// Each update starts at a scale that must overflow, and halves it until it does not.
#[test]
fn an_overflow_skips_the_same_updates_under_every_plan_and_across_resumes() {
    const STEPS: u64 = 14;
    let device = Device::for_tests(Precision::Fp16);
    for experiment in others(&[]).chain([tiny(&["model.resolution=4"])]) {
        let train = |plan, stops: &[u64]| {
            let out = tempfile::tempdir().unwrap();
            let mut last = None;
            for &stop in stops {
                drop(last.take());
                let stage = experiment.recipe.stage(SchedulePoint::after(0, 1));
                let mut trainer =
                    start_with_plan(&experiment, out.path(), &stage.name(), plan, &device);
                trainer.options.last_step = Some(stop);
                if trainer.progress.step == 0 {
                    let scale = LossScale { exponent: 21, clean_updates: 0 };
                    let names = stage.spec().updates.into_iter().map(|own| own.name.to_owned());
                    trainer.state.loss_scales.extend(names.map(|name| (name, scale)));
                }
                trainer.train().unwrap();
                trainer.save_checkpoint().unwrap();
                last = Some(trainer);
            }
            let state = &last.unwrap().state;
            let mut skipped = json_lines(&out.path().join("events.jsonl"));
            skipped.retain(|event| event["event"] == "overflow");
            let adam_steps = state.moments.values().map(|moments| moments.steps).max().unwrap();
            assert!((1..STEPS).contains(&adam_steps), "Adam took {adam_steps} steps");
            let keys = ["step", "update", "loss_scale"];
            let skipped =
                Vec::from_iter(skipped.iter().map(|own| keys.map(|key| own[key].clone())));
            (skipped, state.loss_scales.clone(), bits(state, &device))
        };
        let whole = train((3, 0, "nothing"), &[STEPS]);
        assert!(whole == train((3, 0, "nothing"), &[1, 4, STEPS]));
        for plan in [(1, 0, "state"), (2, 2, "borders")] {
            // Once weights move, plans round differently, and a later overflow may come a step apart.
            let (skipped, ..) = train(plan, &[2, STEPS]);
            assert_eq!(forced(&skipped), forced(&whole.0));
        }
    }
}

#[test]
fn an_overflow_at_a_scale_of_one_is_divergence() {
    let experiment = tiny(&["model.resolution=4", "optimizer.learning_rate=1e6"]);
    let out = tempfile::tempdir().unwrap();
    let device = Device::for_tests(Precision::Fp16);
    let error = start(&experiment, options(out.path(), 100), &device).run().1.unwrap_err();
    assert!(format!("{error:#}").contains("diverged"), "{error:#}");
    let events = json_lines(&out.path().join("events.jsonl"));
    assert!(events.iter().any(|event| event["loss_scale"] == 1.0));
}

#[test]
fn an_overflow_in_the_forward_pass_leaves_running_statistics_and_pools_finite() {
    let device = Device::for_tests(Precision::Fp16);
    for experiment in others(&[]) {
        let out = tempfile::tempdir().unwrap();
        let mut trainer = start(&experiment, options(out.path(), 1), &device);
        for weight in trainer.state.weights.values_mut() {
            weight.tensor = device.scale(weight.tensor.load(&device).unwrap(), 1e7).unwrap().into();
        }
        trainer.take_step().unwrap();
        assert!(trainer.progress.grad_norm.is_empty(), "every update is skipped");
        for (name, weight) in &trainer.state.weights {
            let values = device.to_vec(&weight.tensor.load(&device).unwrap());
            assert!(values.iter().all(|value| value.is_finite()), "{name}");
        }
    }
}
