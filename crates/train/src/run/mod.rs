//! The training loop, and the other ways to go through a step: preflight, planning and verifying.

pub mod plan;
pub mod preflight;
pub mod ranks;
pub mod start;
pub mod step;
pub mod step_context;
pub mod trainer;
pub mod verify;

use anyhow::Result;
use gantrain_config::Config;
use gantrain_fit::conclude;
use trainer::{RunSummary, Trainer};

impl Trainer<'_> {
    /// Trains to the end, or until something stops it. Either way, whatever is sound is saved.
    pub fn run(mut self) -> (RunSummary, Result<()>) {
        let trained = self.run_preflight().and_then(|()| self.train());
        let trained = trained.map_err(|error| self.with_budget_advice(error));
        let trained = conclude(self.device.ranks(), trained);
        let closed = self.close(&trained);
        let closed = conclude(self.device.ranks(), closed);
        // A failure to save matters more than the signal that asked for the save.
        let result = match (trained, closed) {
            (Err(cause), Err(unsaved)) => {
                Err(unsaved.context(format!("{cause:#}, and then the run could not be saved")))
            }
            (trained, closed) => trained.and(closed),
        };
        (self.summary(), result)
    }

    pub(crate) fn train(&mut self) -> Result<()> {
        let Config { train, eval, .. } = &self.experiment.config;
        loop {
            let step = self.progress.step;
            let done = self.is_done();
            if step > 0 && self.progress.next_update == 0 {
                if done || self.is_first_step() || is_due(step, train.log_every) {
                    self.log_metrics()?;
                }
                // Saving comes first, so that a preview that cannot fit loses nothing.
                let is_kept =
                    is_due(step, train.checkpoint_every) || is_due(step, train.keep_every);
                if done || is_kept || self.checkpoint_is_old()? {
                    self.save_checkpoint()?;
                }
                if done || is_due(step, train.sample_every) {
                    self.draw_samples()?;
                }
                if eval.every > 0 && (done || is_due(step, eval.every)) {
                    self.evaluate()?;
                }
            }
            if done {
                return Ok(());
            }
            self.take_step()?;
            self.save_new_plans()?;
            self.show_status();
        }
    }
}

/// An interval of 0 is never due.
fn is_due(step: u64, every: u64) -> bool {
    step.is_multiple_of(every)
}
