//! How far a run has come. With the state, this is all that a resume needs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Finished steps.
    pub step: u64,
    /// The updates of the following step that have committed.
    pub next_update: usize,
    /// Real images in the finished steps.
    pub images: u64,
    /// `images` when the schedule was last read.
    pub schedule_images: u64,
    /// Time spent training, over every resume.
    pub seconds: f64,
    /// The batch size that the unfinished step began with.
    #[serde(default)]
    pub begun_with: Option<usize>,
    /// The losses of the unfinished step's committed updates.
    pub loss: BTreeMap<String, f64>,
    pub grad_norm: BTreeMap<String, f64>,
}

impl Progress {
    /// The last step that has changed the state.
    pub fn step_reached(&self) -> u64 {
        self.step.saturating_add(u64::from(self.next_update > 0))
    }

    pub fn position(&self) -> (u64, usize) {
        (self.step, self.next_update)
    }
}
