//! The sampling pipeline: generates images in batches, under the executor.

use std::cell::RefCell;

use anyhow::Result;
use gantrain_data::{ChwImage, ImageBuilder};
use gantrain_device::{self as device, Device};
use gantrain_engine::{Attempt, GRAPH_BYTES, RunMode, State};
use gantrain_fit::{AuxTask, Executor, Listener, Task};
use gantrain_graph::Tensor;
use gantrain_host::{HostMemory, meter};
use gantrain_recipe::{GeneratorInfo, Inputs, SampleOptions, SampleRequest, Seed, Stage};

const LARGEST_BATCH: usize = 64;
const PIXELS_IN_A_BATCH: usize = 1 << 20;

pub struct Pipeline<'s> {
    pub executor: &'s mut Executor,
    pub listener: &'s mut dyn Listener,
    pub stage: &'s dyn Stage,
    pub state: &'s State,
    pub step: u64,
    pub options: &'s SampleOptions,
    pub generator: &'s GeneratorInfo,
    /// The plans are recorded under this name.
    pub pass: &'static str,
    /// Whether images are kept as floats, and not rounded to 8 bits.
    pub keeps_floats: bool,
    /// Only memory use matters, so long loops are cut short.
    pub memory_only: bool,
}

/// How many images of this size go in a batch.
pub fn batch_for([height, width]: [usize; 2]) -> usize {
    (PIXELS_IN_A_BATCH / (height * width)).clamp(1, LARGEST_BATCH)
}

impl Pipeline<'_> {
    /// How many images are generated together.
    pub fn batch_size(&self) -> usize {
        match self.generator.inputs {
            Inputs::None => batch_for(self.stage.request().shape.size),
            _ => 1,
        }
    }

    /// The dimensions of an image that is made from these inputs.
    pub fn dims_for(&self, inputs: &[ChwImage]) -> [usize; 3] {
        let size = inputs.first().map_or_else(|| self.stage.request().shape.size, ChwImage::size);
        [self.generator.channels, size[0], size[1]]
    }

    /// Generates an image from `inputs` for each of `count` seeds, and passes it to `take`.
    /// `on_progress` is called with how many are done.
    pub fn make(
        &mut self,
        (count, seed): (usize, &dyn Fn(usize) -> Seed),
        inputs: &[ChwImage],
        on_progress: &dyn Fn(f64),
        take: &mut dyn FnMut(&mut Self, usize, ChwImage) -> Result<()>,
    ) -> Result<()> {
        let batch = self.batch_size();
        let (stage, is_float) = (self.stage, self.keeps_floats);
        let dims = self.dims_for(inputs);
        for first in (0..count).step_by(batch) {
            let seeds = Vec::from_iter((first..count.min(first + batch)).map(seed));
            let blanks = |device: &Device| {
                seeds
                    .iter()
                    .map(|_| Ok(ImageBuilder::new(dims, is_float, device)?))
                    .collect::<Result<Vec<_>>>()
            };
            let outputs = RefCell::new(self.retry("holding the pictures", blanks)?);
            let options = self.options;
            let images = self.retry("holding the pictures", |device| {
                let request = SampleRequest::new(&seeds, inputs, options);
                device.reserve_on_host(GRAPH_BYTES)?;
                Ok([stage.generate(&request)])
            })?;
            assert!(
                images[0].shape() == dims,
                "`generate` gives {:?}, and not {dims:?}",
                images[0]
            );
            let pass = self.pass;
            let on_progress = |share: f64| on_progress(first as f64 + share * seeds.len() as f64);
            self.runner().run(seeds.len(), &|attempt| {
                let mut outputs = outputs.borrow_mut();
                outputs.iter_mut().for_each(|output| output.pixels.clear());
                let (each, mut done) = (dims.iter().product::<usize>(), 0);
                let mut write = |_, value| {
                    outputs[done / each].push(value);
                    done += 1;
                };
                attempt.infer(pass, &images, &mut write, &on_progress)
            })?;
            drop(images);
            on_progress(1.0);
            (first..)
                .zip(outputs.into_inner())
                .try_for_each(|(index, output)| take(self, index, output.finish()?))?;
        }
        Ok(())
    }

    pub fn runner(&mut self) -> Runner<'_> {
        let Self { state, step, memory_only, stage, .. } = *self;
        let (executor, listener) = (&mut *self.executor, &mut *self.listener);
        Runner { executor, listener, stage: stage.name(), state, step, memory_only }
    }

    /// See [`Runner::retry`].
    pub fn retry<T>(
        &mut self,
        what: &'static str,
        work: impl FnMut(&Device) -> Result<T>,
    ) -> Result<T> {
        self.runner().retry(what, work)
    }
}

/// The part of a pipeline that needs no generator.
pub struct Runner<'r> {
    pub executor: &'r mut Executor,
    pub listener: &'r mut dyn Listener,
    /// The plans are recorded under this name.
    pub stage: String,
    pub state: &'r State,
    pub step: u64,
    pub memory_only: bool,
}

impl Runner<'_> {
    /// Computes the tensors that `describe` gives, and returns each one's values for all samples.
    pub fn infer(
        &mut self,
        pass: &'static str,
        samples: usize,
        describe: &dyn Fn() -> Vec<Tensor>,
    ) -> Result<Vec<Vec<f32>>> {
        let (outputs, values) = self.retry("holding the pictures' features", |device| {
            device.reserve_on_host(GRAPH_BYTES)?;
            let outputs = describe();
            let lens = outputs.iter().map(|own| samples * own.shape().iter().product::<usize>());
            device.reserve_on_host(lens.clone().map(|len| meter::footprint(4 * len)).sum())?;
            let values = RefCell::new(Vec::from_iter(lens.map(Vec::with_capacity)));
            Ok((outputs, values))
        })?;
        self.run(samples, &|attempt| {
            let mut values = values.borrow_mut();
            values.iter_mut().for_each(Vec::clear);
            attempt.infer(
                pass,
                &outputs,
                &mut |output, value| values[output].push(value as f32),
                &drop,
            )
        })?;
        // A dry run gives no values.
        let mut values = values.into_inner();
        for (values, output) in values.iter_mut().zip(&outputs) {
            values.resize(samples * output.shape().iter().product::<usize>(), 0.0);
        }
        Ok(values)
    }

    /// Runs `work` on a batch of `samples`, changing plans until it fits.
    pub fn run(
        &mut self,
        samples: usize,
        work: &dyn Fn(&mut Attempt) -> device::Result<()>,
    ) -> Result<()> {
        let task = Task {
            step: self.step,
            stage: &self.stage,
            run_mode: RunMode::Sampling,
            batch_size: samples,
            samples,
            memory_only: self.memory_only,
            accepts_batch: None,
            state: self.state,
            work,
        };
        self.executor.run(&task, self.listener).map(drop)
    }

    /// Retries work outside any pass. If it does not fit, the error says that `what` needs more.
    pub fn retry<T>(
        &mut self,
        what: &'static str,
        mut work: impl FnMut(&Device) -> Result<T>,
    ) -> Result<T> {
        let aux_task = AuxTask {
            name: "pictures",
            what,
            stage: &self.stage,
            step: self.step,
            must_finish: false,
        };
        let (executor, state) = (&*self.executor, self.state);
        executor.retry(aux_task, self.listener, || {
            executor.making_room(state, &mut || work(executor.device()))
        })
    }
}
