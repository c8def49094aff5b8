//! Computes one step under two different plans, and compares the gradients.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use gantrain_device::{Device, DeviceError, Precision, SavedTensor};
use gantrain_engine::{Commit, Outcome, Plans, State};
use gantrain_fit::{Executor, FitFile, FitPolicy, Listener, Task};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_recipe::{Experiment, SchedulePoint};

use crate::run::start::import_record;
use crate::run::step_context::StepContext;

const F64_BOUND: f64 = 1e-9;
const TIMES_JITTER: f64 = 10.0;
/// The last of 16 bits is so large that ten times its effect would pass anything.
const HALF_BOUND: f64 = 0.05;
/// In a small network, rounding flips a ReLU only now and then. If the other plan has, a few
/// jitters may not. They stop as soon as one explains the difference.
const MOST_JITTERS: u64 = 32;

pub struct Comparison {
    pub update: &'static str,
    pub stage: String,
    pub fitted: Plans,
    pub other: Plans,
    /// The norm of the difference between the gradients, relative to the fitted plan's gradient
    /// norm.
    pub difference: f64,
    /// The same measure for inputs that differ in their last digit. It is not measured in f64.
    pub jitter: Option<f64>,
    pub precision: Precision,
}

impl Comparison {
    pub fn bound(&self) -> f64 {
        // Summing in another order rounds too, however little the inputs matter.
        let bound =
            self.jitter.map_or(F64_BOUND, |jitter| TIMES_JITTER * jitter.max(f32::EPSILON.into()));
        if self.precision.half().is_some() { bound.min(HALF_BOUND) } else { bound }
    }

    pub fn agrees(&self) -> bool {
        self.difference <= self.bound()
    }
}

/// Takes a step of the run's last stage from fresh weights, and reports on each update.
pub fn verify(
    experiment: &Experiment,
    fit_file: Option<&Path>,
    device: &Device,
    listener: &mut dyn Listener,
    report: &mut dyn FnMut(&Comparison),
) -> Result<()> {
    let Experiment { config, recipe, .. } = experiment;
    let imported = import_record(fit_file, &config.fit)?;
    if let Some((file, deviation)) = fit_file.zip(imported.deviations.first()) {
        return Err(bad_input!(
            "{} is not exact ({deviation}), so there is nothing to prove. Leave out --fit to check an exact plan",
            file.display()
        ));
    }
    let dataset = experiment.dataset(device)?;
    let epoch = dataset.fingerprint().images as u64;
    let key = RngKey::new(config.train.seed);
    let stage = recipe
        .stage(SchedulePoint::after(last_planned(experiment, epoch, fit_file, &imported)?, epoch));

    let mut policy = FitPolicy::new(fit_file.is_none(), &config.fit, device);
    let mut record = FitFile::default();
    policy.remedies.retain(|remedy| remedy.is_exact());
    record.import_plans(imported.for_rank(device.rank()), device.limit().bytes);
    let mut executor = Executor::new(device.clone(), policy, record, Vec::new());
    let mut loader = experiment.loader(dataset, device)?;
    let mut state = State::default();
    let mut context = StepContext {
        executor: &mut executor,
        listener,
        loader: &mut loader,
        device,
        stage: &*stage,
        step: 1,
        steps_taken: 0,
        key,
    };
    context.prepare(&mut state)?;
    let batch = context.load(&state, 0, None)?;
    let spec = stage.spec();
    for &update in &spec.updates {
        while device.precision() == Precision::Fp16
            && let Some(outcome) = context.compute(&update, &batch, &state)?
            && let Some(scale) = outcome.lowered_loss_scale()
        {
            state.loss_scales.insert(update.name.to_owned(), scale);
        }
        let outcome = context.with_task(&update, &batch, &state, |executor, task, listener| {
            compare(executor, task, (update.name, update.batch_shrink), device, listener, report)
        })?;
        context.commit(&spec, &mut Commit::new(update, outcome, &state), &mut state)?;
    }
    Ok(())
}

/// The image count midway through the last stage, or the last one that the file has plans for. At a
/// stage's very start, a layer that is fading in has no gradient.
fn last_planned(
    experiment: &Experiment,
    epoch: u64,
    file: Option<&Path>,
    record: &FitFile,
) -> Result<u64> {
    let recipe = &experiment.recipe;
    let boundaries = [recipe.stage_starts(epoch), vec![recipe.total_images(epoch)]].concat();
    let mut middles = boundaries.windows(2).map(|ends| ends[0].midpoint(ends[1])).rev();
    let found = middles.find(|&images| {
        file.is_none()
            || !record.plans(&recipe.stage(SchedulePoint::after(images, epoch)).name()).is_empty()
    });
    found.ok_or_else(|| {
        bad_input!(
            "{} has no plan for any stage of this config; give the fit.toml of one of its runs",
            file.unwrap_or(Path::new("")).display()
        )
    })
}

/// Compares one update under two plans. Returns the last outcome computed, under either.
fn compare(
    executor: &mut Executor,
    task: &Task,
    (update, batch_shrink): (&'static str, usize),
    device: &Device,
    listener: &mut dyn Listener,
    report: &mut dyn FnMut(&Comparison),
) -> Result<Outcome> {
    let outcome = executor.run(task, listener)?.expect("no inexact remedy is allowed");
    ensure!(
        outcome.gradient_norm.is_finite(),
        "the {update}'s gradient is {} from the start, so no plans can be compared",
        outcome.gradient_norm
    );
    let reference = Reference::set_aside(outcome, device)?;
    let [fitted, other] = executor.other_plans(task, (task.samples / batch_shrink).max(1));
    if let Some(pass) = fitted.keys().find(|&pass| fitted[pass] == other[pass]) {
        return Err(bad_input!(
            "the {pass} pass has only one plan that can run, and two identical plans prove nothing. Allow more memory, or more of split, recompute, offload and tile in `fit.remedies`"
        ));
    }
    let compute = |plans: &Plans, jitter| {
        let plans = executor.plans(task).into_iter().chain(plans.clone()).collect();
        let outcome = device.retry_autotune(|| Ok(executor.attempt(task, &plans, jitter).1?))?;
        anyhow::Ok((reference.distance_to(&outcome, device)?, outcome))
    };
    let (difference, mut outcome) = compute(&other, None)?;
    let mut comparison = Comparison {
        update,
        stage: task.stage.to_owned(),
        fitted,
        other,
        difference,
        jitter: None,
        precision: device.precision(),
    };
    for round in (0..MOST_JITTERS).filter(|_| device.precision() != Precision::F64) {
        drop(outcome);
        let jitter;
        (jitter, outcome) = compute(&comparison.fitted, Some(RngKey::new(round)))?;
        comparison.jitter = Some(comparison.jitter.unwrap_or(0.0).max(jitter));
        if comparison.agrees() {
            break;
        }
    }
    report(&comparison);
    Ok(outcome)
}

/// The fitted plan's gradients, offloaded if possible, to leave the other plan the same room.
struct Reference {
    gradients: BTreeMap<String, SavedTensor>,
    norm: f64,
}

impl Reference {
    fn set_aside(outcome: Outcome, device: &Device) -> Result<Self, DeviceError> {
        let norm = outcome.gradient_norm;
        let gradients = BTreeMap::from_iter(outcome.into_gradients());
        gradients
            .values()
            .filter(|_| device.offload_target().is_some())
            .try_for_each(|gradient| gradient.offload(device))?;
        Ok(Self { gradients, norm })
    }

    fn distance_to(&self, outcome: &Outcome, device: &Device) -> Result<f64, DeviceError> {
        if !outcome.gradients().map(|(name, _)| name).eq(self.gradients.keys()) {
            return Ok(f64::INFINITY);
        }
        let mut squares = 0.0;
        for ((_, theirs), ours) in outcome.gradients().zip(self.gradients.values()) {
            let difference = device.add(ours.load(device)?, &theirs.load(device)?, -1.0)?;
            squares += device.fetch_one(&device.sum_of_squares(&[&difference])?)?.sum();
        }
        Ok(if squares == 0.0 { 0.0 } else { squares.sqrt() / self.norm })
    }
}

#[test]
fn work_that_depends_on_the_plan_is_caught() {
    use gantrain_device::ConvConfig;
    use gantrain_engine::{Attempt, ModelSpec, Pass, RunMode, Update};
    use gantrain_fit::NoListener;
    use gantrain_graph::nn::VarBuilder;
    use gantrain_graph::{Adam, Init};

    for (precision, error, agrees) in [
        (Precision::F64, 0.0, true),
        (Precision::F64, 1e-7, false),
        (Precision::F32, 0.0, true),
        (Precision::F32, 1e-5, false),
    ] {
        let device = Device::for_tests(precision);
        let vb = VarBuilder::new();
        vb.get(&[8], "w", Init::Constant(1.0));
        let spec = ModelSpec::new(&vb, &[Update::new("w", "w", Adam::new(0.1, 0.0, 0.9))]);
        let mut state = State::default();
        state.prepare(&device, &spec, RngKey::new(0)).unwrap();
        let work = |attempt: &mut Attempt| {
            attempt.pass("pass", |pass| {
                pass.accumulate(&mut |Pass { tape, .. }| {
                    let noise = |sample, index| RngKey::new(1).at(sample).at(index).normal();
                    let x = tape.input([8, 1, 1], &noise)?;
                    let scale = 1.0 + error * x.dims()[0] as f64;
                    let weight = tape.param(&spec.params[0])?;
                    let losses = tape.conv(x, weight, None, ConvConfig::zeros(1, 0), scale)?;
                    tape.minimize("loss", &losses, 1.0, 1.0)
                })
            })
        };
        let task = Task {
            step: 1,
            stage: "",
            run_mode: RunMode::from(&spec.updates[0]),
            batch_size: 6,
            samples: 6,
            memory_only: false,
            accepts_batch: None,
            state: &state,
            work: &work,
        };
        let mut executor = Executor::fitting(&device, &Default::default());
        let mut verdict = None;
        compare(&mut executor, &task, ("w", 1), &device, &mut NoListener, &mut |comparison| {
            verdict = Some(comparison.agrees())
        })
        .unwrap();
        assert_eq!(verdict, Some(agrees), "{precision:?} with an error of {error}");
    }
}
