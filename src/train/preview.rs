//! The pictures in `samples/`.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::folder::SAMPLES;
use super::grid::Grid;
use super::journal::Event;
use super::session::Session;
use crate::engine::{Attempt, Role};
use crate::fit::{Chore, Task};
use crate::models::{Easel, Preview};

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

impl Session<'_> {
    /// The same draws and images every time, so that the grids can be compared.
    pub(super) fn draw_samples(&mut self) -> Result<()> {
        let (step, folder) = (self.progress.step, self.folder.path(SAMPLES));
        let path = folder.join(format!("step-{step:08}.png"));
        if step >= self.first_step || !path.exists() {
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            self.draw_grid(step, &path)?;
            self.journal.event(step, Event::Sample { path: path.display().to_string() })?;
            self.save_new_plans()?;
        }
        self.last_samples = Some(path);
        Ok(())
    }

    fn draw_grid(&mut self, step: u64, path: &Path) -> Result<()> {
        let (stage, count) = (self.stage(), self.experiment.config.train.sample_count);
        let (name, Preview { request, strip }) = (stage.name(), stage.preview(count));
        let chore = Chore {
            name: "preview",
            what: "the preview grid (see `train.sample_count`)",
            stage: &name,
            step,
            must_finish: false,
        };
        let load =
            || request.map(|request| self.loader.load_aside(request, &self.device)).transpose();
        let images = self.executor.persist(chore, &mut self.journal, load)?;
        let (samples, size) = match &images {
            Some(images) => (images.len(), [1, 2].map(|axis| images.dims(0)[axis])),
            None => (count, stage.request(0).shape.size),
        };
        let allocate = || Ok(Grid::new(samples, size, &strip, &self.device)?);
        let grid = RefCell::new(self.executor.persist(chore, &mut self.journal, allocate)?);
        let gauge = self.journal.display.gauge(format!("step {step}: sampling"));
        let work = |attempt: &mut Attempt| {
            let mut grid = grid.borrow_mut();
            grid.clear();
            stage.sample(
                attempt,
                images.as_ref(),
                self.key.named("samples"),
                &mut Drawing { grid: &mut grid, gauge: &gauge },
            )
        };
        let task = Task {
            step,
            stage: &name,
            role: Role::Sampling,
            batch_size: samples,
            samples,
            accepts_batch: None,
            state: &self.state,
            work: &work,
        };
        self.executor.run(&task, &mut self.journal)?;
        self.executor.persist(chore, &mut self.journal, || grid.borrow().write(path, &self.device))
    }
}
