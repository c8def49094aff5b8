//! One step: each update in turn is attempted, checked and committed.

use std::time::Instant;

use anyhow::Result;
use gantrain_device::DeviceError;
use gantrain_engine::{Commit, Contents, ModelSpec, Outcome, Update};
use gantrain_host::error::bad_input;
use gantrain_recipe::Stage;

use crate::log::event::Event;
use crate::log::logger::Metrics;
use crate::run::step_context::LoadedBatch;
use crate::run::trainer::Trainer;

#[derive(Debug, thiserror::Error)]
#[error(
    "training diverged at step {step}: {what}. Resuming would repeat that. Try a lower learning rate or another `train.seed`, in a new folder; --from RUN@STEP starts that from an earlier checkpoint"
)]
pub struct Diverged {
    pub(crate) step: u64,
    pub(crate) what: String,
}

impl Trainer<'_> {
    /// A step that fails before its first commit leaves no trace, even if it began a stage.
    pub(crate) fn take_step(&mut self) -> Result<()> {
        let (position, schedule_images) = (self.progress.position(), self.progress.schedule_images);
        let mut before_stage = None;
        let taken = self.try_step(&mut before_stage);
        if taken.is_err() && self.progress.position() == position {
            self.progress.schedule_images = schedule_images;
            if let Some(before) = before_stage {
                self.state.roll_back(&before);
                self.prepared_stage = None;
            }
        }
        taken
    }

    fn try_step(&mut self, before_stage: &mut Option<Contents>) -> Result<()> {
        let started = Instant::now();
        if self.reads_schedule_now() {
            self.progress.schedule_images = self.progress.images;
        }
        let stage = self.stage();
        let stage = &*stage;
        let number = self.progress.step + 1;
        let name = stage.name();
        let images_seen = self.progress.images;
        let configured = stage.request().batch_size;
        let is_new_stage = self.prepared_stage.as_ref() != Some(&name);
        self.heartbeat.set_position(number, &name);
        if is_new_stage {
            self.announce_stage(number, &name, configured)?;
        }
        let spec = stage.spec();
        if is_new_stage || spec.optimizer_resets != self.state.optimizer_resets {
            *before_stage = Some(self.state.contents());
            let (mut context, state) = self.step_context(stage, number);
            context.prepare(state)?;
            self.prepared_stage = Some(name.clone());
        }
        if self.progress.next_update == 0 {
            self.executor.adopt_deviations(
                number,
                &name,
                configured,
                &|size| stage.accepts_batch(size),
                &mut self.log.logger,
            )?;
        }

        let mut data_seconds = 0.0;
        let (batch_size, peak_bytes) = loop {
            let asked = Instant::now();
            let begun_with = self.progress.begun_with;
            let (mut context, state) = self.step_context(stage, number);
            let batch = context.load(state, images_seen, begun_with)?;
            data_seconds += asked.elapsed().as_secs_f64();
            for (path, cause) in self.loader.take_newly_damaged() {
                self.log.logger.event(number, Event::DamagedImage { path, cause })?;
            }
            for message in self.loader.take_warnings() {
                self.log.logger.event(number, Event::DataWarning { message })?;
            }
            if let Some(peak) = self.take_updates(stage, &spec, &batch, is_new_stage)? {
                break (batch.images.size(), peak);
            }
        };

        self.state.end_step();
        self.executor.watch_for_leaks(number, is_new_stage, &self.state, &mut self.log.logger)?;
        let progress = &mut self.progress;
        (progress.step, progress.next_update, progress.begun_with) = (number, 0, None);
        progress.images += batch_size as u64;
        progress.seconds = self.start.seconds_before + self.start.time.elapsed().as_secs_f64();
        let step_seconds = started.elapsed().as_secs_f64();
        let (images, seconds) = &mut self.log.since_last_line;
        (*images, *seconds) = (*images + batch_size as f64, *seconds + step_seconds);
        let rates = spec.updates.iter().flat_map(|update| {
            let own = update.own_rate.map(|(prefix, rate)| (prefix.trim_end_matches('.'), rate));
            own.into_iter().chain([(update.name, update.adam.rate)])
        });
        // A lazy update's values wait for the next line, which would otherwise never fall on its step.
        let has_lazy = spec.updates.iter().any(|update| update.every > 1);
        let earlier = self.log.unlogged.take().filter(|_| has_lazy);
        let (mut loss, mut grad_norm, earlier_peak) =
            earlier.map(|own| (own.loss, own.grad_norm, own.peak_bytes)).unwrap_or_default();
        loss.append(&mut progress.loss);
        grad_norm.append(&mut progress.grad_norm);
        self.log.unlogged = Some(Metrics {
            step: number,
            seconds: progress.seconds,
            step_seconds,
            data_seconds,
            images: progress.images,
            stage: name,
            batch_size,
            loss,
            grad_norm,
            peak_bytes: peak_bytes.max(earlier_peak),
            learning_rate: rates.map(|(name, rate)| (name.to_owned(), rate)).collect(),
            images_per_second: *images / *seconds,
        });
        Ok(())
    }

    fn announce_stage(&mut self, step: u64, stage: &str, configured: usize) -> Result<()> {
        let record = self.executor.record();
        self.log.logger.event(
            step,
            Event::Stage {
                stage: stage.to_owned(),
                batch_size: record.batch_size(stage, configured),
            },
        )?;
        if self.options.fit_file.is_some() && record.plans(stage).is_empty() {
            self.log.logger.display.line(&format!(
                "step {step}: the --fit file has no plans for {stage}, so its passes start whole"
            ));
        }
        Ok(())
    }

    /// Returns the step's peak memory, or `None` if the batch has shrunk.
    fn take_updates(
        &mut self,
        stage: &dyn Stage,
        spec: &ModelSpec,
        batch: &LoadedBatch,
        is_new_stage: bool,
    ) -> Result<Option<u64>> {
        let number = self.progress.step + 1;
        let updates = &spec.due_after(self.progress.step);
        if is_new_stage && self.progress.next_update == 0 {
            // If a later update needs a smaller batch, that must be known before anything commits.
            let (mut context, state) = self.step_context(stage, number);
            for update in &updates[1..] {
                let may_shrink = context.with_task(update, batch, state, |executor, task, _| {
                    executor.may_shrink_batch(task)
                });
                if context.device.ranks().any("rehearsal", may_shrink)?
                    && context.compute(update, batch, state)?.is_none()
                {
                    return Ok(None);
                }
            }
        }
        let mut peak = 0;
        while let Some(update) = updates.get(self.progress.next_update) {
            if let Some(left) = &mut self.updates_until_stop {
                *left = left.checked_sub(1).ok_or(DeviceError::Stopped)?;
            }
            let (mut context, state) = self.step_context(stage, number);
            let Some(outcome) = context.compute(update, batch, state)? else { return Ok(None) };
            if let Some(name) = outcome.missing_stash() {
                return Err(bad_input!(
                    "the newest checkpoint was saved during step {number} by another version of the recipe, and lacks `{name}`. Resume with that version, or remove that checkpoint to go on from the one before"
                ));
            }
            let lowered = outcome.lowered_loss_scale();
            if lowered.is_none() {
                check_finite(number, update, &outcome)?;
            }
            peak = outcome.peaks.values().copied().fold(peak, u64::max);
            let losses = outcome.losses.clone();
            let norm = outcome.gradient_norm;
            let mut commit = Commit::new(*update, outcome, state);
            let resets = state.optimizer_resets != spec.optimizer_resets;
            let is_sharded = state.is_sharded();
            let applied = context.commit(spec, &mut commit, state);
            self.saving.torn =
                applied.is_err() && (resets || commit.has_changed_state() || is_sharded);
            applied?;
            self.progress.next_update += 1;
            self.progress.begun_with.get_or_insert(batch.batch_size);
            // JSON has no place for the infinities of a skipped update.
            let losses = losses.into_iter().filter(|(_, value)| value.is_finite());
            self.progress.loss.extend(losses.map(|(name, value)| (name.to_owned(), value)));
            match lowered {
                None => _ = self.progress.grad_norm.insert(update.name.to_owned(), norm),
                Some(scale) => {
                    let event = Event::Overflow { update: update.name, loss_scale: scale.factor() };
                    self.log.logger.event(number, event)?
                }
            }
        }
        Ok(Some(peak))
    }
}

fn check_finite(step: u64, update: &Update, outcome: &Outcome) -> Result<(), Diverged> {
    let losses = outcome.losses.iter().map(|(name, &value)| (format!("loss `{name}`"), value));
    match losses
        .chain([("gradient".to_owned(), outcome.gradient_norm)])
        .find(|(_, value)| !value.is_finite())
    {
        Some((what, value)) => Err(Diverged {
            step,
            what: format!(
                "the {}'s {what} is {value}, and that update was not applied",
                update.name
            ),
        }),
        None => Ok(()),
    }
}
