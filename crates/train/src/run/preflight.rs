//! Tries what a run will need before it trains, so that a run that cannot finish says so at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use gantrain_config::Config;
use gantrain_data::Loader;
use gantrain_device::{Device, Traffic};
use gantrain_engine::{Commit, Outcome, State, Update};
use gantrain_eval::MetricWeights;
use gantrain_fit::SAMPLE;
use gantrain_fit::{self as fit, DoesNotFit, Executor, Listener, NoListener};
use gantrain_host::random::RngKey;
use gantrain_host::size::Size;
use gantrain_recipe::{Experiment, Recipe, SchedulePoint};
use gantrain_weights::InitialWeights;

use crate::folder::CHECKPOINTS;
use crate::log::event::Event;
use crate::run::step_context::StepContext;
use crate::run::trainer::Trainer;

/// A run with fewer steps left than this gets only the dry run.
pub const FEWEST_STEPS: u64 = 100;
/// Each round raises the budget to what one more pass needs.
const MOST_ROUNDS: usize = 64;

/// Weights that only a preflight trains. It takes no other kind, so it cannot change a run's.
#[derive(Default)]
struct TrialState(State);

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
    pub metric_weights: &'r MetricWeights,
    pub device: &'r Device,
    pub key: RngKey,
    pub step: u64,
}

/// Seconds for each pass, in an average step. Sampling's are extrapolated to a whole preview.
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
    /// Goes through every span on a meta device, as if `held` bytes were free and the limit were
    /// `extra` higher. Returns the fork of `executor` that did so, and the final size of a checkpoint.
    pub fn dry_run(
        &mut self,
        executor: &Executor,
        spans: &[StageSpan],
        held: u64,
        extra: u64,
    ) -> Result<(Executor, u64)> {
        let mut fork = executor.fork(self.device.meta_with_limit(held, extra));
        let mut state = TrialState::default();
        spans.iter().try_for_each(|&span| {
            self.run_on(&mut fork, &mut NoListener, &mut state, span, true).map(drop)
        })?;
        Ok((fork, state.0.stored_bytes(self.device)))
    }

    /// If the error advises a budget, makes that one in which all of `spans` train exactly.
    pub fn with_budget_advice(
        &mut self,
        mut error: anyhow::Error,
        executor: &Executor,
        spans: &[StageSpan],
        held: u64,
    ) -> anyhow::Error {
        if let Some(shortage) = error.downcast_mut::<DoesNotFit>()
            && let Some(needed) = shortage.needed(self.device.limit().memory)
            && let Some(enough) = self.enough_for(&executor.exact_fork(), spans, held, needed)
        {
            shortage.cover_schedule(enough);
        }
        error
    }

    fn enough_for(
        &mut self,
        executor: &Executor,
        spans: &[StageSpan],
        held: u64,
        mut needed: u64,
    ) -> Option<u64> {
        let limit = self.device.limit();
        // The last stage usually needs the most, which saves the others their rounds.
        let mut waiting = vec![spans, std::slice::from_ref(spans.last()?)];
        waiting.dedup_by_key(|spans| spans.len());
        for _ in 0..MOST_ROUNDS {
            let Some(spans) = waiting.last() else {
                let is_on_gpu = self.device.is_on_gpu();
                return Some(if is_on_gpu {
                    needed
                } else {
                    self.loader.budget_for(needed, limit.bytes)
                });
            };
            match self.dry_run(executor, spans, held, needed.saturating_sub(limit.bytes)) {
                Ok(_) => drop(waiting.pop()),
                Err(error) => {
                    let more = error.downcast_ref::<DoesNotFit>()?.needed(limit.memory)?;
                    needed = more.max(needed).saturating_add(needed / 256);
                }
            }
        }
        None
    }

    /// From fresh weights, takes a step if `trains`. Then it samples and evaluates with long loops
    /// cut short, and reads the state as saving does.
    pub fn run_stage(
        &mut self,
        executor: &mut Executor,
        listener: &mut dyn Listener,
        span: StageSpan,
        trains: bool,
    ) -> Result<Seconds> {
        self.run_on(executor, listener, &mut TrialState::default(), span, trains)
    }

    fn run_on(
        &mut self,
        executor: &mut Executor,
        listener: &mut dyn Listener,
        TrialState(state): &mut TrialState,
        span: StageSpan,
        trains: bool,
    ) -> Result<Seconds> {
        let stage = self.experiment.recipe.stage(span.position());
        let device = executor.device().clone();
        let mut context = StepContext {
            executor,
            listener: &mut ExactOnly(listener),
            loader: self.loader,
            device: self.device,
            stage: &*stage,
            step: self.step,
            steps_taken: 0,
            key: self.key,
        };
        context.prepare(state)?;
        let mut seconds = if trains {
            take_step(&mut context, state, span, &mut |_| ())?
        } else {
            Seconds::new()
        };
        let done = Cell::new(1.0);
        let (_, outcome) =
            context.preview(state, self.experiment.config.train.sample_count, true, &|share| {
                done.set(share)
            })?;
        seconds.insert(SAMPLE, outcome.duration.as_secs_f64() / done.get());
        let eval = &self.experiment.config.eval;
        if eval.every > 0 {
            context.evaluate(state, &eval.in_training(), self.metric_weights, true, &drop)?;
        }
        context.retry("checkpoint", "saving a checkpoint", |_| {
            let own = state.tensors().filter(|tensor| tensor.owner().is_none());
            Ok(own
                .flat_map(|tensor| tensor.fetch_in_pieces(&device).take(1))
                .try_for_each(|piece| piece.map(drop))?)
        })?;
        Ok(seconds)
    }

    /// What a rank sums and broadcasts in an average step of this span, under the executor's plans.
    pub fn traffic(&mut self, executor: &Executor, span: StageSpan) -> Result<Traffic> {
        let device = self.device.dry_run();
        let mut context = StepContext {
            executor: &mut executor.fork(device.clone()),
            listener: &mut NoListener,
            loader: self.loader,
            device: self.device,
            stage: &*self.experiment.recipe.stage(span.position()),
            step: self.step,
            steps_taken: 0,
            key: self.key,
        };
        let mut state = State::default();
        context.prepare(&mut state)?;
        let (mut before, mut mean) = (Traffic::default(), Traffic::default());
        take_step(&mut context, &mut state, span, &mut |update| {
            let now = device.ranks().traffic();
            mean.collectives += (now.collectives - before.collectives).div_ceil(update.every);
            mean.bytes += (now.bytes - before.bytes) / update.every;
            before = now;
        })?;
        Ok(mean)
    }
}

fn take_step(
    context: &mut StepContext,
    state: &mut State,
    span: StageSpan,
    after: &mut dyn FnMut(&Update),
) -> Result<Seconds> {
    let mut seconds = Seconds::new();
    let spec = context.stage.spec();
    for &update in &spec.updates {
        let outcome = loop {
            let batch = context.load(state, span.start, None)?;
            if let Some(outcome) = context.compute(&update, &batch, state)? {
                break outcome;
            }
        };
        let shares = shares(&outcome);
        let started = Instant::now() - outcome.duration;
        context.commit(&spec, &mut Commit::new(update, outcome, state), state)?;
        after(&update);
        let per_step = started.elapsed().as_secs_f64() / update.every as f64;
        for (pass, share) in shares {
            *seconds.entry(pass).or_default() += share * per_step;
        }
    }
    state.end_step();
    Ok(seconds)
}

fn shares(outcome: &Outcome) -> Seconds {
    let total: f64 = outcome.seconds.values().sum();
    outcome.seconds.iter().map(|(&pass, seconds)| (pass, seconds / total)).collect()
}

impl Trainer<'_> {
    fn spans_ahead(&self) -> Vec<StageSpan> {
        let last_step = self.options.last_step.unwrap_or(u64::MAX);
        let steps_left = last_step.saturating_sub(self.progress.step);
        let epoch = self.data.images as u64;
        StageSpan::all_ahead(&*self.experiment.recipe, epoch, self.progress.images, steps_left)
    }

    pub(crate) fn with_budget_advice(&mut self, error: anyhow::Error) -> anyhow::Error {
        if !error.is::<DoesNotFit>() {
            return error;
        }
        let spans = self.spans_ahead();
        let mut preflight = Preflight {
            experiment: self.experiment,
            loader: &mut self.loader,
            metric_weights: &self.metric_weights,
            device: &self.device,
            key: self.key,
            step: self.progress.step + 1,
        };
        let held = self.state.bytes_on_device(&self.device);
        preflight.with_budget_advice(error, &self.executor, &spans, held)
    }

    /// Dry-runs every stage. Then whatever the first step will not try is tried for real: the last
    /// stage, sampling and saving. Only the plans are kept.
    pub(crate) fn run_preflight(&mut self) -> Result<()> {
        if !self.options.auto_fit || self.is_done() || self.prepared_stage.is_some() {
            return Ok(());
        }
        let experiment = self.experiment;
        let step = self.progress.step + 1;
        let held = self.state.bytes_on_device(&self.device);
        let spans = self.spans_ahead();
        let Some(&last) = spans.last() else { return Ok(()) };
        let mut preflight = Preflight {
            experiment,
            loader: &mut self.loader,
            metric_weights: &self.metric_weights,
            device: &self.device,
            key: self.key,
            step,
        };
        let (dry_executor, checkpoint_bytes) =
            preflight.dry_run(&self.executor, &spans, held, 0)?;
        let known = self.executor.record().deviations.len();
        for deviation in &dry_executor.record().deviations[known..] {
            self.log.logger.display.line(&format!(
                "WARNING: at {} no exact remedy will be enough; expect this: {}",
                deviation.stage, deviation.change
            ));
        }
        let Config { train, eval, .. } = &experiment.config;
        let steps = spans.iter().map(|span| span.steps).sum::<u64>();
        let milestones = steps.checked_div(train.keep_every).unwrap_or(0);
        let kept =
            train.keep_checkpoints.max(1) as u64 + milestones + u64::from(eval.best.is_some());
        let needed = checkpoint_bytes.saturating_mul(kept + 1);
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
        let sharers = self.device.ranks().on_host().count as u64;
        fit::check_scratch(&self.device, sharers * dry_executor.most_offloaded(), "this run")?;
        drop(dry_executor);

        let stage = experiment.recipe.stage(last.position()).name();
        let is_untried = !self.executor.record().has_fitted(&stage, SAMPLE);
        if steps < self.fewest_preflight_steps
            || !self.device.ranks().any("preflight", is_untried)?
        {
            return Ok(());
        }
        self.heartbeat.set_position(step, &stage);
        self.log.logger.event(step, Event::Preflight { stage })?;
        // There may be no room for two states. The run has not moved yet, so its own can be read again.
        self.state = State::default();
        let mut fork = self.executor.fork(self.device.clone());
        let tried = preflight.run_stage(&mut fork, &mut self.log.logger, last, spans.len() > 1);
        self.executor.adopt_plans(&fork);
        tried?;
        self.state = self.device.retry_autotune(|| self.read_state())?;
        self.save_new_plans()
    }

    fn read_state(&self) -> Result<State> {
        let (room, is_sharded) = (self.executor.room_for_state(), self.executor.record().sharded);
        let restored = self.saving.checkpoints.restore(&self.device, room, is_sharded)?;
        let position = restored.as_ref().map_or((0, 0), |own| own.info.progress.position());
        ensure!(
            position == self.progress.position(),
            "the run's checkpoint has just been damaged or removed"
        );
        Ok(match restored {
            Some(restored) => restored.state,
            None => {
                let weights =
                    InitialWeights::open(self.experiment)?.load(&|_| true, &self.device, room)?;
                State { weights, ..State::default() }
            }
        })
    }
}
