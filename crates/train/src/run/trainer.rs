//! A run while this process has it open, and the things it does between steps.

use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gantrain_cluster::Heartbeat;
use gantrain_data::{Fingerprint, Loader, ReadImages};
use gantrain_device::{Device, DeviceError, Limit, SavedTensor};
use gantrain_engine::{Plan, State};
use gantrain_eval::{MetricWeights, Scores};
use gantrain_fit::{AuxTask, Deviation, Executor, ending_of};
use gantrain_host::Ending;
use gantrain_host::random::RngKey;
use gantrain_recipe::{Experiment, SchedulePoint, Stage};

use crate::Diverged;
use crate::branch::Parent;
use crate::checkpoint::manifest::CheckpointInfo;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::store::{self, Checkpoints};
use crate::checkpoint::{retention, sharded};
use crate::folder::{FIT, RunFolder, SAMPLES, SCORES};
use crate::log::event::Event;
use crate::log::logger::{Metrics, RunLogger, Status};
use crate::log::scores::ScoreSeries;
use crate::log::status::json_lines;
use crate::run::start::Options;
use crate::run::step_context::StepContext;

pub struct Trainer<'s> {
    pub(crate) experiment: &'s Experiment,
    pub(crate) options: Options,
    pub(crate) device: Device,
    pub(crate) executor: Executor,
    pub(crate) key: RngKey,
    pub(crate) data: Fingerprint,
    pub(crate) parent: Option<Parent>,
    pub(crate) read_images: ReadImages,
    pub(crate) loader: Loader,
    pub(crate) metric_weights: Rc<MetricWeights>,
    /// Declared before `folder`, so that it is dropped while the lock is still held.
    pub(crate) heartbeat: Heartbeat,
    pub(crate) folder: RunFolder,
    pub(crate) state: State,
    pub(crate) progress: Progress,
    pub(crate) prepared_stage: Option<String>,
    /// Stops the run after this many updates, to check that it resumes between any two.
    pub(crate) updates_until_stop: Option<usize>,
    /// A run with fewer steps left than this gets only the preflight's dry run.
    pub(crate) fewest_preflight_steps: u64,
    pub(crate) start: Start,
    pub(crate) saving: Saving,
    pub(crate) log: Logging<'s>,
}

/// Where the run stood when this process took it over.
pub(crate) struct Start {
    pub time: Instant,
    pub first_step: u64,
    pub seconds_before: f64,
}

/// What has been saved, and whether the state is safe to save.
pub(crate) struct Saving {
    pub checkpoints: Checkpoints,
    /// A commit began and has not finished, so the state must not be saved.
    pub torn: bool,
    pub saved_at: Instant,
    pub saved_position: (u64, usize),
    /// The number of deviations in the newest checkpoint.
    pub saved_deviations: usize,
    /// This rank's plans, its number of deviations and its sharding, as `fit.toml` has them.
    pub saved_plans: Option<(Vec<Plan>, usize, bool)>,
    pub last_checkpoint: Option<PathBuf>,
}

pub(crate) struct Logging<'s> {
    pub logger: RunLogger<'s>,
    /// The latest step's metrics, until they are written.
    pub unlogged: Option<Metrics>,
    /// The images and the seconds of the steps since then.
    pub since_last_line: (f64, f64),
    pub last_samples: Option<PathBuf>,
}

/// How a run stands when this process stops training it.
pub struct RunSummary {
    pub finished: bool,
    pub step: u64,
    pub steps_taken: u64,
    pub images: u64,
    pub elapsed: Duration,
    pub recoveries: usize,
    pub deviations: Vec<Deviation>,
    pub limit: Limit,
    /// The highest peak of any pass, by the budget's count.
    pub highest_peak: Option<u64>,
    pub fit_file: PathBuf,
    pub checkpoint: Option<PathBuf>,
    pub samples: Option<PathBuf>,
}

impl<'s> Trainer<'s> {
    pub(crate) fn stage(&self) -> Box<dyn Stage + 's> {
        self.experiment.recipe.stage(SchedulePoint::new(
            self.progress.schedule_images,
            self.progress.step,
            self.data.images as u64,
        ))
    }
    pub(crate) fn step_context<'w>(
        &'w mut self,
        stage: &'w dyn Stage,
        step: u64,
    ) -> (StepContext<'w>, &'w mut State) {
        let Self { executor, log, loader, device, key, state, progress, .. } = self;
        (
            StepContext {
                executor,
                listener: &mut log.logger,
                loader,
                device,
                stage,
                step,
                steps_taken: progress.step,
                key: *key,
            },
            state,
        )
    }

    pub(crate) fn reads_schedule_now(&self) -> bool {
        self.progress.next_update == 0
            && self.progress.step.is_multiple_of(self.experiment.recipe.schedule_period())
    }

    pub(crate) fn total_images(&self) -> u64 {
        self.experiment.recipe.total_images(self.data.images as u64)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.reads_schedule_now() && self.progress.images >= self.total_images()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.is_finished() || self.options.last_step.is_some_and(|last| self.progress.step >= last)
    }

    /// Whether the latest step is the first that this process took.
    pub(crate) fn is_first_step(&self) -> bool {
        self.progress.step == self.start.first_step
    }

    /// Checkpoints say whether a run is exact, so one that lacks a deviation is old too.
    pub(crate) fn checkpoint_is_old(&self) -> Result<bool> {
        let minutes = self.experiment.config.train.checkpoint_minutes;
        let is_old = (minutes > 0.0
            && self.saving.saved_at.elapsed().as_secs_f64() >= 60.0 * minutes)
            || self.executor.record().deviations.len() > self.saving.saved_deviations;
        self.as_on_leader("checkpoint", is_old)
    }

    /// For a choice that depends on a clock or on the run's files.
    fn as_on_leader(&self, purpose: &str, own: bool) -> Result<bool> {
        Ok(self.device.ranks().any(purpose, own && self.device.rank().is_leader())?)
    }

    pub(crate) fn log_metrics(&mut self) -> Result<()> {
        self.log.since_last_line = (0.0, 0.0);
        self.log.unlogged.take().map_or(Ok(()), |metrics| self.log.logger.metrics(&metrics))
    }

    pub(crate) fn show_status(&mut self) {
        let recipe = &self.experiment.recipe;
        let status = Status {
            work_done: recipe.work_until(self.progress.images),
            work_total: recipe.work_until(self.total_images()),
            steps_left: self.options.last_step.map(|last| last.saturating_sub(self.progress.step)),
            limit: self.device.limit(),
        };
        if let Some(metrics) = &self.log.unlogged {
            self.log.logger.display.status(&status, metrics);
        }
    }

    pub(crate) fn save_checkpoint(&mut self) -> Result<()> {
        if self.add_checkpoint()? {
            self.remove_old_checkpoints()?;
        }
        Ok(())
    }

    fn remove_old_checkpoints(&self) -> Result<()> {
        let surplus = retention::surplus(self.folder.root(), &self.experiment.config)?;
        self.saving.checkpoints.remove(&surplus)
    }

    /// Returns whether this rank has saved anything.
    fn add_checkpoint(&mut self) -> Result<bool> {
        let is_leader = self.device.rank().is_leader();
        // Unless the state is sharded, the leader's copy is all that is needed.
        let is_torn = self.saving.torn && (is_leader || self.state.is_sharded());
        let has_moved = self.progress.position() != self.saving.saved_position;
        if self.device.ranks().any("torn", is_torn)? || !self.as_on_leader("moved", has_moved)? {
            return Ok(false);
        }
        self.save_record()?;
        let info = CheckpointInfo {
            progress: self.progress.clone(),
            data: self.data.clone(),
            deviations: self.executor.record().deviations.clone(),
            parent: self.parent.clone(),
        };
        let stage = self.prepared_stage.as_deref().unwrap_or_default();
        let aux_task = AuxTask {
            name: "checkpoint",
            what: "saving a checkpoint",
            stage,
            step: self.progress.step_reached(),
            must_finish: true,
        };
        let device = &self.device.ignoring_signals();
        let logger = &mut self.log.logger;
        if !is_leader {
            let mut fetch = |own: &SavedTensor| {
                self.executor.retry(aux_task, logger, || Ok(own.fetch(device)?))
            };
            return sharded::serve(&self.state, device, &mut fetch).map(|()| false);
        }
        let save =
            || self.saving.checkpoints.save(&self.state, info.clone(), &self.read_images, device);
        let saved = self.executor.retry(aux_task, logger, save);
        let dismissed = sharded::dismiss(device);
        let path = saved?;
        self.saving.saved_deviations = info.deviations.len();
        (self.saving.saved_position, self.saving.saved_at) =
            (self.progress.position(), Instant::now());
        self.log.logger.event(
            self.progress.step_reached(),
            Event::Checkpoint { path: path.display().to_string() },
        )?;
        self.saving.last_checkpoint = Some(path);
        dismissed.map(|()| true)
    }

    pub(crate) fn draw_samples(&mut self) -> Result<()> {
        let step = self.progress.step;
        let folder = self.folder.path(SAMPLES);
        let path = folder.join(format!("step-{step:08}.png"));
        if self.as_on_leader("preview", step >= self.start.first_step || !path.exists())? {
            let stage = self.stage();
            let count = self.experiment.config.train.sample_count;
            let on_progress = self.log.logger.display.on_progress(format!("step {step}: sampling"));
            let (mut context, state) = self.step_context(&*stage, step);
            let (grid, _) = context.preview(state, count, false, &on_progress)?;
            let device = context.device;
            if device.rank().is_leader() {
                fs::create_dir_all(&folder)
                    .with_context(|| format!("cannot create {}", folder.display()))?;
                context.retry_preview(|_| grid.write(&path, device))?;
            }
            self.log.logger.preview(step, &path)?;
            self.save_new_plans()?;
        }
        self.log.last_samples = Some(path);
        Ok(())
    }

    pub(crate) fn evaluate(&mut self) -> Result<()> {
        let step = self.progress.step;
        let experiment = self.experiment;
        let is_done = step < self.start.first_step
            && json_lines(&self.folder.path(SCORES)).any(|scores| scores["step"] == step);
        if self.as_on_leader("scores", is_done)? {
            return Ok(());
        }
        let stage = self.stage();
        let on_progress = self.log.logger.display.on_progress(format!("step {step}: evaluating"));
        let (weights, settings) =
            (self.metric_weights.clone(), experiment.config.eval.in_training());
        let (mut context, state) = self.step_context(&*stage, step);
        let mut scores = context.evaluate(state, &settings, &weights, false, &on_progress)?;
        scores.in_training = true;
        // The checkpoint comes first: a resume evaluates its step only if that has no score.
        let best = self.new_best(&scores);
        if self.as_on_leader("best", best.is_some())? {
            self.add_checkpoint()?;
        }
        self.log.logger.scores(self.folder.root(), &scores)?;
        if let Some(event) = best {
            self.log.logger.event(step, event)?;
            self.remove_old_checkpoints()?;
        }
        self.save_new_plans()
    }

    /// The event to log if no checkpoint has scored as well. Only the leader has scores.
    fn new_best(&self, scores: &Scores) -> Option<Event> {
        let wanted = self.experiment.config.eval.best;
        let (metric, score) = scores.named().find(|own| Some(own.0) == wanted)?;
        let saved = store::saved_steps(self.folder.root());
        let method = scores.method(metric);
        let all = ScoreSeries::read_all(self.folder.root());
        let earlier = all.into_iter().find(|own| own.metric == metric && own.method == method);
        let is_best = earlier.is_none_or(|mut series| {
            series.by_step.insert(scores.step, score);
            let best = series.best_of(&|step| step == scores.step || saved.contains(&step));
            best == Some((scores.step, score))
        });
        is_best.then_some(Event::Best { metric, score })
    }

    pub(crate) fn close(&mut self, trained: &Result<()>) -> Result<()> {
        self.executor.forget_deviations_from(self.progress.step_reached() + 1);
        match trained.as_ref().map_err(|error| (error, ending_of(error))) {
            // A poisoned GPU cannot be read, so the last checkpoint has to do.
            Err((_, Ending::Poisoned)) => {}
            Ok(()) | Err((_, Ending::Stopped)) => self.save_checkpoint()?,
            // The state of a run that has failed may be ruined, so it displaces no older checkpoint.
            Err((cause, _)) => match self.add_checkpoint() {
                Err(error) if !(error.is::<Diverged>() && cause.is::<Diverged>()) => {
                    return Err(error);
                }
                _ => {}
            },
        }
        self.log_metrics()?;
        self.save_record()?;
        let event = match trained {
            Ok(()) if self.is_finished() => Event::Finish,
            Ok(()) => Event::Stop { cause: "reached --steps".to_owned(), failed: false },
            Err(error) => Event::Stop {
                cause: format!("{error:#}"),
                failed: error.downcast_ref() != Some(&DeviceError::Stopped),
            },
        };
        self.log.logger.event(self.progress.step, event)
    }

    pub(crate) fn summary(self) -> RunSummary {
        RunSummary {
            finished: self.is_finished(),
            step: self.progress.step,
            steps_taken: self.progress.step + 1 - self.start.first_step,
            images: self.progress.images,
            elapsed: self.start.time.elapsed(),
            recoveries: self.log.logger.recoveries,
            deviations: self.executor.record().deviations.clone(),
            limit: self.device.limit(),
            highest_peak: self.executor.record().passes.iter().map(|pass| pass.peak_bytes).max(),
            fit_file: self.folder.path(FIT),
            checkpoint: self.saving.last_checkpoint,
            samples: self.log.last_samples,
        }
    }
}
