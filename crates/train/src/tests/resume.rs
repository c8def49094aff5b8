use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use gantrain_device::{DeviceError, Precision};

use super::*;

/// The files that step 20 leaves, and every step's losses.
fn results(out: &Path) -> (Vec<Vec<u8>>, Vec<[serde_json::Value; 4]>) {
    let files = [
        "checkpoints/step-00000020/weights.safetensors",
        "checkpoints/step-00000020/optimizer.safetensors",
        "samples/step-00000020.png",
    ];
    let metrics = json_lines(&out.join("metrics.jsonl"))
        .into_iter()
        .map(|line| ["step", "stage", "loss", "grad_norm"].map(|key| line[key].clone()));
    (files.map(|file| fs::read(out.join(file)).unwrap()).into(), metrics.collect())
}

fn train_to(experiment: &Experiment, out: &Path, last_step: u64) {
    start(experiment, options(out, last_step), &Device::for_tests(Precision::F32)).run().1.unwrap();
}

fn variants() -> [Experiment; 3] {
    [tiny(&[]), tiny(&["schedule.read_every=4", "optimizer.beta1=0"]), tiny(&LEAST_SQUARES)]
}

#[test]
fn ten_steps_and_ten_more_equal_twenty() {
    for experiment in variants() {
        let whole = tempfile::tempdir().unwrap();
        let halves = tempfile::tempdir().unwrap();
        train_to(&experiment, whole.path(), 20);
        train_to(&experiment, halves.path(), 10);
        train_to(&experiment, halves.path(), 20);
        let expected = results(whole.path());
        assert!(results(halves.path()) == expected);
        let stage = |step: usize| expected.1[step - 1][1].as_str().unwrap();
        assert!(
            stage(10).starts_with("8x8-fade") && stage(20).starts_with("16x16"),
            "{} and {}",
            stage(10),
            stage(20)
        );
    }
}

#[test]
fn a_signal_at_any_moment_loses_no_bit() {
    for (experiment, patience) in
        variants().into_iter().zip([1100; 3]).chain(others(&[]).zip([6100; 5]))
    {
        let whole = tempfile::tempdir().unwrap();
        let interrupted = tempfile::tempdir().unwrap();
        train_to(&experiment, whole.path(), 20);
        let mut stopped_before_update = BTreeSet::new();
        let updates = experiment.recipe.stage(gantrain_recipe::SchedulePoint::START).spec().updates;
        for round in 0.. {
            assert!(round < 10_000, "the run gets no further");
            let device = Device::for_tests(Precision::F32);
            let stop = device.stop_flag();
            let countdown = Rc::new(Cell::new(50 + round * 997 % patience));
            // Every other signal waits for one update, so that none is missed by chance.
            let aim = (round % 2 == 1).then(|| updates[round / 2 % updates.len()].name);
            let activity = device.activity().clone();
            let device = device.on_reserve(move |_| {
                let is_due = countdown.replace(countdown.get().max(1) - 1) == 0;
                let is_there = aim.is_none_or(|aim| aim == activity.get());
                stop.fetch_or(is_due && is_there, Ordering::Relaxed);
                Ok(())
            });
            let mut silent = Silent;
            let mut trainer = match Trainer::start(
                &experiment,
                options(interrupted.path(), 20),
                device,
                &mut silent,
            ) {
                Err(error) if error.downcast_ref() == Some(&DeviceError::Stopped) => continue,
                started => started.unwrap(),
            };
            let trained = trainer.train();
            trainer.close(&trained).unwrap();
            let Err(error) = trained else { break };
            assert_eq!(error.downcast_ref(), Some(&DeviceError::Stopped));
            stopped_before_update.insert(trainer.progress.next_update);
        }
        assert_eq!(stopped_before_update, BTreeSet::from_iter(0..updates.len()));
        assert!(results(interrupted.path()) == results(whole.path()));
    }
}

#[test]
fn a_kill_during_a_save_leaves_a_run_that_resumes() {
    let experiment = tiny(&[]);
    let whole = tempfile::tempdir().unwrap();
    let killed = tempfile::tempdir().unwrap();
    train_to(&experiment, whole.path(), 20);
    train_to(&experiment, killed.path(), 10);
    train_to(&experiment, killed.path(), 13);
    let checkpoints = killed.path().join("checkpoints");
    fs::rename(checkpoints.join("step-00000013"), checkpoints.join(".step-00000013.partial"))
        .unwrap();
    fs::rename(checkpoints.join("step-00000010"), checkpoints.join(".step-00000010.replaced"))
        .unwrap();
    let metrics = killed.path().join("metrics.jsonl");
    fs::write(&metrics, fs::read_to_string(&metrics).unwrap() + "{\"step\":1").unwrap();

    train_to(&experiment, killed.path(), 20);
    assert!(results(killed.path()) == results(whole.path()));
    let names: BTreeSet<_> =
        fs::read_dir(checkpoints).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(Vec::from_iter(names), ["step-00000010", "step-00000020"]);
}

#[test]
fn the_variants_noise_follows_the_fakes_score_and_survives_a_resume() {
    let experiment = tiny(&LEAST_SQUARES);
    let out = tempfile::tempdir().unwrap();
    let device = Device::for_tests(Precision::F32);
    train_to(&experiment, out.path(), 2);
    let loss_on_reals = |score: Option<f64>| {
        let mut trainer = start(&experiment, options(out.path(), 3), &device);
        let buffer = &mut trainer.state.weights.get_mut("noise.fake_score").unwrap().tensor;
        assert_ne!(buffer.to_vec(&device), [0.0]);
        if let Some(score) = score {
            *buffer = device.full([1; 4], score).unwrap().into();
        }
        trainer.take_step().unwrap();
        trainer.log.unlogged.unwrap().loss["d_adv_real"]
    };
    assert_eq!(loss_on_reals(None), loss_on_reals(Some(0.5)));
    assert_ne!(loss_on_reals(None), loss_on_reals(Some(1.5)));
}
