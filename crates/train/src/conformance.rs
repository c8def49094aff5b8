//! Checks that a recipe keeps gantrain's promises: the same gradients under every plan, the same
//! bits after a resume, and real memory within the dry run's.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gantrain_device::{Device, DeviceError, Precision, meter};
use gantrain_engine::{Attempt, Commit, Offload, Outcome, PENALTY, Plan, Plans, RunMode, State};
use gantrain_fit::{Executor, NoListener, SAMPLE};
use gantrain_host::random::RngKey;
use gantrain_host::size::{KIB, Size};
use gantrain_recipe::{Batch, Experiment, SchedulePoint};

use crate::checkpoint::store;
use crate::folder::CHECKPOINTS;
use crate::log::logger::Silent;
use crate::run::step_context::StepContext;
use crate::{Options, Trainer};

const BETWEEN_PLANS: f64 = 1e-9;
/// Small allocations that no operation reserves. A budget has a wider margin for them.
const BOOKKEEPING: u64 = 256 * KIB;
/// Small enough to cut the pictures of a quick test, and no power of two, so that tiles are uneven.
const TILE: u64 = 3000;
const RESUMED_STEPS: u64 = 3;

/// `open` reads the config afresh, in f64. The process must have no other busy thread, since
/// memory is counted for all of it.
pub fn check_recipe(open: &dyn Fn() -> Result<Experiment>) -> Result<()> {
    let device = Device::unlimited(Precision::F64)?;
    check_stages(&open()?, &device)?;
    check_resume(open, &device)
}

/// Checks each stage at its midpoint, where a layer that fades in has a gradient.
fn check_stages(experiment: &Experiment, device: &Device) -> Result<()> {
    let Experiment { config, recipe, .. } = experiment;
    let dataset = experiment.dataset(device)?;
    let epoch = dataset.fingerprint().images as u64;
    let mut loader = experiment.loader(dataset, device)?;
    let boundaries = [recipe.stage_starts(epoch), vec![recipe.total_images(epoch)]].concat();
    for ends in boundaries.windows(2) {
        let stage = &*recipe.stage(SchedulePoint::after(ends[0].midpoint(ends[1]), epoch));
        let key = RngKey::new(config.train.seed);
        let mut context = StepContext {
            executor: &mut Executor::fitting(device, &config.fit),
            listener: &mut NoListener,
            loader: &mut loader,
            device,
            stage,
            step: 1,
            steps_taken: 0,
            key,
        };
        let mut state = State::default();
        context.prepare(&mut state)?;
        let batch = context.load(&state, 0, None)?.images;
        ensure!(batch.size() >= 3, "the check needs a batch of at least 3, to split it unevenly");

        let updates = stage.spec().updates;
        for update in &updates {
            let work = Work {
                state: &state,
                run_mode: RunMode::from(update),
                pass: update.name,
                samples: batch.size(),
                compute: &|attempt, _| {
                    attempt.train(&updates, update.name, &|step| stage.step(step, &batch))
                },
            };
            // The `shrink-batch` remedy may choose any of these sizes.
            for samples in (1..batch.size()).filter(|&size| stage.accepts_batch(size)) {
                Work { samples, ..work }.attempt(&device.dry_run(), Plan::default())?;
            }
            let outcome = work.check(device);
            let outcome = outcome
                .with_context(|| format!("the update `{}` at {}", update.name, stage.name()))?;
            Commit::new(*update, outcome, &state).apply(device, &mut state)?;
        }
        state.end_step();

        let request = stage.preview_request(3);
        let images = request.map(|request| loader.load_preview(request, device)).transpose()?;
        let batch = images.map(|images| Batch::new(images, key));
        let samples = batch.as_ref().map_or(3, Batch::size);
        let work = Work {
            state: &state,
            run_mode: RunMode::Sampling,
            pass: SAMPLE,
            samples,
            compute: &|attempt, probe| {
                let strip = stage.preview(samples, batch.as_ref(), key);
                let mut counts = vec![0; strip.len()];
                // Keeping the pixels would take memory that the dry run does not know of.
                let mut write = |place: usize, value: f64| {
                    counts[place] += 1;
                    *probe += value * key.at(place).at(counts[place]).uniform();
                };
                attempt.infer(SAMPLE, &strip, &mut write, &drop)
            },
        };
        work.check(device).with_context(|| format!("the preview at {}", stage.name()))?;
    }
    Ok(())
}

/// An update or a preview.
struct Work<'w> {
    state: &'w State,
    run_mode: RunMode,
    pass: &'static str,
    samples: usize,
    /// Runs the work. A preview adds a weighted sum of its pixels to the `f64`, as a checksum.
    compute: &'w dyn Fn(&mut Attempt, &mut f64) -> Result<(), DeviceError>,
}

type Results = BTreeMap<String, Vec<f64>>;

impl Work<'_> {
    fn check(&self, device: &Device) -> Result<Outcome> {
        let (outcome, probe) = self.attempt(device, Plan::default())?;
        let expected = results(&outcome, probe, device)?;
        let uneven = (2..self.samples).find(|&chunk| !self.samples.is_multiple_of(chunk));
        for chunk in [None, Some(1)].into_iter().chain(uneven.map(Some)) {
            let plain = (0..=Plan::DEEPEST).map(|recompute| (recompute, Offload::Nothing, None));
            let offloading = [
                (Plan::DEEPEST, Offload::Activations, None),
                (u8::from(chunk.is_some()), Offload::Nothing, Some(TILE)),
            ];
            let offloading = offloading.into_iter().filter(|_| device.offload_target().is_some());
            for (recompute, offload, tile) in plain.chain(offloading) {
                let plan = Plan { chunk, recompute, offload, tile, shards: false };
                self.check_plan(device, plan, &expected).with_context(|| format!("with {plan}"))?;
            }
        }
        Ok(outcome)
    }

    fn check_plan(&self, device: &Device, plan: Plan, expected: &Results) -> Result<()> {
        let (dry_run, _) = self.attempt(&device.dry_run(), plan)?;
        let predicted = dry_run.peaks.values().copied().max().unwrap_or(0);
        drop(dry_run);
        let overhead = device.occupied() - meter::live();
        meter::take_highest();
        let (outcome, probe) = self.attempt(device, plan)?;
        let real = meter::take_highest() + overhead;
        ensure!(
            real <= predicted + BOOKKEEPING,
            "it takes {} more memory than its dry run. Does a `Tensor::from_fn` closure allocate?",
            Size(real - predicted)
        );

        let actual = results(&outcome, probe, device)?;
        ensure!(
            actual.keys().eq(expected.keys()),
            "it gives other tensors than the whole batch does"
        );
        let rounding = 1e-14 * norm(expected.values().flatten().copied());
        for ((name, expected), actual) in expected.iter().zip(actual.values()) {
            let size = norm(expected.iter().copied());
            ensure!(size.is_finite(), "{name} is not finite");
            let error = norm(actual.iter().zip(expected).map(|(a, b)| a - b));
            ensure!(
                actual.len() == expected.len() && error <= BETWEEN_PLANS * size + rounding,
                "{name} differs by {error:.1e} from the first result, of size {size:.1e}. A recipe \
                 must keep no state of its own, and take all randomness from its keys"
            );
        }
        Ok(())
    }

    fn attempt(&self, device: &Device, plan: Plan) -> Result<(Outcome, f64)> {
        let plans = Plans::from([self.pass, PENALTY].map(|pass| (pass.to_owned(), plan)));
        let mut attempt =
            Attempt::new(device, self.state, &plans, self.run_mode, self.samples).memory_only(true);
        let mut probe = 0.0;
        (self.compute)(&mut attempt, &mut probe)?;
        Ok((attempt.finish()?, probe))
    }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

fn results(outcome: &Outcome, probe: f64, device: &Device) -> Result<Results> {
    let mut results = Results::from([("the preview".to_owned(), vec![probe])]);
    results.extend(
        outcome.losses.iter().map(|(name, &loss)| (format!("the loss `{name}`"), vec![loss])),
    );
    let gradients = outcome
        .gradients()
        .map(|(name, gradient)| (format!("the gradient of `{name}`"), gradient.clone()));
    let buffers = outcome.staged().map(|(name, value)| (format!("`{name}`"), value.clone()));
    for (name, tensor) in gradients.chain(buffers) {
        let values = results.entry(name).or_default();
        tensor.fetch(device)?.for_each(|value| values.push(value));
    }
    Ok(results)
}

/// One run goes straight through. The other is stopped after every update.
fn check_resume(open: &dyn Fn() -> Result<Experiment>, device: &Device) -> Result<()> {
    let train = |out: &Path, is_interrupted: bool| loop {
        let options = Options {
            out: out.into(),
            auto_fit: false,
            last_step: Some(RESUMED_STEPS),
            fit_file: None,
            allows_changed_data: false,
            branch: None,
            worker_exit: None,
        };
        let experiment = open()?;
        let mut silent = Silent;
        let mut trainer = Trainer::start(&experiment, options, device.clone(), &mut silent)?;
        trainer.updates_until_stop = is_interrupted.then_some(1);
        match trainer.run().1 {
            Err(error) if error.downcast_ref() == Some(&DeviceError::Stopped) => {}
            result => {
                result?;
                let newest =
                    store::list(&out.join(CHECKPOINTS))?.pop().context("nothing was saved")?;
                return anyhow::Ok([
                    fs::read(newest.join(store::WEIGHTS))?,
                    fs::read(newest.join(store::OPTIMIZER))?,
                ]);
            }
        }
    };
    let folder = tempfile::tempdir()?;
    ensure!(
        train(&folder.path().join("whole"), false)? == train(&folder.path().join("resumed"), true)?,
        "a resumed run ends with other weights. A recipe must keep its state in buffers"
    );
    Ok(())
}
