//! Tries what a run will need before it trains, so that a run that cannot finish says so at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use gantrain_data::Loader;
use gantrain_device::Device;
use gantrain_engine::{Commit, Outcome, State};
use gantrain_eval::InceptionFile;
use gantrain_fit::SAMPLE;
use gantrain_fit::{self as fit, Executor, Listener, NoListener};
use gantrain_host::random::RngKey;
use gantrain_host::size::Size;
use gantrain_recipe::{Experiment, Recipe, SchedulePoint};

use crate::folder::CHECKPOINTS;
use crate::log::logger::Event;
use crate::run::step_context::StepContext;
use crate::run::trainer::Trainer;

/// A run with fewer steps left than this gets only the dry run.
const FEWEST_STEPS: u64 = 100;

/// A stage, as far as the run goes through it.
#[derive(Clone, Copy)]
pub struct StageSpan {
    pub start: u64,
    pub end: u64,
    pub steps: u64,
    pub epoch: u64,
}

impl StageSpan {
    /// The spans left for a run that has seen `images_seen` images and may take `steps_left` more
    /// steps.
    pub fn all_ahead(
        recipe: &dyn Recipe,
        epoch: u64,
        images_seen: u64,
        mut steps_left: u64,
    ) -> Vec<Self> {
        let ends =
            recipe.stage_starts(epoch).into_iter().skip(1).chain([recipe.total_images(epoch)]);
        let mut start = images_seen;
        let span = |end: u64| {
            let batch_size =
                recipe.stage(SchedulePoint::after(start, epoch)).request().batch_size as u64;
            let steps = end
                .saturating_sub(start)
                .div_ceil(batch_size)
                .next_multiple_of(recipe.schedule_period())
                .min(steps_left);
            let span = Self { start, end: start + steps * batch_size, steps, epoch };
            (start, steps_left) = (span.end, steps_left - steps);
            span
        };
        ends.map(span).filter(|span| span.steps > 0).collect()
    }

    pub fn position(self) -> SchedulePoint {
        SchedulePoint::after(self.start, self.epoch)
    }
}

pub struct Preflight<'r> {
    pub experiment: &'r Experiment,
    pub loader: &'r mut Loader,
    pub inception: Option<&'r InceptionFile>,
    pub device: &'r Device,
    pub key: RngKey,
    pub step: u64,
}

/// Seconds for each pass. Sampling's are extrapolated to a whole preview.
pub type Seconds = BTreeMap<&'static str, f64>;

/// Forwards every event but inexact remedies, which a preflight does not apply to the run.
struct ExactOnly<'l>(&'l mut dyn Listener);

impl Listener for ExactOnly<'_> {
    fn notify(&mut self, step: u64, event: fit::Event) -> Result<()> {
        match event {
            fit::Event::Remedy { remedy, .. } if !remedy.is_exact() => Ok(()),
            event => self.0.notify(step, event),
        }
    }
}

impl Preflight<'_> {
    /// Goes through every span on a meta device, as if `held` bytes were free. Returns the fork of
    /// `executor` that did so, and the final size of a checkpoint.
    pub fn dry_run(
        &mut self,
        executor: &Executor,
        spans: &[StageSpan],
        held: u64,
    ) -> Result<(Executor, u64)> {
        let mut fork = executor.fork(self.device.meta_with_limit(held));
        let mut state = State::default();
        spans.iter().try_for_each(|&span| {
            self.run_stage(&mut fork, &mut NoListener, &mut state, span, true).map(drop)
        })?;
        Ok((fork, state.stored_bytes(self.device)))
    }

    /// Takes a step if `trains`, which changes `state`. Then it samples and evaluates with long
    /// loops cut short, and reads the state as saving does.
    pub fn run_stage(
        &mut self,
        executor: &mut Executor,
        listener: &mut dyn Listener,
        state: &mut State,
        span: StageSpan,
        trains: bool,
    ) -> Result<Seconds> {
        let stage = self.experiment.recipe.stage(span.position());
        let device = executor.device().clone();
        let mut seconds = Seconds::new();
        let mut context = StepContext {
            executor,
            listener: &mut ExactOnly(listener),
            loader: self.loader,
            device: self.device,
            stage: &*stage,
            step: self.step,
            key: self.key,
        };
        context.prepare(state)?;
        for update in stage.spec().updates.into_iter().filter(|_| trains) {
            let outcome = loop {
                let batch = context.load(span.start, None)?;
                if let Some(outcome) = context.compute(&update, &batch, state)? {
                    break outcome;
                }
            };
            let shares = shares(&outcome);
            let started = Instant::now() - outcome.duration;
            context.commit(&mut Commit::new(update, outcome, state), state)?;
            seconds.extend(
                shares
                    .into_iter()
                    .map(|(pass, share)| (pass, share * started.elapsed().as_secs_f64())),
            );
        }
        if trains {
            state.end_step();
        }
        let done = Cell::new(1.0);
        let (_, outcome) =
            context.preview(state, self.experiment.config.train.sample_count, true, &|share| {
                done.set(share)
            })?;
        seconds.insert(SAMPLE, outcome.duration.as_secs_f64() / done.get());
        let eval = &self.experiment.config.eval;
        if eval.every > 0 {
            context.evaluate(state, eval, self.inception, true, &drop)?;
        }
        context.retry("checkpoint", "saving a checkpoint", |_| {
            Ok(state.tensors().try_for_each(|tensor| tensor.fetch(&device).map(drop))?)
        })?;
        Ok(seconds)
    }
}

fn shares(outcome: &Outcome) -> Seconds {
    let total: f64 = outcome.seconds.values().sum();
    outcome.seconds.iter().map(|(&pass, seconds)| (pass, seconds / total)).collect()
}

impl Trainer<'_> {
    /// Dry-runs every stage. Then whatever the first step will not try is tried for real: the last
    /// stage, sampling and saving. Only the plans are kept.
    pub(crate) fn run_preflight(&mut self) -> Result<()> {
        if !self.options.auto_fit || self.is_done() || self.prepared_stage.is_some() {
            return Ok(());
        }
        let experiment = self.experiment;
        let step = self.progress.step + 1;
        let held = self.state.bytes_on_device(&self.device);
        let steps_left = self.options.last_step.map_or(u64::MAX, |last| last - self.progress.step);
        let spans = StageSpan::all_ahead(
            &*experiment.recipe,
            self.data.images as u64,
            self.progress.images,
            steps_left,
        );
        let Some(&last) = spans.last() else { return Ok(()) };
        let mut preflight = Preflight {
            experiment,
            loader: &mut self.loader,
            inception: self.inception.as_ref(),
            device: &self.device,
            key: self.key,
            step,
        };
        let (dry_executor, checkpoint_bytes) = preflight.dry_run(&self.executor, &spans, held)?;
        let known = self.executor.record().deviations.len();
        for deviation in &dry_executor.record().deviations[known..] {
            self.log.logger.display.line(&format!(
                "WARNING: at {} no exact remedy will be enough; expect this: {}",
                deviation.stage, deviation.change
            ));
        }
        let needed =
            checkpoint_bytes * (experiment.config.train.keep_checkpoints.max(1) as u64 + 1);
        if let Some(free) =
            gantrain_host::files::free_space(self.folder.root()).filter(|&free| free < needed)
        {
            self.log.logger.display.line(&format!(
                "WARNING: {} may need {}, and the disk has {} free; see `train.keep_checkpoints`",
                self.folder.path(CHECKPOINTS).display(),
                Size(needed),
                Size(free)
            ));
        }
        drop(dry_executor);

        let stage = experiment.recipe.stage(last.position()).name();
        if spans.iter().map(|span| span.steps).sum::<u64>() < FEWEST_STEPS
            || self.executor.record().has_fitted(&stage, SAMPLE)
        {
            return Ok(());
        }
        self.heartbeat.set_position(step, &stage);
        self.log.logger.event(step, Event::Preflight { stage })?;
        // Training a later stage overwrites the state, which is then read again from the
        // checkpoint.
        let trains = spans.len() > 1;
        let mut fork = self.executor.fork(self.device.clone());
        self.saving.torn = trains;
        let performed =
            preflight.run_stage(&mut fork, &mut self.log.logger, &mut self.state, last, trains);
        self.executor.adopt_plans(&fork);
        performed?;
        if trains {
            self.state = State::default();
            let restored = self.device.retry_autotune(|| {
                self.saving.checkpoints.restore(&self.device, self.executor.room_for_state())
            })?;
            (self.state, self.saving.torn) =
                (restored.map(|restored| restored.state).unwrap_or_default(), false);
        }
        self.save_new_plans()
    }
}
