//! Tests on a GPU that really computes.

use gantrain_device::Precision;
use gantrain_host::testing::largest_difference;

use super::*;

fn assert_same_weights(actual: &Trainer, expected: &Trainer, bound: f64) {
    let values = |trainer: &Trainer| {
        trainer
            .state
            .weights
            .values()
            .flat_map(|weight| weight.tensor.to_vec(&trainer.device))
            .collect::<Vec<_>>()
    };
    let worst = largest_difference(&values(actual), &values(expected));
    assert!(worst <= bound, "weights differ by {worst:e}");
}

#[test]
#[ignore = "needs a card"]
fn a_run_moves_between_the_cpu_and_a_gpu() {
    // A large epsilon keeps Adam from turning the rounding in a tiny gradient into a whole step.
    let experiment =
        tiny(&["model.resolution=4", "optimizer.epsilon=0.01", "optimizer.learning_rate=0.05"]);
    let cpu = Device::for_tests(Precision::F32);
    let gpu = Device::gpu_for_tests().unwrap();
    let mixed = tempfile::tempdir().unwrap();
    let alone = tempfile::tempdir().unwrap();
    for (device, last_step) in [(&cpu, 1), (&gpu, 3)] {
        start(&experiment, options(mixed.path(), last_step), device).run().1.unwrap();
    }
    let [mixed, alone] = [&mixed, &alone].map(|out| {
        let mut trainer = start(&experiment, options(out.path(), 4), &cpu);
        trainer.train().unwrap();
        trainer
    });
    assert_same_weights(&mixed, &alone, if gpu.name().starts_with("cuda") { 2e-3 } else { 1e-5 });
}

/// Upsampling the whole batch exceeds the adapter's largest buffer. Pooling undoes it exactly.
#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs wgpu"]
fn wgpu_recovers_from_a_refused_buffer_with_an_unchanged_result() {
    use gantrain_engine::{Attempt, RunMode};
    use gantrain_fit::Task;
    use gantrain_graph::Tensor;

    const SIDE: usize = 1024;
    let (gpu, largest) = gantrain_device::gpu::testing::gpu_without_tensor_limit();
    let experiment = tiny(&[]);
    let out = tempfile::tempdir().unwrap();
    let mut trainer = start(&experiment, options(out.path(), 1), &gpu);
    let batch_size = largest as usize / (16 * SIDE * SIDE) + 2;
    let value = |sample: usize, index: usize| (sample + index % 1000) as f64;
    let seen = std::cell::Cell::new(0);
    let wrong = std::cell::Cell::new(0);
    let work = |attempt: &mut Attempt| {
        seen.set(0);
        let output = Tensor::from_fn([1, SIDE, SIDE], value).upsample2x().avg_pool2x();
        let mut check = |_, actual: f64| {
            let index = seen.replace(seen.get() + 1);
            let expected = value(index / (SIDE * SIDE), index % (SIDE * SIDE));
            wrong.set(wrong.get() + usize::from(actual != expected));
        };
        attempt.infer("sample", &[output], &mut check, &drop)
    };
    let task = Task {
        step: 1,
        stage: "test",
        run_mode: RunMode::Sampling,
        batch_size,
        samples: batch_size,
        memory_only: false,
        accepts_batch: None,
        state: &trainer.state,
        work: &work,
    };
    trainer.executor.run(&task, &mut trainer.log.logger).unwrap();

    assert_eq!((seen.get(), wrong.get()), (batch_size * SIDE * SIDE, 0));
    assert_eq!(events(out.path(), "out_of_memory")[0]["memory"], "device");
    assert_eq!(events(out.path(), "remedy")[0]["remedy"], "split");
}
