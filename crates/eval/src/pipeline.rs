//! Makes pictures to order, under the executor.

use std::cell::RefCell;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_device::{self as device, Device};
use gantrain_engine::{Attempt, RunMode, State};
use gantrain_fit::{AuxTask, Executor, Listener, Task};
use gantrain_recipe::{
    GeneratorInfo, ImageSink, Inputs, SampleOptions, SampleRequest, Seed, Stage,
};

const LARGEST_BATCH: usize = 64;
const PIXELS_IN_A_BATCH: usize = 1 << 20;

pub struct Pipeline<'s> {
    pub executor: &'s mut Executor,
    pub listener: &'s mut dyn Listener,
    pub stage: &'s dyn Stage,
    pub state: &'s State,
    pub step: u64,
    pub choices: &'s SampleOptions,
    pub generation: &'s GeneratorInfo,
    /// The plans are recorded under this name.
    pub pass: &'static str,
    /// Only the memory matters.
    pub memory_only: bool,
}

struct PixelSink<'p> {
    pixels: &'p mut dyn Iterator<Item = &'p mut u8>,
    on_progress: &'p dyn Fn(f64),
}

impl ImageSink for PixelSink<'_> {
    fn set_next(&mut self, _place: usize, value: f64) {
        *self.pixels.next().expect("a picture has the size that its recipe declares") =
            ChwImage::shade(value);
    }

    fn advance(&mut self, share: f64) {
        (self.on_progress)(share)
    }
}

/// How many pictures of this size to work on together.
pub fn batch_for([height, width]: [usize; 2]) -> usize {
    (PIXELS_IN_A_BATCH / (height * width)).clamp(1, LARGEST_BATCH)
}

impl Pipeline<'_> {
    /// Makes a picture of `inputs` for each of `count` seeds. `on_progress` hears how many are done.
    pub fn make(
        &mut self,
        (count, seed): (usize, &dyn Fn(usize) -> Seed),
        inputs: &[ChwImage],
        on_progress: &dyn Fn(f64),
        take: &mut dyn FnMut(&mut Self, usize, ChwImage) -> Result<()>,
    ) -> Result<()> {
        let size = inputs.first().map_or_else(|| self.stage.request(0).shape.size, ChwImage::size);
        let batch = if self.generation.inputs == Inputs::None { batch_for(size) } else { 1 };
        let (stage, dims) = (self.stage, [self.generation.channels, size[0], size[1]]);
        for first in (0..count).step_by(batch) {
            let seeds = Vec::from_iter((first..count.min(first + batch)).map(seed));
            let blanks = |device: &Device| {
                seeds.iter().map(|_| Ok(ChwImage::blank(dims, device)?)).collect::<Result<Vec<_>>>()
            };
            let pictures = RefCell::new(self.retry("holding the pictures", blanks)?);
            let sample_request =
                SampleRequest { pass: self.pass, seeds: &seeds, inputs, choices: self.choices };
            let on_progress = |share: f64| on_progress(first as f64 + share * seeds.len() as f64);
            self.run(seeds.len(), &|attempt| {
                let mut pictures = pictures.borrow_mut();
                let pixels = &mut pictures.iter_mut().flat_map(|picture| &mut picture.pixels);
                stage.generate(
                    attempt,
                    &sample_request,
                    &mut PixelSink { pixels, on_progress: &on_progress },
                )
            })?;
            on_progress(1.0);
            (first..)
                .zip(pictures.into_inner())
                .try_for_each(|(index, picture)| take(self, index, picture))?;
        }
        Ok(())
    }

    /// Attempts work on so many samples until it fits.
    pub fn run(
        &mut self,
        samples: usize,
        work: &dyn Fn(&mut Attempt) -> device::Result<()>,
    ) -> Result<()> {
        let task = Task {
            step: self.step,
            stage: &self.stage.name(),
            role: RunMode::Sampling,
            batch_size: samples,
            samples,
            memory_only: self.memory_only,
            accepts_batch: None,
            state: self.state,
            work,
        };
        self.executor.run(&task, self.listener).map(drop)
    }

    /// For work outside any pass. `what` is the subject of "needs", if it does not fit.
    pub fn retry<T>(
        &mut self,
        what: &'static str,
        mut work: impl FnMut(&Device) -> Result<T>,
    ) -> Result<T> {
        let aux_task = AuxTask {
            name: "pictures",
            what,
            stage: &self.stage.name(),
            step: self.step,
            must_finish: false,
        };
        let device = self.executor.device().clone();
        self.executor.retry(aux_task, self.listener, || work(&device))
    }
}
