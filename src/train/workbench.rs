//! The pieces of work that training, rehearsing and verifying are all made of.

use std::cell::RefCell;

use anyhow::Result;

use super::grid::Grid;
use crate::config::Eval;
use crate::data::{Images, Loader, Request};
use crate::device::{Device, Halt};
use crate::engine::{
    Attempt, Commit, EVAL, Layout, Outcome, POOL_PREFIX, Param, Role, State, Update,
};
use crate::error::bad_input;
use crate::eval::{Evaluation, InceptionFile, Scores};
use crate::fit::{Chore, DoesNotFit, Executor, Listener, Task};
use crate::models::{Choices, Easel, Preview, Stage};
use crate::random::Key;
use crate::studio::Studio;

/// One step of one stage, and the means to compute it.
pub struct Workbench<'w> {
    pub executor: &'w mut Executor,
    pub listener: &'w mut dyn Listener,
    pub loader: &'w mut Loader,
    /// The real one, also when the executor's is a stand-in.
    pub device: &'w Device,
    pub stage: &'w dyn Stage,
    pub step: u64,
    /// The run's.
    pub key: Key,
}

/// A loaded batch, and the size that was asked for.
pub struct Loaded {
    pub images: Images,
    pub batch_size: usize,
}

struct Drawing<'d> {
    grid: &'d mut Grid,
    gauge: &'d dyn Fn(f64),
}

impl Easel for Drawing<'_> {
    fn paint(&mut self, place: usize, value: f64) {
        self.grid.paint(place, value)
    }

    fn advance(&mut self, share: f64) {
        (self.gauge)(share)
    }
}

impl Workbench<'_> {
    /// Makes whatever the stage needs and the state lacks.
    pub fn prepare(&mut self, state: &mut State) -> Result<()> {
        let (layout, device, key, room) = (
            self.stage.layout(),
            self.executor.device().clone(),
            self.key.named("weights"),
            self.executor.room_for_state(),
        );
        let prepared = self.persist("state", "holding the weights and optimiser state", |_| {
            prepare(state, &device, &layout, key, room)
        });
        let advice = "Or pass --auto-fit and add \"offload\" to `fit.remedies`, which keeps the optimiser state elsewhere.";
        prepared.map_err(|mut error| {
            if let Some(shortage) = error.downcast_mut::<DoesNotFit>().filter(|_| room == u64::MAX)
            {
                shortage.advise(advice);
            }
            error
        })
    }

    /// At the batch size that is in force. If that has shrunk since the step was `begun_with` another,
    /// these are the first of the same samples.
    pub fn load(&mut self, images_seen: u64, begun_with: Option<usize>) -> Result<Loaded> {
        let (configured, device) = (self.stage.request(images_seen), self.device);
        let batch_size =
            self.executor.record().batch_size(&self.stage.name(), configured.batch_size);
        let mut images = self.persist("data", "loading a batch", |loader| {
            loader.load(
                Request { batch_size: begun_with.unwrap_or(batch_size), ..configured },
                device,
            )
        })?;
        images.truncate(batch_size);
        Ok(Loaded { images, batch_size })
    }

    /// Lends `run` the task of computing one update.
    pub fn with_task<T>(
        &mut self,
        update: &Update,
        batch: &Loaded,
        state: &State,
        run: impl FnOnce(&mut Executor, &Task, &mut dyn Listener) -> T,
    ) -> T {
        let (stage, key) = (self.stage, self.key.named("steps").with(self.step));
        let task = Task {
            step: self.step,
            stage: &stage.name(),
            role: Role::Training { network: update.network },
            batch_size: batch.batch_size,
            samples: batch.images.len(),
            is_brief: false,
            accepts_batch: Some(&|size| stage.accepts_batch(size)),
            state,
            work: &|attempt: &mut Attempt| stage.update(update.name, attempt, &batch.images, key),
        };
        run(self.executor, &task, self.listener)
    }

    /// `None` means that the batch has shrunk, and must be loaded again.
    pub fn compute(
        &mut self,
        update: &Update,
        batch: &Loaded,
        state: &State,
    ) -> Result<Option<Outcome>> {
        self.with_task(update, batch, state, |executor, task, listener| {
            executor.run(task, listener)
        })
    }

    pub fn commit(&mut self, commit: &mut Commit, state: &mut State) -> Result<()> {
        let chore = Chore {
            name: "commit",
            what: "applying an update",
            stage: &self.stage.name(),
            step: self.step,
            must_finish: true,
        };
        let applied = self
            .executor
            .persist(chore, self.listener, || Ok(commit.apply(self.executor.device(), state)?));
        applied.map(|()| self.device.reconcile())
    }

    /// The same draws and images every time, so that grids can be compared. `gauge` hears how much is done.
    pub fn preview(
        &mut self,
        state: &State,
        count: usize,
        is_brief: bool,
        gauge: &dyn Fn(f64),
    ) -> Result<(Grid, Outcome)> {
        let Self { stage, device, step, key, .. } = *self;
        let Preview { request, strip } = stage.preview(count);
        let images = self.persist_preview(|loader| {
            request.map(|request| loader.load_aside(request, device)).transpose()
        })?;
        let (samples, size) = match &images {
            Some(images) => (images.len(), [1, 2].map(|axis| images.dims(0)[axis])),
            None => (count, stage.request(0).shape.size),
        };
        let grid =
            RefCell::new(self.persist_preview(|_| Ok(Grid::new(samples, size, &strip, device)?))?);
        let work = |attempt: &mut Attempt| {
            let mut grid = grid.borrow_mut();
            grid.clear();
            stage.sample(
                attempt,
                images.as_ref(),
                key.named("samples"),
                &mut Drawing { grid: &mut grid, gauge },
            )
        };
        let task = Task {
            step,
            stage: &stage.name(),
            role: Role::Sampling,
            batch_size: samples,
            samples,
            is_brief,
            accepts_batch: None,
            state,
            work: &work,
        };
        let outcome =
            self.executor.run(&task, self.listener)?.expect("a preview's batch does not shrink");
        Ok((grid.into_inner(), outcome))
    }

    pub fn evaluate(
        &mut self,
        state: &State,
        settings: &Eval,
        inception: Option<&InceptionFile>,
        is_brief: bool,
        gauge: &dyn Fn(f64),
    ) -> Result<Scores> {
        let Self { stage, device, step, .. } = *self;
        let choices = &Choices::default();
        let generation = &stage.generation(choices)?;
        let mut studio = Studio {
            executor: self.executor,
            listener: self.listener,
            stage,
            state,
            step,
            choices,
            generation,
            pass: EVAL,
            is_brief,
        };
        Evaluation { settings, inception, loader: self.loader, device, gauge }.run(&mut studio)
    }

    pub fn persist_preview<T>(&mut self, work: impl FnMut(&mut Loader) -> Result<T>) -> Result<T> {
        self.persist("preview", "the preview grid (see `train.sample_count`)", work)
    }

    pub fn persist<T>(
        &mut self,
        name: &'static str,
        what: &'static str,
        mut work: impl FnMut(&mut Loader) -> Result<T>,
    ) -> Result<T> {
        let chore =
            Chore { name, what, stage: &self.stage.name(), step: self.step, must_finish: false };
        self.executor.persist(chore, self.listener, || work(self.loader))
    }
}

/// A state that would take the device past `room` is made offloaded.
fn prepare(state: &mut State, device: &Device, layout: &Layout, key: Key, room: u64) -> Result<()> {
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
