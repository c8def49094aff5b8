//! A run while this process has it open, and the things it does between steps.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::checkpoint::{Checkpoints, Notes};
use super::folder::{FIT, RunFolder, SAMPLES, SCORES};
use super::status::json_lines;
use crate::eval::InceptionFile;

use super::journal::{Event, Journal, Metrics, Status};
use super::progress::Progress;
use super::workbench::Workbench;
use crate::cluster::Pulse;
use crate::data::{Fingerprint, Loader};
use crate::device::{Device, Halt, Limit};
use crate::engine::{Plan, State};
use crate::fit::{Chore, Deviation, Executor};
use crate::models::{Experiment, Position, Stage};
use crate::random::Key;

pub struct Session<'s> {
    pub(super) experiment: &'s Experiment,
    pub(super) last_step: Option<u64>,
    pub(super) has_fit_file: bool,
    pub(super) auto_fit: bool,
    pub(super) device: Device,
    pub(super) executor: Executor,
    pub(super) key: Key,
    pub(super) data: Fingerprint,
    pub(super) loader: Loader,
    pub(super) inception: Option<InceptionFile>,
    /// It goes before the folder's lock does.
    pub(super) pulse: Pulse,
    pub(super) folder: RunFolder,
    pub(super) checkpoints: Checkpoints,
    pub(super) journal: Journal<'s>,

    pub(super) state: State,
    pub(super) progress: Progress,
    /// A commit began and has not finished, so the state must not be saved.
    pub(super) torn: bool,
    pub(super) prepared_stage: Option<String>,
    /// The latest step's metrics, until they are written.
    pub(super) unlogged: Option<Metrics>,

    pub(super) first_step: u64,
    pub(super) started: Instant,
    pub(super) seconds_before: f64,
    pub(super) saved_at: Instant,
    pub(super) saved_position: (u64, usize),
    /// The plans and the number of deviations in `fit.toml`.
    pub(super) saved_plans: Option<(Vec<Plan>, usize)>,
    pub(super) last_checkpoint: Option<PathBuf>,
    pub(super) last_samples: Option<PathBuf>,
}

/// How a run stands when the process lets go of it.
pub struct Summary {
    pub finished: bool,
    pub step: u64,
    pub steps_taken: u64,
    pub images: u64,
    pub elapsed: Duration,
    pub recoveries: usize,
    pub deviations: Vec<Deviation>,
    pub limit: Limit,
    /// Of any pass, by the budget's count.
    pub highest_peak: Option<u64>,
    pub fit_file: PathBuf,
    pub checkpoint: Option<PathBuf>,
    pub samples: Option<PathBuf>,
}

impl<'s> Session<'s> {
    pub(super) fn stage(&self) -> Box<dyn Stage + 's> {
        self.experiment.recipe.stage(Position {
            images_seen: self.progress.schedule_images,
            steps_taken: self.progress.step,
            epoch: self.data.images as u64,
        })
    }
    pub(super) fn workbench<'w>(
        &'w mut self,
        stage: &'w dyn Stage,
        step: u64,
    ) -> (Workbench<'w>, &'w mut State) {
        let Self { executor, journal, loader, device, key, state, .. } = self;
        (Workbench { executor, listener: journal, loader, device, stage, step, key: *key }, state)
    }

    pub(super) fn reads_schedule_now(&self) -> bool {
        self.progress.next_update == 0
            && self.progress.step.is_multiple_of(self.experiment.recipe.schedule_period())
    }

    pub(super) fn total_images(&self) -> u64 {
        self.experiment.recipe.total_images(self.data.images as u64)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.reads_schedule_now() && self.progress.images >= self.total_images()
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_finished() || self.last_step.is_some_and(|last| self.progress.step >= last)
    }

    /// The first that this process took.
    pub(super) fn is_first_step(&self) -> bool {
        self.progress.step == self.first_step
    }

    pub(super) fn checkpoint_is_old(&self) -> bool {
        let minutes = self.experiment.config.train.checkpoint_minutes;
        minutes > 0.0 && self.saved_at.elapsed().as_secs_f64() >= 60.0 * minutes
    }

    pub(super) fn log_metrics(&mut self) -> Result<()> {
        self.unlogged.take().map_or(Ok(()), |metrics| self.journal.metrics(&metrics))
    }

    pub(super) fn show_status(&mut self) {
        let recipe = &self.experiment.recipe;
        let status = Status {
            work_done: recipe.work_until(self.progress.images),
            work_total: recipe.work_until(self.total_images()),
            steps_left: self.last_step.map(|last| last.saturating_sub(self.progress.step)),
            limit: self.device.limit(),
        };
        if let Some(metrics) = &self.unlogged {
            self.journal.display.status(&status, metrics);
        }
    }

    pub(super) fn save_checkpoint(&mut self) -> Result<()> {
        if self.torn || self.progress.position() == self.saved_position {
            return Ok(());
        }
        self.save_record()?;
        let notes = Notes {
            progress: self.progress.clone(),
            data: self.data.clone(),
            deviations: self.executor.record().deviations.clone(),
        };
        let stage = self.prepared_stage.as_deref().unwrap_or_default();
        let chore = Chore {
            name: "checkpoint",
            what: "saving a checkpoint",
            stage,
            step: self.progress.step_reached(),
            must_finish: true,
        };
        let save =
            || self.checkpoints.save(&self.state, notes.clone(), &self.device.deaf_to_signals());
        let path = self.executor.persist(chore, &mut self.journal, save)?;
        (self.saved_position, self.saved_at) = (self.progress.position(), Instant::now());
        self.journal.event(
            self.progress.step_reached(),
            Event::Checkpoint { path: path.display().to_string() },
        )?;
        self.last_checkpoint = Some(path);
        self.checkpoints.keep_newest(self.experiment.config.train.keep_checkpoints)
    }

    /// Peaks creep up by a few bytes, which is not worth a write at every step.
    pub(super) fn save_new_plans(&mut self) -> Result<()> {
        let record = self.executor.record();
        let plans =
            Some((record.passes.iter().map(|pass| pass.plan()).collect(), record.deviations.len()));
        if plans != self.saved_plans {
            self.save_record()?;
            self.saved_plans = plans;
        }
        Ok(())
    }

    pub(super) fn save_record(&self) -> Result<()> {
        self.folder.write_text(FIT, &self.executor.record().to_toml()?)
    }

    pub(super) fn draw_samples(&mut self) -> Result<()> {
        let (step, folder) = (self.progress.step, self.folder.path(SAMPLES));
        let path = folder.join(format!("step-{step:08}.png"));
        if step >= self.first_step || !path.exists() {
            let (stage, count, gauge) = (
                self.stage(),
                self.experiment.config.train.sample_count,
                self.journal.display.gauge(format!("step {step}: sampling")),
            );
            let (mut bench, state) = self.workbench(&*stage, step);
            let ((grid, _), device) = (bench.preview(state, count, false, &gauge)?, bench.device);
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            bench.persist_preview(|_| grid.write(&path, device))?;
            self.journal.event(step, Event::Sample { path: path.display().to_string() })?;
            self.save_new_plans()?;
        }
        self.last_samples = Some(path);
        Ok(())
    }

    pub(super) fn evaluate(&mut self) -> Result<()> {
        let (step, experiment) = (self.progress.step, self.experiment);
        if step < self.first_step
            && json_lines(&self.folder.path(SCORES)).any(|scores| scores["step"] == step)
        {
            return Ok(());
        }
        let (stage, gauge, inception) = (
            self.stage(),
            self.journal.display.gauge(format!("step {step}: evaluating")),
            self.inception.take(),
        );
        let (mut bench, state) = self.workbench(&*stage, step);
        let scores =
            bench.evaluate(state, &experiment.config.eval, inception.as_ref(), false, &gauge);
        self.inception = inception;
        self.journal.scores(self.folder.root(), &scores?)?;
        self.save_new_plans()
    }

    pub(super) fn close(&mut self, trained: &Result<()>) -> Result<()> {
        self.executor.forget_deviations_from(self.progress.step_reached() + 1);
        // A poisoned card cannot be read, so the last checkpoint has to do.
        if !trained
            .as_ref()
            .is_err_and(|error| matches!(error.downcast_ref(), Some(Halt::Poisoned(_))))
        {
            self.save_checkpoint()?;
        }
        self.log_metrics()?;
        self.save_record()?;
        let event = match trained {
            Ok(()) if self.is_finished() => Event::Finish,
            Ok(()) => Event::Stop { cause: "reached --steps".to_owned(), failed: false },
            Err(error) => Event::Stop {
                cause: format!("{error:#}"),
                failed: error.downcast_ref() != Some(&Halt::Stopped),
            },
        };
        self.journal.event(self.progress.step, event)
    }

    pub(super) fn summary(self) -> Summary {
        Summary {
            finished: self.is_finished(),
            step: self.progress.step,
            steps_taken: self.progress.step + 1 - self.first_step,
            images: self.progress.images,
            elapsed: self.started.elapsed(),
            recoveries: self.journal.recoveries,
            deviations: self.executor.record().deviations.clone(),
            limit: self.device.limit(),
            highest_peak: self.executor.record().passes.iter().map(|pass| pass.peak_bytes).max(),
            fit_file: self.folder.path(FIT),
            checkpoint: self.last_checkpoint,
            samples: self.last_samples,
        }
    }
}
