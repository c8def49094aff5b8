//! burn-cuda on the stand-in driver, whose kernels compute nothing.

use std::time::Duration;

use gantrain_device::burn_tensor::Tensor;
use gantrain_device::gpu::stand_in::{Field, StandIn};
use gantrain_device::gpu::testing::gpu_with_budget;
use gantrain_device::{DeviceError, Result};
use gantrain_host::size::MIB;

use super::*;

pub(super) fn fresh_gpu(capacity: u64) -> (StandIn, Device) {
    let driver = StandIn::open();
    [Field::Neighbour, Field::RefuseFrom, Field::RefuseUntil, Field::Refused, Field::CudnnMode]
        .into_iter()
        .for_each(|field| driver.set(field, 0));
    driver.set(Field::Capacity, capacity);
    let gpu = Device::gpu_for_tests().unwrap();
    gpu.recover();
    (driver, gpu)
}

fn small() -> Experiment {
    tiny(&["model.resolution=4", "train.batch_size=4"])
}

fn step_and_preview(trainer: &mut Trainer) {
    trainer.take_step().unwrap();
    trainer.draw_samples().unwrap();
}

#[test]
#[ignore = "needs the stand-in driver"]
fn refusing_any_allocation_of_a_step_is_noticed_and_leaks_nothing() {
    let experiment = small();
    let out = tempfile::tempdir().unwrap();
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    let mut trainer = start(&experiment, options(out.path(), u64::MAX), &gpu);
    let mut counted = |nth: Option<u64>| {
        let before = [Field::Allocations, Field::Refused, Field::Convolutions]
            .map(|field| driver.get(field));
        nth.into_iter().for_each(|nth| driver.refuse(nth));
        step_and_preview(&mut trainer);
        driver.set(Field::RefuseUntil, 0);
        assert_eq!(driver.get(Field::Convolutions) > before[2], gpu.describe().contains("cuDNN"));
        let steps = trainer.progress.step;
        assert!(
            trainer.state.moments.values().all(|moments| moments.steps == steps),
            "an update was lost or repeated"
        );
        let weights = Vec::from_iter(
            trainer.state.weights.values().filter_map(|weight| weight.tensor.on_device()),
        );
        gpu.verify(&Vec::from_iter(&weights)).unwrap();
        gpu.recover();
        (driver.get(Field::Allocations) - before[0], driver.get(Field::Refused) - before[1])
    };
    (0..3).for_each(|_| _ = counted(None));
    let total = counted(None).0;
    let baseline = driver.get(Field::Used);

    let stride =
        std::env::var("GANTRAIN_REFUSAL_STRIDE").map_or(1, |stride| stride.parse().unwrap());
    for (round, nth) in (1..total).step_by(stride).enumerate() {
        assert!(counted(Some(nth)).1 > 0, "allocation {nth} of {total} never came");
        assert_eq!(
            events(out.path(), "out_of_memory").len(),
            round + 1,
            "allocation {nth} of {total}"
        );
        assert!(
            driver.get(Field::Used) < baseline + MIB / 16,
            "allocation {nth} of {total} leaked"
        );
    }
    let failures = events(out.path(), "out_of_memory");
    assert!(failures.iter().all(|event| event["memory"] == "device"));
    assert!(
        ["generator", "commit"]
            .iter()
            .all(|pass| failures.iter().any(|event| event["pass"] == *pass))
    );
    assert!(events(out.path(), "remedy").is_empty());
}

#[test]
#[ignore = "needs the stand-in driver"]
fn an_update_waits_for_the_gpu_once() {
    let experiment = small();
    let out = tempfile::tempdir().unwrap();
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    let mut trainer = start(&experiment, options(out.path(), u64::MAX), &gpu);
    (0..3).for_each(|_| trainer.take_step().unwrap());
    let mut waits = Vec::from_iter((0..10).map(|_| {
        let before = driver.get(Field::Waits);
        trainer.take_step().unwrap();
        driver.get(Field::Waits) - before
    }));
    waits.sort_unstable();
    // A step has two updates. burn itself waits after every 64 uploads, which one of these may reach.
    assert!(waits[..9] == [2; 9] && waits[9] <= 3, "{waits:?}");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_failure_that_slice_assign_erases_is_still_noticed() {
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    let dims = [2, 8, 16, 16];
    let erased_failure = |refuse: bool| -> Result<_> {
        let clean = gpu.full([1, 8, 16, 16], 1.0)?;
        let destination = gpu.full(dims, 0.0)?;
        gpu.verify(&[&clean, &destination])?;
        let reads_as_sound = std::cell::Cell::new(false);
        let assemble = |[destination, clean]: [Tensor<4>; 2]| {
            if refuse {
                driver.refuse(1);
            }
            let failed = clean.clone() * 2.0;
            assert_eq!(failed.clone().try_into_data().is_err(), refuse);
            let joined = (destination * 1.0).slice_assign(0..1, failed).slice_assign(1..2, clean);
            reads_as_sound.set(joined.clone().try_into_data().is_ok());
            joined
        };
        let joined = gpu.evaluate(&assemble, &[destination, clean], dims)?;
        Ok((reads_as_sound.get(), gpu.fetch_one(&joined).err()))
    };
    assert_eq!(erased_failure(false), Ok((true, None)));
    let (reads_as_sound, device_error) = erased_failure(true).unwrap();
    assert!(reads_as_sound, "burn no longer erases the failure, so this test shows nothing");
    assert!(matches!(device_error, Some(DeviceError::OutOfMemory { .. })), "{device_error:?}");
    gpu.recover();
    assert_eq!(erased_failure(false), Ok((true, None)));
}

/// Few layers to compile, but activations of tens of mebibytes.
fn hungry() -> Experiment {
    let model = [
        "model.resolution=8",
        "schedule.start_resolution=8",
        "model.fmap_base=512",
        "model.fmap_max=128",
    ];
    tiny(
        &[&model[..], &["train.batch_size=1024", "data.path=synthetic", "fit.patience_seconds=0"]]
            .concat(),
    )
}

fn highest_peak(trainer: &Trainer) -> u64 {
    trainer.executor.record().passes.iter().map(|pass| pass.peak_bytes).max().unwrap()
}

#[test]
#[ignore = "needs the stand-in driver"]
fn slow_plans_tighten_for_a_neighbour_and_grow_back_when_it_leaves() {
    let experiment = hungry();
    let out = tempfile::tempdir().unwrap();
    let (driver, gpu) = fresh_gpu(2048 * MIB);
    let mut trainer = start(&experiment, options(out.path(), u64::MAX), &gpu);
    let is_split = |trainer: &Trainer| {
        trainer.executor.record().passes.iter().any(|pass| pass.chunk < pass.batch_size)
    };
    trainer.take_step().unwrap();
    assert!(!is_split(&trainer));
    let capacity = highest_peak(&trainer) + 128 * MIB;
    driver.set(Field::Capacity, capacity);

    let mut steps_to_grow_back = Vec::new();
    for _ in 0..2 {
        driver.set(Field::Neighbour, capacity / 2);
        std::thread::sleep(Duration::from_millis(1100));
        (0..2).for_each(|_| trainer.take_step().unwrap());
        assert!(is_split(&trainer));
        driver.set(Field::Neighbour, 0);
        std::thread::sleep(Duration::from_millis(1100));
        steps_to_grow_back
            .push((1..40).find(|_| trainer.take_step().is_ok() && !is_split(&trainer)).unwrap());
    }
    assert!(steps_to_grow_back[1] > steps_to_grow_back[0], "no back-off: {steps_to_grow_back:?}");
    assert!(
        !events(out.path(), "relax").is_empty() && trainer.executor.record().deviations.is_empty()
    );
}

#[test]
#[ignore = "needs the stand-in driver"]
fn slow_a_cap_holds_by_the_drivers_count() {
    const CAP: u64 = 250 * MIB;
    let experiment = hungry();
    let out = tempfile::tempdir().unwrap();
    let (driver, _) = fresh_gpu(8192 * MIB);
    driver.set(Field::Peak, 0);
    start(&experiment, options(out.path(), 2), &gpu_with_budget(CAP)).run().1.unwrap();
    assert!(!events(out.path(), "remedy").is_empty());
    assert!((CAP / 4..=CAP).contains(&driver.get(Field::Peak)), "{}", driver.get(Field::Peak));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn one_tensor_may_take_more_than_a_quarter_of_the_gpu_and_cached_buffers_make_way() {
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    let before = driver.get(Field::Used);
    gpu.verify(&[&gpu.full([1, 1, 1, 150 << 20], 0.0).unwrap()]).unwrap();
    assert!(driver.get(Field::Peak) >= 600 * MIB);
    let other = gpu.full([1, 1, 1, 140 << 20], 0.0).unwrap();
    gpu.verify(&[&other]).unwrap();
    assert!(driver.get(Field::Used) < before + 568 * MIB && driver.get(Field::Refused) == 0);
    drop(other);
    gpu.recover();
    assert!(driver.get(Field::Used) < before + MIB);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn the_hosts_budget_sees_what_is_fetched_and_the_drivers_pinned_copy() {
    const BYTES: u64 = 64 * MIB;
    let (_driver, gpu) = fresh_gpu(1024 * MIB);
    let tensor = gpu.full([1, 1, 1, BYTES as usize / 4], 0.0).unwrap();
    gpu.verify(&[&tensor]).unwrap();
    gpu.recover();
    let before = gpu.occupied_on_host();
    let fetched = [(); 4].map(|()| gpu.fetch_one(&tensor).unwrap());
    let copies = || (gpu.occupied_on_host() - before + BYTES / 2) / BYTES;
    assert_eq!(copies(), fetched.len() as u64);
    gpu.reconcile();
    assert!(copies() > fetched.len() as u64);
}
