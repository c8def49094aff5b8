//! Tries what a run will need before it trains, so that a run that cannot finish says so at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::folder::CHECKPOINTS;
use super::journal::Event;
use super::session::Session;
use super::workbench::Workbench;
use crate::data::Loader;
use crate::device::Device;
use crate::engine::{Commit, Outcome, SAMPLE, State};
use crate::eval::InceptionFile;
use crate::fit::{self, Deaf, Executor, Listener};
use crate::models::{Experiment, Position, Recipe};
use crate::random::Key;
use crate::size::Size;

/// A run with fewer steps left than this is its own rehearsal.
const FEWEST_STEPS: u64 = 100;

/// A stage, as far as the run goes through it.
#[derive(Clone, Copy)]
pub struct Leg {
    pub start: u64,
    pub end: u64,
    pub steps: u64,
    pub epoch: u64,
}

impl Leg {
    /// What lies ahead of a run that has seen so many images, and may take so many steps more.
    pub fn all_ahead(
        recipe: &dyn Recipe,
        epoch: u64,
        images_seen: u64,
        mut steps_left: u64,
    ) -> Vec<Self> {
        let (ends, mut start) = (
            recipe.stage_starts(epoch).into_iter().skip(1).chain([recipe.total_images(epoch)]),
            images_seen,
        );
        let leg = |end: u64| {
            let batch_size =
                recipe.stage(Position::after(start, epoch)).request(0).batch_size as u64;
            let steps = end
                .saturating_sub(start)
                .div_ceil(batch_size)
                .next_multiple_of(recipe.schedule_period())
                .min(steps_left);
            let leg = Self { start, end: start + steps * batch_size, steps, epoch };
            (start, steps_left) = (leg.end, steps_left - steps);
            leg
        };
        ends.map(leg).filter(|leg| leg.steps > 0).collect()
    }

    pub fn position(self) -> Position {
        Position::after(self.start, self.epoch)
    }
}

pub struct Rehearsal<'r> {
    pub experiment: &'r Experiment,
    pub loader: &'r mut Loader,
    pub inception: Option<&'r InceptionFile>,
    pub device: &'r Device,
    pub key: Key,
    pub step: u64,
}

/// By pass. That of sampling is worked out for a whole preview.
pub type Seconds = BTreeMap<&'static str, f64>;

/// Passes on everything but inexact remedies, which a rehearsal does not take for the run.
struct ExactOnly<'l>(&'l mut dyn Listener);

impl Listener for ExactOnly<'_> {
    fn notify(&mut self, step: u64, event: fit::Event) -> Result<()> {
        match event {
            fit::Event::Remedy { remedy, .. } if !remedy.is_exact() => Ok(()),
            event => self.0.notify(step, event),
        }
    }
}

impl Rehearsal<'_> {
    /// Goes through every leg without computing, as if `held` bytes were free. It returns the twin
    /// of `executor` that did, and what a checkpoint takes at the end.
    pub fn pretend(
        &mut self,
        executor: &Executor,
        legs: &[Leg],
        held: u64,
    ) -> Result<(Executor, u64)> {
        let (mut twin, mut state) = (executor.twin(self.device.stand_in(held)), State::default());
        legs.iter().try_for_each(|&leg| {
            self.perform(&mut twin, &mut Deaf, &mut state, leg, true).map(drop)
        })?;
        Ok((twin, state.stored_bytes(self.device)))
    }

    /// Takes a step if `trains`, which changes `state`. Then it samples and evaluates briefly, and reads the state as saving does.
    pub fn perform(
        &mut self,
        executor: &mut Executor,
        listener: &mut dyn Listener,
        state: &mut State,
        leg: Leg,
        trains: bool,
    ) -> Result<Seconds> {
        let (stage, device, mut seconds) = (
            self.experiment.recipe.stage(leg.position()),
            executor.device().clone(),
            Seconds::new(),
        );
        let mut bench = Workbench {
            executor,
            listener: &mut ExactOnly(listener),
            loader: self.loader,
            device: self.device,
            stage: &*stage,
            step: self.step,
            key: self.key,
        };
        bench.prepare(state)?;
        for update in stage.layout().updates.into_iter().filter(|_| trains) {
            let outcome = loop {
                let batch = bench.load(leg.start, None)?;
                if let Some(outcome) = bench.compute(&update, &batch, state)? {
                    break outcome;
                }
            };
            let (shares, started) = (shares(&outcome), Instant::now() - outcome.duration);
            bench.commit(&mut Commit::new(update, outcome, state), state)?;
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
            bench.preview(state, self.experiment.config.train.sample_count, true, &|share| {
                done.set(share)
            })?;
        seconds.insert(SAMPLE, outcome.duration.as_secs_f64() / done.get());
        let eval = &self.experiment.config.eval;
        if eval.every > 0 {
            bench.evaluate(state, eval, self.inception, true, &drop)?;
        }
        bench.persist("checkpoint", "saving a checkpoint", |_| {
            Ok(state.arrays().try_for_each(|array| array.fetch(&device).map(drop))?)
        })?;
        Ok(seconds)
    }
}

fn shares(outcome: &Outcome) -> Seconds {
    let total: f64 = outcome.seconds.values().sum();
    outcome.seconds.iter().map(|(&pass, seconds)| (pass, seconds / total)).collect()
}

impl Session<'_> {
    /// Every stage is worked through without computing. Then whatever the first step will not try
    /// is tried for real: the last stage, sampling and saving. Only plans come of it.
    pub(super) fn rehearse(&mut self) -> Result<()> {
        if !self.auto_fit || self.is_done() || self.prepared_stage.is_some() {
            return Ok(());
        }
        let (experiment, step, held) =
            (self.experiment, self.progress.step + 1, self.state.bytes_on_device(&self.device));
        let steps_left = self.last_step.map_or(u64::MAX, |last| last - self.progress.step);
        let legs = Leg::all_ahead(
            &*experiment.recipe,
            self.data.images as u64,
            self.progress.images,
            steps_left,
        );
        let Some(&last) = legs.last() else { return Ok(()) };
        let mut rehearsal = Rehearsal {
            experiment,
            loader: &mut self.loader,
            inception: self.inception.as_ref(),
            device: &self.device,
            key: self.key,
            step,
        };
        let (foreseen, checkpoint_bytes) = rehearsal.pretend(&self.executor, &legs, held)?;
        let known = self.executor.record().deviations.len();
        for deviation in &foreseen.record().deviations[known..] {
            self.journal.display.line(&format!(
                "WARNING: at {} no exact remedy will be enough; expect this: {}",
                deviation.stage, deviation.change
            ));
        }
        let needed =
            checkpoint_bytes * (experiment.config.train.keep_checkpoints.max(1) as u64 + 1);
        if let Some(free) =
            crate::files::free_space(self.folder.root()).filter(|&free| free < needed)
        {
            self.journal.display.line(&format!(
                "WARNING: {} may need {}, and the disk has {} free; see `train.keep_checkpoints`",
                self.folder.path(CHECKPOINTS).display(),
                Size(needed),
                Size(free)
            ));
        }
        drop(foreseen);

        let stage = experiment.recipe.stage(last.position()).name();
        if legs.iter().map(|leg| leg.steps).sum::<u64>() < FEWEST_STEPS
            || self.executor.record().has_fitted(&stage, SAMPLE)
        {
            return Ok(());
        }
        self.pulse.reach(step, &stage);
        self.journal.event(step, Event::Rehearsal { stage })?;
        // Another stage takes over the state, which is then read again from the checkpoint.
        let (trains, mut twin) = (legs.len() > 1, self.executor.twin(self.device.clone()));
        self.torn = trains;
        let performed =
            rehearsal.perform(&mut twin, &mut self.journal, &mut self.state, last, trains);
        self.executor.adopt_plans(&twin);
        performed?;
        if trains {
            self.state = State::default();
            let restored = self.device.despite_doubts(|| {
                self.checkpoints.restore(&self.device, self.executor.room_for_state())
            })?;
            (self.state, self.torn) =
                (restored.map(|restored| restored.state).unwrap_or_default(), false);
        }
        self.save_new_plans()
    }
}
