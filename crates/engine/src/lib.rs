//! Computes a recipe's graph under a [`Plan`], with the same mathematics under every plan.
//!
//! `schedule` turns the graph into programs that say what is computed together, and where
//! activations may be recomputed. Of the plan it knows only the size of a tile. `execute` runs those
//! programs chunk by chunk on the `tape`, which differentiates them.

mod attempt;
mod buckets;
mod chunked;
mod commit;
mod execute;
mod init;
mod loss_scale;
mod pass;
mod plan;
mod schedule;
mod shards;
mod state;
mod tape;
#[cfg(test)]
mod tests;

pub use attempt::{Attempt, Outcome, RunMode};
pub use commit::Commit;
pub use execute::GRAPH_BYTES;
pub use gantrain_graph::{ModelSpec, PENALTY, POOL_PREFIX, Param, Update};
pub use loss_scale::LossScale;
pub use pass::Pass;
pub use plan::{Offload, Plan, Plans};
pub use shards::{Broadcasts, Shards};
pub use state::{AdamState, Contents, State, StateEntry, ema_name};
pub use tape::{Tape, Variable};
