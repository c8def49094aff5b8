//! Several ranks, as threads, against one process.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use gantrain_device::{DeviceError, Precision, Ranks};
use gantrain_host::testing::largest_difference;
use gantrain_ranks::on_threads;

use super::*;

const PRECISE: [&str; 3] =
    ["train.precision=f64", "fit.patience_seconds=0", "train.sample_count=2"];
const STEPS: u64 = 6;

/// Each thread reads the config for itself.
fn recipe(index: usize, changes: &[&str]) -> Experiment {
    let changes = [&PRECISE, changes].concat();
    match index {
        0 => tiny(&changes),
        1 => tiny(&[&changes[..], &LEAST_SQUARES].concat()),
        _ => others(&changes).nth(index - 2).unwrap(),
    }
}

/// Gives how each rank ended. `prepare` may change a rank's options and device.
fn train(
    (index, changes): (usize, &[&str]),
    count: usize,
    options: &Options,
    prepare: &(dyn Fn(&mut Options, Device) -> Device + Sync),
) -> Vec<Result<(), String>> {
    let run = |ranks: Rc<Ranks>| {
        let mut options = options.clone();
        let device =
            prepare(&mut options, Device::for_tests(Precision::F64).with_ranks(ranks.clone()));
        let (experiment, mut silent) = (recipe(index, changes), Silent);
        let trainer = Trainer::start(&experiment, options, device, &mut silent);
        let result = trainer.and_then(|trainer| trainer.run().1);
        gantrain_fit::conclude(&ranks, result).map_err(|error| format!("{error:#}"))
    };
    match count {
        1 => vec![run(Ranks::alone())],
        _ => on_threads(count, run).into_iter().map(|ended| ended.ok().unwrap()).collect(),
    }
}

fn plainly(recipe: (usize, &[&str]), count: usize, out: &Path, last_step: u64) {
    assert_eq!(
        train(recipe, count, &options(out, last_step), &|_, device| device),
        vec![Ok(()); count]
    );
}

/// The last checkpoint, and every loss and gradient norm.
fn results(out: &Path) -> BTreeMap<String, Vec<f64>> {
    let mut results = saved_state(out).unwrap();
    for line in json_lines(&out.join("metrics.jsonl")) {
        for (name, value) in
            ["loss", "grad_norm"].iter().flat_map(|key| line[key].as_object().unwrap())
        {
            results.entry(name.clone()).or_default().push(value.as_f64().unwrap());
        }
    }
    results
}

#[track_caller]
fn assert_agree(actual: &Path, expected: &Path, case: &str) {
    let [actual, expected] = [actual, expected].map(results);
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()), "{case}");
    for (name, expected) in &expected {
        let size = expected.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
        let difference = largest_difference(&actual[name], expected);
        assert!(difference <= 1e-9 * size, "{case}: `{name}` is off by {difference:e}");
    }
}

fn folders<const N: usize>() -> [tempfile::TempDir; N] {
    std::array::from_fn(|_| tempfile::tempdir().unwrap())
}

/// Rank 0 runs whole, rank 1 splits, recomputes and tiles, and rank 2 offloads all that it can.
fn write_plans(path: &Path, stages: &Path, sharded: bool) {
    let record: toml::Table = fs::read_to_string(stages.join("fit.toml")).unwrap().parse().unwrap();
    let mut text = format!("format = 1\nranks = 3\nsharded = {sharded}\n");
    for (rank, plan) in
        [(1, "recompute = 1\ntile_bytes = 1500"), (2, "recompute = 2\noffload = 'weights'")]
    {
        text += &format!("[[rank]]\nrank = {rank}\n");
        for pass in record["pass"].as_array().unwrap() {
            text += &format!(
                "[[rank.pass]]\nname = {}\nstage = {}\nchunk = 1\n{plan}\n",
                pass["name"], pass["stage"]
            );
        }
    }
    fs::write(path, text).unwrap();
}

#[test]
fn every_recipe_agrees_with_one_process_under_any_ranks_plans_and_sharding() {
    for index in 0..2 + OTHERS.len() {
        // Of five samples, the shares are uneven. The pairs' epoch of 6 ends in a batch of one.
        let pairs = ["data.max_images=6"].into_iter().filter(|_| matches!(index, 2 | 3));
        let groups = ["model.mbstd_group_size=5"].into_iter().filter(|_| index < 2);
        let eval = ["train.batch_size=5", "eval.every=100", "eval.count=5"];
        let recipe = (index, &Vec::from_iter(pairs.chain(groups).chain(eval))[..]);
        let [alone, two, three, sharded, changing, plans] = &folders();
        plainly(recipe, 1, alone.path(), STEPS);
        plainly(recipe, 2, two.path(), STEPS);
        let fit_file = plans.path().join("fit.toml");
        for (out, is_sharded) in [(three, false), (sharded, true)] {
            write_plans(&fit_file, alone.path(), is_sharded);
            // The sharded run is also resumed.
            for last_step in [STEPS / 2, STEPS].into_iter().skip(usize::from(!is_sharded)) {
                let options =
                    Options { fit_file: Some(fit_file.clone()), ..options(out.path(), last_step) };
                assert_eq!(train(recipe, 3, &options, &|_, device| device), vec![Ok(()); 3]);
            }
        }
        for (count, last_step) in [(1, 1), (2, 3), (3, 5), (1, STEPS)] {
            plainly(recipe, count, changing.path(), last_step);
        }
        assert!(results(three.path()) == results(sharded.path()), "recipe {index}");
        let preview =
            |out: &Path| fs::read(out.join(format!("samples/step-{STEPS:08}.png"))).unwrap();
        let swd = |out: &Path| json_lines(&out.join("eval.jsonl")).pop().unwrap()["swd"].clone();
        for (out, case) in
            [(two, "two"), (three, "three"), (sharded, "sharded"), (changing, "changing")]
        {
            let case = format!("recipe {index}, {case}");
            assert_agree(out.path(), alone.path(), &case);
            assert!(preview(out.path()) == preview(alone.path()), "{case}");
            assert!(
                swd(alone.path()).is_number() && swd(out.path()) == swd(alone.path()),
                "{case}"
            );
        }
        let record = fs::read_to_string(sharded.path().join("fit.toml")).unwrap();
        assert!(record.contains("sharded = true") && record.contains("offload = \"weights\""));
    }
}

/// Calls `act` at the `at`th reservation of one rank.
fn at_reservation(
    device: Device,
    (rank, at): (usize, u64),
    act: impl Fn(&Device, u64) -> Result<(), DeviceError> + 'static,
) -> Device {
    let (count, own) = (Cell::new(0), device.clone());
    device.on_reserve(move |needed| {
        count.set(count.get() + 1);
        if own.rank().index == rank && count.get() == at { act(&own, needed) } else { Ok(()) }
    })
}

#[test]
fn a_refusal_or_a_signal_on_one_rank_at_any_moment_loses_no_bit() {
    // These have gradients of several buckets, a pool and a stash, and an EMA.
    let wide = ["model.resolution=4", "model.fmap_base=800", "model.fmap_max=360"];
    for (recipe, stride) in [((0, &wide[..]), 31), ((3, &[][..]), 397), ((0, &[][..]), 23)] {
        let [calm, plans] = &folders();
        let fit_file = plans.path().join("fit.toml");
        fs::write(&fit_file, format!("format = 1\nsharded = {}\n", stride != 31)).unwrap();
        let options = |out: &Path| Options {
            fit_file: Some(fit_file.clone()),
            auto_fit: false,
            ..options(out, 2)
        };
        assert_eq!(train(recipe, 2, &options(calm.path()), &|_, device| device), [Ok(()), Ok(())]);
        let (mut retries, mut stops) = (0, 0);
        for case in 1..=16 {
            let ([out], place) = (&folders(), (case as usize / 2 % 2, 20 + case * stride));
            let ended = train(recipe, 2, &options(out.path()), &|_, device| {
                at_reservation(device, place, move |device, needed| match case % 2 {
                    0 => Err(DeviceError::OutOfMemory { needed, limit: device.limit() }),
                    _ => {
                        device.stop_flag().store(true, std::sync::atomic::Ordering::Relaxed);
                        Ok(())
                    }
                })
            });
            assert_eq!(ended[0], ended[1], "{place:?}");
            if ended[0].is_err() {
                stops += usize::from(ended[0] == Err("stopped by a signal".to_owned()));
                assert_eq!(
                    train(recipe, 2, &options(out.path()), &|_, device| device),
                    [Ok(()), Ok(())]
                );
            }
            let events = json_lines(&out.path().join("events.jsonl"));
            retries += events
                .iter()
                .filter(|own| own["event"] == "retry" && own["rank"] == place.0)
                .count();
            assert!(results(out.path()) == results(calm.path()), "{place:?}");
        }
        assert!(retries >= 4 && stops >= 4, "{retries} retries and {stops} stops");
    }
}

#[test]
fn ranks_that_cannot_train_together_are_refused_with_the_cause() {
    let [out, other] = &folders();
    let options = &options(out.path(), 1);
    let refusal = |ended: Vec<Result<(), String>>, words: &str| {
        assert!(
            ended.iter().all(|own| own.as_ref().is_err_and(|text| text.contains(words))),
            "{ended:?}"
        );
    };
    refusal(
        train((0, &[]), 4, options, &|_, device| device),
        "4 ranks cannot share the batch of 3",
    );
    let apart = |options: &mut Options, device: Device| {
        options.out = other.path().join(device.rank().index.to_string());
        device
    };
    refusal(train((0, &[]), 2, options, &apart), "rank 1 on localhost has another command line");
    assert!(!out.path().join("config.toml").exists());
}
