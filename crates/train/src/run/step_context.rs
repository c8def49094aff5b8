//! The pieces of work that training, the preflight and verifying share.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use gantrain_config::Eval;
use gantrain_data::{BatchRequest, Loader, MOST_BANDS};
use gantrain_device::{Device, DeviceError};
use gantrain_engine::{
    Attempt, Broadcasts, Commit, GRAPH_BYTES, ModelSpec, Offload, Outcome, POOL_PREFIX, Param,
    RunMode, State, Update,
};
use gantrain_eval::pipeline::Pipeline;
use gantrain_eval::{Evaluation, MetricWeights, Scores};
use gantrain_fit::{AuxTask, DoesNotFit, EVAL, Executor, Listener, SAMPLE, Task};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_host::{HostMemory, Rank};
use gantrain_recipe::{Batch, SampleOptions, Stage};

use crate::log::grid::Grid;

const PREVIEW: &str = "the preview grid (see `train.sample_count`)";

/// One step of one stage, and the means to compute it.
pub struct StepContext<'w> {
    pub executor: &'w mut Executor,
    pub listener: &'w mut dyn Listener,
    pub loader: &'w mut Loader,
    /// The real device, even when the executor's is a meta device.
    pub device: &'w Device,
    pub stage: &'w dyn Stage,
    pub step: u64,
    /// Which lazy updates are due goes by this. A trial has 0, at which all are.
    pub steps_taken: u64,
    /// The run's root key, from `train.seed`.
    pub key: RngKey,
}

/// A loaded batch, and the size that was asked for.
pub struct LoadedBatch {
    pub images: Batch,
    pub batch_size: usize,
}

impl StepContext<'_> {
    /// Creates the weights and optimizer state that the stage needs and `state` lacks.
    pub fn prepare(&mut self, state: &mut State) -> Result<()> {
        let spec = self.stage.spec();
        let network = self.stage.generator().network;
        assert!(
            spec.params.iter().any(|param| param.name.starts_with(network)),
            "`Stage::generator` names `{network}`, and no weight's name starts with that"
        );
        let device = self.executor.device().clone();
        let key = self.key.named("weights");
        if device.rank().count > 1 {
            self.executor.shard_if_large(state, whole_need(state, &device, &spec, key)?)?;
        }
        let room = self.executor.room_for_state();
        let prepared = self.retry("state", "holding the weights and optimizer state", |_| {
            prepare(state, &device, &spec, key, room)
        });
        let advice = "Or pass --auto-fit and add \"offload\" to `fit.remedies`, which keeps the optimizer state elsewhere.";
        prepared.map_err(|mut error| {
            if let Some(shortage) = error.downcast_mut::<DoesNotFit>().filter(|_| room == u64::MAX)
            {
                shortage.advise(advice);
            }
            error
        })
    }

    /// Loads a batch at the size in force. If that has shrunk since the step was `begun_with`
    /// another, these are the first of the same samples.
    pub fn load(
        &mut self,
        state: &State,
        images_seen: u64,
        begun_with: Option<usize>,
    ) -> Result<LoadedBatch> {
        let configured = self.stage.request();
        let device = self.device;
        let batch_size =
            self.executor.record().batch_size(&self.stage.name(), configured.batch_size);
        let loaded_size = begun_with.unwrap_or(batch_size);
        let request = BatchRequest { images_seen, batch_size: loaded_size, ..configured };
        // The shares of a shrunken batch are not those of the one that it is cut from.
        let rank = if loaded_size == batch_size { device.rank() } else { Rank::ALONE };
        let mut images = self.retry_beside(state, "data", "loading a batch", |loader| {
            loader.load_share(request, rank, device)
        })?;
        let ranks = self.executor.device().ranks();
        if ranks.is_connected() {
            let news = ranks.all_gather("data", &self.loader.take_news(&images))?;
            self.loader.merge_news(&images, &news)?;
        }
        images.truncate(batch_size);
        let key = self.key.named("steps").with(self.step);
        Ok(LoadedBatch { images: Batch::new(images, key), batch_size })
    }

    /// Calls `run` with the task of computing one update.
    pub fn with_task<T>(
        &mut self,
        update: &Update,
        batch: &LoadedBatch,
        state: &State,
        run: impl FnOnce(&mut Executor, &Task, &mut dyn Listener) -> T,
    ) -> T {
        let stage = self.stage;
        let updates = stage.spec().due_after(self.steps_taken);
        let task = Task {
            step: self.step,
            stage: &stage.name(),
            run_mode: RunMode::from(update),
            batch_size: batch.batch_size,
            samples: batch.images.size(),
            memory_only: false,
            accepts_batch: Some(&|size| stage.accepts_batch(size)),
            state,
            work: &|attempt: &mut Attempt| {
                attempt.train(&updates, update.name, &|step| stage.step(step, &batch.images))
            },
        };
        run(self.executor, &task, self.listener)
    }

    /// Computes one update. `None` means that the batch has shrunk, and must be loaded again.
    pub fn compute(
        &mut self,
        update: &Update,
        batch: &LoadedBatch,
        state: &State,
    ) -> Result<Option<Outcome>> {
        self.with_task(update, batch, state, |executor, task, listener| {
            executor.run(task, listener)
        })
    }

    pub fn commit(
        &mut self,
        spec: &ModelSpec,
        commit: &mut Commit,
        state: &mut State,
    ) -> Result<()> {
        let aux_task = AuxTask {
            name: "commit",
            what: "applying an update",
            stage: &self.stage.name(),
            step: self.step,
            must_finish: true,
        };
        let applied = self.executor.retry(aux_task, self.listener, || {
            let device = self.executor.device();
            state.reset_optimizers(&device.ignoring_signals(), spec)?;
            Ok(commit.apply(device, state)?)
        });
        applied.map(|()| self.device.reconcile())
    }

    /// Makes a preview grid, from the same noise and inputs every time so that grids can be
    /// compared. `on_progress` is called with the share that is done.
    pub fn preview(
        &mut self,
        state: &State,
        count: usize,
        memory_only: bool,
        on_progress: &dyn Fn(f64),
    ) -> Result<(Grid, Outcome)> {
        let Self { stage, device, step, key, .. } = *self;
        let key = key.named("samples");
        let request = stage.preview_request(count);
        let computing = self.executor.device().clone();
        let (samples, strip) = self.retry_beside(state, "preview", PREVIEW, |loader| {
            let images = request.map(|request| loader.load_preview(request, device)).transpose()?;
            let batch = images.map(|images| Batch::new(images, key));
            let samples = batch.as_ref().map_or(count, Batch::size);
            computing.reserve_on_host(GRAPH_BYTES)?;
            Ok((samples, stage.preview(samples, batch.as_ref(), key)))
        })?;
        let shapes = Vec::from_iter(strip.iter().map(|images| images.shape()));
        let [_, size @ ..] = *shapes.first().expect("a preview shows at least one image");
        assert!(
            shapes.iter().all(|shape| shape[0] <= MOST_BANDS && shape[1..] == size),
            "a preview's images need at most {MOST_BANDS} channels and one size, and are {strip:?}"
        );
        let channels = Vec::from_iter(shapes.iter().map(|shape| shape[0]));
        let grid = RefCell::new(self.retry_preview(|loader| {
            Ok(Grid::new(samples, size, &channels, device)?.showing(loader.options()))
        })?);

        let work = |attempt: &mut Attempt| {
            let mut grid = grid.borrow_mut();
            grid.clear();
            attempt.infer(
                SAMPLE,
                &strip,
                &mut |place, value| grid.set_next(place, value),
                on_progress,
            )
        };
        let task = Task {
            step,
            stage: &stage.name(),
            run_mode: RunMode::Sampling,
            batch_size: samples,
            samples,
            memory_only,
            accepts_batch: None,
            state,
            work: &work,
        };
        // One sample more than another rank has may take many steps' time.
        let device = self.executor.device().clone();
        let outcome = self.with_whole_ema(state, |context| {
            device.ranks().patiently(|| context.executor.run(&task, context.listener))
        })?;
        let mut grid = grid.into_inner();
        grid.gather(self.executor.device().ranks())?;
        Ok((grid, outcome.expect("a preview's batch does not shrink")))
    }

    /// If the state is sharded, every rank holds all of the EMA for the length of `work`.
    fn with_whole_ema<T>(
        &mut self,
        state: &State,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if !state.is_sharded() {
            return work(self);
        }
        let device = self.executor.device().clone();
        let mut broadcasts = Broadcasts::of_averages(state);
        let gathered =
            self.retry("state", "holding the EMA", |_| Ok(broadcasts.apply(&device, state)?));
        let result = gathered.and_then(|()| work(self));
        state.shard(device.rank());
        result
    }

    /// The metrics' networks are part of `state` meanwhile, so that plans can offload both.
    pub fn evaluate(
        &mut self,
        state: &mut State,
        settings: &Eval,
        weights: &MetricWeights,
        memory_only: bool,
        on_progress: &dyn Fn(f64),
    ) -> Result<Scores> {
        let (device, room) = (self.executor.device().clone(), self.executor.room_for_state());
        let before = state.contents();
        let what = "holding the metrics' networks";
        let loaded = self.retry_beside(state, "pictures", what, |_| weights.load(&device, room))?;
        state.weights.extend(loaded);
        let scores = self.score(state, settings, weights, memory_only, on_progress);
        state.roll_back(&before);
        scores
    }

    fn score(
        &mut self,
        state: &State,
        settings: &Eval,
        weights: &MetricWeights,
        memory_only: bool,
        on_progress: &dyn Fn(f64),
    ) -> Result<Scores> {
        let Self { stage, device, step, .. } = *self;
        let options = &SampleOptions::default();
        let generator = &stage.generator_for(options)?;
        self.with_whole_ema(state, |Self { executor, listener, loader, .. }| {
            executor.alone(|executor| {
                let mut pipeline = Pipeline {
                    keeps_floats: false,
                    executor,
                    listener: *listener,
                    stage,
                    state,
                    step,
                    options,
                    generator,
                    pass: EVAL,
                    memory_only,
                };
                Evaluation { settings, weights, features_folder: None, device, on_progress }
                    .of_generator(&mut pipeline, loader)
            })
        })
    }

    pub fn retry_preview<T>(&mut self, work: impl FnMut(&mut Loader) -> Result<T>) -> Result<T> {
        self.retry("preview", PREVIEW, work)
    }

    /// Like [`Self::retry`], for work that may have the memory of the state.
    fn retry_beside<T>(
        &mut self,
        state: &State,
        name: &'static str,
        what: &'static str,
        mut work: impl FnMut(&mut Loader) -> Result<T>,
    ) -> Result<T> {
        let aux_task =
            AuxTask { name, what, stage: &self.stage.name(), step: self.step, must_finish: false };
        self.executor.retry(aux_task, self.listener, || {
            self.executor.making_room(state, &mut || work(self.loader))
        })
    }

    pub fn retry<T>(
        &mut self,
        name: &'static str,
        what: &'static str,
        work: impl FnMut(&mut Loader) -> Result<T>,
    ) -> Result<T> {
        self.retry_beside(&State::default(), name, what, work)
    }
}

/// A state that would take the device past `room` is created offloaded.
fn prepare(
    state: &mut State,
    device: &Device,
    spec: &ModelSpec,
    key: RngKey,
    room: u64,
) -> Result<()> {
    let misshapen = |param: &&Rc<Param>| {
        !param.name.starts_with(POOL_PREFIX)
            && state.weights.get(&*param.name).is_some_and(|weight| weight.shape != param.shape)
    };
    if let Some(param) = spec.params.iter().find(misshapen) {
        return Err(bad_input!(
            "`{}` in the checkpoint is not {:?}, as the config has it; choose another folder with --out",
            param.name,
            param.shape
        ));
    }

    for level in [Offload::State, Offload::Weights] {
        if state.offloaded.get() < level && whole_need(state, device, spec, key)? > room {
            state.set_offloaded(device, level)?;
        }
    }
    match state.prepare(device, spec, key) {
        Err(DeviceError::OutOfMemory { needed, limit }) => Err(DeviceError::OutOfMemory {
            needed: whole_need(state, device, spec, key)?.max(needed),
            limit,
        }
        .into()),
        prepared => Ok(prepared?),
    }
}

fn whole_need(state: &State, device: &Device, spec: &ModelSpec, key: RngKey) -> Result<u64> {
    let dry_run = device.dry_run();
    state.clone().prepare(&dry_run, spec, key)?;
    Ok(dry_run.take_peak())
}
