//! The training loop, and the run folder that it keeps.

mod board;
mod checkpoint;
mod export;
mod folder;
mod grid;
mod identity;
mod journal;
mod plan;
mod progress;
mod rehearsal;
mod session;
mod start;
mod status;
mod step;
mod tensor_file;
#[cfg(test)]
mod tests;
mod trained;
mod verify;
mod workbench;

use anyhow::Result;

use crate::config::Config;

pub use checkpoint::newest_step;

pub use export::export;
pub use folder::{CONFIG, EVENTS, FIT, METRICS, SAMPLES, SCORES};
pub use grid::Grid;
pub use journal::{Display, Metrics, Status, note_failure, record_scores, scores_as_json};
pub use plan::{Forecast, plan};
pub use session::{Session, Summary};
pub use start::{Options, check_folder};
pub use status::{RunStatus, is_run, json_lines};
pub use step::Diverged;
pub use trained::Trained;
pub use verify::{Comparison, verify};

impl Session<'_> {
    /// Trains to the end, or until something stops it. Either way, whatever is sound is saved.
    pub fn run(mut self) -> (Summary, Result<()>) {
        let trained = self.rehearse().and_then(|()| self.train());
        let closed = self.close(&trained);
        // A failure to save matters more than the signal that asked for the save.
        let result = match (trained, closed) {
            (Err(cause), Err(unsaved)) => {
                Err(unsaved.context(format!("{cause:#}, and then the run could not be saved")))
            }
            (trained, closed) => trained.and(closed),
        };
        (self.summary(), result)
    }

    fn train(&mut self) -> Result<()> {
        let Config { train, eval, .. } = &self.experiment.config;
        loop {
            let (step, done) = (self.progress.step, self.is_done());
            if step > 0 && self.progress.next_update == 0 {
                if done || self.is_first_step() || is_due(step, train.log_every) {
                    self.log_metrics()?;
                }
                // Saving comes first, so that a preview that cannot fit loses nothing.
                if done || is_due(step, train.checkpoint_every) || self.checkpoint_is_old() {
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
