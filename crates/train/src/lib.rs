//! The training loop, and the run folder that it keeps.

mod branch;
mod checkpoint;
mod conformance;
mod folder;
mod log;
mod run;
#[cfg(test)]
mod tests;

pub use branch::{Branch, Parent};
pub use checkpoint::choice::{StepChoice, best_step};
pub use checkpoint::export::{export, export_metadata};
pub use checkpoint::identity::flatten;
pub use checkpoint::loaded_model::LoadedModel;
pub use checkpoint::store::{has_checkpoint, newest_step, saved_steps};
pub use conformance::check_recipe;
pub use folder::{CONFIG, EVENTS, FIT, GIVEN_FIT, METRICS, SAMPLES, SCORES};
pub use log::grid::{Grid, SIGNATURE};
pub use log::logger::{Display, Metrics, Status, note_failure, record_scores, scores_as_json};
pub use log::scores::ScoreSeries;
pub use log::status::{RunStatus, is_run, json_lines};
pub use run::plan::{RunForecast, plan};
pub use run::ranks::{check_commands, check_ranks};
pub use run::start::{Options, check_folder};
pub use run::step::Diverged;
pub use run::trainer::{RunSummary, Trainer};
pub use run::verify::{Comparison, verify};
