use gantrain_host::testing::largest_difference;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gantrain_device::{DeviceError, HostLimits, Limit, LimitSource, Precision, meter};
use gantrain_engine::{Attempt, Plan, Plans, RunMode};
use gantrain_host::size::KIB;
use gantrain_recipe::{Batch, SchedulePoint};

use super::*;

pub(super) const PASSES: [&str; 7] =
    ["denoiser", "discriminator", "penalty", "generator", "path_penalty", "r1_penalty", "sample"];

/// The chunk, the recomputation and the offloading.
type Choice = (usize, u8, &'static str);

/// In place of a level of offloading: all of them, and small tiles.
pub(super) const TILED: &str = "tiled";

/// Starts a trainer whose every pass in `stage` has this plan.
pub(super) fn start_with_plan<'s>(
    experiment: &'s Experiment,
    out: &Path,
    stage: &str,
    (chunk, recompute, offload): Choice,
    device: &Device,
) -> Trainer<'s> {
    let offload = match offload {
        TILED => "'weights'\ntile_bytes = 1500".to_owned(),
        level => format!("'{level}'"),
    };
    let passes = PASSES.map(|pass| format!("[[pass]]\nname = '{pass}'\nstage = '{stage}'\nchunk = {chunk}\nrecompute = {recompute}\noffload = {offload}\n"));
    let fit_file = out.join("plan.toml");
    fs::write(&fit_file, format!("format = 1\n{}", passes.concat())).unwrap();
    start(experiment, Options { fit_file: Some(fit_file), ..options(out, u64::MAX) }, device)
}

fn refuse_each_check_of_a_step(experiment: &Experiment, plan: Choice, stride: usize) {
    let checks = Rc::new(Cell::new(0));
    let refused = Rc::new(Cell::new(0));
    let device = Device::for_tests(Precision::F32);
    let count = checks.clone();
    let refuse = refused.clone();
    let limit = device.limit();
    // The first check of each pass or task. A commit has too few for a long stride to meet one.
    let firsts = Rc::new(RefCell::new(BTreeMap::new()));
    let (noted, activity) = (firsts.clone(), device.activity().clone());
    let device = device.on_reserve(move |needed| {
        count.set(count.get() + 1);
        noted.borrow_mut().entry(activity.get()).or_insert(count.get());
        if count.get() == refuse.get() {
            Err(DeviceError::OutOfMemory { needed, limit })
        } else {
            Ok(())
        }
    });
    let out = tempfile::tempdir().unwrap();
    let stage = experiment.recipe.stage(SchedulePoint::after(18, 8)).name();
    let mut trainer = start_with_plan(experiment, out.path(), &stage, plan, &device);
    while trainer.progress.step < 7 {
        trainer.take_step().unwrap();
    }
    assert_eq!(trainer.prepared_stage.as_deref(), Some(&*stage));

    let before = (trainer.state.clone(), trainer.progress.clone());
    let mut step_refusing = |check: usize| {
        (trainer.state, trainer.progress) = before.clone();
        checks.set(0);
        refused.set(check);
        trainer.take_step().unwrap();
        trainer.draw_samples().unwrap();
        let counted = checks.get();
        refused.set(0);
        let state = bits(&trainer.state, &device);
        checks.set(counted);
        let losses = trainer.log.unlogged.as_ref().unwrap().loss.clone();
        (state, losses, fs::read(trainer.log.last_samples.as_ref().unwrap()).unwrap())
    };
    let undisturbed = step_refusing(0);
    firsts.take();
    assert!(undisturbed.0 != bits(&before.0, &device) && step_refusing(0) == undisturbed);
    let total = checks.get();
    let in_commit = firsts.borrow()["commit"];
    let baseline = meter::live();
    for check in (1..=total).step_by(stride).chain([in_commit]) {
        assert!(
            step_refusing(check) == undisturbed,
            "refusing check {check} of {total} changed the result"
        );
        assert!(checks.get() > total, "check {check} was not retried");
        assert!(
            meter::live().abs_diff(baseline) < KIB,
            "check {check}: {} bytes live, from {baseline}",
            meter::live()
        );
    }

    let events = json_lines(&out.path().join("events.jsonl"));
    let failed: BTreeSet<_> = events
        .iter()
        .filter(|event| event["event"] == "out_of_memory")
        .map(|event| event["pass"].as_str().unwrap())
        .collect();
    assert!(
        ["commit", "sample"].iter().all(|pass| failed.contains(pass))
            && (failed.contains("generator") || failed.contains("denoiser")),
        "{failed:?}"
    );
}

#[test]
fn refusing_any_budget_check_changes_nothing_and_leaks_nothing() {
    in_own_process(|| {
        refuse_each_check_of_a_step(&tiny(&[]), (3, 0, "nothing"), 1);
        refuse_each_check_of_a_step(&tiny(&[]), (2, 2, "nothing"), 13);
        refuse_each_check_of_a_step(&tiny(&LEAST_SQUARES), (3, 0, "nothing"), 5);
        others(&[])
            .for_each(|experiment| refuse_each_check_of_a_step(&experiment, (2, 1, "borders"), 53));
        refuse_each_check_of_a_step(&others(&[]).nth(1).unwrap(), (2, 1, TILED), 499);
    });
}

#[test]
fn memory_is_flat_over_2000_steps() {
    in_own_process(|| {
        let experiment = tiny(&["model.resolution=8"]);
        let out = tempfile::tempdir().unwrap();
        let device = Device::for_tests(Precision::F32);
        let mut trainer = start(&experiment, options(out.path(), u64::MAX), &device);
        let mut occupied_after = |last_step| {
            trainer.options.last_step = Some(last_step);
            trainer.train().unwrap();
            (meter::live(), device.occupied())
        };
        let early = occupied_after(100);
        let late = occupied_after(2100);
        assert!(late.0.abs_diff(early.0) < KIB, "metered: {early:?} to {late:?}");
        assert!(
            late.1.abs_diff(early.1) < 256 * KIB,
            "with the kernel's count: {early:?} to {late:?}"
        );
    });
}

const ROOMY: [&str; 9] = [
    "model.resolution=32",
    "model.channels=3",
    "model.fmap_base=256",
    "model.fmap_max=96",
    "model.tanh_output=true",
    "schedule.start_resolution=16",
    "schedule.steady_kimg=0.001",
    "train.batch_size=8",
    "train.sample_count=16",
];

#[test]
fn no_operation_allocates_more_than_it_reserved() {
    /// Closures, names and the like, which the budget covers with a fixed margin.
    const BOOKKEEPING: u64 = 48 * KIB;
    in_own_process(|| {
        // Without `shrink-batch` there is no dry run, whose bookkeeping the hook would see all at once.
        let larger = ["data.path=synthetic", "fit.remedies=[]", "train.batch_size=16"];
        let pggan = |variant| tiny(&[&ROOMY[..], &[variant], &larger[..2]].concat());
        let pggans = [
            (pggan("model.variant=wgangp"), (8, 0, "nothing")),
            (pggan("model.variant=wgangp"), (3, 2, "nothing")),
            (pggan("model.variant=lsgan"), (8, 0, "nothing")),
        ];
        for (experiment, plan) in pggans.into_iter().chain(
            [(16, 0, "nothing"), (9, 2, "borders"), (16, 1, TILED)]
                .into_iter()
                .flat_map(|plan| others(&larger).map(move |experiment| (experiment, plan))),
        ) {
            let promised = Rc::new(Cell::new(u64::MAX));
            // Describing the networks is no operation, and comes before the first.
            let begin = {
                let promised = promised.clone();
                move || promised.set(u64::MAX)
            };
            let device = Device::for_tests(Precision::F64).on_reserve(move |bytes| {
                let used = meter::take_highest();
                let allowed = promised.replace(meter::live() + bytes + BOOKKEEPING);
                assert!(
                    used <= allowed,
                    "an operation overran its reservation by {} bytes",
                    used - allowed
                );
                Ok(())
            });
            let stage = experiment.recipe.stage(SchedulePoint::after(8, 8)).name();
            let out = tempfile::tempdir().unwrap();
            let mut trainer = start_with_plan(&experiment, out.path(), &stage, plan, &device);
            while trainer.prepared_stage.as_ref() != Some(&stage) {
                begin();
                trainer.take_step().unwrap();
            }
            device.reserve_on_device(0).unwrap();
            begin();
            trainer.draw_samples().unwrap();
            device.reserve_on_device(0).unwrap();
        }
    });
}

#[test]
fn a_dry_run_finds_the_real_peaks_and_leaner_plans_lower_them() {
    in_own_process(|| {
        let experiment = tiny(&ROOMY);
        let out = tempfile::tempdir().unwrap();
        let device = Device::for_tests(Precision::F32);
        let mut trainer = start(&experiment, options(out.path(), 2), &device);
        trainer.train().unwrap();
        let stage = trainer.stage();
        let images = trainer.loader.load(stage.request(), &device).unwrap();
        let batch = Batch::new(images, trainer.key);
        let updates = stage.spec().updates;
        for update in &updates {
            let peaks = |device: &Device, plan: Plan| {
                let plans = Plans::from(PASSES.map(|pass| (pass.to_owned(), plan)));
                let mut attempt =
                    Attempt::new(device, &trainer.state, &plans, RunMode::from(update), 8);
                attempt.train(&updates, update.name, &|step| stage.step(step, &batch)).unwrap();
                attempt.finish().unwrap().peaks
            };
            let whole = peaks(&device, Plan::default());
            for plan in [(None, 0), (None, 1), (None, 2), (Some(3), 0), (Some(1), 2)]
                .map(|(chunk, recompute)| Plan { chunk, recompute, ..Plan::default() })
                .into_iter()
                .chain([3, 8].map(|size| Plan { tile: Some(size * KIB), ..Plan::default() }))
            {
                for ((pass, real), predicted) in peaks(&device, plan)
                    .into_iter()
                    .zip(peaks(&device.dry_run(), plan).into_values())
                {
                    assert!(
                        real.abs_diff(predicted) < 128 * KIB,
                        "{pass} with {plan}: {real}, predicted {predicted}"
                    );
                    assert!(
                        plan == Plan::default() || real < whole[pass] - 256 * KIB,
                        "{pass} with {plan} saves nothing"
                    );
                }
            }
        }
    });
}

#[test]
fn memory_that_a_neighbour_takes_for_a_while_is_waited_for() {
    in_own_process(|| {
        static FREE: AtomicU64 = AtomicU64::new(1 << 30);
        let out = tempfile::tempdir().unwrap();
        let experiment = tiny(&[]);
        let set_free = |bytes: u64| FREE.store(bytes, Ordering::Relaxed);
        let free =
            |own| vec![Limit::on_host(FREE.load(Ordering::Relaxed) + own, LimitSource::FreeMemory)];
        let device = Device::for_tests(Precision::F32).limited(HostLimits::read_by(None, free));
        let mut trainer = start(&experiment, options(out.path(), 3), &device);
        trainer.take_step().unwrap();

        set_free(0);
        while device.limit().bytes > 1 << 29 {
            std::thread::sleep(Duration::from_millis(50));
            device.reconcile();
        }
        let (summary, result) = std::thread::scope(|scope| {
            scope.spawn(|| {
                let has_waited = || {
                    fs::read_to_string(out.path().join("events.jsonl"))
                        .unwrap()
                        .contains("\"wait\"")
                };
                (0..200)
                    .take_while(|_| !has_waited())
                    .for_each(|_| std::thread::sleep(Duration::from_millis(50)));
                set_free(1 << 30);
            });
            trainer.run()
        });
        result.unwrap();
        assert!(summary.step == 3 && summary.deviations.is_empty());
        assert!(
            json_lines(&out.path().join("events.jsonl"))
                .iter()
                .any(|event| event["event"] == "wait")
        );
    });
}

#[test]
fn every_plan_trains_the_same_weights_and_buffers() {
    for experiment in others(&["train.precision=f64"]) {
        let device = Device::for_tests(Precision::F64);
        let train = |plan| {
            let out = tempfile::tempdir().unwrap();
            let mut trainer = start_with_plan(
                &experiment,
                out.path(),
                &experiment.recipe.stage(SchedulePoint::after(0, 1)).name(),
                plan,
                &device,
            );
            (0..4).for_each(|_| trainer.take_step().unwrap());
            Vec::from_iter(
                trainer.state.weights.values().flat_map(|weight| weight.tensor.to_vec(&device)),
            )
        };
        let whole = train((3, 0, "nothing"));
        for plan in [(1, 0, "state"), (2, 2, "borders")] {
            let worst = largest_difference(&train(plan), &whole);
            assert!(worst < 1e-9, "{} with {plan:?}: {worst:e}", experiment.recipe.describe());
        }
    }
}

#[test]
fn a_leak_is_reported_and_no_plan_is_changed_for_it() {
    in_own_process(|| {
        let experiment = tiny(&["model.resolution=4"]);
        let out = tempfile::tempdir().unwrap();
        let roomy = Device::for_tests(Precision::F32);
        let device = roomy
            .clone()
            .limited(HostLimits::exactly(roomy.occupied() + 64 * gantrain_host::size::MIB));
        let mut trainer = start(&experiment, options(out.path(), u64::MAX), &device);
        // Small enough that a pass, and not the loader, is the first to run out.
        let error = (0..10_000).find_map(|_| {
            std::mem::forget(std::hint::black_box(vec![1u8; 24 << 10]));
            trainer.take_step().err()
        });
        assert!(error.unwrap().is::<gantrain_fit::Leak>());
        let events = fs::read_to_string(out.path().join("events.jsonl")).unwrap();
        assert!(events.contains("\"leak\"") && !events.contains("\"remedy\""), "{events}");
    });
}
