//! On a card that really computes.

use gantrain_device::Precision;

use super::*;

fn assert_same_weights(actual: &Trainer, expected: &Trainer, bound: f64) {
    let values = |trainer: &Trainer| {
        trainer
            .state
            .weights
            .values()
            .flat_map(|weight| weight.array.to_vec(&trainer.device))
            .collect::<Vec<_>>()
    };
    let worst =
        values(actual).iter().zip(values(expected)).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(worst <= bound, "weights differ by {worst:e}");
}

#[test]
#[ignore = "needs a card"]
fn a_run_moves_between_the_cpu_and_a_gpu() {
    // A large epsilon keeps Adam from turning the rounding in a tiny gradient into a whole step.
    let experiment =
        tiny(&["model.resolution=4", "optimizer.epsilon=0.01", "optimizer.learning_rate=0.05"]);
    let (cpu, gpu) = (Device::for_tests(Precision::F32), Device::gpu_for_tests().unwrap());
    let (mixed, alone) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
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
    use gantrain_engine::nn;
    use gantrain_engine::{Attempt, RunMode};
    use gantrain_fit::Task;

    const SIDE: usize = 1024;
    let (gpu, largest) = gantrain_device::gpu::testing::gpu_without_array_limit();
    let (experiment, out) = (tiny(&[]), tempfile::tempdir().unwrap());
    let mut trainer = start(&experiment, options(out.path(), 1), &gpu);
    let batch_size = largest as usize / (16 * SIDE * SIDE) + 2;
    let value = |sample: usize, index: usize| (sample + index % 1000) as f64;
    let (seen, wrong) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let work = |attempt: &mut Attempt| {
        seen.set(0);
        attempt.pass("sample", |pass| {
            let there_and_back =
                |tape: &mut _, x| nn::upsample(tape, x).and_then(|x| nn::downsample(tape, x));
            pass.each_chunk(true, |pass| {
                let output = pass.map(&pass.input([1, SIDE, SIDE], value)?, there_and_back)?;
                pass.show(&output, |actual| {
                    let index = seen.replace(seen.get() + 1);
                    wrong.set(
                        wrong.get()
                            + usize::from(
                                actual != value(index / (SIDE * SIDE), index % (SIDE * SIDE)),
                            ),
                    );
                })
            })
        })
    };
    let task = Task {
        step: 1,
        stage: "test",
        role: RunMode::Sampling,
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
