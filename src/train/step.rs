//! One step: each update in turn is attempted, checked and committed.

use std::mem;
use std::time::Instant;

use anyhow::Result;

use super::journal::{Event, Metrics};
use super::session::Session;
use crate::data::{Images, Request};
use crate::device::{Device, Halt};
use crate::engine::{Attempt, Commit, Layout, Outcome, POOL_PREFIX, Param, Role, State, Update};
use crate::error::bad_input;
use crate::fit::{Chore, Task};
use crate::models::Stage;
use crate::random::Key;

#[derive(Debug, thiserror::Error)]
#[error(
    "training diverged at step {step}: the {update}'s {what} is {value}. That update was not applied, and resuming would repeat it. Try a lower learning rate or another `train.seed`, in a new folder"
)]
pub struct Diverged {
    step: u64,
    update: &'static str,
    what: String,
    value: f64,
}

/// What the updates of one step share.
pub(super) struct Step<'a> {
    pub number: u64,
    pub stage: &'a dyn Stage,
    pub name: &'a str,
    pub images: Images,
    pub batch_size: usize,
    /// The run's.
    pub key: Key,
}

impl Step<'_> {
    /// Lends `run` the task of computing one update.
    pub fn with_task<T>(&self, update: &Update, state: &State, run: impl FnOnce(&Task) -> T) -> T {
        let key = self.key.named("steps").with(self.number);
        run(&Task {
            step: self.number,
            stage: self.name,
            role: Role::Training { network: update.network },
            batch_size: self.batch_size,
            samples: self.images.len(),
            accepts_batch: Some(&|size| self.stage.accepts_batch(size)),
            state,
            work: &|attempt: &mut Attempt| {
                self.stage.update(update.name, attempt, &self.images, key)
            },
        })
    }
}

impl Session<'_> {
    pub(super) fn take_step(&mut self) -> Result<()> {
        let started = Instant::now();
        if self.reads_schedule_now() {
            self.progress.schedule_images = self.progress.images;
        }
        let stage = self.stage();
        let (number, name, layout) = (self.progress.step + 1, stage.name(), stage.layout());
        let configured = stage.request(self.progress.images);
        let chore = |chore, what| Chore {
            name: chore,
            what,
            stage: &name,
            step: number,
            must_finish: false,
        };
        let is_new_stage = self.prepared_stage.as_ref() != Some(&name);
        if is_new_stage {
            self.announce_stage(number, &name, configured.batch_size)?;
            let chore = chore("state", "holding the weights and optimiser state");
            self.executor.persist(chore, &mut self.journal, || {
                prepare(
                    &mut self.state,
                    &self.device,
                    &layout,
                    self.key,
                    self.executor.room_for_state(),
                )
            })?;
            self.prepared_stage = Some(name.clone());
        }
        if self.progress.next_update == 0 {
            self.executor.adopt_deviations(
                number,
                &name,
                configured.batch_size,
                &|size| stage.accepts_batch(size),
                &mut self.journal,
            )?;
        }

        let (batch_size, peak_bytes) = loop {
            let batch_size = self.executor.record().batch_size(&name, configured.batch_size);
            let request = Request { batch_size, ..configured };
            let load = || self.loader.load(request, &self.device);
            let images =
                self.executor.persist(chore("data", "loading a batch"), &mut self.journal, load)?;
            for (path, cause) in self.loader.take_newly_damaged() {
                self.journal.event(number, Event::DamagedImage { path, cause })?;
            }
            let step =
                Step { number, stage: &*stage, name: &name, images, batch_size, key: self.key };
            if let Some(peak) = self.take_updates(&step, &layout.updates, is_new_stage)? {
                break (step.images.len(), peak);
            }
        };

        self.state.end_step();
        self.executor.watch_for_leaks(number, is_new_stage, &self.state, &mut self.journal)?;
        let progress = &mut self.progress;
        (progress.step, progress.next_update) = (number, 0);
        progress.images += batch_size as u64;
        progress.seconds = self.seconds_before + self.started.elapsed().as_secs_f64();
        self.unlogged = Some(Metrics {
            step: number,
            seconds: progress.seconds,
            step_seconds: started.elapsed().as_secs_f64(),
            images: progress.images,
            stage: name,
            batch_size,
            loss: mem::take(&mut progress.loss),
            grad_norm: mem::take(&mut progress.grad_norm),
            peak_bytes,
        });
        Ok(())
    }

    fn announce_stage(&mut self, step: u64, stage: &str, configured: usize) -> Result<()> {
        let record = self.executor.record();
        self.journal.event(
            step,
            Event::Stage {
                stage: stage.to_owned(),
                batch_size: record.batch_size(stage, configured),
            },
        )?;
        if self.has_fit_file && record.plans(stage).is_empty() {
            self.journal.display.line(&format!(
                "step {step}: the --fit file has no plans for {stage}, so its passes start whole"
            ));
        }
        Ok(())
    }

    /// Returns the step's peak memory, or `None` if the batch has shrunk.
    fn take_updates(
        &mut self,
        step: &Step,
        updates: &[Update],
        is_new_stage: bool,
    ) -> Result<Option<u64>> {
        if is_new_stage && self.progress.next_update == 0 {
            // If a later update needs a smaller batch, that must be known before anything commits.
            for update in &updates[1..] {
                let rehearse = |task: &Task| match self.executor.may_shrink_batch(task) {
                    true => {
                        self.executor.run(task, &mut self.journal).map(|outcome| outcome.is_none())
                    }
                    false => Ok(false),
                };
                if step.with_task(update, &self.state, rehearse)? {
                    return Ok(None);
                }
            }
        }
        let mut peak = 0;
        while let Some(update) = updates.get(self.progress.next_update) {
            let Some(outcome) = step.with_task(update, &self.state, |task| {
                self.executor.run(task, &mut self.journal)
            })?
            else {
                return Ok(None);
            };
            peak = outcome.peaks.values().copied().fold(peak, u64::max);
            self.check_and_commit(step, update, outcome)?;
        }
        Ok(Some(peak))
    }

    fn check_and_commit(&mut self, step: &Step, update: &Update, outcome: Outcome) -> Result<()> {
        let (losses, norm) = (outcome.losses.clone(), outcome.gradient_norm);
        let named = losses.iter().map(|(name, &value)| (format!("loss `{name}`"), value));
        if let Some((what, value)) =
            named.chain([("gradient".to_owned(), norm)]).find(|(_, value)| !value.is_finite())
        {
            return Err(Diverged { step: step.number, update: update.name, what, value }.into());
        }
        let mut commit = Commit::new(*update, outcome, &self.state);
        let chore = Chore {
            name: "commit",
            what: "applying an update",
            stage: step.name,
            step: step.number,
            must_finish: true,
        };
        let apply = || Ok(commit.apply(&self.device, &mut self.state)?);
        let applied = self.executor.persist(chore, &mut self.journal, apply);
        self.torn = commit.is_half_done();
        applied?;
        self.device.reconcile();
        self.progress.next_update += 1;
        self.progress.loss.extend(losses.into_iter().map(|(name, value)| (name.to_owned(), value)));
        self.progress.grad_norm.insert(update.name.to_owned(), norm);
        Ok(())
    }
}

/// A state that would take the device past `room` is made offloaded.
pub(super) fn prepare(
    state: &mut State,
    device: &Device,
    layout: &Layout,
    key: Key,
    room: u64,
) -> Result<()> {
    let misshapen = |param: &&Param| {
        !param.name.starts_with(POOL_PREFIX)
            && state.weights.get(&*param.name).is_some_and(|weight| weight.shape != param.shape)
    };
    if let Some(param) = layout.params.iter().find(misshapen) {
        return Err(bad_input!(
            "`{}` in the checkpoint is not {:?}, as the config has it; choose another folder with --out",
            param.name,
            param.shape
        ));
    }
    let key = key.named("weights");
    let whole_need = |state: &State| {
        let dry_run = device.dry_run();
        state.clone().prepare(&dry_run, layout, key).map(|()| dry_run.take_peak())
    };
    if whole_need(state)? > room {
        state.arrange(device, true)?;
    }
    match state.prepare(device, layout, key) {
        Err(Halt::OutOfMemory { needed, limit }) => {
            Err(Halt::OutOfMemory { needed: whole_need(state)?.max(needed), limit }.into())
        }
        prepared => Ok(prepared?),
    }
}
